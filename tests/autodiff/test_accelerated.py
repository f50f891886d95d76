"""The forms of gradients for accelerators agree with the plain ones, on the CPU and on WebGPU."""

import math

import numpy as np
import onnx_ir as ir
import pytest

from devplace.autodiff import GRADIENT_RULES, differentiate
from devplace.runtime.ort import Program
from tests.support.gradients import in_onnx_runtime
from tests.support.image_nets import ImageNet, residual_net
from tests.support.webgpu import use_webgpu


def assert_same(net, runtime=in_onnx_runtime, **options):
    expected, _ = net.results(tuned=False, **options)
    results, _ = net.results(tuned=False, for_accelerator=True, runtime=runtime, **options)
    assert results.keys() == expected.keys()
    for name, array in expected.items():
        slack = 2e-5 * max(np.abs(array).max(), 1)
        np.testing.assert_allclose(results[name], array, rtol=1e-4, atol=slack, err_msg=name, strict=True)


def random_windows(random, rank):
    """The spatial sizes of an input, a kernel, and the attributes of windows that fit it."""
    kernel, strides, dilations = (random.integers(1, most + 1, rank) for most in (3, 3, 2))
    pads = random.integers(0, np.tile(kernel, 2))
    sizes = (kernel - 1) * dilations + random.integers(1, 7, rank)
    attributes = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.tolist()}
    return sizes.tolist(), kernel.tolist(), attributes


@pytest.mark.parametrize("seed", range(60))
def test_convolutions_of_any_geometry(seed):
    random = np.random.default_rng(seed)
    sizes, kernel, attributes = random_windows(random, [2, 2, 2, 1, 3][seed % 5])
    group, inputs, outputs = [(1, 2, 3), (1, 12, 16), (4, 1, 1), (3, 1, 2), (2, 8, 8), (3, 1, 1)][seed % 6]
    net = ImageNet((3, group * inputs, *sizes), np.float32)
    net.conv("x", group * inputs, group * outputs, kernel, bias=True, group=group, **attributes)
    assert_same(net, free_batch=seed % 4 == 0)


def test_a_large_layer_takes_its_taps_in_turns():
    net = ImageNet((1, 8, 130, 130), np.float32)
    net.conv("x", 8, 2, (5, 5), pads=[2] * 4)
    assert_same(net)
    model = differentiate(net.model(), net.output, {"p0": "dw"}, for_accelerator=True)
    assert [node.op_type for node in model.graph].count("MatMul") == 2


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_pools_of_any_geometry_and_with_ties(op_type, seed):
    random = np.random.default_rng(seed)
    sizes, kernel, attributes = random_windows(random, [2, 2, 1][seed % 3])
    del attributes["dilations"]
    net = ImageNet((2, 3, *sizes), np.float32)
    net.feeds["x"] = net.feeds["x"].round()
    if seed < 2:
        kernel, attributes = sizes, {}
    net.op(op_type, "x", kernel_shape=kernel, **attributes)
    assert_same(net, free_batch=seed % 2 == 0)


@pytest.mark.parametrize("shape", [(5, 3), (4, 3, 5), (3, 4, 5, 2), (2, 3, 2, 2, 2), (1, 2, 3, 3)])
@pytest.mark.parametrize("free_batch", [False, True])
def test_batch_norm(shape, free_batch):
    net = ImageNet(shape, np.float32)
    net.batch_norm("x", shape[1])
    assert_same(net, free_batch=free_batch)


def test_batch_norm_keeps_its_precision_far_from_zero():
    net = ImageNet((6, 5, 4, 3), np.float32)
    net.feeds["x"] += np.float32(1000)
    net.batch_norm("x", 5)
    results, _ = net.results(tuned=False, for_accelerator=True)
    np.testing.assert_allclose(results["c1_batch"], net.feeds["x"].var((0, 2, 3), np.float64, ddof=1), rtol=1e-4)


@pytest.mark.parametrize(("shape", "axis"), [((4, 6), -1), ((2, 3, 5), 2), ((2, 3, 5), 1)])
def test_layer_norm(shape, axis):
    net = ImageNet(shape, np.float32)
    net.op("LayerNormalization", "x", net.parameter(*shape[axis:], offset=1), net.parameter(*shape[axis:]), axis=axis)
    assert_same(net, free_batch=True)


def test_gelu_as_pytorch_spells_it_out():
    net = ImageNet((4, 50), np.float32)
    net.feeds["x"] *= 3
    root, one, half = (net.constant(np.float32(number)) for number in (math.sqrt(2), 1, 0.5))
    net.op("Mul", net.op("Mul", "x", net.op("Add", net.op("Erf", net.op("Div", "x", root)), one)), half)
    assert_same(net)
    assert net.results(tuned=False, for_accelerator=True)[1] <= {"Gelu", "Identity"}
    net.op("Gelu", net.output)
    assert_same(net)


@pytest.mark.parametrize("device", [lambda: "cpu", use_webgpu], ids=["cpu", "webgpu"])
def test_a_whole_net(device):
    def runtime(proto):
        program = Program.of(ir.from_proto(proto), device())
        return lambda feeds: program.run({name: feeds[name] for name in program.inputs})

    assert_same(residual_net(), runtime)


def test_a_rule_of_the_user_is_not_displaced(monkeypatch):
    def twice(step, x, **attributes):
        return [x * 2]

    own = GRADIENT_RULES.get
    monkeypatch.setattr(GRADIENT_RULES, "get", lambda name: twice if name == "MaxPool" else own(name))
    net = ImageNet((1, 1, 4, 4), np.float32)
    net.op("MaxPool", "x", kernel_shape=[2, 2])
    results, _ = net.results(tuned=False, for_accelerator=True)
    np.testing.assert_array_equal(results["dx"], net.feeds["x"] * 2)
