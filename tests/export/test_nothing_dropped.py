"""What a net says is kept exactly, or else named. Real Caffe2's values for shared storage are in the recorded cases."""

import warnings

import numpy as np
import onnx
import pytest

from devplace import DevplaceWarning, Net, Op, to_onnx
from devplace.errors import ConversionError, UsageError
from devplace.export import infer_signature
from tests.support.small_models import blank, model_of
from tests.support.stock_onnxruntime import run_stock

X = np.float32([[-1, 2, -3], [4, -5, 6]])
ALIASED = (Op.make("Scale", "x", "h", scale=2.0), Op.make("Alias", "h", "view"))
RECTIFY, READ = Op.make("Relu", "h", "h"), Op.make("Negative", "view", "y")


def branch(*ops):
    return Op.make("If", "flag", [], then_net=Net(ops))


def test_an_input_that_only_an_alias_sees_is_an_input():
    model = model_of(*ALIASED, Op.make("Add", ["h", "more"], "h"), READ, outputs=["y"])
    proto = to_onnx(model, {"x": (2, 3), "more": (2, 3)})
    np.testing.assert_array_equal(run_stock(proto, {"x": X, "more": X})["y"], -3 * X)


def test_an_alias_from_the_init_net_sees_the_nets_writes():
    model = model_of(Op.make("Add", ["h", "x"], "h"), READ, init=[Op.make("Alias", "h", "view")], outputs=["y"], h=X)
    with pytest.warns(DevplaceWarning, match="keeps no state"):
        proto = to_onnx(model, {"x": (2, 3)})
    np.testing.assert_array_equal(run_stock(proto, {"x": X})["y"], -2 * X)


@pytest.mark.parametrize(
    "ops",
    [
        (*ALIASED, Op.make("ReduceSum", "x", "h"), READ),
        (*ALIASED, Op.make("Cast", "x", "h", to=2), READ),
        (*ALIASED, branch(RECTIFY), READ),
        (*ALIASED, Op.make("Copy", "x", "y"), branch(RECTIFY, READ)),
        (ALIASED[0], Op.make("Copy", "x", "view"), branch(ALIASED[1]), RECTIFY, READ),
    ],
    ids=["smaller", "another type", "written in a branch", "read in that branch", "shared in a branch"],
)
def test_shared_storage_that_cannot_be_followed_is_refused(ops):
    with pytest.raises(ConversionError, match=r"Alias .* makes 'view' share its storage with 'h'"):
        to_onnx(model_of(*ops, flag=np.array(True)), {"x": (2, 3), "flag": (bool, ())}, ["y"])


def test_shared_storage_that_no_output_sees_is_no_obstacle():
    proto = to_onnx(model_of(*ALIASED, READ, Op.make("ReduceSum", "x", "h")), {"x": (2, 3)}, ["y"])
    np.testing.assert_array_equal(run_stock(proto, {"x": X})["y"], -2 * X)


def test_a_freed_blob_has_no_value():
    with pytest.raises(ConversionError, match="frees 'h'"):
        to_onnx(model_of(ALIASED[0], Op.make("Free", "h", "h")), {"x": (2, 3)}, ["h"])


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ((Op.make("Relu", "x", "y"), Op.make("Assert", "y", []), Op.make("Print", "y", [])), "do: Assert, Print"),
        ((Op.make("NanCheck", "x", "y"),), "its check is left out"),
        ((Op.make("Add", ["sum", "x"], "sum"), Op.make("Relu", "sum", "y")), "the net changes 'sum'"),
        ((Op.make("Int8Quantize", "x", "y", Y_scale=0.5, Y_zero_point=3),), r"stands for 0.5 \* \(y - 3\)"),
        ((Op.make("ImageInput", "db", ["x", "l"], mean=128.0), Op.make("Relu", "x", "y")), r"ImageInput.*mean=128"),
    ],
)
def test_what_is_left_out_is_named(ops, message):
    with pytest.warns(DevplaceWarning, match=message):
        to_onnx(model_of(*ops, init=[blank("sum", 2, 3)]), {"x": (2, 3)}, ["y"])


def test_reshaping_a_weight_in_place_is_no_state():
    model = model_of(Op.make("Reshape", "w", ["w", "old"], shape=[3]), Op.make("Mul", ["x", "w"], "y"), w=(1, 3))
    with warnings.catch_warnings(action="error"):
        to_onnx(model, {"x": (2, 3)}, ["y"])


@pytest.mark.parametrize(
    ("ops", "ranks"),
    [
        ([Op.make("Transpose", "x", "t", axes=[0, 2, 1])], {"x": 3}),
        ([Op.make("Relu", "x", "h"), Op.make("Cos", "h", "c"), Op.make("Transpose", "c", "t", axes=[1, 0])], {"x": 2}),
        ([Op.make("ExpandDims", "x", "h", dims=[0]), Op.make("Transpose", "h", "t", axes=[0, 3, 2, 1])], {"x": 3}),
        ([Op.make("Add", ["x", "z"], "h"), Op.make("Transpose", "h", "t", axes=[0, 2, 1])], {"x": 3, "z": 3}),
    ],
)
def test_a_rank_that_the_operators_fix_is_inferred(ops, ranks):
    inputs = infer_signature(model_of(*ops, Op.make("Sigmoid", "t", "y"))).inputs
    assert {name: len(spec.shape) for name, spec in inputs.items()} == ranks


def test_a_rank_that_is_open_is_asked_for():
    with pytest.raises(ConversionError, match="does not tell the shape of its input 'x'"):
        infer_signature(model_of(Op.make("Softmax", "x", "y", axis=2)))


@pytest.mark.parametrize(
    ("given", "dtype", "shape"),
    [
        ((2, 3), "float32", (2, 3)),
        (["N", "H"], "float32", ("N", "H")),
        (("batch", None), "float32", ("batch", None)),
        ((), "float32", ()),
        ((onnx.TensorProto.DOUBLE, (1, 3)), "float64", (1, 3)),
        (("d", [4]), "float64", (4,)),
    ],
)
def test_an_input_is_a_shape_or_a_type_with_a_shape(given, dtype, shape):
    assert infer_signature(model_of(Op.make("Abs", "x", "y")), {"x": given}).inputs["x"] == (np.dtype(dtype), shape)


def test_a_number_that_is_no_type_is_refused():
    with pytest.raises(UsageError, match="cannot read"):
        infer_signature(model_of(Op.make("Abs", "x", "y")), {"x": (99, (1, 3))})
