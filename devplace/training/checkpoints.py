"""The checkpoint file: an .npz of plain arrays with a JSON header. docs/training.md describes the format."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from devplace.errors import FileError
from devplace.files import atomic_write
from devplace.net.array_files import parse_npy
from devplace.tensors import Array

FORMAT, VERSION = "devplace checkpoint", 1
_HEADER = "header"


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

    def write(self, path: Path) -> None:
        header = {"format": FORMAT, "version": VERSION, "step": self.step, "seconds": self.seconds}
        text = json.dumps({**header, "run": self.run, "shapes": self.shapes})
        with atomic_write(path, durable=True) as file:
            np.savez(file, allow_pickle=False, **{_HEADER: np.frombuffer(text.encode(), np.uint8)}, **self.arrays)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            with zipfile.ZipFile(path) as archive:
                arrays = {member.filename.removesuffix(".npy"): _read(archive, member) for member in archive.filelist}
            header = json.loads(arrays.pop(_HEADER).tobytes())
            if header["format"] != FORMAT:
                raise ValueError("it is another kind of file")
            if header["version"] > VERSION:
                raise FileError(
                    f"{path} has checkpoint format {header['version']}, and this devplace reads up to {VERSION}. "
                    "Upgrade devplace."
                )
            checkpoint = cls(
                int(header["step"]), float(header["seconds"]), dict(header["run"]), header["shapes"], arrays
            )
            checkpoint._check()
        except OSError as error:
            raise FileError(f"cannot read {path}: {error.strerror or error}. Check its permissions.") from error
        except (
            zipfile.BadZipFile,
            EOFError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RuntimeError,
        ) as error:
            raise FileError(
                f"{path} is truncated, damaged or not a checkpoint ({error}). "
                "Restore a copy of it, or start again with --overwrite."
            ) from error
        return checkpoint

    def _check(self) -> None:
        for name in ("parameters", "statistics"):
            size = sum(int(np.prod(shape)) for shape in self.shapes[name].values())
            if self.arrays[name].shape != (size,):
                raise ValueError(f"its {name} do not have the size that its header gives")
        if self.step < 0 or self.arrays["counts"][0] != self.step:
            raise ValueError("its step is not the one that its header gives")


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    # We never compress, and so a small file cannot unpack to a huge one.
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError("it is compressed")
    try:
        array = parse_npy(archive.read(member), member.filename)
    except FileError as error:
        raise ValueError(f"{member.filename} is not a whole array") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{member.filename} does not hold numbers")
    return array
