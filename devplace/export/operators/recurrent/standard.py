"""A step net of standard cells, as one LSTM or GRU node for each layer."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.recurrent.patterns import Cell, NotStandardError, StepNet
from devplace.graph import Value
from devplace.net import Net
from devplace.net.versions import Version

# For each of ONNX's gates, its place among Caffe2's: i, o, f, g from i, f, o, g; and z, r, h from r, z, h.
_GATE_ORDERS = {"LSTMUnit": (0, 2, 1, 3), "GRUUnit": (1, 0, 2)}
_STEP_BY_STEP = ("Sum", "Add", "Relu", "Tanh", "Copy", "Dropout")


class Layers:
    """The values of a step net's blobs over all steps at once, each built when it is first asked for."""

    def __init__(
        self,
        op: OpContext,
        step: StepNet,
        timestep: str,
        sequences: Mapping[str, Value],
        initial: Mapping[str, Value],
        read: Callable[[str], Value],
    ) -> None:
        self._op, self._step, self._timestep, self._initial, self._read = op, step, timestep, initial, read
        self._all = {Version(blob, 0): sequence for blob, sequence in sequences.items()}
        self._last: dict[Version, Value] = {}

    def all_steps(self, state: str) -> Value:
        return self._sequence(self._step.results[state])

    def last_step(self, state: str) -> Value:
        version = self._step.results[state]
        self._build(version)
        return self._last[version] if version in self._last else self._sequence(version).slice(0, -1)

    def _sequence(self, version: Version) -> Value:
        self._build(version)
        if version not in self._all:
            raise NotStandardError  # ONNX's LSTM does not give the memory of each step.
        return self._all[version]

    def _build(self, version: Version) -> None:
        step = self._step
        if version in self._all or version in self._last or version not in step.flow.producer:
            return
        position = step.flow.producer[version]
        source, reads, writes = step.ops[position], step.flow.reads[position], step.flow.writes[position]
        if source.type in _GATE_ORDERS:
            self._all[writes[0]], *last = self._run_cell(step.cell(position, self._timestep))
            self._last.update(zip(writes, last, strict=True))
            return
        if source.type == "FC":
            step.inputs_of(version, ["FC"])
            blobs = {reads[0].blob: self._sequence(reads[0]), **{v.blob: self._read(step.outer(v)) for v in reads[1:]}}
        elif source.type in _STEP_BY_STEP and not source.args.get("broadcast"):
            blobs = {read.blob: self._sequence(read) for read in reads}
        else:
            raise NotStandardError
        result = self._op.run(Net((source,)), blobs, [version.blob])[version.blob]
        if isinstance(result, Value):
            self._all[version] = result

    def _run_cell(self, cell: Cell) -> Sequence[Value]:
        """The hidden state of each step, and then each state after the last step."""
        g, order = self._op.g, _GATE_ORDERS[cell.unit.type]
        gates, states = self._sequence(cell.gates), [self._initial[state] for state in cell.states]
        recurrence = g.concat([self._read(layer.weight).flatten() for layer in cell.recurrence])
        width = recurrence.shape[1]
        if not isinstance(width, int) or gates.dtype != np.float32 or gates.rank != 3 or gates.shape[0] == 0:
            raise NotStandardError
        g.refine(recurrence, [len(order) * width, width])
        rows = [gate * width + unit for gate in order for unit in range(width)]
        x, weight, bias = _as_linear(g.refine(gates, [None, None, len(rows)]))
        if cell.unit.type == "LSTMUnit" and (forget_bias := cell.unit.args.get("forget_bias")):
            bias = bias + np.repeat(np.array([0, forget_bias, 0, 0], np.float32), width)
        own_bias = g.concat([self._read(layer.bias).ravel() for layer in cell.recurrence])
        weights = [matrix.gather(rows).unsqueeze(0) for matrix in (weight, recurrence)]
        biases = g.concat([bias.gather(rows), own_bias.gather(rows)]).unsqueeze(0)
        steps = g.scalar(x.dim(0), np.int32)
        lengths = None if cell.lengths is None else self._read(cell.lengths).ravel().cast(np.int32)
        y, *last = g.ops(
            cell.unit.type.removesuffix("Unit"),
            *(x, *weights, biases, None if lengths is None else g.op("Clip", lengths, 0, steps), *states),
            outputs=1 + len(states),
            hidden_size=width,
            linear_before_reset=int(cell.linear_before_reset) or None,
        )
        y = y.squeeze(1)
        if lengths is None:
            return y, *last
        # After its end, a sequence keeps its states, or with drop_states has zeros. ONNX says nothing of length 0.
        lengths = lengths.unsqueeze(1)
        if cell.unit.args.get("drop_states"):
            last = [g.where(lengths >= steps, state, 0) for state in last]
        else:
            last = [g.where(lengths > 0, state, start) for state, start in zip(last, states, strict=True)]
        return g.refine(g.where(g.range(x.dim(0), np.int32).with_rank(3) < lengths, y, last[0]), y.shape), *last


def _as_linear(y: Value) -> tuple[Value, Value, Value]:
    """An x, a weight and a bias that give `y`: those of the FC that made it, or else `y` and the identity."""
    g, width = y.g, y.shape[2]
    product, bias = _operands(y, "Add") or (y, y)
    x, weight = _operands(product, "MatMul") or (y, y)
    if x.known_shape and weight.known_shape and (x.rank, weight.rank, bias.known_shape) == (3, 2, (width,)):
        return x, weight.transpose(), bias
    return y, g.constant(np.eye(int(width), dtype=y.dtype)), g.constant(np.zeros(int(width), y.dtype))


def _operands(value: Value, op_type: str) -> list[Value]:
    node = value.ir.producer()
    if node is None or node.op_type != op_type:
        return []
    return [value.g.wrap(given) for given in node.inputs if given is not None]
