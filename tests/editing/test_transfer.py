from pathlib import Path

import numpy as np
import pytest

import devplace
from devplace import NetBuilder
from devplace.editing import freeze, new_head
from devplace.errors import NetError
from tests.support.edited_nets import SAMPLE_NETS, lines, model_of, op
from tests.support.real_caffe2 import run_all_in_caffe2

INPUTS = dict(np.load(SAMPLE_NETS / "digits/inputs.npz"))


@pytest.fixture(scope="module")
def digits():
    return devplace.load(SAMPLE_NETS / "digits")


def fully_convolutional(order):
    b = NetBuilder(seed=0)
    x = b.input("data", "float32", ("N", 1, "H", "W") if order == "NCHW" else ("N", "H", "W", 1))
    x = b.conv(b.conv(x, "features", (1, 5), 1, order=order), "scores", (5, 7), 1, order=order)
    model = b.finish(b.op("Softmax", b.op("AveragePool", x, global_pooling=1, order=order), "out"))
    return model.with_weights(model.weights)


def test_a_new_head_keeps_the_names_and_the_trunk(digits):
    model = new_head(digits, 3)
    assert model.net == digits.net
    assert (model.weights["logits_w"].shape, model.weights["logits_b"].tolist()) == ((3, 64), [0, 0, 0])
    assert 0.08 < model.weights["logits_w"].std() < 0.17  # XavierFill's is 1 / 8.
    assert np.array_equal(model.weights["fc3_w"], digits.weights["fc3_w"])
    assert model == new_head(digits, 3)


def test_caffe2_computes_each_kind_of_head(digits):
    nhwc = {"data": INPUTS["data"].transpose(0, 2, 3, 1)}
    runs = [
        (new_head(digits, 3), INPUTS, ["drop3", "prob"]),
        (new_head(digits, 3, after="pool2"), INPUTS, ["pool2", "prob"]),
        (new_head(fully_convolutional("NCHW"), 3, after="features"), INPUTS, ["features_pooled", "prob"]),
        (new_head(fully_convolutional("NHWC"), 3, after="features"), nhwc, ["features_pooled", "prob"]),
        (new_head(fully_convolutional("NHWC"), 3), nhwc, ["out"]),
    ]
    *results, widened = run_all_in_caffe2(runs)
    for (model, *_), (features, prob) in zip(runs, map(dict.values, results), strict=False):
        assert model.net.external_outputs == ("prob",)
        powers = np.exp(features.reshape(8, -1) @ model.weights["logits_w"].T)
        np.testing.assert_allclose(prob, powers / powers.sum(1, keepdims=True), rtol=1e-4)
    assert widened["out"].shape == (8, 1, 1, 3)


def test_a_head_whose_width_something_depends_on_is_refused():
    model = model_of("FC x w b > y", "Softmax y > p", "Add y b > z", outputs="p z", w=[[1]], b=[0])
    with pytest.raises(NetError, match=r"Add.*may depend on the width.*`after=`"):
        new_head(model, 3)


def test_freezing_stops_every_way_into_the_trunk():
    model = model_of(
        "FC x w b > h",
        op("Dropout h > d mask", is_test=0),
        "FC d v b > top",
        "Sum top h > sum",
        "FC sum w c > y",
        outputs="y",
        w=[[1]],
        v=[[1]],
        b=[0],
        c=[0],
    )
    frozen = freeze(model, "top")
    assert lines(frozen) == [
        *("FC x w b > h", "Dropout h > d", "FC d v b > top", "StopGradient top > top"),
        *("StopGradient h > h_frozen", "Sum top h_frozen > sum", "StopGradient w > w_frozen", "FC sum w_frozen c > y"),
    ]
    assert freeze(frozen, "top") == frozen


def test_training_changes_nothing_before_the_frozen_blob(digits, tmp_path):
    untuned = freeze(new_head(digits, 10), "relu1")
    devplace.Trainer(untuned, SAMPLE_NETS / "digits/test.npz", steps=2, tuning=False).fit(tmp_path)
    tuned = devplace.load(tmp_path).weights
    changed = {name for name, array in untuned.weights.items() if not np.array_equal(array, tuned[name])}
    assert changed == {f"{layer}_{part}" for layer in ("conv2", "fc3", "logits") for part in "wb"}


def test_a_frozen_net_computes_the_same_in_caffe2(digits):
    results = run_all_in_caffe2([(freeze(digits, blob), INPUTS, ["prob"]) for blob in ("conv2", "fc3", "prob")])
    for result in results:
        np.testing.assert_allclose(result["prob"], np.load(SAMPLE_NETS / "digits/expected.npz")["prob"], atol=1e-5)


@pytest.mark.parametrize("edit", [lambda model: new_head(model, 2), lambda model: freeze(model, "conv2")])
def test_a_net_with_its_own_backward_pass_is_refused(edit):
    with pytest.raises(NetError, match="strip_training=True"):
        edit(devplace.load(Path(__file__).with_name("recorded") / "fused_softmax"))
