"""Gradients of converted Caffe2 operators."""

import json
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import devplace
from devplace.autodiff import GRADIENT_RULES, vjp
from tests.support.gradients import assert_slopes, finite_difference, in_onnx_runtime
from tests.support.recorded_cases import arrays_of, model_of, read_cases

HERE = Path(__file__).parent
KINKS = [json.loads(line) for line in (HERE / "caffe2_kinks.jsonl").read_text().splitlines()]
CORE_OPERATORS = (HERE / "core_operators.txt").read_text().split()


def converted(tmp_path, text, feeds):
    (tmp_path / "predict_net.pbtxt").write_text(text)
    inputs = {name: (array.dtype, array.shape) for name, array in feeds.items()}
    return devplace.to_onnx(devplace.load(tmp_path), inputs, ["y"])


@pytest.mark.parametrize("case", KINKS, ids=[case["op"] for case in KINKS])
def test_kinks_and_ties_follow_caffe2(case, tmp_path):
    feeds = {name: np.float32(content) for name, content in case["inputs"].items()}
    backward = vjp(converted(tmp_path, case["net"], feeds), output="y", wrt=list(case["gradients"]))
    results = in_onnx_runtime(backward)({**feeds, "y_grad": np.float32(case["seed"])})
    for name, expected in case["gradients"].items():
        np.testing.assert_allclose(results[f"{name}_grad"], expected, rtol=1e-5, atol=1e-7)


def test_stop_gradient(tmp_path):
    x = np.float32([2, 3])
    text = 'op { type: "StopGradient" input: "x" output: "c" } op { type: "Mul" input: ["x", "c"] output: "y" }'
    backward = vjp(converted(tmp_path, text, {"x": x}), output="y", wrt=["x"])
    np.testing.assert_array_equal(in_onnx_runtime(backward)({"x": x, "y_grad": np.ones_like(x)})["x_grad"], x)


def test_a_detection_head(tmp_path):
    text = """
        op { type: "AffineChannel" input: ["x", "scale", "bias"] output: "h" }
        op {
            type: "RoIAlign" input: ["h", "rois"] output: "y"
            arg { name: "pooled_h" i: 2 } arg { name: "pooled_w" i: 3 } arg { name: "spatial_scale" f: 0.5 }
        }
    """
    random = np.random.default_rng(0)
    shapes = {"x": (2, 3, 5, 6), "scale": (3,), "bias": (3,)}
    feeds = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    feeds["rois"] = np.float32([[1, 0.5, 1, 7, 6.5], [0, 3, 2, 14, 9]])
    forward = converted(tmp_path, text, feeds)
    assert all(node.op_type in GRADIENT_RULES for node in forward.graph.node)
    run = in_onnx_runtime(vjp(forward, output="y", wrt=list(shapes)))
    seed = feeds["y_grad"] = random.standard_normal((2, 3, 2, 3), np.float32)
    for name, shape in shapes.items():
        direction = random.standard_normal(shape)
        # The output is linear in each input, so a long step is exact.
        slope = finite_difference(lambda moved: np.sum(run(moved)["y"] * seed), feeds, name, direction, 1)
        assert np.sum(run(feeds)[f"{name}_grad"] * direction) == pytest.approx(slope, rel=1e-4)


@pytest.fixture(scope="module")
def recorded():
    cases = defaultdict(list)
    for case in read_cases():
        cases[case["op"]].append(case)
    return cases


@pytest.mark.parametrize("op_type", CORE_OPERATORS)
def test_whatever_a_core_operator_exports_has_a_rule_or_is_declared_to_have_none(op_type, recorded):
    assert recorded[op_type], "it has no recorded case"
    for index, case in enumerate(recorded[op_type]):
        feeds, (y, *_) = arrays_of(case["inputs"]), arrays_of(case["outputs"]).values()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", devplace.DevplaceWarning)
            inputs = {name: (array.dtype, array.shape) for name, array in feeds.items()}
            proto = devplace.to_onnx(model_of(case), inputs, list(case["outputs"]))
        assert [node.op_type for node in ir.from_proto(proto).graph if node.op_type not in GRADIENT_RULES] == []

        wrt = [value.name for value in proto.graph.input if feeds[value.name].dtype == np.float32]
        if index < 2 and wrt and y.dtype == np.float32:
            output = proto.graph.output[0].name
            backward = vjp(proto, output=output, wrt=wrt)
            onnx.checker.check_model(backward, full_check=True)
            results = in_onnx_runtime(backward)({**feeds, f"{output}_grad": np.ones_like(y)})
            assert [results[f"{name}_grad"].shape for name in wrt] == [feeds[name].shape for name in wrt]


@pytest.mark.parametrize("op_type", ["RecurrentNetwork", "If", "While", "RoIPool"])
def test_nets_with_steps_and_branches(op_type, recorded):
    checked = 0
    for case in recorded[op_type][:4]:
        feeds = arrays_of(case["inputs"])
        inputs = {name: (array.dtype, [None] * array.ndim) for name, array in feeds.items()}
        proto = devplace.to_onnx(model_of(case), inputs, list(case["outputs"]))
        wrt = [value.name for value in proto.graph.input if feeds[value.name].dtype == np.float32]
        assert_slopes(proto, feeds, wrt[:1] if op_type == "RoIPool" else wrt, step=1e-3, tolerance=2e-2)
        checked += len(wrt)
    assert checked
