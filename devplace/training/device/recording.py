"""Arithmetic that is written in NumPy, recorded for a device.

Each step an update is called on stand-ins for its arrays. The record becomes an ONNX graph whose inputs include the
numbers that it met, so the graph is built once however the rate changes. What cannot be recorded raises a TypeError or
an AttributeError.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from devplace.graph import Builder, Value
from devplace.tensors import Array

_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "power": "Pow",
    "sqrt": "Sqrt",
    "absolute": "Abs",
    "negative": "Neg",
    "sign": "Sign",
}
_INPUT, _NUMBER = "input", "number"


class Recording(NamedTuple):
    """All of some arithmetic but its numbers. Each operation makes a value, and its operands are earlier ones."""

    operations: tuple[tuple[str, tuple[Any, ...]], ...]
    results: tuple[tuple[str, int], ...]

    def build(self, g: Builder, input_of: Callable[[str], Value], numbers: Sequence[Value]) -> dict[str, Value]:
        values, unread = list[Value](), iter(numbers)
        for kind, operands in self.operations:
            if kind in (_INPUT, _NUMBER):
                values.append(input_of(*operands) if kind == _INPUT else next(unread))
            else:
                values.append(g.op(kind, *(values[place] for place in operands)))
        return {name: values[place] for name, place in self.results}


class Recorder:
    """With `shares_numbers`, equal numbers are one input, and so the record depends on which of them are equal."""

    def __init__(self, *, shares_numbers: bool = False) -> None:
        self.numbers: list[float] = []
        self._shares_numbers, self._places = shares_numbers, dict[float, int]()
        self._operations: list[tuple[str, tuple[Any, ...]]] = []

    def input(self, name: str, shape: Sequence[int]) -> Any:
        return StandIn(self, self._add(_INPUT, (name,)), tuple(shape))

    def apply(self, op_type: str, operands: Sequence[Any]) -> int:
        return self._add(op_type, tuple(map(self._place_of, operands)))

    def finish(self, results: Mapping[str, "StandIn"]) -> Recording:
        return Recording(tuple(self._operations), tuple((name, result.place) for name, result in results.items()))

    def _place_of(self, operand: Any) -> int:
        if isinstance(operand, StandIn):
            return operand.place
        if np.size(operand) != 1:
            raise TypeError("the other operand is on the host")
        number = float(np.asarray(operand).item())
        if not (self._shares_numbers and number in self._places):
            self.numbers.append(number)
            self._places[number] = self._add(_NUMBER, ())
        return self._places[number]

    def _add(self, kind: str, operands: tuple[Any, ...]) -> int:
        self._operations.append((kind, operands))
        return len(self._operations) - 1


class StandIn(NDArrayOperatorsMixin):
    """Takes element-wise arithmetic with numbers, and with stand-ins of its own shape."""

    def __init__(self, recorder: Recorder, place: int, shape: tuple[int, ...]) -> None:
        self._recorder, self.place, self.shape = recorder, place, shape
        self.ndim, self.size = len(shape), math.prod(shape)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = (), **options: Any) -> Any:
        name, operands = ("multiply", operands * 2) if ufunc is np.square else (ufunc.__name__, operands)
        result = out[0] if out else self.copy()
        is_alike = all(each.shape == self.shape for each in (*operands, result) if isinstance(each, StandIn))
        if method != "__call__" or options or name not in _OPERATORS or not (is_alike and isinstance(result, StandIn)):
            return NotImplemented
        result.place = self._recorder.apply(_OPERATORS[name], operands)
        return result

    def __setitem__(self, where: Any, value: Any) -> None:
        if where is not ... or not isinstance(value, StandIn) or value.shape != self.shape:
            raise TypeError("only a whole array can be assigned")
        self.place = value.place

    def __array__(self, *_: object, **__: object) -> Array:
        raise TypeError("the values are on the device")

    __bool__ = __array__

    def copy(self, order: str = "K") -> "StandIn":
        return StandIn(self._recorder, self.place, self.shape)

    def reshape(self, shape: tuple[int, ...]) -> "StandIn":
        if shape != self.shape:
            raise TypeError("the shape cannot change")
        return self

    def clip(self: Any, min: float, max: float, out: Any = None) -> Any:
        return np.minimum(np.maximum(self, min), max, out=out)
