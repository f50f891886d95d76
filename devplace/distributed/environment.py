"""What a process can tell, without MPI, about the launcher that started it."""

import contextlib
import os
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

OPEN_MPI = "Open MPI's mpirun"
HYDRA = "mpiexec"
SRUN = "srun"
ALONE = "DEVPLACE_ALONE"
"""Set to 1, it makes a process a job of its own, whatever started it."""
JOB_FOLDER = "DEVPLACE_JOB_FOLDER"
"""Where the ranks that `launch` starts leave their result or their failure."""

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
    (SRUN, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def find_launcher(environment: Mapping[str, str] = os.environ) -> Launcher | None:
    """The launcher of this process, or None if it is on its own. Imports no MPI."""
    if environment.get(ALONE, "") not in ("", "0"):
        return None
    for name, rank, size in _VARIABLES:
        if environment.get(rank, "").isdecimal() and environment.get(size, "").isdecimal():
            count = int(environment[size])
            # srun sets mpiexec's variables too, for any MPI.
            under_srun = name == HYDRA and "SLURM_STEP_ID" in environment and "MPI_LOCALRANKID" not in environment
            found = Launcher(SRUN if under_srun else name, int(environment[rank]), count)
            return found if count > 1 and not (found.name == SRUN and _is_typed_at_a_prompt(environment)) else None
    for rank in ("PMIX_RANK", "PALS_RANKID"):
        if environment.get(rank, "").isdecimal():
            return Launcher("a PMIx launcher", int(environment[rank]), None)
    return None


def _is_typed_at_a_prompt(environment: Mapping[str, str]) -> bool:
    """`srun --pty bash` gives only its first task the terminal, so what that shell starts has no peers."""
    if "SLURM_PTY_PORT" not in environment:
        return False
    with contextlib.suppress(OSError):
        program, *arguments = Path(f"/proc/{environment.get('SLURM_TASK_PID')}/cmdline").read_bytes().split(b"\0")
        # A shell that runs a command or a script does so on every task.
        return program.endswith(b"sh") and all(word in (b"", b"-i", b"-l", b"-il", b"--login") for word in arguments)
    return False


def tasks_beside(launcher: Launcher) -> tuple[list[int], int]:
    """The living tasks of this Slurm step or of `launch` on this host, and how many were started, if that shows."""
    with contextlib.suppress(OSError, KeyError, ValueError):
        if launcher.name == SRUN:
            daemon, started = _parent_of(int(os.environ["SLURM_TASK_PID"])), len(os.environ["SLURM_GTIDS"].split(","))
        elif JOB_FOLDER in os.environ:
            daemon, started = os.getppid(), launcher.size or 0
        else:
            return [], 0
        if Path(f"/proc/{daemon}/comm").read_text().strip() in ("slurmstepd", "hydra_pmi_proxy"):
            living = []
            for folder in Path("/proc").glob("[0-9]*"):
                with contextlib.suppress(OSError):
                    state, parent = _status_of(int(folder.name))
                    living += [int(folder.name)] * (int(parent) == daemon and state != b"Z")
            return living, started
    return [], 0


def library_candidates(
    launcher: Launcher, ancestors: Iterable[Path], environment: Mapping[str, str] = os.environ
) -> list[str]:
    """Where mpi4py should look for MPI, best first. Left alone, it lets the bundled one hide the cluster's.

    The best is the library installed beside the launcher's daemon, then whatever the system's loader finds. Under
    srun it must speak the protocol that `--mpi` chose.
    """
    open_mpi, mpich = ["libmpi.so.40", "libmpi.40.dylib"], ["libmpi.so.12", "libmpich.so.12", "libmpi.12.dylib"]
    names = {OPEN_MPI: open_mpi, HYDRA: mpich}.get(launcher.name, ["libmpi.so", *open_mpi, *mpich])
    prefixes = [program.parent.parent for program in ancestors if program.name.startswith(_DAEMONS)][:1]
    beside = [prefix / folder / name for prefix in prefixes for folder in _LIBRARY_FOLDERS for name in names]
    bundled = Path(sysconfig.get_path("data"), "lib")
    if launcher.name == SRUN and "PMIX_RANK" in environment:
        # The bundled MPICH aborts under PMIx.
        return [*open_mpi, *mpich, str(bundled / open_mpi[0])]
    if launcher.name == SRUN and "PMI_FD" in environment:
        # Open MPI speaks PMI-2 only before version 5, and only where it was built with this component.
        folders = [Path(folder) for folder in environment.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
        able = [str(folder / open_mpi[0]) for folder in folders if (folder / "openmpi/mca_pmix_s2.so").exists()]
        return [*able, *mpich, str(bundled), ""]
    # mpi4py reads an empty entry as the loader's search for its usual names.
    return [*(str(path) for path in beside if path.exists()), *names, str(bundled), ""]


def ancestor_programs() -> Iterator[Path]:
    process = os.getppid()
    with contextlib.suppress(OSError):
        while process:
            yield Path(f"/proc/{process}/exe").readlink()
            process = _parent_of(process)


def _parent_of(process: int) -> int:
    return int(_status_of(process)[1])


def _status_of(process: int) -> list[bytes]:
    """Its state, which is Z once it has ended, and its parent."""
    return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[:2]
