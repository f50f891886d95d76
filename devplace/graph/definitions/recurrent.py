"""LSTM, GRU and RNN as loops. The inputs' share of every step is one matrix product, before the loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from devplace.errors import GraphError
from devplace.graph.control import loop
from devplace.graph.definitions.table import Outputs, definition
from devplace.graph.value import Value

Activation = Callable[[Value], Value]
Cell = Callable[[Value, list[Value]], list[Value]]
"""From the input's share of the gates and the states, to the new states. The first is the hidden one."""

# The operators behind the activations that take parameters, with their defaults.
_PARAMETERS: dict[str, dict[str, float]] = {
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "ThresholdedRelu": {"alpha": 1.0},
    **{name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
}


@dataclass(frozen=True)
class _Direction:
    """One direction's part of a layer."""

    index: int
    recurrence: Value
    """Gates by hidden units."""
    biases: Sequence[Value]
    """Those of the input and of the recurrence, or none."""
    activations: Sequence[Activation]
    clipped: Activation

    def recur(self, hidden: Value, added: Value | None = None, weights: Value | None = None) -> Value:
        return hidden.g.op("Gemm", hidden, self.recurrence if weights is None else weights, added, transB=1)


@definition("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    **rest: Any,
) -> Outputs:
    def cell_of(way: _Direction) -> tuple[Cell, Sequence[Value]]:
        return lambda given, states: [way.activations[0](way.clipped(way.recur(states[0], given)))], way.biases

    return _layer(cell_of, ["Tanh"], x, w, r, b, lengths, [h], **rest)


@definition("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **rest: Any,
) -> Outputs:
    def cell_of(way: _Direction) -> tuple[Cell, Sequence[Value]]:
        gate, squash = way.activations
        of_gates, of_candidate = _gates_and_candidate(way.recurrence, 0)

        def cell(given: Value, states: list[Value]) -> list[Value]:
            [hidden], (gates, candidate) = states, _gates_and_candidate(given, 1)
            if linear_before_reset:
                own_gates, own_candidate = _gates_and_candidate(way.recur(hidden, *way.biases[1:]), 1)
                update, reset = _parts(gate(way.clipped(gates + own_gates)), 2)
                candidate = candidate + reset * own_candidate
            else:
                update, reset = _parts(gate(way.clipped(way.recur(hidden, gates, of_gates))), 2)
                candidate = way.recur(reset * hidden, candidate, of_candidate)
            candidate = squash(way.clipped(candidate))
            return [candidate + update * (hidden - candidate)]

        return cell, way.biases[: 1 if linear_before_reset else 2]

    return _layer(cell_of, ["Sigmoid", "Tanh"], x, w, r, b, lengths, [h], **rest)


@definition("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **rest: Any,
) -> Outputs:
    def cell_of(way: _Direction) -> tuple[Cell, Sequence[Value]]:
        gate, squash_candidate, squash_cell = way.activations
        peeks = None if peepholes is None else _parts(peepholes.gather([way.index]), 3)

        def cell(given: Value, states: list[Value]) -> list[Value]:
            hidden, memory = states
            *gates, candidate = _parts(way.recur(hidden, given), 4)

            def opened(which: int, seen: Value) -> Value:
                return gate(way.clipped(gates[which] if peeks is None else gates[which] + peeks[which] * seen))

            write = opened(0, memory)
            keep = 1 - write if input_forget else opened(2, memory)
            memory = keep * memory + write * squash_candidate(way.clipped(candidate))
            return [opened(1, memory) * squash_cell(memory), memory]

        return cell, way.biases

    return _layer(cell_of, ["Sigmoid", "Tanh", "Tanh"], x, w, r, b, lengths, [h, c], **rest)


def _layer(
    cell_of: Callable[[_Direction], tuple[Cell, Sequence[Value]]],
    usual_activations: list[str],
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> Outputs:
    """`cell_of` also gives the biases that can be added before the loop."""
    g, backwards = x.g, {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    x = g.refine(x, [None] * 3)
    x = x.transpose(1, 0, 2) if layout else x
    parameters = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
    functions = [_activation(name, parameters) for name in activations or usual_activations * len(backwards)]
    results = []
    for index, is_backwards in enumerate(backwards):
        way = _Direction(
            index,
            r.gather(index),
            () if b is None else _parts(b.gather([index]), 2),
            functions[index * len(usual_activations) :][: len(usual_activations)],
            lambda value: value if clip is None else g.op("Clip", value, -clip, clip),
        )
        cell, biases = cell_of(way)
        steps = _reversed(x, lengths) if is_backwards else x
        given = g.op("Gemm", steps.flatten(2), w.gather(index), g.op("Sum", *biases) if biases else None, transB=1)
        zeros = g.full([x.dim(1), hidden_size or r.dim(2)], 0, x.dtype)
        states = [zeros if s is None else g.refine(s.gather(index, layout), zeros.shape) for s in initial]
        y, *finals = _run(cell, given.reshape([*x.dims[:2], w.dim(1)]), states, lengths)
        results.append([(_reversed(y, lengths) if is_backwards else y), *finals])
    ys, *others = zip(*results, strict=True)
    y = g.concat([part.unsqueeze(1) for part in ys], 1)
    finals = [g.concat([part.unsqueeze(layout) for part in parts], layout) for parts in others]
    return [y.transpose(2, 0, 1, 3) if layout else y, *finals]


def _run(cell: Cell, given: Value, initial: list[Value], lengths: Value | None) -> list[Value]:
    """The hidden state of each step, then the last states. A sequence that has ended keeps those, and gives zeros."""
    g = given.g
    ends = None if lengths is None else g.refine(lengths, [given.shape[1]]).cast(np.int64).unsqueeze(1)

    def step(index: Value, states: list[Value]) -> tuple[None, list[Value], list[Value]]:
        updated = [g.refine(new, states[0].shape) for new in cell(given.gather(index), states)]
        if ends is None:
            return None, updated, updated[:1]
        running = (index < ends).cast(given.dtype)
        shown = [new * running for new in updated]
        return None, [new + old * (1 - running) for new, old in zip(shown, states, strict=True)], shown[:1]

    *finals, y = loop(g, step, initial, count=given.dim(0))
    # ONNX Runtime gives zeros for an empty sequence, and not its initial state.
    return [y, *(final if ends is None else final * (ends > 0).cast(y.dtype) for final in finals)]


def _reversed(x: Value, lengths: Value | None) -> Value:
    if lengths is None:
        return x.slice(0, -1, None, -1)
    return x.g.op("ReverseSequence", x, lengths.cast(np.int64), time_axis=0, batch_axis=1)


def _activation(name: str, given: dict[str, Iterator[float]]) -> Activation:
    op_type = next((known for known in _PARAMETERS if known.lower() == name.lower()), None)
    if op_type is None:
        raise GraphError(f"the activation {name!r} is unknown")
    settings = {key: next(given[key], default) for key, default in _PARAMETERS[op_type].items()}
    if op_type == "Affine":
        return lambda x: x * settings["alpha"] + settings["beta"]
    if op_type == "ScaledTanh":
        return lambda x: x.g.op("Tanh", x * settings["beta"]) * settings["alpha"]
    return lambda x: x.g.op(op_type, x, **settings)


def _parts(x: Value, count: int) -> list[Value]:
    return x.g.ops("Split", x, axis=1, num_outputs=count, outputs=count)


def _gates_and_candidate(x: Value, axis: int) -> list[Value]:
    third = x.dim(axis) // 3
    return x.g.ops("Split", x, x.g.sizes([2 * third, third]), axis=axis, outputs=2)
