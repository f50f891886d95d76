"""Collecting the results of many calls into one .npz file, in constant memory."""

import contextlib
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from devplace import tracing
from devplace.errors import DataError
from devplace.files import atomic_write, scratch_beside, writing_to
from devplace.tensors import Array, TensorSpec


class _Column:
    """One output's arrays, end to end."""

    def __init__(self, name: str, spool: IO[bytes] | None) -> None:
        self.name, self.spool = name, spool
        self.spec: TensorSpec | None = None
        self.calls = self.rows = 0

    def add(self, array: Array) -> None:
        first = self.spec = self.spec or TensorSpec.of(array)
        if first.shape is None or (len(first.shape), first.shape[1:]) != (array.ndim, array.shape[1:]):
            raise DataError(
                f"the output {self.name!r} was {first} for one batch and {TensorSpec.of(array)} for another, so they "
                "cannot be joined. Choose other outputs with --output, or run the samples one file at a time."
            )
        self.calls += 1
        self.rows += len(array) if array.ndim else 1
        if self.spool is not None:
            self.spool.write(array.reshape(-1).view(np.uint8).data)

    @property
    def joined(self) -> TensorSpec:
        assert self.spec is not None
        assert self.spec.shape is not None
        return self.spec if self.calls == 1 else TensorSpec(self.spec.dtype, (self.rows, *self.spec.shape[1:]))


class Results:
    """Joins each output along its first axis, and writes them to `path`, if any, when the `with` block succeeds.

    Where several calls gave an output other than one row a sample, `NAME.rows` holds each call's count of rows.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._columns: dict[str, _Column] = {}
        self._counts: dict[str, _Column] = {}
        self._uneven: set[str] = set()
        self._spools = contextlib.ExitStack()

    def __enter__(self) -> "Results":
        self._spool()  # A place that cannot be written fails now, and not after hours of work.
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and self._path is not None:
                with tracing.span("write results", "data"), atomic_write(self._path) as file:
                    self._write(file)
        finally:
            with contextlib.suppress(OSError):
                self._spools.close()

    def add(self, samples: int, outputs: Mapping[str, Array]) -> None:
        with writing_to(self._path or "the results"):
            for name, array in outputs.items():
                if name not in self._columns:
                    self._columns[name] = _Column(name, self._spool())
                    self._counts[name] = _Column(f"{name}.rows", self._spool())
                self._columns[name].add(array)
                self._counts[name].add(np.array(array.shape[:1], np.int64))
                if array.shape[:1] not in ((), (samples,)):
                    self._uneven.add(name)

    @property
    def specs(self) -> dict[str, TensorSpec]:
        """What the file holds."""
        return {column.name: column.joined for column in self._written()}

    def _written(self) -> list[_Column]:
        counts = [column for name, column in self._counts.items() if name in self._uneven and column.calls > 1]
        return [*self._columns.values(), *(column for column in counts if column.name not in self._columns)]

    def _write(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for column in self._written():
                dtype, shape = column.joined
                assert column.spool is not None
                column.spool.seek(0)
                with archive.open(f"{column.name}.npy", "w", force_zip64=True) as member:
                    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(member, header)
                    shutil.copyfileobj(column.spool, member, 1 << 20)

    def _spool(self) -> IO[bytes] | None:
        # Beside the result, as the temporary folder is often small or kept in memory.
        return None if self._path is None else self._spools.enter_context(scratch_beside(self._path))
