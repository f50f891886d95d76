import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import devplace
from devplace import DevplaceWarning, Net, Op, to_onnx
from devplace.errors import ConversionError
from devplace.export import blob_specs
from devplace.graph import metadata
from devplace.net.versions import Dataflow
from tests.support.small_models import SAMPLE_NETS, blank, model_of
from tests.support.stock_onnxruntime import run_stock

VECTOR = {"x": ("float32", (3,))}
X = np.array([-1, 0, 2], np.float32)
PITFALLS = sorted((Path(__file__).parent / "pitfalls").glob("*/"))


def op_types(proto):
    return [node.op_type for node in proto.graph.node]


@pytest.mark.parametrize("folder", PITFALLS, ids=lambda folder: folder.name)
@pytest.mark.filterwarnings("ignore::devplace.DevplaceWarning")
def test_faults_that_people_have_reported(folder):
    case, feeds, expected = (
        json.loads((folder / "case.json").read_text()),
        *(dict(np.load(folder / name)) for name in ("inputs.npz", "expected.npz")),
    )
    proto = to_onnx(devplace.load(folder), {name: (x.dtype, x.shape) for name, x in feeds.items()}, case["outputs"])
    for name, result in zip(case["outputs"], run_stock(proto, feeds).values(), strict=True):
        np.testing.assert_allclose(result, expected[name], rtol=case["rtol"], atol=case["atol"], strict=True)


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("name", ["digits", "int8", "lstm"])
def test_inferred_shapes_are_those_that_onnx_runtime_gives(name, batch):
    model = devplace.load(SAMPLE_NETS / name)
    proto, recorded = to_onnx(model), np.load(SAMPLE_NETS / name / "inputs.npz")
    feeds = {}
    for value in proto.graph.input:
        axis = [dim.dim_param for dim in value.type.tensor_type.shape.dim].index("N")
        feeds[value.name] = recorded[value.name].take(np.zeros(batch, int), axis)
    flow = Dataflow(model.net.ops)
    fixed = blob_specs(model, {blob: (x.dtype, x.shape) for blob, x in feeds.items()})
    blobs = [blob for blob in flow.written if flow.final(blob) in fixed]
    results = run_stock(to_onnx(model, outputs=blobs), feeds)
    free = blob_specs(model)
    for blob, result in zip(blobs, results.values(), strict=True):
        assert fixed[flow.final(blob)] == (result.dtype, result.shape)
        for size, actual in zip(free[flow.final(blob)].shape, result.shape, strict=True):
            assert size in (None, "H", "W", "T", actual) or (size, actual) == ("N", batch)


def test_the_result_is_deterministic_and_names_its_sources():
    first, second = (to_onnx(devplace.load(SAMPLE_NETS / "digits")) for _ in range(2))
    assert first.SerializeToString() == second.SerializeToString()
    assert (first.ir_version, first.opset_import[0].version) == (10, 21)
    sources = [{entry.key: entry.value for entry in node.metadata_props} for node in first.graph.node]
    assert [source[metadata.SOURCE_TYPE] for source in sources[:2]] == ["Conv", "SpatialBN"]
    assert all(source[metadata.SOURCE_OUTPUT] and metadata.DEVICE not in source for source in sources)


def test_a_channels_last_net_is_transposed_once():
    model = model_of(
        Op.make("Conv", ["x", "w"], "a", kernel=1, order="NHWC"),
        Op.make("Relu", "a", "a"),
        Op.make("Mul", ["a", "scale"], "b", broadcast=1),
        Op.make("Concat", ["a", "b"], ["c", "sizes"], order="NHWC"),
        Op.make("MaxPool", "c", "d", kernel=2, order="NHWC"),
        Op.make("NHWC2NCHW", "d", "y"),
        w=(4, 1, 1, 3),
        scale=(4,),
    )
    assert op_types(to_onnx(model)) == ["Transpose", "Conv", "Relu", "Mul", "Concat", "MaxPool"]


def test_outputs_keep_their_names_and_order_unless_they_overwrite_an_input():
    model = model_of(Op.make("Scale", "x", "y", scale=2.0), Op.make("Relu", "y", "y"), Op.make("Sqr", "x", "x"), w=X)
    results = run_stock(to_onnx(model, VECTOR, ["x", "w", "y"]), {"x": X})
    assert {name: result.tolist() for name, result in results.items()} == {
        "x_1": [1, 0, 4],
        "w": [-1, 0, 2],
        "y": [0, 0, 4],
    }
    assert list(results) == ["x_1", "w", "y"]


def test_a_named_input_replaces_its_weight_and_init_operators_are_folded():
    init = [Op.make("Scale", "w", "doubled", scale=2.0), blank("x", 3)]
    proto = to_onnx(model_of(Op.make("Add", ["x", "doubled"], "y"), w=X, init=init), VECTOR)
    assert op_types(proto) == ["Add"]
    np.testing.assert_array_equal(run_stock(proto, {"x": X})["y"], 3 * X)


def test_every_problem_is_listed_at_once():
    model = model_of(
        Op.make("Frobnicate", "x", "a"),
        Op.make("Frobnicate", "a", "b"),
        Op.make("Sigmiod", "b", "c"),
        Op.make("LRN", "x", "d", size=2),
        Op.make("Relu", "d", "e"),
        Op.make("Softmax", "x", "f", axis=4),
        Op.make("Scale", "x", "g", scale="big"),
        Op.make("FC", "x", "h"),
        Op.make("PadImage", "x", "i", pads=[1]),
    )
    with pytest.raises(ConversionError) as raised:
        to_onnx(model, VECTOR)
    expected = [
        "Frobnicate (writes 'a') and 1 more: no rule",
        "Did you mean 'Sigmoid'",
        "LRN (writes 'd'): its size is 2",
        "Softmax (writes 'f'): axis 4 does not exist",
        "its argument 'scale' has 'big', not a number",
        "it has 1 inputs, but takes at least 3",
        "PadImage (writes 'i'): its arguments do not fit",
    ]
    for words, problem in zip(expected, raised.value.problems, strict=True):
        assert words in problem


def test_weights_that_do_not_fit_are_refused():
    model = model_of(Op.make("Conv", ["x", "w"], "y", kernel=5), w=(4, 3, 3, 3))
    with pytest.raises(ConversionError, match="weights of another net"):
        to_onnx(model)


def test_an_argument_that_caffe2_ignores_is_a_warning():
    with pytest.warns(DevplaceWarning, match="'scael' is ignored, as Caffe2 ignores it. Did you mean 'scale'"):
        proto = to_onnx(model_of(Op.make("Scale", "x", "y", scael=2.0, use_cudnn=1, order="NCHW")), VECTOR)
    np.testing.assert_array_equal(run_stock(proto, {"x": X})["y"], X)


def test_an_argument_that_caffe2_reads_and_the_rule_does_not_is_an_error():
    model = model_of(Op.make("PadImage", "x", "y", pad=1, global_pooling=1))
    with pytest.raises(ConversionError, match="'global_pooling' is not supported"):
        to_onnx(model, {"x": ("float32", (1, 1, 2, 2))})


@pytest.mark.parametrize(
    ("fill", "mean", "deviation"),
    [
        (Op.make("GaussianFill", "x", "y", mean=3.0, std=2.0), 3, 2),
        (Op.make("UniformFill", "x", "y", min=1.0, max=7.0), 4, 3**0.5),
        (Op.make("Dropout", "x", ["y", "mask"], ratio=0.2, is_test=0), 1, 0.5),
    ],
)
@pytest.mark.filterwarnings("ignore:Dropout")
def test_random_operators_keep_their_distributions(fill, mean, deviation):
    y = run_stock(to_onnx(model_of(fill), {"x": ("float32", ("N",))}), {"x": np.ones(100_000, np.float32)})["y"]
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.05)


def test_a_placed_net_exports_with_pins_and_without_copies():
    placed = devplace.place(devplace.load(SAMPLE_NETS / "digits"), "cuda:1", fallback=["MaxPool"])
    proto = to_onnx(placed)
    pins = {node.op_type: {entry.key: entry.value for entry in node.metadata_props} for node in proto.graph.node}
    assert (pins["MaxPool"][metadata.DEVICE], pins["MaxPool"]["layer_ann"]) == ("cpu", "cpu")
    assert pins["Conv"][metadata.DEVICE] == "cuda:1"
    assert "layer_ann" not in pins["Conv"]
    assert op_types(proto) == op_types(to_onnx(devplace.load(SAMPLE_NETS / "digits")))


def test_a_blob_that_one_branch_leaves_unset_is_empty_there():
    branchy = model_of(Op.make("If", "flag", "y", then_net=Net((Op.make("Sqr", "x", "y"),))))
    proto = to_onnx(branchy, {**VECTOR, "flag": (bool, ())})
    onnx.checker.check_model(proto, full_check=True)
    assert [run_stock(proto, {"x": X, "flag": np.array(flag)})["y"].tolist() for flag in (True, False)] == [
        [1, 0, 4],
        [],
    ]
