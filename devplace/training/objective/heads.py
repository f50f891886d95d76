"""What an output of the model means: where its samples and classes lie, and whether it holds probabilities.

The graph suggests an answer, and the values of a few samples must bear it out.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from devplace.errors import UsageError
from devplace.graph import Value, metadata
from devplace.graph.nodes import attributes_of, values_read
from devplace.tensors import Array
from devplace.training.passes.batch import BATCH
from devplace.training.probe import Probe

SOFTMAX, SIGMOID = "Softmax", "Sigmoid"

_RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_ORIGINS = {"Softmax": SOFTMAX, "LogSoftmax": SOFTMAX, "Sigmoid": SIGMOID, "HardSigmoid": SIGMOID}
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "LSTM", "GRU", "RNN")
_TOLERANCE = 1e-3


class Origin(NamedTuple):
    """The softmax, sigmoid or layer that an output last went through."""

    kind: str
    logits: ir.Value | None = None
    axis: int | None = None
    """Of the classes, or of the layer's features."""


class Head:
    """`values` is the output on the probe's samples. `axis` is where the graph says that its classes lie."""

    def __init__(self, output: Value, weights: Collection[str], probe: Probe) -> None:
        self.output, self.name, self._probe = output, output.ir.name or "", probe
        self.origin, self._steps = _walk_back(output.ir, _dependents(output.g.model.graph, weights))
        self._moves = [node for node in self._steps if node.op_type in (*_RESHAPING, "Transpose")]
        wanted = [
            output.ir,
            self.origin.logits,
            *(value for node in self._moves for value in (node.inputs[0], *node.outputs)),
        ]
        run = probe.of(output.g.model, [value for value in dict.fromkeys(wanted) if value is not None])
        self._seen = run(probe.example)
        self.values = self._seen[self.name]
        if self.values.dtype.kind != "f" or not self.values.ndim:
            raise self._misfit()
        if output.known_shape is None or output.rank != self.values.ndim:
            output.known_shape = None
            output.g.refine(output, [None] * self.values.ndim)
        self.axis = self._followed(self.origin.axis)
        if BATCH in output.shape:
            self.batch_axis, self._is_interleaved = output.shape.index(BATCH), False
        else:
            self.batch_axis, self._is_interleaved = self._find_samples(run(probe.with_first_replaced())[self.name])

    @property
    def sample_shape(self) -> list[int]:
        """The output's shape for one sample, with all its axes."""
        return [
            size // self._probe.size if at == self.batch_axis else size for at, size in enumerate(self.values.shape)
        ]

    def batch_first(self, x: Value, samples: Value | int) -> Value:
        """`x`, which is laid out like the output, in the order of the data. That may add an axis in front."""
        at = self.batch_axis
        if at == 0 and not self._is_interleaved:
            return x
        each = x.dim(at) // samples
        parts = [each, samples] if self._is_interleaved else [samples, each]
        return x.reshape([*x.dims[:at], *parts, *x.dims[at + 1 :]]).move_axis(at + self._is_interleaved, 0)

    def probability_axes(self) -> list[int]:
        """The axes along which the values are probabilities."""
        # A new layer of zeros gives its bias, which may add up to 1 by chance.
        is_blank = self.origin.kind == "layer" and self.values.min() == self.values.max()
        return [] if is_blank else axes_of_probabilities(self.values, _TOLERANCE)

    def log_probability_axes(self) -> list[int]:
        with np.errstate(over="ignore"):
            return axes_of_probabilities(np.exp(self.values), _TOLERANCE)

    def is_within_0_and_1(self) -> bool:
        return bool(((self.values >= 0) & (self.values <= 1)).all())

    def logits(self, kind: str) -> Value | None:
        """The input of a final softmax or sigmoid, laid out like the output. None if the values say otherwise."""
        if self.origin.kind != kind or self.origin.logits is None:
            return None
        found = self._seen[self.origin.logits.name or ""].astype(np.float64)
        try:
            for node in self._moves:
                shape = self._seen[node.outputs[0].name or ""].shape
                found = (
                    found.transpose(attributes_of(node).get("perm"))
                    if node.op_type == "Transpose"
                    else found.reshape(shape)
                )
        except ValueError:
            return None
        if found.shape != self.values.shape or (kind == SOFTMAX and self.axis is None):
            return None
        with np.errstate(all="ignore"):
            total = np.logaddexp(0, found) if kind == SIGMOID else np.logaddexp.reduce(found, self.axis, keepdims=True)
            forms = (self.values, np.exp(self.values))
            if not any(np.allclose(np.exp(found - total), x, 1e-2, 1e-5, equal_nan=True) for x in forms):
                return None
        g = self.output.g
        logits = g.wrap(self.origin.logits)
        for node in self._moves:
            others = [None if value is None else g.wrap(value) for value in node.inputs[1:]]
            logits = g.op(node.op_type, logits, *others, **attributes_of(node))
        return g.refine(logits, self.output.shape)

    def _followed(self, axis: int | None) -> int | None:
        """Where the origin's `axis` ends up in the output."""
        for node in self._moves if axis is not None else ():
            before, after = (self._seen[value.name or ""].shape for value in (node.inputs[0], node.outputs[0]) if value)
            assert axis is not None
            axis %= len(before)
            if node.op_type == "Transpose":
                axis = list(attributes_of(node).get("perm", range(len(before))[::-1])).index(axis)
                continue
            place = before[axis], math.prod(before[axis:])
            axis = next((at for at, size in enumerate(after) if (size, math.prod(after[at:])) == place), None)
            if axis is None:
                return None
        return None if axis is None or axis >= self.values.ndim else axis % self.values.ndim

    def _find_samples(self, other: Array) -> tuple[int, bool]:
        """The batch axis, and whether samples take turns along it, from what changes with the first sample alone."""
        count, shape = self._probe.size, self.values.shape
        axes = [axis for axis, size in enumerate(shape) if size and size % count == 0]
        if not axes:
            raise self._misfit()
        changed: Any = np.argwhere(~np.isclose(self.values, other, 1e-4, 1e-6, True)) if other.shape == shape else []
        for axis in axes if len(changed) else ():
            places = changed[:, axis]
            if (places < shape[axis] // count).all():
                return axis, False
            if not (places % count).any():
                return axis, True
        return axes[0], False

    def _misfit(self) -> UsageError:
        return UsageError(
            f"cannot attach a loss to {self.name!r}, which is {self.values.dtype}{list(self.values.shape)} for "
            f"{self._probe.size} samples: it needs floats for each. Name another blob with `output=` or `loss=`. "
            "If the net has its batch size built in, give each rank that many samples at a time and use `accumulate=`."
        )


def axes_of_probabilities(values: Array, tolerance: float) -> list[int]:
    axes = [axis for axis, size in enumerate(values.shape) if size > 1]
    return [axis for axis in axes if (values >= 0).all() and np.allclose(values.sum(axis), 1, 0, tolerance)]


def last_operator(value: ir.Value) -> str:
    """The type of the node that last did more than rearrange the value."""
    while (node := value.producer()) is not None and node.op_type in ("Identity", "Transpose", *_RESHAPING):
        value = node.inputs[0] or value
    return node.op_type if node else ""


class _Dependents(NamedTuple):
    fed: Collection[ir.Value | None]
    """The values that depend on the samples' content."""
    learned: Collection[ir.Value | None]


def _dependents(graph: ir.Graph, weights: Collection[str]) -> _Dependents:
    learned: set[ir.Value | None] = {value for name, value in graph.initializers.items() if name in weights}
    fed: set[ir.Value | None] = set(graph.inputs)
    for node in graph:
        for found in (learned, fed) if node.op_type not in ("Shape", "Size") else ():
            if not found.isdisjoint(values_read(node)):
                found.update(node.outputs)
    return _Dependents(fed, learned)


def _walk_back(value: ir.Value, dependents: _Dependents) -> tuple[Origin, Sequence[ir.Node]]:
    """The origin of a value, and the nodes that lead from there to it."""
    steps: list[ir.Node] = []
    is_in_place = True  # Whether the nodes so far leave the axes where the rearranging ones put them.
    is_alone = True  # Whether they bring in nothing but constants, so that the logits say it all.
    while (node := value.producer()) is not None and metadata.STOP_GRADIENT not in node.metadata_props:
        read = [each for each in node.inputs if each is not None and all(each in found for found in dependents)]
        if (origin := _origin_at(node, dependents.fed)) is not None:
            logits, axis = origin.logits if is_alone else None, origin.axis if is_in_place else None
            return Origin(origin.kind, logits, axis), steps[::-1]
        is_alone &= len({each for each in node.inputs if any(each in found for found in dependents)}) == 1
        if len(set(read)) != 1 and not (read and node.op_type in ("Add", "Sum")):
            break
        if node.op_type not in (*_RESHAPING, "Transpose") and value.shape is not None and read[0].shape is not None:
            is_in_place &= len(value.shape) == len(read[0].shape)
        steps.append(node)
        value = read[0]
    return Origin(""), []


def _origin_at(node: ir.Node, fed: Collection[ir.Value | None]) -> Origin | None:
    if node.op_type in _ORIGINS:
        return Origin(_ORIGINS[node.op_type], node.inputs[0], node.attributes.get_int("axis", -1))
    if node.op_type in ("Div", "Mul", "Reciprocal"):
        return _spelt_out(node)
    if node.op_type in ("Conv", "ConvTranspose"):
        return Origin("layer", axis=1)
    if node.op_type in ("Gemm", "MatMul") and (node.inputs[0] in fed) != (node.inputs[1] in fed):
        return Origin("layer", axis=-1 if node.inputs[0] in fed else -2)
    if node.op_type == "Gather" and node.inputs[0] not in fed:
        return Origin("layer", axis=-1)
    return Origin("layer") if node.op_type in _LAYERS else None


def _spelt_out(node: ir.Node) -> Origin | None:
    """`exp(x) / sum(exp(x))`, with a division or a reciprocal; or `1 / (1 + exp(y))`."""
    powers = next(filter(None, (_made_by(value, "Exp") for value in node.inputs)), None)
    for value in node.inputs:
        while inner := _made_by(value, "Reciprocal", "Unsqueeze", "Expand", "Reshape"):
            value = inner.inputs[0]
        if powers and (total := _made_by(value, "ReduceSum")) and len(total.inputs) > 1 and total.inputs[1]:
            axes = ir.convenience.get_const_tensor(total.inputs[1])
            return Origin(SOFTMAX, powers.inputs[0], axes.numpy().item() if axes and axes.size == 1 else None)
    plus_one = _made_by(node.inputs[-1], "Add") if node.op_type != "Mul" else None
    if plus_one and (power := next(filter(None, (_made_by(value, "Exp") for value in plus_one.inputs)), None)):
        negated = _made_by(power.inputs[0], "Neg")
        return Origin(SIGMOID, negated.inputs[0] if negated else None)
    return None


def _made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None
