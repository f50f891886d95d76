"""Builds the optional CPU kernels, once for each instruction set. All else is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("devplace/kernels/native")
INSTRUCTION_SETS = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mavx512dq", "-mfma"]}
FLAGS = ["-std=gnu11", "-O2", "-g0", "-fno-math-errno", "-fvisibility=hidden"]

setup(
    ext_modules=[
        # They are plain shared libraries, which ONNX Runtime loads, so one wheel serves every version of Python.
        Extension(
            f"devplace.kernels.native.{name}",
            sources=sorted(map(str, NATIVE.glob("*.c"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            libraries=["m"],
            extra_compile_args=FLAGS + flags,
            optional=True,
            py_limited_api=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
