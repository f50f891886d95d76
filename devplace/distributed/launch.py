"""Starting ranks on this host, with the MPI that is installed beside devplace."""

import contextlib
import ctypes
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TypeVar, cast

from devplace.distributed.communicator import name_ranks, usable_cores
from devplace.distributed.environment import ALONE, JOB_FOLDER, find_launcher
from devplace.distributed.launchers import connect
from devplace.errors import TrainingError, UsageError

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1
_SIGKILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # On Windows, SIGTERM kills.
# What MPICH's mpiexec adds to the ranks' standard output.
_BANNER = re.compile(
    rb"={83}$|=   (BAD TERMINATION|PID|EXIT CODE|CLEANING UP|YOU CAN IGNORE)|YOUR APPLICATION TERMINATED"
    rb"|This typically refers to a problem|Please see the FAQ page"
)
_EXIT_CODES = re.compile(rb"\[mpiexec@[^]]*\] Exit codes: \[[^]]*\] ([0-9,-]+)")
# If mpiexec's proxy is killed, nothing else ends its ranks, and mpiexec waits for them.
_RANK_PROGRAM = f"""
import ctypes, os, sys
if sys.platform == "linux" and not ctypes.CDLL(None).prctl({_PR_SET_PDEATHSIG}, 9) and os.getppid() == 1:
    sys.exit(1)
words = open(sys.argv[1], "rb").read().split(bytes(1))
os.execv(words[0], words)
"""


class RankLost(TrainingError):
    """A rank was killed or stalled. Unlike an exception on a rank, that may not happen again after a restart."""


def launch(ranks: int, arguments: Sequence[str]) -> int:
    """Run `python -P ARGUMENTS` as a job of `ranks` ranks.

    The ranks' output is passed on, and so are SIGTERM and Ctrl-C; a second Ctrl-C kills the job.

    Args:
        ranks: How many processes to start on this host.
        arguments: Python's arguments, such as a script and its options.

    Returns:
        Rank 0's exit status.

    Raises:
        RankLost: A rank stalled or was killed.
        TrainingError: A rank failed under `Communicator.guard`.
        UsageError: A rank raised one, or this process is a rank itself.
    """
    with _job_folder() as folder:
        return _run_job(ranks, arguments, folder)


def spawn(ranks: int, function: Callable[..., T], *arguments: object) -> T:
    """Call `function(*arguments)` on each of `ranks` new ranks, as `launch` does.

    Args:
        ranks: How many processes to start on this host.
        function: What each one calls. It is pickled, so it must come from a module other than `__main__`.
        *arguments: Its arguments, which are pickled too.

    Returns:
        Rank 0's result.

    Raises:
        RankLost: A rank stalled or was killed.
        TrainingError: A rank raised an exception.
        UsageError: A rank raised one, the work cannot be pickled, or this process is a rank itself.
    """
    with _job_folder() as folder:
        try:
            with (folder / "call").open("wb") as file:
                pickle.dump(sys.path, file)
                _ImportablePickler(file, pickle.HIGHEST_PROTOCOL).dump((function, arguments))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(
                f"cannot send the work to other ranks: {error}. "
                "Define it in an importable module, or start your script with mpiexec."
            ) from error
        status = _run_job(ranks, ["-c", f"from {__name__} import _answer_call; _answer_call()"], folder)
        if status or not (folder / "result").exists():
            raise TrainingError(f"the ranks ended with exit status {status} and no result. See their output above.")
        return cast(T, pickle.loads((folder / "result").read_bytes()))


@contextlib.contextmanager
def _job_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="devplace-job-") as name:
        if os.name != "posix":
            yield Path(name)
            return
        program = [sys.executable, "-I", "-S", str(Path(__file__).with_name("sweeper.py")), name]
        with subprocess.Popen(program, stdin=subprocess.PIPE, start_new_session=True) as sweeper:
            try:
                yield Path(name)
            except BaseException:
                with contextlib.suppress(subprocess.TimeoutExpired):  # A fork of this process may hold the pipe open.
                    sweeper.communicate(timeout=5)
                raise
            finally:
                sweeper.kill()


class _ImportablePickler(pickle.Pickler):
    def persistent_id(self, value: object) -> None:
        if callable(value) and getattr(value, "__module__", None) == "__main__":
            raise pickle.PicklingError(f"{getattr(value, '__name__', value)} is defined in __main__")


def _answer_call() -> None:
    folder, communicator = Path(os.environ[JOB_FOLDER]), connect()
    with communicator.guard():
        with (folder / "call").open("rb") as file:
            sys.path[:] = pickle.load(file)
            function, arguments = pickle.load(file)
        result = function(*arguments)
        if communicator.rank == 0:
            (folder / "result").write_bytes(pickle.dumps(result, pickle.HIGHEST_PROTOCOL))


def _run_job(ranks: int, arguments: Sequence[str], folder: Path) -> int:
    if ranks < 1:
        raise UsageError(f"a job needs at least 1 rank, not {ranks}.")
    if launcher := find_launcher():
        raise UsageError(
            f"this process is already a rank of {launcher.name}, and cannot start more. Leave `ranks=` out."
        )
    mpiexec = _find_mpiexec()
    # Forking keeps the ranks on this host, even inside a Slurm allocation.
    hydra = ["-launcher", "fork", "-hosts", "localhost", "-print-all-exitcodes"] if _is_hydra(mpiexec) else []
    # In a file, since mpiexec reads a colon among the arguments as its own.
    (folder / "arguments").write_bytes(b"\0".join(map(os.fsencode, [sys.executable, "-P", *arguments])))
    rank = [sys.executable, "-I", "-S", "-c", _RANK_PROGRAM, str(folder / "arguments")]
    command = [str(mpiexec), *hydra, "-n", str(ranks), *rank]
    job = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=_environment(ranks, folder),
        start_new_session=True,
        preexec_fn=_die_with_parent(),
    )
    progress = threading.Thread(target=_relay_progress, args=(job.stderr,), daemon=True)
    with job, _forwarding_signals(job) as received:
        progress.start()
        try:
            endings = _relay(job.stdout or ())
        except BaseException:
            job.kill()
            raise
        finally:
            job.wait()
            progress.join()
    if (folder / "failure").exists():
        message, status, is_stall = json.loads((folder / "failure").read_text())
        raise (RankLost if is_stall and not received else UsageError if status == 2 else TrainingError)(message)
    return _exit_status(endings, job.returncode, interrupted=bool(received))


def _exit_status(endings: list[int], of_mpiexec: int, *, interrupted: bool) -> int:
    """Rank 0 speaks for the job, so its exit status is the job's. Any other bad ending is raised."""
    statuses = [os.waitstatus_to_exitcode(ending) for ending in endings] or [0]
    if statuses[0] > 0:
        return statuses[0]
    deaths = {rank: -status for rank, status in enumerate(statuses) if status < 0}
    if interrupted and (deaths or of_mpiexec < 0):
        raise TrainingError("the job was interrupted before it could save. An earlier checkpoint, if any, is kept.")
    if (status := max(statuses)) > 0:
        raise TrainingError(f"rank {statuses.index(status)} exited with status {status}, which ends the job.")
    if deaths:
        raise RankLost(_describe_deaths(deaths))
    if of_mpiexec < 0:
        raise TrainingError(
            f"mpiexec was killed by signal {-of_mpiexec}. Go on from the last checkpoint with `resume=True`."
        )
    return of_mpiexec


def _describe_deaths(deaths: dict[int, int]) -> str:
    # mpiexec kills the survivors with SIGKILL, so any other signal is the cause.
    number = min(deaths.values(), key=lambda number: number == _SIGKILL)
    ranks = [rank for rank in deaths if deaths[rank] == number]
    who = name_ranks(ranks) if len(ranks) == 1 else f"one of {name_ranks(ranks)}"
    hint = " The system may have run out of memory." if number == _SIGKILL else ""
    return (
        f"{who} was killed by signal {number} ({signal.strsignal(number)}), which ends the job.{hint} "
        "Go on from the last checkpoint with `resume=True`."
    )


def _relay(lines: Iterable[bytes]) -> list[int]:
    """Pass on the ranks' output without mpiexec's own. Returns the ranks' wait statuses, if it gave them."""
    endings: list[int] = []
    held = ""
    for line in lines:
        if codes := _EXIT_CODES.search(line):
            endings, line = [int(code) for code in codes[1].split(b",") if code], line[: codes.start()]
        if _BANNER.match(line):
            held = ""
        elif line == b"\n":
            # The banner begins with an empty line.
            held += "\n"
        else:
            print(held + line.decode(errors="replace"), end="", flush=True)
            held = ""
    return endings


def _relay_progress(pipe: IO[bytes]) -> None:
    """Pass on the ranks' standard error. Writing to it itself, mpiexec would end the job when nobody reads it."""
    while chunk := os.read(pipe.fileno(), 1 << 16):
        with contextlib.suppress(OSError):
            while chunk:
                chunk = chunk[os.write(2, chunk) :]


@contextlib.contextmanager
def _forwarding_signals(job: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        # mpiexec passes SIGTERM on in silence. The ranks treat both signals alike.
        job.send_signal(_SIGKILL if received and number == signal.SIGINT else signal.SIGTERM)
        received.append(number)

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _die_with_parent() -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, _SIGKILL)


def _environment(ranks: int, folder: Path) -> dict[str, str]:
    defaults = {
        "OPENBLAS_NUM_THREADS": str(max(1, len(usable_cores()) // ranks)),
        # MPICH's few blocking calls spin, which is slow with more ranks than cores.
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": str(int(ranks > len(usable_cores()))),
    }
    with contextlib.suppress(OSError):
        # The ranks write to pipes that end at this terminal, so they must be told that they can draw on it.
        defaults |= {"COLUMNS": str(os.get_terminal_size(2).columns or 80), "TTY_COMPATIBLE": "1"}
    # Inside a Slurm step of one task, these would lead the new ranks to Slurm instead of to their own launcher.
    own = {name: text for name, text in os.environ.items() if not name.startswith(("PMI_", "PMIX_", ALONE))}
    return {**defaults, **own, JOB_FOLDER: str(folder)}


def _find_mpiexec() -> Path:
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user"))]
    found = shutil.which("mpiexec", path=os.pathsep.join(folders)) or shutil.which("mpiexec")
    if found is None:
        raise TrainingError("cannot start ranks: there is no mpiexec. Install the mpich package, or another MPI.")
    return Path(found)


def _is_hydra(mpiexec: Path) -> bool:
    return mpiexec.resolve().name == "mpiexec.hydra" or (
        mpiexec.with_name("hydra_pmi_proxy").exists() and not mpiexec.with_name("ompi_info").exists()
    )
