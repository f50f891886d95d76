"""Record tests/training/first_checkpoints: runs of the first release that trained other weights than are trained now.

Run it in a Python in which that release (d80b338) is installed. Each folder gets the checkpoint after two steps, and
the losses with which the release itself went on.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import devplace.training

TESTS = Path(__file__).resolve().parents[1] / "tests" / "training"
SETTINGS = {"batch_size": 4, "lr": 0.2, "momentum": 0.5, "shuffle": False, "device": "cpu"}
FROZEN = {
    "encoder_fixed": ["head.bias"],
    "tied_legacy": [],
    "grouped_legacy_fixed": ["conv.bias"],
    "scaled": [],
    "new": [],
}


def placed_net(folder):
    """Two layers share a weight, and one of them is on the CPU."""
    net = devplace.NetBuilder("shared", seed=1)
    hidden = net.op("Tanh", net.fc(net.input("x", shape=["N", 4]), "fc", (4, 4)), "hidden")
    model = net.finish(net.op("FC", [hidden, "fc_w", "fc_b"], "y"))
    devplace.place(model.with_weights(model.weights), "cuda:0", fallback=["y"]).save(folder)
    x = np.random.default_rng(0).standard_normal((8, 4), np.float32)
    np.savez(folder / "data.npz", x=x, label=x.argmax(1))


def record(name, model, data, freeze):
    folder, settings = TESTS / "first_checkpoints" / name, {**SETTINGS, "freeze": freeze}
    settings["batch_size"] = 2 if name.startswith("grouped") else 4  # The release could not change its batch size.
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as run:
        devplace.Trainer(TESTS / model, TESTS / data, steps=2, **settings).fit(run)
        shutil.copy(Path(run, "checkpoint.npz"), folder)
        devplace.Trainer(TESTS / model, TESTS / data, steps=6, **settings).fit(run, resume=True)
        losses = [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    facts = {"model": model, "data": data, "settings": settings, "losses": losses[2:]}
    (folder / "run.json").write_text(json.dumps(facts) + "\n")


if __name__ == "__main__":
    assert not hasattr(devplace.training, "TrainStep"), "this is not the first release"
    for case, frozen in FROZEN.items():
        record(case, f"pytorch_exports/{case}.onnx", f"pytorch_exports/{case}.npz", frozen)
    placed_net(TESTS / "first_checkpoints" / "placed" / "net")
    record("placed", "first_checkpoints/placed/net", "first_checkpoints/placed/net/data.npz", [])
