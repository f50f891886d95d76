"""Starting real MPI ranks from tests, with a time limit, and leaving no process behind."""

import contextlib
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from tests.support.command_line import Result

ROOT = Path(__file__).resolve().parents[2]
MPIEXEC = Path(sysconfig.get_path("scripts"), "mpiexec")
PYTHON = [sys.executable, "-P"]
TIMEOUT = 180


class Job:
    """A command in the background. Killing mpiexec ends its ranks, since its proxy sees it go."""

    def __init__(self, command, environment=None, cwd=None):
        variables = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}
        variables |= environment or {}
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(ROOT)]))
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = Path(self._folder.name, "out"), Path(self._folder.name, "err")
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env=variables,
                cwd=cwd,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self._folder.cleanup()

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            assert self.process.poll() is None or condition(), f"the job ended early:\n{self._err.read_text()}"
            assert time.monotonic() < deadline, f"the job did not get there in time:\n{self._err.read_text()}"
            time.sleep(0.02)

    def finish(self):
        try:
            status = self.process.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the job hangs:\n{self._err.read_text()}") from None
        return Result(status, self._out.read_text(), self._err.read_text())


def under_mpiexec(ranks, *command):
    return [MPIEXEC, "-n", ranks, *command]


def run_ranks(ranks, *command, environment=None, cwd=None, status=0):
    """Run `command` on each rank. `status` is the job's expected exit status; None accepts any."""
    with Job(under_mpiexec(ranks, *command), environment, cwd) as job:
        result = job.finish()
    assert status in (None, result.status), f"exit status {result.status}, not {status}:\n{result.out}{result.err}"
    return result
