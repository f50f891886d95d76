"""LoRA. The reference is the same low-rank change, written into the model by hand."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from devplace import DevplaceWarning, Trainer
from devplace.errors import FileError, UsageError
from devplace.training import merge_adapters
from tests.support.command_line import devplace_command
from tests.support.stock_onnxruntime import run_stock
from tests.support.trained_models import forward_of, initializers, model_of, roles_of, source_of
from tests.support.training_runs import losses_in, small_data

DATA = {"data": np.tile(small_data()["data"], 3)[:, :16], "label": small_data()["label"]}
SETTINGS = {"lora": 2, "lora_alpha": 6, "steps": 4, "lr": 0.1, "threads": 1}
STORED = Path(__file__).with_name("adapters_v1.npz")
CODES = np.random.default_rng(0).integers(0, 16, (16, 4), np.uint8)
W = (CODES.astype("f") - 8) / 16
LAYERS = {
    "MatMul": ("h = MatMul(data, w)", {"w": W}),
    "Gemm": ("h = Gemm<transB = 1>(data, w)", {"w": W.T}),
    "Transpose": ("t = Transpose(w) h = MatMul(data, t)", {"w": W.T}),
    "DequantizeLinear": (
        "q = DequantizeLinear(w, scale, zero) h = Gemm(data, q)",
        {"w": CODES, "scale": np.array(1 / 16, "f"), "zero": np.array(8, np.uint8)},
    ),
    "MatMulInteger": (
        """q, step, offset = DynamicQuantizeLinear(data) both = Mul(step, scale)
        whole = MatMulInteger(q, w, offset, zero) real = Cast<to = 1>(whole) h = Mul(real, both)""",
        {"w": CODES, "scale": np.array(1 / 16, "f"), "zero": np.array(8, np.uint8)},
    ),
    "MatMulNBits": (
        "h = com.microsoft.MatMulNBits<K = 16, N = 4, bits = 4, block_size = 16>(data, w, scale)",
        {"w": (CODES[::2] | CODES[1::2] << 4).T.reshape(4, 1, 8), "scale": np.full(4, 1 / 16, "f")},
    ),
}
HEAD = np.random.default_rng(1).standard_normal((4, 3), np.float32)


def net(nodes, tensors):
    text = f"m (float[N, 16] data) => (float[N, 3] y) {{ {nodes} a = Tanh(h) y = MatMul(a, head) }}"
    return model_of(text, head=HEAD, **tensors)


def by_hand(nodes, tensors):
    """With the first values that LoRA would draw."""
    graph = forward_of(source_of(net(nodes, tensors), **SETTINGS)).model.graph
    start = {"down": graph.initializers["w.lora_A"].const_value.numpy(), "up": np.zeros((4, 2), "f")}
    change = "thin = Gemm<transB = 1>(data, down) more = Gemm<transB = 1, alpha = 3.0>(thin, up) h = Sum(base, more)"
    return net(f" {nodes} {change}".replace(" h =", " base =", 1), tensors | start)


@pytest.mark.parametrize("layer", LAYERS)
def test_adapters_train_beside_a_frozen_layer_and_are_saved_with_it(layer, tmp_path):
    model = net(*LAYERS[layer])
    Trainer(model, DATA, lora_layers=["w"], **SETTINGS).fit(tmp_path / "lora")
    Trainer(
        by_hand(*LAYERS[layer]),
        DATA,
        freeze=["head", "base", *(["t"] if layer == "Transpose" else [])],
        steps=4,
        lr=0.1,
    ).fit(tmp_path / "hand")
    np.testing.assert_allclose(losses_in(tmp_path / "lora"), losses_in(tmp_path / "hand"), rtol=1e-5)
    found, expected = (run_stock(tmp_path / name / "model.onnx", DATA)["y"] for name in ("lora", "hand"))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert np.abs(found - run_stock(model, DATA)["y"]).max() > 0.01

    saved = onnx.load(tmp_path / "lora" / "model.onnx")
    is_merged = [node.op_type for node in saved.graph.node] == [node.op_type for node in model.graph.node]
    assert is_merged == ("scale" not in LAYERS[layer][1])
    with np.load(tmp_path / "lora" / "checkpoint.npz") as checkpoint:
        assert checkpoint["parameters"].size == 2 * (16 + 4)


def test_a_matrix_that_is_also_an_embedding_is_adapted_only_if_named_and_never_changed(tmp_path):
    text = """m (int64[N] word) => (float[N, 16] y) {
        e = Gather(w, word) h = MatMul(e, mix) y = Gemm<transB = 1>(h, w) }"""
    model, data = model_of(text, w=W, mix=(4, 4)), {"word": np.arange(16), "label": np.arange(16)}
    trained = [name for name, role in roles_of(model, lora=2).items() if role.status == "trained"]
    assert trained == ["mix.lora_A", "mix.lora_B"]
    Trainer(model, data, lora_layers=["w"], **SETTINGS).fit(tmp_path)
    np.testing.assert_array_equal(initializers(tmp_path)["w"], W)
    assert initializers(tmp_path)["w.lora_B"].any()


def test_layers_go_by_their_names_in_pytorch():
    model = Path(__file__).with_name("pytorch_exports") / "encoder.onnx"
    roles = roles_of(model, lora=2, lora_layers=["*.linear1"], train=["head"])
    adapters = {f"encoder.layers.0.linear1.lora_{half}" for half in "AB"}
    assert {name for name, role in roles.items() if role.status == "trained"} == {*adapters, "head.weight", "head.bias"}
    with pytest.raises(UsageError, match=r"`lora_layers=` '\*\.query' matches no layer"):
        roles_of(model, lora=2, lora_layers=["*.query"])


@pytest.fixture
def base(tmp_path):
    onnx.save(net(*LAYERS["MatMul"]), tmp_path / "base.onnx")
    return tmp_path / "base.onnx"


def test_adapters_saved_alone_merge_into_the_same_model(base, tmp_path):
    for how in ("merged", "adapters"):
        Trainer(base, DATA, lora_layers=["w"], train=["head"], lora_save=how, **SETTINGS).fit(tmp_path / how)
    assert not (tmp_path / "adapters" / "model.onnx").exists()
    devplace_command("merge", base, tmp_path / "adapters", "-o", tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_bytes() == (tmp_path / "merged" / "model.onnx").read_bytes()


def test_the_first_format_opens(base, tmp_path):
    merge_adapters(base, STORED, tmp_path / "model.onnx")
    with np.load(STORED) as arrays:
        expected = W + 3 * (arrays["lora_B/w"] @ arrays["lora_A/w"]).T
        np.testing.assert_array_equal(initializers(tmp_path)["head"], arrays["weights/head"])
    np.testing.assert_allclose(initializers(tmp_path)["w"], expected, atol=1e-6)


def test_adapters_that_do_not_belong_are_pointed_out(base, tmp_path):
    output, other = tmp_path / "model.onnx", tmp_path / "other.onnx"
    onnx.save(net("h = MatMul(data, w)", {"w": 2 * W}), other)
    with pytest.warns(DevplaceWarning, match="other weights"):
        merge_adapters(other, STORED, output)
    onnx.save(net("h = MatMul(data, v)", {"v": W}), other)
    with pytest.raises(FileError, match="another model: this one has no 'w'"):
        merge_adapters(other, STORED, output)
    with pytest.raises(FileError, match="does not hold adapters"):
        merge_adapters(base, shutil.copy(STORED.with_name("checkpoint_v1.npz"), tmp_path), output)
    with pytest.raises(UsageError, match="one of the inputs"):
        merge_adapters(base, STORED, base)
