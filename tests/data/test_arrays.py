import os
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest

from devplace.data import Dataset, ImageOptions, open_dataset, read_arrays
from devplace.data import dataset as dataset_module
from devplace.errors import DataError, FileError
from devplace.net import array_files
from devplace.tensors import TensorSpec
from tests.support.formats import NEAR_MISSES, assert_same, resident_bytes, written

DATA = np.arange(60, dtype="f").reshape(10, 2, 3)
LABEL = np.arange(10, dtype="i4") % 3
INPUTS = {"data": TensorSpec(DATA.dtype, (32, 2, 3)), "label": TensorSpec(LABEL.dtype, ("N",))}
CARELESS = {"label": LABEL.astype("i8")[:, None], "data": np.asfortranarray(DATA, ">f8"), "names": np.array([{}])}


def save_folder(path, **arrays):
    for name, array in arrays.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        with (path / f"{name}.NPY").open("wb") as file:
            np.save(file, array)


def check(dataset):
    assert len(dataset) == 10
    assert dataset.specs == {"data": TensorSpec(DATA.dtype, ("N", 2, 3)), "label": INPUTS["label"]}
    for indices in ([7, 0, 7], range(10), np.arange(10, dtype="u1")[::-3], []):
        batch = dataset.take(indices)
        assert_same(batch["data"], DATA[list(indices)])
        assert_same(batch["label"], LABEL[list(indices)])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, save_folder])
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("arrays", [{"data": DATA, "label": LABEL}, CARELESS], ids=["clean", "careless"])
def test_every_form_gives_the_same_batches(tmp_path, monkeypatch, save, large, arrays):
    if large:
        monkeypatch.setattr(dataset_module, "_CONVERT_AHEAD_BYTES", 0)
        monkeypatch.setattr(array_files, "_IN_MEMORY_BYTES", 0)
    save(tmp_path / "mes données.npz", **arrays)
    check(open_dataset(tmp_path / "mes données.npz", inputs=INPUTS))


def test_arrays_in_memory():
    check(Dataset.of({"data": DATA, "label": LABEL}))


def test_batches_go_into_the_callers_buffers():
    dataset = Dataset.of({"data": DATA, "label": LABEL})
    buffer = np.zeros((4, 2, 3), "f")
    batch = dataset.take([3, 1], out={"data": buffer})
    assert np.shares_memory(batch["data"], buffer)
    assert_same(buffer[:2], DATA[[3, 1]])
    assert_same(batch["label"], LABEL[[3, 1]])
    for wrong in (buffer[:1], buffer.astype("d"), buffer[::2]):
        with pytest.raises(DataError, match="the buffer for 'data'"):
            dataset.take([3, 1], out={"data": wrong})


@pytest.mark.parametrize("indices", [[10], [-1], [0.5], [[1]], [True]])
def test_wrong_indices(indices):
    with pytest.raises(DataError, match="ind"):
        Dataset.of({"data": DATA}).take(indices)


@pytest.mark.parametrize("save", [np.savez, save_folder])
def test_a_large_dataset_is_not_read_into_memory(tmp_path, save):
    data = np.arange(5_000_000, dtype="f").reshape(5000, 1000)
    save(tmp_path / "d.npz", x=data)
    tracemalloc.start()
    try:
        batch = open_dataset(tmp_path / "d.npz", inputs={"x": TensorSpec(data.dtype, None)}).take([4999, 3])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < data.nbytes / 10
    assert_same(batch["x"], data[[4999, 3]])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_pages_of_a_large_dataset_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr("devplace.data.arrays._RESIDENT_BYTES", 4 << 20)
    np.save(tmp_path / "x.npy", np.ones((400, 100_000), "u1"))
    dataset = open_dataset(tmp_path)
    assert all(dataset.take([index])["x"].all() for index in range(400))
    assert resident_bytes(tmp_path / "x.npy") < 10 << 20


@pytest.mark.parametrize("order", ["<f4", ">f4", "Fortran"])
@pytest.mark.parametrize("rows", [10, 200])
@pytest.mark.parametrize("suffix", [".npz", ".npy"])
def test_a_mapped_file_that_is_saved_again_is_named(tmp_path, monkeypatch, suffix, rows, order):
    monkeypatch.setattr("devplace.files._MAP_FROM_BYTES", 1)
    data = np.arange(200 * 64, dtype="f").reshape(200, 64)
    stored = np.asfortranarray(data) if order == "Fortran" else data.astype(order)
    path = tmp_path / f"data{suffix}"
    save = partial(np.save, path) if suffix == ".npy" else lambda array: np.savez(path, data=array)
    save(stored)
    os.utime(path, (0, 0))
    dataset = open_dataset(tmp_path if suffix == ".npy" else path)
    assert_same(dataset.take([7, 8, 9, 199, 3, 3])["data"], data[[7, 8, 9, 199, 3, 3]])
    save(-stored[:rows])
    with pytest.raises(DataError, match=r"data\.np.* has been written to"):
        dataset.take([198])


def test_shuffled_epochs_go_on_over_a_file_that_is_replaced_by_a_rename(tmp_path, monkeypatch):
    monkeypatch.setattr("devplace.files._MAP_FROM_BYTES", 1)
    data = np.arange(200 * 3).reshape(200, 3)
    np.savez(tmp_path / "data.npz", data=data)
    dataset = open_dataset(tmp_path / "data.npz")
    np.savez(tmp_path / "new.npz", data=-data)
    (tmp_path / "new.npz").replace(tmp_path / "data.npz")
    for batch in np.random.default_rng(0).permutation(200).reshape(-1, 8):
        assert_same(dataset.take(batch)["data"], data[batch])


def test_scoped_names(tmp_path):
    save_folder(tmp_path, **{"gpu_0/data": DATA, "label": LABEL})
    assert set(read_arrays(tmp_path)) == {"gpu_0/data", "label"}
    dataset = open_dataset(tmp_path, inputs={f"gpu_0/{name}": spec for name, spec in INPUTS.items()})
    assert_same(dataset.take([4])["gpu_0/label"], LABEL[[4]])
    assert list(dataset.select(["gpu_0/data"]).take([4])) == ["gpu_0/data"]
    with pytest.raises(DataError, match="would feed several"):
        open_dataset(tmp_path, inputs={"gpu_0/label": INPUTS["label"], "gpu_1/label": INPUTS["label"]})


def test_a_lone_npy_file_feeds_the_one_input(tmp_path):
    np.save(tmp_path / "photos.npy", DATA)
    assert_same(open_dataset(tmp_path / "photos.npy", inputs={"x": INPUTS["data"]}).take([1])["x"], DATA[[1]])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": DATA, "labels": LABEL}, "no array named 'label'.*Did you mean 'labels'"),
        ({"data": DATA, "label": LABEL[:9]}, "'data' has 10, 'label' has 9"),
        ({"data": DATA, "label": LABEL + 0.5}, "'label' holds the value 0.5"),
        ({"data": DATA, "label": np.eye(10)}, r"'label' has the shape \[N, 10\]"),
        ({"data": DATA, "label": LABEL.astype(str)}, "'label' holds text"),
        ({"data": DATA[:0], "label": LABEL[:0]}, "is empty"),
        ({}, "is empty"),
    ],
)
def test_data_is_checked_when_it_is_opened(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(DataError, match=rf"d\.npz.*{message}"):
        open_dataset(tmp_path / "d.npz", inputs=INPUTS)


def test_image_options_are_not_ignored(tmp_path):
    np.savez(tmp_path / "d.npz", data=DATA)
    with pytest.raises(DataError, match="Leave out the image options"):
        open_dataset(tmp_path / "d.npz", images=ImageOptions(scale=0.5))


@pytest.mark.parametrize("words", NEAR_MISSES)
@pytest.mark.parametrize("name", ["d.npz", "d/data.npy", "d/data.mdb", "d/cats/1.jpg"])
def test_near_misses(tmp_path, words, name):
    written(tmp_path / name, NEAR_MISSES[words])
    with pytest.raises((FileError, DataError), match=f"{name[-4:]} is .*{words}"):
        open_dataset(tmp_path / name.split("/")[0])


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_truncated_files(tmp_path, save):
    with (tmp_path / "d").open("wb") as file:
        save(file, DATA)
    content = (tmp_path / "d").read_bytes()
    for end in (8, 50, len(content) - 1):
        with pytest.raises(FileError, match=r"is (a )?truncated"):
            open_dataset(written(tmp_path / "d", content[:end]))


def test_a_changed_byte_is_noticed(tmp_path):
    np.savez(tmp_path / "d.npz", data=DATA)
    content = (tmp_path / "d.npz").read_bytes().replace(DATA[5].tobytes(), DATA[6].tobytes())
    with pytest.raises(FileError, match="checksum"):
        open_dataset(written(tmp_path / "d.npz", content))
