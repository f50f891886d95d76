"""A traced loss computes what the same function computes on NumPy arrays, and its gradient is the true one."""

import numpy as np
import pytest

from devplace.errors import DataError, DevplaceWarning, RunError, UsageError
from devplace.training import TrainStep, losses
from tests.support.onnx_models import normal, parse

W = normal(3, 4)
MODEL = parse("(float[N, L, 3] x) => (float[N, L, 4] y) { y = MatMul(x, w) }", w=W)


def batch_of(samples, length):
    random = np.random.default_rng(length)
    return {
        "x": normal(samples, length, 3, seed=1),
        "t": normal(samples, length, 4, seed=2),
        "label": random.integers(4, size=(samples, length)),
        "mask": random.random((samples, length)) < 0.7,
    }


def log_softmax(z):
    return z - np.log(np.exp(z).sum(-1, keepdims=True))


def in_place(y, b):
    y = y * 1
    alias = y
    y -= b["t"]
    y **= 2
    return alias


FUNCTIONS = {
    "operators": lambda y, b: -(abs(2 / (1 + y**2) - b["t"] * 3) ** 1.5) + (y > 0) * y + y % 2 + y // 2,
    "in place": in_place,
    "ufuncs": lambda y, b: np.tanh(y) * np.exp(-np.square(y)) + np.log1p(np.abs(y)) + np.logaddexp(0, y) + np.cos(y),
    "huber": lambda y, b: np.where(abs(e := y - b["t"]) < 1, e**2 / 2, abs(e) - 0.5),
    "hinge": lambda y, b: (
        np.maximum(0, 1 - y * np.sign(b["t"])) + np.minimum(y, 0.3) + np.clip(y, -1, None) + y.clip(0, 1)
    ),
    "masked mean": lambda y, b: ((y - b["t"]) ** 2 * b["mask"][..., None]).sum() / b["mask"].sum(),
    "boolean index": lambda y, b: (y[b["mask"] & (b["label"] != 2)] ** 2).mean() + y[y > 0].sum(),
    "slices": lambda y, b: (y[:, 1:] - y[:, :-1]).mean() + y[0, -1, ::2].sum() + (y[..., ::-1] * b["t"])[:, None].max(),
    "lists": lambda y, b: y[..., [3, 0]] ** 2,
    "picked": lambda y, b: -np.take_along_axis(log_softmax(y), b["label"][..., None], -1),
    "pairs": lambda y, b: y[:, 0][np.arange(y.shape[0], like=y), b["label"][:, 0]],
    "table": lambda y, b: np.array([1.0, 2, 3, 4], like=y)[b["label"]] * y.max(axis=-1) * y.min(-1),
    "moments": lambda y, b: y.std() + y.var(axis=1, ddof=1).mean() + np.mean(y, axis=(0, 2), keepdims=True).prod(),
    "sizes": lambda y, b: y.reshape(y.shape[0], -1).sum(1) ** 2 / y.shape[1] / np.sqrt(y.size) * y.ndim * len(y.T),
    "products": lambda y, b: (
        (y @ y.swapaxes(1, 2)).mean() + np.einsum("nlc,nlc->n", y, b["t"]).sum() + y.dot(np.ones(4))
    ),
    "matrices": lambda y, b: (
        np.trace(m := y[:, 0] @ y[:, 1].T)
        + np.diag(m).max()
        + (m * np.eye(m.shape[0], like=m)).std()
        + np.triu(m, 1).sum()
        + np.outer(m[0], m[1]).mean()
    ),
    "norms": lambda y, b: np.linalg.norm(y, axis=-1).mean() + np.linalg.norm(y.ravel(), 1) + np.linalg.norm(y),
    "joins": lambda y, b: np.concatenate([y, np.ones_like(y), y**2], 1).mean() + np.stack([y, b["t"]], -1).prod(-1),
    "moves": lambda y, b: np.moveaxis(y, 0, -1)[0] * np.expand_dims(y, 0).squeeze(0).transpose(1, 2, 0)[1],
    "runs": lambda y, b: np.cumsum(y, 1)[:, 1:] * np.diff(y, axis=1) + np.average(y, -1, [1, 2, 3, 4]).mean(),
    "extremes": lambda y, b: (
        np.logaddexp(np.where(y > 0, y, -np.inf), y) + 1e8 * (np.log1p(y / 1e8) + np.expm1(y / 1e8))
    ),
    "integers": lambda y, b: (
        y.sum(-1, dtype=float) * (b["label"] & b["mask"]) * ~(y > 2).max(-1) + np.round(b["t"], 1)[..., 0]
    ),
    "decisions": lambda y, b: y.sum(-1) * (y.argmax(-1) == b["label"]).astype(float) + (y > 1).any(-1) + (y < 1).all(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_numpy_gives_the_same_loss_and_finite_differences_the_same_step(name):
    def loss_at(w, batch):
        return np.mean(FUNCTIONS[name](batch["x"] @ w, batch))

    traces = []

    def traced(outputs, batch):
        traces.append(1)
        return FUNCTIONS[name](outputs["y"], batch)

    with TrainStep(MODEL, loss=traced, lr=0.01, threads=1) as step:
        for batch in (batch_of(3, 4), batch_of(2, 5)):
            w = np.float64(step.state.weights["w"])
            assert step(batch) == pytest.approx(loss_at(w, batch), rel=1e-4)
            nudges = 1e-6 * np.eye(w.size).reshape(-1, *w.shape)
            slopes = [(loss_at(w + nudge, batch) - loss_at(w - nudge, batch)) / 2e-6 for nudge in nudges]
            np.testing.assert_allclose((w - step.state.weights["w"]).ravel() / 0.01, slopes, rtol=1e-3, atol=1e-3)
    assert traces == [1]


def first_loss(function, batch):
    with TrainStep(MODEL, loss=lambda outputs, b: function(outputs["y"], b), threads=1) as step:
        return step(batch), step.state.weights["w"]


def test_cross_entropy_with_weights_smoothing_and_ignored_labels_is_pytorchs():
    batch, weights = batch_of(3, 5), np.array([1, 2, 0.5, 3])
    batch["label"][~batch["mask"]] = 7
    options = {"class_weights": weights, "label_smoothing": 0.2, "ignore_label": 7}
    found, _ = first_loss(lambda y, b: losses.cross_entropy(y, b["label"], axis=-1, **options), batch)
    logs, labels = log_softmax(batch["x"] @ W)[batch["mask"]], batch["label"][batch["mask"]]
    wanted = 0.8 * np.eye(4)[labels] + 0.2 / 4
    assert found == pytest.approx(-(wanted * weights * logs).sum() / weights[labels].sum(), rel=1e-5)


def test_binary_cross_entropy_has_its_gradient_at_zero_and_is_finite_far_out():
    batch = {"x": np.float32([[[0, 0, 0], [300, 0, 0]]]), "t": np.ones((1, 2, 4), np.float32)}
    found, _ = first_loss(lambda y, b: losses.binary_cross_entropy(y, b["t"], pos_weight=2), batch)
    assert found == pytest.approx(2 * np.logaddexp(0, -batch["x"] @ W).mean(), rel=1e-5)
    model = parse("(float[N, 1] x) => (float[N, 1] y) { y = MatMul(x, w) }", w=np.zeros((1, 1), np.float32))
    with TrainStep(model, loss="bce", lr=1) as step:
        step({"x": np.ones((1, 1)), "label": np.ones(1, int)})
        assert step.state.weights["w"].item() == pytest.approx(0.5)


def test_the_other_pieces():
    def pieces(y, b):
        mixed = losses.softmax(y) * losses.log_softmax(y, 1) + losses.sigmoid(y) * losses.normalize(y)
        return losses.l1(mixed, b["t"]) + losses.mse(losses.all_gather(y), b["t"], reduction="sum")

    batch = batch_of(2, 3)
    y = np.float64(batch["x"] @ W)
    mixed = np.exp(log_softmax(y)) * log_softmax(y.swapaxes(1, 2)).swapaxes(1, 2)
    mixed += y / np.linalg.norm(y, axis=-1, keepdims=True) / (1 + np.exp(-y))
    expected = np.abs(mixed - batch["t"]).mean() + ((y - batch["t"]) ** 2).sum()
    assert first_loss(pieces, batch)[0] == pytest.approx(expected, rel=1e-5)
    halved = first_loss(lambda y, b: 2 * y * losses.stop_gradient(y), batch)[1]
    np.testing.assert_allclose(halved, first_loss(lambda y, b: y * y, batch)[1], atol=1e-7)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y, b: y if y.sum() > 0 else -y, "line .*np.where"),
        (lambda y, b: y.sum() / len(y), r"x\.shape\[0\]"),
        (lambda y, b: y[np.arange(y.shape[0])], "like=n"),
        (lambda y, b: y[0, :, [0, 1]], "side by side"),
        (lambda y, b: losses.cross_entropy(y, b["label"] * 1.0, axis=2), "astype"),
        (lambda y, b: np.median(y), "cannot use 'median'"),
        (lambda y, b: y - b["targets"], "no array 'targets'"),
        (lambda y, b: y + np.ones(3), "cannot take"),
        (lambda y, b: y.detach(), "has no 'detach'"),
        (lambda y, b: 1.0, "gives 1.0"),
        (lambda y, b: losses.cross_entropy(y, b["label"]), "needs the axis"),
    ],
)
def test_what_cannot_be_traced_is_named(function, message):
    with pytest.raises(UsageError, match=message):
        first_loss(function, batch_of(2, 3))


def test_a_built_in_loss_checks_its_labels_inside_a_function():
    batch = batch_of(2, 3)
    batch["label"][1, 2] = -1
    with pytest.raises(DataError, match="the label -1 of sample 1 is out of range"):
        first_loss(lambda y, b: losses.cross_entropy(y[:, :-1], b["label"][:, 1:], axis=2), batch)


@pytest.mark.parametrize("loss", ["cross-entropy(y, label)", "mse(y, t)", "bce(y, t)", "cross-entropy(y, t)"])
@pytest.mark.parametrize(
    "change",
    [lambda x: x[:, :2], lambda x: x[:, :1], lambda x: np.concatenate([x, x], 1)],
    ids=["short", "one", "long"],
)
def test_a_later_target_of_another_length_is_never_cut_or_broadcast(loss, change):
    batch = {**batch_of(2, 3), "t": np.full((2, 3, 4), 0.25)}
    with TrainStep(MODEL, loss=loss, threads=1) as step:
        step(batch)
        with pytest.raises(RunError, match="the target's shape against the prediction's"):
            step({**batch, "label": change(batch["label"]), "t": change(batch["t"])})


def test_a_later_target_with_its_axes_swapped_is_not_scrambled():
    with TrainStep(MODEL, loss="mse(y, t)") as step:
        step(batch := batch_of(2, 3))
        with pytest.raises(RunError, match="the target's shape"):
            step({**batch, "t": batch["t"].swapaxes(1, 2)})


def test_a_column_less_a_row_is_pointed_out():
    model = parse("(float[N, 3] x) => (float[N, 1] y) { y = MatMul(x, w) }", w=normal(3, 1))
    with pytest.warns(DevplaceWarning, match=r"broadcast to \[N, N\]"):
        TrainStep(model, loss=lambda outputs, b: (outputs["y"] - b["t"]) ** 2)({"x": normal(4, 3), "t": normal(4)})


@pytest.mark.parametrize("label", [4, -5])
def test_an_index_out_of_range_does_not_reach_into_the_next_row(label):
    batch = batch_of(3, 2)
    batch["label"][1] = label
    with pytest.raises(RunError, match="each index is in range"):
        first_loss(FUNCTIONS["pairs"], batch)
    with pytest.raises(DataError, match=f"the id {label} of sample 1 is out of range"):
        first_loss(lambda y, b: np.take_along_axis(y, b["label"][..., None], -1).mean(), batch)


MASKED_MEANS = [
    lambda e, m: e[m > 0].mean(),
    lambda e, m: (e * (m / m.sum())).sum(),
    lambda e, m: (e * m).mean() / m.mean(),
    lambda e, m: (e * m).sum() / (m.size - (m == 0).sum()),
    lambda e, m: (e * m).sum() / np.where(m.sum() > 0, m.sum(), 1),
    lambda e, m: (e * m).sum() * (1 / m.sum().clip(1e-6)),
    lambda e, m: losses.l1(e[m > 0], 0 * m[m > 0]),
]


@pytest.mark.parametrize("mean", MASKED_MEANS)
def test_a_masked_mean_in_any_spelling_is_that_of_the_whole_batch(mean):
    def loss(outputs, batch):
        return 10 * mean(((outputs["y"] - batch["t"]) ** 2).sum(-1), batch["mask"].astype(float))

    batch = batch_of(8, 2)
    batch["mask"][:] = (np.arange(8) < 5)[:, None]  # The third piece counts less, and the last nothing.
    error, x = (batch["x"] @ W - batch["t"])[:5].reshape(10, 4), batch["x"][:5].reshape(10, 3)
    with TrainStep(MODEL, loss=loss, accumulate=4, lr=0.01, threads=1) as step:
        assert step(batch) == pytest.approx((error**2).sum(), rel=1e-5)
        np.testing.assert_allclose(step.state.weights["w"], W - 0.02 * x.T @ error, atol=1e-5)


def test_labels_that_a_loss_filters_out_are_not_checked():
    def filtered(y, b):
        return losses.cross_entropy(y[b["label"] >= 0], b["label"][b["label"] >= 0])

    batch = batch_of(3, 2)
    batch["label"][0] = -1
    expected = -np.take_along_axis(log_softmax(batch["x"] @ W), batch["label"][..., None], -1)[1:].mean()
    assert first_loss(filtered, batch)[0] == pytest.approx(expected, rel=1e-5)
