"""The folder that a run writes to. Whenever the run is killed, what it holds can be resumed."""

import contextlib
import os
import shutil
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from devplace import tracing
from devplace.devices import CPU, Stream
from devplace.errors import FileError, TrainingError, UsageError
from devplace.files import array_chunks, atomic_write, sync_to_disk, writing_to
from devplace.tensors import Array
from devplace.training.callbacks.best import BEST
from devplace.training.callbacks.curves import draw_curves
from devplace.training.callbacks.metrics import MetricsLog, read_series
from devplace.training.callbacks.tensorboard import EVENTS
from devplace.training.checkpoints import CAFFE2_CHECKPOINT, CHECKPOINT, PREVIOUS_CHECKPOINT, Checkpoint
from devplace.training.model.source import SAVED_FILES
from devplace.training.snapshots import Snapshot

if TYPE_CHECKING:
    from devplace.training.tables import Tables

METRICS, CURVES = "metrics.jsonl", "curves.svg"
_RESULTS = tuple(name for name in (*SAVED_FILES, CAFFE2_CHECKPOINT) if name != "value_info.json")
_MODEL = (CAFFE2_CHECKPOINT, *SAVED_FILES)
_CHECKPOINTS = (CHECKPOINT, PREVIOUS_CHECKPOINT)
FILES = (*_CHECKPOINTS, METRICS, CURVES, *_MODEL, *(f"{BEST}/{name}" for name in (CHECKPOINT, *_MODEL)))

# Handing a smaller checkpoint to the system takes less time than a thread would take from the steps.
_BACKGROUND_FROM_BYTES = 4 << 20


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
    if resume and not checkpoint_version(path) and not set(names).isdisjoint(_RESULTS):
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
    for name in _CHECKPOINTS:
        with contextlib.suppress(OSError):
            status = (path / name).stat()
            return status.st_ino, status.st_mtime_ns
    return None


class RunFolder:
    """Opening it keeps other runs out. Nothing in it changes before `begin`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_new = not path.exists()
        self.metrics = MetricsLog(path / METRICS)
        self._writer: Stream | None = None
        self._saved_step = 0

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

    def begin(self, step: int, resumed: Path | None, read_as: Hashable) -> None:
        """Keep what belongs to the first `step` steps. `read_as` is what `checkpoint_version` gave before."""
        if checkpoint_version(self.path) != read_as:
            raise TrainingError(f"another run has written to {self.path} while this one was starting. Start it again.")
        # A process that is killed while it writes cannot clean up.
        files = [self.path / name for name in reversed(FILES) if name != METRICS]
        _remove(part for file in files for part in file.parent.glob(f".{file.name}.*.part"))
        if not step:
            _remove([*self.path.glob(f"{EVENTS}/events.*"), *files])
        elif resumed == self.path / PREVIOUS_CHECKPOINT:
            with writing_to(self.path / CHECKPOINT):
                resumed.replace(self.path / CHECKPOINT)
        self.metrics.keep(step)
        self._saved_step = step

    def save(self, checkpoint: Checkpoint, tables: "Tables | None") -> None:
        """This waits for the disk only if that is still busy with the checkpoint before."""
        self.wait()
        self.metrics.flush()
        self._writer = Stream(CPU, name="checkpoint")
        if checkpoint.nbytes < _BACKGROUND_FROM_BYTES:
            # Until it has reached the disk, the one before covers a power cut.
            self._write(checkpoint, array_chunks, durable=not 0 < self._saved_step < checkpoint.step)
        else:
            apart = (array for own in checkpoint.apart.values() for array in own.values())
            snapshot = Snapshot(apart, tables.by_rows if tables else {})
            self._writer.submit(self._write, checkpoint, snapshot.chunks, durable=True)
            if tables:
                tables.before_update = snapshot.keep
                self._writer.submit(setattr, tables, "before_update", None)
        self._writer.submit(self._sync)

    def poll(self) -> None:
        """Raise if a checkpoint has failed."""
        if self._writer is not None and self._writer.query():
            self.wait()

    def wait(self) -> None:
        """Until the last checkpoint is on the disk."""
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def draw(self) -> None:
        self.metrics.flush()
        with atomic_write(self.path / CURVES) as file:
            file.write(draw_curves(read_series(self.path / METRICS)).encode())

    def _write(self, checkpoint: Checkpoint, chunks: Callable[[Array], Iterator[Array]], *, durable: bool) -> None:
        last, previous = (self.path / name for name in _CHECKPOINTS)
        with tracing.span("write checkpoint", step=checkpoint.step), atomic_write(last) as file:
            if shutil.disk_usage(self.path).free < checkpoint.nbytes:
                _remove([previous])
            checkpoint.write_to(file, chunks)
            file.flush()
            if durable:
                self.metrics.sync()
                os.fsync(file.fileno())
            if checkpoint.step > self._saved_step:
                # An earlier launch's results must not pass for those of this step.
                _remove(self.path / name for name in (CURVES, *_MODEL))
                with contextlib.suppress(FileNotFoundError):
                    last.replace(previous)
        self._saved_step = checkpoint.step

    def _sync(self) -> None:
        self.metrics.sync()
        sync_to_disk(self.path / CHECKPOINT)


def _remove(files: Iterable[Path]) -> None:
    try:
        for file in files:
            file.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"cannot remove {error.filename}: {error.strerror}. Choose another folder.") from error
