from itertools import pairwise

import numpy as np
import pytest

from devplace.data.loader import IterableLoader, Position, Ranks, SampledLoader
from devplace.data.sampler import Sampler


@pytest.mark.parametrize("chunk_steps", [1, 3])
def test_a_portion_shows_the_very_arrays_that_come_next(chunk_steps):
    loader = SampledLoader(lambda rows, _: [{"x": each} for each in rows], Sampler(10, 3, 1, 0, 1, None), chunk_steps)
    portions = list(loader.portions(Position(), 9))
    assert np.concatenate([each.batches[0].arrays["x"] for each in portions]).tolist() == [*range(10)] * 2 + [0, 1, 2]
    assert all(present.upcoming is following.batches[0].arrays for present, following in pairwise(portions))
    assert portions[-1].upcoming is None


def test_an_iterable_shows_them_within_an_epoch():
    def epoch(*_):
        return ({"x": np.zeros(2)} for _ in range(2))

    first, second = IterableLoader(epoch, 1, Ranks(0, 1, None), "it", repeats=True).portions(Position(), 2)
    assert (first.upcoming is second.batches[0].arrays, second.upcoming) == (True, None)
