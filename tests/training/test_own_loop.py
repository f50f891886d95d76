"""`TrainStep`, in a loop of one's own."""

import json

import numpy as np
import pytest

from devplace import DevplaceWarning, Trainer, TrainStep, tracing
from devplace.errors import DataError, FileError, TrainingError, UsageError
from tests.support import own_loops
from tests.support.mpi import PYTHON, run_ranks
from tests.support.onnx_models import normal, parse
from tests.support.own_loops import quartic, tagged, tagger
from tests.support.stock_onnxruntime import run_stock
from tests.support.training_runs import assert_close, small_data, small_net, weights_in


def batches(count, seed=0):
    random = np.random.default_rng(seed)
    return [tagged(random, *map(int, random.integers(1, 9, 2))) for _ in range(count)]


def test_the_steps_are_the_same_on_one_rank_and_on_three(tmp_path):
    found = json.loads(run_ranks(3, *PYTHON, "-m", own_loops.__name__, tmp_path / "three").out)
    expected = own_loops.everything(tmp_path / "one")
    assert found.keys() == expected.keys()
    for name, numbers in expected.items():
        np.testing.assert_allclose(found[name], numbers, rtol=1e-4, atol=1e-5, err_msg=name)


def test_it_takes_the_steps_of_a_trainer(tmp_path):
    model, data = small_net(batch_norm=True, dropout=True), small_data()
    options = {"optimizer": "adamw", "weight_decay": 0.1, "schedule": "linear", "steps": 3, "lr": 0.05}
    Trainer(model, data, batch_size=8, shuffle=False, **options).fit(tmp_path / "trainer")
    with TrainStep(model, **options) as step:
        assert (step.state.step, step.state.weights["fc1_w"].tolist()) == (0, model.weights["fc1_w"].tolist())
        for start in (0, 8, 16):
            step((data["data"][start : start + 8], data["label"][start : start + 8]))
        step.save_model(tmp_path / "step")
    for weights in (step.state.weights, step.model().weights, weights_in(tmp_path / "step")):
        assert_close(weights, weights_in(tmp_path / "trainer"))
    assert step.state.slots["mean"]["fc1_w"].shape == (8, 6)


@pytest.mark.parametrize("has_images", [False, True])
def test_new_shapes_build_no_new_graphs(has_images):
    layer = "Conv(x, w)" if has_images else "Mul(x, w)"
    model = parse(
        f"(float[N, 2, H, W] x) => (float[N, 2, H, W] y) {{ y = {layer} }}", w=normal(1 + has_images, 2, 1, 1)
    )
    with tracing.record() as trace, TrainStep(model, loss="mse", lr=0.1, threads=1) as step:
        for size in np.ndindex(3, 3, 3):
            x, w = normal(size[1] + 1, 2, size[0] + 2, size[2] + 2), step.state.weights["w"]
            y = np.einsum("oi,nihw->nohw", w[..., 0, 0], x) if has_images else x * w
            assert step({"x": x, "label": x}) == pytest.approx(((y - x) ** 2).mean(), rel=1e-4)
            slope = np.einsum("nohw,nihw->oi", 2 * (y - x) / y.size, x)
            expected = w - 0.1 * (slope if has_images else slope.diagonal()).reshape(w.shape)
            np.testing.assert_allclose(step.state.weights["w"], expected, atol=1e-5)
    assert sum(event["name"] == "open session" for event in trace.events) == (3 if has_images else 1)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_anything_with_dlpack_is_a_batch_and_other_entries_stay_behind():
    [batch] = batches(1)
    foreign = {name: OnlyDLPack(array) for name, array in batch.items()} | {"text": ["a"], "ids": [[1], [2, 3]], "n": 1}
    assert TrainStep(tagger(), loss=quartic)(foreign) == TrainStep(tagger(), loss=quartic)(batch)


@pytest.mark.parametrize("is_started", [False, True])
def test_a_restored_step_goes_on_bit_for_bit(is_started, tmp_path):
    def new_step():
        return TrainStep(tagger(dropout=0.2), optimizer="adam", threads=1)

    with new_step() as step:
        for batch in batches(3):
            step(batch)
        step.save(tmp_path / "saved.npz")
        at_the_checkpoint, expected = step.state.weights["w"], [step(batch, lr=0.1) for batch in batches(3, seed=1)]
    with new_step() as again:
        if is_started:
            again(batches(1, seed=2)[0])
        again.restore(tmp_path / "saved.npz")
        assert (again.state.step, again.state.weights["w"].tolist()) == (3, at_the_checkpoint.tolist())
        assert [again(batch, lr=0.1) for batch in batches(3, seed=1)] == expected


def test_evaluating_changes_nothing_and_agrees_with_the_trained_model():
    def largest(outputs, batch):
        return outputs["y"].max((1, 2)).mean()

    with TrainStep(tagger(dropout=0.5), metrics={"largest": largest}) as step:
        step(batches(1)[0])
        evaluation, model = step.evaluate(iter(batches(4))), step.model()
        assert (step.state.step, step.evaluate(batches(4))) == (1, evaluation)
    scores = [run_stock(model, {"x": np.float32(batch["x"])})["y"] for batch in batches(4)]
    rows, labels = (
        np.concatenate([x.reshape(-1, 4) for x in scores]),
        np.concatenate([b["label"].ravel() for b in batches(4)]),
    )
    rows, labels = rows[labels >= 0], labels[labels >= 0]
    assert evaluation.scores == pytest.approx(
        {
            "loss": (np.logaddexp.reduce(rows, 1) - rows[np.arange(len(rows)), labels]).mean(),
            "accuracy": (rows.argmax(1) == labels).mean(),
            "largest": np.concatenate([x.max((1, 2)) for x in scores]).mean(),
        },
        rel=1e-5,
    )


def test_groups_have_their_own_rate_and_decay_in_proportion_to_a_given_rate():
    def moved(lr=None, **options):
        with TrainStep(small_net(), lr=1, **options) as step:
            step(small_data(), lr=lr)
            return {name: array - step.state.weights[name] for name, array in small_net().weights.items()}

    plain, start = moved(), small_net().weights
    groups = {"*_w": {"weight_decay": 0.25}, "logits*": {"lr": 3}}
    expected = {
        name: (3 if "logits" in name else 1) * (x + 0.25 * start[name] * name.endswith("w"))
        for name, x in plain.items()
    }
    assert_close(moved(groups=groups), expected)
    assert_close(moved(0.5, groups=groups), {name: x / 2 for name, x in expected.items()})
    with pytest.raises(UsageError, match="the group 'fc2' matches no trained weight"):
        moved(groups={"fc2": {"lr": 1}})


def test_a_batch_whose_labels_are_all_ignored_moves_nothing():
    [batch] = batches(1)
    with TrainStep(tagger(own_loss=True)) as step:
        assert step({**batch, "label": np.full_like(batch["label"], -100)}) == 0
        np.testing.assert_array_equal(step.state.weights["v"], normal(3, 5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: {**b, "label": b["label"][1:]}, "differ in their number of samples"),
        (lambda b: {**b, "x": b["x"][..., :2]}, "the net takes"),
        (lambda b: {"x": b["x"]}, "no array named 'label'"),
        (lambda b: {**b, "label": b["label"] * 0 - 1}, "the label -1 of sample 0 is out of range"),
        (lambda b: None, "no samples on any rank"),
    ],
)
def test_a_bad_batch_is_named_and_the_loop_can_go_on(change, message):
    [batch] = batches(1)
    with TrainStep(tagger()) as step:
        step(batch)
        with pytest.raises(DataError, match=message):
            step(change(batch))
        step(batch)
        assert step.state.step == 2


def test_wrong_calls_are_named(tmp_path):
    with pytest.warns(DevplaceWarning, match="`epochs=` has no effect"):
        step = TrainStep(small_net(), epochs=2)
    with pytest.raises(UsageError, match="prepare"):
        step.model()
    with pytest.raises(FileError, match="cannot read"):
        step.restore(tmp_path)
    with pytest.raises(UsageError, match="Give `steps=`"):
        TrainStep(small_net(), schedule="cosine")(small_data())
    step(small_data())
    step.save(tmp_path)
    other = TrainStep(small_net(), optimizer="adam")
    other.prepare(small_data())
    with pytest.raises(TrainingError, match="`optimizer=` was sgd"):
        other.restore(tmp_path)
    step.close()
    with pytest.raises(UsageError, match="closed"):
        step(small_data())


def test_a_loss_that_compares_samples_without_gathering_them_is_pointed_out():
    def alone(outputs, batch):
        pooled = outputs["y"].mean(1)
        return (pooled @ pooled.T).max(1).mean() + pooled.std()

    with pytest.warns(DevplaceWarning, match="couples the samples"):
        Trainer(tagger(), batches(1)[0], loss=alone).plan(ranks=2)
