"""`devplace convert` as a whole process, beside Caffe2's exporter and beside copying the file."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness import DEVPLACE, PEERS, Finished, Row, Settings, interleave, peer_python, run_process
from benchmarks.public_nets import net_folder
from devplace import Model, Net, Op

PUBLIC_NETS = (("VGG-19", "vgg19", "data"), ("ResNet-50", "resnet50", "gpu_0/data"))
# With a tag before each float, twelve such layers make an init net of 3 GB.
LAYERS, WIDTH = 12, 7072
COPY = "import shutil, sys; shutil.copyfile(*sys.argv[1:])"


def rows(settings: Settings) -> Iterator[Row]:
    for title, name, blob in PUBLIC_NETS if settings.nets else ():
        folder = net_folder(settings.nets / name, settings.scratch)
        exporter = [peer_python("caffe2"), PEERS / "caffe2_exporter.py", folder, blob]
        yield from compare(f"Convert {title}", folder, "Caffe2's exporter", exporter, settings)
    write_large_model(folder := settings.scratch / "large")
    copy = [sys.executable, "-c", COPY, folder / "init_net.pb"]
    yield from compare("Convert a 3 GB model", folder, "copying its file", copy, settings)


def compare(work: str, folder: Path, peer: str, peer_command: Sequence[object], settings: Settings) -> Iterator[Row]:
    """Each command is given the path to write as its last argument."""

    def run(command: Sequence[object]) -> Finished:
        (out := settings.scratch / "out").mkdir()
        finished = run_process([*command, out / "model.onnx"])
        shutil.rmtree(out)
        return finished

    contenders = {"ours": lambda: run([*DEVPLACE, "convert", folder, "-o"]), "theirs": lambda: run(peer_command)}
    ours, theirs = interleave(contenders, settings.repeats).values()
    yield Row(work, peer, "s", [one.seconds for one in ours], [one.seconds for one in theirs])
    peaks = ([one.peak_megabytes for one in side] for side in (ours, theirs))
    yield Row(f"{work}, peak memory", peer, "MB", *peaks)
    shutil.rmtree(folder)


def write_large_model(folder: Path) -> None:
    row = np.random.default_rng(0).random(WIDTH, np.float32)
    weights = {f"w{layer}": np.broadcast_to(row, (WIDTH, WIDTH)) for layer in range(LAYERS)}
    ops = (Op.make("FC", [f"x{layer}", f"w{layer}", "b"], f"x{layer + 1}") for layer in range(LAYERS))
    Model(Net(tuple(ops))).with_weights({**weights, "b": row}).save(folder)
