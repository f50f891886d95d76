"""ONNX's own classification losses."""

from typing import Any

import numpy as np

from devplace.autodiff.rules.common import filled_like, rule
from devplace.errors import GraphError
from devplace.graph import Value
from devplace.graph.derivatives import Gradients, Step


@rule("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    step: Step, scores: Value, labels: Value, weights: Value | None = None, **settings: Any
) -> Gradients:
    return [_by_log_probabilities(step, step.dy, scores, labels, weights, **settings)]


@rule("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    step: Step, scores: Value, labels: Value, weights: Value | None = None, **settings: Any
) -> Gradients:
    of_loss, *of_log_probabilities = step.gradients
    terms = [term for term in of_log_probabilities if term is not None]
    if of_loss is not None:
        terms.append(_by_log_probabilities(step, of_loss, scores, labels, weights, **settings))
    total = step.g.op("Sum", *terms)
    return [total - step.g.op("Softmax", scores, axis=1) * total.sum([1], keepdims=True)]


def _by_log_probabilities(
    step: Step,
    of_loss: Value,
    scores: Value,
    labels: Value,
    weights: Value | None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    g = step.g
    if weights is not None and step.needed[2]:
        raise GraphError("its class weights have no gradient. Freeze them")
    counts = filled_like(labels, 1) if ignore_index is None else (~labels.equal(ignore_index)).cast(labels.dtype)
    classes = (labels * counts).cast(np.int64)
    shares = counts.cast(scores.dtype) if weights is None else counts.cast(scores.dtype) * weights.gather(classes)
    picked = shares * -(of_loss / shares.sum() if reduction == "mean" else of_loss)
    return g.op("ScatterElements", filled_like(scores, 0), classes.unsqueeze(1), picked.unsqueeze(1), axis=1)
