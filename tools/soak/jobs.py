"""Jobs in namespaces of their own, where every process and every file in /dev/shm is theirs."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

PATIENCE_SECONDS = 90
SHARED_MEMORY = Path("/dev/shm")


def enter_namespaces(command: Sequence[str], folder: str) -> int:
    options = [
        "--mount",
        "--ipc",
        "--pid",
        "--fork",
        "--mount-proc",
        "--kill-child",
        *["--map-root-user"] * bool(os.getuid()),
    ]
    return subprocess.call(["unshare", *options, *command], env={**os.environ, "TMPDIR": folder})


def mount_scratch(root: Path) -> None:
    """`disk` is small enough to fill."""
    for folder, size in ((root / "disk", "64m"), (root / "tmp", "256m"), (SHARED_MEMORY, "1g")):
        folder.mkdir(exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "soak", folder], check=True)


def processes() -> dict[int, list[str]]:
    """The command line of each living one but this."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if words := (folder / "cmdline").read_text().split("\0")[:-1]:
                found[int(folder.name)] = words
    del found[os.getpid()]
    return found


def ranks() -> dict[int, int]:
    """The process of each rank that a launcher has started."""
    found = {}
    for process, words in processes().items():
        with contextlib.suppress(OSError, KeyError):
            variables = dict(x.partition("=")[::2] for x in Path(f"/proc/{process}/environ").read_text().split("\0"))
            if "devplace.cli" in words:
                found.setdefault(int(variables["PMI_RANK"]), process)
    return found


def send(process: int, number: signal.Signals, whom: str) -> None:
    print(f"{number.name} to {whom}", end="; ", flush=True)
    with contextlib.suppress(ProcessLookupError):
        os.kill(process, number)


def wait_until(condition: Callable[[], object], failure: str, seconds: float = PATIENCE_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"{failure}; the processes: {processes()}"
        time.sleep(0.02)


class Job:
    """`devplace train`, as a user starts it."""

    def __init__(self, root: Path, arguments: Sequence[object]) -> None:
        self._log, self._temporary = root / "log", root / "tmp"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "devplace.cli", "train", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "TMPDIR": str(self._temporary)},
                start_new_session=True,
            )

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def finish(self) -> int:
        """The exit status, once nothing of the job is left."""
        wait_until(lambda: self.has_ended, "the job hangs")
        wait_until(lambda: not processes(), "the job has ended, but not all of it", 30)
        assert not self._leftovers(), f"files are left: {self._leftovers()}"
        # The last threads of a killed process take a moment to let go of it.
        wait_until(lambda: Path("/proc/sysvipc/shm").read_text().count("\n") == 1, "System V memory is left", 30)
        return self.process.returncode

    def clear_away(self) -> None:
        for process in processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        self.process.wait()
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()  # Orphans come to the first process of a namespace.
        subprocess.run(["rm", "-rf", *self._leftovers()], check=True)

    def _leftovers(self) -> list[Path]:
        return [*SHARED_MEMORY.iterdir(), *self._temporary.iterdir()]
