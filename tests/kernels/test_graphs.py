"""Which nodes become kernels, and that the graph still computes what the standard one does."""

import math

import numpy as np
import pytest

from devplace.autodiff import differentiate
from devplace.graph import metadata
from devplace.tuning import rewrite_for_training, spare_memory
from tests.support.image_nets import ImageNet, residual_net
from tests.support.kernel_cases import assert_same_results

pytestmark = pytest.mark.usefixtures("with_kernels")
SAME = {"pads": [1, 1, 1, 1]}


def images(*shape):
    return ImageNet(shape, np.float32)


def training_operators(net, wrt=None):
    model = rewrite_for_training(net.model(), net.parameters).model
    wrt = {name: f"d{name}" for name in wrt or net.parameters}
    return [node.op_type for node in spare_memory(differentiate(model, net.output, wrt, seed="seed")).graph]


@pytest.mark.parametrize("free_batch", [False, True])
@pytest.mark.parametrize("on_batch", [True, False])
def test_a_residual_net_is_all_kernels(on_batch, free_batch):
    operators = assert_same_results(residual_net(), free_batch, uses_batch_statistics=lambda node: on_batch)
    assert not operators & {"Conv", "BatchNormalization", "Relu", "Clip", "Add", "MaxPool", "AveragePool"}


def test_gradients_that_meet_are_added_by_a_kernel():
    assert "Add" not in training_operators(residual_net())


def test_a_value_with_a_second_reader_is_not_joined_to_the_first():
    net = images(3, 5, 6, 6)
    y = net.batch_norm(net.conv("x", 5, 5, **SAME), 5)
    alias = net.op("Identity", y)
    net.op("Mul", net.op("Relu", net.op("Add", alias, "x")), net.op("Add", net.op("Relu", y), y))
    assert {"Relu", "Add"} <= assert_same_results(net)


def test_a_residual_behind_the_clip_stays_behind_it():
    net = images(3, 5, 6, 6)
    net.op("Relu", net.op("Add", net.op("Relu", net.batch_norm("x", 5)), "x"))
    assert "Add" in assert_same_results(net)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("settings", [{"ceil_mode": 1}, {"ceil_mode": 1, **SAME}, {"auto_pad": "SAME_LOWER"}])
def test_pooling_beyond_the_edge(op, settings):
    net = images(2, 3, 8, 6)
    net.op(op, "x", kernel_shape=[3, 3], strides=[2, 2], **settings)
    assert op not in assert_same_results(net)


def test_average_pooling_that_counts_only_some_of_what_lies_outside_stays_standard():
    net = images(2, 3, 6, 6)
    net.op("AveragePool", "x", kernel_shape=[3, 3], strides=[2, 2], count_include_pad=1, ceil_mode=1, **SAME)
    assert "AveragePool" in assert_same_results(net)


def test_each_tied_maximum_of_a_converted_net_gets_the_whole_gradient():
    net = images(1, 1, 2, 2)
    net.feeds["x"][...] = 1
    net.op("MaxPool", "x", kernel_shape=[2, 2])
    net.nodes[0].metadata_props.add(key=metadata.SOURCE_TYPE, value="MaxPool")
    model = net.model()
    model.producer_name = "devplace"
    net.model = lambda free_batch: model
    results, operators = net.results()
    assert "PoolLargest" in operators
    assert (results["dx"] == np.random.default_rng(1).standard_normal(1).astype(np.float32)).all()


def test_padding_that_is_wider_than_the_kernel():
    net = images(2, 40, 6, 6)
    net.conv(net.conv("x", 40, 40, pads=[6, 0, 6, 4]), 40, 3, (1, 1), strides=[3, 2], **SAME)
    assert "Conv" not in assert_same_results(net)


def test_operands_that_broadcast():
    net = images(2, 5, 4, 6)
    y = net.op("PRelu", net.conv("x", 5, 5, **SAME), net.parameter(5, 1, 1))
    gate = net.op("Sigmoid", net.conv(net.op("ReduceMean", y, net.constant([-1, -2])), 5, 5, (1, 1)))
    y = net.op("Sub", net.parameter(4, 6), net.op("Mul", gate, net.op("Mul", y, net.parameter(5, 1, 1))))
    y = net.op("Clip", net.op("Add", "x", y), "", net.constant(np.float32(1)))
    y = net.op("Concat", y, net.conv(y, 5, 2, (1, 1)), axis=1)
    net.conv(net.op("Concat", y, y, axis=-2), 7, 3)
    assert_same_results(net)
    assert_same_results(net, wrt=["x"])


def test_other_operators_get_their_own_layout():
    net = images(2, 5, 6, 6)
    first = net.conv("x", 5, 6, **SAME)
    net.conv(net.op("Mul", net.op("Softmax", first, axis=2), first), 6, 2)
    assert "Softmax" in assert_same_results(net)


def test_a_convnext_block_moves_no_channels():
    net = images(2, 96, 5, 5)
    start = net.conv("x", 96, 96, (1, 1))
    y = net.op("Transpose", net.conv(start, 96, 96, group=96, **SAME), perm=[0, 2, 3, 1])
    y = net.op("LayerNormalization", y, net.parameter(96, offset=1), net.parameter(96))
    y = net.op(
        "Gelu", net.op("Add", net.op("MatMul", y, net.op("Transpose", net.parameter(192, 96))), net.parameter(192))
    )
    y = net.op("Mul", net.parameter(96), net.op("MatMul", y, net.parameter(192, 96)))
    net.op("Flatten", net.op("GlobalAveragePool", net.op("Add", start, net.op("Transpose", y, perm=[0, 3, 1, 2]))))
    assert_same_results(net)
    assert_same_results(net, wrt=["x"])
    operators = training_operators(net)
    assert operators.count("Transpose") == 3  # Of the input, and both ways of the pooled result.
    assert (operators.count("Gate"), training_operators(net, ["x"]).count("Gate")) == (2, 1)


def erf_gelu(net, number, root=2**0.5):
    return net.op(
        "Mul",
        net.op("Mul", "x", net.op("Add", net.op("Erf", net.op("Div", "x", number(root))), number(1))),
        number(0.5),
    )


def tanh_gelu(net, number):
    cubic = net.op("Add", "x", net.op("Mul", net.op("Pow", "x", number(3)), number(0.044715)))
    curve = net.op("Add", number(1), net.op("Tanh", net.op("Mul", number(math.sqrt(2 / math.pi)), cubic)))
    return net.op("Mul", net.op("Mul", "x", number(0.5)), curve)


@pytest.mark.parametrize(
    ("spelling", "is_gate"),
    [
        (erf_gelu, True),
        (tanh_gelu, True),
        (lambda net, number: erf_gelu(net, number, 1.414), False),
        (lambda net, number: net.op("Mul", "x", net.op("Sigmoid", net.op("Mul", "x", number(1.702)))), False),
    ],
)
def test_gelu_is_found_in_any_spelling_and_nothing_else_is(spelling, is_gate):
    net = images(7, 50)
    spelling(net, lambda value: net.constant(np.float32(value)))
    assert ("Gate" in assert_same_results(net)) == is_gate


def test_stop_gradient_holds_between_kernels():
    net = images(2, 5, 4, 4)
    stopped = net.op("Identity", net.conv("x", 5, 5, **SAME))
    net.nodes[-1].metadata_props.add(key=metadata.STOP_GRADIENT, value="1")
    net.conv(net.op("Add", stopped, "x"), 5, 2)
    results, _ = net.results()
    assert not results["dp0"].any()
    assert results["dp1"].all()


def test_shared_and_constant_weights():
    net = images(2, 5, 5, 5)
    kernel = net.parameter(5, 5, 3, 3)
    y = net.op("Conv", net.op("Conv", "x", kernel, **SAME), kernel, **SAME)
    y = net.op("Conv", y, net.constant(net.random.standard_normal((2, 5, 3, 3), np.float32)))
    net.op("Mul", y, net.op("ReduceSum", kernel, keepdims=0))
    assert_same_results(net)


def test_relu_passes_gradients_for_the_smallest_and_largest_numbers():
    net = images(6)
    limits = np.finfo(np.float32)
    net.feeds["x"] = np.float32([limits.smallest_normal, limits.max, 1e-20, 0, -limits.smallest_normal, -1])
    net.op("Relu", "x")
    assert_same_results(net, tolerance=0)


def test_not_a_number_reaches_the_output():
    net = images(2, 3, 4, 4)
    net.feeds["x"][0, 0, 0, 0] = np.nan
    y = net.op("MaxPool", net.op("Relu", net.batch_norm("x", 3)), kernel_shape=[2, 2])
    net.op("Gelu", y)
    results, _ = net.results(uses_batch_statistics=lambda node: False)
    assert np.isnan(results[net.output]).sum() == 1


def test_an_empty_batch_gives_gradients_of_zero():
    net = images(0, 3, 6, 6)
    y = net.conv(net.conv("x", 3, 8, bias=True), 8, 8, group=8)
    net.op("MaxPool", net.op("Relu", net.batch_norm(y, 8)), kernel_shape=[2, 2])
    results, _ = net.results(free_batch=True, uses_batch_statistics=lambda node: False)
    assert all((results[f"d{name}"] == 0).all() for name in net.parameters)


@pytest.mark.parametrize("threads", [1, 3])
def test_images_too_large_for_a_cache_and_layers_too_wide_for_a_block(threads):
    net = images(4, 16, 96, 96)
    x = net.op("Gelu", net.batch_norm(net.conv("x", 16, 64, (1, 1)), 64))
    x = net.conv(net.conv(x, 64, 64, group=64, **SAME), 64, 64, group=64, strides=[2, 2], **SAME)
    net.conv(net.conv(x, 64, 200, strides=[3, 3]), 200, 1100, (1, 1))
    assert_same_results(net, threads=threads)


@pytest.mark.parametrize("sizes", [(6, 8), (7, 8), (6, 9)])
def test_pooling_that_halves_an_image_or_leaves_its_last_line(sizes):
    net = images(2, 21, *sizes)
    net.op("MaxPool", "x", kernel_shape=[2, 2], strides=[2, 2])
    assert "PoolLargest" in assert_same_results(net)
