"""The tuned graph against the plain one, whose rules are checked by finite differences."""

import itertools

import numpy as np
import pytest

from devplace.graph import metadata
from tests.support.gradients import in_onnx_runtime
from tests.support.image_nets import ImageNet

SAME = {"pads": [1, 1, 1, 1]}


def assert_same_results(net, tolerance=1e-10, **options):
    """Returns the operators of the tuned forward graph."""
    expected, _ = net.results(tuned=False, **options)
    for free_batch in (False, True):
        actual, operators = net.results(free_batch, **options)
        assert actual.keys() == expected.keys()
        for name, array in expected.items():
            assert actual[name].shape == array.shape
            assert np.abs(actual[name] - array).max() <= tolerance * max(np.abs(array).max(), 1), name
    return operators


@pytest.mark.parametrize(
    ("form", "shape", "outputs", "settings"),
    [
        ("Scan", (2, 5, 8, 8), 3, SAME),
        ("Scan", (2, 5, 7, 10), 3, {"bias": True, "pads": [2, 0, 1, 3]}),
        ("Scan", (2, 5, 17, 8), 3, {"kernel": (5, 5)}),
        ("MatMul", (2, 5, 9, 12), 3, {"kernel": (5, 5), "bias": True}),
        ("MatMul", (2, 5, 8, 11), 3, {"strides": [1, 2], "pads": [1, 1, 0, 2]}),
        ("Scan", (2, 5, 8, 8), 3, {"strides": [2, 2], **SAME}),
        ("Scan", (2, 5, 11, 12), 3, {"kernel": (7, 2), "strides": [2, 3], "pads": [3, 1, 3, 0]}),
        ("Scan", (1, 5, 4, 9), 2, {"kernel": (1, 7), "pads": [0, 3, 0, 3]}),
        ("MatMul", (2, 5, 3, 3), 3, {}),
        ("Scan", (2, 5, 2, 2), 3, {"pads": [6, 0, 6, 2]}),
        ("Scan", (2, 5, 6, 5), 3, {"kernel": (2, 4), "auto_pad": "SAME_LOWER"}),
        ("Scan", (2, 6, 7, 8), 6, {"group": 6, "bias": True, **SAME}),
        ("Scan", (2, 2, 9, 8), 2, {"group": 2, "kernel": (5, 5), "strides": [2, 2], "pads": [2, 2, 2, 2]}),
        ("Gemm", (2, 3, 7, 6), 4, {"bias": True, **SAME}),
        ("Gemm", (2, 1, 9, 8), 4, {"kernel": (3, 2), "strides": [2, 1], "dilations": [2, 3], "pads": [0, 1, 2, 0]}),
        ("MatMul", (2, 5, 4, 3), 3, {"kernel": (1, 1), "bias": True}),
        ("MatMul", (2, 5, 7, 8), 3, {"kernel": (1, 1), "strides": [2, 2]}),
        ("MatMul", (2, 5, 3, 3), 3, {"kernel": (1, 1), **SAME}),
        ("Conv", (2, 6, 5, 5), 4, {"group": 2}),
        ("Conv", (2, 5, 7, 7), 3, {"dilations": [2, 2]}),
        ("Conv", (2, 5, 9, 3), 3, {"kernel": (8, 1)}),
    ],
)
def test_convolution(form, shape, outputs, settings):
    net = ImageNet(shape)
    net.conv("x", shape[1], outputs, **settings)
    operators = assert_same_results(net)
    assert next(op for op in ("Conv", "Scan", "Gemm", "MatMul") if op in operators) == form


@pytest.mark.parametrize("batch", [64, 20])  # One tile at each turn, and several.
@pytest.mark.parametrize(
    "settings", [SAME, {"kernel": (5, 5)}, {"strides": [2, 2], **SAME}, {"group": 16, "pads": [7, 1, 1, 1]}]
)
def test_convolution_in_many_turns_in_float32(batch, settings):
    net = ImageNet((batch, 16, 20, 14), np.float32)
    net.conv("x", 16, 16, **settings)
    assert_same_results(net, 2e-5, runtime=in_onnx_runtime)


def test_every_form_of_convolution_reads_the_pixel_order_of_every_other():
    forms = [SAME, {"kernel": (2, 2)}, {"kernel": (1, 1), "pads": [1, 0, 0, 0]}, {"group": 5, **SAME}]
    for first, second in itertools.product(forms, repeat=2):
        net = ImageNet((2, 5, 9, 9))
        net.conv(net.conv("x", 5, 5, **first), 5, 5, **second)
        assert_same_results(net)


@pytest.mark.parametrize("threads", [2, 16])
def test_the_number_of_threads_does_not_change_the_results(threads):
    net = ImageNet((64, 16, 8, 12), np.float32)
    net.conv("x", 16, 16, **SAME)
    assert_same_results(net, 2e-5, threads=threads)


@pytest.mark.parametrize("wrt", ["x", "p0"])
def test_one_gradient_of_a_convolution_alone(wrt):
    net = ImageNet((64, 16, 8, 4), np.float32)
    net.conv("x", 16, 16, **SAME)
    assert_same_results(net, 2e-5, wrt=[wrt])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_shape": [2, 2], "strides": [2, 2]},
        {"kernel_shape": [3, 3], "strides": [2, 2], **SAME},
        {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1},
    ],
)
def test_pooling(op, settings):
    net = ImageNet((2, 3, 8, 7), np.float32)
    net.op(op, net.conv("x", 3, 4, **SAME), **settings)
    assert op not in assert_same_results(net, 1e-5)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [1, 1, 0, 0]])
def test_pooling_whose_windows_tile_the_image(op, pads):
    net = ImageNet((2, 3, 12, 18), np.float32)
    y = net.op("Tanh", net.batch_norm(net.conv("x", 3, 4, bias=True, **SAME), 4))
    net.op(op, y, kernel_shape=[2, 3], strides=[2, 3], pads=pads)
    assert op not in assert_same_results(net, 2e-5, uses_batch_statistics=lambda node: False)


def test_average_pooling_that_counts_the_padding():
    net = ImageNet((2, 3, 6, 6), np.float32)
    settings = {"kernel_shape": [3, 3], "strides": [2, 2], "count_include_pad": 1, "ceil_mode": 1, **SAME}
    net.op("AveragePool", net.conv("x", 3, 4, **SAME), **settings)
    assert "AveragePool" not in assert_same_results(net, 1e-5)


def residual_net(dtype):
    net = ImageNet((3, 3, 8, 8), dtype)
    stem = net.op("Relu", net.batch_norm(net.conv("x", 3, 6, **SAME), 6))
    inner = net.op("Relu", net.batch_norm(net.conv(stem, 6, 8, strides=[2, 2], **SAME), 8))
    inner = net.batch_norm(net.conv(inner, 8, 8, **SAME), 8)
    shortcut = net.batch_norm(net.conv(stem, 6, 8, (1, 1), strides=[2, 2]), 8)
    pooled = net.op("GlobalAveragePool", net.op("Relu", net.op("Sum", inner, shortcut)))
    net.op("Gemm", net.op("Flatten", pooled), net.parameter(4, 8), transB=1)
    return net


@pytest.mark.parametrize("on_batch", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 2e-5)])
def test_residual_net(dtype, tolerance, on_batch):
    operators = assert_same_results(residual_net(dtype), tolerance, uses_batch_statistics=lambda node: on_batch)
    assert not operators & {"Conv", "BatchNormalization", "GlobalAveragePool"}


def test_operands_that_broadcast():
    net = ImageNet((2, 5, 4, 6))
    y = net.op("PRelu", net.conv("x", 5, 5, **SAME), net.parameter(5, 1, 1))
    gate = net.op("Sigmoid", net.conv(net.op("ReduceMean", y, net.constant([-1, -2])), 5, 5, (1, 1)))
    y = net.op("Sub", net.parameter(1, 5, 1, 1), net.op("Mul", gate, y))
    y = net.op("Clip", net.op("Add", "x", y), "", net.constant(np.float64(1)))
    net.conv(net.op("Concat", y, net.conv(y, 5, 2, (1, 1)), axis=1), 7, 3)
    assert "ReduceMean" not in assert_same_results(net)


def test_other_operators_get_the_plain_layout():
    net = ImageNet((2, 5, 6, 6))
    first = net.conv("x", 5, 6, **SAME)
    y = net.op("Mul", net.op("Softmax", first, axis=2), net.op("Add", first, net.parameter(6, 6)))
    y = net.conv(net.conv(y, 6, 6, group=2, **SAME), 6, 2)
    net.conv(net.op("Concat", y, y, axis=2), 2, 2)
    assert {"Softmax", "Conv", "Scan"} <= assert_same_results(net)


def test_stop_gradient_holds_in_the_tuned_layout():
    net = ImageNet((2, 5, 4, 4))
    stopped = net.op("Identity", net.conv("x", 5, 5, **SAME))
    net.nodes[-1].metadata_props.add(key=metadata.STOP_GRADIENT, value="1")
    net.conv(stopped, 5, 2)
    results, _ = net.results()
    assert not results["dp0"].any()
    assert results["dp1"].all()


def test_shared_and_constant_kernels():
    net = ImageNet((2, 5, 5, 5))
    kernel = net.parameter(5, 5, 3, 3)
    y = net.op("Conv", net.op("Conv", "x", kernel, **SAME), kernel, **SAME)
    y = net.op("Conv", y, net.constant(net.random.standard_normal((2, 5, 3, 3))))
    net.op("Mul", y, net.op("ReduceSum", kernel, keepdims=0))
    assert_same_results(net)


def test_relu_passes_gradients_for_the_smallest_and_largest_numbers():
    net = ImageNet((6,), np.float32)
    limits = np.finfo(np.float32)
    net.feeds["x"] = np.float32([limits.smallest_normal, limits.max, 1e-20, 0, -limits.smallest_normal, -1])
    net.op("Relu", "x")
    assert "Relu" in assert_same_results(net, 0)
