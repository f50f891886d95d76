"""`devplace train` in one process."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from devplace import Model, Net, NetBuilder, Op
from devplace.training.callbacks.curves import draw_curves
from devplace.training.device.programs import DevicePrograms
from tests.support.command_line import devplace_command
from tests.support.formats import DATA_FIXTURES
from tests.support.training_runs import (
    DIGITS,
    UNTRAINED_DIGITS,
    assert_same_run,
    metrics_in,
    saved,
    small_data,
    small_net,
    weights_in,
)


@pytest.fixture
def small(tmp_path):
    return saved(tmp_path, small_net(), small_data())


def test_results_go_to_standard_output_and_progress_to_standard_error(small, tmp_path):
    options = ["--batch-size", 8, "--epochs", 2, "--eval-data", small[-1], "--warmup-steps", 2, "--lr", 0.5]
    result = devplace_command("train", *small, *options, "-o", tmp_path / "run")
    assert "Trained 6 steps" in result.out
    assert "on 23 samples" in result.out
    assert result.err.startswith("Loss:       cross-entropy between the logits behind 'out' and 'label'; ")
    assert "\nTrained:    83 values in fc1_w, fc1_b, logits_w, logits_b\n" in result.err
    assert "\nstep 1/6  loss " in result.err
    assert "step 6/6" in result.err
    assert "\r" not in result.err

    lines = metrics_in(tmp_path / "run")
    assert [line["lr"] for line in lines] == [0.25, 0.5, 0.5, 0.5, 0.5, 0.5]
    assert [line["step"] for line in lines if "eval_accuracy" in line] == [3, 6]
    assert {"model.onnx", "predict_net.pb", "init_net.pb"} <= {file.name for file in (tmp_path / "run").iterdir()}
    picture = ElementTree.parse(tmp_path / "run" / "curves.svg")
    assert [len(line.get("points").split()) for line in picture.iterfind(".//{*}polyline")] == [6, 2, 2, 6]


def test_a_terminal_gets_a_bar(small, tmp_path, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    bars = devplace_command("train", *small, "--steps", 2, "-o", tmp_path / "run").err
    assert "━" in bars
    assert "step 1/2  loss " in bars
    assert "samples/s  0:00:00 left" in bars


def test_a_long_run_makes_a_small_picture():
    steps = np.arange(1.0, 200_001)
    assert len(draw_curves({"loss": (steps, 1 / steps), "lr": (steps, np.zeros(len(steps)))})) < 30_000


def test_a_dry_run_prints_the_plan_and_writes_nothing(tmp_path):
    options = [
        "--dry-run",
        "--ranks",
        3,
        "--device",
        "cuda",
        "--fallback",
        "MaxPool",
        "--freeze",
        "fc3",
        "-o",
        tmp_path,
    ]
    plan = devplace_command("train", *UNTRAINED_DIGITS, *options, "--json").json
    assert [(rank["device"], rank["samples"]) for rank in plan["ranks"]] == [
        ("cuda:0", 22),
        ("cuda:1", 21),
        ("cuda:2", 21),
    ]
    assert plan["frozen"] == ["fc3_w", "fc3_b"]
    sizes = [math.prod(shape) for shape in plan["parameters"].values()]
    assert sum(plan["buckets"]) == 4 * sum(size + -size % DevicePrograms.alignment for size in sizes)
    assert [node["type"] for node in plan["on_cpu"]] == ["MaxPool"]
    assert "Buckets:" in devplace_command("train", *UNTRAINED_DIGITS, *options).out
    assert not list(tmp_path.iterdir())


def test_the_timeline_names_the_nets_operators(small, tmp_path):
    result = devplace_command("train", *small, "--profile", tmp_path / "trace.json", "-o", tmp_path / "run")
    names = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {"FC fc1", "exchange and update", "read data", "write checkpoint"} <= names
    assert "WHERE THE TIME WENT" in result.out


def test_an_optimizer_from_outside_the_package(small, tmp_path):
    plugin = "tests.support.training_plugins:SignDescent"
    devplace_command("train", *small, "--optimizer", plugin, "--lr", 0.25, "-o", tmp_path / "run")
    np.testing.assert_array_equal(np.abs(weights_in(tmp_path / "run")["fc1_b"]), 0.25)


def test_images_and_mapped_arrays_train_as_an_npz_does(tmp_path):
    test = np.load(DIGITS / "test.npz")
    rows = np.concatenate([np.flatnonzero(test["label"] == digit)[:3] for digit in range(4)])
    pixels, labels = (test["data"][rows] * 255).astype(np.uint8), test["label"][rows]
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (tmp_path / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0]).save(tmp_path / "images" / str(label) / f"{index:02}.png")
    (tmp_path / "arrays").mkdir()
    np.save(tmp_path / "arrays" / "data.npy", pixels / 256)
    np.save(tmp_path / "arrays" / "label.npy", labels)
    np.savez(tmp_path / "data.npz", data=pixels / 256, label=labels)
    for name, *options in (["images", "--scale", "1/256"], ["arrays"], ["data.npz"]):
        data = ["--data", tmp_path / name, *options]
        devplace_command("train", DIGITS, *data, "--batch-size", 6, "-o", tmp_path / f"from {name}")
    assert_same_run(tmp_path / "from images", tmp_path / "from data.npz", 0)
    assert_same_run(tmp_path / "from arrays", tmp_path / "from data.npz", 0)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--steps", 1, "--epochs", 1], 2, "exclude each other"),
        (["--strategy", "gossip"], 2, "neighbors"),
        (["--strategy-option", "k"], 2, "KEY=VALUE"),
        (["--device", "gpu0"], 2, "no kind of device"),
        (["--eval-every", 2], 2, "--eval-data"),
        (["--resume", "--overwrite"], 2, "exclude each other"),
        (["--ranks", 0], 2, "at least 1"),
        (["--eval-data", "absent.npz"], 1, "cannot read absent.npz"),
        (["--device", "ideep"], 1, "ideep"),
    ],
)
def test_mistakes_end_with_one_message(options, status, message, small, tmp_path):
    result = devplace_command("train", *small, *options, "-o", tmp_path / "run", status=status)
    assert message in result.err
    assert (result.out, result.err.count("\n")) == ("", 1)
    assert not (tmp_path / "run").exists()


def test_the_process_that_starts_ranks_does_not_import_onnx(small, tmp_path):
    script = """if True:
        import sys, devplace.distributed
        from devplace.cli.app import main
        devplace.distributed.launch = lambda *_: print({"onnx", "onnxruntime"} & set(sys.modules)) or 0
        main()"""
    command = [sys.executable, "-P", "-c", script, "train", *small, "--ranks", "2", "-o", tmp_path / "run"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "set()\n"


def test_a_database_that_real_caffe2_wrote_feeds_a_nets_reader(tmp_path):
    net = NetBuilder()
    pixels, label = net.input("pixels", "uint8", ["N", 1, 4, 4]), net.input("digit", "int32", ["N"])
    logits = net.fc(net.op("Scale", net.op("Cast", pixels, to=1), scale=1 / 256), "logits", (16, 3))
    model = net.finish(*net.ops("SoftmaxWithLoss", [logits, label], ["out", "loss"]))
    ops = (Op.make("TensorProtosDBInput", "reader", [pixels, label], batch_size=4), *model.net.ops)
    model = replace(model, net=replace(model.net, ops=ops, external_inputs=()), value_info={})
    as_read = np.load(DATA_FIXTURES / "train_as_read.npz")
    arguments = [*saved(tmp_path, model, {"pixels": as_read["data"], "digit": as_read["label"]}), "--batch-size", 5]
    devplace_command("train", *arguments, "-o", tmp_path / "arrays")
    devplace_command(
        "train", arguments[0], *arguments[3:], "--data", DATA_FIXTURES / "train.minidb", "-o", tmp_path / "database"
    )
    assert_same_run(tmp_path / "database", tmp_path / "arrays", 0)


def test_an_operator_of_the_users_own_trains_by_its_rule(tmp_path):
    model = small_net()
    ops = tuple(replace(op, type="Squash") if op.type == "Tanh" else op for op in model.net.ops)
    files = saved(tmp_path, replace(model, net=replace(model.net, ops=ops)), small_data())
    (tmp_path / "rules.json").write_text(json.dumps({"version": 1, "rules": {"Squash": {"target": "Tanh"}}}))
    devplace_command("train", *files, "--rules", tmp_path / "rules.json", "-o", tmp_path / "own")
    devplace_command("train", *saved(tmp_path, model, small_data()), "-o", tmp_path / "built in")
    assert_same_run(tmp_path / "own", tmp_path / "built in", 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--optimizer", "adam", "--momentum", 0.9], "--momentum has no effect with --optimizer adam"),
        (["--betas", 0.5, 0.5], "--betas has no effect with --optimizer sgd"),
        (["--decay-factor", 0.5], "--decay-factor has no effect with --schedule constant"),
    ],
)
def test_an_option_without_effect_is_pointed_out(options, message, small, tmp_path):
    assert message in devplace_command("train", *small, *options, "-o", tmp_path / "run").err


def test_a_prediction_is_not_a_loss(small, tmp_path):
    assert "--output" in devplace_command("train", *small, "--loss", "out", "-o", tmp_path / "run", status=2).err


@pytest.mark.parametrize("name", ["net/init_net.pb", "net", "run", "run/metrics.jsonl", "run/model.onnx"])
def test_a_profile_replaces_no_input_and_no_result(name, small, tmp_path):
    devplace_command("train", *small, "-o", tmp_path / "run", "--profile", tmp_path / name, status=2)
    assert not (tmp_path / "run").exists()


def test_gray_images_without_channels_get_the_right_remedy(tmp_path):
    np.savez(tmp_path / "data.npz", data=np.zeros((4, 8, 8)), label=np.arange(4))
    result = devplace_command("train", DIGITS, "--data", tmp_path / "data.npz", "--dry-run", status=1)
    assert "array[:, None]" in result.err


@pytest.mark.parametrize(("average", "ranks", "warns"), [(0, 2, True), (0, 1, False), (1, 2, False)])
def test_a_loss_that_sums_over_a_shared_batch_is_pointed_out(average, ranks, warns, tmp_path):
    net = NetBuilder("sums")
    squares = net.op("Sqr", net.fc(net.input("data", shape=["N", 6]), "fc", (6, 2)), "squares")
    arguments = saved(tmp_path, net.finish(net.op("SumElements", squares, "loss", average=average)), small_data())
    result = devplace_command("train", *arguments, "--ranks", ranks, "--dry-run")
    assert ("2 times smaller" in result.err) == warns


def test_an_embedding_takes_several_indices_for_a_sample(tmp_path):
    random = np.random.default_rng(0)
    table, w = random.standard_normal((9, 2), np.float32), random.standard_normal((1, 6), np.float32)
    ids, target = random.integers(0, 9, (5, 3)), random.standard_normal((5, 1), np.float32)
    net = Net((Op.make("Gather", ["table", "ids"], "rows"), Op.make("FC", ["rows", "w", "b"], "out")))
    model = Model(net).with_weights({"table": table, "w": w, "b": np.zeros(1, np.float32)})
    arguments = saved(tmp_path, model, {"ids": ids, "target": target})
    loss = devplace_command("train", *arguments, "-o", tmp_path / "run", "--json").json["loss"]
    assert loss == pytest.approx(np.mean((table[ids].reshape(5, 6) @ w.T - target) ** 2), rel=1e-5)
    assert devplace_command("run", tmp_path / "run", *arguments[1:], "--json").json["outputs"]["out"]["shape"] == [5, 1]


def test_overwriting_leaves_nothing_of_the_earlier_run(small, tmp_path):
    devplace_command("train", *small, "-o", tmp_path / "run")
    onnx_model = (tmp_path / "run" / "model.onnx").rename(tmp_path / "model.onnx")
    devplace_command("train", onnx_model, *small[1:], "-o", tmp_path / "run", "--overwrite")
    names = {file.name for file in (tmp_path / "run").iterdir()}
    assert names == {"checkpoint.npz", "curves.svg", "metrics.jsonl", "model.onnx"}
