import io
import sys

import lmdb
import numpy as np
import pytest
from PIL import Image

from devplace.data import ImageOptions, open_dataset
from devplace.errors import DataError, DevplaceError
from devplace.net import Net, Op, minidb
from devplace.net.schema import CaffeDatum, TensorProtos
from devplace.tensors import TensorSpec
from tests.support.formats import DATA_FIXTURES, NET_FIXTURES, assert_same, minidb_bytes, written

CONTENT = (DATA_FIXTURES / "train.minidb").read_bytes()
RECORDS = {CONTENT[r.key_start : r.start]: CONTENT[r.start : r.end] for r in minidb.records(CONTENT, "")}
AS_CAFFE2_READS = dict(np.load(DATA_FIXTURES / "train_as_read.npz"))
RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
BGR = np.ascontiguousarray(RGB[..., ::-1])
LABEL = {"data_type": 2, "int32_data": [4]}


def write_minidb(path, records):
    return written(path, minidb_bytes(records))


def write_lmdb(path, records):
    with lmdb.open(str(path), lock=False) as environment, environment.begin(write=True) as transaction:
        for key, value in records.items():
            transaction.put(key, value)
    return path


@pytest.fixture(params=[write_minidb, write_lmdb])
def database(request, tmp_path):
    return lambda records: request.param(tmp_path / "base de données", records)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def record(*tensors):
    return TensorProtos(protos=tensors).SerializeToString()


def test_batches_are_those_that_caffe2_reads(database):
    dataset = open_dataset(database(RECORDS))
    batch = dataset.take([11, 0, 5])
    assert len(dataset) == 12
    assert list(batch) == list(AS_CAFFE2_READS)
    for name, array in AS_CAFFE2_READS.items():
        assert_same(batch[name], array[[11, 0, 5]])


@pytest.mark.parametrize(
    "inputs",
    [
        {"raw": TensorSpec(np.dtype("f4"), ("N", 1, 4, 4)), "target": TensorSpec(np.dtype("i8"), ("N", 1))},
        {"label": TensorSpec(np.dtype("i8"), ("N", 1)), "data": TensorSpec(np.dtype("f4"), None)},
    ],
    ids=["in order", "by name"],
)
def test_columns_feed_the_inputs(inputs):
    batch = open_dataset(DATA_FIXTURES / "train.minidb", inputs=inputs).take(range(12))
    assert_same(batch.get("raw", batch.get("data")), AS_CAFFE2_READS["data"].astype("f4"))
    assert_same(batch.get("target", batch.get("label")), AS_CAFFE2_READS["label"].astype("i8")[:, None])


IMAGE_RECORDS = {
    "encoded": record({"data_type": 4, "string_data": [png(RGB)]}, LABEL),
    "raw": record({"data_type": 3, "dims": BGR.shape, "byte_data": BGR.tobytes()}, LABEL),
    "encoded datum": CaffeDatum(data=png(RGB), encoded=True, label=4).SerializeToString(),
    "raw datum": CaffeDatum(
        channels=3, height=6, width=8, data=BGR.transpose(2, 0, 1).tobytes(), label=4
    ).SerializeToString(),
}


@pytest.mark.parametrize("form", IMAGE_RECORDS)
def test_images_as_the_nets_image_input_describes_them(database, form):
    reader = Op.make("ImageInput", "db", ["data", "label"], scale=6, crop=4, mean_per_channel=[1.0, 2.0, 3.0], std=2.0)
    options = ImageOptions().completed_by(Net((reader,)))
    batch = open_dataset(database({b"0": IMAGE_RECORDS[form]}), images=options).take([0])
    assert_same(batch["data"], ((BGR[None, 1:5, 2:6] - [1, 2, 3]) / 2).astype("f"))
    assert_same(batch["label"], np.array([4], "i4"))


def test_the_callers_options_come_before_the_nets():
    net = Net((Op.make("ImageInput", "db", "data", crop=4, mean=9.0, color=0, use_gpu_transform=1),))
    assert ImageOptions(mean=1).completed_by(net) == ImageOptions((4, 4), "gray", 1, 1, None, "NCHW")


def test_encoded_images_are_decoded_unasked(tmp_path):
    dataset = open_dataset(write_minidb(tmp_path / "db", {b"0": IMAGE_RECORDS["encoded"]}))
    assert_same(dataset.take([0])["data"][0], BGR.transpose(2, 0, 1).astype("f"))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (b"\x0a\x7fshort", "not a TensorProtos message"),
        (record(LABEL), "has 1 tensors"),
        (record({"dims": [3], "float_data": [1]}, LABEL, LABEL), r"1 values for the shape \[3\]"),
        (record({"dims": [1], "float_data": [1]}, LABEL, LABEL), r"float32\[1\], but the first is uint8\[1, 4, 4\]"),
    ],
)
def test_an_unreadable_record_is_named(database, value, message):
    dataset = open_dataset(database(RECORDS | {b"train_007": value}))
    dataset.take([6, 8])
    with pytest.raises(DataError, match=rf"record 7 \(key 'train_007'\) of .*{message}"):
        dataset.take([6, 7])


def test_a_truncated_database(database):
    path = database(RECORDS)
    file = path / "data.mdb" if path.is_dir() else path
    content = file.read_bytes()
    for end in (100, len(content) - 100):
        file.write_bytes(content[:end])
        with pytest.raises(DevplaceError, match=r"is (a )?truncated"):
            open_dataset(path)


def test_a_database_that_is_written_again_is_named(database, monkeypatch):
    monkeypatch.setattr("devplace.files._MAP_FROM_BYTES", 1)
    path = database({b"a": record({"float_data": [1, 2]}), b"b": record({"float_data": [3, 4]})})
    dataset = open_dataset(path)
    assert dataset.take([1])["data"].tolist() == [[3, 4]]
    (path / "data.mdb" if path.is_dir() else path).write_bytes(b"")
    with pytest.raises(DataError, match="has been written to"):
        dataset.take([1])


def test_an_lmdb_opens_twice_and_gains_no_file(tmp_path):
    path = write_lmdb(tmp_path / "db", RECORDS)
    first, second = open_dataset(path), open_dataset(path / "data.mdb")
    assert_same(first.take([2])["data"], second.take([2])["data"])
    assert [file.name for file in path.iterdir()] == ["data.mdb"]


def test_an_lmdb_without_the_extra(tmp_path, monkeypatch):
    path = write_lmdb(tmp_path / "db", RECORDS)
    monkeypatch.setitem(sys.modules, "lmdb", None)
    with pytest.raises(DataError, match="pip install lmdb"):
        open_dataset(path)


def test_what_is_no_dataset(tmp_path):
    written(tmp_path / "level" / "CURRENT", "MANIFEST-000002\n")
    written(tmp_path / "level" / "MANIFEST-000002", "x")
    for path, words in (
        (tmp_path / "level", "LevelDB"),
        (write_lmdb(tmp_path / "db", {}), "is empty"),
        (NET_FIXTURES / "checkpoint.minidb", "is a checkpoint"),
        (NET_FIXTURES / "fills.pb", "is not a dataset"),
    ):
        with pytest.raises(DevplaceError, match=words):
            open_dataset(path)
