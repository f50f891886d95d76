"""The Detectron operators that Caffe2 runs only on CUDA, against their definitions in plain NumPy."""

import itertools
import math

import numpy as np
import pytest

from devplace import Op, to_onnx
from tests.support.small_models import model_of
from tests.support.stock_onnxruntime import run_stock

ROIS = np.array([[0, 1, 3, 13, 11], [1, -5, -2.5, 6.5, 30], [1, 9, 9, 9, 9], [0, 40, 2, 50, 8], [0, 8, 8, 3, 3]], "f")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def check(op_type, inputs, expected, **args):
    """With fixed sizes, and with free ones."""
    feeds = {f"in{index}": array for index, array in enumerate(inputs)}
    outputs = [f"out{index}" for index in range(len(expected))]
    model = model_of(Op.make(op_type, list(feeds), outputs, **args))
    for is_free in (False, True):
        specs = {name: (x.dtype, [None] * x.ndim if is_free else x.shape) for name, x in feeds.items()}
        for got, want in zip(run_stock(to_onnx(model, specs, outputs), feeds).values(), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)


def rounded(number):
    return int(math.copysign(math.floor(abs(number) + 0.5), number))


def pixels(start, length, part, parts, size):
    """Those that one of the equal parts of a stretch touches."""
    first, after = math.floor(start + length * part / parts), math.ceil(start + length * (part + 1) / parts)
    return [pixel for pixel in range(size) if first <= pixel < after]


@pytest.mark.parametrize("count", [len(ROIS), 0])
def test_roi_pool_f_takes_the_maximum_of_each_bin(count):
    x = normal(2, 3, 7, 8)
    y, places = np.zeros((count, 3, 2, 4), np.float32), np.full((count, 3, 2, 4), -1, np.int32)
    for index in np.ndindex(y.shape):
        roi, channel, row, column = index
        x1, y1, x2, y2 = (rounded(corner * 0.5) for corner in ROIS[roi, 1:])
        rows, columns = pixels(y1, max(y2 - y1 + 1, 1), row, 2, 7), pixels(x1, max(x2 - x1 + 1, 1), column, 4, 8)
        if cells := [(x[int(ROIS[roi, 0]), channel, i, j], i * 8 + j) for i, j in itertools.product(rows, columns)]:
            y[index], places[index] = max(cells)
    check("RoIPoolF", [x, ROIS[:count]], [y, places], pooled_h=2, pooled_w=4, spatial_scale=0.5)


@pytest.mark.parametrize("count", [len(ROIS), 0])
def test_ps_roi_pool_averages_each_bin_in_its_own_channel(count):
    x = normal(2, 12, 7, 8)
    y, channels = np.zeros((count, 3, 2, 2), np.float32), np.zeros((count, 3, 2, 2), np.int32)
    for index in np.ndindex(y.shape):
        roi, group, row, column = index
        x1, y1, x2, y2 = (np.array([rounded(corner) for corner in ROIS[roi, 1:]]) + np.array([0, 0, 1, 1])) * 0.5
        rows, columns = pixels(y1, max(y2 - y1, 0.1), row, 2, 7), pixels(x1, max(x2 - x1, 0.1), column, 2, 8)
        channels[index] = group * 4 + row * 2 + column
        if rows and columns:
            y[index] = x[int(ROIS[roi, 0]), channels[index]][np.ix_(rows, columns)].mean()
    check("PSRoIPool", [x, ROIS[:count]], [y, channels], group_size=2, output_dim=3, spatial_scale=0.5)


@pytest.mark.parametrize("like", [(2, 3, 4, 5), (2, 4, 5)])
def test_spatial_narrow_as_keeps_the_top_left(like):
    x = normal(2, 3, 6, 7)
    check("SpatialNarrowAs", [x, normal(*like)], [x[:, :, :4, :5]])


def test_group_spatial_softmax_normalises_each_anchor():
    x = normal(2, 6, 3, 4)
    groups = [powers / powers.sum(1, keepdims=True) for powers in np.split(np.exp(x), 2, axis=1)]
    check("GroupSpatialSoftmax", [x], [np.concatenate(groups, 1)], num_classes=3)


def test_sample_as_keeps_the_foreground():
    x = normal(4, 2, 3)
    check("SampleAs", [x, np.array([3, 0, -1, 1], np.int32)], [x[[0, 3]]])


def test_smooth_l1_loss_is_a_weighted_mean_over_the_batch():
    x, target, inner, outer = (normal(3, 8, seed=seed) for seed in range(4))
    errors = np.abs((x - target) * inner)
    quadratic = np.minimum(errors, 0.5)
    loss = 2 * np.sum(outer * (quadratic**2 / (2 * 0.5) + errors - quadratic)) / 3
    check("SmoothL1Loss", [x, target, inner, outer], [np.array(loss, np.float32)], beta=0.5, scale=2.0)
