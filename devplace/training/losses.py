"""The loss: a value of the net, or cross-entropy or mean squared error attached to one."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from devplace.errors import DataError, UsageError
from devplace.graph import Builder, Value, metadata
from devplace.tensors import TensorSpec, format_shape

CROSS_ENTROPY, MSE = "cross-entropy", "mse"
ATTACHED = (CROSS_ENTROPY, MSE)

_REARRANGING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


@dataclass(frozen=True)
class Classes:
    """Where a classifier's scores are, and which column holds the right classes."""

    scores: str
    axis: int
    count: int
    labels: str
    ignored: int | None = None
    """A label that the loss leaves out."""


@dataclass(frozen=True)
class Objective:
    kind: str | None
    """One of `ATTACHED`, or None where `value` is a loss already."""
    value: str
    description: str
    target: str = ""
    """The column that an attached loss compares `value` with."""
    axis: int = 1
    """For cross-entropy, the axis of the classes."""
    classes: Classes | None = None

    def loss(self, g: Builder) -> Value:
        """The mean loss of the batch, as a float32 scalar."""
        value = g[self.value]
        if self.kind is None:
            return (value if value.known_shape == () else value.reduce("Mean")).cast(np.float32)
        target = g[self.target]
        if self.kind == MSE:
            error = value - target.reshape_like(value).cast(value.dtype)
            return (error * error).reduce("Mean").cast(np.float32)
        logits = _rows(value, self.axis)
        if self.classes is None:
            wanted = _rows(target.reshape_like(value), self.axis)
        else:
            wanted = target.reshape([-1, 1]).equal(np.arange(self.classes.count, dtype=target.dtype))
        total = (g.op("LogSoftmax", logits, axis=-1) * wanted.cast(logits.dtype)).sum()
        return (total * (-1 / int(logits.shape[0]))).cast(np.float32)

    def accuracy(self, g: Builder) -> Value | None:
        """The part of the batch that is classified rightly, if this is a classifier."""
        if self.classes is None:
            return None
        chosen = g.op("ArgMax", _rows(g[self.classes.scores], self.classes.axis), axis=1, keepdims=0)
        return chosen.equal(g[self.classes.labels].ravel().cast(np.int64)).cast(np.float32).reduce("Mean")


def attach(kind: str, output: Value, size: int, target: str, column: TensorSpec) -> tuple[Objective, np.dtype]:
    """The loss between `output`, of a graph for `size` samples, and a column; and the type that the column needs."""
    name = output.ir.name or ""
    given = [int(dim or 0) for dim in (column.shape or ())[1:]]
    value, axis = _logits_behind(output) if kind == CROSS_ENTROPY else (output, None)
    shape = [dim for dim in value.known_shape or () if isinstance(dim, int)]
    if tuple(shape) != value.known_shape or not shape or shape[0] % size or value.dtype.kind != "f":
        raise UsageError(
            f"cannot attach {kind} to {name!r}, which is {output.spec} for {size} samples: it needs floats with the "
            "batch first. Name another blob with --output or --loss. If the net has its batch size built in, give each "
            "rank that many samples at a time and use --accumulate."
        )
    behind = "" if value is output else "the logits behind "
    description = f"{kind} between {behind}{name!r} and {target!r}"
    if kind == CROSS_ENTROPY:
        # Classes come second in images, and last in sequences.
        fits = [at for at in ([1, -1] if axis is None else [axis]) if _is_without(shape, at, size, given)]
        axis = next(iter(fits), -1 if axis is None and len(shape) < 4 else axis or 1)
        if len(shape) < 2 or shape[axis] < 2:
            raise UsageError(f"{name!r} has one score for a sample, and cross-entropy needs more. Use --loss mse.")
        if fits:
            classes = Classes(value.ir.name or "", axis, shape[axis], target)
            return Objective(kind, classes.scores, description, target, axis, classes), np.dtype(np.int32)
    own = [int(dim) for dim in output.shape[1:]]
    is_flat = len(_squeezed(given)) <= 1 or len(_squeezed(own)) <= 1
    if math.prod(given) * size != math.prod(shape) or not (is_flat or _squeezed(given) == _squeezed(own)):
        raise DataError(
            f"the column {target!r} is {column}, which does not fit {name!r}, {format_shape(('N', *own))}, for {kind}. "
            "Check --target, --output and --loss."
        )
    return Objective(kind, value.ir.name or "", description, target, axis or 1), np.dtype(np.float32)


def is_softmax(output: Value) -> bool:
    return (node := _last_operation(output)) is not None and node.op_type in ("Softmax", "LogSoftmax")


def is_sum(loss: Value) -> bool:
    """Whether it ends in a sum of the net's own. One inside a loss operator is a part of that operator's mean."""
    node = _last_operation(loss)
    if node is None or node.op_type != "ReduceSum" or any(dim != 1 for dim in loss.known_shape or ()):
        return False
    return "Loss" not in node.metadata_props.get(metadata.SOURCE_TYPE, "")


def _last_operation(output: Value) -> ir.Node | None:
    node = output.ir.producer()
    while node is not None and node.op_type in _REARRANGING and metadata.STOP_GRADIENT not in node.metadata_props:
        node = _first_input(node).producer()
    return node


def _logits_behind(output: Value) -> tuple[Value, int | None]:
    """The input and the axis of a final Softmax. Its logarithm would lose the gradient of a confident mistake."""
    node = _last_operation(output)
    if node is not None and node.op_type == "Sigmoid":
        raise UsageError(
            f"{output.ir.name!r} comes from a Sigmoid, and cross-entropy is for one class among several. "
            "Use --loss mse, or add a loss to the net and name it with --loss."
        )
    if node is None or not is_softmax(output):
        return output, None
    return output.g.wrap(_first_input(node)), node.attributes.get_int("axis", -1)


def _first_input(node: ir.Node) -> ir.Value:
    assert node.inputs[0] is not None
    return node.inputs[0]


def _is_without(shape: list[int], axis: int, size: int, labels: list[int]) -> bool:
    """Whether `labels`, the shape of one sample's, has one entry for each run of scores along `axis`."""
    rest = [dim for at, dim in enumerate(shape) if at != axis % len(shape)]
    if len(rest) == 1:
        return rest[0] == size * math.prod(labels)
    return len(shape) > 1 and rest[0] == size and _squeezed(rest[1:]) == _squeezed(labels)


def _squeezed(shape: list[int]) -> list[int]:
    return [dim for dim in shape if dim != 1]


def _rows(scores: Value, axis: int) -> Value:
    """A matrix with one column for each class."""
    return scores.move_axis(axis, -1).flatten(scores.rank - 1)
