"""Small training runs. As a program, it runs the `devplace` commands in its argument on each rank, in one process."""

import json
import sys
from pathlib import Path

import numpy as np
from devplace.cli.app import main

import devplace
from tests.support.mpi import PYTHON, ROOT, run_ranks

DIGITS = ROOT / "sample_nets" / "digits"
UNTRAINED_DIGITS = [DIGITS, "--init", DIGITS / "untrained_init_net.pbtxt", "--data", DIGITS / "train.npz"]
CAFFE2_RUNS = ROOT / "tests" / "training" / "caffe2_runs"
PYTORCH_RUNS = ROOT / "tests" / "training" / "pytorch_runs"


def recorded(folder):
    """The arguments that repeat a recorded run, and its record."""
    record = json.loads((folder / "run.json").read_text())
    return [folder, "--data", folder / "data.npz", *record["args"]], record


def changed(arguments, option, value):
    """The arguments with this value for the option, whether or not they had one."""
    at = arguments.index(option) if option in arguments else len(arguments)
    return [*arguments[:at], option, value, *arguments[at + 2 :]]


def assert_like_caffe2(name, folder):
    _, record = recorded(CAFFE2_RUNS / name)
    np.testing.assert_allclose(losses_in(folder), record["losses"], atol=record["atol"], err_msg=str(folder))
    assert_close(weights_in(folder), np.load(CAFFE2_RUNS / name / "trained.npz"), record["atol"])


def metrics_in(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def losses_in(folder):
    return [line["loss"] for line in metrics_in(folder)]


def weights_in(folder):
    return dict(devplace.load(folder).weights)


def assert_close(found, expected, tolerance=2e-6):
    """With a tolerance of 0, bit for bit."""
    assert len(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=0, atol=tolerance, err_msg=name)


def assert_same_run(folder, reference, tolerance=2e-6):
    assert_close(weights_in(folder), weights_in(reference), tolerance)
    np.testing.assert_allclose(losses_in(folder), losses_in(reference), rtol=0, atol=5 * tolerance)


def small_net(*, batch_norm=False, dropout=False, stop_gradient=False, head="Softmax"):
    """`data` of 6 values, to `fc1`, to 3 `logits`, to `out`. It is smooth, so that rounding cannot flip a decision."""
    net = devplace.NetBuilder("small", seed=1)
    x = net.fc(net.input("data", shape=["N", 6]), "fc1", (6, 8))
    if batch_norm:
        image = net.ops("Reshape", x, ["image", "old_shape"], shape=[0, 4, 2, 1])[0]
        x = net.batch_norm(image, "bn", 4, momentum=0.8)
    x = net.op("Tanh", x, "hidden")
    if dropout:
        x = net.op("Dropout", x, "dropped", ratio=0.25, is_test=1)
    if stop_gradient:
        x = net.op("StopGradient", x, "stopped")
    x = net.fc(x, "logits", (8, 3))
    if head == "SoftmaxWithLoss":
        return net.finish(*net.ops(head, [x, net.input("label", "int32", ["N"])], ["out", "loss"]))
    return net.finish(net.op(head, x, "out") if head else x)


def small_data(samples=23, seed=0):
    data = np.random.default_rng(seed).standard_normal((samples, 6), np.float32)
    return {"data": data, "label": data[:, :3].argmax(1).astype(np.int32)}


def saved(folder, model, data):
    """The arguments that name this model and data."""
    model.with_weights(model.weights).save(folder / "net")
    np.savez(folder / "net" / "data.npz", **data)
    return [folder / "net", "--data", folder / "net" / "data.npz"]


def train_on_ranks(ranks, runs, environment=None):
    """Do `devplace train ARGUMENTS -o FOLDER` for each item of `runs` in one job, as starting ranks takes seconds."""
    commands = [["train", *map(str, arguments), "-o", str(folder)] for folder, arguments in runs.items()]
    return run_ranks(ranks, *PYTHON, "-m", __name__, json.dumps(commands), environment=environment)


if __name__ == "__main__":
    for command in json.loads(sys.argv[1]):
        try:
            main(command)
        except SystemExit as stop:
            if stop.code:
                raise
