"""Running a page's examples in order, in an empty folder beside a copy of the sample nets."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tools.record_release import examples

ROOT = Path(__file__).parents[2]

# Runs in its own process, so that what a page registers or seeds stays there.
RUNNER = """
import ast, pathlib, subprocess, sys
namespace = {"__name__": "__main__"}
for language, title, code in ast.literal_eval(sys.stdin.read()):
    if title:
        pathlib.Path(title).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(title).write_text(code)
    elif language == "python":
        exec(compile(code, "<example>", "exec"), namespace)
    else:
        subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True, stdin=subprocess.DEVNULL)
"""


def run_examples(page, folder):
    shutil.copytree(ROOT / "sample_nets", folder / "sample_nets")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, "-c", RUNNER],
        input=repr(examples(page)),
        cwd=folder,
        env={**os.environ, "PATH": path, "PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
