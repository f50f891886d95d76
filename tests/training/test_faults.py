"""Faults in a job of real ranks."""

import json
import re
import signal

import numpy as np
import pytest

from devplace.training.checkpoints import Checkpoint
from tests.support.command_line import DEVPLACE
from tests.support.mpi import Job, run_ranks
from tests.support.training_runs import (
    assert_same_run,
    changed,
    losses_in,
    saved,
    small_data,
    small_net,
    train_on_ranks,
)


@pytest.fixture
def small(tmp_path):
    files = saved(tmp_path, small_net(batch_norm=True, dropout=True), small_data(40))
    return [*files, "--batch-size", 8, "--optimizer", "adam", "--lr", 0.02, "--checkpoint-every", 4]


def faulty(fault, after):
    options = ["--strategy-option", f"fault={fault}", "--strategy-option", f"after={after}"]
    return ["--strategy", "tests.support.training_plugins:Faulty", *options]


def failed(*arguments):
    """What a job of two ranks says beside its progress."""
    with Job([*DEVPLACE, "train", *arguments, "--ranks", 2]) as job:
        result = job.finish()
    assert (result.status, result.out) == (1, ""), result.err
    return [line for line in result.err.splitlines() if not re.match("step |[A-Z][a-z]+: ", line)]


def test_a_run_with_dropout_that_is_killed_and_resumed_equals_an_unbroken_one(small, tmp_path):
    [message] = failed(*small, "--steps", 17, *faulty("SIGKILL", 10), "-o", tmp_path / "killed")
    assert "was killed" in message
    assert Checkpoint.read(tmp_path / "killed" / "checkpoint.npz").step == 8
    again = [*small, "--steps", 17, "--resume"]
    profiled = [*again, "--profile", tmp_path / "trace.json"]
    train_on_ranks(2, {tmp_path / "killed": again, tmp_path / "unbroken": profiled})
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken", 0)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sorted(event["pid"] for event in events if event["name"] == "exchange and update") == [0] * 17 + [1] * 17


def test_ctrl_c_saves_first(small, tmp_path):
    arguments = [*changed(small, "--checkpoint-every", 0), "--steps", 10**9, "--ranks", 2, "-o", tmp_path / "run"]
    metrics = tmp_path / "run" / "metrics.jsonl"
    with Job([*DEVPLACE, "train", *arguments]) as job:
        job.wait_until(lambda: metrics.exists() and metrics.stat().st_size)
        job.process.send_signal(signal.SIGINT)
        result = job.finish()
    steps = len(losses_in(tmp_path / "run"))
    assert result.status == 1
    assert result.err.splitlines()[-1].startswith(f"error: stopped by a signal after step {steps} ")
    assert Checkpoint.read(tmp_path / "run" / "checkpoint.npz").step == steps


def test_an_exception_on_one_rank_ends_the_job(small, tmp_path):
    lines = failed(*small, *faulty("exception", 2), "-o", tmp_path / "run")
    assert lines[0].startswith("error: rank 1 failed with ZeroDivisionError")


def test_a_stall_names_the_missing_rank(small, tmp_path):
    [message] = failed(*small, *faulty("stall", 2), "-o", tmp_path / "run")
    assert "rank 1" in message
    assert "stall" in message


def test_a_loss_that_is_not_finite_on_one_rank_keeps_the_last_good_checkpoint(small, tmp_path):
    data = small_data(40)
    data["data"][39] = np.inf
    np.savez(tmp_path / "bad.npz", **data)
    [message] = failed(small[0], *small[3:], "--data", tmp_path / "bad.npz", "--no-shuffle", "-o", tmp_path / "run")
    assert "the loss is nan at step 5" in message
    assert Checkpoint.read(tmp_path / "run" / "checkpoint.npz").step == 4


def test_ranks_with_different_weights_are_refused(small, tmp_path):
    small_net(batch_norm=True, dropout=True).with_weights({"fc1_b": np.ones(8, "f")}).save(tmp_path / "other")
    first, second = (
        [*DEVPLACE, "train", net, *small[1:], "-o", tmp_path / "run"] for net in (small[0], tmp_path / "other")
    )
    result = run_ranks(1, *first, ":", "-n", 1, *second, status=1)
    assert result.err.count("the ranks disagree on the model") == 1
    assert not (tmp_path / "run").exists()
