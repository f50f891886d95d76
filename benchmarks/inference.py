"""Running converted public nets on their recorded inputs, beside Caffe2's default engine. Each side has one thread."""

import contextlib
import json
import os
import shutil
import subprocess
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import devplace
from benchmarks.harness import PEERS, Row, Settings, interleave, peer_python, seconds
from benchmarks.public_nets import net_folder

WORKS = (
    ("Run converted ResNet-50", "resnet50", "exact"),
    ("Run converted Faster R-CNN", "faster_rcnn_r50_c4", "exact"),
    ("Run converted Mask R-CNN", "mask_rcnn_2go_fp32", "exact"),
    ("Run converted Mask R-CNN with a feature pyramid", "fpn_mask_rcnn_d2", "exact"),
    ("Run a converted LSTM", "lstm", "exact"),
    ("Run a converted GRU", "gru", "exact"),
    ("Run int8 Mask R-CNN, `qdq`", "mask_rcnn_2go_int8_trained", "qdq"),
    ("Run int8 Mask R-CNN, exact", "mask_rcnn_2go_int8_trained", "exact"),
)
WARM_UP_CALLS = 2


def rows(settings: Settings) -> Iterator[Row]:
    if settings.nets is None:
        return
    for work, net, int8 in WORKS:
        ours, theirs = measure(settings.nets / net, int8, settings)
        yield Row(work, "Caffe2", "ms", ours, theirs)


def measure(case: Path, int8: str, settings: Settings) -> tuple[list[float], list[float]]:
    """Our milliseconds, and Caffe2's."""
    folder = settings.scratch / "inference"
    model, feeds = devplace.load(net_folder(case, settings.scratch)), dict(np.load(case / "inputs.npz"))
    model.save(folder)
    shutil.copyfile(case / "inputs.npz", folder / "inputs.npz")
    inputs = {name: (array.dtype, array.shape) for name, array in feeds.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", devplace.DevplaceWarning)
        proto = devplace.to_onnx(model, inputs, json.loads((case / "case.json").read_text())["outputs"], int8=int8)
    with devplace.Executor(proto, "cpu", threads=1, cache=False, disk_cache=False) as executor, caffe2(folder) as peer:
        contenders = {"ours": lambda: 1000 * seconds(lambda: executor.run(feeds)), "theirs": peer}
        interleave(contenders, WARM_UP_CALLS)
        samples = interleave(contenders, settings.repeats)
    shutil.rmtree(folder)
    return samples["ours"], samples["theirs"]


@contextlib.contextmanager
def caffe2(folder: Path) -> Iterator[Callable[[], float]]:
    """A function that runs the folder's net once more in one Caffe2 process, and gives the milliseconds."""
    command = [peer_python("caffe2"), PEERS / "caffe2_inference.py", folder]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as peer:

        def run() -> float:
            print(file=peer.stdin, flush=True)
            if not (line := peer.stdout.readline()):
                raise subprocess.CalledProcessError(peer.wait(), command)
            return 1000 * float(line)

        yield run
