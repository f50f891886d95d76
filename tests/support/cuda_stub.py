"""Stand-in CUDA libraries, over which ONNX Runtime's real CUDA provider partitions, copies and launches.

They compute nothing, log every call, and are strict: see the sources. The loader reads its path when a process starts,
so only child processes can use them.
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
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from tests.support.requirements import unavailable

SOURCES = Path(__file__).with_name("cuda_stub_sources")

_WORKING_CALLS = {"libcudart": "runtime.c", "libcublas": "blas.c", "libcudnn": "dnn.c"}


class CudaCall(NamedTuple):
    kind: str
    """`allocate`, `free`, `pin`, `unpin`, `copy`, `kernel`, `wait`, `poll`, `plan`, `capture`, `replay`,
    `uncapturable` or `illegal`."""
    process: int
    gpu: int
    stream: int
    bytes: int
    detail: str
    """For a copy, its source and its target: `device`, `pinned` or `pageable`. For a kernel, its name."""


class Usage(NamedTuple):
    """What some calls ask of a GPU."""

    uploaded: int
    downloaded: int
    pageable: int
    waits: int
    kernels: int
    widest_filter: int
    tf32_products: int
    peak_memory: int

    @classmethod
    def of(cls, calls):
        copies = [(call.bytes, *call.detail.split()) for call in calls if call.kind == "copy"]
        crossing = [(size, source, target) for size, source, target in copies if (source, target).count("device") == 1]
        kernels = [call.detail.split() for call in calls if call.kind == "kernel"]
        changes = (call.bytes * {"allocate": 1, "free": -1}.get(call.kind, 0) for call in calls)
        return cls(
            sum(size for size, _, target in crossing if target == "device"),
            sum(size for size, source, _ in crossing if source == "device"),
            sum(size for size, *ends in crossing if "pageable" in ends),
            sum(call.kind == "wait" for call in calls),
            len(kernels),
            max((int(words[-1]) for words in kernels if words[0] == "convolution"), default=0),
            sum("tf32" in words for words in kernels),
            max(accumulate(changes, initial=0)),
        )


def cuda_environment(gpus=2, log=None):
    """The variables under which a child process finds so many GPUs. Skips the test where it cannot."""
    search_path = os.pathsep.join(filter(None, [str(stand_in_folder()), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": search_path, "CUDA_STUB_GPUS": str(gpus), **({"CUDA_STUB_LOG": str(log)} if log else {})}


def cuda_calls(log):
    """The calls that were written to the `log` of `cuda_environment`."""
    lines = (line.split(" ", 5) for line in Path(log).read_text().splitlines())
    return [CudaCall(kind, *map(int, numbers), detail) for kind, *numbers, detail in lines]


def run_over_cuda_stub(script, *arguments, gpus=2, log=None):
    """Run Python source that prints JSON, and give what it printed. It must make no illegal call."""
    with tempfile.NamedTemporaryFile() as own_log:
        environment = {**os.environ, **cuda_environment(gpus, log or own_log.name)}
        command = [sys.executable, "-P", "-c", script, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:] or f"exit status {done.returncode}"
        calls = cuda_calls(log if log and Path(log).exists() else own_log.name)
    assert not (illegal := [call.detail for call in calls if call.kind == "illegal"]), illegal[:5]
    return json.loads(done.stdout)


@functools.cache
def stand_in_folder():
    """Where the libraries lie. Another stand-in can link to that of the runtime, and use `stand_in.h`."""
    provider = Path(importlib.util.find_spec("onnxruntime").origin).parent / "capi/libonnxruntime_providers_cuda.so"
    if not provider.exists():
        unavailable("this build of ONNX Runtime has no CUDA provider for Linux")
    if not (shutil.which("gcc") and shutil.which("objdump")):
        unavailable("the stand-in CUDA libraries need gcc and binutils")
    folder = Path(tempfile.mkdtemp(prefix="devplace-cuda-stub-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    needed = _needed_calls(provider)
    runtime = next(library for library in needed if library.startswith("libcudart."))
    for library in sorted(needed, key=lambda library: library != runtime):
        idle, versions = folder / "idle.c", folder / "versions.map"
        idle.write_text(
            "".join(f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n" for name in needed[library])
        )
        versions.write_text(f"{library} {{ global: *; }};")
        working = _WORKING_CALLS.get(library.partition(".")[0])
        sources = [idle, *([SOURCES / working] if working else []), *([folder / runtime] if library != runtime else [])]
        linking = f"-Wl,-soname={library},--version-script={versions}"
        subprocess.run(["gcc", "-w", "-shared", "-fPIC", linking, "-o", folder / library, *sources], check=True)
    return folder


def _needed_calls(provider):
    """By library. Each versions its symbols with its own name, except the driver, and cuDNN is opened by hand."""
    listing = subprocess.run(["objdump", "-pT", provider], capture_output=True, text=True, check=True).stdout
    needed = {library: set() for library in re.findall(r"NEEDED\s+(libcu\S+)", listing)}
    driver = next(library for library in needed if library.startswith("libcuda."))
    for owner, name in re.findall(r"\*UND\*\s+\w+\s+\(?([\w.]*)\)?\s+((?:__)?cu\w+)$", listing, re.MULTILINE):
        needed[owner if owner in needed else driver].add(name)
    names = re.findall(rb"cudnn[A-Z]\w+(?=\0)", provider.read_bytes())
    return needed | {"libcudnn.so.9": {name.decode() for name in names}}
