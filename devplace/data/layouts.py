"""How the samples lie in each array that a model takes.

Datasets, loaders and ranks see every column with its samples first. This is the way there from the arrays that the
model takes, such as time-major sequences or ids beside their lengths, and the way back.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from devplace.data.arrays import ArraySource
from devplace.data.dataset import column_for, find_column
from devplace.data.ragged import RAGGED, Ragged
from devplace.errors import DataError
from devplace.tensors import Array, Dim, TensorSpec, format_shape

Shape = tuple[Dim, ...]

GIVEN, BY_SHAPE = "as given", "by its shape"


class SampleLayout(NamedTuple):
    axis: int = 0
    """Of the batch. It may count from the end."""
    lengths: str | None = None
    """For ragged values, the array that has how many of them each sample has."""
    reason: str = ""

    @property
    def is_plain(self) -> bool:
        return not (self.axis or self.lengths)

    def by_sample(self, spec: TensorSpec) -> TensorSpec:
        """From what the model takes."""
        if not spec.shape:
            return spec
        if self.lengths:
            return TensorSpec(spec.dtype, ("N", RAGGED, *spec.shape[1:]))
        at = self.axis % len(spec.shape)
        return TensorSpec(spec.dtype, ("N", *spec.shape[:at], *spec.shape[at + 1 :]))

    def fed_shape(self, shape: Shape, batch: Dim) -> Shape:
        """From the shape with the samples first."""
        if self.lengths:
            return (f"sum_of_{self.lengths}", *shape[2:])
        at = self.axis % len(shape)
        return (*shape[1 : at + 1], batch, *shape[at + 1 :])

    def fed_spec(self, spec: TensorSpec) -> TensorSpec:
        return spec._replace(shape=self.fed_shape(spec.shape, spec.shape[0])) if spec.shape else spec

    def fed(self, column: Any) -> Array:
        if self.lengths:
            return np.ascontiguousarray(column.values)
        return np.ascontiguousarray(np.moveaxis(column, 0, self.axis) if self.axis else column)


_PLAIN = SampleLayout()


class Layouts:
    """Those that the model or the user has told. The first data that is seen settles those of the other columns."""

    def __init__(
        self, told: Mapping[str, SampleLayout] | None = None, inputs: Mapping[str, int | None] | None = None
    ) -> None:
        self.known = dict(told or {})
        self.inputs = dict(inputs or {})
        """The ranks of the model's, in the order in which a database's unnamed columns feed them."""
        self.is_plain = all(layout.is_plain for layout in self.known.values())
        for name, layout in list(self.known.items()):
            self.known.setdefault(name.rpartition("/")[2], layout)

    def __getitem__(self, name: str) -> SampleLayout:
        return self.known.get(find_column(name, self.known) or name, _PLAIN)

    def by_sample(self, arrays: Mapping[str, Array], what: str) -> Mapping[str, Array]:
        """Views, with the samples first, of arrays that are as the model takes them."""
        if self.is_plain:
            return arrays
        if not self.known.keys() >= arrays.keys():
            self._settle(arrays, what)
        return {name: self._turned(name, arrays, what) for name in arrays}

    def fed(self, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        return arrays if self.is_plain else {name: self[name].fed(column) for name, column in arrays.items()}

    def settle_by_sample(self, shapes: Mapping[str, Shape]) -> None:
        """From columns that have their samples first. One that is as long as a sequence lies as that does."""
        sequences = [(shape, self[name].axis) for name, shape in shapes.items() if self[name].axis > 0]
        for name, shape in shapes.items() if not self.is_plain else ():
            if not find_column(name, self.known):
                alike = (axis for other, axis in sequences if shape[1 : axis + 1] == other[1 : axis + 1])
                self.known[name] = SampleLayout(next(alike, 0), reason=BY_SHAPE)

    def is_batch(self, shapes: Mapping[str, Shape]) -> bool:
        """Whether a record of these shapes has a batch axis. Ragged values look the same with and without one."""
        lengths = {self[name].lengths for name in shapes}
        for name, rank in self.inputs.items():
            shape = shapes.get(find_column(name, shapes) or "", ())
            if not shape or len(shape) != rank or self[name].lengths:
                continue
            if self[name].axis > 0 or (shape[0] != 1 if name in lengths else rank > 1 and shape[0] == 1):
                return True
        return False

    def joined(self, records: Iterable[Mapping[str, Array]], what: str) -> dict[str, Array]:
        """One batch of all these, each of which is checked."""
        parts: dict[str, list[Array]] = {}
        for index, batch in enumerate(records):
            ArraySource(self.by_sample(batch, place := f"record {index} of {what}"), place)
            for name, array in batch.items():
                parts.setdefault(name, []).append(array)
        joined = {}
        for name, arrays in parts.items():
            filled = [array for array in arrays if array.size] or arrays[:1]
            if len(specs := {str(self[name].by_sample(TensorSpec.of(array))) for array in filled}) > 1:
                differing = " and ".join(sorted(specs)[:2])
                raise DataError(f"the records of {what} have {name!r} as {differing}. Pad them to one shape.")
            joined[name] = np.concatenate(filled, self[name].axis)
        return joined

    def ragged(self, names: Collection[str]) -> list[str]:
        return [] if self.is_plain else [name for name in names if self[name].lengths]

    def require_lengths(self, batch: Mapping[str, Any], what: str, rows: Array | None = None) -> None:
        """Raise unless each sample has as many values as its length says."""
        for name in self.ragged(batch):
            if (key := find_column(self[name].lengths or "", batch)) is None:
                continue
            found, told = batch[name].lengths, batch[key].reshape(len(batch[key]), -1)
            if len(wrong := np.flatnonzero((found[:, None] != told).any(1))):
                raise DataError(
                    f"sample {wrong[0] if rows is None else rows[wrong[0]]} of {what} has {found[wrong[0]]} value(s) "
                    f"in {name!r}, but its {key!r} is {told[wrong[0]].squeeze()}. Correct one of them."
                )

    def _settle(self, arrays: Mapping[str, Array], what: str) -> None:
        told = {name: self[name] for name in arrays if find_column(name, self.known)}
        turned = {name: self._turned(name, arrays, what) for name in told}
        count = next((len(column) for column in turned.values() if column.ndim), None)
        sequences = [(arrays[name].shape, layout.axis) for name, layout in told.items() if layout.axis > 0]
        for name, array in arrays.items():
            if name in told:
                continue
            axes = [axis for axis, size in enumerate(array.shape) if size == count]
            alike = [axis for other, axis in sequences if array.shape[: axis + 1] == other[: axis + 1]]
            sums = {x.lengths for key, x in told.items() if x.lengths and arrays[key].shape[:1] == array.shape[:1]}
            is_ragged = 0 not in axes and len(sums) == 1
            self.known[name] = (
                SampleLayout(0, sums.pop(), BY_SHAPE)
                if is_ragged
                else SampleLayout([*alike, *axes, 0][0], None, BY_SHAPE)
            )

    def _turned(self, name: str, arrays: Mapping[str, Array], what: str) -> Any:
        layout, array = self[name], arrays[name]
        if layout.is_plain:
            return array
        if not layout.lengths:
            if not -array.ndim <= layout.axis < array.ndim:
                raise DataError(
                    f"{name!r} of {what} is {TensorSpec.of(array)}, so it cannot have its samples along axis "
                    f"{layout.axis} ({layout.reason}). Reshape it, or name its axis with `batch_axes=`."
                )
            return np.moveaxis(array, layout.axis, 0)
        lengths = arrays[key := column_for(layout.lengths, arrays, what)]
        is_list = lengths.ndim > 0 and lengths.size == len(lengths) and lengths.dtype.kind in "iuf"
        if not is_list or (lengths.size and lengths.min() < 0) or (lengths.dtype.kind == "f" and (lengths % 1).any()):
            raise DataError(
                f"{key!r} of {what} must hold the length of each sample in {name!r} ({layout.reason}), as one whole "
                f"number from 0 up. It is {TensorSpec.of(lengths)}, and does not. Correct it."
            )
        ragged = Ragged.of_lengths(array, lengths.reshape(-1).astype(np.intp))
        if array.shape[:1] != (ragged.offsets[-1],):
            raise DataError(
                f"the lengths in {key!r} of {what} add up to {ragged.offsets[-1]:,}, but {name!r}, which goes with "
                f"them ({layout.reason}), is {format_shape(array.shape)}. Give all samples' values end to end, with no "
                "padding, and lengths and not offsets; or name the right lengths with `lengths=`."
            )
        return ragged
