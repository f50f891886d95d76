"""Pixels go to a GPU as bytes. The CPU, made to take them too, shows that no result changes."""

import numpy as np
import pytest
from PIL import Image

import devplace
from devplace.data import ImageOptions, dataset
from devplace.training import Trainer, task
from devplace.training.step import TrainStep
from tests.support.cuda_stub import cuda_calls, run_over_cuda_stub
from tests.support.training_runs import assert_same_run, losses_in

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 6, 8, 3), np.uint8)
LABELS = np.arange(10, dtype=np.int32) // 5
NORMALIZED = {"mean": (100, 110.5, 120), "scale": (1 / 57, 1 / 58, 1 / 70)}
RUNS = ("bytes", "floats")


def net(*shape):
    net = devplace.NetBuilder("images", seed=1)
    hidden = net.op("Tanh", net.fc(net.input("data", shape=["N", *shape]), "hidden", (int(np.prod(shape)), 5)), "tanh")
    return net.finish(net.fc(net.ops("Dropout", [hidden], ["kept", "mask"], is_test=0)[0], "logits", (5, 2)))


@pytest.fixture
def folder(tmp_path):
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (tmp_path / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "images" / str(label) / f"{index}.png")
    return tmp_path / "images"


@pytest.mark.parametrize(
    ("shape", "options", "sent"),
    [
        ((3, 4, 4), {"images": ImageOptions(**NORMALIZED), "augment": "crop,mirror"}, np.uint8),
        ((3, 3, 3), {"images": ImageOptions(**NORMALIZED, layout="NHWC"), "validation_split": 0.3}, np.uint8),
        ((1, 4, 4), {"images": ImageOptions(scale=1 / 255), "accumulate": 2}, np.uint8),
        ((3, 4, 4), {"images": ImageOptions(**NORMALIZED), "augment": "color"}, np.float32),
        ((6, 8, 3), {"lr": 1e-5}, np.uint8),
    ],
)
def test_bytes_give_the_run_and_the_model_that_floats_give(tmp_path, folder, monkeypatch, shape, options, sent):
    data = folder if "images" in options else {"data": PIXELS, "label": LABELS}
    validation = {} if "validation_split" in options else {"eval_data": data}
    monkeypatch.setattr(dataset, "_CONVERT_AHEAD_BYTES", 0)
    types, take = set(), TrainStep.take

    def train(name):
        settings = {"batch_size": 4, "epochs": 2, "lr": 0.1, "tuning": False} | options | validation
        return Trainer(net(*shape), data, **settings).fit(tmp_path / name).evaluation.loss

    def noting(step, batches, *rest):
        types.update(batch.arrays["data"].dtype.type for batch in batches)
        return take(step, batches, *rest)

    with_floats = train("floats")
    monkeypatch.setattr(task, "BYTE_DEVICES", ("cpu",))
    monkeypatch.setattr(TrainStep, "take", noting)
    assert train("bytes") == pytest.approx(with_floats, rel=1e-6)
    assert types == {sent}
    assert losses_in(tmp_path / "bytes") == pytest.approx(losses_in(tmp_path / "floats"), rel=1e-6)
    assert_same_run(tmp_path / "bytes", tmp_path / "floats")
    saved = [devplace.predict(tmp_path / name / "model.onnx", folder if data is folder else data) for name in RUNS]
    np.testing.assert_allclose(*(each.arrays["logits"] for each in saved), rtol=1e-5, atol=1e-6)


def test_a_gpu_gets_bytes_and_normalizes_them_itself(tmp_path, folder):
    model = net(3, 50, 50)
    model.with_weights(model.weights).save(tmp_path / "net")
    arguments = ["train", tmp_path / "net", "--data", folder, "--mean", 110, "--batch-size", 2, "--device", "cuda"]
    script = "import sys; from devplace.cli.app import main; main(sys.argv[1:])"
    run_over_cuda_stub(script, *arguments, "--steps", 4, "--json", "-o", tmp_path / "run", log=tmp_path / "log")
    copies = [(call.bytes, call.detail) for call in cuda_calls(tmp_path / "log") if call.kind == "copy"]
    pixels = 2 * 3 * 50 * 50
    assert copies.count((pixels, "pinned device")) == 4
    assert [copy for copy in copies if copy[0] == 4 * pixels] == []
