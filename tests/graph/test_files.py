import numpy as np
import onnx
import pytest

from devplace.errors import FileError
from devplace.graph import Builder, files
from tests.support.stock_onnxruntime import run_stock

WEIGHT = np.random.default_rng(0).normal(size=(700, 900)).astype(np.float32)
X = np.ones((1, 900), np.float32)


def product_model():
    g = Builder()
    g.output("y", g.input("x", X.dtype, X.shape) @ g.constant(WEIGHT, name="w").transpose() + 1)
    return g.finish()


@pytest.fixture
def split_model(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_SINGLE_FILE", 1000)
    files.save_onnx(product_model(), tmp_path / "model" / "m.onnx")
    return tmp_path / "model" / "m.onnx"


def test_a_streamed_file_is_the_model_that_protobuf_would_write(tmp_path):
    files.save_onnx(product_model(), tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx") == files.to_proto(product_model())
    np.testing.assert_allclose(run_stock(tmp_path / "m.onnx", {"x": X})["y"], X @ WEIGHT.T + 1, atol=1e-3)


def test_large_weights_go_beside_the_model_and_come_back(split_model):
    assert sorted(path.name for path in split_model.parent.iterdir()) == ["m.onnx", "m.onnx.data"]
    onnx.checker.check_model(split_model, full_check=True)
    files.save_onnx(files.load_onnx(split_model), again := split_model.with_name("again.onnx"))
    np.testing.assert_allclose(run_stock(again, {"x": X})["y"], X @ WEIGHT.T + 1, atol=1e-3)


@pytest.mark.parametrize("location", ["../outside.data", "absolute", "link.data"])
def test_external_weights_cannot_lie_elsewhere(split_model, location):
    outside = split_model.with_name("m.onnx.data").rename(split_model.parents[1] / "outside.data")
    split_model.with_name("link.data").symlink_to(outside)
    proto = onnx.load(split_model, load_external_data=False)
    proto.graph.initializer[-1].external_data[0].value = str(outside) if location == "absolute" else location
    split_model.write_bytes(proto.SerializeToString())
    with pytest.raises(FileError, match="outside its own folder"):
        files.load_onnx(split_model)


def test_damaged_files_are_named(split_model):
    data = split_model.with_name("m.onnx.data")
    data.write_bytes(b"short")
    with pytest.raises(FileError, match=r"m\.onnx\.data', which is truncated"):
        files.load_onnx(split_model)
    for content, words in ((split_model.read_bytes()[:60], "truncated"), (b"", "empty"), (b"<!DOCTYPE html>", "HTML")):
        split_model.write_bytes(content)
        with pytest.raises(FileError, match=words):
            files.load_onnx(split_model)
