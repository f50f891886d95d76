"""NumPy's functions over graph values, with NumPy's arguments. All floats are float32."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devplace.errors import UsageError
from devplace.graph import Builder, Size, Value
from devplace.graph.guards import checked_indices, input_behind
from devplace.registry import Registry
from devplace.tensors import DType

FUNCTIONS: Registry[Callable[..., Any]] = Registry("NumPy function")
"""Each takes the builder, and then NumPy's own arguments, with graph values in the place of traced ones."""

Axes = int | Sequence[int] | None

_OPERATORS = dict(
    pair.split("=")
    for pair in """add=Add subtract=Sub multiply=Mul divide=Div negative=Neg positive=Identity power=Pow absolute=Abs
    fabs=Abs sign=Sign sqrt=Sqrt exp=Exp log=Log sin=Sin cos=Cos tan=Tan tanh=Tanh sinh=Sinh cosh=Cosh arcsin=Asin
    arccos=Acos arctan=Atan arcsinh=Asinh arccosh=Acosh arctanh=Atanh floor=Floor ceil=Ceil rint=Round maximum=Max
    minimum=Min reciprocal=Reciprocal less=Less less_equal=LessOrEqual greater=Greater greater_equal=GreaterOrEqual
    equal=Equal isnan=IsNaN isinf=IsInf matmul=MatMul logical_and=And logical_or=Or logical_xor=Xor logical_not=Not
    bitwise_and=And bitwise_or=Or bitwise_xor=Xor invert=Not""".split()
)
_FORMULAS: dict[str, Callable[..., Value]] = {
    "square": lambda x: x * x,
    "not_equal": lambda a, b: ~a.equal(b),
    "log1p": lambda x: x.g.where(x * x < 1e-6, x - x * x / 2, x.g.op("Log", x + 1)),
    "expm1": lambda x: x.g.where(x * x < 1e-6, x + x * x / 2, x.g.op("Exp", x) - 1),
    "log2": lambda x: x.g.op("Log", x) / np.log(2).item(),
    "log10": lambda x: x.g.op("Log", x) / np.log(10).item(),
    "exp2": lambda x: x.g.op("Exp", x * np.log(2).item()),
    "hypot": lambda a, b: a.g.op("Sqrt", a * a + b * b),
    "logaddexp": lambda a, b: a.g.where(a > b, a, b) + a.g.op("Softplus", a.g.where(a > b, b - a, a - b)),
    "isfinite": lambda x: ~(x.g.op("IsNaN", x) | x.g.op("IsInf", x)),
    "floor_divide": lambda a, b: a.g.op("Floor", a / b) if a.dtype.kind == "f" else (a - a % b) // b,
    "remainder": lambda a, b: a - a.g.op("Floor", a / b) * b if a.dtype.kind == "f" else a % b,
}
_ON_INTEGERS = {"bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor"}
_ON_INTEGERS |= {"invert": "BitwiseNot", "floor": "Identity", "ceil": "Identity"}
_ON_BOOLEANS = {"add": "logical_or", "maximum": "logical_or", "multiply": "logical_and", "minimum": "logical_and"}


def graph_type(dtype: Any) -> DType:
    """The one type of each kind that a loss computes in."""
    return np.dtype({"f": np.float32, "b": np.bool_}.get(np.dtype(dtype).kind, np.int64))


def as_value(g: Builder, x: Any, dtype: Any = None) -> Value:
    value = x if isinstance(x, Value) else g.constant(array := np.asarray(x), graph_type(dtype or array.dtype))
    return value.cast(graph_type(dtype or value.dtype))


def alike(g: Builder, *operands: Any) -> list[Value]:
    """The operands in the type that NumPy would give them together."""
    dtype = np.result_type(*map(_type_of, operands))
    return [as_value(g, operand, dtype) for operand in operands]


def apply_ufunc(g: Builder, ufunc: np.ufunc, operands: Sequence[Any]) -> Value:
    name = ufunc.__name__
    if name not in _OPERATORS and name not in _FORMULAS:
        raise unsupported(name)
    types = ufunc.resolve_dtypes((*map(_type_of, operands), None))[:-1]
    if name.startswith("logical"):
        types = (np.dtype(np.bool_),) * len(types)
    values = [as_value(g, operand, dtype) for operand, dtype in zip(operands, types, strict=True)]
    if values[0].dtype == np.bool_:
        name = _ON_BOOLEANS.get(name, name)
    elif values[0].dtype == np.int64 and name in _ON_INTEGERS:
        return g.op(_ON_INTEGERS[name], *values)
    return _FORMULAS[name](*values) if name in _FORMULAS else g.op(_OPERATORS[name], *values)


def unsupported(name: str) -> UsageError:
    return UsageError(f"a loss cannot use {name!r}. docs/losses.md lists the NumPy functions that it can.")


def index(g: Builder, x: Value, key: Any) -> Value:
    """`x[key]`. Arrays in the key must stand side by side."""
    entries = [
        each if isinstance(each, slice | int | None) or each is ... else as_value(g, each)
        for each in (key if isinstance(key, tuple) else (key,))
    ]
    used = sum(_axes_taken(each) for each in entries)
    picking = [at for at, each in enumerate(entries) if isinstance(each, int | Value)]
    if any(isinstance(each, Value) and each.rank for each in entries) and picking[-1] - picking[0] >= len(picking):
        raise UsageError("a loss can index with arrays and numbers only where they stand side by side. Index twice.")
    axis, arrays = 0, []
    for each in entries:
        if each is ...:
            axis += x.rank - axis - used
        elif each is None:
            x, axis = x.unsqueeze(axis), axis + 1
        elif isinstance(each, slice):
            step = each.step or 1
            start = (0 if step > 0 else -1) if each.start is None else each.start
            x, axis = x if each == slice(None) else x.slice(axis, start, each.stop, step), axis + 1
        elif isinstance(each, int) or each.known_shape == ():
            x = x.gather(each if isinstance(each, int) else _within(each, x.dim(axis)), axis)
        else:
            arrays.append((axis, each))
            axis += _axes_taken(each)
        used -= _axes_taken(each)
    return _pick(g, x, arrays) if arrays else x


def _pick(g: Builder, x: Value, arrays: Sequence[tuple[int, Value]]) -> Value:
    """The indexed axes are merged, so that one Gather serves."""
    first, count = arrays[0][0], sum(_axes_taken(array) for _, array in arrays)
    if len(arrays) > 1 and any(array.dtype == np.bool_ for _, array in arrays):
        raise UsageError("a loss cannot index with a mask and another array at once. Index twice.")
    places = arrays[0][1]
    if places.dtype == np.bool_:
        places = g.op("NonZero", places.reshape([x.size(first, first + count)])).ravel()
    else:
        places = _within(places, x.dim(first))
    for axis, array in arrays[1:]:
        places = places * g.scalar(x.dim(axis)) + _within(array, x.dim(axis))
    merged = x.reshape([*x.dims[:first], x.size(first, first + count), *x.dims[first + count :]])
    return merged.gather(places, first)


def _within(indices: Value, size: Size) -> Value:
    """The indices, counted from the front. One that is out of range is an error on any device.

    A guard makes a GPU wait, so there is none where the data can be checked beforehand, or the indices are a count.
    """
    g, node = indices.g, indices.ir.producer()
    is_fed = input_behind(indices.ir) is not None and isinstance(size, int)
    is_count = node is not None and node.op_type == "Range" and indices is g.range(size)
    if not (is_fed or is_count):
        indices = checked_indices(indices, size, "each index is in range", from_end=True)
    return indices if is_count else g.range(size).gather(indices)


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, Value) and entry.dtype == np.bool_:
        return entry.rank
    return int(entry is not None and entry is not ...)


def _type_of(operand: Any) -> DType:
    return graph_type(operand.dtype if isinstance(operand, Value) else np.asarray(operand).dtype)


def _axes(axis: Axes) -> list[int] | None:
    return None if axis is None else [axis] if isinstance(axis, int) else list(axis)


def _sizes(shape: Any) -> list[Size]:
    return list(shape) if isinstance(shape, tuple | list) else [shape]


def _numbers(x: Value) -> Value:
    return x.cast(np.int64) if x.dtype == np.bool_ else x


def _reduce(how: str, g: Builder, x: Value, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    numbers = _numbers(as_value(g, x, np.float32 if how == "Mean" else dtype))
    reduced = numbers.reduce(how, _axes(axis), keepdims)
    return reduced.cast(x.dtype) if how in ("Max", "Min") else reduced


for _name, _how in dict(sum="Sum", mean="Mean", max="Max", amax="Max", min="Min", amin="Min", prod="Prod").items():  # noqa: C408
    FUNCTIONS.add(_name, functools.partial(_reduce, _how))


@FUNCTIONS.register("any")
def _any(g: Builder, x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return _reduce("Sum", g, x.cast(np.bool_), axis, keepdims=keepdims) > 0


@FUNCTIONS.register("all")
def _all(g: Builder, x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return _reduce("Sum", g, ~x.cast(np.bool_), axis, keepdims=keepdims).equal(0)


@FUNCTIONS.register("count_nonzero")
def count_nonzero(g: Builder, x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return _reduce("Sum", g, x.cast(np.bool_), axis, keepdims=keepdims)


@FUNCTIONS.register("var")
def var(g: Builder, x: Value, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Value:
    x = x.cast(np.float32)
    mean = x.reduce("Mean", _axes(axis), keepdims=True)
    count = g.scalar(x.size(), np.float32) / g.scalar(mean.size(), np.float32)
    return ((x - mean) * (x - mean)).sum(_axes(axis), keepdims) / (count - ddof)


@FUNCTIONS.register("std")
def std(g: Builder, x: Value, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Value:
    return g.op("Sqrt", var(g, x, axis, ddof=ddof, keepdims=keepdims))


@FUNCTIONS.register("average")
def average(g: Builder, x: Any, axis: Axes = None, weights: Any = None, *, keepdims: bool = False) -> Value:
    values = as_value(g, x, np.float32)
    if weights is None:
        return values.reduce("Mean", _axes(axis), keepdims)
    shares = as_value(g, weights, np.float32)
    if shares.rank != values.rank and isinstance(axis, int):
        shares = shares.with_rank(values.rank - values.axis(axis)).expand(values.dims)
    return (values * shares).sum(_axes(axis), keepdims) / shares.sum(_axes(axis), keepdims)


@FUNCTIONS.register("norm")
def norm(g: Builder, x: Value, ord: float | None = None, axis: Axes = None, keepdims: bool = False) -> Value:
    if ord not in (None, 1, 2, np.inf) or (ord is not None and len(_axes(axis) or x.shape) > 1):
        raise UsageError("a loss can take the norms 1, 2 and inf of vectors, and the default one of anything.")
    x = x.cast(np.float32)
    how, operand = ("Max", g.op("Abs", x)) if ord == np.inf else ("L1" if ord == 1 else "L2", x)
    return operand.reduce(how, _axes(axis), keepdims)


def _place(op_type: str, g: Builder, x: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    return g.op(op_type, _numbers(x.ravel() if axis is None else x), axis=axis or 0, keepdims=keepdims)


FUNCTIONS.add("argmax", functools.partial(_place, "ArgMax"))
FUNCTIONS.add("argmin", functools.partial(_place, "ArgMin"))


@FUNCTIONS.register("cumsum")
def cumsum(g: Builder, x: Value, axis: int | None = None) -> Value:
    return g.op("CumSum", _numbers(x.ravel() if axis is None else x), axis or 0)


@FUNCTIONS.register("diff")
def diff(g: Builder, x: Value, n: int = 1, axis: int = -1) -> Value:
    for _ in range(n):
        x = x.slice(x.axis(axis), 1) - x.slice(x.axis(axis), 0, -1)
    return x


@FUNCTIONS.register("round")
def _round(g: Builder, x: Value, decimals: int = 0) -> Value:
    return g.op("Round", x.cast(np.float32) * 10.0**decimals) / 10.0**decimals


@FUNCTIONS.register("where")
def where(g: Builder, condition: Any, chosen: Any, otherwise: Any) -> Value:
    return g.where(as_value(g, condition, np.bool_), *alike(g, chosen, otherwise))


@FUNCTIONS.register("clip")
def clip(g: Builder, x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Value:
    for op_type, bound in (("Max", a_min), ("Max", min), ("Min", a_max), ("Min", max)):
        x = x if bound is None else g.op(op_type, *alike(g, x, bound))
    return as_value(g, x)


@FUNCTIONS.register("astype", "array", "asarray", "copy")
def astype(g: Builder, x: Any, dtype: Any = None) -> Value:
    return as_value(g, x, dtype)


@FUNCTIONS.register("reshape")
def reshape(g: Builder, x: Value, shape: Any, *more: Size) -> Value:
    return x.reshape([*_sizes(shape), *more])


@FUNCTIONS.register("ravel", "flatten")
def ravel(g: Builder, x: Value) -> Value:
    return x.ravel()


@FUNCTIONS.register("transpose")
def transpose(g: Builder, x: Value, axes: Axes = None, *more: int) -> Value:
    return x.transpose(*map(x.axis, [*(_axes(axes) or ()), *more]))


@FUNCTIONS.register("swapaxes")
def swapaxes(g: Builder, x: Value, axis1: int, axis2: int) -> Value:
    swapped = {x.axis(axis1): x.axis(axis2), x.axis(axis2): x.axis(axis1)}
    return x.transpose(*(swapped.get(axis, axis) for axis in range(x.rank)))


@FUNCTIONS.register("moveaxis")
def moveaxis(g: Builder, x: Value, source: int, destination: int) -> Value:
    return x.move_axis(source, destination)


@FUNCTIONS.register("squeeze")
def squeeze(g: Builder, x: Value, axis: Axes = None) -> Value:
    if axis is None and not all(isinstance(size, int) for size in x.shape[1:]):
        raise UsageError("some sizes change from batch to batch, so `squeeze` needs its axis. Give that.")
    return x.squeeze(*(_axes(axis) or [at for at, size in enumerate(x.shape) if size == 1]))


@FUNCTIONS.register("expand_dims")
def expand_dims(g: Builder, x: Value, axis: int | Sequence[int]) -> Value:
    return x.unsqueeze(*(_axes(axis) or ()))


@FUNCTIONS.register("broadcast_to")
def broadcast_to(g: Builder, x: Value, shape: Any) -> Value:
    return x.expand(_sizes(shape))


@FUNCTIONS.register("concatenate")
def concatenate(g: Builder, arrays: Sequence[Any], axis: int = 0) -> Value:
    return g.concat(alike(g, *arrays), axis)


@FUNCTIONS.register("stack")
def stack(g: Builder, arrays: Sequence[Any], axis: int = 0) -> Value:
    return g.concat([each.unsqueeze(axis) for each in alike(g, *arrays)], axis)


@FUNCTIONS.register("take")
def take(g: Builder, x: Any, indices: Any, axis: int | None = None) -> Value:
    values = as_value(g, x).ravel() if axis is None else as_value(g, x)
    return values.gather(_within(as_value(g, indices), values.dim(axis or 0)), axis or 0)


@FUNCTIONS.register("take_along_axis")
def take_along_axis(g: Builder, x: Any, indices: Any, axis: int = -1) -> Value:
    x = as_value(g, x)
    indices = _within(as_value(g, indices), x.dim(axis))
    # NumPy broadcasts the other axes, where ONNX would take a corner.
    spread = indices.expand([1 if at == x.axis(axis) else size for at, size in enumerate(x.dims)])
    return g.op("GatherElements", x, spread, axis=axis)


@FUNCTIONS.register("dot")
def dot(g: Builder, a: Any, b: Any) -> Value:
    a, b = alike(g, a, b)
    if not (a.rank and 0 < b.rank < 3):
        raise UsageError("a loss can take `dot` with a vector or a matrix. Use `@`, `*` or `einsum`.")
    return g.op("MatMul", a, b)


@FUNCTIONS.register("outer")
def outer(g: Builder, a: Any, b: Any) -> Value:
    left, right = alike(g, a, b)
    return left.ravel().unsqueeze(1) * right.ravel()


@FUNCTIONS.register("einsum")
def einsum(g: Builder, subscripts: str, *operands: Any) -> Value:
    return g.op("Einsum", *alike(g, *operands), equation=subscripts.replace(" ", ""))


@FUNCTIONS.register("diagonal")
def diagonal(g: Builder, x: Value) -> Value:
    places = g.range(g.op("Min", g.scalar(x.dim(0)), g.scalar(x.dim(1))))
    return _pick(g, x, [(0, places), (1, places)]).move_axis(0, -1)


@FUNCTIONS.register("diag")
def diag(g: Builder, x: Value) -> Value:
    return diagonal(g, x) if x.rank == 2 else eye(g, x.dim(0), dtype=x.dtype) * x


@FUNCTIONS.register("trace")
def trace(g: Builder, x: Value) -> Value:
    return diagonal(g, x).sum([-1])


def _triangle(upper: int, g: Builder, x: Value, k: int = 0) -> Value:
    return g.op("Trilu", x, k, upper=upper)


FUNCTIONS.add("triu", functools.partial(_triangle, 1))
FUNCTIONS.add("tril", functools.partial(_triangle, 0))


@FUNCTIONS.register("full_like")
def full_like(g: Builder, x: Value, fill_value: float, dtype: Any = None) -> Value:
    return g.full(g.op("Shape", x), fill_value, graph_type(dtype or x.dtype))


FUNCTIONS.add("zeros_like", lambda g, x, dtype=None: full_like(g, x, 0, dtype))
FUNCTIONS.add("zeros", lambda g, shape, dtype=float, **_: g.full(_sizes(shape), 0, graph_type(dtype)))
FUNCTIONS.add("ones", lambda g, shape, dtype=float, **_: g.full(_sizes(shape), 1, graph_type(dtype)))
FUNCTIONS.add("ones_like", lambda g, x, dtype=None: full_like(g, x, 1, dtype))


@FUNCTIONS.register("arange")
def arange(g: Builder, start: Size, stop: Size | None = None, step: int = 1, *, dtype: Any = np.int64) -> Value:
    first, last = (0, start) if stop is None else (start, stop)
    return g.op("Range", g.scalar(first), g.scalar(last), step).cast(graph_type(dtype))


@FUNCTIONS.register("eye")
def eye(g: Builder, N: Size, M: Size | None = None, k: int = 0, dtype: Any = float, **_: object) -> Value:
    return (g.range(N).unsqueeze(1) + k).equal(g.range(N if M is None else M)).cast(graph_type(dtype))
