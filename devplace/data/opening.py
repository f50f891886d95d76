"""From a path to a dataset, whatever its format."""

from collections.abc import Mapping
from pathlib import Path

from devplace import near_misses
from devplace.arguments import as_path
from devplace.data.arrays import ArraySource
from devplace.data.databases import Database, MiniDatabase, WatchedLmdb
from devplace.data.dataset import Dataset, column_for
from devplace.data.decoding import SUFFIXES
from devplace.data.image_files import ImageSource, entries_of, files_under, list_images
from devplace.data.images import ImageOptions
from devplace.data.mapped import watch
from devplace.data.records import RecordSource
from devplace.errors import DataError, FileError
from devplace.files import PathLike, read_bytes
from devplace.net.array_files import NpyFiles, NpzFile, is_npy, is_npz, parse_npy
from devplace.net.lmdb_files import is_lmdb
from devplace.net.minidb import is_minidb
from devplace.tensors import Array, TensorSpec
from devplace.wire import Buffer

_FORMATS = "an .npz file, a folder of .npy files, an LMDB, a minidb, an image or a folder of images"
_EMPTY_ZIP = b"PK\x05\x06"


def open_dataset(
    path: PathLike, *, inputs: Mapping[str, TensorSpec] | None = None, images: ImageOptions | None = None
) -> Dataset:
    """Open an .npz or .npy file, a folder of .npy files, an LMDB, a minidb, an image or a folder of images.

    Args:
        path: The file or folder. A folder of images may hold one folder for each class.
        inputs: A model's inputs. The columns are checked against them, and take their names and types. Arrays feed the
            input that they are named after. Where a file gives no names, its columns are `data` and `label`, or else
            feed the inputs in order.
        images: How images become arrays.

    Returns:
        The dataset, whose samples are read when they are asked for.

    Raises:
        FileError: The path cannot be read, or holds no dataset.
        DataError: The dataset is empty or damaged, or does not fit `inputs`.
    """
    dataset = _open(as_path("path", path), inputs, images or ImageOptions())
    if not len(dataset):
        raise DataError(f"{path} is empty: it has no samples. Save it again.")
    return dataset if inputs is None else dataset.fit(inputs)


def read_arrays(path: PathLike) -> Mapping[str, Array]:
    """Open arrays of any shapes. Large ones are mapped, not read, so their file must not be saved again meanwhile.

    Args:
        path: An .npz or .npy file, or a folder of .npy files.

    Returns:
        Read-only arrays by name.

    Raises:
        FileError: The path cannot be read, or does not hold arrays.
    """
    path = as_path("path", path)
    if not path.is_dir():
        return _file_arrays(read_bytes(path), path, "an .npz file or a folder of .npy files")
    files = files_under(path, (".npy",))
    if not files:
        raise FileError(f"{path} holds no .npy files. Pass an .npz file or a folder of .npy files.")
    return _WatchedNpyFiles({file.relative_to(path).with_suffix("").as_posix(): file for file in files})


class _WatchedNpyFiles(NpyFiles):
    def __init__(self, files: Mapping[str, Path]) -> None:
        super().__init__(files)
        self._paths = files

    def __getitem__(self, name: str) -> Array:
        array = super().__getitem__(name)
        watch(array, self._paths[name])
        return array


def _file_arrays(content: Buffer, path: Path, formats: str) -> Mapping[str, Array]:
    watch(content, path)
    if is_npy(content):
        return {path.stem: parse_npy(content, str(path))}
    if is_npz(content) or content[: len(_EMPTY_ZIP)] == _EMPTY_ZIP:
        return NpzFile(content, path)
    raise FileError(f"{path} {near_misses.explain(content) or f'is not a dataset. Pass {formats}.'}")


def _open(path: Path, inputs: Mapping[str, TensorSpec] | None, images: ImageOptions) -> Dataset:
    if path.is_dir():
        return _open_folder(path, inputs, images)
    if path.is_fifo():
        raise FileError(f"{path} is a pipe, and a dataset is read more than once. Save it to a file first.")
    content = read_bytes(path)
    if is_lmdb(content):
        return _of_records(WatchedLmdb(path), path, inputs, images)
    if is_minidb(content):
        return _of_records(MiniDatabase(content, path), path, inputs, images)
    if not (is_npy(content) or is_npz(content)) and (near_misses.is_image(content) or path.suffix.lower() in SUFFIXES):
        return Dataset(ImageSource([path], None, images, _image_input(inputs)), str(path), ordered=True)
    return _of_arrays(_file_arrays(content, path, _FORMATS), path, inputs, images, ordered=is_npy(content))


def _open_folder(folder: Path, inputs: Mapping[str, TensorSpec] | None, images: ImageOptions) -> Dataset:
    entries = entries_of(folder)
    names = {path.name.lower(): path for path in entries}
    if "data.mdb" in names:
        return _open(names["data.mdb"], inputs, images)
    if "current" in names and any(name.startswith("manifest-") for name in names):
        raise FileError(f"{folder} is a LevelDB or RocksDB. Turn it into an LMDB with Caffe2's convert_db.")
    if not any(name.endswith(".npy") for name in names):
        files, labels, classes = list_images(folder, entries)
        if files:
            source = ImageSource(files, labels, images, _image_input(inputs))
            return Dataset(source, str(folder), ordered=True, classes=classes)
        if not files_under(folder, (".npy",)):
            raise FileError(f"{folder} {'holds no dataset' if entries else 'is empty'}. Pass {_FORMATS}.")
    return _of_arrays(read_arrays(folder), folder, inputs, images)


def _of_records(
    database: Database, path: Path, inputs: Mapping[str, TensorSpec] | None, images: ImageOptions
) -> Dataset:
    return Dataset(RecordSource(database, str(path), images, _image_input(inputs)), str(path), ordered=True)


def _of_arrays(
    arrays: Mapping[str, Array],
    path: Path,
    inputs: Mapping[str, TensorSpec] | None,
    images: ImageOptions,
    ordered: bool = False,
) -> Dataset:
    if images != ImageOptions():
        raise DataError(f"{path} holds arrays, which are fed as they are. Leave out the image options.")
    if inputs and not ordered:
        # Whatever else the file holds, such as the names of the classes, is never opened.
        names = [column_for(blob, arrays, str(path)) for blob in inputs]
        arrays = {name: arrays[name] for name in names}
    return Dataset(ArraySource(arrays, str(path)), str(path), ordered=ordered)


def _image_input(inputs: Mapping[str, TensorSpec] | None) -> TensorSpec | None:
    """The input that the first column will feed."""
    named = (spec for name, spec in (inputs or {}).items() if name.rpartition("/")[2] == "data")
    return next(named, None) or next(iter((inputs or {}).values()), None)
