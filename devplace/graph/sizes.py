"""The content of small integer tensors that hold sizes, followed through the arithmetic that exporters write."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from devplace.graph.symbols import Symbols
from devplace.graph.value import Value
from devplace.tensors import Array, Dim

Elements = tuple[Dim, ...]


def computed_elements(
    symbols: Symbols, op_type: str, values: Sequence[Value], attributes: Mapping[str, Any]
) -> Elements | None:
    """The content of an output that holds sizes. None stands for a size that is new."""
    if op_type in ("Shape", "Size") and (shape := values[0].known_shape) is not None:
        return (
            shape[attributes.get("start") : attributes.get("end")] if op_type == "Shape" else (symbols.product(shape),)
        )
    if op_type == "Where" and (condition := values[0].constant) is not None:
        rows = _broadcast([tuple(condition.reshape(-1).tolist()), values[1].elements, values[2].elements])
        return None if rows is None else tuple(chosen if holds else otherwise for holds, chosen, otherwise in rows)
    parts = [value.elements for value in values if value.elements is not None]
    if not parts or len(parts) < len(values):
        return None
    if op_type == "Concat":
        return sum(parts, ())
    if op_type in ("Squeeze", "Unsqueeze", "Reshape", "Identity", "Cast", "CastLike"):
        return parts[0]
    operands = [value.constant for value in values[1:] if value.constant is not None]
    if op_type in ("Gather", "Slice") and len(operands) == len(values) - 1:
        return _picked(parts[0], op_type, operands)
    if op_type == "Abs":
        return tuple(abs(size) if isinstance(size, int) else size for size in parts[0])
    if op_type in ("Add", "Sub") and (rows := _broadcast(parts)) is not None:
        results = tuple(symbols.sum(row) if op_type == "Add" else symbols.difference(*row) for row in rows)
        return None if None in results else results
    if any(isinstance(size, int) and size < 0 for part in parts for size in part):
        return None
    if op_type == "ReduceProd":
        return (symbols.product(parts[0]),) if len(parts) == 1 or parts[1] else None
    combine: Callable[[Sequence[Dim]], Dim] | None = {
        "Mul": symbols.product,
        "Div": lambda row: symbols.quotient(*row),
        "Max": lambda row: _extreme(symbols, row, max),
        "Min": lambda row: _extreme(symbols, row, min),
    }.get(op_type)
    return None if combine is None or (rows := _broadcast(parts)) is None else tuple(map(combine, rows))


def compared_elements(values: Sequence[Value]) -> list[bool] | None:
    """The result of Equal, where it is certain. Exporters compare sizes with -1 before each Expand."""
    rows = _broadcast([value.elements for value in values])
    if rows is None or any(None in row for row in rows):
        return None
    for a, b in rows:
        numbers = [size for size in (a, b) if isinstance(size, int)]
        if a != b and len(numbers) < 2 and min(numbers, default=0) >= 0:
            return None
    return [a == b for a, b in rows]


def _picked(source: Elements, op_type: str, operands: Sequence[Array]) -> Elements | None:
    if op_type == "Slice":
        return source[int(operands[0][0]) : int(operands[1][0]) : int(operands[3][0]) if len(operands) > 3 else 1]
    indices = operands[0].reshape(-1)
    return (
        tuple(source[index] for index in indices)
        if np.all((-len(source) <= indices) & (indices < len(source)))
        else None
    )


def _extreme(symbols: Symbols, sizes: Sequence[Dim], choose: Callable[..., int]) -> Dim:
    def wins(size: Dim, other: Dim) -> bool:
        lead = symbols.difference(size, other) if choose is max else symbols.difference(other, size)
        return isinstance(lead, str) or (lead is not None and lead >= 0)

    winners = (size for size in sizes if all(wins(size, other) for other in sizes))
    return next(winners, symbols.function(choose, *sizes))


def _broadcast(parts: Sequence[Elements | None]) -> list[Elements] | None:
    """The operands of each element of an elementwise result."""
    known = [part for part in parts if part]
    if len(known) < len(parts):
        return None
    length = max(map(len, known))
    return list(zip(*(part * (length // len(part)) for part in known), strict=True))
