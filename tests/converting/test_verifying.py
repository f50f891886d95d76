import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import devplace
from devplace import DevplaceWarning, Op
from devplace.errors import RunError, UsageError
from devplace.export import operators
from devplace.lowering import RUNTIMES, Forms, Runtime
from tests.support.command_line import devplace_command
from tests.support.other_runtimes import require
from tests.support.real_caffe2 import caffe2_python
from tests.support.small_models import SAMPLE_NETS, model_of

DIGITS = SAMPLE_NETS / "digits"
CHAIN = model_of(Op.make("Relu", "x", "h"), Op.make("Sqr", "h", "h"), Op.make("Exp", "h", "h"), outputs=["h"])


def test_real_caffe2_agrees_on_made_up_inputs_and_random_weights(tmp_path):
    model = devplace.load(DIGITS, DIGITS / "untrained_init_net.pbtxt")
    verified = devplace.convert(model, tmp_path / "m.onnx", caffe2=caffe2_python(), opset=13).verified
    assert (verified.expected, verified.data, list(verified.largest_errors)) == ("real Caffe2", None, ["prob"])


def test_real_caffe2_names_the_first_operator_that_diverges_although_it_is_overwritten(tmp_path, monkeypatch):
    square = operators.RULES["Sqr"]
    monkeypatch.setitem(operators.RULES._entries, "Sqr", replace(square, convert=lambda op, x: x * x * x))
    with pytest.raises(RunError, match=r"real Caffe2.* comes from Sqr \(writes 'h'\), after 'h' agreed"):
        devplace.convert(CHAIN, tmp_path / "m.onnx", inputs={"x": (3,)}, caffe2=caffe2_python())
    assert not (tmp_path / "m.onnx").exists()


@pytest.mark.parametrize(
    ("python", "reason"), [(sys.executable, "No module named 'caffe2'"), ("nowhere", "cannot start")]
)
def test_a_python_without_caffe2_is_named(python, reason, tmp_path):
    with pytest.raises(RunError, match=reason):
        devplace.convert(CHAIN, tmp_path / "m.onnx", inputs={"x": (3,)}, caffe2=python)


@pytest.mark.parametrize("runtime", ["openvino", "opencv"])
def test_the_named_runtime_verifies(runtime, tmp_path):
    require(runtime)
    result = devplace_command("convert", DIGITS, "-o", tmp_path / "m.onnx", "--runtime", runtime, "--verify", "--json")
    assert result.json["verified"]["runtime"].lower() == runtime
    assert result.json["verified"]["largest_errors"]["prob"] < 1e-4


def test_a_runtime_that_is_not_installed_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.warns(DevplaceWarning, match="OpenCV is not installed"):
        verified = devplace.convert(DIGITS, tmp_path / "m.onnx", runtime="opencv", verify=True).verified
    assert verified.runtime == "ONNX Runtime"


def test_with_no_other_reference_a_lowered_model_is_compared_with_the_plain_one(tmp_path):
    forms = Forms()
    forms.add("Exp")(lambda site, x: x + 1)
    RUNTIMES.add("careless", Runtime("Careless", forms))
    with pytest.raises(RunError, match="differs from the model before lowering"):
        devplace.convert(CHAIN, tmp_path / "m.onnx", inputs={"x": (3,)}, runtime="careless", verify=True)


def test_arrays_in_memory_verify_and_tell_the_rank(tmp_path):
    x = np.float32([-1, 1])
    options = {"data": {"x": x}, "expected": {"h": np.exp([0, 1])}}
    assert devplace.convert(CHAIN, tmp_path / "m.onnx", **options).verified.largest_errors["h"] < 1e-6


def test_an_onnx_file_is_lowered_cut_and_verified(tmp_path):
    devplace.convert(DIGITS, first := tmp_path / "first.onnx")
    arguments = "--opset", 14, "--input", "data:2x1x8x8", "--output", "logits", "--verify", "--json"
    report = devplace_command("convert", first, "-o", tmp_path / "m.onnx", *arguments).json
    assert (report["outputs"][0]["shape"], list(report["verified"]["largest_errors"])) == ([2, 10], ["logits"])
    assert onnx.load(tmp_path / "m.onnx").opset_import[0].version == 14
    with pytest.raises(UsageError, match="would be overwritten"):
        devplace.convert(first, first, opset=14)
