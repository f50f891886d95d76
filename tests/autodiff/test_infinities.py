"""Where zero meets infinity, an element that does not count gets no gradient, and spoils no other."""

from functools import partial

import numpy as np
import onnx
import pytest

from devplace.autodiff import vjp
from tests.support.gradients import in_onnx_runtime, tuned_vjp

X = np.float32([[1, -2, 4], [0.5, 0, -1]])
FIRST_ROW = np.array([[True, False, True], [False, False, False]])


@pytest.fixture(params=[vjp, tuned_vjp])
def gradient(request):
    return partial(gradient_by, request.param)


def gradient_by(backward, nodes, seed, x=X):
    proto = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        main (float[N, 3] x, bool[N, 3] keep) => (float[] y)
        <float zero = {{0}}, float never = {{-inf}}, int64[2] labels = {{2, -100}}, int64[2] none = {{-100, -100}}> {{
            offsets = Where (keep, zero, never)
            masked = Add (x, offsets)
            {nodes}
        }}""")
    feeds = {"x": x, "keep": FIRST_ROW, "y_grad": np.array(seed, np.float32)}
    return in_onnx_runtime(backward(proto, output="y", wrt=["x"]))(feeds)["x_grad"]


SHARE = 1 / (1 + np.exp(3))


@pytest.mark.parametrize(
    "nodes",
    [
        "p = Softmax (masked)  empty = IsNaN (p)  y = Where (empty, zero, p)",
        "p = Softmax (masked)  y = Where (keep, p, zero)",
        "p = Softmax (masked)  q = Cast <to = 1> (p)  y = Where (keep, q, zero)",
    ],
)
def test_a_fully_masked_row(gradient, nodes):
    slope = SHARE * (1 - SHARE)
    np.testing.assert_allclose(gradient(nodes, [[1, 5, 0], [1, 2, 3]]), [[slope, 0, -slope], [0, 0, 0]], rtol=1e-5)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = SoftmaxCrossEntropyLoss <ignore_index = -100> (masked, labels)",
        "p = LogSoftmax (masked)  y = NegativeLogLikelihoodLoss <ignore_index = -100> (p, labels)",
        "p = Softmax (masked)  q = Log (p)  y = NegativeLogLikelihoodLoss <ignore_index = -100> (q, labels)",
    ],
)
def test_a_class_that_is_ruled_out(gradient, nodes):
    np.testing.assert_allclose(gradient(nodes, 1)[0], [SHARE, 0, -SHARE], rtol=1e-4)


@pytest.mark.parametrize("loss", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"])
def test_a_batch_whose_labels_are_all_ignored(gradient, loss):
    np.testing.assert_array_equal(gradient(f"y = {loss} <ignore_index = -100> (x, none)", 1), np.zeros_like(X))


def test_the_log_of_a_sum_over_nothing(gradient):
    nodes = "axes = Constant <value_ints = [1]> ()  y = ReduceLogSumExp (masked, axes)"
    np.testing.assert_allclose(gradient(nodes, [[1], [0]]), [[SHARE, 0, 1 - SHARE], [0, 0, 0]], rtol=1e-5)


@pytest.mark.parametrize("floor", ["Relu (x)", "Clip (x, zero)", "Max (x, zero)"])
def test_a_root_behind_a_floor_of_zero(gradient, floor):
    x = np.float32([[4, -2, 1], [-1, -1, 0.25]])
    np.testing.assert_allclose(gradient(f"p = {floor}  y = Sqrt (p)", np.ones_like(x), x), [[0.25, 0, 0.5], [0, 0, 1]])
