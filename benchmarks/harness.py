"""Measuring a contender beside its peer: interleaved, with medians and spread."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[1]
PEERS = ROOT / "benchmarks" / "peers"
DEVPLACE = (sys.executable, "-P", "-m", "devplace.cli")

# Linux counts a parent's memory into its child's peak, so the parent must be this small process.
_METER = """
import os, sys, time
report, *command = sys.argv[1:]
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
with open(report, "w") as file:
    print(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, file=file)
sys.exit(status != 0)
"""


@dataclass(frozen=True)
class Settings:
    """What a benchmark module's `rows(settings)` is given."""

    scratch: Path
    nets: Path | None = None
    """The folder of public nets. Rows that need it are skipped without it."""
    repeats: int = 5


@dataclass(frozen=True)
class Row:
    """One measure of devplace and of its peer. The ratio is above 1 where devplace does better."""

    work: str
    peer: str
    unit: str
    ours: Sequence[float]
    theirs: Sequence[float]
    higher_is_better: bool = False

    @property
    def ratio(self) -> float:
        ratio = statistics.median(self.ours) / statistics.median(self.theirs)
        return ratio if self.higher_is_better else 1 / ratio

    def __str__(self) -> str:
        cells = (self.work, self._figure(self.ours), self.peer, self._figure(self.theirs), f"{self.ratio:.2f}x")
        return f"| {' | '.join(cells)} |"

    def _figure(self, samples: Sequence[float]) -> str:
        median = statistics.median(samples)
        spread = (max(samples) - min(samples)) / 2 / median
        return f"{f'{median:,.0f}' if median >= 1000 else f'{median:.3g}'} {self.unit} ±{spread:.0%}"


def interleave(contenders: Mapping[str, Callable[[], T]], repeats: int) -> dict[str, list[T]]:
    """Each contender's results. They take turns, so that a drift of the machine meets them all."""
    samples: dict[str, list[T]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return samples


def seconds(work: Callable[[], object], calls: int = 1) -> float:
    """The mean wall-clock time of a call."""
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


class Finished(NamedTuple):
    seconds: float
    peak_megabytes: float
    output: str


def metered(command: Sequence[object], report: Path) -> list[str]:
    """`command`, made to write its seconds and the peak megabytes of its largest process to `report`."""
    return [sys.executable, "-S", "-c", _METER, str(report), *map(str, command)]


def run_process(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Finished:
    """Run a command to its end."""
    with tempfile.TemporaryDirectory() as folder:
        report, variables = Path(folder, "report"), {**os.environ, **(environment or {})}
        done = subprocess.run(metered(command, report), stdout=subprocess.PIPE, text=True, env=variables, check=True)
        elapsed, peak = map(float, report.read_text().split())
    return Finished(elapsed, peak, done.stdout)


def peer_python(peer: str) -> Path:
    """The Python of `caffe2` or `torch`: the one in DEVPLACE_<PEER>_PYTHON, or one that `make` builds."""
    if given := os.environ.get(f"DEVPLACE_{peer.upper()}_PYTHON"):
        return Path(given)
    subprocess.run(["make", "--silent", "-C", str(ROOT), peer], check=True, stdout=sys.stderr)
    return ROOT / f".venv-{peer}" / "bin" / "python"
