"""Criteria, ranking losses and CTC decoders."""

import numpy as np

from cases import cases, single


def probabilities(draw, shape):
    """Some are exactly 0 or 1."""
    return draw.floats(shape, -0.2, 1.2).clip(0, 1)


@cases("CrossEntropy", "BernoulliJSD", "L1Distance")
def two_distributions(draw, op_type):
    shape = draw.shape(1, 2)
    return single(op_type, [probabilities(draw, shape), probabilities(draw, shape)])


@cases("MakeTwoClass", "Perplexity")
def one_distribution(draw, op_type):
    return single(op_type, [draw.floats(draw.shape(1, 2), 0.01, 1)])


@cases("SpatialSoftmaxWithLoss")
def spatial_softmax_with_loss(draw, op_type):
    count, classes, *sizes = draw.ints(4, 1, 3)
    inputs = [draw.floats([count, classes, *sizes]), draw.integers([count, *sizes], -1, classes - 1)]
    inputs += [draw.floats([count, *sizes], 0, 2) * draw.pick(0, 1, 1)] * draw.flag()
    return single(op_type, inputs, 2, scale=draw.maybe(0.5))


@cases("WeightedSigmoidCrossEntropyWithLogits")
def weighted_sigmoid_cross_entropy(draw, op_type):
    shape = draw.shape()
    return single(op_type, [draw.floats(shape, -6, 6), probabilities(draw, shape), draw.floats(shape)])


@cases("CosineEmbeddingCriterion", "MarginRankingCriterion")
def with_margin(draw, op_type):
    shape = draw.shape(1, 2)
    scores = [draw.floats(shape) for _ in range(1 + op_type.startswith("Margin"))]
    return single(op_type, [*scores, draw.integers(shape, 0, 1) * 2 - 1], margin=draw.maybe(draw.float(-1, 1)))


@cases("MultiClassAccuracy")
def accuracy_by_class(draw, op_type):
    rows, classes = draw.ints(2, 1, 6)
    return single(op_type, [np.round(draw.floats([rows, classes])), draw.integers([rows], 0, classes - 1)], 2)


@cases("DotProductWithPadding")
def padded_dot_product(draw, op_type):
    rows, width = draw.ints(2, 1, 3)
    inputs = [draw.floats([rows, width * times]) for times in draw.rng.permutation([1, draw.int(1, 3)])]
    return single(op_type, inputs, pad_value=draw.maybe(0.7), replicate=draw.flag())


@cases("PairWiseLoss")
def pairwise_loss(draw, op_type):
    lengths = draw.integers([draw.int(1, 3)], 0, 5)
    inputs = [draw.floats([lengths.sum(), 1]), np.round(draw.floats([lengths.sum()]))]
    return single(op_type, inputs + [lengths] * draw.flag())


@cases("LambdaRankNdcg")
def lambda_rank(draw, op_type):
    lengths = np.int32([*draw.ints(draw.int(0, 2), 0, 5), draw.int(1, 5)])
    scores, relevance = (np.round(draw.floats([lengths.sum()], low, 3)) for low in (-3, -1))
    args = {name: draw.flag() for name in ("use_ndcg_as_loss", "use_idcg_normalization", "use_exp_gain")}
    return single(op_type, [scores, relevance.clip(0), lengths], 2, **args)


@cases("CTCGreedyDecoder", "CTCBeamSearchDecoder")
def decoder(draw, op_type):
    steps, batch, labels = draw.int(1, 7), draw.int(1, 3), draw.int(1, 5)
    scores = draw.rng.dirichlet([0.7] * labels, [steps, batch]).astype(np.float32)
    inputs = [scores] + [draw.integers([batch], 0, steps)] * draw.flag()
    if op_type == "CTCGreedyDecoder":
        return single(op_type, inputs, 2, merge_repeated=draw.maybe(0))
    width = draw.int(1, 5)
    args = {"num_candidates": draw.int(1, width), "prune_threshold": draw.pick(None, 0.15, 0.5)}
    return single(op_type, inputs, 3, beam_width=width, **args)
