"""Checks on what callers pass to the library, so that a slip is named at the call and not deep inside."""

import os
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any

from devplace.errors import UsageError

if TYPE_CHECKING:
    from devplace.tensors import GivenInputs, InputSpecs

PRECISIONS = ("float32", "tf32", "float16")


def wrong_type(name: str, given: object, wanted: str) -> UsageError:
    is_plain = given is None or isinstance(given, str | int | float)
    shown = reprlib.repr(given) if is_plain else f"of type {type(given).__name__}"
    return UsageError(f"{name} cannot be {shown}. Give {wanted}.")


def require(name: str, given: object, kind: type | UnionType, wanted: str) -> None:
    if not isinstance(given, kind):
        raise wrong_type(name, given, wanted)


def require_precision(given: object) -> None:
    if given not in PRECISIONS:
        raise wrong_type("`precision=`", given, f"one of {', '.join(PRECISIONS)}")


def as_path(name: str, given: object) -> Path:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or "\0" in text:
        raise wrong_type(name, given, "a path, as a str or a pathlib.Path")
    return Path(text)


def as_paths(name: str, given: object) -> tuple[Path, ...]:
    """From one path, several or None."""
    return tuple(as_path(f"an entry of {name}", entry) for entry in _entries(given))


def as_names(name: str, given: object) -> tuple[str, ...]:
    """From one name, several or None."""
    names = _entries(given)
    for entry in names:
        require(f"an entry of {name}", entry, str, "a name, or a list of names")
    return tuple(map(str, names))


def as_input_specs(given: "GivenInputs | None") -> "InputSpecs":
    """A (dtype, shape) for each input. They are checked where they are used."""
    wanted = "a shape, or a dtype and a shape, for each name, as in {'data': ('float32', ('N', 3))}"
    require("inputs", given, Mapping | None, wanted)
    specs: dict[str, Any] = {}
    for name, spec in (given or {}).items():
        require("the name of an input", name, str, wanted)
        require(f"the input {name!r}", spec, tuple | list, wanted)
        if all(map(_is_size, spec)) and tuple(spec) != (None, None):
            specs[name] = (None, tuple(spec))
        elif len(spec) == 2:
            specs[name] = (_onnx_dtype(spec[0]), spec[1]) if isinstance(spec[0], int) else spec
        else:
            raise UsageError(f"cannot read {spec!r} for the input {name!r}. Give {wanted}.")
    return specs


def _is_size(entry: object) -> bool:
    """NumPy has a dtype for most capital letters, but here they name sizes."""
    if not isinstance(entry, str):
        return entry is None or isinstance(entry, Integral)
    import numpy as np

    try:
        np.dtype(entry)
    except (TypeError, ValueError):
        return not entry.startswith(("float", "int", "uint"))
    return entry.isupper()


def _onnx_dtype(number: int) -> object:
    from onnx import helper

    return helper.tensor_dtype_to_np_dtype(number) if number in helper.get_all_tensor_dtypes() else number


def _entries(given: object) -> tuple[object, ...]:
    if given is None:
        return ()
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else (given,)
