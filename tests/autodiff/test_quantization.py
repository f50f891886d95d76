"""Gradients through quantized models follow those of the floating-point arithmetic that they stand for."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper

from devplace.autodiff import vjp
from devplace.errors import GraphError
from tests.support.gradients import assert_slopes, in_onnx_runtime, model_of, typed

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-1, 1, (3, 4)).astype(np.float32)
LEVELS = RANDOM.integers(0, 255, (4, 2), np.uint8)
CONSTANTS = {"w": LEVELS, "s": np.float32(0.01), "z": np.uint8(128), "wide": np.float32(0.1)}
WEIGHTS = (LEVELS - np.float32(128)) * 0.01


def node(op_type, inputs, outputs, **attributes):
    domain, _, op_type = op_type.rpartition(".")
    return helper.make_node(op_type, inputs.split(" "), outputs.split(), domain=domain, **attributes)


def gradient(nodes, x, constants, seed=None):
    proto = typed(model_of(nodes, {"x": (x.dtype, ["N", *x.shape[1:]])}, "y", constants), {"x": x})
    y = in_onnx_runtime(proto)({"x": x})["y"]
    results = in_onnx_runtime(vjp(proto, output="y", wrt=["x"]))({"x": x, "y_grad": np.ones_like(y)})
    np.testing.assert_allclose(results["y"], y, atol=0.11)
    return results["x_grad"]


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
def test_the_gradient_passes_through_rounding_but_not_through_clipping(domain):
    nodes = [
        node(f"{domain}QuantizeLinear", "x s z", "q"),
        node("Transpose", "q", "turned"),
        node(f"{domain}DequantizeLinear", "turned s z", "y"),
    ]
    x = np.float32([[-1.3, -1.28, 0.123, 1.272, 1.28]])
    np.testing.assert_allclose(gradient(nodes, x, CONSTANTS), [[0, 1, 1, 1, 0]], rtol=1e-6)


@pytest.mark.parametrize(
    "nodes",
    [
        [
            node("DynamicQuantizeLinear", "x", "q scale zero"),
            node("MatMulInteger", "q w zero z", "whole"),
            node("Cast", "whole", "real", to=1),
            node("Mul", "scale s", "both"),
            node("Mul", "real both", "y"),
        ],
        [node("com.microsoft.DynamicQuantizeMatMul", "x w s z", "y")],
        [node("QuantizeLinear", "x s z", "q"), node("com.microsoft.MatMulIntegerToFloat", "q w s s z z", "y")],
        [
            node("QuantizeLinear", "x s z", "q"),
            node("QLinearMatMul", "q s z w s z wide z", "product"),
            node("DequantizeLinear", "product wide z", "y"),
        ],
    ],
    ids=["dynamic", "fused dynamic", "to float", "static"],
)
def test_a_quantized_product(nodes):
    np.testing.assert_allclose(gradient(nodes, X, CONSTANTS), np.ones((3, 2)) @ WEIGHTS.T, atol=0.02)


@pytest.mark.parametrize(
    "nodes",
    [
        [node("ConvInteger", "q w z z", "whole"), node("Cast", "whole", "real", to=1), node("Mul", "real ss", "y")],
        [
            node("QLinearConv", "q s z w s z wide z", "once"),
            node("com.microsoft.QLinearAdd", "once wide z z wide z wide z", "sum"),
            node("DequantizeLinear", "sum wide z", "y"),
        ],
    ],
    ids=["integer", "static"],
)
def test_a_quantized_convolution(nodes):
    constants = {**CONSTANTS, "w": LEVELS.T.reshape(2, 4, 1, 1), "ss": np.float32(1e-4)}
    dx = gradient([node("QuantizeLinear", "x s z", "q"), *nodes], X.reshape(3, 4, 1, 1), constants)
    np.testing.assert_allclose(dx.reshape(3, 4), np.ones((3, 2)) @ WEIGHTS.T, atol=1e-5)


def packed_layer(bits, zeros, K=40, N=6):
    blocks = -(-K // 16)
    constants = {
        "packed": RANDOM.integers(0, 256, (N, blocks, 2 * bits), np.uint8),
        "scales": RANDOM.uniform(0.5, 1, N * blocks).astype(np.float32) / 2**bits,
    }
    if zeros == "packed":
        constants["zeros"] = RANDOM.integers(0, 256, N * -(-blocks * bits // 8), np.uint8)
    elif zeros:
        constants["zeros"] = RANDOM.uniform(0, 3, N * blocks).astype(np.float32)
    inputs = "x packed scales zeros" if zeros else "x packed scales"
    product = node("com.microsoft.MatMulNBits", inputs, "h", K=K, N=N, bits=bits, block_size=16)
    return model_of([product, node("Tanh", "h", "y")], {"x": (np.float32, ["N", 2, K])}, "y", constants)


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "real"), (8, "packed"), (2, None)])
def test_packed_weights(bits, zeros):
    feeds = {"x": RANDOM.standard_normal((3, 2, 40), np.float32) / 4}
    assert_slopes(typed(packed_layer(bits, zeros), feeds), feeds, ["x"])


def test_packed_weights_are_not_kept_as_floats(tmp_path):
    proto = typed(packed_layer(4, "packed", K=128, N=64), {"x": np.zeros((1, 2, 128), np.float32)})
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 4
    ort.InferenceSession(vjp(proto, output="y", wrt=["x"]).SerializeToString(), options, ["CPUExecutionProvider"])
    stored = sum(tensor.ByteSize() for tensor in onnx.load(tmp_path / "optimized.onnx").graph.initializer)
    assert stored < 128 * 64 * 4 / 2
    with pytest.raises(GraphError, match=r"MatMulNBits node .* their scales have no gradient\. Freeze them"):
        vjp(proto, output="y", wrt=["scales"])


def test_a_packed_table():
    constants = {"table": RANDOM.integers(0, 256, (5, 16), np.uint8), "rows": np.int64([[4, 0]])}
    lookup = node("com.microsoft.GatherBlockQuantized", "table rows x", "y", block_size=16)
    feeds = {"x": RANDOM.uniform(0.1, 0.2, (5, 2)).astype(np.float32)}
    assert_slopes(typed(model_of([lookup], {"x": (np.float32, [5, 2])}, "y", constants), feeds), feeds, ["x"])
