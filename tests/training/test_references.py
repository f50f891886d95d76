"""One process follows real Caffe2 and PyTorch, and leaves a model that is ready for inference."""

import numpy as np
import pytest

import devplace
from tests.support.command_line import devplace_command
from tests.support.real_caffe2 import run_all_in_caffe2
from tests.support.stock_onnxruntime import run_stock
from tests.support.training_runs import (
    CAFFE2_RUNS,
    DIGITS,
    PYTORCH_RUNS,
    UNTRAINED_DIGITS,
    assert_like_caffe2,
    losses_in,
    recorded,
)


@pytest.mark.parametrize("tuning", [[], ["--no-tuning"]], ids=["tuned", "plain"])
@pytest.mark.parametrize("name", ["lenet", "resnet_batch_norm"])
def test_it_ends_at_the_weights_of_caffe2(name, tuning, tmp_path):
    devplace_command("train", *recorded(CAFFE2_RUNS / name)[0], *tuning, "-o", tmp_path)
    assert_like_caffe2(name, tmp_path)


@pytest.mark.parametrize("name", ["resnet", "resnet_torchscript", "transformer", "transformer_merged"])
def test_it_follows_pytorch(name, tmp_path):
    arguments, record = recorded(PYTORCH_RUNS / name)
    devplace_command("train", *arguments, "-o", tmp_path)
    np.testing.assert_allclose(losses_in(tmp_path), record["losses"], atol=1e-4)
    # This also judges the running statistics, and that the saved model is in inference mode.
    logits = run_stock(tmp_path / "model.onnx", {"data": np.load(PYTORCH_RUNS / name / "data.npz")["data"][:16]})
    np.testing.assert_allclose(logits["logits"], np.load(PYTORCH_RUNS / name / "trained_logits.npy"), atol=2e-4)
    assert not (tmp_path / "predict_net.pb").exists()


def test_trained_nets_run_in_real_caffe2_without_labels(tmp_path):
    devplace_command("train", *recorded(CAFFE2_RUNS / "resnet_batch_norm")[0], "-o", tmp_path / "softmax")
    held_out = ["--eval-data", DIGITS / "test.npz", "--momentum", 0.9, "--lr", 0.05, "--batch-size", 32, "--json"]
    report = devplace_command("train", *UNTRAINED_DIGITS, *held_out, "-o", tmp_path / "prob").json
    test = np.load(DIGITS / "test.npz")
    feeds = {"data": test["data"]}
    results = run_all_in_caffe2([(devplace.load(tmp_path / name), feeds, [name]) for name in ("softmax", "prob")])
    for name, result in zip(("softmax", "prob"), results, strict=True):
        np.testing.assert_allclose(run_stock(tmp_path / name / "model.onnx", feeds)[name], result[name], atol=1e-5)

    prob = results[1]["prob"]
    assert report["evaluation"] == {
        "samples": len(prob),
        "loss": pytest.approx(-np.log(prob[np.arange(len(prob)), test["label"]]).mean(), abs=1e-5),
        "accuracy": pytest.approx((prob.argmax(1) == test["label"]).mean()),
    }
    assert report["evaluation"]["accuracy"] > 0.8
