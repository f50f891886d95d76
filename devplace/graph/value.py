"""A tensor in a graph under construction: what is known of it, and NumPy-like ways to use it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from devplace.errors import GraphError
from devplace.graph.symbols import UNNAMED
from devplace.tensors import Array, Dim, DType, TensorSpec

if TYPE_CHECKING:
    from devplace.graph.builder import Builder

_TO_THE_END = np.iinfo(np.int64).max


class SequenceSpec(TensorSpec):
    """The type of a sequence of tensors, and what their shapes have in common."""


@dataclass(eq=False, slots=True)
class Value:
    """A tensor in a graph that is being built. It has NumPy's operators, which add nodes.

    Attributes:
        g: Its builder.
        dtype: Its element type.
        known_shape: Its sizes, or None if its rank is unknown. Each is an int or a symbol, so two shapes that compare
            equal are equal.
        constant: Its content, if that is known before the graph runs.
    """

    g: Builder = field(repr=False)
    ir: ir.Value
    dtype: DType
    known_shape: tuple[int | str, ...] | None
    constant: Array | None = field(default=None, repr=False)
    elements: tuple[Dim, ...] | None = field(default=None, repr=False)
    """The content of a vector or scalar of sizes, as far as it is known."""
    usual_rank: int = field(default=1, repr=False)
    """Where the rank is unknown, the one to declare if this becomes an output."""
    items: SequenceSpec | None = field(default=None, repr=False)
    """Set where this is a sequence of tensors. It has no shape of its own then."""

    __array_ufunc__ = None  # So that `array + value` comes to `__radd__`.

    @property
    def shape(self) -> tuple[int | str, ...]:
        """Its sizes, each an int or a symbol. It raises GraphError where the rank is only known at run time."""
        if self.known_shape is None:
            raise GraphError(f"the rank of {self.ir.name!r} is only known at run time, and is needed before")
        return self.known_shape

    @property
    def rank(self) -> int:
        """Its number of axes. It raises GraphError where that is only known at run time."""
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        """Whether all its sizes are numbers."""
        return self.known_shape is not None and str not in map(type, self.known_shape)

    @property
    def spec(self) -> TensorSpec:
        """The type and shape as users see them."""
        if self.known_shape is None:
            return TensorSpec(self.dtype, None)
        return TensorSpec(self.dtype, tuple(None if str(d).startswith(UNNAMED) else d for d in self.known_shape))

    def axis(self, axis: int) -> int:
        """Count an axis from the front.

        Args:
            axis: The axis, which may be negative.

        Returns:
            The same axis, not negative.

        Raises:
            GraphError: The axis does not exist, or the rank is unknown.
        """
        if not -self.rank <= axis < self.rank:
            raise GraphError(f"axis {axis} does not exist in {self.ir.name!r}, which is {self.spec}")
        return axis % self.rank

    def dim(self, axis: int) -> Size:
        """Give one size, to compute with.

        Args:
            axis: The axis.

        Returns:
            An int where it is known, and else an int64 value of shape [1].

        Raises:
            GraphError: The axis does not exist.
        """
        if self.known_shape is not None:
            axis = self.axis(axis)
            if isinstance(size := self.known_shape[axis], int):
                return size
            if (computed := self.g.size_from_inputs(size)) is not None:
                return computed
        return self.g.op("Shape", self, start=axis, end=axis + 1 or None)

    @property
    def dims(self) -> list[Size]:
        """`dim` of each axis."""
        return [self.dim(axis) for axis in range(self.rank)]

    def size(self, start: int = 0, stop: int | None = None) -> Size:
        """Multiply the sizes of a range of axes.

        Args:
            start: The first axis.
            stop: The axis behind the last, or None for all the rest.

        Returns:
            The product, in the form that `dim` gives.
        """
        dims = [self.dim(axis) for axis in range(self.rank)[start:stop]]
        total: Size = math.prod(dim for dim in dims if isinstance(dim, int))
        for dim in dims:
            if isinstance(dim, Value):
                total = dim * total
        return total

    def cast(self, dtype: DTypeLike) -> Value:
        """Convert the elements.

        Args:
            dtype: The new type.

        Returns:
            The converted value.
        """
        return self.g.op("Cast", self, to=np.dtype(dtype))

    def reshape(self, dims: Sequence[Size]) -> Value:
        """Reshape as in NumPy.

        Args:
            dims: The new sizes. 0 is a size, and -1 takes the rest, which fails at run time beside a size of 0.

        Returns:
            The reshaped value.
        """
        free = [axis for axis, dim in enumerate(dims) if isinstance(dim, Value) and dim.constant is None]
        target = self.g.sizes(dims)
        sizes = target.elements or tuple((self.g.sizes([dim]).elements or (None,))[0] for dim in dims)
        if sizes == self.known_shape:
            return self
        if not free or 0 in sizes:
            return self.g.op("Reshape", self, target, allowzero=int(0 in sizes) or None)
        # A constant target reads better and runs faster, and 0 or -1 can often stand for dynamic sizes.
        own = self.known_shape or ()
        if all(axis < len(own) and sizes[axis] == own[axis] for axis in free):
            result = self.g.op("Reshape", self, [0 if axis in free else size for axis, size in enumerate(sizes)])
        elif len(free) == 1 and -1 not in sizes:
            result = self.g.op("Reshape", self, [-1 if axis in free else size for axis, size in enumerate(sizes)])
        else:
            result = self.g.op("Reshape", self, target, allowzero=int(-1 not in sizes))
        return self.g.refine(result, [None if size == -1 else size for size in sizes])

    def reshape_like(self, other: Value) -> Value:
        """Take the shape of another value.

        Args:
            other: A value with as many elements.

        Returns:
            The reshaped value.
        """
        if other.known_shape is None:
            return self.g.op("Reshape", self, self.g.op("Shape", other), allowzero=1)
        return self.reshape(other.dims)

    def flatten(self, axis: int = 1) -> Value:
        """Make a matrix, also of an empty tensor.

        Args:
            axis: The first axis that goes into the columns.

        Returns:
            The matrix.
        """
        if self.known_shape is not None and self.rank == 2 and axis in (1, -1):
            return self
        return self.g.op("Flatten", self, axis=axis)

    def ravel(self) -> Value:
        """Drop its shape.

        Returns:
            All its elements, as a vector.
        """
        return self if self.known_shape is not None and self.rank == 1 else self.g.op("Reshape", self, [-1])

    def transpose(self, *perm: int) -> Value:
        """Reorder the axes.

        Args:
            *perm: The old axis at each new place. With none, the axes are reversed.

        Returns:
            The transposed value.
        """
        return self.g.op("Transpose", self, perm=list(perm or reversed(range(self.rank)))) if self.rank > 1 else self

    def move_axis(self, source: int, target: int) -> Value:
        """Move one axis, and keep the order of the others.

        Args:
            source: Where it is.
            target: Where it goes.

        Returns:
            The transposed value.

        Raises:
            GraphError: The axis does not exist, or the rank is unknown.
        """
        perm = [axis for axis in range(self.rank) if axis != self.axis(source)]
        perm.insert(self.axis(target), self.axis(source))
        return self.transpose(*perm)

    def unsqueeze(self, *axes: int) -> Value:
        """Insert axes of size 1.

        Args:
            *axes: Their places in the result.

        Returns:
            The reshaped value.
        """
        return self.g.op("Unsqueeze", self, axes) if axes else self

    def squeeze(self, *axes: int) -> Value:
        """Remove axes of size 1.

        Args:
            *axes: Which ones. With none, nothing is removed.

        Returns:
            The reshaped value.
        """
        return self.g.op("Squeeze", self, axes) if axes else self

    def with_rank(self, rank: int) -> Value:
        """Append axes of size 1, so that it broadcasts from the front.

        Args:
            rank: The rank of the result.

        Returns:
            The reshaped value.
        """
        return self.unsqueeze(*range(self.rank, rank))

    def expand(self, dims: Sequence[Size]) -> Value:
        """Broadcast it.

        Args:
            dims: The sizes to broadcast with.

        Returns:
            The repeated value.
        """
        return self.g.op("Expand", self, self.g.sizes(dims))

    def slice(self, axis: int, start: Size = 0, stop: Size | None = None, step: int = 1) -> Value:
        """Take `start:stop:step` along one axis, as in Python.

        Args:
            axis: The axis.
            start: The first index.
            stop: The index behind the last, or None to go to the end.
            step: The distance between indices.

        Returns:
            The slice.
        """
        last = (_TO_THE_END if step > 0 else -_TO_THE_END) if stop is None else stop
        steps = None if step == 1 else [step]
        return self.g.op("Slice", self, self.g.sizes([start]), self.g.sizes([last]), [axis], steps)

    def gather(self, indices: Operand, axis: int = 0) -> Value:
        """Take entries along one axis, as `numpy.take` does.

        Args:
            indices: Their indices, in any shape.
            axis: The axis.

        Returns:
            The entries.
        """
        return self.g.op("Gather", self, indices, axis=axis)

    def reduce(self, how: str, axes: Sequence[int] | None = None, keepdims: bool = False) -> Value:
        """Reduce along axes.

        Args:
            how: Sum, Mean, Max, L2, or the end of the name of another of ONNX's reductions.
            axes: The axes. None reduces every axis, and an empty list none.
            keepdims: Whether they stay, with size 1.

        Returns:
            The reduced value.
        """
        if axes is not None and not axes:
            return self.unsqueeze(0).reduce(how, [0]) if how.startswith(("L", "SumSquare")) else self
        # ONNX Runtime ignores negative axes when the input is empty.
        axes = axes if axes is None or self.known_shape is None else sorted(map(self.axis, axes))
        return self.g.op(f"Reduce{how}", self, axes, keepdims=int(keepdims))

    def sum(self, axes: Sequence[int] | None = None, keepdims: bool = False) -> Value:
        """Add up along axes.

        Args:
            axes: The axes. None reduces every axis, and an empty list none.
            keepdims: Whether they stay, with size 1.

        Returns:
            The sums.
        """
        return self.reduce("Sum", axes, keepdims)

    def equal(self, other: Operand) -> Value:
        """Compare element by element, which `==` does not.

        Args:
            other: What to compare with.

        Returns:
            Booleans.
        """
        return self.g.op("Equal", self, other)

    def __add__(self, other: Operand) -> Value:
        return self.g.op("Add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return self.g.op("Add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.g.op("Sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.g.op("Sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.g.op("Mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return self.g.op("Mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.g.op("Div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.g.op("Div", other, self)

    def __floordiv__(self, other: Operand) -> Value:
        """For integers. It rounds toward zero, as in C."""
        return self.g.op("Div", self, other)

    def __rfloordiv__(self, other: Operand) -> Value:
        return self.g.op("Div", other, self)

    def __mod__(self, other: Operand) -> Value:
        """For integers. It takes the divisor's sign, as in Python."""
        return self.g.op("Mod", self, other)

    def __matmul__(self, other: Operand) -> Value:
        return self.g.op("MatMul", self, other)

    def __rmatmul__(self, other: Operand) -> Value:
        return self.g.op("MatMul", other, self)

    def __neg__(self) -> Value:
        return self.g.op("Neg", self)

    def __lt__(self, other: Operand) -> Value:
        return self.g.op("Less", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.g.op("LessOrEqual", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.g.op("Greater", self, other)

    def __ge__(self, other: Operand) -> Value:
        return self.g.op("GreaterOrEqual", self, other)

    def __and__(self, other: Operand) -> Value:
        return self.g.op("And", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.g.op("Or", self, other)

    def __invert__(self) -> Value:
        return self.g.op("Not", self)

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth until it runs: compare it with None, or use `branch`")


Size: TypeAlias = int | Value
"""A size: an int where it is known, else an int64 value of shape [1]. Python's arithmetic works on both."""

Operand: TypeAlias = Value | Array | np.generic | float | Sequence[Any]
"""An input of a node. Python numbers and lists take the type that the node needs; NumPy's keep their own."""
