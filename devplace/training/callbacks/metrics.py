"""The record of the steps: a line of metrics.jsonl for each, and reports of progress."""

import contextlib
import json
import math
import os
import re
import sys
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import islice, takewhile
from pathlib import Path

from devplace.errors import TrainingError
from devplace.files import writing_to
from devplace.training.callbacks.curves import Series
from devplace.training.reports import Progress
from devplace.training.run import Callback, Run

_STEP = re.compile(rb'\{"step": (\d{1,18})')
_LINE = b'{"step": %d, "epoch": %d, "loss": %.9g, "lr": %.9g, "seconds": %.6f%b}\n'
_REPORT_SECONDS = 0.2

_Record = tuple[int, int, float, float, float, Mapping[str, float]]


class Journal(Callback):
    def __init__(self, log: "MetricsLog", report: Callable[[Progress], object] | None) -> None:
        self._log, self._report = log, report

    def on_start(self, run: Run) -> None:
        self._due, self._loss_sum, self._reported_step = 0.0, 0.0, run.step
        self._paced_from = run.step, 0, time.perf_counter()

    def record(self, run: Run) -> None:
        self._log.add((run.step, run.epoch, run.loss, run.lr, run.state.seconds, run.measures))

    def on_step(self, run: Run) -> None:
        self.record(run)
        self._loss_sum += run.loss
        now = time.perf_counter()
        if now < self._due and run.evaluation is None and (not run.is_last or run.is_interrupted):
            return
        self._log.flush()
        if self._report is not None:
            first, samples, since = self._paced_from
            speed, mean = (run.samples - samples) / (now - since), self._loss_sum / (run.step - self._reported_step)
            left = None if run.steps is None else max(run.steps - run.step, 0) * (now - since) / (run.step - first)
            self._report(Progress(run.step, run.steps, run.epoch, mean, run.lr, speed, left, run.evaluation))
        if run.step == run.resumed_from + 1:
            self._paced_from = run.step, run.samples, now  # The first step allocates, and says little of the others.
        self._loss_sum, self._reported_step, self._due = 0.0, run.step, now + _REPORT_SECONDS

    def on_end(self, run: Run) -> None:
        if run.step > run.resumed_from:
            self.record(run)  # A run that a callback has ended is evaluated only now.


class MetricsLog:
    """Lines gather in memory until `flush`. While it is open, no other run can open the same file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._records: list[_Record] = []
        self._last_step, self._last_line = 0, b""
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

    def add(self, record: _Record) -> None:
        """A second record of a step takes the place of the first."""
        if record[0] != self._last_step:
            self._records.append(record)
        elif self._records:
            self._records[-1] = record
        elif _line(record) != self._last_line:
            self._records.append(record)
            with writing_to(self._path):
                self._file.truncate(self._file.seek(0, os.SEEK_END) - len(self._last_line))
            self.flush()  # A checkpoint may count on the line.
        self._last_step = record[0]

    def flush(self) -> None:
        lines = list(map(_line, self._records))
        content, self._last_line = b"".join(lines), lines[-1] if lines else self._last_line
        self._records.clear()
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


def _line(record: _Record) -> bytes:
    # json.dumps would take a tenth of a small net's step.
    return _LINE % (*record[:5], _more(record[5]) if record[5] else b"")


def _more(measures: Mapping[str, float]) -> bytes:
    return b", " + json.dumps({name: x if math.isfinite(x) else None for name, x in measures.items()})[1:-1].encode()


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
