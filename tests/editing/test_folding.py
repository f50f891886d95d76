"""Each net is run in real Caffe2 before and after folding."""

from dataclasses import replace

import numpy as np
import pytest

from devplace import Device, DevplaceWarning
from devplace.editing import fold_batch_norm
from tests.support.edited_nets import assert_valid, lines, model_of, op
from tests.support.real_caffe2 import run_all_in_caffe2

RANDOM = np.random.default_rng(0)


def values(*shape):
    return RANDOM.uniform(0.5, 1.5, shape).astype(np.float32)


def conv(text="Conv x w b > c", **args):
    return op(text, **({"kernel": 3} | args))


def norm(x="c", y="y", **args):
    return op(f"SpatialBN {x} gain shift mean variance > {y}", **({"is_test": 1} | args))


def case(*ops, left, outputs="y", w=(4, 4, 3, 3), x=(2, 4, 4, 4), channels=4, **shapes):
    """The sizes are all equal by default, so that a wrong axis gives wrong values and no error."""
    names = dict.fromkeys(("b", "gain", "shift", "mean", "variance", "k"), (channels,)) | {"w": w} | shapes
    model = model_of(*ops, outputs=outputs, **{name: values(*shape) for name, shape in names.items()})
    return model, values(*x), left.split()


TRANSPOSED = "ConvTranspose x w b > c"
CASES = {
    "plain": case(conv(), norm(epsilon=0.1), left="Conv"),
    "no bias": case(conv("Conv x w > c"), norm(), left="Conv"),
    "NHWC": case(conv(order="NHWC"), norm(order="NHWC"), w=(4, 3, 3, 4), left="Conv"),
    "orders differ": case(conv(pad=1), norm(order="NHWC"), left="Conv SpatialBN"),
    "groups": case(conv(group=2), norm(), w=(4, 2, 3, 3), left="Conv"),
    "1-D": case(op("Conv x w > c", kernels=[3]), norm(), w=(4, 4, 3), x=(2, 4, 5), left="Conv"),
    "3-D": case(op("Conv x w > c", kernels=[2] * 3), norm(), w=(4, 4, 2, 2, 2), x=(2, 4, 3, 3, 3), left="Conv"),
    "transposed": case(conv(TRANSPOSED, stride=2), norm(), left="ConvTranspose"),
    "transposed groups": case(conv(TRANSPOSED, group=2), norm(), w=(4, 3, 3, 3), channels=6, left="ConvTranspose"),
    "transposed NHWC groups": case(
        conv("ConvTranspose x w > c", group=2, order="NHWC"),
        norm(order="NHWC"),
        w=(4, 3, 3, 3),
        channels=6,
        left="ConvTranspose",
    ),
    "affine in place": case(conv(), "AffineChannel c gain shift > c", "Relu c > y", left="Conv Relu"),
    "in-place chain": case(
        conv("Conv x w b > y"),
        norm("y", "y"),
        op("Mul y k > y", broadcast=1, axis=1),
        op("Add y shift > y", broadcast=1, axis_str="C"),
        left="Conv",
    ),
    "bias added apart": case(conv("Conv x w > a"), op("Add a b > c", broadcast=1, axis=1), norm(), left="Conv"),
    "NumPy broadcast": case(conv(), norm(y="n"), "Mul k n > y", k=(4, 1, 1), left="Conv"),
    "scale along the width": case(conv(pad=1), norm(y="n"), op("Mul n k > y", broadcast=1), left="Conv Mul"),
    "square": case(conv(), norm(y="n"), "Mul n n > y", left="Conv Mul"),
    "shared weights": case(conv(), norm(y="n"), conv("Conv x w b > d"), "Add n d > y", left="Conv Conv Add"),
    "shared and both folded": case(
        conv(), norm(y="n"), conv("Conv n w b > d", pad=1), "AffineChannel d k b > y", left="Conv Conv"
    ),
    "two readers": case(conv(), norm(y="n"), "Add n c > y", left="Conv SpatialBN Add"),
    "read before an in-place norm": case(conv(), "Exp c > e", norm(y="c"), outputs="c e", left="Conv Exp SpatialBN"),
    "convolution is an output": case(conv(), norm(), outputs="c y", left="Conv SpatialBN"),
    "weight is an output": case(conv(), norm(), outputs="y w", left="Conv"),
    "norm overwrites the input": case(conv(), norm(y="x"), "Relu x > y", left="Conv Copy Relu"),
    "names reused around it": case(conv(), "Exp x > y", "Tanh y > x", norm(), outputs="x y", left="Conv Exp Tanh Copy"),
    "weight changes first": case(op("Scale w > w", scale=2.0), conv(), norm(), left="Scale Conv SpatialBN"),
    "after a Relu": case(conv(), "Relu c > c", norm(), left="Conv Relu SpatialBN"),
}


@pytest.mark.parametrize("name", CASES)
def test_folds_what_it_can_and_no_more(name):
    model, _, left = CASES[name]
    folded = fold_batch_norm(model)
    assert [each.type for each in folded.net.ops] == left
    assert folded.net.external_outputs == model.net.external_outputs
    assert_valid(folded, ["x"])


def test_caffe2_gets_the_same_values():
    runs = [
        (each, {"x": x}, model.net.external_outputs)
        for model, x, _ in CASES.values()
        for each in (model, fold_batch_norm(model))
    ]
    results = run_all_in_caffe2(runs)
    for name, before, after in zip(CASES, results[::2], results[1::2], strict=True):
        for blob in before:
            np.testing.assert_allclose(after[blob], before[blob], rtol=2e-5, err_msg=name)


def test_a_new_bias_is_filled_on_the_convolutions_device_and_the_norms_weights_go():
    model = CASES["no bias"][0]
    gpu = Device.parse("cuda:1").to_option()
    folded = fold_batch_norm(replace(model, net=replace(model.net, device_option=gpu)))
    assert lines(folded) == ["Conv x w c_b > y"]
    assert folded.init.ops[-1].device_option == gpu
    assert "mean" not in folded.weights


def test_a_norm_in_training_mode_stays_with_a_warning():
    model, *_ = case(conv(), norm(y="y mean variance m v", is_test=0), left="")
    with pytest.warns(DevplaceWarning, match="strip_training=True"):
        assert fold_batch_norm(model) == model
