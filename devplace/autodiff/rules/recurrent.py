"""A small LSTM of the usual form, which keeps its forward kernel. Other LSTMs, GRU and RNN are differentiated as loops.

A node in a loop costs more than its arithmetic at the sizes of small models. So the gates of all steps are computed
again at once, from the hidden states, and the two loops that remain do only what depends on the step before.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from devplace.autodiff.rules.common import rule
from devplace.graph import Value, loop
from devplace.graph.derivatives import Gradients, Step
from devplace.graph.nodes import attributes_of

_ACTIVATIONS = ["Sigmoid", "Tanh", "Tanh"]
# Multiplications in one step, above which computing them again costs more than the nodes that this saves.
_MOST_PRODUCTS, _USUAL_BATCH = 2_000_000, 16


def is_small_lstm(node: ir.Node) -> bool:
    """Whether the rule covers this node, and is faster than the definition's loop."""
    settings, (x, w, r) = attributes_of(node), node.inputs[:3]
    has_options = any(settings.get(name) for name in ("clip", "input_forget", "layout")) or any(node.inputs[7:])
    if has_options or list(settings.get("activations", _ACTIVATIONS)) not in (_ACTIVATIONS, _ACTIVATIONS * 2):
        return False
    if not (x and w and r and w.shape and r.shape and w.dtype == ir.DataType.FLOAT and node.outputs[0].name):
        return False
    batch = x.shape[1] if x.shape and len(x.shape) == 3 and isinstance(x.shape[1], int) else _USUAL_BATCH
    is_known = w.shape.is_static() and r.shape.is_static()
    return is_known and batch * (math.prod(w.shape.numpy()[1:]) + math.prod(r.shape.numpy()[1:])) <= _MOST_PRODUCTS


@rule("LSTM")
def lstm(
    step: Step,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: None = None,
    *,
    direction: str = "forward",
    **_: Any,
) -> Gradients:
    g, x = step.g, step.g.refine(x, [None] * 3)
    (steps, batch), size = x.dims[:2], r.dim(2)
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    ends = g.scalar(steps) if lengths is None else g.refine(lengths, [x.shape[1]]).cast(np.int64).unsqueeze(1)
    time = g.range(steps).unsqueeze(1, 2)
    running = None if lengths is None else (time < ends).cast(x.dtype)
    zeros = g.full([batch, size], 0, x.dtype)
    dy, dh, dc = (*step.gradients, None, None)[:3]

    def of_way(index: int, is_backwards: bool) -> list[Value]:
        def in_order(sequence: Value) -> Value:
            if not is_backwards or lengths is None:
                return sequence.slice(0, -1, None, -1) if is_backwards else sequence
            return g.op("ReverseSequence", sequence, lengths.cast(np.int64), time_axis=0, batch_axis=1)

        def sequence(of_all_ways: Value) -> Value:
            own = of_all_ways if len(ways) == 1 else of_all_ways.gather(index, 1)
            return in_order(own.reshape([steps, batch, size]))

        def state(of_all_ways: Value | None) -> Value:
            return zeros if of_all_ways is None else g.refine(of_all_ways.gather(index), zeros.shape)

        inputs, before = in_order(x).flatten(2), _delayed(state(h), sequence(step.y)).flatten(2)
        biases = None if b is None else b.gather(index).reshape([2, w.dim(1)]).sum([0])
        weights, recurrence = w.gather(index), r.gather(index)
        gates = g.op("Gemm", before, recurrence, g.op("Gemm", inputs, weights, biases, transB=1), transB=1)
        given = [] if dy is None else [sequence(dy) if running is None else sequence(dy) * running]
        if dh is not None or dy is None:
            given.append(state(dh) * time.equal(ends - 1).cast(x.dtype))
        # ONNX Runtime gives zeros for an empty sequence, and not its initial state.
        last = state(dc) if dc is None or lengths is None else state(dc) * (ends > 0).cast(x.dtype)
        gates = gates.reshape([steps, batch, w.dim(1)])
        dgates, *of_states = _through_time(gates, running, state(c), recurrence, g.op("Sum", *given), last)
        total = dgates.sum([0])
        dx = in_order((dgates @ weights).reshape(x.dims))
        of_weights = [g.op("Gemm", dgates, read, transA=1) for read in (inputs, before)]
        return [dx, *of_weights, g.concat([total, total]), *of_states]

    of_inputs, *parts = zip(*(of_way(*way) for way in enumerate(ways)), strict=True)
    dw, dr, db, *of_states = (g.concat([each.unsqueeze(0) for each in part]) for part in parts)
    return [g.op("Sum", *of_inputs), dw, dr, db, None, *of_states]


def _through_time(
    gates: Value, running: Value | None, first_cell: Value, recurrence: Value, of_hidden: Value, of_last_cell: Value
) -> list[Value]:
    """The gradients of the gates, as rows, and of the first hidden and cell states."""
    g, steps = gates.g, gates.dim(0)
    *opened, candidate = g.ops("Split", gates, axis=2, num_outputs=4, outputs=4)
    (write, show, keep), candidate = (g.op("Sigmoid", gate) for gate in opened), g.op("Tanh", candidate)
    if running is not None:  # A sequence that has ended keeps its cell.
        write, keep = write * running, g.op("Max", keep, 1 - running)
    written = write * candidate

    def forward(index: Value, states: list[Value]) -> tuple[None, list[Value], list[Value]]:
        cell = g.refine(keep.gather(index) * states[0] + written.gather(index), first_cell.shape)
        return None, [cell], [cell]

    cells = loop(g, forward, [first_cell], count=steps)[1].reshape(keep.dims)
    squashed = g.op("Tanh", cells)
    hidden, kept = show * squashed, keep * _delayed(first_cell, cells)
    to_cell = show - hidden * squashed
    slopes = [written - written * write, hidden - hidden * show, kept - kept * keep, write - written * candidate]
    to_gates = g.concat(slopes, 2)
    last = g.scalar(steps) - 1

    def backward(turn: Value, later: list[Value]) -> tuple[None, list[Value], list[Value]]:
        index = last - turn
        dh = g.op("Gemm", later[0], recurrence, of_hidden.gather(index))
        dc = later[1] + dh * to_cell.gather(index)
        dgates = g.refine(g.concat([dc, dh, dc, dc], 1) * to_gates.gather(index), later[0].shape)
        return None, [dgates, g.refine(dc * keep.gather(index), later[1].shape)], [dgates]

    start = [g.full(gates.dims[1:], 0, gates.dtype), of_last_cell]
    of_first_gates, of_first_cell, dgates = loop(g, backward, start, count=steps)
    return [dgates.reshape(gates.dims).slice(0, -1, None, -1).flatten(2), of_first_gates @ recurrence, of_first_cell]


def _delayed(first: Value, sequence: Value) -> Value:
    return first.g.concat([first.unsqueeze(0), sequence]).slice(0, 0, -1).reshape(sequence.dims)
