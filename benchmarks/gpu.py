"""ResNet-50 and MiniLM on one GPU, beside eager PyTorch. Both compute in float32, and upload each batch.

DEVPLACE_BENCH_DEVICE names another device. PyTorch then runs on the CPU, with a small batch: that only tries this file.
"""

import os
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.full_size import MODELS, export, train, train_peer
from benchmarks.harness import Row, Settings, interleave
from devplace.errors import DeviceError
from devplace.runtime.ort import providers

# Starting a command takes longer than its steps, and the whole must stay within ten minutes.
MOST_REPEATS = 3


def rows(settings: Settings) -> Iterator[Row]:
    device = os.environ.get("DEVPLACE_BENCH_DEVICE") or "cuda"
    try:
        is_cuda = providers.require(device).kind == "cuda"
    except DeviceError as error:
        print(f"The group gpu is left out: {error}", file=sys.stderr)
        return
    batch, steps = (32, 40) if is_cuda else (2, 2)
    for name in ("resnet50", "minilm"):
        export(name, folder := settings.scratch / name, 8 * batch)
        contenders = {
            "ours": partial(train, folder, batch, steps, device),
            "theirs": partial(train_peer, name, batch, steps, device if is_cuda else "cpu"),
        }
        samples = interleave(contenders, min(settings.repeats, MOST_REPEATS))
        ours, theirs = ([rate for rate, _ in samples[who]] for who in contenders)
        work, peer = f"Train {MODELS[name]} on {device}, batch {batch}", "PyTorch" if is_cuda else "PyTorch on the CPU"
        yield Row(work, peer, "samples/s", ours, theirs, higher_is_better=True)
