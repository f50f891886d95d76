"""Constant folding with NumPy. Rearranging a weight gives a view, so a mapped file is not read."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from devplace.tensors import Array, TensorSpec

# A result may be this large, or twice the size of its inputs. Larger ones are cheaper to make at run time.
_ALWAYS_FOLDED_BYTES = 4096
# Each fold may double a constant, so a short chain of them could ask for any amount of memory.
_MOST_GROWTH_BYTES = 256 << 20


class Folder:
    """Folds the nodes of one model, until the results have outgrown their inputs by too much in all."""

    def __init__(self) -> None:
        self._growth = 0

    def fold(
        self, op_type: str, arrays: Sequence[Array | None], attributes: Mapping[str, Any], spec: TensorSpec
    ) -> Array | None:
        """The node's only output, whose inferred type and shape are `spec`; or None if the node should stay."""
        sizes = [array.nbytes for array in arrays if array is not None]
        if spec.nbytes is None or spec.nbytes > max(_ALWAYS_FOLDED_BYTES, 2 * sum(sizes)):
            return None
        if spec.nbytes > _ALWAYS_FOLDED_BYTES and op_type != "Cast":
            growth = max(spec.nbytes - max(sizes), 0)
            if self._growth + growth > _MOST_GROWTH_BYTES:
                return None
            self._growth += growth
        return _fold(op_type, arrays, attributes, spec)


def _fold(
    op_type: str, arrays: Sequence[Array | None], attributes: Mapping[str, Any], spec: TensorSpec
) -> Array | None:
    shape: Any = spec.shape
    first: Any = arrays[0] if arrays else None
    try:
        with np.errstate(all="ignore"):
            if op_type in ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast"):
                result = first.reshape(shape)
            elif op_type in ("Expand", "ConstantOfShape"):
                fill = attributes["value"].numpy().reshape(()) if "value" in attributes else 0
                result = np.broadcast_to(first if op_type == "Expand" else fill, shape)
            elif op_type in _FUNCTIONS:
                result = _FUNCTIONS[op_type](*arrays, **attributes)
            else:
                return None
            folded = np.asarray(result).astype(spec.dtype, copy=False)
    except (IndexError, ValueError):
        return None  # It fails at run time too, but may lie in a branch that never runs.
    return folded if folded.shape == shape else None


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _slice(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    index = [slice(None)] * x.ndim
    for position, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = position if axes is None else axes[position]
        index[axis] = slice(start, end, 1 if steps is None else steps[position])
    return x[tuple(index)]


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Array, axes: Array | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        chosen = () if axes is None else tuple(axes)
        return function(x, axis=chosen if chosen or noop_with_empty_axes else None, keepdims=bool(keepdims))

    return reduce


def _range(start: Array, limit: Array, delta: Array) -> Any:
    return start + delta * np.arange(max(math.ceil((limit.item() - start.item()) / delta.item()), 0))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Clip": lambda x, low=None, high=None: np.clip(x, low, high),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Div": _divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": lambda *parts: functools.reduce(np.maximum, parts),
    "Min": lambda *parts: functools.reduce(np.minimum, parts),
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Range": _range,
    "Reciprocal": lambda x: 1 / x,
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Round": np.rint,
    "Slice": _slice,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tile": np.tile,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Where": np.where,
}
