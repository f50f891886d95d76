"""What is saved is what was trained, and it is still the user's model."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

import devplace
from devplace import DevplaceWarning, Op, Trainer
from devplace.errors import TrainingError
from devplace.training import TrainStep
from devplace.training.model.stored import StoredModel
from devplace.training.model.verifying import require_outputs
from tests.support.stock_onnxruntime import run_stock
from tests.support.trained_models import initializers, model_of
from tests.support.training_runs import assert_close, assert_same_run, losses_in, small_data, small_net

DATA = small_data(24)


def cross_entropy(logits):
    logits = logits.astype(np.float64)
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), DATA["label"]])


def random_onnx_model(random):
    batch, opset = random.choice(["N", "1", "8"]), int(random.choice([9, 13, 17, 21, 22]))
    tensors, nodes = {"w0": (6, 6), "head": (6, 3), "sizes": np.array([-1 if batch == "N" else int(batch), 6])}, []
    for index, kind in enumerate(["MatMul", *random.choice(["Gemm", "Shared", "Norm", "Dropout", "Reshape"], 4)]):
        x = f"t{index - 1}" if index else "data"
        if kind == "Gemm":
            tensors |= {f"w{index}": (6, 6), f"b{index}": (6,)}
        elif kind == "Norm":
            tensors |= {f"{name}{index}": random.uniform(0.5, 1, 6).astype("f") for name in "sbmv"}
        layer = {
            "Gemm": f"Gemm<transB = 1>({x}, w{index}, b{index})",
            "Norm": f"BatchNormalization({x}, s{index}, b{index}, m{index}, v{index})",
            "Dropout": f"Dropout({x})",
            "Reshape": f"Reshape({x}, sizes)",
        }.get(kind, f"MatMul({x}, w0)")
        nodes.append(f"h{index} = {layer} t{index} = Tanh(h{index})")
    tensors["large_and_unused"] = (300,)
    text = f"m (float[{batch}, 6] data) => (float[{batch}, 3] y) {{ {' '.join(nodes)} y = MatMul(t4, head) }}"
    return model_of(text, opset, **tensors), 24 if batch == "N" else int(batch)


@pytest.mark.parametrize("seed", range(12))
def test_an_onnx_model_is_saved_as_it_was_trained_and_otherwise_as_it_came(seed, tmp_path):
    random = np.random.default_rng(seed)
    model, size = random_onnx_model(random)
    model.metadata_props.add(key="author", value="someone")
    model.doc_string = model.graph.doc_string = "a model"
    onnx.save(model, tmp_path / "given.onnx", save_as_external_data=bool(seed % 2), size_threshold=0, location="data")
    model = onnx.load(tmp_path / "given.onnx")
    settings = [{}, {"freeze": ["w0"]}, {"lora": 2, "lora_layers": ["w0"], "train": ["head"]}][seed % 3]
    trainer = Trainer(tmp_path / "given.onnx", DATA, eval_data=DATA, batch_size=12, lr=0.3, threads=1, **settings)
    result = trainer.fit(tmp_path / "run")

    file = tmp_path / "run" / "model.onnx"
    logits = np.concatenate([run_stock(file, {"data": part})["y"] for part in np.split(DATA["data"], 24 // size)])
    assert cross_entropy(logits) == pytest.approx(result.evaluation.loss, rel=1e-5)
    assert file.with_suffix(".onnx.data").exists() == bool(seed % 2)
    saved = onnx.load(file)
    assert {name: x.shape for name, x in initializers(saved).items()} == {
        name: x.shape for name, x in initializers(model).items()
    }
    for each in (saved, model):
        each.graph.ClearField("initializer")
        each.graph.ClearField("value_info")
    assert onnx.printer.to_text(saved) == onnx.printer.to_text(model)


@pytest.mark.parametrize("seed", range(6))
def test_a_caffe2_net_is_saved_as_it_was_trained(seed, tmp_path):
    batch_norm, dropout, is_placed = np.random.default_rng(seed).random(3) < 0.6
    model = small_net(batch_norm=batch_norm, dropout=dropout, head="Softmax" if is_placed else "SoftmaxWithLoss")
    model = devplace.place(model, "cuda:0", fallback=["logits"]) if is_placed else model
    settings = {"freeze": ["fc1_w"] * (seed % 3 == 0), "device": "cpu", "threads": 1}
    result = Trainer(model, DATA, eval_data=DATA, batch_size=12, lr=0.3, **settings).fit(tmp_path)
    for proto in (tmp_path / "model.onnx", devplace.to_onnx(devplace.load(tmp_path))):
        assert cross_entropy(np.log(run_stock(proto, DATA)["out"])) == pytest.approx(result.evaluation.loss, rel=1e-5)


def linear(dtype="float"):
    text = f"m ({dtype}[N, 6] data) => ({dtype}[N, 3] y) {{ y = Gemm(data, w, b) }}"
    return model_of(text, w=(6, 3), b=(3,))


def test_a_saved_model_that_differs_is_an_error(tmp_path, monkeypatch):
    with_weights = StoredModel.with_weights
    monkeypatch.setattr(StoredModel, "with_weights", lambda self, given, _: with_weights(self, {"w": given["w"]}, {}))
    with pytest.raises(TrainingError, match=r"model.onnx does not compute what was trained: its 'y' is off by"):
        Trainer(linear(), DATA, lr=0.5).fit(tmp_path)
    assert (tmp_path / "checkpoint.npz").exists()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_trains_in_float32_and_is_saved_in_its_own_type(dtype, tmp_path):
    half, full = linear(np.dtype(dtype).name), linear()
    for narrow, wide in zip(half.graph.initializer, full.graph.initializer, strict=True):
        rounded = numpy_helper.to_array(wide).astype(dtype)
        narrow.CopyFrom(numpy_helper.from_array(rounded, wide.name))
        wide.CopyFrom(numpy_helper.from_array(rounded.astype("f"), wide.name))
    # One such step is lost to rounding in half precision, and all of them together are not.
    for name, model in (("half", half), ("full", full)):
        Trainer(model, DATA, lr=2e-4, steps=200, threads=1).fit(tmp_path / name)
    assert losses_in(tmp_path / "half") == losses_in(tmp_path / "full")
    saved = initializers(tmp_path / "half")["w"]
    assert saved.dtype == dtype
    assert saved.tobytes() == initializers(tmp_path / "full")["w"].astype(dtype).tobytes()
    assert saved.tobytes() != initializers(half)["w"].tobytes()
    assert onnx.load(tmp_path / "half" / "model.onnx").graph.input == half.graph.input


def with_ops(model, *ops, init=(), outputs=None):
    net = replace(model.net, ops=(*model.net.ops, *ops), external_outputs=outputs or model.net.external_outputs)
    return replace(model, net=net, init=replace(model.init, ops=(*model.init.ops, *init)))


def test_a_head_that_the_net_does_not_declare_is_saved(tmp_path):
    model = with_ops(small_net(), Op.make("FC", ["hidden", "new_w", "new_b"], "new"))
    model = model.with_weights({"new_w": np.zeros((3, 8), "f"), "new_b": np.zeros(3, "f")})
    result = Trainer(model, DATA, eval_data=DATA, output="new", lr=0.5).fit(tmp_path)
    outputs = run_stock(tmp_path / "model.onnx", DATA)
    assert list(outputs) == ["out", "new"]
    assert cross_entropy(outputs["new"]) == pytest.approx(result.evaluation.loss, rel=1e-5)


def test_a_frozen_copy_of_a_trained_weight_stays_as_it_was(tmp_path):
    ops = Op.make("FC", ["hidden", "copy", "logits_b"], "more"), Op.make("Add", ["logits", "more"], "y")
    model = with_ops(small_net(), *ops, init=[Op.make("Copy", "logits_w", "copy")], outputs=("y",))
    result = Trainer(model, DATA, eval_data=DATA, freeze=["copy"], lr=0.5, steps=5).fit(tmp_path)
    logits = run_stock(devplace.to_onnx(devplace.load(tmp_path)), DATA)["y"]
    assert cross_entropy(logits) == pytest.approx(result.evaluation.loss, rel=1e-5)


def test_a_weight_that_placing_put_on_two_devices_trains_as_one(tmp_path):
    model = with_ops(small_net(head=None), Op.make("FC", ["hidden", "logits_w", "logits_b"], "again"))
    model = with_ops(model, Op.make("Mul", ["logits", "again"], "y"), outputs=("y",))
    placed = devplace.place(model, "cuda:0", fallback=["again"])
    Trainer(model, DATA, lr=0.5, steps=3).fit(tmp_path / "plain")
    Trainer(placed, DATA, lr=0.5, steps=3, device="cpu").fit(tmp_path / "placed")
    assert_same_run(tmp_path / "placed", tmp_path / "plain")


def test_an_operator_with_no_onnx_form_is_named_before_the_first_step(tmp_path):
    model = with_ops(small_net(), Op.make("MyPostProcessing", "out", "answer"), outputs=("out", "answer"))
    trainer = Trainer(model, DATA, output="out")
    with pytest.warns(DevplaceWarning, match=r"(?s)model.onnx will end at 'out'.*MyPostProcessing"):
        trainer.plan()
    with pytest.warns(DevplaceWarning):
        trainer.fit(tmp_path)
    assert devplace.load(tmp_path).net.external_outputs == ("out", "answer")
    assert list(run_stock(tmp_path / "model.onnx", DATA)) == ["out"]


def replica(scope):
    data, w, b, fc, label, prob, loss = (f"{scope}/{name}" for name in "data w b fc label prob loss".split())
    return [
        Op.make("FC", [data, w, b], fc),
        Op.make("SoftmaxWithLoss", [fc, label], [prob, loss], scale=0.5),
        Op.make("ConstantFill", loss, f"{loss}_grad", value=1.0),
        Op.make("SoftmaxWithLossGradient", [fc, label, prob, f"{loss}_grad"], f"{fc}_grad", scale=0.5),
        Op.make("FCGradient", [data, w, f"{fc}_grad"], [f"{w}_grad", f"{b}_grad"]),
    ]


def test_one_replica_of_a_data_parallel_net_follows_the_sum_of_their_losses(tmp_path):
    start = initializers(linear())
    ops = [*replica("cpu_0"), *replica("cpu_1"), Op.make("Sum", ["cpu_0/w_grad", "cpu_1/w_grad"], "cpu_0/w_grad")]
    weights = {f"cpu_{index}/{name}": array.T for index in (0, 1) for name, array in start.items()}
    with pytest.warns(DevplaceWarning, match="2 replicas.*`ranks=2`"):
        Trainer(devplace.Model(devplace.Net(tuple(ops))).with_weights(weights), DATA, steps=3).fit(tmp_path / "net")
    Trainer(linear(), DATA, steps=3).fit(tmp_path / "onnx")
    np.testing.assert_allclose(losses_in(tmp_path / "net"), losses_in(tmp_path / "onnx"), rtol=1e-5)
    assert_close(devplace.load(tmp_path / "net").weights, {"cpu_0/w": initializers(tmp_path / "onnx")["w"].T})


def test_a_caffe2_net_takes_images_whose_size_varies(tmp_path):
    net = devplace.NetBuilder("pooled", seed=1)
    x = net.conv(net.input("data"), "conv", (1, 2), 3)
    model = net.finish(net.fc(net.op("AveragePool", x, "pool", global_pooling=1), "y", (2, 3)))
    with TrainStep(model, loss="cross-entropy", lr=0.0, threads=1) as step:
        for size in (4, 7):
            images = np.random.default_rng(0).standard_normal((24, 1, size, size), np.float32)
            expected = cross_entropy(run_stock(devplace.to_onnx(model), {"data": images})["y"])
            assert float(step({"data": images, "label": DATA["label"]})) == pytest.approx(expected, rel=1e-5)
        step.save_model(tmp_path)


def test_a_difference_passes_only_where_the_last_bits_of_a_weight_make_as_much():
    x = np.random.default_rng(0).uniform(1, 2, (8, 50)).astype("f")
    model = model_of("m (float[N, 50] x) => (float[N, 50] y) { h = Mul(x, gain) y = Sin(h) }", gain=np.ones(50, "f"))
    with pytest.raises(TrainingError, match="off by"):
        require_outputs("it", ir.from_proto(model), {"x": x}, {"y": np.sin(1.01 * x)})
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.full(50, 1e6, "f"), "gain"))
    require_outputs("it", ir.from_proto(model), {"x": x}, {"y": np.sin(1e6 * x.astype(np.float64))})
