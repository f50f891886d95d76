"""An attached loss is the same however the model's head is laid out or spelt, or the user is asked."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devplace import DevplaceWarning, Trainer, TrainStep
from devplace.errors import DataError, UsageError
from tests.support.onnx_models import normal, parse

CONSTANTS = {"low": np.float32(1e-7), "one": np.float32(1), "last": np.int64([-1]), "hundred": np.float32(100)}
# From the logits `z`, whose classes come last, to `p`.
SPELLINGS = [
    "p = Identity(z)",
    "p = Softmax(z)",
    "p = LogSoftmax(z)",
    "s = Softmax(z) p = Cast<to=1>(s)",
    "s = Softmax(z) p = Clip(s, low, one)",
    "s = Softmax(z) p = Log(s)",
    "s = LogSoftmax(z) p = Exp(s)",
    "e = Exp(z) s = ReduceSum(e, last) p = Div(e, s)",
    "m = ReduceMax(z, last) c = Sub(z, m) e = Exp(c) s = ReduceSum(e, last) r = Reciprocal(s) p = Mul(r, e)",
    "s = ReduceLogSumExp(z, last) p = Sub(z, s)",
    "s = ReduceLogSumExp(z, last) d = Sub(z, s) p = Exp(d)",
    "a = Softmax(z) b = Softmax(z) p = Mean(a, b)",
    "s = Shape(z) f = Flatten<axis=-1>(z) r = Softmax(f) p = Reshape(r, s)",
]


def model_with(head, sample, classes, scale=1):
    """`x` has the shape `sample` and 3 features, which become logits `z`."""
    shape = ", ".join(map(str, ["N", *sample, 3]))
    w = scale * normal(3, classes)
    model = parse(f"(float[{shape}] x) => (y) {{ z = MatMul(x, w) {head} }}", w=w, **CONSTANTS)
    model.graph.output[0].type.tensor_type.elem_type = 1
    return model, w


def one_step(model, batch, **options):
    with TrainStep(model, lr=1, threads=1, **options) as step:
        return step(batch), step.state.weights["w"], step.plan()


def by_hand(x, w, labels):
    x, labels = np.float64(x).reshape(-1, 3), labels.ravel()
    x, wanted = x[labels >= 0], np.eye(w.shape[1])[labels[labels >= 0]]
    logs = x @ w - np.logaddexp.reduce(x @ w, -1, keepdims=True)
    return -(wanted * logs).sum() / len(x), w - x.T @ (np.exp(logs) - wanted) / len(x)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_the_loss_and_the_step_are_the_same_for_any_layout_and_spelling(data):
    sample, classes = data.draw(st.lists(st.sampled_from([3, 4]), max_size=2)), data.draw(st.sampled_from([3, 4]))
    perm, is_one_hot = data.draw(st.permutations(range(len(sample) + 2))), data.draw(st.booleans())
    model, w = model_with(
        f"{data.draw(st.sampled_from(SPELLINGS))} y = Transpose<perm={list(perm)}>(p)", sample, classes
    )
    x, labels = normal(3, *sample, 3), np.random.default_rng(0).integers(classes, size=(3, *sample))
    # The data has its samples first, and its other axes in the output's order.
    order = [0, *(axis for axis in perm if axis)]
    if is_one_hot:
        target = np.eye(classes)[labels].transpose(order)
    else:
        labels.flat[1] = -100
        target = labels.transpose([axis for axis in order if axis <= len(sample)])
    loss, trained, _ = one_step(model, {"x": x, "label": target}, loss="cross-entropy")
    expected = by_hand(x, w, labels)
    assert loss == pytest.approx(expected[0], rel=1e-4)
    np.testing.assert_allclose(trained, expected[1], atol=1e-4)


@pytest.mark.parametrize("spelling", SPELLINGS[1:9])
def test_a_confident_model_keeps_a_finite_loss(spelling):
    model, w = model_with(f"{spelling} y = Identity(p)", [], 4, scale=15)
    x, labels = normal(6, 3), np.arange(6) % 4
    assert one_step(model, {"x": x, "label": labels})[0] == pytest.approx(by_hand(x, w, labels)[0], rel=1e-4)


@pytest.mark.parametrize("head", ["y = Flatten<axis=2>(z)", "t = Transpose<perm=[1, 0, 2]>(z) y = Flatten<axis=2>(t)"])
def test_samples_that_share_an_axis_with_time_meet_their_labels(head):
    model, w = model_with(head, [3], 4)
    x, labels = normal(3, 3, 3), np.arange(9).reshape(3, 3) % 4
    assert one_step(model, {"x": x, "label": labels})[0] == pytest.approx(by_hand(x, w, labels)[0], rel=1e-5)


def test_an_axis_that_nothing_tells_is_asked_for():
    model, w = model_with('y = Einsum<equation="ntc->ntc">(z)', [4], 4)
    x, labels = normal(2, 4, 3), np.arange(8).reshape(2, 4) % 4
    with pytest.raises(UsageError, match=r"axis 1 or 2.*`class_axis=`"):
        one_step(model, {"x": x, "label": labels})
    loss, _, plan = one_step(model, {"x": x, "label": labels}, class_axis=-1)
    assert loss == pytest.approx(by_hand(x, w, labels)[0], rel=1e-5)
    assert "4 classes lie along axis 2" in plan["loss_conclusions"]


def test_percentages_are_neither_logits_nor_probabilities():
    model, w = model_with("s = Softmax(z) y = Mul(s, hundred)", [], 4)
    batch = {"x": normal(5, 3), "label": np.arange(5) % 4}
    with pytest.raises(UsageError, match="no longer add up to 1"):
        one_step(model, batch)
    expected = by_hand(batch["x"], w, batch["label"])[0]
    assert one_step(model, batch, output_kind="probabilities")[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "head",
    [
        "y = Identity(z)",
        "s = Sigmoid(z) y = Clip(s, low, one)",
        "n = Neg(z) e = Exp(n) a = Add(one, e) y = Div(one, a)",
        "n = Neg(z) e = Exp(n) a = Add(e, one) y = Reciprocal(a)",
    ],
)
def test_binary_cross_entropy_takes_the_sigmoid_once(head):
    model, w = model_with(head, [], 2, scale=10)
    x, wanted = normal(5, 3), normal(5, 2, seed=1) > 0
    expected = np.logaddexp(0, np.where(wanted, -1, 1) * (x @ w)).mean()
    assert one_step(model, {"x": x, "label": wanted}, loss="bce")[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "row"),
    [("cross-entropy", [255, 0, 0]), ("cross-entropy", [2, -1, 0]), ("cross-entropy", [0, 0, 0]), ("bce", [0, 2, 0])],
)
def test_targets_that_are_no_probabilities_are_refused(loss, row):
    target = np.eye(3, dtype=np.float32)[np.arange(9) % 3]
    target[7] = row
    with pytest.raises(DataError, match=r"sample 7 .* no probabilit"):
        Trainer(model_with("y = Identity(z)", [], 3)[0], {"x": normal(9, 3), "label": target}, loss=loss).plan()


def test_a_ruled_out_class_and_a_target_named_like_the_output():
    mask, w = np.float32([0, 0, -np.inf]), normal(3, 3)
    model = parse("(float[N, 3] x) => (float[N, 3] y) { z = MatMul(x, w) y = Add(z, mask) }", w=w, mask=mask)
    x, labels = normal(4, 3), np.arange(4) % 2
    for target in (labels, np.eye(3)[labels]):
        loss, trained, _ = one_step(model, {"x": x, "y": target}, loss="cross-entropy")
        assert loss == pytest.approx(by_hand(x, w[:, :2], labels)[0], rel=1e-5)
        np.testing.assert_allclose(trained[:, :2], by_hand(x, w[:, :2], labels)[1], atol=1e-5)


@pytest.mark.parametrize(
    "loss",
    ["cross-entropy(y) + 0.5 * l1(z, t) + 2*squares", {"cross-entropy(y, label)": 1, "l1(z, t)": 0.5, "squares": 2}],
)
def test_a_weighted_sum(loss):
    model, w = model_with("y = Softmax(z) squares = Mul(z, z)", [], 4)
    model.graph.output.add(name="squares").type.tensor_type.elem_type = 1
    batch = {"x": normal(5, 3), "label": np.arange(5) % 4, "t": normal(5, 4, seed=1)}
    z = batch["x"] @ w
    expected = by_hand(batch["x"], w, batch["label"])[0] + 0.5 * np.abs(z - batch["t"]).mean() + 2 * (z**2).mean()
    assert one_step(model, batch, loss=loss)[0] == pytest.approx(expected, rel=1e-5)


def test_another_label_can_be_ignored_and_an_option_that_nothing_reads_is_named():
    model, w = model_with("y = Identity(z)", [], 4)
    x, labels = normal(4, 3), np.uint8([0, 255, 3, 255])
    expected = by_hand(x, w, np.array([0, -1, 3, -1]))[0]
    assert one_step(model, {"x": x, "label": labels}, ignore_label=255)[0] == pytest.approx(expected, rel=1e-5)
    with pytest.warns(DevplaceWarning, match="`label_smoothing=` has no effect"):
        one_step(model, {"x": x, "label": x @ w}, label_smoothing=0.1)


@pytest.mark.parametrize(
    "head", ["a = Softmax(z) b = Softmax(u) s = Add(a, b) y = Mul(s, half)", "a = LogSoftmax(z) y = Add(a, u)"]
)
def test_a_second_branch_that_starts_blank_still_trains(head):
    graph = f"(float[N, 3] x) => (float[N, 4] y) {{ z = MatMul(x, w) u = MatMul(x, v) {head} }}"
    model = parse(graph, w=np.zeros((3, 4), np.float32), v=np.zeros((3, 4), np.float32), half=np.float32(0.5))
    assert list(one_step(model, {"x": normal(5, 3), "label": np.arange(5) % 4})[2]["parameters"]) == ["w", "v"]


def test_a_bias_that_adds_up_to_1_holds_no_probabilities():
    model = parse(
        "(float[N, 3] x) => (float[N, 4] y) { y = Gemm(x, w, b) }", w=np.zeros((3, 4), "f"), b=np.full(4, 0.25, "f")
    )
    x, labels = normal(5, 3), np.arange(5) % 4
    np.testing.assert_allclose(
        one_step(model, {"x": x, "label": labels})[1], by_hand(x, np.zeros((3, 4)), labels)[1], atol=1e-6
    )
