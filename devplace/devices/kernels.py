"""Which ONNX operators an execution provider has kernels for."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from devplace.errors import FileError
from devplace.files import PathLike, read_bytes

FORMAT_VERSION = 1
_STANDARD_DOMAIN = "ai.onnx"
_ANY_LATER_VERSION = 2**31


class _Kernel(NamedTuple):
    versions: range
    types: Mapping[str, frozenset[str]]


_Kernels = Mapping[tuple[str, str], Sequence[_Kernel]]


class KernelTable:
    """The operators that an execution provider has kernels for. Make one with `of` or `from_file`."""

    def __init__(self, read: Callable[[], _Kernels]) -> None:
        self._read = read

    @classmethod
    def of(cls, op_types: Iterable[str]) -> KernelTable:
        """A table of standard operators, in every version and for every element type.

        Args:
            op_types: Their types, such as `Conv`.

        Returns:
            The table.
        """
        kernels = {(_STANDARD_DOMAIN, name): [_Kernel(range(_ANY_LATER_VERSION), {})] for name in op_types}
        return cls(lambda: kernels)

    @classmethod
    def from_file(cls, path: PathLike) -> KernelTable:
        """A JSON table with versions and element types, which is read on first use.

        Args:
            path: The file. If it is faulty, the first use raises FileError.

        Returns:
            The table.
        """
        return cls(lambda: _read_table(path))

    def missing(
        self, op_type: str, version: int, types: Mapping[str, str] | None = None, domain: str = ""
    ) -> str | None:
        """Why no kernel fits a node.

        Args:
            op_type: The node's type.
            version: The `since_version` of its schema.
            types: ONNX's name for the element type of each of the schema's type parameters, such as `{"T": "float"}`.
                Those that are left out match anything.
            domain: The node's domain.

        Returns:
            The reason, or None if a kernel fits.
        """
        kernels = self._kernels.get((domain or _STANDARD_DOMAIN, op_type))
        if not kernels:
            return f"no kernel for {op_type}"
        kernels = [kernel for kernel in kernels if version in kernel.versions]
        if not kernels:
            return f"no kernel for version {version} of {op_type}"
        given = types or {}
        refused = [[name for key, name in given.items() if name not in k.types.get(key, (name,))] for k in kernels]
        nearest = min(refused, key=len)
        return f"no kernel for {op_type} on {' and '.join(dict.fromkeys(nearest))}" if nearest else None

    @cached_property
    def _kernels(self) -> _Kernels:
        return self._read()


def _read_table(path: PathLike) -> _Kernels:
    try:
        table = json.loads(bytes(read_bytes(path)))
        if table["format"] != FORMAT_VERSION:
            raise FileError(f"{path} is a kernel table of format {table['format']!r}. Upgrade devplace to read it.")
        return {
            (domain, op_type): [
                _Kernel(
                    # ONNX Runtime matches a range with no end only at the version where it starts.
                    range(row["since"], (row.get("until") or row["since"]) + 1),
                    {key: frozenset(names) for key, names in row.get("types", {}).items()},
                )
                for row in rows
            ]
            for domain, operators in table["kernels"].items()
            for op_type, rows in operators.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FileError(
            f"{path} is not a kernel table ({type(error).__name__}: {error}). See docs/placing.md for the format."
        ) from error
