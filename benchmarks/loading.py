"""Augmented JPEGs beside PyTorch's DataLoader. Our figure includes training a tiny net on them, and the peer's not."""

import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import PEERS, Row, Settings, interleave, peer_python, run_process
from devplace import NetBuilder
from devplace.data import ImageOptions
from devplace.training import Callback, Run, Trainer

PHOTOS, BATCH_SIZE, EPOCHS = 256, 32, 3


def rows(settings: Settings) -> Iterator[Row]:
    write_photos(folder := settings.scratch / "photos")
    for workers in sorted({1, len(os.sched_getaffinity(0))}):
        contenders = {"ours": partial(load, folder, workers), "theirs": partial(load_peer, folder, workers)}
        ours, theirs = interleave(contenders, settings.repeats).values()
        work = f"Load 500x375 JPEGs with {workers} worker{'s' * (workers > 1)}"
        yield Row(work, "PyTorch's DataLoader", "images/s", ours, theirs, higher_is_better=True)


def write_photos(folder: Path) -> None:
    """Smooth noise, which makes files of about a photo's size."""
    random = np.random.default_rng(0)
    for index in range(PHOTOS):
        (folder / str(index % 2)).mkdir(parents=True, exist_ok=True)
        noise = Image.fromarray(random.integers(0, 256, (94, 125, 3), np.uint8))
        noise.resize((500, 375), Image.Resampling.BICUBIC).save(folder / str(index % 2) / f"{index}.jpg", quality=85)


class Clock(Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step(self, run: Run) -> None:
        if run.ends_epoch:
            self.ends.append(time.perf_counter())


def load(folder: Path, workers: int) -> float:
    net, clock = NetBuilder("tiny"), Clock()
    pooled = net.op("AveragePool", net.input("data", shape=["N", 3, 224, 224]), "pooled", global_pooling=1)
    model, images = net.finish(net.fc(pooled, "logits", (3, 2))), ImageOptions(mean=128, scale=1 / 64, resize=256)
    # The last epoch is not timed, since nothing is read ahead at its end.
    options = {"augment": "crop,mirror", "batch_size": BATCH_SIZE, "epochs": EPOCHS + 2, "threads": 1}
    Trainer(model, folder, images=images, workers=workers, callbacks=[clock], **options).fit(  # type: ignore[arg-type]
        folder.with_name("run"), overwrite=True
    )
    return EPOCHS * PHOTOS / (clock.ends[EPOCHS] - clock.ends[0])


def load_peer(folder: Path, workers: int) -> float:
    command = [peer_python("torch"), PEERS / "torch_loader.py", folder, workers, BATCH_SIZE, EPOCHS]
    return float(run_process(command).output)
