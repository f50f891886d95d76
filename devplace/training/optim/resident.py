"""Parameters that stay on an accelerator, and their update there.

An optimizer is written once, in NumPy. Each step it is called on stand-ins that record its arithmetic, and the record
becomes an ONNX graph whose inputs include the scalars, so the graph is built once however the rate changes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from devplace.devices import Device
from devplace.distributed import Strategy
from devplace.graph import Builder
from devplace.runtime.ort import Binding, DeviceTensor, Program
from devplace.tensors import Array
from devplace.training.optim.optimizers import Optimizer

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


class _Recipe(NamedTuple):
    """Values are numbered: the weights, the slots, the gradient, the scratch, then one for each operation."""

    operations: tuple[tuple[str, tuple[int, ...]], ...]
    """An operation with no type is the next scalar."""
    results: tuple[int, ...]


class _StandIn(NDArrayOperatorsMixin):
    def __init__(self, number: int, record: Callable[[str, Sequence[Any]], int]) -> None:
        self.number, self._record = number, record

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = (), **options: Any) -> Any:
        name, operands = ("multiply", operands * 2) if ufunc is np.square else (ufunc.__name__, operands)
        if method != "__call__" or options or name not in _OPERATORS:
            return NotImplemented
        result = out[0] if out else _StandIn(0, self._record)
        result.number = self._record(_OPERATORS[name], operands)
        return result

    def __array__(self, *_: object, **__: object) -> Array:
        raise TypeError("the values are on the device")

    __bool__ = __array__


def _trace(optimizer: Optimizer, lr: float, count: int) -> tuple[_Recipe, list[float]]:
    operations: list[tuple[str, tuple[int, ...]]] = []
    scalars: list[float] = []
    given = len(optimizer.state_names) + 3

    def number_of(operand: Any) -> int:
        if isinstance(operand, _StandIn):
            return operand.number
        scalars.append(float(operand))
        return record("", ())

    def record(op_type: str, operands: Sequence[Any]) -> int:
        operations.append((op_type, tuple(map(number_of, operands))))
        return given + len(operations) - 1

    stand_ins: list[Any] = [_StandIn(number, record) for number in range(given)]
    weights, *state, gradient, scratch = stand_ins
    optimizer.update(weights, gradient, state, scratch, lr, count)
    return _Recipe(tuple(operations), tuple(array.number for array in (weights, *state))), scalars


def can_run_on_device(optimizer: Optimizer) -> bool:
    """Whether the optimizer keeps to the arithmetic that can be recorded."""
    try:
        _trace(optimizer, 1.0, 1)
    except (TypeError, AttributeError):
        return False
    return True


class ResidentParameters:
    """The device's copy of a strategy's parameters and slots. `tensors[0]` is another tensor after each update."""

    def __init__(self, strategy: Strategy, optimizer: Optimizer, device: Device) -> None:
        self._host = (strategy.parameters, *strategy.slots)
        self._optimizer, self._device = optimizer, device
        self.tensors = [DeviceTensor.from_array(array, device) for array in self._host]
        # ONNX Runtime does not order the reads and writes of one buffer, so each update writes to the other set.
        self._spares = [DeviceTensor.from_array(array, device) for array in self._host]
        self._bindings: dict[_Recipe, Binding] = {}

    def update(self, gradient: Array, lr: float, count: int) -> None:
        recipe, scalars = _trace(self._optimizer, lr, count)
        if recipe not in self._bindings:
            self._bindings[recipe] = self._compile(recipe, len(scalars))
        self._bindings[recipe].bind(
            {"gradient": gradient, "scalars": np.array(scalars, np.float32)}
            | {f"old {index}": tensor for index, tensor in enumerate(self.tensors)},
            {f"new {index}": tensor for index, tensor in enumerate(self._spares)},
        ).run()
        self.tensors, self._spares = self._spares, self.tensors

    def download(self) -> None:
        """Bring the strategy's arrays up to date."""
        for array, tensor in zip(self._host, self.tensors, strict=True):
            array[...] = tensor.numpy()

    def _compile(self, recipe: _Recipe, scalar_count: int) -> Binding:
        g = Builder("update")
        shape = self._host[0].shape
        values = [g.input(f"old {index}", np.float32, shape) for index in range(len(self._host))]
        values += [g.input("gradient", np.float32, shape), g.full(shape, 0, np.float32)]
        scalars = g.input("scalars", np.float32, [scalar_count])
        unread = (scalars.slice(0, index, index + 1) for index in range(scalar_count))
        for op_type, operands in recipe.operations:
            values.append(g.op(op_type, *(values[number] for number in operands)) if op_type else next(unread))
        for index, number in enumerate(recipe.results):
            g.output(f"new {index}", values[number])
        return Program.of(g.finish(), self._device, threads=1).bind()
