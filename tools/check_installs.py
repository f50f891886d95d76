"""Install devplace as its users do, outside the checkout, then convert and train: `python -m tools.check_installs`.

It installs the last commit from a wheel and from a git URL, each with and without a C compiler. The CPU kernels must be
in use exactly where there was one. It needs a package index, and takes a few minutes.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
TRAINING = "train digits --init digits/untrained_init_net.pbtxt --data digits/train.npz --steps 30 --lr 0.05 --json"


def run(*command: object, **options) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return done.stdout


def install(source: str, has_compiler: bool, folder: Path) -> Path:
    """Gives the folder of its commands. uv brings the dependencies, which is quicker, and pip builds and installs."""
    run(sys.executable, "-m", "venv", folder / "venv")
    python, uv = folder / "venv" / "bin" / "python", Path(sys.executable).with_name("uv")
    run(uv, "pip", "install", "--python", python, "-c", ROOT / "constraints.txt", "-r", ROOT / "pyproject.toml")
    variables = os.environ | ({} if has_compiler else {"CC": str(folder / "no-compiler")})
    wanted: object = f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"
    if source == "a wheel":
        run(python, "-m", "pip", "wheel", "--no-cache-dir", "--no-deps", "-w", folder, wanted, env=variables)
        [wanted] = folder.glob("*.whl")
    run(python, "-m", "pip", "install", "--no-cache-dir", wanted, env=variables)
    return python.parent


def use(commands: Path, has_compiler: bool, folder: Path) -> list[float]:
    """Gives the losses of a run on two ranks."""
    shutil.copytree(ROOT / "sample_nets" / "digits", folder / "digits")
    variables = {name: text for name, text in os.environ.items() if not name.startswith(("PYTHON", "DEVPLACE_"))}

    def devplace(arguments: str) -> str:
        return run(commands / "devplace", *arguments.split(), cwd=folder, env=variables)

    devplace("convert digits -o digits.onnx --verify")
    kernels = json.loads(devplace(f"{TRAINING} --dry-run"))["kernels"]
    if ("without a C compiler" not in kernels) != has_compiler:
        sys.exit(f"it trains with {kernels}")
    devplace(f"{TRAINING} -o run --ranks 2")
    devplace("run run/model.onnx --data digits/test.npz -o results.npz")
    return [json.loads(line)["loss"] for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    first = None
    for source, has_compiler in product(("a wheel", "a git URL"), (True, False)):
        with tempfile.TemporaryDirectory(prefix="devplace-install-") as name:
            losses = use(install(source, has_compiler, Path(name)), has_compiler, Path(name))
        first = first or losses
        if not (losses[-1] < losses[0] and np.allclose(losses, first, atol=0.01)):
            sys.exit(f"the losses are {losses}, and were {first} at first")
        compiler = "with" if has_compiler else "without"
        print(f"from {source}, {compiler} a C compiler: loss {losses[0]:.4f} to {losses[-1]:.4f}", flush=True)


if __name__ == "__main__":
    main()
