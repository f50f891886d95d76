"""IDEEP runs on a plain CPU and rejects a missing copy, so real Caffe2 can judge a placement."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import devplace
from devplace.export import blob_specs
from devplace.net import Model, Net, Op
from devplace.placement import explain, place
from tests.support.placement_nets import device_name, fill, model_of
from tests.support.real_caffe2 import run_all_in_caffe2, run_in_caffe2

SAMPLES = Path(__file__).parents[2] / "sample_nets"
IMAGE = np.random.default_rng(0).normal(size=(2, 4, 7, 8)).astype(np.float32)
WEIGHTS = [fill("w", shape=(4, 4, 3, 3)), fill("m", shape=(3, 8)), fill("b", shape=(3,)), fill("c", shape=(4,))]
STATISTICS = [Op.make("ConstantFill", (), name, shape=[4], value=1.0) for name in ("mean", "var")]

# Each would fail, or give other values, if it were simply put on IDEEP.
TRAPS = {
    "channels-last result": [Op.make("Conv", ("x", "w"), "y", kernel=3)],
    "uneven pads": [Op.make("Conv", ("x", "w"), "y", kernel=3, pads=[0, 1, 2, 1])],
    "groups": [Op.make("ConvTranspose", ("x", "w"), "y", kernel=3, group=2)],
    "counted pads": [Op.make("AveragePool", "x", "y", kernel=3, pad=1, count_include_pad=1)],
    "rounding up": [Op.make("AveragePool", "x", "y", kernel=3, stride=2, pad=1, legacy_pad=3)],
    "NHWC": [Op.make("Concat", ("x", "x"), ("y", "sizes"), order="NHWC")],
    "rounding up an average": [Op.make("AveragePool", "x", "y", kernel=2, stride=2, legacy_pad=3)],
    "SAME with gaps": [Op.make("MaxPool", "x", "y", kernel=1, stride=4, legacy_pad=2)],
    "FC axis": [Op.make("FC", ("x", "m", "b"), "y", axis=3)],
    "broadcast": [Op.make("Add", ("x", "c"), "a", broadcast=1, axis=1), Op.make("Relu", "a", "y")],
    "integers": [Op.make("Cast", "x", "a", to=2), Op.make("Transpose", "a", "y")],
    "old shape": [Op.make("Reshape", "x", ("a", "y"), shape=[2, -1])],
    "LRN scale": [Op.make("LRN", "x", ("a", "y"), size=3, alpha=0.1, beta=0.75)],
    "statistics": [Op.make("SpatialBN", ("x", "c", "c", "mean", "var"), ("a", "mean", "var", "s", "y"), is_test=0)],
    "in place": [Op.make("Mul", ("x", "x"), "y"), Op.make("Mul", ("y", "x"), "y")],
    "learning rate": [
        Op.make("ConstantFill", (), "step", shape=[1], value=3, dtype=10),
        Op.make("LearningRate", "step", "rate", base_lr=0.5, policy="fixed"),
        Op.make("WeightedSum", ("x", "rate"), "y"),
    ],
    "layout": [Op.make("NHWC2NCHW", "x", "y")],
}
# IDEEP computes each of these right, so none may fall back.
STAYING = {
    "global pool from Caffe": [Op.make("AveragePool", "x", "y", global_pooling=1, legacy_pad=3)],
    "padded pool from Caffe": [Op.make("MaxPool", "x", "y", kernel=3, stride=2, pad=1, legacy_pad=3)],
    "average from Caffe": [Op.make("AveragePool", "x", "y", kernel=3, pad=1, legacy_pad=3)],
    "uneven pool": [Op.make("MaxPool", "x", "y", kernel=3, stride=2, pads=[0, 0, 1, 1])],
    "uneven average": [Op.make("AveragePool", "x", "y", kernel=3, pads=[0, 1, 2, 1])],
    "SAME pool": [Op.make("AveragePool", "x", "y", kernel=2, stride=2, legacy_pad=2)],
    "SAME convolution": [Op.make("Conv", ("x", "w"), "y", kernel=3, stride=2, legacy_pad=2)],
    "no pads to count": [Op.make("AveragePool", "x", "y", kernel=3, count_include_pad=1)],
    "negative axis": [Op.make("Concat", ("x", "x"), ("y", "sizes"), axis=-1)],
    "default slope": [Op.make("LeakyRelu", "x", "y")],
    "order without effect": [Op.make("Relu", "x", "y", order="NHWC")],
    "once in place": [Op.make("Relu", "x", "y"), Op.make("Tanh", "y", "y"), Op.make("Scale", "y", "y", scale=2.0)],
    "residual": [Op.make("Relu", "x", "a"), Op.make("Add", ("a", "x"), "s"), Op.make("Sigmoid", "s", "y")],
}


def assert_same(actual, expected, label):
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape), label
        np.testing.assert_allclose(actual[name], array, rtol=1e-3, atol=1e-4, err_msg=label)


def test_the_sample_nets_give_their_recorded_outputs():
    folders = [SAMPLES / name for name in ("detector", "digits", "int8", "lstm")]
    expected = [dict(np.load(folder / "expected.npz")) for folder in folders]
    runs = [
        (place(devplace.load(folder), "ideep", outputs=list(outputs)), dict(np.load(folder / "inputs.npz")), outputs)
        for folder, outputs in zip(folders, expected, strict=True)
    ]
    assert all(device_name(op) == "ideep" for placed, _, _ in runs for op in placed.net.ops if op.type == "Conv")
    for folder, actual, outputs in zip(folders, run_all_in_caffe2(runs), expected, strict=True):
        assert_same(actual, outputs, folder.name)


def placed_on_ideep(ops):
    model, inputs = model_of(*ops, outputs=["y"], init=WEIGHTS + STATISTICS), {"x": (IMAGE.dtype, IMAGE.shape)}
    return model, place(model, "ideep", inputs=inputs, specs=lambda net: blob_specs(net, inputs))


@pytest.mark.parametrize("label", STAYING)
def test_what_ideep_computes_right_stays_there(label):
    assert explain(placed_on_ideep(STAYING[label])[1]).fallbacks == []


def test_real_ideep_agrees_with_the_cpu_on_what_stays_and_on_the_traps():
    cases = TRAPS | STAYING
    results = run_all_in_caffe2([(one, {"x": IMAGE}, ["y"]) for ops in cases.values() for one in placed_on_ideep(ops)])
    for label, expected, actual in zip(cases, results[::2], results[1::2], strict=True):
        assert_same(actual, expected, label)


def test_caffe2_does_reject_a_missing_copy():
    placed = place(model_of(Op.make("Relu", "x", "y")), "ideep")
    reads_the_host = replace(placed.net.ops[1], inputs=("x",))
    with pytest.raises(AssertionError, match="expects ideep::tensor"):
        run_in_caffe2(replace(placed, net=replace(placed.net, ops=(reads_the_host,))), {"x": IMAGE}, [])


def test_a_counted_loop_finds_the_blobs_that_it_does_not_declare():
    turn = Op.make("Mul", ["state", "factor"], "next")
    seen = ("i", "again", "state", "factor", "row")
    body = Net((turn,), "body", external_inputs=seen, external_outputs=("again", "next", "row"))
    ops = (
        Op.make("Relu", "x", "factor"),
        Op.make("Sigmoid", "x", "row"),
        Op.make("ONNXWhile", ["count", "go", "x"], ["y", "rows"], body=body, has_trip_count=1, disable_scopes=1),
    )
    placed = place(Model(Net(ops, external_outputs=("y", "rows"))), "ideep")
    x = np.float32([[-1, 2, 3]])
    results = run_in_caffe2(placed, {"x": x, "count": np.int64(2), "go": np.True_}, ["y", "rows"])
    np.testing.assert_array_equal(results["y"], [[0, 8, 27]])
    np.testing.assert_allclose(results["rows"], np.tile(1 / (1 + np.exp(-x)), (2, 1)), rtol=1e-6)
