"""Whole nets, run and trained, beside what Caffe2 and PyTorch recorded."""

import numpy as np
import pytest
from PIL import Image

import devplace
from devplace.data import ImageOptions
from devplace.devices import backend_of
from devplace.runtime.ort import providers
from tests.support.command_line import devplace_command
from tests.support.stock_onnxruntime import run_stock
from tests.support.training_runs import (
    CAFFE2_RUNS,
    DIGITS,
    PYTORCH_RUNS,
    UNTRAINED_DIGITS,
    assert_like_caffe2,
    assert_same_run,
    changed,
    losses_in,
    recorded,
    train_on_ranks,
)


def test_the_device_passes_its_check(device):
    assert [finding for finding in devplace.check_device(device, seconds=2) if finding.status == "failed"] == []


@pytest.mark.parametrize("name", ["digits", "int8", "detector", "lstm"])
def test_a_sample_net_gives_what_caffe2_gave(device, name):
    folder = DIGITS.with_name(name)
    with devplace.Executor(folder, device) as executor:
        for _ in range(3):  # Later runs reuse memory and plans.
            results = executor.run(dict(np.load(folder / "inputs.npz")))
            for output, wanted in np.load(folder / "expected.npz").items():
                np.testing.assert_allclose(results[output], wanted, rtol=1e-4, atol=1e-5, err_msg=output)


@pytest.mark.parametrize("name", ["lenet", "resnet_batch_norm"])
def test_training_with_a_break_ends_at_the_weights_of_caffe2(device, name, tmp_path):
    arguments = [*recorded(CAFFE2_RUNS / name)[0], "--device", device, "-o", tmp_path]
    devplace_command("train", *changed(arguments, "--steps", 7))
    devplace_command("train", *arguments, "--resume")
    assert_like_caffe2(name, tmp_path)


@pytest.mark.parametrize("name", ["resnet", "transformer"])
def test_training_follows_pytorch(device, name, tmp_path):
    arguments, record = recorded(PYTORCH_RUNS / name)
    devplace_command("train", *arguments, "--device", device, "-o", tmp_path)
    np.testing.assert_allclose(losses_in(tmp_path), record["losses"], atol=1e-4)
    logits = run_stock(tmp_path / "model.onnx", {"data": np.load(PYTORCH_RUNS / name / "data.npz")["data"][:16]})
    np.testing.assert_allclose(logits["logits"], np.load(PYTORCH_RUNS / name / "trained_logits.npy"), atol=2e-4)


@pytest.mark.parametrize("precision", ["float32", "tf32", "float16"])
def test_the_digits_are_learnt_in_each_precision(device, precision, tmp_path):
    arguments = [*UNTRAINED_DIGITS, "--eval-data", DIGITS / "test.npz", "--epochs", 3, "--lr", 0.05, "--momentum", 0.9]
    result = devplace_command(
        "train", *arguments, "--device", device, "--precision", precision, "--json", "-o", tmp_path
    )
    assert result.json["evaluation"]["accuracy"] > 0.93


def test_a_replayed_step_is_the_step_itself(device, tmp_path):
    arguments = [*UNTRAINED_DIGITS, "--steps", 12, "--optimizer", "adam", "--epsilon", 1e-3, "--warmup-steps", 8]
    arguments += ["--seed", 1, "--device", device, "--deterministic"]
    devplace_command("train", *arguments, "-o", tmp_path / "replayed")
    devplace_command("train", *arguments, "--no-cuda-graphs", "-o", tmp_path / "launched")
    assert_same_run(tmp_path / "replayed", tmp_path / "launched", 0)


def test_image_files_train_as_on_the_cpu(device, tmp_path):
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (22, 12, 10, 3), np.uint8)):
        (folder := tmp_path / "images" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    net = devplace.NetBuilder("images", seed=1)
    hidden = net.op("Tanh", net.conv(net.input("data", shape=["N", 3, 8, 8]), "conv", (3, 4), 3, stride=2, pad=1))
    model, images = net.finish(net.fc(hidden, "logits", (64, 2))), ImageOptions(mean=(100, 110, 120), scale=1 / 58)
    options = {"images": images, "augment": "crop,mirror", "batch_size": 4, "epochs": 2, "lr": 0.05, "seed": 0}
    for name, where in (("there", device), ("here", "cpu")):
        devplace.Trainer(model, tmp_path / "images", device=where, **options).fit(tmp_path / name)
    assert_same_run(tmp_path / "there", tmp_path / "here", 1e-4)


@pytest.mark.parametrize("transport", ["nccl", "host"])
def test_two_ranks_end_at_the_weights_of_caffe2(device, transport, tmp_path):
    kind = devplace.Device.parse(device).kind
    if transport == "nccl" and (kind != "cuda" or providers.availability(backend_of(device)).devices < 2):
        pytest.skip("NCCL needs two GPUs")
    names = ("lenet", "resnet_batch_norm")
    runs = {tmp_path / name: [*recorded(CAFFE2_RUNS / name)[0], "--device", kind] for name in names}
    train_on_ranks(2, runs, {"DEVPLACE_TRANSPORT": transport})
    for name in names:
        assert_like_caffe2(name, tmp_path / name)
