"""Random layers for each CPU kernel, and their comparison with the graph of standard operators.

As a script it checks the library at a path: `python -m tests.support.kernel_cases LIBRARY CASES`.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

from devplace import kernels
from tests.support.gradients import in_onnx_runtime
from tests.support.image_nets import ImageNet


def assert_same_results(net, free_batch=False, threads=1, tolerance=2e-5, **options):
    """Returns the operators of the graph that has the kernels."""
    expected, _ = net.results(tuned=False, **options)
    actual, operators = net.results(
        free_batch, runtime=partial(in_onnx_runtime, threads=threads), threads=threads, **options
    )
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert actual[name].shape == array.shape, name
        assert np.abs(actual[name] - array).max(initial=0) <= tolerance * np.abs(array).max(initial=1), name
    return operators


def _window(random, sizes, most_taps=5):
    """One that fits the image, with each of its positions over at least one pixel."""
    taps, strides = random.integers(1, most_taps + 1, 2), random.choice([1, 1, 2, 3], 2)
    dilations = random.choice([1, 1, 1, 2], 2)
    taps = np.minimum(taps, (np.array(sizes) - 1) // dilations + 1)
    pads = random.integers(0, np.tile(taps, 2))
    return taps.tolist(), {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.tolist()}


def _images(random, channels, largest=13):
    return ImageNet((random.integers(1, 5), channels, *random.integers(1, largest, 2)), np.float32)


def _channels(random):
    return int(random.choice([1, 3, 8, 16, 20, 33, 64, 70, 130]))


def convolution(random, group=1, inputs=None, outputs=None):
    net = _images(random, group * (inputs or _channels(random)))
    _, channels, *sizes = net.feeds["x"].shape
    taps, settings = _window(random, sizes, 7)
    net.conv("x", channels, group * (outputs or _channels(random)), taps, random.random() < 0.5, group, **settings)
    return net


def grouped(random):
    return convolution(random, *map(int, random.integers([2, 1, 1], [5, 20, 20])))


def depthwise(random):
    return convolution(random, _channels(random) + 1, 1, 1)


def winograd(random):
    channels, taps = int(random.choice([24, 40, 64, 150])), int(random.choice([3, 3, 5]))
    net = ImageNet((random.integers(3, 9), channels, *random.integers(8, 22, 2)), np.float32)
    outputs = int(random.choice([channels, 50, 140]))
    y = net.conv(
        "x",
        channels,
        outputs,
        (taps, taps),
        True,
        pads=[taps // 2] * 4 if outputs == channels else random.integers(0, 4, 4).tolist(),
    )
    if outputs == channels:
        net.op("Add", y, "x")
    return net


def linear(random):
    inputs, outputs = random.integers(130, 520, 2).tolist()
    net = ImageNet((*random.integers(1, 40, random.integers(1, 3)), inputs), np.float32)
    if net.feeds["x"].ndim == 2 and random.random() < 0.7:
        net.op("Gemm", "x", net.parameter(outputs, inputs), net.parameter(outputs), transB=1)
    else:
        w = (
            net.op("Transpose", net.parameter(inputs, inputs))
            if random.random() < 0.5
            else net.parameter(inputs, inputs)
        )
        net.op("Add", "x", net.op("Add", net.parameter(inputs), net.op("MatMul", "x", w)))
    return net


def pooling(random):
    net = _images(random, _channels(random))
    net.feeds["x"] = np.round(net.feeds["x"] * 2)  # Many maxima are tied.
    taps, settings = _window(random, net.feeds["x"].shape[2:], 3)
    if random.random() < 0.5:
        net.op("MaxPool", "x", kernel_shape=taps, **settings)
    else:
        net.op("AveragePool", "x", kernel_shape=taps, count_include_pad=int(random.integers(2)), **settings)
    return net


def batch_norm(random):
    channels = _channels(random)
    net = ImageNet((random.integers(4, 9), channels, *random.integers(2, 16, random.choice([0, 2, 2]))), np.float32)
    y = net.batch_norm("x", channels)
    if random.random() < 0.5:
        y = net.op("Add", net.op("Tanh", "x"), y)
    if (choice := random.random()) < 0.4:
        net.op("Relu", y)
    elif choice < 0.8:
        net.op("Clip", y, net.constant(np.float32(-0.5)), net.constant(np.float32(1)))
    return net


def rows(random):
    columns = _channels(random) + 3
    net = ImageNet((*random.integers(1, 30, random.integers(1, 3)), columns), np.float32)
    y = net.op("LayerNormalization", "x", *(net.parameter(columns, offset=1) for _ in range(random.integers(1, 3))))
    y = net.op("Mul", *[y, net.parameter(columns, offset=1)][:: random.choice([1, -1])])
    net.op(str(random.choice(["Softmax", "LogSoftmax"])), net.op("Relu", y))
    return net


def lookups(random):
    net, rows = ImageNet((1, columns := _channels(random)), np.float32), random.integers(1, 3000)
    indices = random.integers(-rows, rows, random.integers(1, 40, 2), random.choice(["int32", "int64"]))
    net.op("Gather", net.op("Add", net.parameter(rows, columns), net.op("ReduceSum", "x")), net.constant(indices))
    return net


def gates(random):
    net = ImageNet(random.integers(1, 200, 2), np.float32)
    net.feeds["x"] *= 10 ** random.uniform(-1, 1.5)
    if (kind := random.choice(["none", "tanh", "silu"])) == "silu":
        net.op("Mul", "x", net.op("Sigmoid", "x"))
    else:
        net.op("Gelu", "x", approximate=str(kind))
    return net


FAMILIES = {
    convolution: {"Convolution"},
    grouped: {"Convolution"},
    depthwise: {"Convolution"},
    winograd: {"Convolution"},
    linear: {"Linear"},
    pooling: {"PoolLargest", "PoolMean"},
    batch_norm: {"BatchNorm"},
    rows: {"LayerNormGradient", "SoftmaxGradient"},
    lookups: {"LookupGradient"},
    gates: {"Gate"},
}


def check(family, seed):
    random = np.random.default_rng(seed)
    net, on_batch = family(random), random.random() < 0.7
    wrt = [name for name in net.feeds if random.random() < 0.7] or None
    options = {"wrt": wrt, "uses_batch_statistics": lambda node: on_batch}
    assert FAMILIES[family] & assert_same_results(net, random.random() < 0.3, int(random.integers(1, 4)), **options)


if __name__ == "__main__":
    kernels.library = lambda: Path(sys.argv[1])
    for family in FAMILIES:
        for seed in range(int(sys.argv[2])):
            check(family, seed)
