"""The order of samples, and the ranks' shares."""

import numpy as np
import pytest

from devplace import Generator
from devplace.data.sampler import Sampler


def epoch_of(samplers, epoch):
    """The samples of each step, in order of batch and then of rank."""
    steps = []
    for step in range(epoch * samplers[0].steps_per_epoch, (epoch + 1) * samplers[0].steps_per_epoch):
        shares = [share for batch in zip(*(each.shares(step) for each in samplers), strict=True) for share in batch]
        assert sum((share.stop - share.start) / share.total for share in shares) == pytest.approx(
            len(shares) / len(samplers)
        )
        steps.append([index for share in shares for index in samplers[0].order(epoch)[share.start : share.stop]])
    return steps


@pytest.mark.parametrize("ranks", [1, 3, 7])
@pytest.mark.parametrize(("batch_size", "accumulate"), [(5, 1), (4, 3), (50, 1)])
def test_an_epoch_has_each_sample_once_whatever_the_ranks(batch_size, accumulate, ranks):
    samplers = [Sampler(23, batch_size, accumulate, rank, ranks, Generator(3)) for rank in range(ranks)]
    alone = [Sampler(23, batch_size * accumulate, 1, 0, 1, Generator(3))]
    assert epoch_of(samplers, 1) == epoch_of(alone, 1) != epoch_of(alone, 0)
    assert sorted(np.concatenate(epoch_of(samplers, 1))) == list(range(23))
    for sampler in samplers:
        sizes = {share.stop - share.start for step in range(9) for share in sampler.shares(step)}
        assert set(sampler.share_sizes(9)) == sizes


def test_without_a_generator_the_order_is_kept():
    assert epoch_of([Sampler(5, 2, 1, 0, 1, None)], 4) == [[0, 1], [2, 3], [4]]
