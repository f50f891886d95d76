"""Batch norm on batch statistics, parameter layouts, and what the rewrite must leave alone."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx import helper

from devplace.autodiff import differentiate
from devplace.errors import GraphError
from devplace.graph import metadata
from devplace.tuning import rewrite_for_training
from tests.support.gradients import finite_difference, in_any_runtime, in_onnx_runtime, model_of
from tests.support.image_nets import ImageNet

EPSILON = 2**-10


def normalised_net(shape=(6, 5, 4, 3), dtype=np.float64):
    """The convolution changes nothing, and in float32 it puts the channels last."""
    net = ImageNet(shape, dtype)
    channels = shape[1]
    net.batch_norm(net.op("Conv", "x", net.constant(np.eye(channels, dtype=dtype)[:, :, None, None])), channels)
    return net


def normalised(feeds):
    x = feeds["x"].astype(np.float64).swapaxes(1, -1)
    axes = tuple(range(x.ndim - 1))
    return ((x - x.mean(axes)) / np.sqrt(x.var(axes) + EPSILON) * feeds["p0"] + feeds["p1"]).swapaxes(1, -1)


def test_batch_norm_follows_its_formula_and_finite_differences():
    net = normalised_net()
    results, _ = net.results()
    np.testing.assert_allclose(results[net.output], normalised(net.feeds), atol=1e-12)
    seed, random = np.random.default_rng(1).standard_normal(net.feeds["x"].shape), np.random.default_rng(2)
    for name, array in net.feeds.items():
        direction = random.standard_normal(array.shape)
        slope = finite_difference(lambda feeds: np.sum(normalised(feeds) * seed), net.feeds, name, direction, 1e-6)
        assert np.sum(results[f"d{name}"] * direction) == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize("tuned", [False, True])
def test_statistics_come_out_and_keep_their_precision_far_from_zero(tuned):
    net = normalised_net(dtype=np.float32)
    x = net.feeds["x"] = net.feeds["x"] + np.float32(1000)
    graph = rewrite_for_training(net.model(), net.parameters, tuned=tuned)
    [statistics] = graph.statistics
    assert (statistics.running_mean, statistics.running_variance, statistics.momentum) == ("c1", "c2", 0.75)
    results = in_onnx_runtime(ir.to_proto(graph.model))(net.feeds)
    np.testing.assert_allclose(results[statistics.mean], x.mean((0, 2, 3), np.float64), rtol=1e-6)
    np.testing.assert_allclose(results[statistics.variance], x.var((0, 2, 3), np.float64, ddof=1), rtol=1e-4)


@pytest.mark.parametrize("shape", [(7, 3), (2, 3, 4), (2, 3, 2, 2, 2)])
def test_batch_norm_of_any_rank(shape):
    net = ImageNet(shape)
    net.batch_norm("x", 3)
    np.testing.assert_allclose(net.results(free_batch=True)[0][net.output], normalised(net.feeds), atol=1e-12)


def test_half_precision_is_summed_in_single():
    net = ImageNet((400, 2, 200), np.float16)
    net.batch_norm("x", 2)
    graph = rewrite_for_training(net.model(), net.parameters)
    y = in_onnx_runtime(ir.to_proto(graph.model))(net.feeds)[net.output]
    np.testing.assert_allclose(y, normalised(net.feeds), atol=5e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-4)])
def test_ranks_that_add_up_the_tagged_sums_get_the_gradients_of_the_whole_batch(dtype, tolerance):
    net = normalised_net(dtype=dtype)
    expected, _ = net.results(tuned=False)
    graph = rewrite_for_training(net.model(free_batch=True), net.parameters, synchronised=True)
    model = differentiate(graph.model, net.output, {name: f"d{name}" for name in net.feeds}, seed="seed")
    cuts = {}
    for node in [node for node in model.graph if metadata.GLOBAL_SUM in node.metadata_props]:
        total = ir.val(f"total{len(cuts)}", type=node.inputs[0].type, shape=node.inputs[0].shape)
        cuts[total.name] = node.inputs[0]
        model.graph.inputs.append(total)
        model.graph.outputs.append(node.inputs[0])
        node.replace_input_with(0, total)
    assert len(cuts) == 4
    run = in_any_runtime(ir.to_proto(model))

    seed = np.random.default_rng(1).standard_normal(net.feeds["x"].shape).astype(dtype)
    totals = {name: np.ones(term.shape.numpy(), dtype) for name, term in cuts.items()}
    for _ in range(4):  # The mean, the variance, both of their gradients, and the results.
        shares = (slice(0, 1), slice(1, 6))
        ranks = [run({**net.feeds, **totals, "x": net.feeds["x"][share], "seed": seed[share]}) for share in shares]
        totals = {name: sum(rank[term.name] for rank in ranks) for name, term in cuts.items()}
    for name in (net.output, "dx"):
        np.testing.assert_allclose(np.concatenate([rank[name] for rank in ranks]), expected[name], atol=tolerance)
    for name in ("dp0", "dp1"):
        np.testing.assert_allclose(sum(rank[name] for rank in ranks), expected[name], atol=tolerance)
    np.testing.assert_allclose(
        ranks[0][graph.statistics[0].variance], expected[graph.statistics[0].variance], tolerance
    )


def test_a_node_in_training_mode_can_be_frozen_unless_its_statistics_are_read():
    node = helper.make_node("BatchNormalization", [*"xsbmv"], ["y", "m2", "v2"], training_mode=1, epsilon=0.0)
    constants = {name: np.float32([value]) for name, value in zip("sbmv", (3, 1, 2, 4), strict=True)}

    def frozen(outputs):
        model = ir.from_proto(model_of([node], {"x": (np.float32, [2, 1])}, outputs, constants))
        return ir.to_proto(rewrite_for_training(model, [], uses_batch_statistics=lambda node: False).model)

    assert in_onnx_runtime(frozen(["y"]))({"x": np.float32([[2], [4]])})["y"].tolist() == [[1], [4]]
    with pytest.raises(GraphError, match="reads the running statistics"):
        frozen(["y", "m2"])


def two_layers(batch):
    net = ImageNet((batch, 3, 8, 8), np.float32)
    net.op("Relu", net.batch_norm(net.conv(net.conv("x", 3, 6, bias=True), 6, 7, pads=[1, 1, 1, 1]), 7))
    return net


def test_layouts_do_not_depend_on_the_batch_and_convert_both_ways(with_kernels):
    graphs = [rewrite_for_training(net.model(), net.parameters) for net in map(two_layers, (1, 100))]
    assert graphs[0].layouts == graphs[1].layouts
    assert list(graphs[0].layouts) == ["p0", "p2"]
    stored, layout = two_layers(1).feeds["p2"], graphs[0].layouts["p2"]
    assert layout.to_tuned(stored).shape == (3, 3, 6, 7)
    np.testing.assert_array_equal(layout.to_stored(layout.to_tuned(stored)), stored)


def test_the_given_model_is_unchanged_and_the_result_is_repeatable():
    net = two_layers(2)
    model = net.model()
    before = ir.to_proto(model)
    first, second = (ir.to_proto(rewrite_for_training(model, net.parameters).model) for _ in range(2))
    assert ir.to_proto(model) == before
    assert first == second


def test_new_nodes_name_their_source():
    net = two_layers(2)
    for node in net.nodes:
        node.metadata_props.add(key=metadata.SOURCE_TYPE, value=node.op_type)
    model = rewrite_for_training(net.model(), net.parameters).model
    sources = {node.metadata_props.get(metadata.SOURCE_TYPE) for node in model.graph.all_nodes()}
    assert {"Conv", "BatchNormalization"} <= sources <= {"Conv", "BatchNormalization", "Relu"}


def test_dynamic_image_sizes_get_the_kernel_and_other_ranks_keep_their_convolutions(with_kernels):
    for shape, kernel, expected in (([2, 5, "H", "W"], [5, 5, 3, 3], "Convolution"), ([2, 5, 9], [5, 5, 3], "Conv")):
        specs = {"x": (np.float32, shape), "w": (np.float32, kernel)}
        graph = rewrite_for_training(ir.from_proto(model_of([helper.make_node("Conv", "xw", "y")], specs, "y")), ["w"])
        assert expected in [node.op_type for node in graph.model.graph]
