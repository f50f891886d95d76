"""Full-size models beside PyTorch, in one process on all cores."""

import json
import statistics
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import DEVPLACE, PEERS, Row, Settings, interleave, peer_python, run_process

MODELS = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "mobilenet": "MobileNetV2",
    "convnext": "ConvNeXt-T",
    "minilm": "MiniLM",
}
BATCHES, STEPS, WARM_UP_STEPS = (16, 4), 4, 2
# PyTorch is fastest where glibc keeps the memory that it frees, and smallest where it does not.
KEEPING_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(4 << 30)}


def rows(settings: Settings) -> Iterator[Row]:
    for name, title in MODELS.items():
        export(name, folder := settings.scratch / name, max(BATCHES))
        for batch in BATCHES:
            contenders = {
                "ours": partial(train, folder, batch, STEPS),
                "theirs": partial(train_peer, name, batch, STEPS),
            }
            samples = interleave(contenders, settings.repeats)
            rates, peaks = zip(*(zip(*samples[who], strict=True) for who in contenders), strict=True)
            yield Row(f"Train {title}, batch {batch}", "PyTorch", "samples/s", *rates, higher_is_better=True)
            if batch == max(BATCHES):
                smallest = min(*peaks[1], train_peer(name, batch, 1, keeps_memory=False)[1])
                yield Row(f"Peak memory, {title}, batch {batch}", "PyTorch", "MB", peaks[0], [smallest])


def export(name: str, folder: Path, samples: int) -> None:
    run_process([peer_python("torch"), "-W", "ignore", PEERS / "torch_models.py", "export", name, folder, samples])


def train(folder: Path, batch: int, steps: int, device: str = "cpu") -> tuple[float, float]:
    """Samples a second, and the peak megabytes of the whole command, which also writes and checks its results."""
    command = [*DEVPLACE, "train", folder / "model.onnx", "--data", folder / "data.npz", "-o", folder / "run"]
    command += ["--overwrite", "--json", "--loss", "cross-entropy", "--lr", 1e-4, "--momentum", 0.9, "--device", device]
    peak = run_process([*command, "--batch-size", batch, "--steps", WARM_UP_STEPS + steps]).peak_megabytes
    times = [json.loads(line)["seconds"] for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    return batch / statistics.median(end - start for start, end in pairwise(times[WARM_UP_STEPS - 1 :])), peak


def train_peer(
    name: str, batch: int, steps: int, device: str = "cpu", keeps_memory: bool = True
) -> tuple[float, float]:
    command = [peer_python("torch"), PEERS / "torch_models.py", "time", name, batch, steps, device]
    done = run_process(command, KEEPING_MEMORY if keeps_memory else {})
    return float(done.output), done.peak_megabytes
