import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from PIL import Image

import devplace
from devplace.data import Dataset, ImageOptions, model_metadata, open_dataset
from devplace.errors import DevplaceWarning, UsageError
from devplace.runtime.results import Results
from tests.support.command_line import devplace_command
from tests.support.onnx_models import normal, parse

DIGITS = Path(__file__).parents[2] / "sample_nets" / "digits"
MEANS = """(float[N, 3, H, W] x) => (float[N, 3] y) <int64[2] axes = {2, 3}> { y = ReduceMean<keepdims=0>(x, axes) }"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_arrays_a_dataset_and_a_file_give_caffe2_s_results_in_memory():
    inputs, seen = dict(np.load(DIGITS / "inputs.npz")), []
    executor = devplace.Executor(DIGITS)
    for data in (inputs, Dataset.of(inputs), DIGITS / "inputs.npz"):
        made = devplace.predict(executor, data, batch_size=3, progress=lambda rows, total: map(seen.append, rows))
        np.testing.assert_allclose(made.arrays["prob"], np.load(DIGITS / "expected.npz")["prob"], 1e-4, 1e-6)
    assert seen == [*range(len(inputs["data"]))] * 3
    assert devplace.predict(executor, inputs, "out.npz").arrays == {}
    with pytest.raises(UsageError, match="`batch_size=` is 0"):
        devplace.predict(executor, inputs, batch_size=0)


def remembering(model, options):
    for name in ("red", "verte", "青"):
        Path("photos", name).mkdir(parents=True)
        Image.new("RGB", (6, 4), (200, 100, 50)).save(f"photos/{name}/1.png")
    helper.set_model_props(model, model_metadata(open_dataset("photos", images=options)))
    return model


@pytest.mark.parametrize("form", ["trained/model.onnx", "trained"])
def test_a_model_remembers_its_preprocessing_and_classes_unless_they_are_overruled(form):
    ops = (devplace.Op.make("AveragePool", "x", "p", global_pooling=1), devplace.Op.make("Flatten", "p", "y"))
    devplace.Model(devplace.Net(ops)).save("trained")
    onnx.save(remembering(parse(MEANS), ImageOptions(channel_order="rgb", mean=100, scale=0.5)), "trained/model.onnx")
    arguments = ["run", form, "--data", "photos/red/1.png", "--json"]
    top = devplace_command(*arguments).json["top"]
    assert [(guess["name"], guess["score"]) for guess in top] == [("red", 50), ("verte", 0), ("青", -25)]
    assert [guess["score"] for guess in devplace_command(*arguments, "--mean", 0).json["top"]] == [100, 50, 25]


def test_a_list_of_names_of_the_wrong_length_is_pointed_out():
    model = remembering(parse(MEANS), ImageOptions())
    with pytest.warns(DevplaceWarning, match="`classes=` gives 4 names, but the output 'y' has 3 scores"):
        devplace.predict(model, "photos/red/1.png", classes=["background", "a", "b", "c"])
    Path("names.txt").write_text("\n")
    with pytest.warns(DevplaceWarning, match="names no class"):
        devplace.predict(model, "photos/red/1.png", classes="names.txt")


def test_strings_and_sequences_become_plain_arrays():
    model = parse("""(int64[N] i, float[N, 2] x) => (string[N] word, seq(float[N, 1]) parts)
        <string[2] words = {"a", "längeres"}> { word = Gather(words, i) parts = SplitToSequence<axis=1>(x) }""")
    x = normal(3, 2)
    with pytest.warns(DevplaceWarning, match="'parts' is a sequence"):
        devplace.predict(model, {"i": [0, 0, 1], "x": x}, "out.npz", batch_size=2)
    saved = np.load("out.npz")
    assert saved["word"].tolist() == ["a", "a", "längeres"]
    np.testing.assert_array_equal(np.hstack([saved["parts.0"], saved["parts.1"]]), x)


def test_a_classifier_that_ends_in_zip_map_runs():
    nodes = [
        helper.make_node("ArgMax", ["x"], ["label"], axis=1, keepdims=0),
        helper.make_node("ZipMap", ["x"], ["scores"], domain="ai.onnx.ml", classlabels_strings=["cat", "dog"]),
    ]
    one_map = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    outputs = [
        helper.make_tensor_value_info("label", TensorProto.INT64, ["N"]),
        helper.make_value_info("scores", helper.make_sequence_type_proto(one_map)),
    ]
    graph = helper.make_graph(nodes, "g", [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["N", 2])], outputs)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    model, x = helper.make_model(graph, opset_imports=opsets, ir_version=8), np.float32([[1, 2], [4, 3]])
    onnx.save(model, "model.onnx")
    for _ in range(2):  # The second comes from the disk cache.
        assert devplace.Executor(model, cache=False).run({"x": x})["scores"][1] == {"cat": 4, "dog": 3}
    with pytest.warns(DevplaceWarning, match=r"a column for each of \['cat', 'dog'\]"):
        arrays = devplace.predict("model.onnx", {"x": x}).arrays
    assert (arrays["label"].tolist(), arrays["scores"].tolist()) == ([1, 0], x.tolist())
    assert list(devplace.predict("model.onnx", {"x": x}, outputs=["label"]).arrays) == ["label"]


def test_a_model_of_opset_6_runs():
    x, w = normal(2, 3), normal(4, 3, seed=1)
    shapes = {"x": x.shape, "w": w.shape, "b": [4], "y": [2, 4]}
    *inputs, output = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    weights = [onnx.numpy_helper.from_array(w, "w"), onnx.numpy_helper.from_array(np.ones(4, "f"), "b")]
    gemm = helper.make_node("Gemm", ["x", "w", "b"], ["y"], transB=1, broadcast=1)
    graph = helper.make_graph([gemm], "old", inputs, [output], weights)
    executor = devplace.Executor(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 6)], ir_version=3))
    np.testing.assert_allclose(executor.run({"x": x})["y"], x @ w.T + 1, 1e-5)
    np.testing.assert_allclose(executor.run({"x": x, "w": -w})["y"], 1 - x @ w.T, 1e-5)


def test_many_outputs_take_one_descriptor():
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    with Results(Path("out.npz")) as results:
        for call in range(2):
            results.add(1, {f"y{at}": np.int32([at + call]) for at in range(200)})
        assert len(os.listdir("/dev/fd")) <= before + 1  # noqa: PTH208
    assert [array.tolist() for array in np.load("out.npz").values()] == [[at, at + 1] for at in range(200)]


def test_calls_that_find_nothing_join_with_those_that_do():
    with Results(None, keep=True) as results:
        for masks in (np.empty(0), np.ones((2, 3), "f"), np.empty((0, 1))):
            results.add(1, {"masks": masks})
    assert {name: x.tolist() for name, x in results.arrays.items()} == {"masks": [[1] * 3] * 2, "masks.rows": [0, 2, 0]}
