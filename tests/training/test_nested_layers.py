"""Weights, batch norm and dropout inside branches and loops. The reference is the same model written out flat."""

import numpy as np
import onnx
import pytest

from devplace import DevplaceWarning, Trainer
from devplace.training import TrainStep
from tests.support.stock_onnxruntime import run_stock
from tests.support.trained_models import initializers, model_of
from tests.support.training_runs import assert_close, losses_in, small_data

DATA = small_data(24)
NORM = {"scale": (6,), "bias": (6,), "mean": np.zeros(6, "f"), "variance": np.ones(6, "f")}
CONSTANTS = {"two": np.array(2), "yes": np.array(True), "no": np.array(False), "turns": np.zeros(2, "f")}


def layer(x, y):
    norm = f"{y}_n = BatchNormalization<momentum = 0.8>({y}_h, scale, bias, mean, variance)"
    return f"{y}_h = MatMul({x}, w) {norm} {y} = Tanh({y}_n)"


def branch(x, y, inner, condition="yes"):
    then = f"then_branch = a () => (float[N, 6] {y}_a) {{ {inner(x, f'{y}_a')} }}"
    return f"{y} = If<{then}, else_branch = b () => (float[N, 6] {y}_b) {{ {y}_b = Identity({x}) }}>({condition})"


def loop(x, y, inner):
    ends = f"(int64 i, bool go, float[N, 6] {y}_in) => (bool on, float[N, 6] {y}_out)"
    return f"{y} = Loop<body = l {ends} {{ on = Identity(go) {inner(f'{y}_in', f'{y}_out')} }}>(two, yes, {x})"


def scan(x, y, inner):
    ends = f"(float[N, 6] {y}_in, float turn) => (float[N, 6] {y}_out)"
    return f"{y} = Scan<num_scan_inputs = 1, body = s {ends} {{ {inner(f'{y}_in', f'{y}_out')} }}>({x}, turns)"


def net(nodes):
    text = f"m (float[N, 6] data) => (float[N, 3] y) {{ {nodes} y = MatMul(h, head) }}"
    return model_of(text, w=(6, 6), head=(6, 3), **NORM, **CONSTANTS)


ONCE, TWICE = layer("data", "h"), f"{layer('data', 'g')} {layer('g', 'h')}"
NESTED = {
    "a branch": (branch("data", "h", layer), ONCE),
    "a branch that is not taken": (f"{branch('data', 'g', layer, 'no')} {layer('g', 'h')}", ONCE),
    "a loop": (loop("data", "h", layer), TWICE),
    "a scan": (scan("data", "h", layer), TWICE),
    "a branch in a loop": (loop("data", "h", lambda x, y: branch(x, y, layer)), TWICE),
}


@pytest.mark.parametrize("case", NESTED)
def test_batch_norm_trains_and_updates_its_statistics_at_each_call(case, tmp_path):
    for name, nodes in zip(("nested", "flat"), NESTED[case], strict=True):
        Trainer(net(nodes), DATA, batch_size=8, lr=0.1, threads=1).fit(tmp_path / name)
    np.testing.assert_allclose(losses_in(tmp_path / "nested"), losses_in(tmp_path / "flat"), rtol=1e-5)
    assert_close(initializers(tmp_path / "nested"), initializers(tmp_path / "flat"), 2e-5)
    assert initializers(tmp_path / "nested")["mean"].all()


def test_ranks_cannot_share_the_statistics_inside_a_body():
    with pytest.warns(DevplaceWarning, match="sync_batch_norm=True` does not reach"):
        Trainer(net(NESTED["a loop"][0]), DATA, sync_batch_norm=True).plan()


@pytest.mark.parametrize(("body", "kept"), [(branch, 0.5), (loop, 0.25), (scan, 0.25)])
def test_dropout_draws_a_new_mask_in_each_turn_and_the_gradient_has_the_same(body, kept):
    nodes = body("h", "y", lambda x, y: f"{y} = Dropout({x})").replace("N, 6", "N, 2000")
    model = model_of(f"m (float[N, 2000] x) => (float[N, 2000] y) {{ h = Mul(x, w) {nodes} }}", **CONSTANTS)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2000, "f"), "w"))
    with TrainStep(model, loss=lambda outputs, batch: outputs["y"].sum(), lr=1.0, threads=1) as step:
        loss = float(step({"x": np.ones((1, 2000), "f")}))
        gradient = 1 - np.asarray(step.state.weights["w"])
    assert set(gradient) == {0, 1 / kept}
    assert np.mean(gradient > 0) == pytest.approx(kept, abs=0.04)
    assert gradient.sum() == loss


def test_weights_of_two_branches_with_one_name_train_apart_and_stay_in_their_branches(tmp_path):
    bodies = (f"{name}_branch = b () => (float[N, 3] z) {{ z = MatMul(data, w) }}" for name in ("then", "else"))
    model = model_of(f"m (float[N, 6] data) => (float[N, 3] y) {{ y = If<{', '.join(bodies)}>(no) }}", **CONSTANTS)
    flat = model_of("m (float[N, 6] data) => (float[N, 3] y) { y = MatMul(data, w) }", w=(6, 3))
    for body in model.graph.node[0].attribute:
        body.g.initializer.extend(flat.graph.initializer)
    Trainer(model, DATA, lr=0.5).fit(tmp_path / "nested")
    Trainer(flat, DATA, lr=0.5).fit(tmp_path / "flat")
    found, expected = (run_stock(tmp_path / name / "model.onnx", DATA)["y"] for name in ("nested", "flat"))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    untaken = onnx.load(tmp_path / "nested" / "model.onnx").graph.node[0].attribute[0].g
    assert untaken.initializer[0].raw_data == flat.graph.initializer[0].raw_data
