"""Stand-in CUDA libraries, over which ONNX Runtime's real CUDA provider partitions and copies but computes nothing.

The loader reads its path when a process starts, so only child processes can use them.
"""

import atexit
import functools
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support.requirements import unavailable

_WORKING_CALLS = Path(__file__).with_suffix(".c")


class CudaCall(NamedTuple):
    kind: str
    """`allocate` or `copy`."""
    process: int
    gpu: int
    stream: int


def cuda_environment(gpus=2, log=None):
    """The variables under which a child process finds so many GPUs. Skips the test where it cannot."""
    provider = Path(importlib.util.find_spec("onnxruntime").origin).parent / "capi/libonnxruntime_providers_cuda.so"
    if not provider.exists():
        unavailable("this build of ONNX Runtime has no CUDA provider for Linux")
    if not (shutil.which("gcc") and shutil.which("objdump")):
        unavailable("the stand-in CUDA libraries need gcc and binutils")
    search_path = os.pathsep.join(filter(None, [str(_build(provider)), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": search_path, "CUDA_STUB_GPUS": str(gpus), **({"CUDA_STUB_LOG": str(log)} if log else {})}


def cuda_calls(log):
    """The calls that were written to the `log` of `cuda_environment`."""
    return [CudaCall(kind, *map(int, rest)) for kind, *rest in map(str.split, Path(log).read_text().splitlines())]


def run_over_cuda_stub(script, *arguments, gpus=2, log=None):
    """Run Python source that prints JSON, and give what it printed."""
    environment = {**os.environ, **cuda_environment(gpus, log)}
    command = [sys.executable, "-P", "-c", script, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@functools.cache
def _build(provider):
    folder = Path(tempfile.mkdtemp(prefix="devplace-cuda-stub-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    listing = subprocess.run(["objdump", "-pT", provider], capture_output=True, text=True, check=True).stdout
    imports = re.findall(r"\*UND\*\s+\w+\s+\(?([\w.]*)\)?\s+((?:__)?cu\w+)$", listing, re.MULTILINE)
    for library in re.findall(r"NEEDED\s+(libcu\S+)", listing):
        # Each library versions its symbols with its own name, except the driver.
        is_driver = library.startswith("libcuda.")
        names = [name for owner, name in imports if owner == library or (is_driver and not owner.startswith("lib"))]
        idle, versions = folder / "idle.c", folder / "versions.map"
        idle.write_text("".join(f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n" for name in names))
        versions.write_text(f"{library} {{ global: *; }};")
        sources = [idle, _WORKING_CALLS] if library.startswith("libcudart.") else [idle]
        linking = f"-Wl,-soname={library},--version-script={versions}"
        subprocess.run(["gcc", "-shared", "-fPIC", linking, "-o", folder / library, *sources], check=True)
    return folder
