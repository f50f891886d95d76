"""The norms, activations and products that ONNX Runtime's optimizers fuse."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from devplace.errors import GraphError
from devplace.graph.definitions.table import Outputs, definition
from devplace.graph.value import Value

_TINY_EPSILON = 1e-12


@definition("SimplifiedLayerNormalization", "com.microsoft.SimplifiedLayerNormalization")
def root_mean_square_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    wide = x.cast(np.float64 if x.dtype == np.float64 else np.float32)
    inverse = 1 / x.g.op("Sqrt", (wide * wide).reduce("Mean", range(x.axis(axis), x.rank), keepdims=True) + epsilon)
    return [(wide * inverse).cast(scale.dtype) * scale, inverse]


@definition("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = _TINY_EPSILON,
) -> Outputs:
    total = _plus(x + skip, bias)
    return [x.g.op("LayerNormalization", total, scale, shift, epsilon=epsilon), None, None, total]


@definition("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_root_mean_square_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = _TINY_EPSILON
) -> Outputs:
    total = _plus(x + skip, bias)
    return [root_mean_square_norm(total, scale, epsilon=epsilon)[0], None, None, total]


@definition("com.microsoft.EmbedLayerNormalization")
def embed_and_norm(
    words: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = _TINY_EPSILON,
    mask_index_type: int = 1,
) -> Outputs:
    g = words.g
    total = word_table.gather(words) + position_table.gather(g.range(words.dim(1)) if positions is None else positions)
    total = total if segments is None or segment_table is None else total + segment_table.gather(segments)
    lengths = g.full(words.dims[:1], 0, np.int32) if mask is None else mask.sum([1])
    return [g.op("LayerNormalization", total, scale, shift, epsilon=epsilon), lengths, total]


@definition("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(x: Value, bias: Value | None = None) -> Outputs:
    return [x.g.op("Gelu", _plus(x, bias))]


@definition("com.microsoft.FastGelu")
def approximate_gelu(x: Value, bias: Value | None = None) -> Outputs:
    return [x.g.op("Gelu", _plus(x, bias), approximate="tanh")]


@definition("com.microsoft.QuickGelu")
def sigmoid_gelu(x: Value, *, alpha: float = 1.702) -> Outputs:
    return [x * x.g.op("Sigmoid", x * alpha)]


@definition("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def transposing_product(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Outputs:
    def arranged(x: Value, moves_batch: int, swaps: int) -> Value:
        x = x.move_axis(0, -2) if moves_batch else x
        return x.move_axis(-1, -2) if swaps and x.rank > 1 else x

    return [arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB) * alpha]


@definition("com.microsoft.FusedGemm")
def activated_gemm(
    *operands: Value,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **settings: Any,
) -> Outputs:
    g = operands[0].g
    return [g.op(activation, g.op("Gemm", *operands, **settings), alpha=activation_alpha, beta=activation_beta)]


@definition("com.microsoft.FusedConv")
def activated_convolution(
    x: Value,
    w: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Outputs:
    y = _plus(x.g.op("Conv", x, w, bias, **geometry), skip)
    if activation == "Clip":
        return [x.g.op("Clip", y, *activation_params)]
    if len(activation_params) > 2:
        raise GraphError(f"its activation {activation!r} has too many parameters")
    return [x.g.op(activation, y, **dict(zip(("alpha", "beta"), activation_params, strict=False)))]


def _plus(x: Value, other: Value | None) -> Value:
    return x if other is None else x + other
