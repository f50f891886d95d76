import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import devplace
from devplace import Op
from devplace.devices import Device
from tests.support.command_line import devplace_command
from tests.support.small_models import SAMPLE_NETS, model_of
from tests.support.stock_onnxruntime import run_stock

DIGITS = SAMPLE_NETS / "digits"


@pytest.mark.parametrize("name", ["digits", "detector", "int8", "lstm"])
def test_each_sample_converts_with_no_flag_and_matches_caffe2(name, tmp_path):
    result = devplace_command("convert", SAMPLE_NETS / name, "-o", tmp_path / "m.onnx", "--verify", "--json")
    assert result.json["verified"]["largest_errors"]
    expected = np.load(SAMPLE_NETS / name / "expected.npz")
    for blob, got in run_stock(tmp_path / "m.onnx", np.load(SAMPLE_NETS / name / "inputs.npz")).items():
        np.testing.assert_allclose(got, expected[blob], rtol=1e-3, atol=1e-4)


def test_what_was_inferred_is_printed(tmp_path):
    out = devplace_command("convert", DIGITS, "-o", tmp_path / "m.onnx", "--output", "logits").out
    assert [line.split()[-1] for line in out.splitlines()[1:3]] == ["inferred", "given"]
    assert "float32[N, 1, 8, 8]" in out


def test_verifying_without_recordings_finds_a_size_that_runs(tmp_path):
    replace(devplace.load(DIGITS), value_info={}).save(tmp_path / "net")
    assert (
        "runs on random inputs"
        in devplace_command("convert", tmp_path / "net", "-o", tmp_path / "m.onnx", "--verify").out
    )


def test_verifying_names_the_first_operator_that_diverges_and_keeps_the_old_file(tmp_path):
    ops = Op.make("Relu", "x", "a"), Op.make("Sqr", "a", "b"), Op.make("Exp", "b", "c"), Op.make("Oddity", "c", "d")
    model_of(*ops, outputs=["c"]).save(tmp_path)
    x = np.array([1, 2], np.float32)
    np.savez(tmp_path / "inputs.npz", x=x)
    np.savez(tmp_path / "dump.npz", a=x, b=x**3, c=np.exp(x**3), d=x)
    (out := tmp_path / "m.onnx").write_text("earlier")
    arguments = "--input", "x:N", "--data", tmp_path / "inputs.npz", "--expected", tmp_path / "dump.npz"
    err = devplace_command("convert", tmp_path, "-o", out, *arguments, status=1).err
    assert "diverge comes from Sqr (writes 'b'), after 'a' agreed" in err
    assert out.read_text() == "earlier"


def test_a_net_that_cannot_be_converted_leaves_no_file(tmp_path):
    model_of(Op.make("Oddity", "x", "y")).save(tmp_path)
    err = devplace_command("convert", tmp_path, "-o", tmp_path / "out" / "m.onnx", status=1).err
    assert "Oddity (writes 'y')" in err
    assert "--input x:SHAPE:DTYPE" in err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("device", ["cuda:0", "webgpu"])
def test_the_nodes_carry_the_placement(device, tmp_path):
    arguments = "--device", device, "--fallback", "RoIAlign"
    result = devplace_command("convert", SAMPLE_NETS / "detector", "-o", tmp_path / "m.onnx", *arguments)
    assert "layer_assignment_settings" in result.err
    tags = [{e.key: e.value for e in node.metadata_props} for node in onnx.load(tmp_path / "m.onnx").graph.node]
    on_cpu = {tag["devplace.op_type"] for tag in tags if tag.get("layer_ann") == "cpu"}
    assert on_cpu == {"GenerateProposals", "BBoxTransform", "BoxWithNMSLimit", "RoIAlign"}
    assert {tag["devplace.device"] for tag in tags} == {"cpu", str(Device.parse(device))}


@pytest.mark.parametrize(
    "arguments", [["--input", "data"], ["--fallback", "Relu"], ["--int8", "fast"], ["--device", "cuda:x"]]
)
def test_a_wrong_call_exits_with_2(arguments, tmp_path):
    assert devplace_command("convert", DIGITS, "-o", tmp_path / "m.onnx", *arguments, status=2).err.startswith("error:")


def test_an_input_is_never_overwritten(tmp_path):
    net = shutil.copytree(DIGITS, tmp_path / "net")
    assert "one of the inputs" in devplace_command("convert", net, "-o", net / "init_net.pb", status=2).err


def test_help_imports_nothing_heavy():
    check = "from devplace.cli.app import main\ntry: main(['--help'])\nfinally: import sys; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-P", "-c", check], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "devplace.cli.train" in modules
    assert not {"onnx", "onnxruntime", "onnx_ir", "mpi4py"} & set(modules)
