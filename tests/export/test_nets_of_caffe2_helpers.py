"""Nets in the forms that Caffe2's mobile exporter, memonger, `brew` and `rnn_cell` give them."""

from dataclasses import replace

import numpy as np
import pytest

import devplace
from devplace import DevplaceError, DevplaceWarning, Net, Op
from devplace.editing import new_head, strip_training
from devplace.export import input_names
from devplace.placement import misplaced
from tests.support.recorded_cases import arrays_of, read_cases
from tests.support.recorded_cases import model_of as recorded_model
from tests.support.small_models import SAMPLE_NETS, blank, model_of
from tests.support.stock_onnxruntime import run_stock

FC = Op.make("FC", ["x", "w", "b"], "y")


def exported_for_mobile(*ops, inputs, outputs, **weights):
    stand_ins = [Op.make("GivenTensorFill", [], name, shape=[1, 1], values=[0.0]) for name in inputs]
    model = model_of(*ops, init=stand_ins, outputs=outputs, **weights)
    return replace(model, net=replace(model.net, external_inputs=(*inputs, *weights)))


def declaring(model, *inputs):
    return replace(model, net=replace(model.net, external_inputs=inputs))


def outputs_of(model):
    return [output.name for output in devplace.to_onnx(model).graph.output]


def test_every_stand_in_is_an_input_wherever_it_is_read():
    ops = FC, Op.make("Gather", ["table", "ids"], "rows"), Op.make("Mul", ["y", "gate"], "gated")
    model = exported_for_mobile(*ops, inputs=["x", "ids", "gate"], outputs=[], w=(4, 3), b=(4,), table=(9, 4))
    assert set(input_names(model)) == {"x", "ids", "gate"}


def test_a_bare_fill_is_the_input_of_a_net_that_has_no_other():
    model = declaring(model_of(Op.make("Sigmoid", "x", "y"), init=[blank("x", 1)]), "x")
    with pytest.raises(DevplaceError, match="`inputs=` x:"):
        devplace.to_onnx(model)


def test_a_net_that_seems_to_have_no_input_gets_a_warning():
    with pytest.warns(DevplaceWarning, match="found no input: 'x'"):
        devplace.to_onnx(declaring(model_of(Op.make("Sigmoid", "x", "y"), x=(2, 3)), "x"))


@pytest.fixture
def declared_mask():
    ops = FC, Op.make("Dropout", "y", ["y", "mask"], is_test=1), Op.make("FC", ["y", "v", "c"], "z")
    return exported_for_mobile(*ops, inputs=["x"], outputs=["mask", "z"], w=(4, 3), b=(4,), v=(2, 4), c=(2,))


def test_a_mask_that_is_declared_but_never_written_is_no_output(declared_mask):
    assert outputs_of(declared_mask) == ["z"]
    assert strip_training(declared_mask).net.external_outputs == ("z",)
    assert new_head(declared_mask, 7).weights["v"].shape == (7, 4)


@pytest.mark.parametrize("device", ["cuda:0", "ideep"])
def test_a_placed_net_still_writes_its_declared_mask(declared_mask, device):
    placed = devplace.place(declared_mask, device)
    assert [op.outputs[1] for op in placed.net.ops if op.type == "Dropout"] == ["mask"]
    assert misplaced(placed, host_boundary=True) == []


def test_a_result_that_is_written_in_place_counts_where_only_bookkeeping_is_declared():
    ops = FC, Op.make("Concat", ["y", "y"], ["both", "sizes"]), Op.make("Relu", "both", "both")
    assert "both" in outputs_of(exported_for_mobile(*ops, inputs=["x"], outputs=["sizes"], w=(4, 3), b=(4,)))


def test_what_a_branch_declares_does_not_hide_the_result():
    branch = Op.make(
        "Do",
        ["y", "scope"],
        ["y", "scope"],
        net=Net((Op.make("Tanh", "y", "y"),)),
        inner_blobs=["y"],
        outer_blobs_idx=[0],
    )
    ops = (
        FC,
        Op.make("SumElements", "y", "sum"),
        Op.make("GT", ["sum", "zero"], "positive"),
        Op.make("CreateScope", [], "scope"),
        Op.make("If", ["positive", "y", "scope"], ["y", "scope"], then_net=Net((branch,))),
        Op.make("Relu", "y", "z"),
    )
    model = model_of(*ops, outputs=["y", "scope"], w=(4, 3), b=(4,), zero=())
    assert outputs_of(model) == outputs_of(strip_training(model)) == ["y", "z"]
    assert outputs_of(devplace.place(model, "cuda:0")) == ["y", "z"]


@pytest.mark.parametrize("is_declared", [False, True])
def test_the_step_workspaces_of_a_recurrent_net_are_never_copied(is_declared):
    model = devplace.load(SAMPLE_NETS / "lstm")
    [scope] = (op.outputs[-1] for op in model.net.ops if op.type == "RecurrentNetwork")
    declared = (*model.net.external_outputs, scope) if is_declared else ()
    model = replace(model, net=replace(model.net, external_outputs=declared))
    placed = devplace.place(model, "cuda:0")
    assert [op.type for op in placed.net.ops if scope in op.outputs] == ["RecurrentNetwork"]
    assert misplaced(placed, host_boundary=True) == []
    assert sorted(outputs_of(placed)) == sorted(outputs_of(model))

    copy = replace(Op.make("CopyGPUToCPU", scope, "copy"), device_option=devplace.Device.parse("cuda:0").to_option())
    assert "holds no tensor" in misplaced(replace(placed, net=replace(placed.net, ops=(*placed.net.ops, copy))))[0]


@pytest.mark.parametrize(
    "rest",
    [
        [Op.make("Concat", ["y", "y"], ["both", "sizes"]), Op.make("LayerNorm", "both", ["prob", "mean", "std"])],
        [
            Op.make("SoftmaxWithLoss", ["y", "label"], ["prob", "loss"]),
            Op.make("ConstantFill", "loss", "loss_autogen_grad", value=1.0),
            Op.make("SoftmaxWithLossGradient", ["y", "label", "prob", "loss_autogen_grad"], "y_grad"),
        ],
    ],
)
def test_placing_keeps_the_outputs_of_a_net_that_declares_none(rest):
    model = model_of(FC, *rest, w=(4, 3), b=(4,))
    assert outputs_of(devplace.place(model, "cuda:0")) == outputs_of(model) == ["prob"]


@pytest.mark.parametrize("fallback", [[], ["Relu"], ["Free"]])
def test_a_freed_blob_is_never_copied(fallback):
    model = model_of(FC, Op.make("Relu", "y", "z"), Op.make("Free", "y", "y"), w=(4, 3), b=(4,))
    placed = devplace.place(model, "cuda:0", fallback)
    assert misplaced(placed, host_boundary=True) == []
    assert outputs_of(placed) == outputs_of(model) == ["z"]


def test_the_name_of_an_unset_mask_can_be_reused_for_the_result():
    ops = FC, Op.make("Dropout", "y", ["y", "shared"], is_test=1), Op.make("Relu", "y", "shared")
    model = model_of(*ops, outputs=["shared"], w=(4, 3), b=(4,))
    assert outputs_of(model) == ["shared"]
    assert misplaced(devplace.place(model, "cuda:0"), host_boundary=True) == []


def test_what_follows_a_negated_gradient_is_no_backward_pass():
    model = model_of(FC, Op.make("NegateGradient", "y", "h"), Op.make("Relu", "h", "z"), w=(4, 3), b=(4,))
    assert outputs_of(model) == outputs_of(strip_training(model)) == ["z"]


def test_a_recurrent_state_with_a_free_number_of_rows_is_checked_when_it_runs():
    case = next(case for case in read_cases() if case["name"].startswith("RecurrentNetwork-custom_step"))
    feeds = arrays_of(case["inputs"])
    proto = devplace.to_onnx(recorded_model(case), dict.fromkeys(feeds, ("float32", [None] * 3)), ["all"])
    np.testing.assert_allclose(run_stock(proto, feeds)["all"], arrays_of(case["outputs"])["all"], atol=1e-5)
    with pytest.raises(Exception, match="Split"):
        run_stock(proto, {**feeds, "start": feeds["start"].repeat(2, 0)})


@pytest.mark.parametrize("watcher", ["EnforceFinite", "Print"])
def test_a_result_that_is_only_watched_is_still_the_output(watcher):
    assert outputs_of(model_of(FC, Op.make(watcher, "y", []), w=(4, 3), b=(4,))) == ["y"]
