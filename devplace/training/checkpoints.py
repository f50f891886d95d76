"""The checkpoint file: an .npz of plain arrays with a JSON header. docs/training.md describes it."""

import errno
import json
import math
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from devplace.errors import DevplaceWarning, FileError, TrainingError
from devplace.files import array_chunks, atomic_write, read_bytes
from devplace.net.array_files import NpzFile
from devplace.tensors import Array

FORMAT, VERSION = "devplace checkpoint", 2
CHECKPOINT, _HEADER = "checkpoint.npz", "header"
PREVIOUS_CHECKPOINT = "checkpoint.previous.npz"
CAFFE2_CHECKPOINT = "for_caffe2.minidb"

Apart = Mapping[str, Mapping[str, Array]]

# With other values of these, the saved step and state would mean something else.
FIXED = {"samples": "the number of samples", "objective": "the loss", "frozen_weights": "the frozen weights"}
FIXED |= {
    name: f"`{name}=`" for name in "batch_size accumulate shuffle seed optimizer validation_split lora_alpha".split()
}
# These may be changed on purpose, or forgotten by mistake.
NOTED = {"data": "the data", "loss_description": "the loss", "graph": "the model's graph"}
NOTED |= {"schedule_steps": "the number of steps that the schedule is stretched over"}
NOTED |= {name: f"`{name}=`" for name in "class_axis output_kind ignore_label class_weights label_smoothing".split()}
NOTED |= {name: f"`{name}=`" for name in "lr momentum nesterov betas epsilon weight_decay clip_norm schedule".split()}
NOTED |= {name: f"`{name}=`" for name in "warmup_steps decay_at decay_factor sync_batch_norm".split()}
NOTED |= {name: f"`{name}=`" for name in ("strategy", "strategy_options", "groups", "augment", "precision")}
_NOTES: dict[str, Any] = {"position": (int, int), "evaluations": [(int, {str: int | float})], "shapes": [[list]]}
_NOTES |= {"loss_scale": {str: int | float}}


class DamagedCheckpoint(FileError):
    """Unlike one that is too new or may not be read, it gives way to an earlier one."""


@dataclass(frozen=True)
class Checkpoint:
    step: int
    seconds: float
    """The time spent training, over all the launches so far."""
    run: Mapping[str, Any]
    """The model, the data and the settings that it belongs to."""
    shapes: Mapping[str, Mapping[str, list[int]]]
    """For "parameters" and for "statistics", what lies in the flat array, in order."""
    arrays: Mapping[str, Array]
    notes: Mapping[str, Any] = field(default_factory=dict)
    """The place in the data, the evaluations so far, and each rank's usual shapes."""
    path: Path | None = None
    """Where it was read from."""
    apart: Apart = field(default_factory=dict)
    """Tables and a net's own state, by kind and name. They are views, of the live state or of the file."""

    @property
    def is_of_first_release(self) -> bool:
        """Whether its run began under the first release's rules for which weights train."""
        return bool(self.run.get("weight_rules", 1) == 1)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for own in (self.arrays, *self.apart.values()) for array in own.values())

    def write(self, path: Path) -> None:
        with atomic_write(path, durable=True) as file:
            self.write_to(file)

    def write_to(self, file: IO[bytes], chunks: Callable[[Array], Iterator[Array]] = array_chunks) -> None:
        apart = {(kind, name): array for kind, own in self.apart.items() for name, array in own.items()}
        header = {"format": FORMAT, "version": 1, "step": self.step, "seconds": self.seconds}
        header |= {"version": VERSION, "apart": list(apart)} if apart else {}
        arrays = {**self.arrays, **{f"apart/{number}": array for number, array in enumerate(apart.values())}}
        text = json.dumps({**header, "run": self.run, "shapes": self.shapes, "notes": self.notes})
        # The state has checked the other weights. A pass over the tables would have held up the step.
        tables = {id(table) for table in self.apart.get("parameters", {}).values()}
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in {_HEADER: np.frombuffer(text.encode(), np.uint8), **arrays}.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    fields = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
                    np.lib.format.write_array_header_1_0(member, fields)
                    for chunk in chunks(array):
                        if id(array) in tables:
                            require_finite(chunk, self.step)
                        member.write(chunk.view(np.uint8).data)

    @classmethod
    def read_last(cls, folder: Path) -> "Checkpoint | None":
        """A run's checkpoint or, with a warning, the one before it."""
        last, previous = folder / CHECKPOINT, folder / PREVIOUS_CHECKPOINT
        if not previous.exists():
            return cls.read(last) if last.exists() else None
        fault = "missing"
        if last.exists():
            try:
                return cls.read(last)
            except DamagedCheckpoint:
                fault = "damaged"
        try:
            checkpoint = cls.read(previous)
        except DamagedCheckpoint as error:
            raise FileError(f"{last} is {fault}, and {error}") from error
        message = f"{last} is {fault}. Going on from the one before it, at step {checkpoint.step}."
        warnings.warn(message, DevplaceWarning, stacklevel=2)
        return checkpoint

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            with zipfile.ZipFile(path) as archive:
                mapped = NpzFile(read_bytes(path), path)
                arrays = {each.filename.removesuffix(".npy"): _read(archive, each, mapped) for each in archive.filelist}
            header = json.loads(arrays.pop(_HEADER).tobytes())
            if header["format"] != FORMAT:
                raise ValueError("it is another kind of file")
            if header["version"] > VERSION:
                raise FileError(
                    f"{path} has checkpoint format {header['version']}, and this devplace reads up to {VERSION}. "
                    "Upgrade devplace."
                )
            apart: dict[str, dict[str, Array]] = {}
            for number, (kind, name) in enumerate(header.get("apart", ())):
                apart.setdefault(kind, {})[name] = arrays.pop(f"apart/{number}")
            checkpoint = cls(
                int(header["step"]),
                float(header["seconds"]),
                dict(header["run"]),
                header["shapes"],
                arrays,
                dict(header.get("notes", {})),
                path,
                apart,
            )
            checkpoint._check()
        except OSError as error:
            if error.errno != errno.EINVAL:  # A damaged offset leads to a seek before the start.
                raise FileError(f"cannot read {path}: {error.strerror or error}. Check its permissions.") from error
            raise _damaged(path, error) from error
        except (
            zipfile.BadZipFile,
            EOFError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RuntimeError,
            OverflowError,
        ) as error:
            raise _damaged(path, error) from error
        return checkpoint

    def require_run(self, run: Mapping[str, Any], shapes: Mapping[str, Mapping[str, list[int]]], apart: Apart) -> None:
        """Raise if it is another run's, and warn of what has changed."""
        is_same = self.run.get("optimizer") == run.get("optimizer")
        for kind in dict.fromkeys([*shapes, *(kind for kind in apart if is_same and kind not in self.arrays)]):
            saved, present = (
                {**flat.get(kind, {}), **{name: list(array.shape) for name, array in others.get(kind, {}).items()}}
                for flat, others in ((self.shapes, self.apart), (shapes, apart))
            )
            for name in (*saved, *present):
                if (then := saved.get(name)) != (now := present.get(name)):
                    then_text, now_text = (
                        f"trained with the shape {x}" if x is not None else "not trained" for x in (then, now)
                    )
                    raise TrainingError(
                        f"cannot resume from {self.path}: it belongs to another model. The weight {name!r} was "
                        f"{then_text}, and is now {now_text}. Give the same net and `freeze=`."
                    )
        for name, label in (FIXED | NOTED).items():
            if name not in run or (then := self.run.get(name, run[name])) == run[name]:
                continue
            if name in FIXED:
                raise TrainingError(
                    f"cannot resume from {self.path}: {label} was {then}, and is now {run[name]}. "
                    "Give what the run began with, or start a new run from its model."
                )
            message = f"{label} was {then} before the checkpoint, and is {run[name]} from here on."
            warnings.warn(message, DevplaceWarning, stacklevel=2)

    def _check(self) -> None:
        for name in ("parameters", "statistics"):
            if not _has_form(self.shapes[name], {str: [int]}):
                raise ValueError(f"the shapes of its {name} cannot be read")
            size = sum(math.prod(shape) for shape in self.shapes[name].values())
            if self.arrays[name].shape != (size,):
                raise ValueError(f"its {name} do not have the size that its header gives")
        counts = self.arrays["counts"]
        if self.step < 0 or counts.shape != (2,) or counts.dtype != np.int64 or counts[0] != self.step:
            raise ValueError("its step is not the one that its header gives")
        for name, array in self.arrays.items():
            if (own := name.removeprefix("replicas/")) in ("parameters", "statistics") or own.startswith("slots/"):
                flat = self.arrays["statistics" if own == "statistics" else "parameters"]
                if array.dtype != np.float32 or array.shape[own != name :] != flat.shape:
                    raise ValueError(f"its {name} do not have the size or the type of the weights")
        for name, form in _NOTES.items():
            if name in self.notes and not _has_form(self.notes[name], form):
                raise ValueError(f"its note {name!r} cannot be read")


def require_finite(weights: Array, step: int) -> None:
    if not all(np.isfinite(chunk).all() for chunk in array_chunks(weights)):
        raise TrainingError(
            f"the weights are not finite after step {step}, so training stops; the last checkpoint, if any, is kept. "
            "Lower the learning rate, or clip the gradient."
        )


def _has_form(value: Any, form: Any) -> bool:
    """In `form`, a list or a dict stands for any number of entries, a tuple for one each, `int` for a size."""
    if isinstance(form, tuple | list):
        forms = form if isinstance(form, tuple) or not isinstance(value, list) else form * len(value)
        return isinstance(value, list) and len(value) == len(forms) and all(map(_has_form, value, forms))
    if isinstance(form, dict):
        return isinstance(value, dict) and _has_form(list(value.values()), list(form.values()))
    return type(value) is int and 0 <= value < 1 << 63 if form is int else isinstance(value, form)


def _damaged(path: Path, error: Exception) -> DamagedCheckpoint:
    return DamagedCheckpoint(
        f"{path} is truncated, damaged or not a checkpoint ({error}). "
        "Restore a copy of it, or start again with `overwrite=True`."
    )


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo, mapped: NpzFile) -> Array:
    # We never compress, and so a small file cannot unpack to a huge one.
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError("it is compressed")
    with archive.open(member) as stream:
        while stream.read(1 << 20):  # This checks the checksum, with none of it in memory.
            pass
    try:
        array = mapped[member.filename.removesuffix(".npy")]
    except FileError as error:
        raise ValueError(f"{member.filename} is not a whole array") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{member.filename} does not hold numbers")
    return array
