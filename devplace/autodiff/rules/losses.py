"""ONNX's own classification losses."""

from typing import Any

import numpy as np

from devplace.autodiff.rules.common import filled_like, rule, zeros_to_ones
from devplace.autodiff.rules.indexing import scatter_add, undo_gather
from devplace.graph import Value
from devplace.graph.derivatives import Gradients, Step


@rule("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    step: Step, scores: Value, labels: Value, weights: Value | None = None, **settings: Any
) -> Gradients:
    picks = _Picks(step, scores, labels, weights, **settings)
    return [picks.of_log_probabilities(), None, picks.of_weights(scores)]


@rule("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    step: Step, scores: Value, labels: Value, weights: Value | None = None, **settings: Any
) -> Gradients:
    g, (of_loss, of_log_probabilities, *_) = step.g, [*step.gradients, None]
    terms, of_weights = [], None
    if of_log_probabilities is not None:
        terms.append(of_log_probabilities - g.op("Softmax", scores, axis=1) * of_log_probabilities.sum([1], True))
    if of_loss is not None:
        picks = _Picks(step, scores, labels, weights, **settings)
        others = g.op("Softmax", scores, axis=1) * -picks.slopes
        terms.append(scatter_add(others, picks.classes, picks.slopes, 1))
        of_weights = picks.of_weights(g.op("LogSoftmax", scores, axis=1))
    return [g.op("Sum", *terms), None, of_weights]


class _Picks:
    """The log-probabilities that the labels pick, with an axis of size 1 for the classes."""

    def __init__(
        self,
        step: Step,
        scores: Value,
        labels: Value,
        weights: Value | None,
        *,
        ignore_index: int | None = None,
        reduction: str = "mean",
    ) -> None:
        self._step, self._scores, self._weights, self._is_mean = step, scores, weights, reduction == "mean"
        labels, of_loss = labels.unsqueeze(1), step.gradients[0]
        assert of_loss is not None
        self._counts = labels.equal(labels) if ignore_index is None else ~labels.equal(ignore_index)
        self.classes = (labels * self._counts.cast(labels.dtype)).cast(np.int64)
        shares = self._counts.cast(scores.dtype)
        shares = shares if weights is None else shares * weights.gather(self.classes)
        # A mean over no labels is NaN, and its gradient is 0, as in PyTorch.
        self._of_terms = of_loss / zeros_to_ones(shares.sum()) if self._is_mean else of_loss
        self._of_terms = self._of_terms.unsqueeze(1) if reduction == "none" else self._of_terms
        self.slopes = shares * -self._of_terms

    def of_log_probabilities(self) -> Value:
        return self._step.g.op("ScatterElements", filled_like(self._scores, 0), self.classes, self.slopes, axis=1)

    def of_weights(self, log_probabilities: Value) -> Value | None:
        if self._weights is None or not self._step.needed[2]:
            return None
        g = self._step.g
        terms = -g.op("GatherElements", log_probabilities, self.classes, axis=1) - (
            self._step.y if self._is_mean else 0
        )
        by_label = g.where(self._counts, terms * self._of_terms, 0)
        return undo_gather(by_label.ravel(), self.classes.ravel(), 0, self._weights.dim(0))
