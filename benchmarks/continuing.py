"""A step of `optimizer="net"` beside real Caffe2's, from the same net, checkpoint and batches, on one thread each."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import PEERS, Row, Settings, interleave, peer_python, seconds
from devplace.training import TrainStep

# With the rows of the table.
WORKLOADS = {
    "SparseAdagrad on a table of 2,000,000 x 32": 2_000_000,
    "SparseAdagrad on a table of 200,000 x 32": 200_000,
    "a character LSTM": 0,
}


def rows(settings: Settings) -> Iterator[Row]:
    for name, size in WORKLOADS.items():
        (folder := settings.scratch / str(size)).mkdir()
        samples = milliseconds(folder, size, settings.repeats)
        yield Row(f"Training step, {name}", "Caffe2", "ms", samples["ours"], samples["theirs"])


def milliseconds(folder: Path, size: int, repeats: int) -> dict[str, list[float]]:
    command = [str(peer_python("caffe2")), str(PEERS / "caffe2_training.py"), str(folder), str(size)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as peer:

        def theirs() -> float:
            assert peer.stdout
            print(file=peer.stdin, flush=True)
            return 1e3 * float(peer.stdout.readline())

        theirs()  # It has written the files, and is warm.
        batches = [dict(np.load(file)) for file in sorted(folder.glob("batch*.npz"))]
        with TrainStep(folder / "train_net.pb", init=folder / "checkpoint.minidb", optimizer="net", threads=1) as step:

            def ours() -> float:
                return 1e3 * seconds(lambda: [step(batch) for batch in batches]) / len(batches)

            ours()
            return interleave({"ours": ours, "theirs": theirs}, repeats)
