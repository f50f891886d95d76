"""The folder that a run writes to, and when."""

import contextlib
import time
from collections.abc import Hashable, Iterable
from pathlib import Path

import numpy as np

from devplace import tracing
from devplace.devices import CPU, Stream
from devplace.errors import FileError, TrainingError, UsageError
from devplace.files import atomic_write
from devplace.training.callbacks.best import BEST
from devplace.training.callbacks.curves import draw_curves
from devplace.training.callbacks.metrics import MetricsLog, read_series
from devplace.training.callbacks.tensorboard import EVENTS
from devplace.training.checkpoints import CAFFE2_CHECKPOINT, CHECKPOINT, Checkpoint
from devplace.training.model.source import SAVED_FILES
from devplace.training.run import Callback, Run

METRICS, CURVES = "metrics.jsonl", "curves.svg"
_RESULTS = tuple(name for name in (*SAVED_FILES, CAFFE2_CHECKPOINT) if name != "value_info.json")
_OF_A_STEP = (CHECKPOINT, CAFFE2_CHECKPOINT, *SAVED_FILES)
FILES = (CHECKPOINT, METRICS, CURVES, *_OF_A_STEP[1:], *(f"{BEST}/{name}" for name in _OF_A_STEP))

# A smaller checkpoint is on the disk before the next step, where a fault would otherwise lose it.
_BACKGROUND_FROM_BYTES = 32 << 20
_LOOKS = 20
"""How often in `checkpoint_seconds` the clock is looked at."""


def check_folder(path: Path, inputs: Iterable[Path], *, resume: bool, overwrite: bool) -> None:
    """Raise unless a run may write here."""
    if resume and overwrite:
        raise UsageError("`resume=True` and `overwrite=True` exclude each other. Give one of them.")
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file, and a run writes a folder. Choose another output.")
    present = [path / name for name in FILES if (path / name).is_file() and (path / name).stat().st_size]
    for file in present:
        if any(source.exists() and file.samefile(source) for source in inputs):
            raise UsageError(f"{file} is one of the inputs, and would be overwritten. Choose another output.")
    names = [file.relative_to(path).as_posix() for file in present]
    if resume and CHECKPOINT not in names and not set(names).isdisjoint(_RESULTS):
        raise TrainingError(
            f"{path} holds a model but no {CHECKPOINT} to resume from. Choose another folder, or replace it with "
            "`overwrite=True`."
        )
    if names and not resume and not overwrite:
        raise TrainingError(
            f"{path} already holds a run ({', '.join(names)}). Go on with `resume=True`, replace it with "
            "`overwrite=True`, or choose another folder."
        )


def checkpoint_version(path: Path) -> Hashable:
    """Changes whenever a run saves in this folder."""
    try:
        status = (path / CHECKPOINT).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


class Saving(Callback):
    """Checkpoints along the way, and the model and the curves at the end. Only rank 0 has a `folder`."""

    every_rank = True

    def __init__(self, folder: "RunFolder | None", every: int, seconds: float | None) -> None:
        self._folder, self._every, self._seconds = folder, every, seconds

    def on_start(self, run: Run) -> None:
        self._timer = _Timer(self._seconds, run.step) if self._seconds else None

    def on_step(self, run: Run) -> None:
        if run.is_last or (self._every and run.step % self._every == 0) or (self._timer and self._timer.is_due(run)):
            self.save(run)

    def save(self, run: Run, *, wait: bool = False) -> None:
        with tracing.span("checkpoint"):
            if (checkpoint := run.state.checkpoint()) and self._folder:
                self._folder.save(checkpoint)
                if wait:
                    self._folder.wait()
            if wait:
                run.train_step.communicator.barrier()
        if self._timer:
            self._timer.restart()

    def on_end(self, run: Run) -> None:
        if not run.is_interrupted:
            run.train_step.save_model(run.folder)
        if self._folder:
            self._folder.wait()
            self._folder.draw()


class _Timer:
    """Rank 0's clock decides. So that a step needs no message for that, it also names the step of the next look."""

    def __init__(self, seconds: float, step: int) -> None:
        self._seconds, self._next_look, self._last_look = seconds, step + 1, (step, time.monotonic())
        self.restart()

    def restart(self) -> None:
        self._due = time.monotonic() + self._seconds

    def is_due(self, run: Run) -> bool:
        if run.step < self._next_look:
            return False
        now, (step, then) = time.monotonic(), self._last_look
        pace = max(now - then, 1e-9) / (run.step - step)
        steps = max(min(int(self._seconds / _LOOKS / pace), 2 * (run.step - step)), 1)
        decision = np.array([now >= self._due, steps], np.int64) * (run.train_step.communicator.rank == 0)
        run.state.add_up(decision)
        self._next_look, self._last_look = run.step + int(decision[1]), (run.step, now)
        return bool(decision[0])


class RunFolder:
    """Opening it keeps other runs out. Nothing in it changes before `begin`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_new = not path.exists()
        self.metrics = MetricsLog(path / METRICS)
        self._writer: Stream | None = None

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # The block's own error comes first.
        with contextlib.suppress(*([] if kind is None else [FileError])), contextlib.closing(self.metrics):
            self.wait()
        with contextlib.suppress(OSError):
            if kind is not None and not (self.path / METRICS).stat().st_size:  # It failed before its first step.
                (self.path / METRICS).unlink()
                if self._is_new:
                    self.path.rmdir()

    def begin(self, step: int, read_as: Hashable) -> None:
        """Keep what belongs to the first `step` steps. `read_as` is what `checkpoint_version` gave before."""
        if checkpoint_version(self.path) != read_as:
            raise TrainingError(f"another run has written to {self.path} while this one was starting. Start it again.")
        try:
            # A process that is killed while it writes cannot clean up.
            stale = [part for name in FILES for part in self.path.glob(f".{name}.*.part")]
            earlier = [*(self.path / name for name in FILES if name != METRICS), *self.path.glob(f"{EVENTS}/events.*")]
            for file in stale + ([] if step else earlier):
                file.unlink(missing_ok=True)
        except OSError as error:
            raise FileError(f"cannot remove {error.filename}: {error.strerror}. Choose another folder.") from error
        self.metrics.keep(step)

    def save(self, checkpoint: Checkpoint) -> None:
        """The checkpoint's arrays must not change afterwards. Those that lie apart do, so they are written now."""
        self.wait()
        self.metrics.flush()
        if checkpoint.apart or sum(array.nbytes for array in checkpoint.arrays.values()) < _BACKGROUND_FROM_BYTES:
            self._write(checkpoint)
        else:
            self._writer = Stream(CPU, name="checkpoint")
            self._writer.submit(self._write, checkpoint)

    def wait(self) -> None:
        """Until the last checkpoint is on the disk."""
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def draw(self) -> None:
        self.metrics.flush()
        with atomic_write(self.path / CURVES) as file:
            file.write(draw_curves(read_series(self.path / METRICS)).encode())

    def _write(self, checkpoint: Checkpoint) -> None:
        with tracing.span("write checkpoint", step=checkpoint.step):
            self.metrics.sync()
            checkpoint.write(self.path / CHECKPOINT)
