"""Lowered models give, on OpenVINO and OpenCV themselves, the values that real Caffe2 recorded."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.numpy_helper import from_array

import devplace
from devplace import DevplaceWarning, Net, Op, to_onnx
from devplace.errors import ConversionError, PluginError
from devplace.export import Export, export
from devplace.lowering import RUNTIMES, Forms, NoFormError, Runtime, lower
from tests.support.other_runtimes import run_on
from tests.support.recorded_cases import arrays_of, model_of, read_cases
from tests.support.small_models import SAMPLE_NETS
from tests.support.small_models import model_of as small_model
from tests.support.stock_onnxruntime import run_stock

pytestmark = pytest.mark.filterwarnings("ignore::devplace.DevplaceWarning")

# Each of these is wrong, or fails, on that runtime without one of its forms.
OPERATORS = {
    "openvino": "BoxWithNMSLimit GatherByKey Int8Add Int8FC Int8Quantize LengthsTopK ONNXWhile Range RoIAlign",
    "opencv": "Div ONNXWhile RecurrentNetwork RMSNorm SparseLengthsSum",
}
CASES = read_cases()


def fixed(feeds):
    return {name: (array.dtype, array.shape) for name, array in feeds.items()}


def assert_agrees(results, expected, rtol=1e-3, atol=1e-4):
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=rtol, atol=atol, strict=True)


@pytest.mark.parametrize(("runtime", "op_type"), [(k, op) for k, ops in OPERATORS.items() for op in ops.split()])
def test_recorded_cases(runtime, op_type):
    cases = [case for case in CASES if case["op"] == op_type]
    cases = [case for case in cases if all(0 not in array["shape"] for array in case["inputs"].values())]
    assert cases
    for case in cases[:: max(len(cases) // 4, 1)]:
        feeds, expected = arrays_of(case["inputs"]), arrays_of(case["outputs"])
        exported = export(model_of(case), fixed(feeds), list(expected), runtime=runtime)
        assert_agrees(run_on(runtime, exported, feeds), expected.values())


@pytest.mark.parametrize("runtime", OPERATORS)
@pytest.mark.parametrize("name", ["digits", "detector", "lstm"])
def test_sample_nets(name, runtime):
    feeds, expected = (dict(np.load(SAMPLE_NETS / name / file)) for file in ("inputs.npz", "expected.npz"))
    exported = export(devplace.load(SAMPLE_NETS / name), fixed(feeds), runtime=runtime)
    assert_agrees(run_on(runtime, exported, feeds), [expected[blob] for blob in exported.output_blobs])


@pytest.mark.parametrize("runtime", OPERATORS)
def test_a_detector_that_finds_nothing(runtime):
    model, feeds = devplace.load(SAMPLE_NETS / "detector"), dict(np.load(SAMPLE_NETS / "detector" / "inputs.npz"))
    ops = tuple(op.with_args(score_thresh=2.0) if op.type == "BoxWithNMSLimit" else op for op in model.net.ops)
    exported = export(replace(model, net=replace(model.net, ops=ops)), fixed(feeds), runtime=runtime)
    assert {len(result) for result in run_on(runtime, exported, feeds)} == {0}


@pytest.mark.parametrize("runtime", OPERATORS)
@pytest.mark.parametrize(("cell", "gates", "results"), [("LSTM", 4, "y, h, c"), ("GRU", 3, "y, h")])
def test_a_bidirectional_onnx_cell_keeps_its_lengths(cell, gates, results, runtime):
    declared = "float[T, 2, N, 4] y, float[2, N, 4] h" + ", float[2, N, 4] c" * (cell == "LSTM")
    proto = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g (float[T, N, 3] x, int32[N] n) => ({declared}) '
        f'{{{results} = {cell}<hidden_size = 4, direction = "bidirectional">(x, w, r, , n)}}'
    )
    random = np.random.default_rng(0)
    for name, width in (("w", 3), ("r", 4)):
        proto.graph.initializer.append(from_array(random.standard_normal((2, gates * 4, width), np.float32), name))
    feeds = {"x": random.standard_normal((5, 3, 3), np.float32), "n": np.int32([5, 1, 3])}
    lowered = Export(lower(ir.from_proto(proto), runtime=runtime), feeds, {}, [])
    assert_agrees(run_on(runtime, lowered, feeds), run_stock(proto, feeds).values())


@pytest.mark.parametrize("runtime", OPERATORS)
def test_a_squeeze_and_excitation_block_with_tied_weights(runtime):
    ops = [
        Op.make("Conv", ["x", "w"], "h", kernel=1),
        Op.make("AveragePool", "h", "mean", global_pooling=1),
        Op.make("Conv", ["mean", "w"], "context", kernel=1),
        Op.make("HardSigmoid", "context", "gate", alpha=1 / 6),
        Op.make("Mul", ["h", "gate"], "gated"),
        Op.make("Conv", ["gate", "w"], "shift", kernel=1),
        Op.make("Add", ["gated", "shift"], "sum"),
        Op.make("ConvTranspose", ["sum", "w"], "y", kernel=1),
    ]
    model = small_model(*ops, w=(8, 8, 1, 1))
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 8, 4, 4), np.float32)}
    expected = run_stock(to_onnx(model, fixed(feeds)), feeds).values()
    assert_agrees(run_on(runtime, export(model, fixed(feeds), runtime=runtime), feeds), expected)


def test_large_integers_divide_exactly_on_openvino():
    x = np.random.default_rng(0).integers(-(2**31) + 1, 2**31, 500).astype(np.int32)
    model = small_model(Op.make("Mod", "x", "y", divisor=1009, sign_follow_divisor=1))
    assert_agrees(run_on("openvino", export(model, fixed({"x": x}), runtime="openvino"), {"x": x}), [x % 1009], 0, 0)


def test_branches_of_two_ranks_get_the_higher_one_with_a_warning():
    nets = {"then_net": Net((Op.make("Relu", "x", "y"),)), "else_net": Net((Op.make("SumElements", "x", "y"),))}
    feeds = {"x": np.float32([[1, 2]]), "flag": np.array(False)}
    with pytest.warns(DevplaceWarning, match="has the higher rank"):
        exported = export(small_model(Op.make("If", "flag", [], **nets)), fixed(feeds), ["y"], runtime="openvino")
    assert_agrees(run_on("openvino", exported, feeds), [np.float32([[3]])])


@pytest.mark.parametrize(
    ("runtime", "op", "dtype", "reason"),
    [
        ("openvino", Op.make("IndexHash", "x", "y", modulo=7), "int32", "no 64-bit integers"),
        ("openvino", Op.make("Floor", "x", "y"), "float64", "rounds in float32"),
        ("opencv", Op.make("Dropout", "x", "y", is_test=0), "float32", "training mode"),
        ("opencv", Op.make("GaussianFill", "x", "y"), "float32", "not known to compute RandomNormalLike"),
    ],
)
def test_what_a_runtime_gets_wrong_is_refused_by_name(runtime, op, dtype, reason):
    with pytest.raises(ConversionError, match=f"from the {op.type} operator 'y' cannot run on Open.*{reason}"):
        to_onnx(small_model(op), {"x": (dtype, (2, 3))}, runtime=runtime)


def test_a_plugin_adds_a_runtime():
    forms = Forms()

    @forms.add("Relu")
    def as_max(site, x):
        return site.g.op("Max", x, 0)

    @forms.add("Tanh")
    def never(site, x):
        raise NoFormError("it has no tables")

    RUNTIMES.add("tiny", Runtime("Tiny", forms, opset=15))
    model = small_model(Op.make("Relu", "x", "y"), Op.make("Tanh", "y", "z"))
    proto = to_onnx(model, {"x": (2,)}, ["y"], runtime="tiny")
    assert ([node.op_type for node in proto.graph.node], proto.opset_import[0].version) == (["Max"], 15)
    assert run_stock(proto, {"x": np.float32([-1, 2])})["y"].tolist() == [0, 2]
    with pytest.raises(ConversionError, match="cannot run on Tiny: it has no tables"):
        to_onnx(model, {"x": (2,)}, runtime="tiny")
    with pytest.raises(PluginError, match="Did you mean 'openvino'"):
        to_onnx(model, {"x": (2,)}, runtime="openvno")
