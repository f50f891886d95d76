"""Descriptions of tensors, shared by every layer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

__all__ = ["TensorSpec"]

Array = NDArray[Any]
DType = np.dtype[Any]

Dim = int | str | None
"""A size; or the name of a free one, equal wherever the name recurs; or None for one of which nothing is known."""


InputSpecs = Mapping[str, tuple[DTypeLike | None, Sequence[Dim] | None]]
"""Each input's (dtype, shape). Either may be None, to be inferred."""

GivenInputs = Mapping[str, tuple[DTypeLike | int | None, Sequence[Dim] | None] | Sequence[Dim]]
"""What callers may write: also a shape alone, or ONNX's number for the dtype, as Caffe2's own exporter took it."""


class TensorSpec(NamedTuple):
    """An element type and a shape. The shape is None where even the rank is unknown."""

    dtype: DType
    shape: tuple[Dim, ...] | None

    @classmethod
    def of(cls, array: Array) -> "TensorSpec":
        return cls(array.dtype, array.shape)

    @property
    def nbytes(self) -> int | None:
        """None unless every size is known."""
        sizes = [dim for dim in self.shape or () if isinstance(dim, int)]
        if self.shape is None or len(sizes) < len(self.shape):
            return None
        return math.prod(sizes) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name}{format_shape(self.shape)}"


def format_shape(shape: tuple[Dim, ...] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"
