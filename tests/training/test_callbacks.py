"""Callbacks and metrics of one's own, the validation split, the best model, early stopping and TensorBoard."""

import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from devplace import Trainer
from devplace.errors import UsageError
from devplace.training import Callback
from devplace.training.checkpoints import Checkpoint
from tests.support.command_line import devplace_command
from tests.support.training_runs import assert_close, losses_in, metrics_in, saved, small_data, small_net, weights_in

DATA = small_data()
# The better the net learns the data, the worse it does on these.
OPPOSITE = {**DATA, "label": DATA["data"][:, :3].argmin(1)}


def confidence(outputs, batch):
    return outputs["out"].max(1).mean()


def brier(outputs, batch):
    return ((outputs["out"] - np.eye(3, like=outputs["out"])[batch["label"]]) ** 2).sum(1)


class Recorder(Callback):
    def __init__(self):
        self.calls = []

    def on_start(self, run):
        self.calls.append(("start", run.step))

    def on_step(self, run):
        run.log("norm", np.linalg.norm(run.state.weights["fc1_w"]))
        if run.step == 4:
            run.stop()

    def on_evaluation(self, run):
        self.calls.append(("evaluation", run.step, run.evaluation.samples))

    def on_end(self, run):
        self.calls.append(("end", run.step))


def test_a_callback_sees_the_run_logs_and_ends_it(tmp_path):
    result = Trainer(small_net(), DATA, eval_data=DATA, batch_size=8, epochs=9, callbacks=[own := Recorder()]).fit(
        tmp_path
    )
    assert own.calls == [("start", 0), ("evaluation", 3, 23), ("evaluation", 4, 23), ("end", 4)]
    assert (result.steps, result.stopped_early, Checkpoint.read(tmp_path / "checkpoint.npz").step) == (4, True, 4)
    assert metrics_in(tmp_path)[-1]["eval_loss"] == pytest.approx(result.evaluation.loss)
    assert metrics_in(tmp_path)[-1]["norm"] == pytest.approx(np.linalg.norm(weights_in(tmp_path)["fc1_w"]))


def test_the_best_model_is_kept_and_patience_ends_the_run_for_good(tmp_path):
    def trainer(**options):
        return Trainer(small_net(), DATA, eval_data=OPPOSITE, lr=0.5, **options)

    patient = {"epochs": 30, "keep_best": True, "patience": 3}
    trainer(**patient | {"epochs": 2}).fit(tmp_path / "run")
    result = trainer(**patient).fit(tmp_path / "run", resume=True)
    best = 1 + np.argmin([line["eval_loss"] for line in metrics_in(tmp_path / "run")])
    assert (result.best_step, result.steps, result.stopped_early) == (best, best + 3, True)
    trainer(steps=int(best)).fit(tmp_path / "short")
    assert_close(weights_in(tmp_path / "run" / "best"), weights_in(tmp_path / "short"), 0)
    assert trainer(**patient).fit(tmp_path / "run", resume=True).loss is None
    trainer().fit(tmp_path / "run", overwrite=True)
    assert not list((tmp_path / "run").glob("best/*"))


def test_the_validation_split_shares_no_sample_with_training(tmp_path):
    seen = []

    def spy(outputs, batch):
        seen.extend(batch["row"].tolist())
        return 0

    result = Trainer(small_net(), {**DATA, "row": np.arange(23)}, validation_split=0.3, metrics={"spy": spy}).fit(
        tmp_path / "a"
    )
    rest = np.setdiff1d(np.arange(23), seen)
    assert (result.evaluation.samples, len(rest)) == (7, 16)
    Trainer(small_net(), {name: array[rest] for name, array in DATA.items()}).fit(tmp_path / "b")
    assert losses_in(tmp_path / "a") == pytest.approx(losses_in(tmp_path / "b"))


def events_in(folder):
    for file in sorted(folder.glob("events.*")):
        content, at = file.read_bytes(), 0
        while at < len(content):
            (size,) = struct.unpack_from("<Q", content, at)
            yield Event.FromString(content[at + 12 : at + 12 + size])
            at += size + 16


def test_the_command_takes_a_loss_a_metric_and_groups_and_writes_events(tmp_path):
    options = ["--loss", f"{__name__}:brier", "--metric", f"{__name__}:confidence", "--monitor", "max:confidence"]
    options += ["--keep-best", "--validation-split", 0.2, "--group", "fc1*:lr=0,weight-decay=0", "--tensorboard"]
    arguments = [*saved(tmp_path, small_net(), DATA), *options, "--lr", 0.5, "--epochs", 3, "-o", tmp_path / "run"]
    report, lines = devplace_command("train", *arguments, "--json").json, metrics_in(tmp_path / "run")
    assert report["best_step"] == 1 + np.argmax([line["eval_confidence"] for line in lines])
    assert_close(weights_in(tmp_path / "run"), {"fc1_w": small_net().weights["fc1_w"]}, 0)
    logged = {
        (x.tag, event.step): x.simple_value
        for event in events_in(tmp_path / "run/tensorboard")
        for x in event.summary.value
    }
    for tag, key in {"training/loss": "loss", "validation/confidence": "eval_confidence"}.items():
        assert [logged[tag, step] for step in (1, 2, 3)] == pytest.approx([line[key] for line in lines])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "`patience=` needs `eval_data=`"),
        ({"validation_split": 0.5, "eval_data": DATA}, "exclude each other"),
        ({"validation_split": 0.01}, "leaves one side empty"),
        ({"eval_data": DATA, "keep_best": True, "monitor": "acuracy"}, "Did you mean 'accuracy'"),
        ({"eval_data": DATA, "keep_best": True, "monitor": "c", "metrics": {"c": confidence}}, "which way"),
        ({"eval_data": DATA, "keep_best": True, "monitor": "accuracy", "loss": brier}, "gives no accuracy"),
        ({"callbacks": [print]}, "devplace.training.Callback"),
        ({"groups": {"*": {"momentum": 0}}}, "lr or weight_decay"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        Trainer(small_net(), DATA, **options).plan()
