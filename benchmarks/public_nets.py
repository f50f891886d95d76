"""The public nets of the conformance folder, most of whose weights are generated from a recipe."""

import shutil
import subprocess
import sys
from pathlib import Path


def net_folder(case: Path, scratch: Path) -> Path:
    """A folder with the case's predict net and init net."""
    folder = scratch / case.name
    if not folder.exists():
        folder.mkdir()
        for net in case.glob("*_net.*"):
            shutil.copyfile(net, folder / net.name)
        if (recipe := case / "weights.json").exists():
            subprocess.run([sys.executable, case.parents[1] / "weights.py", recipe, folder / "init_net.pb"], check=True)
    return folder
