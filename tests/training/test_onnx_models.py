"""ONNX models as exporters write them."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from devplace import DevplaceWarning, Trainer
from devplace.errors import DataError, TrainingError
from tests.support.stock_onnxruntime import run_stock
from tests.support.training_runs import assert_close, losses_in, small_data

DATA = small_data()


def model_of(text, opset=17, **shapes):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    random = np.random.default_rng(0)
    for name, given in shapes.items():
        array = given if isinstance(given, np.ndarray) else random.standard_normal(given, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def initializers(folder):
    return {each.name: numpy_helper.to_array(each) for each in onnx.load(folder / "model.onnx").graph.initializer}


def reshaping(batch):
    text = f"m (float[{batch}, 6] data) => (float[{batch}, 3] y) {{ x = Reshape(data, sizes) y = MatMul(x, w) }}"
    return model_of(text, w=(6, 3), sizes=np.array([-1 if batch == "N" else batch, 6]))


def test_a_fixed_batch_size_is_freed_where_its_place_is_certain(tmp_path):
    for batch in ("N", 1):
        model = reshaping(batch)
        before = model.SerializeToString()
        Trainer(model, DATA, batch_size=10).fit(tmp_path / str(batch))
        assert model.SerializeToString() == before
    assert losses_in(tmp_path / "1") == losses_in(tmp_path / "N")
    assert initializers(tmp_path / "1")["sizes"].tolist() == [1, 6]


def test_any_other_fixed_batch_size_must_be_kept(tmp_path):
    text = """m (float[4, 6] data) => (float[4, 3] y) {
        t = Reshape(data, sizes) r = Transpose(t) x = Flatten(r) d = Dropout(x) y = MatMul(d, w) }"""
    model = model_of(text, w=(6, 3), sizes=np.array([6, 4]))
    with pytest.raises(TrainingError, match=r"batches of exactly 4.*would get 3"):
        Trainer(model, DATA, batch_size=4).fit(tmp_path)
    assert Trainer(model, small_data(24), batch_size=4).fit(tmp_path).steps == 6


def test_constants_are_not_trained_but_a_single_bias_is():
    text = """m (float[N, 6] data) => (float[N, 1] y) {
        s = Mul(data, scale) masked = Add(s, mask) p = Softmax(masked) y = Gemm(p, w, b) }"""
    model = model_of(text, scale=(1,), mask=np.array([0, 0, 0, 0, 0, -np.inf], "f"), w=(6, 1), b=(1,))
    assert list(Trainer(model, {"data": DATA["data"], "y": DATA["data"][:, 0]}).plan()["parameters"]) == ["w", "b"]


def test_the_models_own_loss_is_found_and_its_labels_are_checked(tmp_path):
    text = """m (float[N, 6] data, int64[N] label) => (float cost) {
        y = MatMul(data, w) cost = SoftmaxCrossEntropyLoss<ignore_index = -100>(y, label) }"""
    Trainer(model_of(text, w=(6, 3)), DATA).fit(tmp_path / "own")
    Trainer(reshaping("N"), DATA).fit(tmp_path / "attached")
    assert_close(initializers(tmp_path / "own"), {"w": initializers(tmp_path / "attached")["w"]})
    Trainer(model_of(text, w=(6, 3)), {**DATA, "label": np.full(23, -100)}).plan()
    with pytest.raises(DataError, match="out of range"):
        Trainer(model_of(text, w=(6, 3)), {**DATA, "label": np.full(23, 3)}).plan()


def test_an_old_opset_with_its_weights_among_its_inputs(tmp_path):
    text = "m (float[N, 6] data, float[6, 3] w) => (float[N, 3] p) { y = MatMul(data, w) p = Softmax(y) }"
    Trainer(model_of(text, 9, w=(6, 3)), DATA).fit(tmp_path / "old")
    Trainer(reshaping("N"), DATA).fit(tmp_path / "new")
    assert_close(initializers(tmp_path / "old"), {"w": initializers(tmp_path / "new")["w"]})
    assert run_stock(tmp_path / "old" / "model.onnx", DATA)["p"].shape == (23, 3)


def test_weights_that_pytorch_merged_for_being_equal_train_apart(tmp_path):
    text = """m (float[N, 6] data) => (float[N, 3] y) {
        b2 = Identity(b1) h = Gemm(data, w, b1) n = BatchNormalization(h, ones, zeros, zeros, ones) y = Add(n, b2) }"""
    model = model_of(text, w=(6, 3), b1=(3,), ones=np.ones(3, "f"), zeros=np.zeros(3, "f"))
    model.producer_name = "pytorch"
    with pytest.warns(DevplaceWarning, match="merged weights that were equal into 'ones', 'zeros'"):
        Trainer(model, DATA, lr=1).fit(tmp_path)
    weights, start = (
        initializers(tmp_path),
        {each.name: numpy_helper.to_array(each) for each in model.graph.initializer},
    )
    hidden = DATA["data"] @ start["w"] + start["b1"]
    # The normalisation takes away what the first bias adds, so it has no gradient of its own.
    assert_close(weights, {"b1": start["b1"], "zeros_1": 0.1 * hidden.mean(0), "b2": start["b1"] + weights["zeros"]})
    assert np.abs(weights["zeros"]).max() > 0.01


def test_a_model_exported_in_training_mode_is_saved_for_inference(tmp_path):
    text = "m (float[N, 6] data) => (float[N, 3] y) { d = Dropout(data, ratio, on) y = MatMul(d, w) }"
    trainer = Trainer(model_of(text, w=(6, 3), ratio=np.array(0.5, "f"), on=np.array(True)), DATA)
    assert trainer.plan()["dropouts"] == 1
    trainer.fit(tmp_path)
    expected = DATA["data"] @ initializers(tmp_path)["w"]
    np.testing.assert_allclose(run_stock(tmp_path / "model.onnx", DATA)["y"], expected, atol=1e-5)


def test_a_module_that_is_called_twice_keeps_one_weight():
    model = model_of("m (float[N, 6] data) => (float[N, 6] y) { h = MatMul(data, w) y = MatMul(h, w) }", w=(6, 6))
    model.producer_name = "pytorch"
    for call, node in enumerate(model.graph.node):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=f"['', 'layer', 'linear_{call}']")
    assert list(Trainer(model, DATA).plan()["parameters"]) == ["w"]


def test_weights_in_a_file_beside_the_model(tmp_path):
    onnx.save(reshaping("N"), tmp_path / "split.onnx", save_as_external_data=True, size_threshold=0, location="weights")
    Trainer(tmp_path / "split.onnx", DATA).fit(tmp_path / "split")
    Trainer(reshaping("N"), DATA).fit(tmp_path / "whole")
    assert_close(initializers(tmp_path / "split"), initializers(tmp_path / "whole"), 0)
