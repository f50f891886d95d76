"""Real ranks under mpiexec. Each test does several runs in one job."""

import numpy as np
import pytest

from devplace import Trainer
from tests.support.command_line import devplace_command
from tests.support.stock_onnxruntime import run_stock
from tests.support.training_runs import (
    CAFFE2_RUNS,
    DIGITS,
    UNTRAINED_DIGITS,
    assert_close,
    assert_like_caffe2,
    assert_same_run,
    changed,
    metrics_in,
    recorded,
    saved,
    small_data,
    small_net,
    train_on_ranks,
    weights_in,
)

PLUGINS = "tests.support.training_plugins"


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_give_what_one_process_would(ranks, tmp_path):
    caffe2 = {
        tmp_path / strategy / name: [*recorded(CAFFE2_RUNS / name)[0], "--strategy", strategy]
        for name in ("lenet", "resnet_batch_norm")
        for strategy in ("allreduce", "parameter-server")
    }
    # An epoch ends with a batch of one sample, which leaves the other ranks with none.
    small = saved(tmp_path, small_net(batch_norm=True, dropout=True), small_data(22))
    np.savez(tmp_path / "held out.npz", **small_data(3, seed=1))
    small += ["--eval-data", tmp_path / "held out.npz", "--sync-batch-norm", "--lr", 0.1, "--momentum", 0.5]
    uneven = {
        tmp_path / "short": [*small, "--batch-size", 7, "--epochs", 2, "--clip-norm", 0.5],
        tmp_path / "accumulated": [*small, "--batch-size", 3, "--accumulate", 3, "--strategy", f"{PLUGINS}:PlainSum"],
        tmp_path / "overlapped": [*small, "--batch-size", 11, "--freeze", "bn", "--strategy", f"{PLUGINS}:EarlySum"],
    }
    # One process began this run, and another will end it.
    handed_on = [*small, "--batch-size", 7, "--clip-norm", 0.5, "--resume", "--steps"]
    devplace_command("train", *handed_on, 2, "--no-tuning", "-o", tmp_path / "handed on")

    train_on_ranks(ranks, {**caffe2, **uneven, tmp_path / "handed on": [*handed_on, 5]})

    for folder in caffe2:
        assert_like_caffe2(folder.name, folder)
    for folder, arguments in uneven.items():
        alone = tmp_path / "alone" / folder.name
        devplace_command("train", *changed(arguments, "--strategy", "allreduce"), "-o", alone)
        assert_same_run(folder, alone)
        for measure in ("eval_loss", "eval_accuracy"):
            assert metrics_in(folder)[-1][measure] == pytest.approx(metrics_in(alone)[-1][measure], abs=1e-5)
    devplace_command("train", *handed_on, 8, "-o", tmp_path / "handed on")
    assert_same_run(tmp_path / "handed on", tmp_path / "short")


def test_every_strategy_learns_the_digits_on_four_ranks(tmp_path):
    digits = [*UNTRAINED_DIGITS, "--eval-data", DIGITS / "test.npz", "--eval-every", 1000, "--batch-size", 32]
    digits += ["--epochs", 5, "--lr", 0.03, "--momentum", 0.8, "--schedule", "cosine", "--warmup-steps", 10]
    strategies = ("allreduce", "parameter-server", "neighbors", "local-sgd", "batched-server")
    runs = {tmp_path / name: [*digits, "--strategy", name] for name in strategies}
    # Replicas, their optimizers and their running statistics all differ between ranks.
    small = [*saved(tmp_path, small_net(batch_norm=True, dropout=True), small_data(32)), "--momentum", 0.9, "--resume"]
    small += ["--batch-size", 16, "--lr", 0.2]
    for name in ("neighbors", "local-sgd"):
        runs[tmp_path / name / "unbroken"] = [*small, "--strategy", name, "--steps", 11]
        runs[tmp_path / name / "broken"] = [*small, "--strategy", name, "--steps", 3]
        runs[f"{tmp_path / name / 'broken'}/."] = [*small, "--strategy", name, "--steps", 11]

    train_on_ranks(4, runs)

    test = np.load(DIGITS / "test.npz")
    for name in strategies:
        accuracy = (run_stock(tmp_path / name / "model.onnx", test)["prob"].argmax(1) == test["label"]).mean()
        last = metrics_in(tmp_path / name)[-1]
        assert accuracy > 0.95, name
        assert last["eval_accuracy"] == pytest.approx(accuracy), name
        assert ("spread" in last) == (name in ("neighbors", "local-sgd"))
    for name in ("neighbors", "local-sgd"):
        assert_same_run(tmp_path / name / "broken", tmp_path / name / "unbroken", 0)


def test_the_library_starts_ranks_and_averages_their_running_statistics(tmp_path):
    model, data = small_net(batch_norm=True), small_data(5)
    result = Trainer(model, data, shuffle=False).fit(tmp_path, ranks=2)
    assert (result.ranks, result.steps) == (2, 1)
    x = (data["data"] @ model.weights["fc1_w"].T).reshape(5, 4, 2)
    variance = 0.6 * x[:3].var((0, 2), ddof=1) + 0.4 * x[3:].var((0, 2), ddof=1)
    assert_close(weights_in(tmp_path), {"bn_rm": 0.2 * x.mean((0, 2)), "bn_riv": 0.8 + 0.2 * variance})
