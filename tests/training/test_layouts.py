"""Recurrent, branching and ragged nets, against the runs of tools/caffe2_side/record_sequence_runs.py."""

import json

import numpy as np
import pytest

import devplace
from devplace.errors import DataError, UsageError
from devplace.net.schema import TensorProtos
from devplace.training import Trainer, TrainStep, losses
from tests.support.command_line import devplace_command
from tests.support.formats import minidb_bytes, written
from tests.support.mpi import ROOT
from tests.support.training_runs import assert_close, losses_in, train_on_ranks, weights_in

pytestmark = pytest.mark.filterwarnings("ignore:.*optimizer")

RUNS = ROOT / "tests" / "training" / "sequence_runs"
EXPORTS = ROOT / "tests" / "training" / "time_major_exports"
NAMES = sorted(folder.name for folder in RUNS.iterdir())
SAMPLES = 14


class Run:
    def __init__(self, name):
        self.folder = RUNS / name
        vars(self).update(json.loads((self.folder / "run.json").read_text()))
        self.net, self.data = self.folder / "train_net.pb", dict(np.load(self.folder / "data.npz"))
        self.options = {"init": self.folder / "init_net.pb", "lr": self.lr}

    def trainer(self, data=None, **options):
        usual = {"batch_size": self.batch_size, "steps": len(self.losses), "shuffle": False}
        return Trainer(self.net, self.data if data is None else data, **self.options | usual | options)

    def arguments(self):
        files = [self.net, "--init", self.options["init"], "--data", self.folder / "data.npz"]
        return [*files, "--lr", self.lr, "--batch-size", self.batch_size, "--steps", len(self.losses), "--no-shuffle"]

    def sample(self, index):
        def of(array, place):
            return (
                np.split(array, self.data[place].cumsum())[index]
                if isinstance(place, str)
                else array.take(index, place)
            )

        return {name: of(self.data[name], place) for name, place in self.layouts.items()}

    def batch(self, rows):
        samples = [self.sample(index) for index in rows]

        def joined(parts, place):
            return np.concatenate(parts) if isinstance(place, str) else np.stack(parts, place)

        return {name: joined([each[name] for each in samples], place) for name, place in self.layouts.items()}

    def batches(self):
        return [self.batch(range(SAMPLES)[at : at + self.batch_size]) for at in range(0, SAMPLES, self.batch_size)]

    def database(self, path, items=None):
        def tensor(name, array):
            kind, field = {"f4": (1, "float_data"), "i4": (2, "int32_data"), "i8": (10, "int64_data")}[
                array.dtype.str[1:]
            ]
            # Writers often leave out the shape of a list.
            dims = array.shape if array.ndim > 1 else ()
            return {"name": name, "data_type": kind, "dims": dims, field: array.ravel().tolist()}

        records = ([tensor(*part) for part in item.items()] for item in items or map(self.sample, range(SAMPLES)))
        values = (TensorProtos(protos=record).SerializeToString() for record in records)
        return written(path, minidb_bytes({b"%02d" % index: value for index, value in enumerate(values)}))

    def assert_reached(self, found, weights):
        np.testing.assert_allclose(found, self.losses, atol=2e-5)
        assert_close(weights, np.load(self.folder / "trained.npz"), 5e-5)

    def assert_reached_in(self, folder):
        self.assert_reached(losses_in(folder), weights_in(folder))


@pytest.mark.parametrize("name", NAMES)
def test_a_loop_of_ones_own_takes_the_batches_that_caffe2_was_fed(name):
    run = Run(name)
    with TrainStep(run.net, **run.options, accumulate=2) as step:
        run.assert_reached([step(batch) for batch in run.batches() * 2], step.state.weights)
        found = {key: layout["lengths"] or layout["axis"] for key, layout in step.plan()["layouts"].items()}
    assert {key: place for key, place in found.items() if place} == {k: x for k, x in run.layouts.items() if x}


def test_ranks_share_a_file_by_sample(tmp_path):
    names = ["embedded_gru", "bags", "packed_lstm"]
    train_on_ranks(2, {tmp_path / name: Run(name).arguments() for name in names})
    for name in names:
        Run(name).assert_reached_in(tmp_path / name)


@pytest.mark.parametrize("name", ["stacked_lstm", "bags"])
@pytest.mark.parametrize("form", ["database", "samples", "batches"])
def test_other_forms_of_data_give_the_same_run(tmp_path, name, form):
    run = Run(name)
    samples = [run.sample(index) for index in range(SAMPLES)]
    data = {"database": run.database(tmp_path / "db"), "samples": samples, "batches": run.batches()}[form]
    for steps in (4, 6) if name == "bags" else (6,):  # One of them is resumed.
        run.trainer(data, steps=steps, **{"batch_size": 64} if form == "batches" else {}).fit(tmp_path, resume=True)
    run.assert_reached_in(tmp_path)


@pytest.mark.parametrize("name", ["batch_first_rnn", "bags"])
def test_shuffling_and_validation_keep_each_sample_whole(tmp_path, name):
    run, seen = Run(name), []

    def note(outputs, batch):
        seen.append(batch)
        return 0.0

    trainer = run.trainer(
        lr=0, steps=1, batch_size=SAMPLES, shuffle=True, eval_data=run.batch(range(5)), metrics={"m": note}
    )
    result = trainer.fit(tmp_path)
    assert result.evaluation.loss == pytest.approx(run.losses[0], abs=1e-5)
    np.testing.assert_equal(seen[0], run.batch(range(5)))
    with TrainStep(run.net, **run.options) as step:
        assert result.loss == pytest.approx(step(run.data), abs=1e-5)


@pytest.mark.parametrize("stored_axis", [0, 1])
def test_an_attached_loss_and_a_function_take_targets_of_sequences(stored_axis):
    run = Run("stacked_lstm")

    def loss(outputs, batch):
        return losses.cross_entropy(outputs["logits"], batch["classes"], axis=-1)

    for chosen in ({"target": "classes"}, {"loss": loss})[: 1 + stored_axis]:
        told = {} if stored_axis else {"batch_axes": {"classes": 0}}
        with TrainStep(run.net, **run.options, output="logits", **chosen, **told) as step:
            batches = [x | {"classes": np.moveaxis(x["target"], 1, stored_axis)} for x in run.batches()]
            run.assert_reached([step(batch) for batch in batches * 2], step.state.weights)


def test_a_function_gets_a_target_for_each_value_and_a_built_in_loss_refuses_it():
    run = Run("bags")
    batch = run.data | {"wanted": np.ones((len(run.data["points"]), 3), np.float32)}
    batch = {name: batch[name] for name in ("points", "other_lengths", "wanted")}

    def loss(outputs, batch):
        return (outputs["sum"].sum() - batch["wanted"].sum()) ** 2

    with TrainStep(run.net, **run.options, output="sum", loss=loss) as step:
        weights = devplace.load(run.net, run.options["init"]).weights
        total = np.tanh(batch["points"] @ weights["each_w"].T + weights["each_b"]).sum()
        assert step(batch) == pytest.approx((total - batch["wanted"].sum()) ** 2, rel=1e-5)
    with pytest.raises(UsageError, match="'wanted' is ragged"):
        run.trainer(batch, output="sum", loss="mse").plan()


def test_the_plan_shows_how_the_samples_lie_and_options_overrule_it():
    said = devplace_command("train", *Run("packed_lstm").arguments(), "--dry-run").out
    assert "tokens counted by lengths, for a PackSegments" in said
    said = devplace_command("train", *Run("embedded_gru").arguments(), "--dry-run", "--batch-axes", "tokens=1").out
    assert "tokens along axis 1, as given" in said
    given = ["--dry-run", "--json", "--lengths", "points=lengths"]
    assert devplace_command("train", *Run("bags").arguments(), *given).json["layouts"]["points"]["lengths"] == "lengths"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("stacked_lstm", lambda data: {"target": data["target"].T}, "loss changes with the order of the samples"),
        ("stacked_lstm", lambda data: {"input": data["input"].swapaxes(0, 1)}, "'input' has 5, 'h0' has 14"),
        ("stacked_lstm", lambda data: {"input": data["input"][0, :, 0]}, "cannot have its samples along axis 1"),
        ("stacked_lstm", lambda data: {"input": data["input"][..., :2]}, r"'input' has the shape \[N, 5, 2\]"),
        ("bags", lambda data: {"ids": data["ids"][1:]}, "the lengths in 'lengths' of the dataset add up to"),
        ("bags", lambda data: {"lengths": data["lengths"].cumsum()}, "lengths and not offsets"),
        ("bags", lambda data: {"lengths": -data["lengths"]}, "one whole number from 0 up"),
        ("bags", lambda data: {"ids": np.append(data["ids"][:-1], -1)}, "the id -1 of sample 13 is out of range"),
        ("bags", lambda data: {"other_ids": data["other_ids"] + 9}, "its table has 9 rows"),
        ("bags", lambda data: {"lengths": None}, "no array named 'lengths'"),
    ],
)
def test_data_that_lies_otherwise_is_refused(name, change, message):
    run = Run(name)
    data = {key: array for key, array in (run.data | change(run.data)).items() if array is not None}
    with pytest.raises(DataError, match=message):
        run.trainer(data).plan()


@pytest.mark.parametrize(("name", "size"), [("stacked_lstm", 4), ("bags", 4), ("bags", 1)])
def test_records_may_be_whole_batches_as_a_reader_of_batch_size_0_takes_them(tmp_path, name, size):
    run = Run(name)
    batches = [run.batch(range(SAMPLES)[start : start + size]) for start in range(0, SAMPLES, size)]
    run.trainer(run.database(tmp_path / "db", batches)).fit(tmp_path)
    run.assert_reached_in(tmp_path)


def test_a_first_state_that_the_init_net_repeats_for_one_batch_size_serves_any(tmp_path):
    run, names = Run("stacked_lstm"), ["h0", "c0", "h1", "c1"]
    model = devplace.load(run.net, run.options.pop("init"))
    filled = model.with_weights({name: np.full((1, 5, 4), 0.3, np.float32) for name in names})
    data = {name: np.full_like(array, 0.3) if name in names else array for name, array in run.data.items()}
    with TrainStep(model) as step:
        expected = step.evaluate(data).loss
    Trainer(filled, {k: x for k, x in data.items() if k not in names}, batch_size=SAMPLES).fit(tmp_path)
    assert losses_in(tmp_path) == pytest.approx([expected], abs=1e-6)


def test_a_record_with_a_wrong_length_is_named(tmp_path):
    run = Run("bags")
    sample = run.sample
    run.sample = lambda index: sample(index) | ({"lengths": np.int32(7)} if index == 9 else {})
    with pytest.raises(DataError, match=r"sample 9 of .* but its 'lengths' is 7"):
        run.trainer(run.database(tmp_path / "db")).fit(tmp_path)


def test_an_array_that_is_not_read_cannot_be_given_a_layout():
    with pytest.raises(UsageError, match=r"names 'token', which the model does not read. Did you mean 'tokens'"):
        Run("embedded_gru").trainer(batch_axes={"token": 1}).plan()


def test_an_onnx_model_takes_ragged_values_when_it_is_told_their_lengths(tmp_path):
    run = Run("bags")
    lengths = {name: place for name, place in run.layouts.items() if place}
    inputs = {name: (x.dtype, [None if name in lengths else "B", *x.shape[1:]]) for name, x in run.data.items()}
    model = devplace.to_onnx(devplace.load(run.net, run.options["init"]), inputs=inputs, outputs=["loss"])
    Trainer(model, run.data, lr=run.lr, batch_size=5, steps=6, shuffle=False, lengths=lengths).fit(tmp_path)
    np.testing.assert_allclose(losses_in(tmp_path), run.losses, atol=2e-5)


@pytest.mark.parametrize("model", sorted(EXPORTS.glob("*.onnx")), ids=lambda path: path.stem)
def test_time_major_models_train_as_in_pytorch(tmp_path, model):
    data = dict(np.load(model.with_suffix(".npz")))
    expected = data.pop("losses")
    Trainer(model, data, lr=0.5, batch_size=5, epochs=2, shuffle=False).fit(tmp_path)
    np.testing.assert_allclose(losses_in(tmp_path), expected, atol=2e-5)
