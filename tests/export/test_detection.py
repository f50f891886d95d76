"""Whole detectors, empty lists of regions and malformed operators. Single operators have recorded cases."""

from dataclasses import replace

import numpy as np
import pytest

import devplace
from devplace import DevplaceWarning, Op, to_onnx
from devplace.errors import ConversionError
from tests.support.real_caffe2 import run_all_in_caffe2
from tests.support.small_models import SAMPLE_NETS, model_of
from tests.support.stock_onnxruntime import run_stock

DETECTOR = SAMPLE_NETS / "detector"
RESULTS = ["scores", "boxes", "classes"]


def image(count, height, width):
    data = np.random.default_rng(height).normal(size=(count, 3, height, width)).astype(np.float32)
    return {"data": data, "im_info": np.array([[height, width, 1.25]] * count, np.float32)}


def with_arguments(model, op_type, **args):
    ops = tuple(op.with_args(**args) if op.type == op_type else op for op in model.net.ops)
    return replace(model, net=replace(model.net, ops=ops))


def assert_same(results, expected):
    for name, want in expected.items():
        np.testing.assert_allclose(results[name], want, rtol=1e-3, atol=1e-3, err_msg=name, strict=True)


def test_the_sample_detector_finds_what_caffe2_did():
    results = run_stock(to_onnx(devplace.load(DETECTOR)), np.load(DETECTOR / "inputs.npz"))
    assert len(results["scores"])
    assert_same(results, np.load(DETECTOR / "expected.npz"))


def test_one_export_matches_caffe2_at_every_size():
    model = devplace.load(DETECTOR)
    images = [image(1, 48, 64), image(1, 101, 57), image(2, 40, 40)]
    proto = to_onnx(model, {"data": ("float32", ("N", 3, "H", "W")), "im_info": ("float32", ("N", 3))}, RESULTS)
    for feeds, expected in zip(images, run_all_in_caffe2([(model, feeds, RESULTS) for feeds in images]), strict=True):
        assert len(expected["scores"])
        assert_same(run_stock(proto, feeds), expected)


def test_hard_suppression_of_upright_boxes_needs_no_loop():
    types = [node.op_type for node in to_onnx(devplace.load(DETECTOR)).graph.node]
    assert (types.count("NonMaxSuppression"), types.count("RoiAlign"), types.count("Loop")) == (2, 1, 0)


@pytest.mark.parametrize("soft", [0, 1])
def test_no_proposals_give_no_detections(soft):
    model = with_arguments(devplace.load(DETECTOR), "GenerateProposals", min_size=1000.0)
    results = run_stock(to_onnx(with_arguments(model, "BoxWithNMSLimit", soft_nms_enabled=soft)), image(1, 48, 64))
    assert [results[name].shape for name in RESULTS] == [(0,), (0, 4), (0,)]


@pytest.mark.parametrize(
    ("op_type", "weights", "args", "shape"),
    [
        ("Conv", [(16, 8, 3, 3)], {"kernel": 3}, (16, 2, 2)),
        ("Conv", [(8, 1, 3, 3)], {"kernel": 3, "group": 8, "pad": 1}, (8, 4, 4)),
        ("ConvTranspose", [(8, 3, 2, 2)], {"kernel": 2, "stride": 2}, (3, 8, 8)),
        ("FC", [(5, 128), (5,)], {}, (5,)),
        ("GroupNorm", [(8,), (8,)], {"group": 2}, (8, 4, 4)),
        ("InstanceNorm", [(8,), (8,)], {}, (8, 4, 4)),
        ("SpatialBN", [(8,)] * 4, {"is_test": 1}, (8, 4, 4)),
        ("AffineChannel", [(8,), (8,)], {}, (8, 4, 4)),
        ("AveragePool", [], {"global_pooling": 1}, (8, 1, 1)),
        ("AveragePool", [], {"kernel": 4}, (8, 1, 1)),
        ("MaxPool", [], {"kernel": 2, "stride": 2}, (8, 2, 2)),
        ("Softmax", [], {}, (8, 4, 4)),
        ("Flatten", [], {}, (128,)),
        ("Reshape", [], {"shape": [-1, 8, 16]}, (8, 16)),
        ("ResizeNearest", [], {"height_scale": 2.0, "width_scale": 2.0}, (8, 8, 8)),
        ("UpsampleBilinear", [], {"height_scale": 2.0, "width_scale": 2.0}, (8, 8, 8)),
        ("UpsampleNearest", [], {}, (8, 8, 8)),
        ("GroupSpatialSoftmax", [], {"num_classes": 4}, (8, 4, 4)),
    ],
)
def test_no_regions_flow_through_a_head(op_type, weights, args, shape):
    named = {f"weight{index}": weight for index, weight in enumerate(weights)}
    pooling = Op.make("RoIAlign", ["x", "rois"], "pooled", pooled_h=4, pooled_w=4)
    model = model_of(pooling, Op.make(op_type, ["pooled", *named], "y", **args), **named)
    proto = to_onnx(model, {"x": ("float32", (1, 8, "H", "W")), "rois": ("float32", ("R", 5))}, ["y"])
    feeds = {"x": np.ones((1, 8, 5, 5), np.float32), "rois": np.zeros((0, 5), np.float32)}
    assert run_stock(proto, feeds)["y"].shape == (0, *shape)


@pytest.mark.parametrize(
    ("second", "overlap"),
    [
        ([0, 0, 4, 2, 0], 1),
        ([0, 0, 2, 4, 90], 1),
        ([0, 0, 4, 2, 90], 1 / 3),
        ([2, 0, 4, 2, 180], 1 / 3),
        ([0, 0, 1, 1, 30], 1 / 8),
        ([4, 0, 4, 2, 0], 0),
        ([0, 9, 1, 1, 10], 0),
    ],
)
def test_rotated_boxes_that_share_edges_overlap_as_geometry_says(second, overlap):
    args = {"rotated": 1, "nms": 0.0, "soft_nms_enabled": 1, "soft_nms_min_score_thres": -1.0}
    model = model_of(Op.make("BoxWithNMSLimit", ["p", "b"], RESULTS, cls_agnostic_bbox_reg=1, **args))
    feeds = {"p": np.array([[0, 2], [0, 1]], np.float32), "b": np.array([[0, 0, 4, 2, 0], second], np.float32)}
    np.testing.assert_allclose(run_stock(to_onnx(model), feeds)["scores"], [2, 1 - overlap], atol=1e-5)


@pytest.mark.parametrize(
    ("op_type", "shapes", "outputs", "args", "message"),
    [
        ("RoIAlign", [(1, 2, 4, 4), (3, 6)], 1, {}, "4 or 5 columns"),
        ("RoIAlign", [(1, 2, 4, 4), (3, 5)], 1, {"pooled_h": 0}, "must be positive"),
        ("RoIPool", [(1, 2, 4, 4), (3, 5)], 1, {"order": "NHWC"}, "only in NCHW"),
        ("PSRoIPool", [(1, 2, 4, 4), (3, 5)], 2, {"group_size": 2}, "needs 4 channels"),
        ("BBoxTransform", [(3, 5), (3, 7), (1, 3)], 1, {}, "not rows of boxes of 4"),
        ("BBoxTransform", [(3, 5), (3, 8), (1, 3)], 1, {"weights": [1.0]}, "takes 4"),
        ("BBoxTransform", [(3, 6), (3, 5), (1, 3)], 1, {"rotated": 1, "angle_bound_hi": 10}, "multiple of 180"),
        ("BoxWithNMSLimit", [(3, 4), (3, 8)], 3, {}, "need 4 boxes in a row"),
        ("BoxWithNMSLimit", [(3, 2), (3, 8)], 3, {"soft_nms_method": "cubic"}, "linear or gaussian"),
        ("GenerateProposals", [(1, 2, 3, 3), (1, 7, 3, 3), (1, 3), (2, 4)], 2, {}, "does not have the shape"),
        ("CollectRpnProposals", [(3, 5), (3,)], 1, {}, "5 levels need 10 inputs"),
        ("DistributeFpnProposals", [(3, 5)], 3, {}, "outputs for 2 levels"),
        ("HeatmapMaxKeypoint", [(1, 2, 4, 5), (1, 4)], 1, {}, "must be square"),
        ("SpatialNarrowAs", [(1, 2, 4, 4), (1, 2, 5, 4)], 1, {}, "is smaller than"),
        ("PackedInt8BGRANHWCToNCHWCStylizerPreprocess", [(1, 2, 2, 4), (3,)], 1, {"noise_std": 0.0}, "must be uint8"),
    ],
)
def test_a_malformed_operator_is_refused(op_type, shapes, outputs, args, message):
    inputs = {f"in{index}": ("float32", shape) for index, shape in enumerate(shapes)}
    model = model_of(Op.make(op_type, list(inputs), [f"out{index}" for index in range(outputs)], **args))
    with pytest.raises(ConversionError, match=f"{op_type}.*{message}"):
        to_onnx(model, inputs)


@pytest.mark.parametrize("op_type", ["PSRoIPool", "HeatmapMaxKeypoint"])
def test_the_ranks_of_a_heads_inputs_are_inferred(op_type):
    proto = to_onnx(model_of(Op.make(op_type, ["maps", "boxes"], "y")))
    assert [len(value.type.tensor_type.shape.dim) for value in proto.graph.input] == [4, 2]


def test_the_transform_of_early_releases_gets_a_warning():
    with pytest.warns(DevplaceWarning, match="correct_transform_coords=0"):
        to_onnx(with_arguments(devplace.load(DETECTOR), "BBoxTransform", correct_transform_coords=0))


def test_the_stylizer_leaves_its_noise_out_and_says_so():
    model = model_of(
        Op.make("PackedInt8BGRANHWCToNCHWCStylizerPreprocess", ["pixels", "mean"], "planes"),
        Op.make("BRGNCHWCToPackedInt8BGRAStylizerDeprocess", ["planes", "mean"], "styled"),
        mean=np.array([100, 110, 120], np.float32),
    )
    with pytest.warns(DevplaceWarning, match=r"noise \(noise_std=10\) is left out"):
        proto = to_onnx(model)
    pixels = np.random.default_rng(0).integers(0, 256, (1, 5, 6, 4), np.uint8)
    pixels[..., 3] = 255
    np.testing.assert_array_equal(run_stock(proto, {"pixels": pixels})["styled"], pixels, strict=True)
