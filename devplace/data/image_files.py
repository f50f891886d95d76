"""Samples that are image files: one file, a folder of them, or a folder for each class."""

import os
import warnings
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from devplace import near_misses
from devplace.data.augmentation import Draw
from devplace.data.decoding import SUFFIXES, ImageDecoder
from devplace.data.images import ImageOptions, ImageTransform
from devplace.data.workers import written_by_process
from devplace.errors import DataError, DevplaceWarning, FileError
from devplace.files import read_bytes
from devplace.tensors import Array, TensorSpec

if TYPE_CHECKING:
    from PIL.Image import Image

# Notes, annotations and the litter of file managers, which nobody takes for samples.
_NO_SAMPLES = (".txt", ".md", ".json", ".csv", ".xml", ".yaml", ".yml", ".db", ".ini", "readme", "license")


def is_shown(name: str) -> bool:
    """Whether a file or folder is the user's, and not one that a system or a tool leaves behind."""
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__")


def entries_of(folder: Path) -> list[Path]:
    try:
        return sorted((path for path in folder.iterdir() if is_shown(path.name)), key=lambda path: path.name)
    except OSError as error:
        raise FileError(f"cannot read {folder}: {error.strerror}. Check the path and its permissions.") from error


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


def list_images(
    folder: Path, entries: list[Path], *, as_classes: bool = True
) -> tuple[list[Path], list[int] | None, list[str]]:
    """The images among a folder's entries, their labels if they lie in a folder for each class, and the classes."""
    top = [path for path in entries if not path.is_dir()]
    below = {path.name: files_under(path, ("",)) for path in entries if path.is_dir()}
    loose, by_class = _images(top), {name: _images(files) for name, files in below.items()}
    if not as_classes:
        loose, by_class = [*loose, *(file for files in by_class.values() for file in files)], {}
    has_classes = any(by_class.values())
    if loose and has_classes:
        raise DataError(f"{folder} has a folder for each class, but {loose[0].name} is in none. Move it into one.")
    if loose or has_classes:
        _warn_of_skipped(folder, [*top, *(file for files in below.values() for file in files)])
    if not has_classes:
        return loose, None, []
    _warn_of_odd_classes(folder, by_class)
    labels = [label for label, files in enumerate(by_class.values()) for _ in files]
    return [file for files in by_class.values() for file in files], labels, list(by_class)


def _images(files: list[Path]) -> list[Path]:
    return [file for file in files if file.name.lower().endswith(SUFFIXES)]


def _warn_of_skipped(folder: Path, files: list[Path]) -> None:
    if skipped := [file for file in files if not file.name.lower().endswith(SUFFIXES + _NO_SAMPLES)]:
        kinds = sorted({file.suffix.lower() or "no suffix" for file in skipped})
        _warn(
            f"{len(skipped):,} file(s) in {folder} are left out, such as {skipped[0].relative_to(folder)}, because "
            f"they are not named as images that devplace reads ({_some(kinds)}). Convert them to JPEG or PNG."
        )


def _warn_of_odd_classes(folder: Path, by_class: dict[str, list[Path]]) -> None:
    if empty := [name for name, files in by_class.items() if not files]:
        _warn(
            f"{len(empty):,} of the {len(by_class):,} classes in {folder} have no images: {_some(empty)}. Each still "
            "takes a label. Add its images, or remove its folder."
        )
    depth = len(folder.parts) + 1
    inner = [{file.parts[depth] for file in files} for files in by_class.values() if files]
    is_nested = all(len(file.parts) > depth + 1 for files in by_class.values() for file in files)
    if is_nested and len(shared := set.intersection(*inner)) > 1:
        _warn(
            f"the {len(by_class):,} classes of {folder} are its folders {_some(list(by_class))}, but these each hold "
            f"the folders {_some(sorted(shared))}. If those are the classes, pass one of the outer folders."
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + ", ..." * (len(names) > 5)


def _warn(message: str) -> None:
    warnings.warn(message, DevplaceWarning, stacklevel=2)


class ImageSource:
    def __init__(
        self, files: list[Path], labels: list[int] | None, options: ImageOptions, wanted: TensorSpec | None
    ) -> None:
        self._files = files
        self._decoder = ImageDecoder(options.background)
        self._labels = np.array(labels or (), np.int32)
        self._transform = ImageTransform(options, wanted, open_image(files[0], self._decoder))
        self.images = self._transform.options
        label = {"label": TensorSpec(self._labels.dtype, ())} if labels else {}
        self.specs: Mapping[str, TensorSpec] = {"data": self._transform.spec, **label}

    def __len__(self) -> int:
        return len(self._files)

    def read(self, indices: Array, out: dict[str, Array], draws: Sequence[Draw] = ()) -> None:
        if "label" in out:
            out["label"][...] = self._labels[indices]
        if "data" in out:
            for index, sample, draw in zip_longest(indices.tolist(), out["data"], draws):
                content = read_bytes(path := self._files[index])[:]
                if not written_by_process(content, self._decoder.background, self._transform, sample, draw):
                    self._transform.write(_decoded(content, path, self._decoder), sample, draw)


def open_image(path: Path, decoder: ImageDecoder) -> "Image":
    return _decoded(read_bytes(path)[:], path, decoder)


def _decoded(content: bytes, path: Path, decoder: ImageDecoder) -> "Image":
    try:
        return decoder.decode(content, str(path))
    except ValueError as error:
        if not near_misses.is_image(content) and (mistake := near_misses.explain(content)):
            raise DataError(f"{path} {mistake}") from None
        raise DataError(f"cannot read {path}: {error}. Replace it, or take it out of the dataset.") from None
