"""Losses, distances and accuracy."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.rules import rule
from devplace.graph import Value

SMALLEST_PROBABILITY = 1e-20


def rows(x: Value) -> Value:
    """A matrix with one row for each index of the first axis. A scalar is one row."""
    return x.flatten(1) if x.rank else x.reshape([1, 1])


def _at_labels(scores: Value, labels: Value) -> Value:
    return scores.g.op("GatherElements", scores, labels.ravel().unsqueeze(1), axis=1).squeeze(1)


@rule("LabelCrossEntropy")
def label_cross_entropy(op: OpContext, probabilities: Value, labels: Value) -> Value:
    chosen = _at_labels(probabilities.flatten(int(probabilities.rank > 1)), labels)
    return -op.g.op("Log", op.g.op("Max", chosen, SMALLEST_PROBABILITY))


@rule("SoftmaxWithLoss", ignores=["only_loss", "order"])
def softmax_with_loss(
    op: OpContext,
    x: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    axis: int = 1,
    scale: float = 1.0,
    label_prob: bool = False,
    average_by_batch_size: bool = False,
) -> Sequence[Value]:
    g, logits = op.g, x.flatten(x.axis(axis))
    probabilities = g.op("Softmax", logits, axis=1)
    if label_prob:
        logarithms = g.op("Log", g.op("Max", probabilities, SMALLEST_PROBABILITY))
        losses = -(logarithms * labels.reshape_like(logits)).sum([1])
    else:
        losses = -_at_labels(g.op("LogSoftmax", logits, axis=1), labels)
    if weights is None:
        return probabilities.reshape_like(x), losses.reduce("Mean") * scale
    total = weights.sum()
    count = g.scalar(logits.dim(0), x.dtype) if average_by_batch_size else total
    # With no weight at all, the loss is 0.
    is_weighted = ~total.equal(0)
    loss = (losses * weights.ravel()).sum() * is_weighted.cast(x.dtype) / g.where(is_weighted, count, 1)
    return probabilities.reshape_like(x), loss * scale


@rule("SigmoidCrossEntropyWithLogits")
def sigmoid_cross_entropy(
    op: OpContext, logits: Value, targets: Value, *, log_D_trick: bool = False, unjoined_lr_loss: bool = False
) -> Value:
    partition = op.g.op("Softplus", logits)
    if unjoined_lr_loss:
        losses = (1 - targets) * partition - logits * targets
    elif log_D_trick:
        losses = (targets * 2 - 1) * (partition - logits)
    else:
        losses = partition - logits * targets
    return losses.reduce("Mean", [-1] if losses.rank else [])


@rule("Accuracy")
def accuracy(op: OpContext, scores: Value, labels: Value, *, top_k: int = 1) -> Value:
    own = _at_labels(scores, labels).unsqueeze(1)
    is_earlier = op.g.range(scores.dim(1), labels.dtype) < labels.ravel().unsqueeze(1)
    ahead = ((scores > own) | (scores.equal(own) & is_earlier)).cast(np.int32).sum([1])
    return (ahead < top_k).cast(np.float32).reduce("Mean")


@rule("DotProduct")
def dot_product(op: OpContext, x: Value, y: Value) -> Value:
    return rows(x * y).sum([1])


@rule("SquaredL2Distance")
def squared_distance(op: OpContext, x: Value, y: Value) -> Value:
    difference = x - y
    return dot_product(op, difference, difference) * 0.5


@rule("CosineSimilarity")
def cosine_similarity(op: OpContext, x: Value, y: Value) -> Value:
    x_square, y_square = (op.g.op("Max", dot_product(op, side, side), 1e-12) for side in (x, y))
    return dot_product(op, x, y) / op.g.op("Sqrt", x_square * y_square)
