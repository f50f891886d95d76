"""Checkpoints, the run's folder, and faults in one process."""

import errno
import json
import os
import shutil
import signal
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from devplace import DevplaceWarning, Trainer
from devplace.errors import FileError, TrainingError, UsageError
from devplace.training import Interrupted
from devplace.training.callbacks import folder
from devplace.training.callbacks.metrics import MetricsLog
from devplace.training.checkpoints import Checkpoint
from tests.support.command_line import devplace_command
from tests.support.training_runs import (
    CAFFE2_RUNS,
    assert_like_caffe2,
    assert_same_run,
    losses_in,
    metrics_in,
    recorded,
    small_data,
    small_net,
)

# The first 10 steps of the recorded resnet_batch_norm run.
VERSION_1 = Path(__file__).with_name("checkpoint_v1.npz")


def trainer(steps=9, data=None, **options):
    settings = {"batch_size": 8, "optimizer": "adam", "lr": 0.05, "steps": steps, **options}
    return Trainer(small_net(batch_norm=True, dropout=True), data or small_data(), **settings)


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_first_and_the_rest_follows_bit_for_bit(number, tmp_path):
    options = {"schedule": "cosine", "warmup_steps": 3}
    trainer(**options).fit(tmp_path / "unbroken")
    with pytest.raises(Interrupted, match=r"after step 2 of 9.*resume=True"):
        trainer(**options).fit(tmp_path / "broken", progress=lambda _: os.kill(os.getpid(), number))
    assert trainer(**options).fit(tmp_path / "broken", resume=True).resumed_from == 2
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken", 0)


def test_resuming_drops_what_came_after_the_checkpoint(tmp_path):
    trainer().fit(tmp_path / "unbroken")
    trainer(4).fit(tmp_path / "broken")
    with (tmp_path / "broken" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "loss": 1}\n{"step": 6, "lo')
    (tmp_path / "broken" / ".checkpoint.npz.0123.part").touch()
    trainer().fit(tmp_path / "broken", resume=True)
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken", 0)
    assert [line["step"] for line in metrics_in(tmp_path / "broken")] == list(range(1, 10))
    assert contents(tmp_path / "broken").keys() == {*contents(tmp_path / "unbroken"), "checkpoint.previous.npz"}


def test_a_job_can_always_ask_to_resume(tmp_path):
    assert trainer().fit(tmp_path, resume=True).resumed_from == 0
    before = contents(tmp_path)
    result = trainer(eval_data=small_data(5)).fit(tmp_path, resume=True)
    assert (result.resumed_from, result.loss, result.evaluation.samples) == (9, None, 5)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("tuning", [[], ["--no-tuning"]], ids=["tuned", "plain"])
def test_a_checkpoint_of_version_1_resumes(tuning, tmp_path):
    arguments, record = recorded(CAFFE2_RUNS / "resnet_batch_norm")
    shutil.copy(VERSION_1, tmp_path / "checkpoint.npz")
    (tmp_path / "metrics.jsonl").write_text("".join(f'{{"loss": {loss}}}\n' for loss in record["losses"][:10]))
    assert (
        devplace_command("train", *arguments, *tuning, "-o", tmp_path, "--resume", "--json").json["resumed_from"] == 10
    )
    assert_like_caffe2("resnet_batch_norm", tmp_path)


def test_a_checkpoint_is_plain_arrays_in_the_models_layout(tmp_path):
    devplace_command("train", *recorded(CAFFE2_RUNS / "lenet")[0], "-o", tmp_path)
    with np.load(tmp_path / "checkpoint.npz", allow_pickle=False) as file:
        header, trained = json.loads(file["header"].tobytes()), np.load(CAFFE2_RUNS / "lenet" / "trained.npz")
        assert (header["version"], header["step"]) == (1, 20)
        expected = np.concatenate([trained[name].ravel() for name in header["shapes"]["parameters"]])
        np.testing.assert_allclose(file["parameters"], expected, atol=5e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 4}, "`batch_size=` was 8, and is now 4"),
        ({"seed": 1}, "`seed=` was 0"),
        ({"optimizer": "sgd"}, "`optimizer=` was adam"),
        ({"data": small_data(24)}, "the number of samples was 23"),
        ({"freeze": "fc1"}, "'fc1_w' was trained with the shape .*, and is now not trained"),
        ({"steps": 2}, "is at step 3"),
    ],
)
def test_another_run_cannot_take_a_checkpoint_over(options, message, tmp_path):
    trainer(3).fit(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(TrainingError, match=message):
        trainer(**options).fit(tmp_path, resume=True)
    assert contents(tmp_path) == before


def test_a_changed_rate_is_pointed_out(tmp_path):
    trainer(3).fit(tmp_path)
    with pytest.warns(DevplaceWarning, match=r"`lr=` was 0\.05"):
        trainer(4, lr=0.5).fit(tmp_path, resume=True)
    assert [line["lr"] for line in metrics_in(tmp_path)] == [0.05, 0.05, 0.05, 0.5]


def test_other_data_of_the_same_size_is_pointed_out(tmp_path):
    trainer(3).fit(tmp_path)
    with pytest.warns(DevplaceWarning, match="the data was 23 samples"):
        trainer(4, small_data(seed=1)).fit(tmp_path, resume=True)


def test_no_step_is_logged_twice_where_early_lines_were_removed(tmp_path):
    trainer(4).fit(tmp_path)
    (tmp_path / "metrics.jsonl").write_text('{"step": 4, "loss": 1}\n{"step": 5, "loss": 1}\n')
    trainer(6).fit(tmp_path, resume=True)
    assert [line["step"] for line in metrics_in(tmp_path)] == [4, 5, 6]


def test_damaged_and_foreign_checkpoints_are_refused(tmp_path):
    path, whole = tmp_path / "checkpoint.npz", VERSION_1.read_bytes()
    arrays = dict(np.load(VERSION_1))
    newer = np.frombuffer(arrays["header"].tobytes().replace(b'"version": 1', b'"version": 99'), np.uint8)
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for content in (b"", whole[:-40], bytes(flipped)):
        path.write_bytes(content)
        with pytest.raises(FileError, match="truncated, damaged or not a checkpoint"):
            Checkpoint.read(path)
    for change, message in [
        ({"header": newer}, "format 99.*Upgrade"),
        ({"parameters": np.array([print], object)}, "damaged"),
        ({"parameters": arrays["parameters"][1:]}, "size"),
        ({"slots/velocity": arrays["slots/velocity"].astype(str)}, "numbers"),
    ]:
        np.savez(path, **{**arrays, **change})
        with pytest.raises(FileError, match=message):
            Checkpoint.read(path)
    with zipfile.ZipFile(path, "w") as archive, archive.open("parameters.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)})
    with pytest.raises(FileError, match="truncated"):
        Checkpoint.read(path)


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(tmp_path):
    data = small_data(64)
    data["data"][43] = np.nan
    with pytest.raises(TrainingError, match="the loss is nan at step 6"):
        trainer(data=data, shuffle=False, checkpoint_every=2).fit(tmp_path)
    checkpoint = Checkpoint.read(tmp_path / "checkpoint.npz")
    assert checkpoint.step == 4
    assert all(np.isfinite(array).all() for array in checkpoint.arrays.values())
    assert len(losses_in(tmp_path)) == 5
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_weights_that_overflow_are_never_saved(tmp_path):
    with pytest.raises(TrainingError, match="weights are not finite after step 1"):
        trainer(1, lr=1e39).fit(tmp_path)
    assert not (tmp_path / "checkpoint.npz").exists()


@pytest.mark.parametrize("background_from", [0, 1 << 30], ids=["on a stream", "at once"])
def test_a_full_disk_keeps_the_earlier_checkpoint(background_from, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder, "_BACKGROUND_FROM_BYTES", background_from)
    trainer(3, checkpoint_every=1).fit(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(np.lib.format, "write_array_header_1_0", full)
    with pytest.raises(FileError, match="No space left"):
        trainer().fit(tmp_path, resume=True)
    assert contents(tmp_path).keys() == before.keys()
    assert Checkpoint.read(tmp_path / "checkpoint.npz").step == 3


def test_a_folder_that_holds_a_run_is_never_overwritten_unasked(tmp_path):
    trainer(3).fit(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(TrainingError, match=r"already holds a run.*resume=True.*overwrite=True"):
        trainer().fit(tmp_path)
    with pytest.raises(UsageError, match="one of the inputs"):
        Trainer(tmp_path, small_data()).fit(tmp_path, overwrite=True)
    other_run = MetricsLog(tmp_path / "metrics.jsonl")
    with pytest.raises(TrainingError, match="another run is writing"):
        trainer().fit(tmp_path, overwrite=True)
    other_run.close()
    assert contents(tmp_path) == before

    trainer(2).fit(tmp_path, overwrite=True)
    assert (len(losses_in(tmp_path)), (tmp_path / "notes.txt").read_text()) == (2, "mine")
    (tmp_path / "checkpoint.npz").unlink()
    with pytest.raises(TrainingError, match=r"no checkpoint\.npz to resume from"):
        trainer().fit(tmp_path, resume=True)


def test_another_graph_and_another_length_of_the_schedule_are_pointed_out(tmp_path):
    trainer(3, schedule="cosine").fit(tmp_path)
    with pytest.warns(DevplaceWarning, match="the schedule is stretched over was 3 .* and is 30"):
        trainer(30, schedule="cosine").fit(tmp_path, resume=True)
    other = trainer(30, schedule="cosine")
    ops = tuple(replace(op, type="Sigmoid") if op.type == "Tanh" else op for op in other.model.net.ops)
    with pytest.warns(DevplaceWarning, match="the model's graph was"):
        Trainer(replace(other.model, net=replace(other.model.net, ops=ops)), other.data, **vars(other.settings)).fit(
            tmp_path, resume=True
        )


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_that_is_slow_to_start_spares_one_that_finished_meanwhile(resume, tmp_path):
    class Slow(dict):
        def __getitem__(self, name):
            if not (tmp_path / "checkpoint.npz").exists():
                trainer(5).fit(tmp_path)
            return super().__getitem__(name)

    with pytest.raises(TrainingError, match=r"already holds a run|another run has written"):
        trainer(2, Slow(small_data())).fit(tmp_path, resume=resume)
    assert Checkpoint.read(tmp_path / "checkpoint.npz").step == len(losses_in(tmp_path)) == 5
