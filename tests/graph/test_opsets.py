"""A model keeps its meaning in opset 21. ONNX Runtime says what that is, or for the oldest opsets a formula."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import parser

from devplace.errors import GraphError
from devplace.graph.opsets import to_current_opset
from tests.support.stock_onnxruntime import run_stock

X = np.random.default_rng(0).standard_normal((2, 4, 5, 6), np.float32)
G = np.float32([2, 3, 1, 4])[:, None, None]
CHANNELS = "g = Constant<value = float[4] {2, 3, 1, 4}>()"


def model_of(opset, nodes):
    text = f'<ir_version: 10, opset_import: ["": {opset}]> m (float[N, 4, 5, 6] x) => (float[] y) {{ {nodes} }}'
    return parser.parse_model(text)


def converted(opset, nodes):
    return ir.to_proto(to_current_opset(ir.from_proto(model_of(opset, nodes))))


def assert_gives(model, expected):
    found = run_stock(model, {"x": X})["y"]
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=1e-4)


def scales(height, width):
    return f"s = Constant<value = float[4] {{1, 1, {height}, {width}}}>()"


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        *((11, f"y = {operator}<axis = 2>(x)") for operator in ("Softmax", "LogSoftmax", "Hardmax")),
        *((9, f'{scales(1.7, 2.5)} y = Upsample<mode = "{mode}">(x, s)') for mode in ("nearest", "linear")),
        *((10, f'{scales(0.7, 0.6)} y = Resize<mode = "{mode}">(x, s)') for mode in ("nearest", "linear")),
        (10, f"{scales(1.7, 2.5)} y = Resize(x, s)"),
        (7, "y = Clip<min = -0.5>(x)"),
        (7, "y = Pad<pads = [0, 0, 1, 2, 0, 0, 2, 1], value = 3.0>(x)"),
        (13, "y, z = Split<axis = 1>(x)"),
        (7, "y = ImageScaler<scale = 2.0, bias = [1.0, 2.0, 3.0, 4.0]>(x)"),
        (7, "y = Affine<alpha = 2.0, beta = 1.0>(x)"),
        (18, "g = Constant<value = float[2] {2, 3}>() y = GroupNormalization<num_groups = 2>(x, g, g)"),
        (
            10,
            """r = Constant<value = float[1, 4] {0, 0, 3, 3}>() b = Constant<value = int64[1] {1}>()
            y = RoiAlign<output_height = 2, output_width = 2>(x, r, b)""",
        ),
    ],
)
def test_an_operator_whose_meaning_changed(opset, nodes):
    assert_gives(converted(opset, nodes), run_stock(model_of(opset, nodes), {"x": X})["y"])


@pytest.mark.parametrize(
    ("opset", "nodes", "expected"),
    [
        (6, f"{CHANNELS} y = Div<broadcast = 1, axis = 1>(x, g)", X / G),
        (6, f"{CHANNELS} c = Greater<broadcast = 1, axis = 1>(x, g) y = Cast<to = 1>(c)", X > G),
        (6, f"{CHANNELS} y = PRelu(x, g)", np.where(X > 0, X, X * G)),
        (6, "y = Dropout<is_test = 1>(x)", X),
        (6, "y = Upsample<height_scale = 2.0, width_scale = 3.0>(x)", X.repeat(2, 2).repeat(3, 3)),
        (
            3,
            f"{CHANNELS} y = BatchNormalization<is_test = 1, consumed_inputs = [0, 0, 0, 1, 1]>(x, g, g, g, g)",
            (X - G) / np.sqrt(G + 1e-5) * G + G,
        ),
        (3, 'c = Cast<to = "INT32">(x) y = Cast<to = "FLOAT">(c)', np.trunc(X)),
        (3, "y = Concat(x, x)", np.concatenate([X, X], 1)),
        (1, "y = Reshape<shape = [2, -1]>(x)", X.reshape(2, -1)),
        (1, "y = Pad<paddings = [0, 0, 1, 1, 0, 0, 1, 1]>(x)", np.pad(X, [(0, 0), (0, 0), (1, 1), (1, 1)])),
        (1, "y = GlobalLpPool<p = 2.0>(x)", np.sqrt((X**2).sum((2, 3), keepdims=True))),
    ],
)
def test_the_opsets_that_onnx_runtime_does_not_run(opset, nodes, expected):
    assert_gives(converted(opset, nodes), expected)


@pytest.mark.parametrize("pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1,", "LpPool<"])
def test_a_pool_keeps_the_windows_of_opset_22(pool):
    for kernel, stride, pad, dilation in itertools.product((2, 3), (2, 3), (0, 1), (1, 2)):
        if pool.startswith("Average") and dilation > 1:
            continue
        sizes = f"kernel_shape = {[kernel] * 2}, strides = {[stride] * 2}, pads = {[pad] * 4}"
        nodes = f"y = {pool} {sizes}, dilations = {[dilation] * 2}, ceil_mode = 1>(x)"
        expected, model = run_stock(model_of(22, nodes), {"x": X})["y"], converted(22, nodes)
        assert_gives(model, expected)
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.output[0].type.tensor_type.shape
        assert [dim.dim_value for dim in inferred.dim[2:]] == list(expected.shape[2:]), nodes


@pytest.mark.parametrize(
    ("opset", "nodes", "message"),
    [
        (7, "y = Crop<border = [1, 1, 1, 1]>(x)", "the Crop node 'y' is not in ONNX's opset 7"),
        (10, f"{scales(0.5, 2)} y = Resize(x, s)", "both shrinks and grows"),
        (
            22,
            "y = AveragePool<kernel_shape=[2, 2], strides=[3, 3], pads=[1, 1, 1, 1], dilations=[2, 2], ceil_mode=1>(x)",
            "reads otherwise",
        ),
    ],
)
def test_what_cannot_be_converted_is_named(opset, nodes, message):
    with pytest.raises(GraphError, match=message):
        converted(opset, nodes)
