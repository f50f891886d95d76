"""Losses, distances and accuracy."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.segments import combine_segments, lengths_of
from devplace.export.rules import rule
from devplace.graph import Value

SMALLEST_PROBABILITY = 1e-20


def rows(x: Value) -> Value:
    """A matrix with one row for each index of the first axis. A scalar is one row."""
    return x.flatten(1) if x.rank else x.reshape([1, 1])


def _at_labels(scores: Value, labels: Value) -> Value:
    return scores.g.op("GatherElements", scores, labels.ravel().unsqueeze(1), axis=1).squeeze(1)


def _clamped_log(probabilities: Value) -> Value:
    return probabilities.g.op("Log", probabilities.g.op("Max", probabilities, SMALLEST_PROBABILITY))


@rule("LabelCrossEntropy")
def label_cross_entropy(op: OpContext, probabilities: Value, labels: Value) -> Value:
    chosen = _at_labels(probabilities.flatten(int(probabilities.rank > 1)), labels)
    return -_clamped_log(chosen)


@rule("CrossEntropy")
def cross_entropy(op: OpContext, probabilities: Value, targets: Value) -> Value:
    terms = _clamped_log(probabilities) * targets.reshape_like(probabilities)
    return -terms.flatten(int(terms.rank > 1)).sum([1])


@rule("MakeTwoClass")
def two_classes(op: OpContext, x: Value) -> Value:
    column = x.unsqueeze(x.rank)
    return op.g.concat([1 - column, column], x.rank)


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
        losses = -(_clamped_log(probabilities) * labels.reshape_like(logits)).sum([1])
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


@rule(
    "SpatialSoftmaxWithLoss", ignores=["scale", "only_loss", "order"], note="ignores scale, as Caffe2 does on the CPU"
)
def spatial_softmax_with_loss(op: OpContext, x: Value, labels: Value, weights: Value | None = None) -> Sequence[Value]:
    g = op.g
    probabilities = g.op("Softmax", x, axis=1)
    chosen = g.op("GatherElements", probabilities, labels.unsqueeze(1), axis=1).squeeze(1)
    counted = (labels >= 0).cast(x.dtype)  # The label -1 leaves a pixel out.
    counted = counted if weights is None else counted * weights.reshape_like(labels)
    total = counted.sum()
    loss = -(_clamped_log(chosen) * counted).sum() / g.where(total.equal(0), 1, total)
    return probabilities, g.where(total.equal(0), 0, loss)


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


@rule("WeightedSigmoidCrossEntropyWithLogits")
def weighted_sigmoid_cross_entropy(op: OpContext, logits: Value, targets: Value, weights: Value) -> Value:
    losses = (op.g.op("Softplus", logits) - logits * targets) * weights
    return losses.reduce("Mean", [-1] if losses.rank else [])


@rule("BernoulliJSD")
def jensen_shannon(op: OpContext, predicted: Value, target: Value) -> Value:
    def entropy(p: Value) -> Value:
        is_certain = (p < SMALLEST_PROBABILITY) | (p >= 1)
        return op.g.where(is_certain, 0, -p * _clamped_log(p) - (1 - p) * _clamped_log(1 - p))

    target = target.reshape_like(predicted)
    return entropy((predicted + target) / 2) - (entropy(predicted) + entropy(target)) / 2


@rule("CosineEmbeddingCriterion")
def cosine_embedding(op: OpContext, similarity: Value, labels: Value, *, margin: float = 0.0) -> Value:
    return op.g.where(labels.reshape_like(similarity).equal(1), 1 - similarity, op.g.op("Relu", similarity - margin))


@rule("MarginRankingCriterion")
def margin_ranking(op: OpContext, first: Value, second: Value, labels: Value, *, margin: float = 1.0) -> Value:
    lead = first - second.reshape_like(first)
    return op.g.op("Relu", margin - labels.reshape_like(first).cast(first.dtype) * lead)


@rule("Perplexity")
def perplexity(op: OpContext, probabilities: Value) -> Value:
    firsts = probabilities.ravel().slice(0, 0, probabilities.dim(0)) if probabilities.rank > 1 else probabilities
    count = op.g.op("Max", op.g.scalar(firsts.dim(0), firsts.dtype), 1)
    return op.g.op("Exp", -op.g.op("Log", firsts).sum() / count)


@rule("MultiClassAccuracy")
def accuracy_by_class(op: OpContext, scores: Value, labels: Value) -> Sequence[Value]:
    g, labels = op.g, labels.cast(np.int64)
    is_right = g.op("ArgMax", scores, axis=1, keepdims=0).equal(labels)
    right = combine_segments(is_right.cast(np.float32), labels, scores.dim(1))
    amounts = lengths_of(labels, scores.dim(1))
    return right / g.op("Max", amounts, 1).cast(np.float32), amounts


@rule("Accuracy")
def accuracy(op: OpContext, scores: Value, labels: Value, *, top_k: int = 1) -> Value:
    own = _at_labels(scores, labels).unsqueeze(1)
    is_earlier = op.g.range(scores.dim(1), labels.dtype) < labels.ravel().unsqueeze(1)
    ahead = ((scores > own) | (scores.equal(own) & is_earlier)).cast(np.int32).sum([1])
    return (ahead < top_k).cast(np.float32).reduce("Mean")


@rule("DotProduct")
def dot_product(op: OpContext, x: Value, y: Value) -> Value:
    return rows(x * y).sum([1])


@rule("DotProductWithPadding")
def padded_dot_product(op: OpContext, x: Value, y: Value, *, pad_value: float = 0.0, replicate: bool = False) -> Value:
    g, x, y = op.g, rows(x), rows(y)
    columns = g.range(g.op("Max", g.scalar(x.dim(1)), g.scalar(y.dim(1))))

    def widened(side: Value) -> Value:
        if replicate:
            return side.gather(columns % side.dim(1), 1)
        return g.op("Pad", side, g.sizes([0, 0, 0, columns.dim(0) - side.dim(1)]), pad_value)

    return dot_product(op, widened(x), widened(y))


@rule("L1Distance")
def absolute_distance(op: OpContext, x: Value, y: Value) -> Value:
    return rows(op.g.op("Abs", x - y)).sum([1])


@rule("SquaredL2Distance")
def squared_distance(op: OpContext, x: Value, y: Value) -> Value:
    difference = x - y
    return dot_product(op, difference, difference) * 0.5


@rule("CosineSimilarity")
def cosine_similarity(op: OpContext, x: Value, y: Value) -> Value:
    x_square, y_square = (op.g.op("Max", dot_product(op, side, side), 1e-12) for side in (x, y))
    return dot_product(op, x, y) / op.g.op("Sqrt", x_square * y_square)
