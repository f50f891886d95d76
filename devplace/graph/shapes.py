"""What ONNX's inference cannot tell of an output's shape, where sizes are symbols."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from devplace.errors import GraphError
from devplace.graph.symbols import Symbols
from devplace.graph.value import Value
from devplace.graph.windows import sliding_windows
from devplace.tensors import Dim

Dims = Sequence[Dim]
_Rule = TypeVar("_Rule", bound=Callable[..., Dims | None])

# Exporters write the largest integer, of 32 or 64 bits, for "to the end".
_ENDLESS = 2**31 - 1
_RULES: dict[str, Callable[..., Dims | None]] = {}


def computed_shapes(
    symbols: Symbols, op_type: str, inputs: Sequence[Value | None], attributes: Mapping[str, Any], outputs: int
) -> Sequence[Dims | None]:
    """For the first few outputs. None says nothing, of a size or of a whole shape."""
    try:
        if op_type == "Split":
            return _split(symbols, outputs, *inputs, **attributes)  # type: ignore[arg-type]
        shape = _RULES[op_type](symbols, *inputs, **attributes) if op_type in _RULES else None
    except GraphError:
        return []  # A rank is unknown.
    return [shape] * (outputs if op_type in ("TopK", "MaxPool") else 1)


def _rule(op_types: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(op_types.split(), function))
        return function

    return register


@_rule("Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum Where Xor")
@_rule("BitShift BitwiseAnd BitwiseOr BitwiseXor")
def _elementwise(symbols: Symbols, *operands: Value, **attributes: Any) -> Dims:
    return _broadcast(symbols, *(operand.shape for operand in operands))


@_rule("MatMul")
def _matmul(symbols: Symbols, a: Value, b: Value) -> Dims | None:
    return [*_broadcast(symbols, a.shape[:-2], b.shape[:-2]), None, None] if a.rank > 1 < b.rank else None


@_rule("Gemm")
def _gemm(symbols: Symbols, a: Value, b: Value, c: Value | None = None, *, transB: int = 0, **attributes: Any) -> Dims:
    return [None, (b.known_shape or (None, None))[0 if transB else 1]]


@_rule("ConstantOfShape")
def _filled(symbols: Symbols, shape: Value, **attributes: Any) -> Dims:
    return _content(shape)


@_rule("Expand")
def _expand(symbols: Symbols, x: Value, shape: Value) -> Dims:
    return _broadcast(symbols, x.shape, _content(shape))


@_rule("Reshape")
def _reshape(symbols: Symbols, x: Value, shape: Value, *, allowzero: int = 0) -> Dims:
    own = x.known_shape or ()
    sizes = [
        (own[axis] if axis < len(own) else None) if size == 0 and not allowzero else size
        for axis, size in enumerate(_content(shape))
    ]
    total = None if x.known_shape is None else symbols.product(own)
    rest = symbols.quotient(total or None, symbols.product(size for size in sizes if size != -1))
    return [rest if size == -1 else size for size in sizes]


@_rule("Flatten")
def _flatten(symbols: Symbols, x: Value, *, axis: int = 1) -> Dims:
    return [symbols.product(x.shape[:axis]), symbols.product(x.shape[axis:])]


@_rule("Transpose")
def _transpose(symbols: Symbols, x: Value, *, perm: Sequence[int] = ()) -> Dims | None:
    return _of_rank(len(perm)) if perm else None


@_rule("Squeeze")
def _squeeze(symbols: Symbols, x: Value, axes: Value | None = None) -> Dims | None:
    return None if axes is None else _of_rank(x.rank - len(_content(axes)))


@_rule("Unsqueeze")
def _unsqueeze(symbols: Symbols, x: Value, axes: Value) -> Dims:
    return _of_rank(x.rank + (len(_content(axes)) if axes.rank else 1))


@_rule("Range")
def _range(symbols: Symbols, start: Value, limit: Value, delta: Value) -> Dims | None:
    if not (start.elements and limit.elements and delta.elements):
        return None
    length, step = symbols.difference(limit.elements[0], start.elements[0]), delta.elements[0]
    if not isinstance(length, str) or not isinstance(step, int) or step < 1:
        return None
    return [_rounded_up(symbols, length, step)]


@_rule("Concat")
def _concat(symbols: Symbols, *parts: Value, axis: int) -> Dims:
    return _changed(parts[0], {axis: symbols.sum(part.shape[axis] for part in parts)})


def _split(
    symbols: Symbols, count: int, x: Value, lengths: Value | None = None, *, axis: int = 0, num_outputs: int = 0
) -> Sequence[Dims]:
    if lengths is not None:
        return [_changed(x, {axis: length}) for length in lengths.elements or [None] * count]
    share = symbols.quotient(x.shape[axis], count)
    return [_changed(x, {axis: share if symbols.product([share, count]) == x.shape[axis] else None})] * count


@_rule("Tile")
def _tile(symbols: Symbols, x: Value, repeats: Value) -> Dims:
    return [symbols.product(pair) for pair in zip(x.shape, repeats.elements or _of_rank(x.rank), strict=False)]


@_rule("Slice")
def _slice(
    symbols: Symbols, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Dims:
    if (cut := _axes(x, axes, starts.shape[0])) is None:
        return _of_rank(x.rank)
    bounds = [
        (1,) * len(cut) if given is None else given.elements or _of_rank(len(cut)) for given in (starts, ends, steps)
    ]
    rows = zip(cut, *bounds, strict=False)
    return _changed(x, {axis: _sliced(symbols, x.shape[axis], *along) for axis, *along in rows})


def _sliced(symbols: Symbols, size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if all(isinstance(number, int) for number in (size, start, end, step)):
        return None  # ONNX knows.
    if isinstance(end, int) and end >= _ENDLESS:
        end = size
    if (start, step) == (-1, -1) and isinstance(end, int) and end <= -_ENDLESS:
        return size
    if step != 1:
        return symbols.function("slice", size, start, end, step)
    first, last = (symbols.sum([size, at]) if isinstance(at, int) and at < 0 else at for at in (start, end))
    length = symbols.difference(last, first)
    if all(map(_is_size, (first, length, symbols.difference(size, last)))):
        return length
    if start == 0 and isinstance(end, str):
        return symbols.function(min, end, size, absorbed_by=[end] if isinstance(size, int) and size else [])
    # `x[1:]` is as long as `x[:-1]`.
    if end == size and isinstance(start, int) and start > 0:
        start, end = 0, -start
    return symbols.function("slice", size, start, end, step)


@_rule("Pad")
def _pad(
    symbols: Symbols, x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None, **attributes: Any
) -> Dims:
    if (padded := _axes(x, axes, x.rank)) is None or pads.elements is None:
        return _of_rank(x.rank)
    amounts = (pads.elements[position :: len(padded)] for position in range(len(padded)))
    return _changed(x, {axis: symbols.sum([x.shape[axis], *both]) for axis, both in zip(padded, amounts, strict=True)})


@_rule("Resize")
def _resize(
    symbols: Symbols,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    **attributes: Any,
) -> Dims:
    axes = attributes.get("axes") or range(x.rank)
    if attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return _changed(x, dict.fromkeys(axes))
    if sizes is not None:
        return _changed(x, dict(zip(axes, sizes.elements or _of_rank(x.rank), strict=False)))
    if (
        scales is None
        or scales.constant is None
        or attributes.get("coordinate_transformation_mode", "")[:7] == "tf_crop"
    ):
        return _changed(x, dict.fromkeys(axes))
    factors = zip(axes, scales.constant.tolist(), strict=False)
    return _changed(x, {at: symbols.product([x.shape[at], int(by)]) if by % 1 == 0 else None for at, by in factors})


@_rule("TopK")
def _top_k(symbols: Symbols, x: Value, k: Value, *, axis: int = -1, **attributes: Any) -> Dims:
    return _changed(x, {axis: (k.elements or [None])[0]})


@_rule("DFT")
def _same_rank(symbols: Symbols, x: Value, *others: Value, **attributes: Any) -> Dims:
    return _of_rank(x.rank)


@_rule("Col2Im")
def _image(symbols: Symbols, x: Value, size: Value, block: Value, **attributes: Any) -> Dims:
    return [x.shape[0], None, *_content(size)]


@_rule("Trilu")
def _same(symbols: Symbols, x: Value, *others: Value, **attributes: Any) -> Dims:
    return x.shape


@_rule("Conv AveragePool LpPool MaxPool")
def _windowed(symbols: Symbols, x: Value, w: Value | None = None, bias: Value | None = None, **attributes: Any) -> Dims:
    geometry = {name: attributes[name] for name in ("strides", "dilations", "pads", "auto_pad") if name in attributes}
    sizes: list[Dim] = [x.shape[0], x.shape[1] if w is None else (w.known_shape or [None])[0]]
    if attributes.get("ceil_mode") or (w is not None and not all(isinstance(taps, int) for taps in w.shape[2:])):
        return [*sizes, *_of_rank(x.rank - 2)]
    kernel = attributes["kernel_shape"] if w is None else w.shape[2:]
    for size, window in zip(x.shape[2:], sliding_windows(x.shape[2:], kernel, **geometry), strict=True):
        extra = window.before + window.after - window.span + window.stride
        if isinstance(size, int):
            sizes.append(None)
        elif extra < 0:
            sizes.append(symbols.function(("window", extra, window.stride), size))
        else:
            sizes.append(symbols.quotient(symbols.sum([size, extra]), window.stride))
    return sizes


def _broadcast(symbols: Symbols, *shapes: Dims) -> Dims:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return [functools.reduce(symbols.broadcast, column) for column in columns][::-1]


def _content(vector: Value) -> Dims:
    if vector.elements is not None:
        return vector.elements
    if not vector.known_shape or not isinstance(length := vector.known_shape[0], int):
        raise GraphError("the rank is unknown")
    return _of_rank(length)


def _axes(x: Value, axes: Value | None, default_count: Dim) -> Sequence[int] | None:
    if axes is None:
        return range(default_count) if isinstance(default_count, int) else None
    return None if axes.constant is None else [x.axis(axis) for axis in axes.constant.reshape(-1).tolist()]


def _changed(x: Value, sizes: Mapping[int, Dim]) -> Dims:
    by_axis = {x.axis(axis): size for axis, size in sizes.items()}
    return [by_axis.get(axis, size) for axis, size in enumerate(x.shape)]


def _of_rank(rank: int) -> Dims:
    return [None] * rank


def _is_size(size: Dim) -> bool:
    return isinstance(size, str) or (size is not None and size >= 0)


def _rounded_up(symbols: Symbols, size: Dim, step: int) -> Dim:
    exact = symbols.quotient(size, step)
    return exact if symbols.product([exact, step]) == size else symbols.quotient(symbols.sum([size, step - 1]), step)
