"""Recognising the launcher that started this process, and joining its job."""

import contextlib
import os
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

from devplace.arguments import require
from devplace.distributed.communicator import Communicator
from devplace.errors import UsageError

OPEN_MPI = "Open MPI's mpirun"
HYDRA = "mpiexec"

_DAEMONS = ("hydra_pmi_proxy", "mpiexec", "mpirun", "orted", "orterun", "prted", "prte")
_LIBRARY_FOLDERS = ("lib", "lib64", "lib/release")


class Launcher(NamedTuple):
    name: str
    rank: int
    size: int | None
    """None if the launcher does not say."""


# In order of trust: mpiexec may run inside a Slurm step. SLURM_NTASKS is no sign, as a batch script has it too.
_VARIABLES = (
    (OPEN_MPI, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MVAPICH's mpirun", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    (HYDRA, "PMI_RANK", "PMI_SIZE"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def find_launcher(environment: Mapping[str, str] = os.environ) -> Launcher | None:
    """The launcher of this process, or None if it is on its own. Imports no MPI."""
    for name, rank, size in _VARIABLES:
        if environment.get(rank, "").isdecimal() and environment.get(size, "").isdecimal():
            count = int(environment[size])
            # srun sets mpiexec's variables too, for any MPI.
            under_srun = name == HYDRA and "SLURM_STEP_ID" in environment and "MPI_LOCALRANKID" not in environment
            return Launcher("srun" if under_srun else name, int(environment[rank]), count) if count > 1 else None
    for rank in ("PMIX_RANK", "PALS_RANKID"):
        if environment.get(rank, "").isdecimal():
            return Launcher("a PMIx launcher", int(environment[rank]), None)
    return None


def must_launch(ranks: int | None) -> bool:
    """Whether `--ranks` asks this process to start a job. Under a launcher it may only repeat the job's size."""
    require("ranks", ranks, Integral | None, "a whole number")
    if ranks is not None and ranks < 1:
        raise UsageError(f"--ranks must be at least 1, not {ranks}.")
    launcher = find_launcher()
    if launcher is None:
        return ranks is not None and ranks > 1
    if ranks is not None and ranks != (size := launcher.size or connect().size):
        raise UsageError(f"--ranks is {ranks}, but {launcher.name} started {size} ranks. Leave --ranks out.")
    return False


def connect(stall_seconds: float | None = None) -> Communicator:
    """The communicator of the job that this process belongs to. Without a launcher, MPI is never loaded.

    A rank that waits `stall_seconds` for another ends the job. The default is the last value given, or
    DEVPLACE_STALL_SECONDS, or 300.
    """
    if stall_seconds is not None and not stall_seconds > 0:
        raise UsageError(f"the stall limit must be more than 0 seconds, not {stall_seconds}.")
    launcher = find_launcher()
    if launcher is None:
        return Communicator()
    if "MPI4PY_LIBMPI" not in os.environ:
        os.environ["MPI4PY_LIBMPI"] = os.pathsep.join(library_candidates(launcher, _ancestor_programs()))
    from devplace.distributed.mpi import join

    return join(launcher, stall_seconds)


def library_candidates(launcher: Launcher, ancestors: Iterable[Path]) -> list[str]:
    """Where mpi4py should look for MPI, best first. Left alone, it lets the bundled one hide the cluster's.

    The best is the library installed beside the launcher's daemon, then whatever the system's loader finds.
    """
    open_mpi, mpich = ["libmpi.so.40", "libmpi.40.dylib"], ["libmpi.so.12", "libmpich.so.12", "libmpi.12.dylib"]
    names = {OPEN_MPI: open_mpi, HYDRA: mpich}.get(launcher.name, ["libmpi.so", *open_mpi, *mpich])
    prefixes = [program.parent.parent for program in ancestors if program.name.startswith(_DAEMONS)][:1]
    beside = [prefix / folder / name for prefix in prefixes for folder in _LIBRARY_FOLDERS for name in names]
    bundled = Path(sysconfig.get_path("data"), "lib")
    # mpi4py reads an empty entry as the loader's search for its usual names.
    return [*(str(path) for path in beside if path.exists()), *names, str(bundled), ""]


def _ancestor_programs() -> Iterator[Path]:
    process = os.getppid()
    with contextlib.suppress(OSError):
        while process:
            yield Path(f"/proc/{process}/exe").readlink()
            process = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])
