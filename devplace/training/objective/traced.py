"""What a loss function computes with: stand-ins for arrays, which add to the graph whatever is done to them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from devplace.errors import DevplaceWarning, UsageError
from devplace.graph import Builder, Value
from devplace.tensors import Array, DType
from devplace.training.objective.numpy_functions import FUNCTIONS, apply_ufunc, as_value, index, unsupported


class TargetCheck(NamedTuple):
    """What a loss demands of an array of the data."""

    input: str
    wrong: Callable[[Array], tuple[Array, Array]]
    """Gives numbers whose first axis counts the samples, and which of them are wrong."""
    problem: str
    """With `{value}` and `{sample}`."""
    ignored: int | None = None


@dataclass
class Tape:
    """The graph that a loss is being added to, and what the built-in losses have noted on the way."""

    g: Builder
    checks: list[TargetCheck] = field(default_factory=list)
    accuracies: list[Callable[[], tuple[Value, Value]]] = field(default_factory=list)
    """Each builds how many predictions are right, and how many count."""
    label_counts: list[Value] = field(default_factory=list)
    """The sums that only count the checked labels that are not ignored."""
    gathers: bool = False


class Traced(NDArrayOperatorsMixin):
    """An array whose values do not exist yet. NumPy's operators, indexing, methods and functions work on it.

    A size in `shape` is an int where it is the same in every batch, and otherwise a `Traced` number.
    """

    def __init__(self, value: Value, tape: Tape) -> None:
        self.value, self.tape = as_value(tape.g, value), tape

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each axis."""
        return tuple(self._size(size) for size in self.value.dims)

    @property
    def size(self) -> Any:
        """The number of values."""
        return self._size(self.value.size())

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.value.rank

    @property
    def dtype(self) -> DType:
        """float32, int64 or bool."""
        return self.value.dtype

    @property
    def T(self) -> "Traced":
        """With the axes reversed."""
        return Traced(self.value.transpose(), self.tape)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = (), **options: Any) -> Any:
        if method != "__call__" or options or not all(isinstance(each, Traced) for each in out):
            raise unsupported(f"{ufunc.__name__}.{method}" if method != "__call__" else f"{ufunc.__name__} in place")
        if ufunc in (np.add, np.subtract, np.multiply, np.divide):
            _warn_of_crossing(*_unwrapped(operands))
        result = Traced(apply_ufunc(self.tape.g, ufunc, _unwrapped(operands)), self.tape)
        for each in out:
            each.value = result.value
        return out[0] if out else result

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function.__name__ in ("shape", "size", "ndim"):
            return getattr(self, function.__name__)
        return self._call(function.__name__, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name not in FUNCTIONS:
            raise AttributeError(f"a traced array has no {name!r}. It has NumPy's usual methods")
        return lambda *arguments, **keywords: self._call(name, self, *arguments, **keywords)

    def __getitem__(self, key: Any) -> "Traced":
        return Traced(index(self.tape.g, self.value, _unwrapped(key)), self.tape)

    def __len__(self) -> int:
        return size if isinstance(size := self.value.dim(0), int) else self._refuse("Write x.shape[0] for len(x)")

    def __iter__(self) -> Any:
        return (self[place] for place in range(len(self)))

    def __bool__(self) -> bool:
        self._refuse("Choose with np.where, not with `if`")

    def __index__(self) -> int:
        self._refuse("Make arrays with `like`: np.arange(n, like=n), np.eye(n, like=n), np.array(table, like=x)[x]")

    def __array__(self, *_: object, **__: object) -> Array:
        return np.array(self.__index__())

    def __repr__(self) -> str:
        return f"<traced {self.value.spec}>"

    def _call(self, name: str, /, *arguments: Any, **keywords: Any) -> "Traced":
        if (function := FUNCTIONS.get(name)) is None:
            raise unsupported(name)
        named = {keyword: _unwrapped(each) for keyword, each in keywords.items()}
        return Traced(function(self.tape.g, *_unwrapped(arguments), **named), self.tape)

    def _size(self, size: int | Value) -> Any:
        return size if isinstance(size, int) else Traced(self.tape.g.scalar(size), self.tape)

    def _refuse(self, remedy: str) -> NoReturn:
        raise UsageError(f"a loss is traced once, before any batch has values or sizes. {remedy}.")


def _warn_of_crossing(*operands: Any) -> None:
    """A column of predictions and a row of targets pair all samples, which only `[:, None]` asks for."""
    for column, row in (operands, operands[::-1]):
        is_data = isinstance(row, Value) and row.ir.is_graph_input() and row.rank == 1
        if is_data and isinstance(column, Value) and column.known_shape == (*row.shape, 1):
            node = column.ir.producer()
            if node is not None and node.op_type != "Unsqueeze":
                message = (
                    "the loss combines a value of the shape [N, 1] with an array of the shape [N]. They broadcast to "
                    "[N, N]. To pair each sample with its own target, index the first with [:, 0]."
                )
                warnings.warn(message, DevplaceWarning, stacklevel=2)


def _unwrapped(x: Any) -> Any:
    if isinstance(x, slice):
        return slice(*_unwrapped((x.start, x.stop, x.step)))
    if isinstance(x, tuple | list):
        return type(x)(map(_unwrapped, x))
    return x.value if isinstance(x, Traced) else x.item() if isinstance(x, np.integer) else x
