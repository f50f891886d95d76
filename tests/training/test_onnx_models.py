"""ONNX models as exporters write them."""

import numpy as np
import onnx
import pytest

from devplace import DevplaceWarning, Trainer
from devplace.errors import DataError, TrainingError
from tests.support.stock_onnxruntime import run_stock
from tests.support.trained_models import forward_of, forward_proto, initializers, model_of, roles_of, source_of
from tests.support.training_runs import assert_close, losses_in, small_data

DATA = small_data()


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
    weights, start = initializers(tmp_path), initializers(model)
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


def constant(name, array):
    kind = "int64" if array.dtype.kind == "i" else "float"
    return f"{name} = Constant<value = {kind}{list(array.shape)} {{{str(array.ravel().tolist())[1:-1]}}}>()"


def sizes(name, *values):
    return constant(name, np.array(values))


PER_SAMPLE = {
    "heads that share the batch's axis": lambda n: (
        f"""{sizes("a", 2 * n, 3, 2)} {sizes("b", n, 18)}
        h = Reshape(x, a) t = Transpose<perm = [0, 2, 1]>(h) s = MatMul(h, t) y = Reshape(s, b)"""
    ),
    "positions before the batch": lambda n: (
        f"""{sizes("a", 3 * n, 4)} {sizes("b", 3, n, 4)}
        t = Transpose<perm = [1, 0, 2]>(x) r = Reshape(t, a) s = Softmax(r) u = Reshape(s, b)
        y = Transpose<perm = [1, 0, 2]>(u)"""
    ),
    "a mask for each sample": lambda n: f"{constant('m', np.tile(np.eye(3, 4), (n, 1, 1)))} y = Mul(x, m)",
    "an expanded row": lambda n: (
        f"""{constant("r", np.arange(4.0))} {sizes("a", n, 1, 4)}
        e = Expand(r, a) y = Concat<axis = 1>(e, x)"""
    ),
    "an expanded sample": lambda n: (
        f"""{sizes("a", n, 3, 4)}
        m = ReduceMax<axes = [1]>(x) y = Expand(m, a)"""
    ),
    "sizes read from the shape": lambda n: "s = Shape(x) f = Flatten(x) t = Tanh(f) y = Reshape(t, s)",
    "a resize to sizes": lambda n: f'{sizes("a", n, 3, 8)} y = Resize(x, "", "", a)',
    "a lookup by sample": lambda n: (
        f"""{constant("i", np.array([[[k, 2], [k, 0]] for k in range(n)]))}
        y = GatherND(x, i)"""
    ),
    "an einsum": lambda n: 'y = Einsum<equation = "bij,bkj->bik">(x, x)',
}


@pytest.mark.parametrize("length", [3, "L"])
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("case", PER_SAMPLE)
def test_a_freed_batch_gives_each_sample_what_the_fixed_one_did(case, size, length):
    model = model_of(f"m (float[{size}, {length}, 4] x) => (float[] y) {{ {PER_SAMPLE[case](size)} }}", unused=(2,))
    x = np.random.default_rng(0).standard_normal((6, 3, 4), np.float32)
    expected = np.concatenate([run_stock(model, {"x": part})["y"] for part in np.split(x, 6 // size)])
    if forward_of(source_of(model)).fixed_batch:
        assert length == "L"  # Where a second size is dynamic, the batch's place may be unknown.
    else:
        np.testing.assert_allclose(run_stock(forward_proto(model), {"x": x[:5]})["y"], expected[:5], atol=1e-6)


@pytest.mark.parametrize(
    ("nodes", "obstacle"),
    [
        (f"{constant('m', np.arange(8.0).reshape(2, 4))} y = Mul(x, m)", "Mul"),
        ("y = Add(x, w)", "Add"),
        (f"{constant('n', np.array([2.0]))} s = ReduceSum(x) y = Div(s, n)", "Div"),
        (f"{sizes('a', 0)} {sizes('b', 2)} y = Slice(x, a, b, a)", "Slice"),
        ("y = Concat<axis = 0>(x, x)", "Concat"),
    ],
)
def test_a_batch_size_that_may_mean_something_stays_fixed(nodes, obstacle):
    model = model_of(f"m (float[2, 4] x) => (float[] y) {{ {nodes} }}", w=np.ones((2, 4), "f"))
    size, reason = forward_of(source_of(model)).fixed_batch
    assert size == 2
    assert obstacle in reason


def test_constants_of_a_file_with_no_records():
    angles = np.arange(6)[:, None] * [1, 0.1, 0.01]
    tensors = {
        "table": np.float32(np.concatenate([np.sin(angles), np.cos(angles)], 1)),
        "triangle": np.tri(6, dtype="f"),
        "offsets": np.float32(-1e9 * np.tri(6)),
        "shift": np.float32([0.1, 0.2, 0.3])[:, None, None],
        "ones": np.ones(1, "f"),
        "zeros": np.zeros(1, "f"),
        "low": np.array(-1, "f"),
        "gain": np.ones((6, 6), "f"),
        "identity": np.eye(6, dtype="f"),
    }
    text = f"""m (float[N, 3, 6, 6] x) => (float[] y) {{ {sizes("groups", 0, 1, -1)}
        a = Sub(x, shift) b = Add(a, table) c = Mul(b, triangle) d = Add(c, offsets) e = Clip(d, low) f = Mul(e, gain)
        g = MatMul(f, identity) h = Reshape(g, groups) y = InstanceNormalization(h, ones, zeros) }}"""
    roles = roles_of(model_of(text, **tensors))
    assert [name for name in tensors if roles[name].status != "constant"] == ["gain", "identity"]


def test_weights_in_constant_nodes_train_and_stay_there(tmp_path):
    start = initializers(reshaping("N"))["w"]
    model = model_of(f"m (float[N, 6] data) => (float[N, 3] y) {{ {constant('w', start)} y = MatMul(data, w) }}")
    Trainer(model, DATA).fit(tmp_path / "constant")
    Trainer(reshaping("N"), DATA).fit(tmp_path / "plain")
    saved = onnx.load(tmp_path / "constant" / "model.onnx")
    assert not saved.graph.initializer
    assert_close(
        {"w": onnx.numpy_helper.to_array(saved.graph.node[0].attribute[0].t)},
        {"w": initializers(tmp_path / "plain")["w"]},
    )


def test_a_batch_norm_that_keeps_no_statistics_goes_on_using_the_batchs(tmp_path):
    text = """m (float[N, 6] data) => (float[N, 3] y) { h = MatMul(data, w)
        y, m, v = BatchNormalization<training_mode = 1, momentum = 1.0>(h, scale, bias, zeros, ones) }"""
    model = model_of(text, w=(6, 3), scale=(3,), bias=(3,), zeros=np.zeros(3, "f"), ones=np.ones(3, "f"))
    Trainer(model, DATA, lr=0.5, steps=3).fit(tmp_path)
    weights = initializers(tmp_path)
    hidden = DATA["data"] @ weights["w"]
    expected = (hidden - hidden.mean(0)) / np.sqrt(hidden.var(0) + 1e-5) * weights["scale"] + weights["bias"]
    np.testing.assert_allclose(run_stock(tmp_path / "model.onnx", DATA)["y"], expected, atol=1e-5)
    assert losses_in(tmp_path)[-1] < losses_in(tmp_path)[0]


def test_a_momentum_that_never_updates_the_statistics_is_pointed_out():
    text = "m (float[N, 3] x) => (float[N, 3] y) { y = BatchNormalization<momentum = 1.0>(x, s, b, m, v) }"
    with pytest.warns(DevplaceWarning, match="never updated"):
        roles_of(model_of(text, s=(3,), b=(3,), m=(3,), v=np.ones(3, "f")))


@pytest.mark.parametrize(
    ("name", "size", "is_trained"),
    [
        ("policy.log_std", 3, True),
        ("block.0.alpha", 1, True),
        ("rotary.inv_freq", 3, False),
        ("onnx::Mul_12", 1, False),
        ("_v_12", 1, False),
        ("ortshared_1_1_3_0_token_4", 3, False),
        ("/block/Constant_2_output_0", 3, False),
    ],
)
def test_the_names_in_a_file_of_the_torchscript_exporter(name, size, is_trained):
    model = model_of("m (float[N, 6] x) => (float[N, 3] y) { h = MatMul(x, w) y = Mul(h, f) }", w=(6, 3), f=(size,))
    model.producer_name = "pytorch"
    model.graph.initializer[1].name = model.graph.node[1].input[1] = name
    assert (roles_of(model)[name].status == "trained") == is_trained


def test_a_file_of_the_first_model_zoo_trains_and_keeps_its_form(tmp_path):
    inputs = "float[N, 6] data, float[6, 3] w, float[3] b"
    text = f"m ({inputs}) => (float[N, 3] y) {{ h = MatMul(data, w) y = Add<broadcast = 1, axis = 1>(h, b) }}"
    old, new = (
        model_of(*each, w=(6, 3), b=(3,)) for each in ((text, 6), (text.replace("<broadcast = 1, axis = 1>", ""),))
    )
    old.ir_version = 3
    Trainer(old, DATA).fit(tmp_path / "old")
    Trainer(new, DATA).fit(tmp_path / "new")
    assert_close(initializers(tmp_path / "old"), initializers(tmp_path / "new"))
    saved = onnx.load(tmp_path / "old" / "model.onnx")
    assert (saved.ir_version, saved.opset_import[0].version, len(saved.graph.input)) == (3, 6, 3)


def test_a_head_that_the_model_does_not_declare_trains_and_is_saved(tmp_path):
    text = "m (float[N, 6] data) => (float[N, 3] y) { y = MatMul(data, old) z = MatMul(data, w) }"
    Trainer(model_of(text, w=(6, 3), old=(6, 3)), DATA, output="z").fit(tmp_path / "head")
    Trainer(reshaping("N"), DATA).fit(tmp_path / "plain")
    found, expected = (run_stock(tmp_path / name / "model.onnx", DATA) for name in ("head", "plain"))
    np.testing.assert_allclose(found["z"], expected["y"], atol=1e-6)


def test_the_scores_behind_a_zip_map_train(tmp_path):
    text = """m (float[N, 6] data) => (seq(map(int64, float)) z) {
        h = MatMul(data, w) p = Softmax(h) z = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>(p) }"""
    model = model_of(text, w=(6, 3))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    Trainer(model, DATA).fit(tmp_path / "map")
    Trainer(reshaping("N"), DATA).fit(tmp_path / "plain")
    assert_close(initializers(tmp_path / "map"), {"w": initializers(tmp_path / "plain")["w"]})
    assert list(run_stock(tmp_path / "map" / "model.onnx", DATA)["z"][0]) == [0, 1, 2]
