import numpy as np
import onnx
import onnx_ir as ir
import pytest

from devplace import Executor
from devplace.errors import FileError
from devplace.graph import Builder, files
from tests.support.onnx_models import parse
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


def classifier_with_a_map():
    scores = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    maps = onnx.helper.make_sequence_type_proto(onnx.helper.make_map_type_proto(onnx.TensorProto.INT64, scores))
    node = onnx.helper.make_node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[0, 1])
    x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", 2])
    graph = onnx.helper.make_graph([node], "g", [x], [onnx.helper.make_value_info("y", maps)])
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("ai.onnx.ml", 1)])


def test_an_output_of_maps_is_kept_and_an_input_of_maps_is_named():
    proto = classifier_with_a_map()
    assert files.to_proto(files.from_proto(proto).clone()).graph.output == proto.graph.output
    assert proto == classifier_with_a_map()
    proto.graph.input[0].type.CopyFrom(proto.graph.output[0].type)
    with pytest.raises(FileError, match="map as its input 'x'"):
        files.from_proto(proto)


@pytest.mark.parametrize("external", [False, True])
def test_what_an_exporter_noted_on_a_large_weight_is_kept(tmp_path, external):
    weight = ir.val("w", const_value=ir.tensor(np.ones(1000, "f"), doc_string="trained"), metadata_props={"from": "fc"})
    node = ir.node("Relu", [weight])
    graph = ir.Graph([], node.outputs, nodes=[node], initializers=[weight], opset_imports={"": 21})
    files.save_onnx(ir.Model(graph, ir_version=10), tmp_path / "m.onnx", external=external)
    model = files.load_onnx(tmp_path / "m.onnx")
    loaded = model.graph.initializers["w"]
    assert (loaded.metadata_props, loaded.const_value.doc_string) == ({"from": "fc"}, "trained")
    assert files.external_files(model) == [tmp_path / "m.onnx.data"] * external


def test_links_into_one_folder_are_followed_as_in_a_download_cache(split_model):
    snapshot = split_model.parents[1] / "snapshot"
    snapshot.mkdir()
    for name, blob in (("m.onnx", "1f"), ("m.onnx.data", "2e")):
        (snapshot / name).symlink_to(split_model.with_name(name).rename(split_model.with_name(blob)))
    weights = files.load_onnx(snapshot / "m.onnx").graph.initializers.values()
    np.testing.assert_array_equal(max((value.const_value.numpy() for value in weights), key=np.size), WEIGHT.T)
    with Executor(snapshot / "m.onnx") as executor:
        np.testing.assert_allclose(executor.run({"x": X})["y"], X @ WEIGHT.T + 1, atol=1e-3)
    split_model.with_name("twin").hardlink_to(split_model.with_name("2e"))
    with pytest.raises(FileError, match="several hard links"):
        files.load_onnx(snapshot / "m.onnx")


@pytest.mark.parametrize("name", ["w", "wx", "wxy", "wxyz"])
def test_the_weights_of_a_large_file_stay_in_it_at_any_offset(tmp_path, monkeypatch, name):
    monkeypatch.setattr("devplace.files._MAP_FROM_BYTES", 1)
    proto = parse(f"(float[1, 900] x) => (float[1, 700] y) {{ y = Gemm<transB=1>(x, {name}) }}", **{name: WEIGHT})
    onnx.save(proto, tmp_path / "m.onnx")
    model = files.load_onnx(tmp_path / "m.onnx")
    weight = model.graph.initializers[name].const_value
    assert isinstance(weight, ir.LazyTensor)
    assert weight.numpy().flags.aligned
    assert files.to_proto(model).graph.initializer == proto.graph.initializer
    (tmp_path / "cut.onnx").write_bytes(proto.SerializeToString()[:100_000])
    with pytest.raises(FileError, match="truncated"):
        files.load_onnx(tmp_path / "cut.onnx")
