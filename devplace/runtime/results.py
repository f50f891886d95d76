"""Collecting the results of many calls, in memory or in one .npz file."""

import contextlib
import io
import warnings
import zipfile
from array import array as packed
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from devplace import tracing
from devplace.errors import DataError, DevplaceWarning
from devplace.files import atomic_write, scratch_beside, writing_to
from devplace.tensors import Array, TensorSpec


def as_arrays(outputs: Mapping[str, Any], *, explain: bool) -> dict[str, Array]:
    """ONNX's strings, sequences, maps and optionals as arrays that a file holds without pickling."""
    arrays, remarks = {}, []
    for name, value in outputs.items():
        rows = [value] if isinstance(value, dict) else value
        if isinstance(value, np.ndarray):
            arrays[name] = value.astype(str) if value.dtype.kind == "O" else value
        elif not rows:
            remarks.append(f"the output {name!r} is an empty sequence or optional, and is left out.")
        elif isinstance(rows[0], dict):
            arrays[name] = np.array([[row[key] for key in rows[0]] for row in rows])
            remarks.append(f"the output {name!r} holds maps, and becomes a column for each of {list(rows[0])!r:.200}.")
        else:
            arrays |= as_arrays({f"{name}.{position}": item for position, item in enumerate(rows)}, explain=False)
            remarks.append(f"the output {name!r} is a sequence, and becomes the arrays {name}.0 and so on.")
    for remark in remarks if explain else ():
        warnings.warn(remark, DevplaceWarning, stacklevel=2)
    return arrays


class _Column:
    """Where the pieces of one output lie in the spool, and what they make when they are joined."""

    def __init__(self, name: str, first: Array) -> None:
        self.name, self.dtype, self._shape = name, first.dtype, first.shape
        self.counts = packed("q")
        """The rows that each call gave."""
        self.is_uneven = False
        self._pieces = packed("q")
        """The offset, the size and the element size of each."""

    def add(self, call: int, samples: int, array: Array, spool: IO[bytes] | None) -> None:
        # A net that finds nothing may skip its head, and give an empty array of any rank.
        if not sum(self._shape[:1]) and self._shape:
            self.dtype, self._shape = array.dtype, array.shape
        if array.shape[:1] != (0,) and (array.ndim, array.shape[1:]) != (len(self._shape), self._shape[1:]):
            raise DataError(
                f"the output {self.name!r} was {TensorSpec(self.dtype, self._shape)} for one batch and "
                f"{TensorSpec.of(array)} for another, so they cannot be joined. Choose other outputs with `outputs=`, "
                "or run the samples one file at a time."
            )
        self.pad(call)
        self.counts.append(len(array) if array.ndim else 1)
        self.is_uneven |= array.shape[:1] not in ((), (samples,))
        if array.size:
            self.dtype = np.promote_types(self.dtype, array.dtype)  # Strings differ in width.
            if spool is not None:
                self._pieces.extend((spool.tell(), array.nbytes, array.itemsize))
                spool.write(array.reshape(-1).view(np.uint8).data)

    def pad(self, calls: int) -> None:
        """Calls that did not give this output count as giving no row."""
        if (missing := calls - len(self.counts)) > 0:
            self.counts.extend([0] * missing)
            self.is_uneven = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape if len(self.counts) == 1 else (sum(self.counts), *self._shape[1:])

    def content(self, spool: IO[bytes]) -> Iterator[bytes]:
        for offset, size, width in zip(*[iter(self._pieces)] * 3, strict=True):
            spool.seek(offset)
            piece = spool.read(size)
            is_narrower = width != self.dtype.itemsize
            yield np.frombuffer(piece, f"U{width // 4}").astype(self.dtype).tobytes() if is_narrower else piece


class Results:
    """Joins each output along its first axis, and writes them to `path`, if any, when the `with` block succeeds.

    Where several calls gave an output other than one row a sample, `NAME.rows` holds each call's count of rows.
    With `keep`, the joined outputs are in `arrays` afterwards. Otherwise no more than one call's are in memory.
    """

    def __init__(self, path: Path | None, keep: bool = False) -> None:
        self._path, self._keep = path, keep
        self._columns: dict[str, _Column] = {}
        self._calls = 0
        self._spool: IO[bytes] | None = None
        self.arrays: dict[str, Array] = {}

    def __enter__(self) -> "Results":
        # Beside the result, as the temporary folder is often small. A place that cannot be written also fails now.
        self._spool = scratch_beside(self._path) if self._path else io.BytesIO() if self._keep else None
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._spool is None:
            return
        try:
            if kind is None and self._path is not None:
                with tracing.span("write results", "data"), atomic_write(self._path) as file:
                    self._write(file, self._spool)
            if kind is None and self._keep:
                for name, column in self._columns.items():
                    content = bytearray().join(column.content(self._spool))
                    self.arrays[name] = np.frombuffer(content, column.dtype).reshape(column.shape)
                self.arrays |= self._counts()
        finally:
            with contextlib.suppress(OSError):
                self._spool.close()

    def add(self, samples: int, outputs: Mapping[str, Array]) -> None:
        with writing_to(self._path or "the results"):
            for name, array in outputs.items():
                if name not in self._columns:
                    self._columns[name] = _Column(name, array)
                self._columns[name].add(self._calls, samples, array, self._spool)
        self._calls += 1
        for column in self._columns.values():
            column.pad(self._calls)

    @property
    def specs(self) -> dict[str, TensorSpec]:
        """What the file holds."""
        joined = {name: TensorSpec(column.dtype, column.shape) for name, column in self._columns.items()}
        return joined | {name: TensorSpec.of(counts) for name, counts in self._counts().items()}

    def _counts(self) -> dict[str, Array]:
        uneven = (column for column in self._columns.values() if column.is_uneven and self._calls > 1)
        counts = {f"{column.name}.rows": np.array(column.counts) for column in uneven}
        return {name: array for name, array in counts.items() if name not in self._columns}

    def _write(self, file: IO[bytes], spool: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for name, column in self._columns.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    header = {"descr": column.dtype.str, "fortran_order": False, "shape": column.shape}
                    np.lib.format.write_array_header_1_0(member, header)
                    member.writelines(column.content(spool))
            for name, counts in self._counts().items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, counts)
