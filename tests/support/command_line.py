"""Running the `devplace` program from tests."""

import contextlib
import io
import json
import sys
from dataclasses import dataclass

from devplace.cli.app import main

# For the tests that need a real process.
DEVPLACE = [sys.executable, "-P", "-m", "devplace.cli"]


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def devplace_command(*arguments, status=0):
    """Run a command in this process, which saves a second of imports, and check its exit status."""
    out, err = io.StringIO(), io.StringIO()
    code = 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code or 0
    assert code == status, f"exit status {code}, not {status}:\n{err.getvalue()}"
    return Result(code, out.getvalue(), err.getvalue())
