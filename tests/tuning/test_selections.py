"""A Gather of one position moves before the layers that keep positions apart, and no further."""

import numpy as np
import pytest

from devplace.graph import metadata
from devplace.tuning import rewrite_for_training
from tests.support.image_nets import ImageNet
from tests.support.kernel_cases import assert_same_results


def block(net, x, norm):
    hidden = net.op("Tanh", net.op("Add", net.op("MatMul", x, net.parameter(6, 8)), net.parameter(8)))
    masked = net.op("Mul", net.op("MatMul", hidden, net.parameter(8, 6)), net.parameter(5, 6))
    return norm(net, net.op("Add", masked, x))


def layer_norm(net, x, axis=-1):
    return net.op("LayerNormalization", x, net.parameter(*(3, 5, 6)[axis:]), axis=axis)


def centred(net, x, axis=-1):
    return net.op("Sub", x, net.op("ReduceMean", x, net.constant(np.int64([axis]))))


def positions_of_products(net):
    """Checks the values and the gradients too."""
    assert_same_results(net)
    assert_same_results(net, free_batch=True)
    graph = rewrite_for_training(net.model(), net.parameters).model.graph
    return [node.outputs[0].shape[1] for node in graph if node.op_type == "MatMul"]


@pytest.mark.parametrize("norm", [layer_norm, centred])
@pytest.mark.parametrize(("index", "positions"), [(0, 1), (-1, 1), ([0], 1), (2, 5), ([0, 1], 5)])
def test_only_an_end_is_computed_alone(norm, index, positions):
    net = ImageNet((3, 5, 6), np.float32)
    net.op("Gather", block(net, "x", norm), net.constant(np.int64(index)), axis=1)
    assert positions_of_products(net) == [positions] * 2


@pytest.mark.parametrize(
    "mixing",
    [
        lambda net, x: layer_norm(net, x, 1),
        lambda net, x: centred(net, x, 1),
        lambda net, x: net.op("Softmax", x, axis=1),
        lambda net, x: net.op("MatMul", net.parameter(5, 5), x),
    ],
)
def test_a_layer_that_mixes_positions_gets_them_all(mixing):
    net = ImageNet((3, 5, 6), np.float32)
    net.op("Gather", block(net, block(net, "x", mixing), layer_norm), net.constant(np.int64(0)), axis=1)
    positions = positions_of_products(net)
    assert set(positions[:-2]) == {5}
    assert positions[-2:] == [1, 1]


def test_a_second_reader_gets_all_positions():
    net = ImageNet((3, 5, 6), np.float32)
    y = block(net, "x", layer_norm)
    net.op("Add", net.op("Gather", y, net.constant(np.int64([0])), axis=1), y)
    assert positions_of_products(net) == [5, 5]


def test_one_feature_is_not_taken_for_a_position():
    net = ImageNet((3, 5, 6), np.float32)
    net.op("Gather", block(net, "x", lambda net, x: x), net.constant(np.int64(0)), axis=2)
    assert positions_of_products(net) == [5, 5]


def test_a_stopped_gradient_stays_stopped_on_its_own_path():
    net = ImageNet((3, 5, 6), np.float32)
    stopped = net.op("Identity", "x")
    net.nodes[-1].metadata_props.add(key=metadata.STOP_GRADIENT, value="1")
    y = net.op("MatMul", net.op("Mul", stopped, "x"), net.parameter(6, 4))
    net.op("Gather", y, net.constant(np.int64(0)), axis=1)
    assert positions_of_products(net) == [1]
