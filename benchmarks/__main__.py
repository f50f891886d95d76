"""Measure devplace beside its peers, and print a Markdown table. Run it on an otherwise idle machine."""

import argparse
import compileall
import pkgutil
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import ROOT, Settings


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name != "__main__"]
    groups = {name: module for name in names if hasattr(module := import_module(f"benchmarks.{name}"), "rows")}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="GROUP", help=f"any of: {', '.join(groups)}")
    parser.add_argument(
        "--nets", type=Path, help="the folder of public nets; rows that need one are skipped without it"
    )
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.only) - set(groups):
        parser.error(f"no group is named {min(unknown)}")
    # As installing does. The peers start from bytecode too.
    for package in ("devplace", "cli"):
        compileall.compile_dir(ROOT / package, quiet=1)
    print("| Work | devplace | Peer | Peer's figure | Ratio |\n| --- | --- | --- | --- | --- |")
    for name in options.only or groups:
        with tempfile.TemporaryDirectory(prefix="devplace-bench-") as scratch:
            settings = Settings(Path(scratch), options.nets and options.nets.resolve(), options.repeats)
            for row in groups[name].rows(settings):
                print(row, flush=True)


if __name__ == "__main__":
    main()
