from dataclasses import replace

import numpy as np
import pytest

from devplace import DevplaceError, DevplaceWarning, Op
from devplace.export import infer_signature
from devplace.tensors import TensorSpec
from tests.support.small_models import blank, model_of

CONV = Op.make("Conv", ["data", "w"], "conv", kernel=3)
IMAGE = {"data": "float32[N, 3, H, W]"}


def inputs_of(model, *args):
    return {name: str(spec) for name, spec in infer_signature(model, *args).inputs.items()}


@pytest.mark.parametrize(
    "dummy",
    [
        [],
        [blank("data", 1)],
        [Op.make("GivenTensorFill", [], "data", shape=[1, 1], values=[0.0])],
        [blank("data", 8, 3, 32, 32)],
        [Op.make("GaussianFill", [], "data", shape=[8, 3, 32, 32])],
    ],
)
def test_the_input_is_found_behind_any_dummy(dummy):
    assert inputs_of(model_of(CONV, w=(4, 3, 3, 3), init=dummy)) == IMAGE


def test_expectations_pass_through_preprocessing_and_layouts():
    model = model_of(
        Op.make("Sub", ["raw", "mean"], "centred", broadcast=1),
        Op.make("NHWC2NCHW", "centred", "data"),
        CONV.with_args(group=2),
        w=(4, 3, 3, 3),
        init=[blank("raw", 1), blank("mean", 1)],
    )
    with pytest.warns(DevplaceWarning, match="'mean' looks like an input"):
        assert inputs_of(model) == {"raw": "float32[N, H, W, 6]"}


def test_a_constant_in_a_place_for_data_stays_a_weight_beside_a_true_input():
    model = model_of(
        Op.make("FC", ["first_state", "w", "b"], "state"),
        Op.make("FC", ["x", "w", "b"], "y"),
        Op.make("Mul", ["factor", "y"], "scaled"),
        Op.make("Add", ["scaled", "state"], "sum"),
        Op.make("FC", ["sum", "w", "b"], "z"),
        w=(4, 4),
        b=(4,),
        init=[blank("first_state", 1, 4), blank("factor", 1)],
    )
    with pytest.warns(DevplaceWarning, match="'first_state' looks like an input"):
        assert inputs_of(model) == {"x": "float32[N, 4]"}


def test_a_sample_image_size_in_the_init_net_is_an_input():
    model = model_of(
        Op.make("BBoxTransform", ["rois", "deltas", "im_info"], "boxes", weights=[1.0] * 4),
        im_info=np.array([[320, 427, 1]], np.float32),
    )
    assert inputs_of(model)["im_info"] == "float32[N, 3]"
    with pytest.warns(DevplaceWarning, match="'im_info' looks like an input"):
        assert "im_info" not in inputs_of(model, {"rois": ("float32", (None, 5))})


def test_value_info_gives_type_rank_and_channels_but_no_batch_or_image_size():
    model = model_of(Op.make("Cast", "raw", "data", to=1), Op.make("MaxPool", "data", "pool", kernel=2))
    with pytest.raises(DevplaceError, match=r"dtype of its input 'raw'. Pass `inputs=` 'raw:Nx\?xHxW:DTYPE'"):
        infer_signature(model)
    described = replace(model, value_info={"raw": TensorSpec(np.dtype("uint8"), (1, 3, 224, 224))})
    assert inputs_of(described) == {"raw": "uint8[N, 3, H, W]"}


@pytest.mark.parametrize(("pooling", "expected"), [({"kernel": 6}, "8, 8"), ({"global_pooling": 1}, "H, W")])
def test_a_sample_fixes_the_image_size_only_where_the_net_does(pooling, expected):
    head = Op.make("AveragePool", "conv", "pool", **pooling), Op.make("FC", ["pool", "v", "b"], "y")
    model = model_of(CONV, *head, w=(4, 3, 3, 3), v=(2, 4), b=(2,), init=[blank("data", 5, 3, 8, 8)])
    assert inputs_of(model) == {"data": f"float32[N, 3, {expected}]"}


@pytest.mark.parametrize(("width", "expected"), [(4, "int64[N]"), (12, "int64[N, 3]")])
def test_a_layer_after_an_embedding_tells_how_many_indices_a_sample_has(width, expected):
    ops = Op.make("Gather", ["table", "ids"], "rows"), Op.make("FC", ["rows", "w", "b"], "y")
    assert inputs_of(model_of(*ops, table=(9, 4), w=(2, width), b=(2,))) == {"ids": expected}


def test_weights_that_the_net_derives_still_tell_the_input():
    model = model_of(
        Op.make("HalfToFloat", "half", "w"), CONV, full=(4, 3, 3, 3), init=[Op.make("FloatToHalf", "full", "half")]
    )
    assert inputs_of(model) == IMAGE


def test_a_blob_inside_the_net_can_be_an_input():
    model = model_of(CONV, Op.make("Relu", "conv", "conv"), Op.make("Sqr", "conv", "y"), w=(4, 3, 3, 3))
    assert inputs_of(model, {"conv": ("float32", ("N", 4))}) == {"conv": "float32[N, 4]"}


def test_a_training_net_gives_its_prediction_from_what_its_reader_wrote():
    model = model_of(
        Op.make("TensorProtosDBInput", "reader", ["data", "label"], batch_size=8),
        Op.make("FC", ["data", "w", "b"], "logits"),
        Op.make("SoftmaxWithLoss", ["logits", "label"], ["prob", "loss"]),
        Op.make("Accuracy", ["prob", "label"], "accuracy"),
        Op.make("ConstantFill", "loss", "loss_autogen_grad", value=1.0),
        Op.make("SoftmaxWithLossGradient", ["logits", "label", "prob", "loss_autogen_grad"], "logits_grad"),
        w=(2, 5),
        b=(2,),
        init=[Op.make("CreateDB", [], "reader", db="/no/such/place")],
    )
    assert (inputs_of(model), infer_signature(model).outputs) == ({"data": "float32[N, 5]"}, ["prob"])
    assert inputs_of(model, None, ["loss"]) == {"data": "float32[N, 5]", "label": "int32[N]"}


def test_undeclared_outputs_are_the_results_that_nothing_reads():
    model = model_of(
        CONV,
        Op.make("Concat", ["conv", "conv"], ["both", "sizes"]),
        Op.make("Tanh", "conv", "other"),
        Op.make("Print", "other", []),
        w=(4, 3, 3, 3),
    )
    assert infer_signature(model).outputs == ["both", "other"]


@pytest.mark.parametrize(
    ("weights", "arguments", "words"),
    [
        ({}, (), "needs the weights 'w'. Pass its init net with `init=`"),
        ({"v": (1,)}, (), "weights of another net"),
        ({"w": (4, 3, 3, 3)}, ({"dta": ("float32", (1,))},), "Did you mean 'data'"),
        ({"w": (4, 3, 3, 3)}, (None, ["con"]), "Did you mean 'conv'"),
        ({"w": (4, 3, 3, 3)}, ({"data": ("float32", (-1, 3))},), "cannot read"),
        ({"w": (4, 3, 3, 3)}, ({"data": (1, 3, 8.5, 8)},), "cannot read"),
    ],
)
def test_mistakes_are_named(weights, arguments, words):
    with pytest.raises(DevplaceError, match=words):
        infer_signature(model_of(CONV, **weights), *arguments)


@pytest.mark.parametrize(
    ("ops", "expected"),
    [
        ([Op.make("BatchMatMul", ["x", "m"], "h"), Op.make("FC", ["h", "m", "b"], "y")], {"x": "float32[N, 5]"}),
        ([Op.make("LengthsToSegmentIds", "lengths", "y")], {"lengths": "int32[N]"}),
        (
            [Op.make("ReversePackedSegs", ["x", "lengths"], "h"), Op.make("FC", ["h", "m", "b"], "y", axis=2)],
            {"x": "float32[T, N, 2]", "lengths": "int32[N]"},
        ),
    ],
)
def test_products_and_sequence_operators_tell_their_inputs(ops, expected):
    assert inputs_of(model_of(*ops, m=(5, 2), b=(5,))) == expected


def test_an_image_is_found_behind_the_split_of_a_grouped_convolution():
    model = model_of(Op.make("DepthSplit", "x", ["data", "rest"]), CONV, outputs=["conv"], w=(4, 3, 3, 3))
    assert inputs_of(model) == {"x": "float32[N, ?, H, W]"}
