"""Stand-ins for NCCL and for a CUDA-aware MPI, over those of `cuda_stub`. They really sum, and log an `allreduce`."""

import functools
import importlib.util
import subprocess
from pathlib import Path

from tests.support.cuda_stub import SOURCES, cuda_environment, stand_in_folder
from tests.support.requirements import unavailable


def exchange_environment(*, nccl=True, aware_mpi=False, fault=None, fault_from=0, gpus=2, log=None):
    """The variables for ranks that have these libraries. `nccl_stub.c` lists the faults."""
    variables = cuda_environment(gpus, log)
    if importlib.util.find_spec("nccl") is None:
        unavailable("nccl4py is not installed: pip install nccl4py")
    # A real NCCL that pip installed would be found before one on the library path.
    libraries = [_built("nccl_stub", "libnccl.so.2")] * nccl + [_built("aware_mpi_stub", "libaware.so")] * aware_mpi
    variables |= {"LD_PRELOAD": " ".join(map(str, libraries)), "NCCL_STUB_FOLDER": str(_folder())}
    return variables | ({"NCCL_STUB_FAULT": fault, "NCCL_STUB_FROM": str(fault_from)} if fault else {})


def _folder():
    (folder := stand_in_folder() / "exchange").mkdir(exist_ok=True)
    return folder


@functools.cache
def _built(source, library):
    runtime = next(stand_in_folder().glob("libcudart.*"))
    sources = [Path(__file__).with_name(f"{source}.c"), runtime]
    options = ["-w", "-O1", "-shared", "-fPIC", f"-I{SOURCES}", f"-Wl,-soname={library}"]
    subprocess.run(["gcc", *options, "-o", _folder() / library, *sources], check=True)
    return _folder() / library
