"""The exact Int8 rounding without float64: a value is compared with those at which its result steps up."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from devplace.graph import Value
from devplace.lowering.forms import Lowered, Site
from devplace.tensors import Array

_LEVELS = 256
_INT32 = np.iinfo(np.int32)
_STEPS: dict[str, Callable[..., Any]] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Clip": np.clip}


def round_by_table(site: Site, steps: Value) -> Lowered:
    """For the Cast to uint8 that ends an Int8 operator. What comes before it is a rising function of its integers."""
    if not site.origin.startswith("Int8") or steps.dtype != np.float64 or site.results[0].dtype != np.uint8:
        return None
    g, sources = site.g, _sources(steps)
    if sources is None:
        return None
    if len(sources) == 2 and all(_parts(source)[1][0].dtype == np.uint8 for source in sources):
        table = _evaluate(steps, dict(zip(sources, np.indices((_LEVELS, _LEVELS), np.float64), strict=True)))
        first, second = (_as_words(source) for source in sources)
        return g.constant(table.astype(np.uint8).ravel()).gather(first * _LEVELS + second)
    if len(sources) != 1:
        return None
    sums, thresholds = _as_words(sources[0]), _thresholds(steps, sources[0])
    # In float32 the result is at most one level off.
    level = _estimate(steps, {sources[0]: sums.cast(np.float32)}).cast(np.int32)
    lowest, following = (g.constant(part).gather(level) for part in (thresholds[:-1], thresholds[1:]))
    return (level - (sums < lowest).cast(np.int32) + (sums >= following).cast(np.int32)).cast(np.uint8)


def quantize_by_table(site: Site, x: Value, scale: Value) -> Lowered:
    """For the Div that starts an Int8Quantize, which a product with the reciprocal would round otherwise at a tie."""
    if site.origin != "Int8Quantize" or scale.constant is None or x.dtype != np.float32:
        return None
    g, levels = site.g, np.arange(-_LEVELS, _LEVELS + 2)
    ties = ((levels - 0.5) * scale.constant.item()).astype(np.float32)
    nearby = np.sort((ties.view(np.int32) + np.arange(-4, 5, dtype=np.int32)[:, None]).view(np.float32), axis=0)
    thresholds = np.where(np.rint(nearby / scale.constant.reshape(())) >= levels, nearby, np.inf).min(0)
    level = g.op("Clip", g.op("Round", x / scale), -_LEVELS, _LEVELS)
    lowest, following = (
        g.constant(t).gather((level + _LEVELS).cast(np.int32)) for t in (thresholds[:-1], thresholds[1:])
    )
    return level - (x < lowest).cast(x.dtype) + (x >= following).cast(x.dtype)


def transpose_first(site: Site, x: Value) -> Lowered:
    """Keep a Transpose out of the float64 steps, so that they are a function of single elements."""

    def moved(value: Value) -> Value:
        op_type, inputs = _parts(value)
        if value.rank == 0:
            return value
        if op_type == "Cast":
            return site.again(inputs[0])[0].cast(value.dtype)
        is_step = op_type in _STEPS and all(given.rank in (0, x.rank) for given in inputs)
        return site.g.op(op_type, *map(moved, inputs)) if is_step else site.again(value)[0]

    return moved(x) if site.origin.startswith("Int8") and x.dtype == np.float64 else None


def _parts(value: Value) -> tuple[str, list[Value]]:
    node = value.ir.producer()
    return ("", []) if node is None else (node.op_type, [value.g.wrap(given) for given in node.inputs if given])


def _is_sum(value: Value) -> bool:
    """Whether it only adds up integers."""
    op_type, inputs = _parts(value)
    if value.constant is not None:
        return bool(np.all(value.constant % 1 == 0))
    return (
        op_type == "Cast"
        or (op_type == "Add" and all(map(_is_sum, inputs)))
        or (op_type == "ReduceSum" and _is_sum(inputs[0]))
    )


def _sources(value: Value) -> list[Value] | None:
    """The sums of integers that the value depends on; None if it takes more than those and scalar constants."""
    op_type, inputs = _parts(value)
    if value.constant is not None:
        return [] if value.constant.size == 1 else None
    if _is_sum(value):
        return [value]
    found = [_sources(given) for given in inputs]
    if op_type not in _STEPS or None in found:
        return None
    return list(dict.fromkeys(source for sources in found for source in sources or ()))


def _as_words(value: Value) -> Value:
    op_type, inputs = _parts(value)
    if op_type == "Add":
        return _as_words(inputs[0]) + _as_words(inputs[1])
    if op_type == "ReduceSum":
        return value.g.op("ReduceSum", _as_words(inputs[0]), *inputs[1:], keepdims=value.rank == inputs[0].rank)
    return (inputs[0] if inputs else value).cast(np.int32)


def _evaluate(value: Value, given: Mapping[Value, Array]) -> Array:
    if value in given or value.constant is not None:
        return given[value] if value.constant is None else value.constant.reshape(())
    op_type, inputs = _parts(value)
    return np.asarray(_STEPS[op_type](*(_evaluate(each, given) for each in inputs)))


def _estimate(value: Value, given: Mapping[Value, Value]) -> Value:
    if value in given or value.constant is not None:
        return given.get(value, value).cast(np.float32)
    op_type, inputs = _parts(value)
    return value.g.op(op_type, *(_estimate(each, given) for each in inputs))


def _thresholds(steps: Value, source: Value) -> Array:
    """For each level and one more, the lowest sum that reaches it, by bisection."""
    levels = np.arange(_LEVELS + 1)
    low, high = np.full_like(levels, _INT32.min), np.full_like(levels, _INT32.max)
    for _ in range(_INT32.bits):
        middle = (low + high) // 2
        reaches = _evaluate(steps, {source: middle.astype(np.float64)}) >= levels
        low, high = np.where(reaches, low, middle + 1), np.where(reaches, middle, high)
    return high.astype(np.int32)
