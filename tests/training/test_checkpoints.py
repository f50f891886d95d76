"""When checkpoints are taken, writing them beside the steps, and falling back to the one before."""

import shutil
import signal
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from devplace import DevplaceWarning, Trainer
from devplace.errors import FileError, TrainingError
from devplace.training import Callback, Interrupted, snapshots
from devplace.training.callbacks import folder, saving
from devplace.training.checkpoints import Checkpoint
from devplace.training.step import TrainStep
from tests.support.caffe2_recipes import arguments, unpacked
from tests.support.command_line import devplace_command
from tests.support.training_runs import assert_close, assert_same_run, changed, small_data, small_net, weights_in
from tests.training.test_tables import embedding_model, samples

LAST, PREVIOUS = "checkpoint.npz", "checkpoint.previous.npz"


class Killed(BaseException):
    pass


class AfterEachStep(Callback):
    def __init__(self, action):
        self.action = action

    def on_step(self, run):
        self.action(run)


def kill_at(step):
    def kill(run):
        if run.step == step:
            raise Killed

    return [AfterEachStep(kill)]


def trainer(steps=9, **options):
    settings = {"batch_size": 8, "optimizer": "adam", "lr": 0.05, "steps": steps, "checkpoint_every": 3, **options}
    return Trainer(small_net(batch_norm=True, dropout=True), small_data(), **settings)


def steps_saved(path):
    return [Checkpoint.read(path / name).step for name in (PREVIOUS, LAST)]


@pytest.fixture
def slow_disk(monkeypatch):
    """No checkpoint is written before the next is due or the run ends, so steps that waited for one would hang."""
    is_awaited, write, wait = threading.Event(), folder.RunFolder._write, folder.RunFolder.wait

    def late(*given, **named):
        assert is_awaited.wait(60)
        write(*given, **named)

    def release(self):
        is_awaited.set()
        try:
            wait(self)
        finally:
            is_awaited.clear()

    monkeypatch.setattr(folder, "_BACKGROUND_FROM_BYTES", 0)
    monkeypatch.setattr(folder.RunFolder, "_write", late)
    monkeypatch.setattr(folder.RunFolder, "wait", release)


def assert_same_arrays(found, expected):
    found, expected = dict(np.load(found)), dict(np.load(expected))
    assert found.keys() == expected.keys()
    for name in found.keys() - {"header"}:
        np.testing.assert_array_equal(found[name], expected[name], name)


def test_a_checkpoint_has_the_tables_of_its_step_though_later_steps_have_changed_them(slow_disk, tmp_path):
    for steps in (2, 4):
        options = {"optimizer": "adagrad", "batch_size": 5, "steps": steps, "checkpoint_every": 2}
        Trainer(embedding_model(), samples(), **options).fit(tmp_path / str(steps))

    assert_same_arrays(tmp_path / "4" / PREVIOUS, tmp_path / "2" / LAST)


@pytest.mark.parametrize("name", ["adagrad_rowwise", "adam", "one_table_thrice", "sparse_replicas"])
def test_so_has_that_of_a_nets_own_optimizer(name, slow_disk, tmp_path, monkeypatch):
    case, taken = unpacked(tmp_path) / name, []
    monkeypatch.setattr(folder, "Snapshot", lambda *given: taken.append(snapshots.Snapshot(*given)) or taken[-1])
    for steps in (2, 4):
        given = changed(arguments(case), "--steps", steps)
        devplace_command("train", *given, "--checkpoint-every", 2, "-o", tmp_path / str(steps))

    assert_same_arrays(tmp_path / "4" / PREVIOUS, tmp_path / "2" / LAST)
    assert taken[0]._rows


def test_a_snapshot_costs_the_rows_that_change_and_not_the_table():
    random = np.random.default_rng(0)
    table = random.standard_normal((1 << 17, 64), np.float32)
    expected, start = table.reshape(-1).copy(), 0
    tracemalloc.start()
    snapshot = snapshots.Snapshot([table], {"table": [table]})
    for chunk in snapshot.chunks(table):
        assert np.array_equal(chunk, expected[start : start + chunk.size])
        start += chunk.size
        for _ in range(3):
            snapshot.keep("table", ids := random.integers(0, len(table), 200))
            table[ids] += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert start == table.size
    assert peak < table.nbytes / 4


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_a_table_that_overflows_is_never_saved(tmp_path):
    with pytest.raises(TrainingError, match="weights are not finite after step 1"):
        Trainer(embedding_model(), samples(), steps=1, groups={"table": {"lr": 1e300}}).fit(tmp_path)
    assert not (tmp_path / LAST).exists()


def test_checkpoints_are_taken_by_time(tmp_path, monkeypatch):
    now, seen = [0.0], set()

    def tick(_):
        now[0] += 1
        seen.update([Checkpoint.read(tmp_path / LAST).step] if (tmp_path / LAST).exists() else [])

    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: now[0]))
    trainer(150, checkpoint_every=0, checkpoint_seconds=60, callbacks=[AfterEachStep(tick)]).fit(tmp_path)

    first, second = sorted(seen)
    assert 60 <= first <= 63
    assert 60 <= second - first <= 63


@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_a_lost_checkpoint_gives_way_to_the_one_before(fault, tmp_path):
    trainer().fit(tmp_path / "unbroken")
    trainer(5).fit(run := tmp_path / "run")
    assert steps_saved(run) == [3, 5]
    (run / LAST).write_bytes((run / LAST).read_bytes()[:-9]) if fault == "damaged" else (run / LAST).unlink()

    with pytest.warns(DevplaceWarning, match=f"checkpoint.npz is {fault}.*at step 3"), pytest.raises(Killed):
        trainer(callbacks=kill_at(7)).fit(run, resume=True)

    assert steps_saved(run) == [3, 6]
    trainer().fit(run, resume=True)
    assert_same_run(run, tmp_path / "unbroken", 0)


def test_two_damaged_checkpoints_or_a_newer_format_stop_the_run(tmp_path):
    trainer(5).fit(tmp_path)
    arrays = dict(np.load(tmp_path / LAST))
    newer = np.frombuffer(arrays["header"].tobytes().replace(b'"version": 1', b'"version": 99'), np.uint8)
    np.savez(tmp_path / LAST, **arrays | {"header": newer})
    with pytest.raises(FileError, match="Upgrade"):
        trainer().fit(tmp_path, resume=True)
    for name in (LAST, PREVIOUS):
        (tmp_path / name).write_text("?")
    with pytest.raises(FileError, match=r"checkpoint\.npz is damaged, and .*previous\.npz is truncated"):
        trainer().fit(tmp_path, resume=True)


def test_on_a_tight_disk_the_oldest_checkpoint_makes_room(tmp_path, monkeypatch):
    present, write = [], Checkpoint.write_to
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    monkeypatch.setattr(
        Checkpoint, "write_to", lambda *given: present.append([x.name for x in tmp_path.glob("c*")]) or write(*given)
    )
    trainer().fit(tmp_path)

    assert present == [[], [LAST], [LAST]]
    assert steps_saved(tmp_path) == [6, 9]


def test_a_model_stays_only_until_a_later_checkpoint_is_there(tmp_path):
    trainer(4).fit(tmp_path)
    with pytest.raises(Killed):
        trainer(callbacks=kill_at(5)).fit(tmp_path, resume=True)
    assert (tmp_path / "model.onnx").exists()

    with pytest.raises(Interrupted):
        trainer().fit(tmp_path, resume=True, progress=interrupt)

    assert {file.name for file in tmp_path.iterdir()} == {LAST, PREVIOUS, "metrics.jsonl", "curves.svg"}


def interrupt(_):
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("killed_in", ["measure", "save_model"])
def test_a_kill_during_an_evaluation_costs_neither_it_nor_the_best_model(killed_in, tmp_path, monkeypatch):
    def kill(*_):
        raise Killed

    opposite = {**small_data(), "label": small_data()["data"][:, :3].argmin(1)}
    options = {"eval_data": opposite, "keep_best": True, "patience": 2, "lr": 0.3}
    expected = trainer(60, **options).fit(tmp_path / "unbroken")
    monkeypatch.setattr(TrainStep, killed_in, kill)
    with pytest.raises(Killed):
        trainer(60, **options).fit(tmp_path / "run")
    monkeypatch.undo()
    result = trainer(60, **options).fit(tmp_path / "run", resume=True)

    assert (result.resumed_from, result.best_step, result.steps) == (3, 3, expected.steps)
    assert_close(weights_in(tmp_path / "run" / "best"), weights_in(tmp_path / "unbroken" / "best"), 0)
