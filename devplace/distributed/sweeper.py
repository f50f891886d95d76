"""A program that outlives a job's launcher, and removes what killed processes cannot: `sweeper.py FOLDER`.

It acts when its standard input ends. It imports nothing of devplace, so that it starts at once.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import sys
import time
from pathlib import Path

_ROUNDS, _PAUSE_SECONDS = 10, 0.2


def sweep(folder: Path) -> None:
    began = folder.stat().st_mtime
    sys.stdin.buffer.read()
    for _ in range(_ROUNDS):  # The ranks may still be dying.
        time.sleep(_PAUSE_SECONDS)
        # MPICH names its shared memory while it starts, and the names do not tell the job.
        if all([_remove_if_abandoned(path, began) for path in Path("/dev/shm").glob("mpich_*")]):  # noqa: C419
            break
    shutil.rmtree(folder, ignore_errors=True)


def _remove_if_abandoned(path: Path, since: float) -> bool:
    """False if it is in use. Linux grants a write lease only while no other process has the file open or mapped."""
    with contextlib.suppress(OSError, AttributeError):
        if (status := path.lstat()).st_uid == os.getuid() and status.st_mtime >= since:
            with path.open("rb") as file:
                try:
                    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                except BlockingIOError:
                    return False
                path.unlink()
    return True


if __name__ == "__main__":
    signal.signal(signal.SIGIO, signal.SIG_IGN)  # It tells the holder of a lease that another process wants the file.
    with contextlib.suppress(OSError):
        sweep(Path(sys.argv[1]))
