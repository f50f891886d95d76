"""The optional library of CPU training kernels, which ONNX Runtime loads as custom operators."""

import ctypes
import functools
import os
from pathlib import Path

from devplace.errors import UsageError

DOMAIN = "devplace"
"""Of its operators. Only training graphs have them."""

_VARIABLE = "DEVPLACE_KERNELS"
_LANES = {"avx512": 16, "avx2": 8, "portable": 4}


def library() -> Path | None:
    """The widest build that this processor runs, or the one that DEVPLACE_KERNELS names. None if there is none."""
    wanted = os.environ.get(_VARIABLE, "")
    if wanted == "off":
        return None
    if not wanted:
        return next(iter(builds().values()), None)
    if wanted not in builds():
        raise UsageError(f"{_VARIABLE} is {wanted!r}. Unset it, or choose one of: {', '.join([*builds(), 'off'])}.")
    return builds()[wanted]


def describe() -> str:
    """The instruction set in use, or why there are no kernels."""
    if (path := library()) is not None:
        return f"the {path.name.partition('.')[0]} kernels"
    reason = f"{_VARIABLE} is off" if builds() else "devplace was installed without a C compiler"
    return f"standard operators and no kernels, since {reason}"


@functools.cache
def builds() -> dict[str, Path]:
    """Those that this processor runs, the widest first."""
    built = {path.name.partition(".")[0]: path for path in Path(__file__).with_name("native").glob("*.so")}
    lanes = ctypes.CDLL(str(built["portable"])).widest_vector() if "portable" in built else 0
    return {name: built[name] for name, needed in _LANES.items() if name in built and needed <= lanes}
