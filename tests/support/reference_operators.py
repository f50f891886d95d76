"""Operators that `onnx.reference` computes in float32 or gets wrong with groups or uneven pads."""

import math

import numpy as np
from onnx.reference.op_run import OpRun

from devplace.graph.windows import sliding_windows

erf = np.vectorize(math.erf, otypes=[np.float64])


class Erf(OpRun):
    def _run(self, x):
        return (erf(x),)


class Gelu(OpRun):
    def _run(self, x, approximate):
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        return (x * (1 + (np.tanh(inner) if approximate == "tanh" else erf(x / math.sqrt(2)))) / 2,)


class ConvTranspose(OpRun):
    def _run(self, x, w, bias=None, *, auto_pad, dilations, group, output_padding, pads, strides, **unused):
        rank = x.ndim - 2
        strides, dilations = (np.array(given or [1] * rank) for given in (strides, dilations))
        reach = (np.array(x.shape[2:]) - 1) * strides + 1
        full = reach + (np.array(w.shape[2:]) - 1) * dilations + np.array(output_padding or 0)
        y = np.zeros((len(x), group, w.shape[1], *full), x.dtype)
        x, w = x.reshape(len(x), group, -1, *x.shape[2:]), w.reshape(group, -1, *w.shape[1:])
        for tap in np.ndindex(w.shape[3:]):
            places = map(slice, tap * dilations, tap * dilations + reach, strides)
            y[..., *places] += np.einsum("ngc...,gck->ngk...", x, w[..., *tap])
        before, after = np.reshape(pads or [0] * 2 * rank, (2, rank))
        if auto_pad == "SAME_UPPER":
            total = full - x.shape[3:] * strides
            before, after = total // 2, total - total // 2
        y = y.reshape(len(y), -1, *full)[..., *map(slice, before, full - after)]
        return (y if bias is None else y + bias.reshape(-1, *[1] * rank),)


class MaxPool(OpRun):
    def _run(self, x, *, kernel_shape, ceil_mode, storage_order, **geometry):
        for axis, window in enumerate(sliding_windows(x.shape[2:], kernel_shape, **geometry), 2):
            size = x.shape[axis]
            steps = (size + window.before + window.after - window.span) / window.stride
            starts = np.arange((math.ceil if ceil_mode else math.floor)(steps) + 1) * window.stride - window.before
            taps = [[tap for tap in range(at, at + window.span, window.dilation) if 0 <= tap < size] for at in starts]
            x = np.stack([x.take(inside, axis).max(axis) for inside in taps], axis)
        return (x,)


OPERATORS = [ConvTranspose, Erf, Gelu, MaxPool]
