import numpy as np
import pytest

from devplace.graph.windows import Window
from devplace.tuning.winograd import largest_tile, schemes_for

LENGTH = 120


def sweep_over(sweep, kernel, source, length):
    positions = sweep.positions(-(-length // sweep.tile))
    windows = np.where((positions >= 0) & (positions < len(source)), source.take(positions, mode="clip"), 0)
    return ((windows @ sweep.encode.T * kernel) @ sweep.decode.T).ravel()[:length]


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("taps", range(1, 8))
def test_both_sweeps_equal_the_matrix_of_the_convolution(taps, stride):
    random, tiles = np.random.default_rng(0), set()
    for before in range(taps + 1):
        window = Window(taps, stride, 1, before, 0)
        outputs = (LENGTH + before - taps) // stride + 1
        w, x, dy = (random.standard_normal(size) for size in (taps, LENGTH, outputs))
        matrix = sum(w[tap] * np.eye(LENGTH + before, LENGTH, tap - before)[::stride][:outputs] for tap in range(taps))
        for size in range(1, 5):
            [scheme] = schemes_for([window], [size], batch=10_000)
            tiles.add(scheme.forward.tile)
            np.testing.assert_allclose(
                sweep_over(scheme.forward, scheme.kernel @ w, x, outputs), matrix @ x, atol=1e-11
            )
            back = sweep_over(scheme.backward, scheme.kernel @ w, dy, LENGTH)
            np.testing.assert_allclose(back, dy @ matrix, atol=1e-11)
    assert tiles == (set(range(1, largest_tile(window) + 1)) if taps > stride else {1})


def test_few_rows_get_smaller_tiles():
    windows = [Window(3, 1, 1, 1, 1)] * 2
    assert [scheme.forward.tile for scheme in schemes_for(windows, [8, 8], batch=64)] == [4, 4]
    assert [scheme.forward.tile for scheme in schemes_for(windows, [8, 8], batch=4)] == [2, 2]
