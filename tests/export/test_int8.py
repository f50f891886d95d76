"""Whole Int8 nets, the rounding, the QDQ form and refusals. Single operators have recorded cases."""

import warnings
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import onnx
import pytest

import devplace
from devplace import DevplaceWarning, Net, Op, to_onnx
from devplace.errors import ConversionError
from tests.support import recorded_cases
from tests.support.small_models import SAMPLE_NETS, model_of
from tests.support.stock_onnxruntime import onnxruntime, run_stock

CLASSIFIER = SAMPLE_NETS / "int8"
IMAGES = {"x": ("float32", ("N", 4, 4, 8))}
PROBABILITIES = {"Y_scale": 1 / 256}

CASES = defaultdict(list)
for recorded in recorded_cases.read_cases():
    if recorded["op"].startswith("Int8") and "residual_block" not in recorded["name"]:
        CASES[recorded["op"]].append(recorded)


def quietly(model, inputs=None, outputs=None, int8="qdq"):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DevplaceWarning)
        return to_onnx(model, inputs, outputs, int8=int8)


def weights(shape, bias=0):
    """The fills of `w`, which holds ones, and of `b`."""
    return (
        Op.make("Int8GivenTensorFill", [], "w", shape=shape, values=bytes([1]) * int(np.prod(shape))),
        Op.make("Int8GivenIntTensorFill", [], "b", shape=[shape[0]], values=np.broadcast_to(bias, shape[0]).tolist()),
    )


def layer(op_type, inputs=("q",), init=(), engine="", **args):
    """A net from `x` to `y` around one Int8 operator."""
    middle = replace(Op.make(op_type, inputs, "r", **args), engine=engine)
    return model_of(Op.make("Int8Quantize", "x", "q"), middle, Op.make("Int8Dequantize", "r", "y"), init=init)


def test_the_sample_classifier_matches_caffe2():
    results = run_stock(to_onnx(devplace.load(CLASSIFIER)), np.load(CLASSIFIER / "inputs.npz"))
    np.testing.assert_allclose(results["prob"], np.load(CLASSIFIER / "expected.npz")["prob"], rtol=1e-5, strict=True)


@pytest.mark.parametrize("scale", [1.5, 2.0, 3.0, 4.0, 7.3, 64.0, 333.33])
@pytest.mark.parametrize("zero_point", [0, 100])
def test_every_sum_is_rounded_twice(scale, zero_point):
    sums = np.arange(-int(110 * scale), int(260 * scale))
    model = layer("Int8FC", ["q", "w", "b"], weights([len(sums), 1], sums), Y_scale=scale, Y_zero_point=zero_point)
    got = run_stock(to_onnx(model, outputs=["r"]), {"x": np.zeros((1, 1), np.float32)})["r"]

    fraction, exponent = np.frexp(np.float32(1) / np.float32(scale))
    product = (sums * int(float(fraction) * 2**31) + 2**30) >> 31
    shifted = np.sign(product) * ((np.abs(product) + (1 << -exponent) // 2) >> -exponent)
    np.testing.assert_array_equal(got[0], np.clip(shifted + zero_point, 0, 255))


def test_weights_stay_bytes_in_the_file():
    model = layer("Int8Conv", ["q", "w", "b"], weights([64, 3, 3, 8]), kernel=3, order="NHWC", Y_scale=9.0)
    for int8 in ("exact", "qdq"):
        assert 64 * 72 < quietly(model, IMAGES, int8=int8).ByteSize() < 64 * 72 * 4


@pytest.mark.parametrize("op_type", CASES)
def test_qdq_is_within_rounding_of_caffe2(op_type):
    for case in CASES[op_type]:
        model, feeds = recorded_cases.model_of(case), recorded_cases.arrays_of(case["inputs"])
        (name, want), *_ = recorded_cases.arrays_of(case["outputs"]).items()
        proto = quietly(model, {blob: (x.dtype, x.shape) for blob, x in feeds.items()}, [name])
        onnx.checker.check_model(proto, full_check=True)
        scales = [op.args["Y_scale"] for op in model.net.ops if "Y_scale" in op.args] or [1]
        # Caffe2's Int8RoIAlign also rounds its four weights, each by up to half a step of the input.
        allowed = scales[-1] + (2 * scales[0] if op_type == "Int8RoIAlign" else 0)
        np.testing.assert_allclose(run_stock(proto, feeds)[name], want, atol=1.001 * allowed, err_msg=case["name"])


def test_qdq_warns_and_becomes_integer_kernels(tmp_path):
    model = devplace.load(CLASSIFIER)
    with pytest.warns(DevplaceWarning, match="values may drift"):
        proto = to_onnx(model, int8="qdq")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    fused = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    layers = Counter(op.type.removesuffix("Relu") for op in model.net.ops)
    assert (fused["QLinearConv"], fused["QGemm"], fused["Conv"]) == (layers["Int8Conv"], layers["Int8FC"], 0)


@pytest.mark.parametrize("int8", ["exact", "qdq"])
def test_a_branch_may_read_a_dequantised_and_transposed_blob(int8):
    requantised = (Op.make("NCHW2NHWC", "planes", "z"), Op.make("Int8Quantize", "z", "z8", Y_scale=2.0))
    then = Net((*requantised, Op.make("Int8Dequantize", "z8", "z")))
    model = model_of(
        Op.make("Int8Quantize", "x", "q"),
        Op.make("Int8Dequantize", "q", "y"),
        Op.make("NHWC2NCHW", "y", "planes"),
        Op.make("Relu", "planes", "other"),
        Op.make("If", "flag", [], then_net=then, else_net=Net((Op.make("Relu", "planes", "z"),))),
    )
    proto = quietly(model, {**IMAGES, "flag": ("bool", ())}, ["z", "other"], int8)
    results = run_stock(proto, {"x": np.full((1, 4, 4, 8), 3.2, np.float32), "flag": np.array(True)})
    assert (np.unique(results["z"]).tolist(), np.unique(results["other"]).tolist()) == ([4], [3])


@pytest.mark.parametrize("int8", ["exact", "qdq"])
@pytest.mark.parametrize(
    ("op_type", "weight", "args", "shape"),
    [
        ("Int8ConvRelu", [16, 3, 3, 8], {"kernel": 3, "Y_scale": 2.0}, (2, 2, 16)),
        ("Int8Conv", [8, 3, 3, 1], {"kernel": 3, "group": 8, "Y_scale": 2.0}, (2, 2, 8)),
        ("Int8ConvTranspose", [8, 2, 2, 8], {"kernel": 2, "stride": 2, "Y_scale": 2.0}, (8, 8, 8)),
        ("Int8FC", [5, 128], {"Y_scale": 2.0}, (5,)),
        ("Int8Sum", None, {}, (4, 4, 8)),
        ("Int8AveragePool", None, {"kernel": 3}, (2, 2, 8)),
        ("Int8AveragePool", None, {"global_pooling": 1}, (1, 1, 8)),
        ("Int8MaxPool", None, {"kernel": 3}, (2, 2, 8)),
        ("Int8MaxPool", None, {"global_pooling": 1}, (1, 1, 8)),
        ("Int8ResizeNearest", None, {"height_scale": 2.0}, (8, 4, 8)),
        ("Int8ChannelShuffle", None, {"group": 2}, (4, 4, 8)),
        ("Int8LeakyRelu", None, {}, (4, 4, 8)),
        ("Int8Sigmoid", None, PROBABILITIES, (4, 4, 8)),
        ("Int8Softmax", None, PROBABILITIES, (4, 4, 8)),
    ],
)
def test_no_regions_flow_through_a_head(op_type, weight, args, shape, int8):
    inputs = ["q", "w", "b"] if weight else ["q"] * (1 + (op_type == "Int8Sum"))
    model = layer(op_type, inputs, weights(weight) if weight else (), order="NHWC", **args)
    results = run_stock(quietly(model, IMAGES, ["y"], int8), {"x": np.zeros((0, 4, 4, 8), np.float32)})
    assert results["y"].shape == (0, *shape)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (layer("Int8Relu", engine="DNNLOWP"), "its engine, DNNLOWP"),
        (layer("Int8Relu", Y_scale=2.0), "cannot change the scale 1"),
        (layer("Int8Sum", ["q", "q"], Y_scale=0.0), "Y_scale must be positive"),
        (layer("Int8Sum", ["q", "q"], Y_zero_point=256), "from 0 to 255"),
        (layer("Int8Sum", ["q", "q", "q"]), "takes at most 2"),
        (layer("Int8Sum", ["q", "x"]), "not an Int8 tensor"),
        (layer("Int8Softmax"), "1/256"),
        (layer("Int8MaxPool", kernel=2, order="NCHW"), "NHWC order"),
        (layer("Int8MaxPool", kernel=2, pad=2, order="NHWC"), "wholly outside"),
        (layer("Int8FC", ["q", "w", "b"], weights([2, 128])), "exceed the product"),
        (layer("Int8FC", ["q", "w", "w"], weights([2, 128])), "Int8GivenIntTensorFill"),
    ],
)
def test_what_caffe2_would_not_compute_so_is_refused(model, message):
    with pytest.raises(ConversionError, match=message):
        to_onnx(model, IMAGES)
