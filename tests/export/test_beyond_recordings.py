"""What a recording of Caffe2 cannot show: random fills, refusals, large tables, and results it leaves undefined."""

from dataclasses import replace

import numpy as np
import pytest

from devplace import Net, Op, to_onnx
from devplace.errors import ConversionError
from tests.support.small_models import model_of
from tests.support.stock_onnxruntime import run_stock


def run(op, **feeds):
    free = {name: (array.dtype, [None] * array.ndim) for name, array in feeds.items()}
    return run_stock(to_onnx(model_of(op), free), feeds)["y"]


@pytest.mark.parametrize(("op_type", "variance"), [("XavierFill", 1 / (50 * 5)), ("MSRAFill", 2 / (400 * 5))])
def test_a_fill_scales_with_its_fan(op_type, variance):
    y = run(Op.make(op_type, "x", "y"), x=np.zeros((400, 50, 5), np.float32))
    assert y.shape == (400, 50, 5)
    np.testing.assert_allclose([y.mean() / variance**0.5, y.var() / variance], [0, 1], atol=0.05)


@pytest.mark.parametrize(
    ("op", "bounds"),
    [
        (Op.make("UniformIntFill", "x", "y", min=-2, max=1), {}),
        (Op.make("UniformIntFill", ["x", "low", "high"], "y"), {"low": np.int32([-2]), "high": np.int32([1])}),
    ],
)
def test_an_integer_fill_includes_both_bounds(op, bounds):
    y = run(op, x=np.zeros(100_000, np.float32), **bounds)
    assert y.dtype == np.int32
    np.testing.assert_allclose(np.bincount(y + 2) / y.size, [0.25] * 4, atol=0.02)


@pytest.mark.parametrize("count", [1023, 1024, 1025])
def test_a_long_table_is_searched_to_its_ends(count):
    boundaries, x = np.arange(count, dtype=np.float32), np.arange(-1, count + 1, 0.5, np.float32)
    expected = np.searchsorted(boundaries, x)
    np.testing.assert_array_equal(run(Op.make("Bucketize", "x", "y", boundaries=boundaries), x=x), expected)
    feeds = {"x": x[:, None], "columns": np.int32([0]), "boundaries": boundaries, "lengths": np.int32([count])}
    np.testing.assert_array_equal(run(Op.make("BatchBucketize", list(feeds), "y"), **feeds)[:, 0], expected)


def test_the_last_of_many_writes_to_a_row_wins():
    rows = np.arange(200_000, dtype=np.float32).reshape(-1, 4)
    feeds = {"x": np.zeros((2, 4), np.float32), "indices": np.arange(len(rows)) % 2, "rows": rows}
    np.testing.assert_array_equal(run(Op.make("ScatterAssign", list(feeds), "y"), **feeds), rows[-2:])


def test_position_zero_has_the_sine_and_cosine_of_zero():
    y = run(Op.make("SinusoidPositionEncoding", "x", "y", embedding_size=4), x=np.int32([[0]]))
    np.testing.assert_allclose(y, [[[0, 1, 0, 1]]], atol=1e-6)


def test_a_vector_of_zeros_is_not_normalised():
    y = run(Op.make("NormalizeL1", "x", "y"), x=np.float32([[0, 0], [1, -3]]))
    np.testing.assert_array_equal(y, [[0, 0], [0.25, -0.75]])


def test_an_engine_that_lacks_the_operator_is_passed_over():
    y = run(replace(Op.make("Abs", "x", "y"), engine="DNNLOWP"), x=np.float32([-0.3, 2]))
    np.testing.assert_array_equal(y, np.float32([0.3, 2]))


def test_a_negated_gradient_changes_no_value():
    x = np.float32([-np.inf, -3e38, 1e-40, 0.1, 3e38, np.inf, np.nan])
    np.testing.assert_array_equal(run(Op.make("NegateGradient", "x", "y"), x=x), x)


def counted_loop(op, gives):
    body = Net((op,), external_inputs=("i", "go", "s"), external_outputs=tuple(gives))
    return Op.make("ONNXWhile", ["x"] * 3, ["y", "rows"][: len(gives) - 1], body=body, has_trip_count=1)


@pytest.mark.parametrize(
    ("op", "dtype", "reason"),
    [
        (Op.make("Python", "x", "y", token="f"), "float32", "cannot express it: it calls a Python function"),
        (Op.make("Allreduce", "x", "y"), "float32", "cannot express it: it talks to other processes"),
        (Op.make("LC", ["x", "x"], "y", kernel=1, group=2), "float32", "several groups"),
        (Op.make("LpNorm", "x", "y", p=3), "float32", "Make it 1 or 2"),
        (Op.make("SpaceToBatch", "x", "y", order="NHWC"), "float32", "only the order NCHW"),
        (Op.make("PrependDim", "x", "y", dim_size=3), "float32", "does not divide into 3 parts"),
        (Op.make("InferenceLSTM", ["x"] * 5, ["y", "h", "c"]), "float32", "2 weights, but its arguments need 4"),
        (Op.make("Mod", "x", "y", divisor=0), "int32", "its divisor is 0"),
        (Op.make("IndexHash", "x", "y", modulo=2**31), "int32", "must be positive and fit int32"),
        (Op.make("IsMemberOf", "x", "y", value=[1], dtype=10), "int32", "of its 'dtype'"),
        (Op.make("ATen", "x", "y", operator="svd"), "float32", "calls PyTorch's 'svd'"),
        (Op.make("ATen", "x", "y", operator="cumsum", dim=0, dtype=7), "float32", "'cumsum' with 'dtype'"),
        (replace(Op.make("FC", ["x"] * 3, "y"), engine="FAKE_FP16"), "float32", "its engine, FAKE_FP16"),
        (replace(Op.make("Tanh", "x", "y"), engine="CUDNN,DNNLOWP"), "float32", "its engine, DNNLOWP"),
        (replace(Op.make("Conv", ["x"] * 2, "y", kernel=2, dilation=2, pad=1), engine="NNPACK"), "float32", "dilate"),
        (counted_loop(Op.make("Tanh", "s", "x"), gives=["go", "x"]), "float32", "changes 'x', which lives outside"),
        (counted_loop(Op.make("Tanh", "s", "t"), gives=["go", "t", "t"]), "float32", "one row in each turn"),
    ],
)
def test_what_cannot_be_right_is_refused_with_the_reason(op, dtype, reason):
    with pytest.raises(ConversionError, match=reason):
        to_onnx(model_of(op), {"x": (dtype, (2, 2, 2, 2))}, ["y"])
