"""Samples that are image files: one file, a folder of them, or a folder for each class."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from devplace import near_misses
from devplace.data.images import SUFFIXES, ImageOptions, ImageTransform, decode_image
from devplace.errors import DataError
from devplace.files import read_bytes
from devplace.tensors import Array, TensorSpec

if TYPE_CHECKING:
    from PIL.Image import Image


def is_shown(name: str) -> bool:
    """Whether a file or folder is the user's, and not one that a system or a tool leaves behind."""
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__")


def files_under(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """In an order that is the same on every system. Links are followed, unless they lead back up."""

    def refuse(error: OSError) -> None:
        raise DataError(f"cannot read {error.filename}: {error.strerror}. Check its permissions.") from error

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = (name for name in folders if is_shown(name) and not _leads_back(Path(parent, name)))
        found += [Path(parent, name) for name in names if is_shown(name) and name.lower().endswith(suffixes)]
    return sorted(found, key=lambda path: path.parts)


def _leads_back(folder: Path) -> bool:
    return folder.is_symlink() and any(above.resolve().is_relative_to(folder.resolve()) for above in folder.parents)


def list_images(folder: Path, entries: list[Path]) -> tuple[list[Path], list[int] | None, list[str]]:
    """The images among a folder's entries, their labels if they lie in a folder for each class, and the classes."""
    loose = [path for path in entries if path.suffix.lower() in SUFFIXES and not path.is_dir()]
    by_class = {path.name: files_under(path, SUFFIXES) for path in entries if path.is_dir()}
    if not any(by_class.values()):
        return loose, None, []
    if loose:
        raise DataError(f"{folder} has a folder for each class, but {loose[0].name} is in none. Move it into one.")
    labels = [label for label, files in enumerate(by_class.values()) for _ in files]
    return [file for files in by_class.values() for file in files], labels, list(by_class)


class ImageSource:
    def __init__(
        self, files: list[Path], labels: list[int] | None, options: ImageOptions, wanted: TensorSpec | None
    ) -> None:
        self._files = files
        self._labels = np.array(labels or (), np.int32)
        self._transform = ImageTransform(options, wanted, _open(files[0]))
        label = {"label": TensorSpec(self._labels.dtype, ())} if labels else {}
        self.specs: Mapping[str, TensorSpec] = {"data": self._transform.spec, **label}

    def __len__(self) -> int:
        return len(self._files)

    def read(self, indices: Array, out: Mapping[str, Array]) -> None:
        if "label" in out:
            out["label"][...] = self._labels[indices]
        if "data" in out:
            for index, sample in zip(indices.tolist(), out["data"], strict=True):
                self._transform.write(_open(self._files[index]), sample)


def _open(path: Path) -> "Image":
    content = read_bytes(path)[:]
    try:
        return decode_image(content)
    except ValueError as error:
        if not near_misses.is_image(content) and (mistake := near_misses.explain(content)):
            raise DataError(f"{path} {mistake}") from None
        raise DataError(f"cannot read {path}: {error}. Replace it, or take it out of the dataset.") from None
