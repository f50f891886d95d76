"""The masks of dropout, read off the gradient of a model that shows them."""

import numpy as np
import pytest

from devplace import TrainStep
from tests.support.onnx_models import parse

SAMPLES, WIDTH, RATIO = 100, 1000, 0.3


def masks(steps=1, layers="d = Dropout(h, ratio)", **options):
    """Each sample looks up its own row of `w`, so each row's gradient is that sample's mask."""
    graph = f"(int64[N] row) => (float[N, {WIDTH}] d) {{ h = Gather(w, row) {layers} }}"
    model = parse(graph, w=np.zeros((SAMPLES, WIDTH), np.float32), ratio=np.float32(RATIO))
    with TrainStep(model, loss="d", lr=SAMPLES * WIDTH, threads=1, **options) as step:
        for _ in range(steps):
            before = step.state.weights["w"]
            step({"row": np.arange(SAMPLES)})
            yield before - step.state.weights["w"]


def test_masks_keep_their_share_and_are_independent():
    first, second = masks(2)
    np.testing.assert_allclose(np.unique(first.round(4)), [0, 1 / (1 - RATIO)], atol=1e-4)
    kept = first > 0.5
    assert kept.mean() == pytest.approx(0.7, abs=0.005)
    others = [second > 0.5, next(masks(seed=1)) > 0.5, *(np.roll(kept, by, axis) for by in (1, 2) for axis in (0, 1))]
    assert [(kept & other).mean() for other in others] == pytest.approx([0.49] * len(others), abs=0.006)
    for axis, count in ((0, SAMPLES), (1, WIDTH)):
        assert kept.mean(axis).std() == pytest.approx(np.sqrt(0.21 / count), rel=0.2)
    [twice] = masks(layers="e = Dropout(h, ratio) d = Dropout(e, ratio)")
    assert (twice > 0.5).mean() == pytest.approx(0.49, abs=0.006)


@pytest.mark.parametrize("layers", ["d = Dropout(h, ratio)", "t = Transpose(h) e = Dropout(t, ratio) d = Transpose(e)"])
def test_a_samples_mask_does_not_depend_on_how_the_batch_is_shared(layers):
    np.testing.assert_allclose(next(masks(layers=layers, accumulate=3)), next(masks(layers=layers)), atol=1e-5)
