"""What a step computes, against formulas in NumPy."""

from dataclasses import replace

import numpy as np
import pytest

import devplace
from devplace import Op, Trainer
from devplace.errors import DataError, TrainingError, UsageError
from tests.support.stock_onnxruntime import run_stock
from tests.support.training_runs import (
    assert_close,
    assert_same_run,
    losses_in,
    metrics_in,
    small_data,
    small_net,
    weights_in,
)

DATA = small_data()
ONE_HOT = np.eye(3, dtype=np.float32)[DATA["label"]]


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def by_hand(w, loss_of):
    """The loss of the small net on all of DATA, and its gradients. `loss_of(logits)` gives the loss and its own."""
    hidden = np.tanh(DATA["data"].astype(np.float64) @ w["fc1_w"].T + w["fc1_b"])
    loss, of_logits = loss_of(hidden @ w["logits_w"].T + w["logits_b"])
    of_fc1 = of_logits @ w["logits_w"] * (1 - hidden**2)
    gradients = {"logits_w": of_logits.T @ hidden, "logits_b": of_logits.sum(0)}
    return loss, {**gradients, "fc1_w": of_fc1.T @ DATA["data"], "fc1_b": of_fc1.sum(0)}


def cross_entropy(logits, wanted=ONE_HOT):
    return -(wanted * np.log(softmax(logits))).sum(1).mean(), (softmax(logits) - wanted) / len(logits)


def assert_one_step(folder, model, loss_of, scale=lambda gradients: 1):
    loss, gradients = by_hand(model.weights, loss_of)
    assert losses_in(folder) == [pytest.approx(loss, abs=1e-6)]
    expected = {name: model.weights[name] - scale(gradients) * gradient for name, gradient in gradients.items()}
    assert_close(weights_in(folder), expected)


@pytest.mark.parametrize("head", ["Softmax", "SoftmaxWithLoss", None])
def test_cross_entropy_is_chosen_for_classes(head, tmp_path):
    Trainer(small_net(head=head), DATA, lr=1).fit(tmp_path)
    assert_one_step(tmp_path, small_net(), cross_entropy)


def test_soft_labels(tmp_path):
    wanted = 0.7 * ONE_HOT + 0.1
    Trainer(small_net(), {"data": DATA["data"], "teacher": wanted}, lr=1).fit(tmp_path)
    assert_one_step(tmp_path, small_net(), lambda logits: cross_entropy(logits, wanted))


def test_mean_squared_error_is_chosen_for_floats_like_the_output(tmp_path):
    Trainer(small_net(head=None), {"data": DATA["data"], "y": ONE_HOT}, lr=1).fit(tmp_path)
    assert_one_step(tmp_path, small_net(), lambda y: (((y - ONE_HOT) ** 2).mean(), 2 * (y - ONE_HOT) / y.size))


def test_a_loss_with_many_values_is_averaged(tmp_path):
    Trainer(small_net(head="Sqr"), DATA, loss="out", lr=1).fit(tmp_path)
    assert_one_step(tmp_path, small_net(), lambda y: ((y**2).mean(), 2 * y / y.size))


def test_a_confident_mistake_keeps_its_loss(tmp_path):
    model = small_net().with_weights({"logits_w": np.zeros((3, 8), "f"), "logits_b": np.array([300, 0, 0], "f")})
    Trainer(model, {**DATA, "label": np.ones(23, int)}, lr=1).fit(tmp_path)
    assert losses_in(tmp_path) == [pytest.approx(300)]
    np.testing.assert_allclose(weights_in(tmp_path)["logits_b"], [299, 1, 0], atol=1e-4)


def test_each_pixel_can_have_a_class(tmp_path):
    net = devplace.NetBuilder(seed=0)
    model = net.finish(net.conv(net.input("data", shape=["N", 2, 3, 3]), "scores", (2, 3), 1))
    random = np.random.default_rng(0)
    data, labels = random.standard_normal((4, 2, 3, 3), "f"), random.integers(3, size=(4, 3, 3))
    Trainer(model, {"data": data, "label": labels}).fit(tmp_path)
    logits = np.einsum("nchw,kc->nhwk", data, model.weights["scores_w"][:, :, 0, 0]).reshape(-1, 3)
    assert losses_in(tmp_path) == [pytest.approx(cross_entropy(logits, np.eye(3)[labels.ravel()])[0], abs=1e-6)]


def test_clipping_scales_the_whole_gradient(tmp_path):
    def scale(gradients):
        return 0.01 / np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))

    Trainer(small_net(), DATA, lr=1, clip_norm=0.01).fit(tmp_path)
    assert_one_step(tmp_path, small_net(), cross_entropy, scale=scale)


def test_a_frozen_dropout_drops_nothing(tmp_path):
    Trainer(small_net(dropout=True), DATA, lr=1, freeze="dropped").fit(tmp_path)
    assert_one_step(tmp_path, small_net(), cross_entropy)


def test_accumulated_batches_are_one_large_batch(tmp_path):
    common = {"epochs": 3, "momentum": 0.9, "lr": 0.3, "clip_norm": 0.4}
    Trainer(small_net(dropout=True), DATA, batch_size=9, **common).fit(tmp_path / "whole")
    Trainer(small_net(dropout=True), DATA, batch_size=3, accumulate=3, **common).fit(tmp_path / "pieces")
    assert_same_run(tmp_path / "pieces", tmp_path / "whole")
    assert [line["epoch"] for line in metrics_in(tmp_path / "whole")] == [1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_the_generator_decides_the_order_and_the_masks(tmp_path):
    def losses(name, **options):
        Trainer(small_net(dropout=True), DATA, batch_size=8, **options).fit(tmp_path / name)
        return losses_in(tmp_path / name)

    assert losses("seed", seed=7) == losses("generator", generator=devplace.Generator(7)) != losses("default")


def test_running_variance_is_unbiased_and_follows_the_operators_momentum(tmp_path):
    model = small_net(batch_norm=True)
    Trainer(model, DATA).fit(tmp_path)
    x = (DATA["data"] @ model.weights["fc1_w"].T).reshape(23, 4, 2)
    assert_close(weights_in(tmp_path), {"bn_rm": 0.2 * x.mean((0, 2)), "bn_riv": 0.8 + 0.2 * x.var((0, 2), ddof=1)})


@pytest.mark.parametrize(
    ("options", "freeze"),
    [({}, ["fc1_?", "bn_*"]), ({}, ["fc1", "bn"]), ({}, ["fc1", "SpatialBN"]), ({"stop_gradient": True}, [])],
)
def test_nothing_frozen_changes_and_its_batch_norm_is_in_inference_mode(options, freeze, tmp_path):
    model = small_net(batch_norm=True, **options).with_weights({"bn_rm": np.arange(4, dtype="f") / 4})
    Trainer(model, DATA, freeze=freeze, weight_decay=0.5, epochs=2).fit(tmp_path)
    weights = weights_in(tmp_path)
    assert [name for name, array in model.weights.items() if (weights[name] != array).any()] == ["logits_w", "logits_b"]
    inferred = run_stock(devplace.to_onnx(model), DATA)["out"]
    assert losses_in(tmp_path)[0] == pytest.approx(-np.log(inferred[range(23), DATA["label"]]).mean(), abs=1e-6)


def test_affine_channel_is_fixed_unless_it_is_learnable():
    def trained(**args):
        net = devplace.NetBuilder()
        x = net.conv(net.input("data", shape=["N", 1, 1, 1]), "conv", (1, 3), 1, bias=False)
        y = net.op("AffineChannel", [x, net.weight("s", np.ones(3, "f")), net.weight("b", np.ones(3, "f"))], **args)
        data = {"data": np.ones((2, 1, 1, 1), "f"), "label": np.zeros(2, int)}
        return list(Trainer(net.finish(y), data).plan()["parameters"])

    assert (trained(), trained(is_learnable=1)) == (["conv_w"], ["conv_w", "s", "b"])


def test_a_training_net_trains_from_its_forward_pass_what_its_optimizer_would(tmp_path):
    model = small_net(head="SoftmaxWithLoss")
    ops = (
        Op.make("TensorProtosDBInput", "reader", ["data", "label"], batch_size=4),
        *model.net.ops,
        Op.make("ConstantFill", "loss", "loss_autogen_grad", value=1.0),
        Op.make("SoftmaxWithLossGradient", ["logits", "label", "out", "loss_autogen_grad"], "logits_grad"),
        Op.make("FCGradient", ["hidden", "logits_w", "logits_grad"], ["logits_w_grad", "logits_b_grad"]),
        Op.make("WeightedSum", ["logits_w", "ONE", "logits_w_grad", "LR"], "logits_w"),
        Op.make("WeightedSum", ["logits_b", "ONE", "logits_b_grad", "LR"], "logits_b"),
    )
    model = model.with_weights({"ONE": np.ones(1, "f"), "LR": np.full(1, -0.1, "f")})
    init = replace(model.init, ops=(*model.init.ops, Op.make("CreateDB", [], "reader", db="absent", db_type="lmdb")))
    net = replace(model.net, ops=ops, external_inputs=(), external_outputs=())
    Trainer(replace(model, net=net, init=init, value_info={}), DATA, lr=1).fit(tmp_path / "training")
    Trainer(small_net(), DATA, lr=1, freeze="fc1").fit(tmp_path / "deploy")
    assert_same_run(tmp_path / "training", tmp_path / "deploy")
    assert [op.type for op in devplace.load(tmp_path / "training").net.ops] == ["FC", "Tanh", "FC", "Softmax"]


def test_inputs_that_the_init_net_fills_are_not_taken_for_weights(tmp_path):
    model = replace(small_net(head="SoftmaxWithLoss"), value_info={})
    Trainer(model.with_weights({"data": np.zeros((23, 6), "f")}), DATA, lr=1).fit(tmp_path)
    assert_one_step(tmp_path, model, cross_entropy)
    assert run_stock(tmp_path / "model.onnx", {"data": DATA["data"][:2]})["out"].shape == (2, 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: (x.astype(np.float64), y.astype(np.int64)),
        lambda x, y: (np.asfortranarray(x), y[:, None]),
        lambda x, y: (x.astype(">f4"), y.astype(np.float64)),
        lambda x, y: (x.reshape(-1, 1, 2, 3), y.astype(np.uint8)),
    ],
)
@pytest.mark.parametrize("head", ["Softmax", "SoftmaxWithLoss"])
def test_data_as_people_have_it(change, head, tmp_path):
    data, label = change(DATA["data"], DATA["label"])
    np.savez_compressed(tmp_path / "my dätä.npz", data=data, label=label, class_names=np.array(["a", "b", "c"]))
    Trainer(small_net(head=head), tmp_path / "my dätä.npz", lr=1).fit(tmp_path / "run")
    assert_one_step(tmp_path / "run", small_net(), cross_entropy)
    assert run_stock(tmp_path / "run" / "model.onnx", {"data": data.astype("f")})["out"].shape == (23, 3)


@pytest.mark.parametrize(
    ("net", "data", "options", "error", "message"),
    [
        ({}, {"label": DATA["label"] + 1}, {}, DataError, "label 3 of sample .* out of range.* 0 to 2"),
        ({"head": "SoftmaxWithLoss"}, {"label": DATA["label"] - 1}, {}, DataError, "label -1 .* out of range"),
        ({}, {}, {"eval_data": {**DATA, "label": DATA["label"] + 5}}, DataError, "out of range"),
        ({}, {"label": DATA["label"] + 0.5}, {}, DataError, "cannot hold"),
        ({}, {"label": np.zeros((23, 2))}, {}, DataError, "does not fit 'out'"),
        ({}, {"data": np.zeros((23, 5))}, {}, DataError, "the net takes"),
        ({}, {}, {"target": "lable"}, DataError, "Did you mean 'label'"),
        ({}, {}, {"loss": "logit"}, UsageError, "Did you mean 'logits'"),
        ({}, {}, {"output": "prob"}, UsageError, "'prob' is not a blob"),
        ({"head": "Sigmoid"}, {}, {}, UsageError, "comes from a Sigmoid"),
        ({"head": None}, {"label": ONE_HOT.astype(int)}, {}, UsageError, '`loss="mse"` or `loss="cross-entropy"`'),
        ({}, {}, {"freeze": "fc1_ww"}, UsageError, "matches no weight.*Did you mean 'fc1_w'"),
        ({}, {"data": np.full((23, 6), np.nan)}, {}, TrainingError, "the loss is nan at step 1"),
        ({}, {}, {"freeze": "*"}, TrainingError, "nothing to train"),
        ({}, {}, {"learning_rate": 1}, UsageError, "no setting 'learning_rate'"),
        ({}, {}, {"strategy": "neighbors", "sync_batch_norm": True}, UsageError, "in step"),
        ({}, {}, {"optimizer": "adamm"}, UsageError, "Did you mean 'adam'"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(net, data, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        Trainer(small_net(**net), {**DATA, **data}, **options).fit(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_last_batch_of_one_sample_leaves_batch_norms_statistics_alone(tmp_path):
    net = devplace.NetBuilder()
    model = net.finish(net.batch_norm(net.conv(net.input("data", shape=["N", 6, 1, 1]), "conv", (6, 3), 1), "bn", 3))
    data = {**DATA, "data": DATA["data"].reshape(23, 6, 1, 1)}
    Trainer(model, data, batch_size=11, steps=2, shuffle=False).fit(tmp_path / "before")
    with pytest.warns(devplace.DevplaceWarning, match="a single sample has no variance"):
        Trainer(model, data, batch_size=11, shuffle=False).fit(tmp_path / "after")
    assert_close(
        weights_in(tmp_path / "after"), {name: weights_in(tmp_path / "before")[name] for name in ("bn_rm", "bn_riv")}, 0
    )
    [[logits]] = (
        x.reshape(1, 3) for x in run_stock(tmp_path / "before/model.onnx", {"data": data["data"][22:]}).values()
    )
    assert losses_in(tmp_path / "after")[2] == pytest.approx(-np.log(softmax(logits)[DATA["label"][22]]), rel=1e-5)


def test_caffe2s_sample_weights_count_across_accumulated_batches(tmp_path):
    net = devplace.NetBuilder(seed=0)
    logits, label = net.fc(net.input("data", shape=["N", 6]), "fc", (6, 3)), net.input("label", "int32", ["N"])
    model = net.finish(*net.ops("SoftmaxWithLoss", [logits, label, net.input("share", shape=["N"])], ["out", "loss"]))
    shares = np.arange(23.0) ** 2 * (np.arange(23) > 7)
    data = {**DATA, "share": shares}
    result = Trainer(model, data, eval_data=data, batch_size=8, accumulate=3, shuffle=False, lr=0).fit(tmp_path)
    each = -np.log(softmax(DATA["data"] @ model.weights["fc_w"].T))[range(23), DATA["label"]]
    assert [result.loss, result.evaluation.loss] == pytest.approx([np.average(each, weights=shares)] * 2, rel=1e-5)
