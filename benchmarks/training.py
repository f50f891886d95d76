"""`devplace train` beside PyTorch's DistributedDataParallel, on two ranks of one host."""

import json
import subprocess
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import DEVPLACE, PEERS, Row, Settings, interleave, metered, peer_python
from devplace import Model, NetBuilder

RANKS = 2
WARM_UP_STEPS = 4
PEER = "PyTorch DDP"


class Workload(NamedTuple):
    sample_shape: tuple[int, ...]
    batch_size: int
    """Over both ranks."""
    steps: int
    peer_steps: int


WORKLOADS = {
    "tinymlp": Workload((64,), 64, 20_000, 1000),
    "mlp": Workload((784,), 256, 150, 100),
    "lenet": Workload((1, 28, 28), 128, 200, 100),
    "resnet20": Workload((3, 32, 32), 128, 20, 20),
}


class Measures(NamedTuple):
    samples_per_second: float
    first_step_seconds: float
    peak_megabytes: float


def rows(settings: Settings) -> Iterator[Row]:
    for name, workload in WORKLOADS.items():
        folder = settings.scratch / name
        write_inputs(name, workload, folder)
        contenders = {"ours": partial(train, workload, folder), "theirs": partial(train_peer, name, workload, folder)}
        samples = interleave(contenders, settings.repeats)
        speed, start, memory = zip(*(zip(*samples[who], strict=True) for who in contenders), strict=True)
        yield Row(f"Train {name} on {RANKS} ranks", PEER, "samples/s", *speed, higher_is_better=True)
        yield Row(f"Launch to first training step, {name}", PEER, "s", *start)
        if name == "resnet20":
            yield Row(f"Training memory per rank, {name}", PEER, "MB", *memory)


def train(workload: Workload, folder: Path) -> Measures:
    """With shuffling, loading, logging and checkpoints, none of which the peer does."""
    command = [*DEVPLACE, "train", folder, "--data", folder / "data.npz", "-o", folder / "run", "--overwrite"]
    command += ["--ranks", RANKS, "--threads", 1, "--batch-size", workload.batch_size, "--steps", workload.steps]
    _, first_step, peak = watch([*command, "--lr", 0.01, "--momentum", 0.9], folder / "report")
    times = [json.loads(line)["seconds"] for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    samples = workload.batch_size * (workload.steps - WARM_UP_STEPS)
    return Measures(samples / (times[-1] - times[WARM_UP_STEPS - 1]), first_step, peak)


def train_peer(name: str, workload: Workload, folder: Path) -> Measures:
    script = [peer_python("torch"), PEERS / "torch_training.py"]
    output, first_step, peak = watch(
        [*script, name, RANKS, workload.batch_size, workload.peer_steps], folder / "report"
    )
    return Measures(float(output), first_step, peak)


def watch(command: Sequence[object], report: Path) -> tuple[str, float, float]:
    """A job's output, the seconds until it reports its first step, and the peak megabytes of its largest process."""
    start, first_step, said = time.perf_counter(), None, []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(metered(command, report), text=True, **pipes) as process:
        for line in process.stderr:
            said.append(line)
            if first_step is None and line.startswith("step 1"):
                first_step = time.perf_counter() - start
        output = process.stdout.read()
    if process.returncode or first_step is None:
        raise RuntimeError(f"{command} failed:\n{''.join(said)}")
    return output, first_step, float(report.read_text().split()[1])


def write_inputs(name: str, workload: Workload, folder: Path) -> None:
    build(name).save(folder)
    random = np.random.default_rng(0)
    samples = workload.batch_size * max(10, workload.steps // 20)
    data = random.standard_normal((samples, *workload.sample_shape), np.float32)
    np.savez(folder / "data.npz", data=data, label=random.integers(10, size=samples, dtype=np.int32))


def build(name: str) -> Model:
    """The same architectures as in peers/torch_training.py."""
    net = NetBuilder(name)
    x = net.input("data", shape=["N", *WORKLOADS[name].sample_shape])
    if name == "lenet":
        for layer, channels in enumerate([(1, 20), (20, 50)]):
            x = net.op("MaxPool", net.conv(x, f"conv{layer}", channels, 5), kernel=2, stride=2)
    elif name == "resnet20":
        x = net.op("AveragePool", residual_trunk(net, x), global_pooling=1)
    widths = {"tinymlp": [64, 128], "mlp": [784, 1024, 1024], "lenet": [800, 500], "resnet20": [64]}[name]
    for layer, features in enumerate(pairwise(widths)):
        x = net.op("Relu", net.fc(x, f"fc{layer}", features))
    logits, label = net.fc(x, "logits", (widths[-1], 10)), net.input("label", "int32", ["N"])
    return net.finish(*net.ops("SoftmaxWithLoss", [logits, label], ["softmax", "loss"]))


def residual_trunk(net: NetBuilder, x: str) -> str:
    def normalised(x: str, name: str, channels: tuple[int, int], kernel: int, stride: int = 1) -> str:
        x = net.conv(x, name, channels, kernel, bias=False, stride=stride, pad=kernel // 2)
        return net.batch_norm(x, f"{name}_bn", channels[1])

    x = net.op("Relu", normalised(x, "stem", (3, 16), 3))
    for block, (inputs, outputs) in enumerate(pairwise([16, 16, 16, 16, 32, 32, 32, 64, 64, 64])):
        with net.name_scope(f"block{block}"):
            stride = outputs // inputs
            y = net.op("Relu", normalised(x, "first", (inputs, outputs), 3, stride))
            y = normalised(y, "second", (outputs, outputs), 3)
            shortcut = normalised(x, "shortcut", (inputs, outputs), 1, stride) if stride > 1 else x
            x = net.op("Relu", net.op("Sum", [y, shortcut]))
    return x
