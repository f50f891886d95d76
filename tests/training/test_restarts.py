"""Ranks that are lost or slow."""

import json

import pytest

import devplace
from devplace.distributed import Communicator, RankLost, waits
from devplace.errors import DevplaceWarning, TrainingError, UsageError
from devplace.training.restarts import with_restarts
from tests.support.command_line import DEVPLACE
from tests.support.mpi import Job
from tests.support.training_runs import assert_same_run, saved, small_data, small_net


def trained(*arguments):
    with Job([*DEVPLACE, "train", *arguments, "--strategy", "tests.support.training_plugins:Unlucky"]) as job:
        result = job.finish()
    assert result.status == 0, result.err
    return result


def test_a_run_that_loses_a_rank_twice_ends_as_an_unbroken_one_in_which_the_slow_rank_is_named(tmp_path):
    files = saved(tmp_path, small_net(batch_norm=True, dropout=True), small_data(40))
    run = [*files, "--batch-size", 8, "--optimizer", "adam", "--checkpoint-every", 4, "--steps", 17, "--ranks", 2]
    for fault in ("6.SIGKILL", "13.SIGSTOP"):
        (tmp_path / fault).touch()
    options = ["--max-restarts", 2, "--overwrite", "--strategy-option", f"folder={tmp_path}"]
    said = trained(*run, "-o", tmp_path / "broken", *options).err
    first, second = (line for line in said.splitlines() if "Restart" in line)
    assert ("killed by signal 9" in first, "stalled" in second, "2 of 2, from the last" in second) == (True,) * 3
    slow = trained(*run, "-o", tmp_path / "unbroken", "--strategy-option", "delay=0.15", "--profile", tmp_path / "t")
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken", 0)
    assert "Rank 1 was slow" in slow.out
    events = json.loads((tmp_path / "t").read_text())["traceEvents"]
    assert sum(event["pid"] == 0 and event["name"] == "wait for rank 1" for event in events) > 8


@pytest.mark.parametrize(
    ("holds_a_run", "overwrite", "saves", "resumes"),
    [(False, False, False, True), (True, True, False, False), (True, False, False, False), (True, True, True, True)],
)
def test_a_restart_never_takes_up_an_earlier_run(tmp_path, holds_a_run, overwrite, saves, resumes):
    if holds_a_run:
        (tmp_path / "checkpoint.npz").write_text("an earlier run")
    calls = []

    def attempt(resumes):
        calls.append(resumes)
        if saves:
            (tmp_path / "new").write_text("this run")
            (tmp_path / "new").replace(tmp_path / "checkpoint.npz")
        raise RankLost("rank 1 was killed. Go on.")

    with pytest.warns(DevplaceWarning, match="killed. Restart 1 of 1"), pytest.raises(RankLost):
        with_restarts(attempt, tmp_path, 1, overwrite=overwrite)
    assert calls == [False, resumes]


def test_other_faults_are_not_retried_and_one_process_cannot_restart(tmp_path):
    errors = [TrainingError("the loss is nan"), TrainingError("a second try")]

    def attempt(_):
        raise errors.pop(0)

    with pytest.raises(TrainingError, match="nan"):
        with_restarts(attempt, tmp_path, 1, overwrite=False)
    with pytest.raises(UsageError, match="needs 2 or more"):
        devplace.Trainer(small_net(), small_data(8)).fit(tmp_path, max_restarts=1)


def test_waits_are_put_down_to_the_rank_that_waited_least_also_when_steps_are_joined(monkeypatch):
    class Three(Communicator):
        size = 3

        def allreduce(self, array):
            array[1:] = [[2e9, 9e9, 9e9], [6e9, 1e9, 9e9]]

    monkeypatch.setattr(waits, "_MOST_PERIODS", 4)
    ledger = waits.WaitLedger()
    for _ in range(6):
        monkeypatch.setattr(waits.CLOCK, "_period", (2_000_000_000, 1, 1) if _ < 4 else (1_000_000_000, 1, 1))
        ledger.note_step()
    # Rank 0 waited 4, 4 and 1 seconds in the three periods.
    assert ledger.settle(Three()) == ((0, 2, 3), (8, 0, 8), (8, 4, 0))
