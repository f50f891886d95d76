import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from devplace import Model, Net, Op
from devplace.runtime import results as results_module
from tests.support.command_line import DEVPLACE, devplace_command
from tests.support.onnx_models import normal, parse
from tests.support.webgpu import use_webgpu

DIGITS = Path(__file__).parents[2] / "sample_nets" / "digits"
DOUBLE = "(float[N, ?] x) => (float[N, ?] y) { y = Add(x, x) }"
# Like a detector: as many rows as the input has positive values, and a figure for the whole batch.
POSITIVES = """(float[N] x) => (float[?] found, float total) <float zero = {0}> {
    keep = Greater(x, zero)
    [filter] found = Compress(x, keep)
    total = ReduceSum<keepdims=0>(x)
}"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_onnx(graph, arrays, *options, status=0):
    onnx.save(parse(graph), "model.onnx")
    np.savez("data.npz", **arrays)
    return devplace_command("run", "model.onnx", "--data", "data.npz", "-o", "out.npz", *options, status=status)


def saved():
    return {name: array.tolist() for name, array in np.load("out.npz").items()}


@pytest.mark.parametrize("batch", [[], ["--batch-size", 3]])
def test_a_net_gives_caffe2_s_results(batch):
    result = devplace_command("run", DIGITS, "--data", DIGITS / "inputs.npz", "-o", "new folder/out.npz", *batch)
    expected = np.load(DIGITS / "expected.npz")["prob"]
    np.testing.assert_allclose(np.load("new folder/out.npz")["prob"], expected, 1e-4, 1e-6)
    assert f"prob    float32[{len(expected)}, 10]" in result.out


@pytest.mark.parametrize("form", ["npz", "folder", "npy", "float64 in Fortran order"])
def test_a_dataset_streams_in_order(form):
    data = dict(np.load(DIGITS / "test.npz"))
    path = Path({"folder": "arrays", "npy": "pictures.npy"}.get(form, "data.npz"))
    if form == "folder":
        path.mkdir()
        for name, array in data.items():
            np.save(path / f"{name}.npy", array)
    elif form == "npy":
        np.save(path, data["data"])
    else:
        np.savez_compressed(path, **(data if form == "npz" else {"data": np.asfortranarray(data["data"], float)}))
    report = devplace_command("run", DIGITS, "--data", path, "-o", "out.npz", "--output", "logits", "--json").json
    assert (report["samples"], report["calls"]) == (len(data["label"]), 6)
    assert (np.load("out.npz")["logits"].argmax(1) == data["label"]).mean() > 0.95


def test_an_image_gets_its_top_classes():
    data = np.load(DIGITS / "test.npz")
    Image.fromarray((data["data"][0, 0] * 255).astype(np.uint8)).save("digit.png")
    Path("names.txt").write_text("\r\n".join(f"digit {number}" for number in range(10)), "utf-16")
    options = ["--data", "digit.png", "--scale", "1/255", "--classes", "names.txt", "--top", 2]
    header, best, _ = devplace_command("run", DIGITS, *options).out.splitlines()
    assert header.split() == ["CLASS", "SCORE", "NAME"]
    assert best.endswith(f"digit {data['label'][0]}")


def test_rows_that_may_mix_are_one_call_unless_batches_are_asked_for():
    x = np.float32([1, -2, 3, 4, -5] * 20)
    assert "Compress 'filter' may mix rows" in run_onnx(POSITIVES, {"x": x}).err
    assert saved() == {"found": [1, 3, 4] * 20, "total": 20}
    run_onnx(POSITIVES, {"x": x[:5]}, "--batch-size", 2)
    assert saved() == {"found": [1, 3, 4], "total": [-1, 7, -5], "found.rows": [1, 2, 0]}


def test_a_fixed_batch_sets_the_size_of_the_calls():
    graph = "(float[2] x) => (float[2] y) { y = Neg(x) }"
    assert run_onnx(graph, {"x": np.arange(6)}, "--json").json["calls"] == 3
    assert saved() == {"y": [0, -1, -2, -3, -4, -5]}
    assert "batches of exactly 2" in run_onnx(graph, {"x": np.arange(5)}, status=1).err


def test_arrays_of_any_shapes_feed_a_net_that_does_not_tell_its_inputs():
    Model(Net((Op.make("Add", ["a", "b"], "c", broadcast=1),))).save("net")
    np.savez("data.npz", a=np.int32([[1, 2, 3], [4, 5, 6]]), b=np.int32([10, 20, 30]), other=np.ones(7))
    devplace_command("run", "net", "--data", "data.npz", "-o", "out.npz")
    assert saved() == {"c": [[11, 22, 33], [14, 25, 36]]}


def test_an_array_named_after_a_weight_replaces_it_whole():
    x, w = normal(6, 4), normal(6, 4, seed=1)
    Model(Net((Op.make("FC", ["x", "w", "b"], "y"),))).with_weights({"w": 0 * w, "b": 0 * w[:, 0]}).save("net")
    np.savez("data.npz", x=x, w=w)
    devplace_command("run", "net", "--data", "data.npz", "-o", "out.npz", "--batch-size", 4)
    np.testing.assert_allclose(np.load("out.npz")["y"], x @ w.T, 1e-5, 1e-6)


def test_memory_does_not_grow_with_the_data():
    x = normal(8192, 1024)
    run_onnx(DOUBLE, {"x": x})
    tracemalloc.start()
    devplace_command("run", "model.onnx", "--data", "data.npz", "-o", "out.npz")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    np.testing.assert_array_equal(np.load("out.npz")["y"], 2 * x)


def test_a_failure_in_a_late_batch_or_in_the_write_leaves_the_earlier_file(monkeypatch):
    graph = "(int64[N] x) => (float[N] y) <float[2] table = {5, 6}> { [lookup] y = Gather(table, x) }"
    run_onnx(graph, {"x": [1]})
    assert "Gather 'lookup' failed" in run_onnx(graph, {"x": [0] * 200 + [9]}, status=1).err

    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(results_module.Results, "_write", fill_the_disk)
    assert "No space left" in run_onnx(graph, {"x": [0]}, status=1).err
    assert saved() == {"y": [6]}
    assert sorted(path.name for path in Path().iterdir()) == ["data.npz", "model.onnx", "out.npz"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["model.onnx"], 2, "--data"),
        (["model.onnx", "--data", "data.npz", "-o", "data.npz"], 2, "would be overwritten"),
        (["model.onnx", "--data", "data.npz", "-o", "."], 1, "it is a folder"),
        (["model.onnx", "--data", "missing.npz"], 1, "missing.npz"),
        (["missing.onnx", "--data", "data.npz"], 1, "missing.onnx"),
        (["model.onnx", "--data", "empty.onnx"], 1, "empty"),
        (["empty.onnx", "--data", "data.npz"], 1, "empty"),
        (["data.npz", "--data", "data.npz"], 1, "dataset"),
        ([DIGITS, "--data", "data.npz"], 1, "no array named 'data'"),
        (["model.onnx", "--data", "data.npz", "--device", "ideep"], 1, "ideep"),
        (["model.onnx", "--data", "data.npz", "--mean", "3"], 1, "image options"),
        (["model.onnx", "--data", "data.npz", "--init", "data.npz"], 2, "has its own weights"),
    ],
)
def test_mistakes_get_a_message(arguments, status, message):
    run_onnx(DOUBLE, {"x": normal(2, 2)})
    Path("empty.onnx").touch()
    assert message in devplace_command("run", *arguments, status=status).err


def test_planned_and_actual_placement_are_reported():
    graph = "(float[N,2,2,2] x) => (float[N,2,2,2] y) { r = Relu(x) [n] q = Neg(r) [norm] y = LRN<size=1>(q) }"
    result = run_onnx(graph, {"x": normal(1, 2, 2, 2)}, "--device", use_webgpu(), "--fallback", "Neg")
    rows = [line.split()[:5] for line in result.out.splitlines()]
    assert ["webgpu", "2", "1"] in rows
    assert ["Neg", "'n'", "1", "cpu", "cpu"] in rows
    assert ["LRN", "'norm'", "1", "webgpu", "cpu"] in rows


def test_the_profile_names_caffe2_s_operators_and_the_cache_hit(cache_folder):
    for outcome in ("miss", "hit"):
        result = devplace_command("run", DIGITS, "--data", DIGITS / "inputs.npz", "--profile", "trace.json")
        names = {event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]}
        assert {f"disk cache {outcome}", "Conv conv1", "Softmax prob"} <= names
        assert "WHERE THE TIME WENT" in result.out


def test_ranks_share_the_data_and_the_results_keep_their_order():
    x = normal(15)
    run_onnx(POSITIVES, {"x": x})
    options = ["--data", "data.npz", "-o", "out.npz", "--batch-size", "2", "--profile", "trace.json", "--json"]
    mpiexec = Path(sys.executable).with_name("mpiexec")
    done = subprocess.run([mpiexec, "-n", "3", *DEVPLACE, "run", "model.onnx", *options], stdout=subprocess.PIPE)
    assert (done.returncode, json.loads(done.stdout)["ranks"]) == (0, 3)
    assert saved()["found"] == x[x > 0].tolist()
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert sorted(event["pid"] for event in events if event["name"] == "run") == [0, 0, 0, 1, 1, 1, 2, 2]
    assert {event["pid"] for event in events if event["name"] == "send results"} == {1, 2}


def test_a_failure_on_one_of_the_ranks_ends_the_job_with_one_message():
    graph = "(int64[N] x) => (float[N] y) <float[2] table = {5, 6}> { [lookup] y = Gather(table, x) }"
    run_onnx(graph, {"x": [0, 1, 1]}, "--ranks", 2, "--batch-size", 1)
    assert run_onnx(graph, {"x": [0, 9, 1]}, "--ranks", 2, "--batch-size", 1, status=1).err.count("'lookup'") == 1
    assert saved() == {"y": [5, 6, 6]}


def test_the_folder_of_a_trained_onnx_model_runs():
    Path("trained").mkdir()
    onnx.save(parse(DOUBLE), "trained/model.onnx")
    np.savez("data.npz", x=np.ones((3, 2), np.float32))
    devplace_command("run", "trained", "--data", "data.npz", "-o", "out.npz")
    assert np.load("out.npz")["y"].tolist() == [[2, 2]] * 3
    refused = devplace_command("run", "trained", "--data", "data.npz", "-o", "trained/model.onnx", status=2)
    assert "one of the inputs" in refused.err


def test_float16_gives_the_digits_the_same_classes():
    results = []
    for precision in ("float32", "float16"):
        devplace_command("run", DIGITS, "--data", DIGITS / "test.npz", "-o", "out.npz", "--precision", precision)
        results.append(np.array(saved()["prob"]))
    assert 0 < np.abs(results[0] - results[1]).max() < 0.01
    np.testing.assert_array_equal(*(result.argmax(1) for result in results))
