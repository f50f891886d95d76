"""metrics.jsonl: one line for each step."""

import contextlib
import json
import math
import os
import re
import sys
from array import array
from collections import defaultdict
from collections.abc import Mapping
from itertools import islice, takewhile
from pathlib import Path

from devplace.errors import TrainingError
from devplace.files import writing_to
from devplace.training.callbacks.curves import Series

_STEP = re.compile(rb'\{"step": (\d{1,18})')


class MetricsLog:
    """Lines gather in memory until `flush`. While it is open, no other run can open the same file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: list[str] = []
        with writing_to(self._path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b", buffering=0)
        if not _lock(self._file.fileno()):
            self._file.close()
            raise TrainingError(f"another run is writing to {path.parent}. Wait for it, or choose another folder.")

    def keep(self, steps: int) -> None:
        """Drop the lines after the first `steps`, and any that was cut short. Someone may have removed early ones."""
        with writing_to(self._path), self._path.open("rb") as file:
            kept = takewhile(lambda line: line.endswith(b"\n") and _step_of(line) <= steps, islice(file, steps))
            self._file.truncate(sum(map(len, kept)))

    def add(
        self, step: int, epoch: int, loss: float, lr: float, seconds: float, more: Mapping[str, float] | None
    ) -> None:
        # json.dumps would take a tenth of a small net's step.
        line = f'{{"step": {step}, "epoch": {epoch}, "loss": {loss:.9g}, "lr": {lr:.9g}, "seconds": {seconds:.6f}'
        for name, value in more.items() if more else ():
            line += f', "{name}": {json.dumps(value if math.isfinite(value) else None)}'
        self._lines.append(line + "}\n")

    def flush(self) -> None:
        content = "".join(self._lines).encode()
        self._lines.clear()
        with writing_to(self._path):
            end = self._file.seek(0, os.SEEK_END)
            try:
                while content:
                    content = content[self._file.write(content) :]
            except OSError:
                self._file.truncate(end)
                raise

    def sync(self) -> None:
        """Wait until the flushed lines are on the disk."""
        with writing_to(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            self.flush()


def read_series(path: Path) -> dict[str, Series]:
    """Each measure in the file, with the steps that have it. Lines that someone has damaged are passed over."""
    series: dict[str, tuple[array[float], array[float]]] = defaultdict(lambda: (array("d"), array("d")))
    with path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, LookupError, TypeError):
                record = json.loads(line)
                step = float(record["step"])
                for name, value in record.items():
                    if isinstance(value, int | float) and math.isfinite(value):
                        series[name][0].append(step)
                        series[name][1].append(value)
    return dict(series)


def _step_of(line: bytes) -> int:
    return int(match[1]) if (match := _STEP.match(line)) else 0


def _lock(descriptor: int) -> bool:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # Some network file systems have no locks.
            pass
    return True
