"""Losses over the pairs of items within each session of a ranking task."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.segments import combine_segments, largest_of, segment_ids, starts_of
from devplace.export.rules import rule
from devplace.graph import Size, Value


class _Pairs(NamedTuple):
    """A row for each item, and a column for each place in the longest session."""

    sessions: Value
    session_count: Size
    partners: Value
    """The other item. Beyond the end of a session, it is the item itself."""
    is_earlier: Value

    @classmethod
    def of(cls, lengths: Value, items: Size) -> "_Pairs":
        g, lengths = lengths.g, lengths.cast(np.int64)
        sessions, own = segment_ids(lengths, items), g.range(items).unsqueeze(1)
        places = g.range(largest_of(lengths))
        starts, counts = (table.gather(sessions).unsqueeze(1) for table in (starts_of(lengths), lengths))
        partners = g.where(places < counts, starts + places, own)
        return cls(sessions, lengths.dim(0), partners, partners < own)

    def differences(self, x: Value) -> Value:
        return x.unsqueeze(1) - x.gather(self.partners)

    def session_sums(self, x: Value) -> Value:
        return combine_segments(x, self.sessions, self.session_count)

    def discounts(self, scores: Value) -> Value:
        """1 / log2(2 + rank), where the highest score has rank 0 and ties keep their order."""
        leads = self.differences(scores)
        ranks = ((leads < 0) | (leads.equal(0) & self.is_earlier)).cast(np.float32).sum([1])
        return math.log(2) / scores.g.op("Log", ranks + 2)


@rule("PairWiseLoss")
def pairwise_loss(op: OpContext, scores: Value, labels: Value, lengths: Value | None = None) -> Value:
    g, scores = op.g, scores.ravel()
    items = scores.dim(0)
    pairs = _Pairs.of(g.sizes([items]) if lengths is None else lengths, items)
    is_better = pairs.differences(labels.ravel()) >= float(np.finfo(np.float32).eps)
    losses = g.where(is_better, g.op("Softplus", -pairs.differences(scores)), 0).sum([1])
    means = pairs.session_sums(losses) / g.op("Max", pairs.session_sums(is_better.cast(np.float32).sum([1])), 1)
    # With no items, Caffe2 gives no sessions either.
    return means if isinstance(items, int) and items else means.slice(0, 0, items * means.dim(0))


@rule("LambdaRankNdcg", note="equal scores rank in their order, which Caffe2 keeps only in sessions of up to 16")
def lambda_rank(
    op: OpContext,
    scores: Value,
    relevance: Value,
    lengths: Value,
    *,
    use_ndcg_as_loss: bool = False,
    use_idcg_normalization: bool = True,
    use_exp_gain: bool = True,
) -> Sequence[Value]:
    g, relevance = op.g, relevance.ravel()
    pairs = _Pairs.of(lengths.ravel(), scores.dim(0))
    gains = relevance if use_ndcg_as_loss and not use_exp_gain else g.op("Exp", relevance * math.log(2))
    discounts = pairs.discounts(scores)
    ideal = pairs.session_sums(gains * pairs.discounts(relevance))
    weights = g.op("Abs", pairs.differences(discounts) * pairs.differences(gains))
    signs = g.op("Sign", pairs.differences(relevance))
    errors = -signs * pairs.differences(scores)
    gradient = -(weights * signs * g.op("Sigmoid", errors)).sum([1])
    if use_ndcg_as_loss:
        loss = ideal - pairs.session_sums(gains * discounts)
    else:
        loss = pairs.session_sums((weights * g.op("Softplus", errors)).sum([1]))
    is_rated = (pairs.session_sums(g.op("Abs", relevance)) >= 1e-6).cast(np.float32)
    factors = is_rated / g.op("Max", ideal, 1e-5) if use_idcg_normalization else is_rated
    return loss * factors, gradient * factors.gather(pairs.sessions)
