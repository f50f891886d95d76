from dataclasses import replace

import numpy as np
import pytest

from devplace import Executor, Net, Op, load
from devplace.editing import new_head
from devplace.errors import NetError
from tests.support.real_caffe2 import run_all_in_caffe2
from tests.support.small_models import SAMPLE_NETS

DETECTOR = load(SAMPLE_NETS / "detector")
INPUTS = dict(np.load(SAMPLE_NETS / "detector/inputs.npz"))
BILINEAR = np.outer([1, 3, 3, 1], [1, 3, 3, 1]).astype("f") / 16


def with_masks(channels, **suppression):
    """The sample's two classes, with a mask head as Detectron writes it: upsampled, in a branch."""
    head = (
        Op.make("RoIAlign", ["conv3", "boxes"], "pooled", pooled_h=2, pooled_w=2, spatial_scale=0.125),
        Op.make("Conv", ["pooled", "mask_w", "mask_b"], "small", kernel=1),
        Op.make("ConvTranspose", ["small", "up_w", "up_b"], "large", kernel=4, stride=2, pad=1),
        Op.make("Sigmoid", "large", "masks"),
    )
    *ops, last = DETECTOR.net.ops
    ops += [last.with_args(score_thresh=0.05, **suppression), Op.make("IsEmpty", "boxes", "none")]
    ops += [
        Op.make("ConstantFill", (), "masks", shape=[0, 1, 1, 1]),
        Op.make("If", "none", (), then_net=Net(), else_net=Net(head)),
    ]
    outputs = (*DETECTOR.net.external_outputs, "masks")
    model = replace(DETECTOR, net=replace(DETECTOR.net, ops=tuple(ops), external_inputs=(), external_outputs=outputs))
    weights = {
        "mask_w": np.ones((channels, 16, 1, 1), "f"),
        "up_w": np.multiply.outer(np.eye(channels, dtype="f"), BILINEAR),
    }
    return model.with_weights({**weights, "mask_b": np.ones(channels, "f"), "up_b": np.zeros(channels, "f")})


def detectron2_style():
    model = with_masks(2, input_boxes_include_bg_cls=0, output_classes_include_bg_cls=0)
    return model.with_weights({name: model.weights[name][4:] for name in ("box_deltas_w", "box_deltas_b")})


CASES = {
    "Detectron": (with_masks(3), 24, 6),
    "Detectron2": (detectron2_style(), 20, 5),
    "one mask": (with_masks(1), 24, 1),
}


@pytest.mark.parametrize("style", CASES)
def test_each_predictor_gets_rows_for_the_new_classes(style):
    old, boxes, masks = CASES[style]
    weights = new_head(old, 5).weights
    assert [len(weights[name]) for name in ("class_logits_b", "box_deltas_w", "mask_w")] == [6, boxes, masks]
    np.testing.assert_array_equal(weights["up_w"], np.multiply.outer(np.eye(masks), BILINEAR))
    np.testing.assert_array_equal(weights["fc4_w"], old.weights["fc4_w"])


def test_caffe2_and_the_export_detect_the_same_with_the_new_heads():
    models = [new_head(old, 5) for old, *_ in CASES.values()]
    results = run_all_in_caffe2([(model, INPUTS, ["scores", "masks"]) for model in models])
    for model, expected, (*_, channels) in zip(models, results, CASES.values(), strict=True):
        assert expected["masks"].shape == (10, channels, 4, 4)
        with Executor(model, disk_cache=False) as executor:
            actual = executor.run(INPUTS)
        for name, array in expected.items():
            np.testing.assert_allclose(actual[name], array, atol=1e-4)


def test_a_mask_head_of_another_width_is_not_guessed_at():
    with pytest.raises(NetError, match=r"Conv .* does not give a mask for each of the 2 classes"):
        new_head(with_masks(7), 5)
