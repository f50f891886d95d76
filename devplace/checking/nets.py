"""Small Caffe2 nets with random weights, which between them use the kinds of kernels that real models do."""

from typing import NamedTuple

import numpy as np

from devplace.editing import NetBuilder
from devplace.net import Model
from devplace.tensors import Array

_CLASSES, _WORDS, _LENGTH, _WIDTH = 10, 50, 12, 32


class Specimen(NamedTuple):
    model: Model
    """It takes `data` and gives `logits`."""
    batch: dict[str, Array]


def residual_net(width: int, blocks: tuple[int, ...], side: int, samples: int) -> Specimen:
    """With a width of 64 and four times two blocks, it is ResNet-18."""
    b = NetBuilder("residual", seed=0)

    def normed(x: str, name: str, channels: tuple[int, int], kernel: int, stride: int = 1) -> str:
        x = b.conv(x, name, channels, kernel, bias=False, stride=stride, pad=kernel // 2)
        return b.batch_norm(x, f"{name}_norm", channels[1])

    x = normed(b.input("data", shape=["N", 3, side, side]), "stem", (3, width), 7, 2)
    x, have = b.op("MaxPool", b.op("Relu", x), kernel=3, stride=2, pad=1), width
    for stage, count in enumerate(blocks):
        for block in range(count):
            name, want = f"block{stage}_{block}", width << stage
            y = b.op("Relu", normed(x, f"{name}_a", (have, want), 3, want // have))
            x = x if have == want else normed(x, f"{name}_short", (have, want), 1, 2)
            x, have = b.op("Relu", b.op("Add", [x, normed(y, f"{name}_b", (want, want), 3)])), want
    model = b.finish(b.fc(b.op("AveragePool", x, global_pooling=1), "logits", (have, _CLASSES)))
    return _with_batch(model, np.random.default_rng(0).standard_normal((samples, 3, side, side), np.float32))


def attention_net() -> Specimen:
    b, random = NetBuilder("attention", seed=0), np.random.default_rng(0)

    def linear(x: str, name: str) -> str:
        return b.fc(x, name, (_WIDTH, _WIDTH), axis=2)

    table = b.weight("embeddings", random.standard_normal((_WORDS, _WIDTH), np.float32))
    x = b.op("Gather", [table, b.input("data", "int32", ["N", _LENGTH])])
    scores = b.op("BatchMatMul", [linear(x, "query"), linear(x, "key")], trans_b=1)
    weights = b.op("Softmax", b.op("Scale", scores, scale=_WIDTH**-0.5), axis=2)
    mixed = b.op("Dropout", b.op("BatchMatMul", [weights, linear(x, "value")]), ratio=0.1, is_test=1)
    x = b.ops("LayerNorm", b.op("Add", [x, mixed]), ["normed", "mean", "deviation"], axis=2)[0]
    model = b.finish(b.fc(b.op("Tanh", linear(x, "hidden")), "logits", (_LENGTH * _WIDTH, _CLASSES)))
    return _with_batch(model, random.integers(_WORDS, size=(8, _LENGTH), dtype=np.int32))


def _with_batch(model: Model, data: Array) -> Specimen:
    labels = np.arange(len(data), dtype=np.int32) % _CLASSES
    return Specimen(model.with_weights(model.weights), {"data": data, "label": labels})
