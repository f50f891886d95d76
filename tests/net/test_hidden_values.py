"""Values that an init net seems to give, and does not: placeholders for inputs, and weights under a Load."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

from devplace import Device, DevplaceError, DevplaceWarning, Editor, Op, load, place, to_onnx
from devplace.export import infer_signature, input_names
from tests.support.small_models import blank, model_of

LOAD_ALL = Op.make("Load", (), (), db="trained.minidb", db_type="minidb", load_all=1)
FC = Op.make("FC", ["data", "w", "b"], "h")
TWO_INPUTS = (FC, Op.make("Add", ["h", "offsets"], "sum"), Op.make("FC", ["sum", "v", "b"], "y"))


def given(name, array):
    return Op.make("GivenTensorFill", (), name, shape=array.shape, values=array.astype("f"))


def two_inputs(*placeholders, declared=()):
    model = model_of(*TWO_INPUTS, w=(2, 3), v=(2, 2), b=(2,), init=placeholders)
    return replace(model, net=replace(model.net, external_inputs=declared))


@pytest.mark.parametrize(
    "model",
    [
        model_of(FC, init=[blank("w", 2, 3), blank("b", 2), LOAD_ALL]),
        model_of(Op.make("Add", ["data", "shift"], "y"), init=[LOAD_ALL]),
        model_of(LOAD_ALL, FC, w=(2, 3), b=(2,)),
    ],
    ids=["over blanks", "alone", "in the net"],
)
def test_weights_that_a_load_would_replace_are_not_used(model):
    for use in (to_onnx, Editor):
        with pytest.raises(DevplaceError, match=r"Load .*'trained.minidb'.*`init=`"):
            use(model)


def test_only_fills_after_a_load_are_weights():
    assert list(model_of(FC, w=(2, 3), init=[LOAD_ALL, blank("b", 2)]).weights) == ["b"]


def test_placing_copies_weights_after_they_are_loaded():
    placed = place(model_of(FC, init=[blank("w", 2, 3), blank("b", 2), LOAD_ALL]), "cuda:0")
    steps = [(op.type, Device.from_option(op.device_option).kind) for op in placed.init.ops]
    assert steps == [*[("ConstantFill", "cpu")] * 2, ("Load", "cpu"), *[("CopyCPUToGPU", "cuda")] * 2]


@pytest.mark.parametrize(
    ("fill", "declared"),
    [
        (lambda name: blank(name, 1), ("data", "offsets")),
        (lambda name: given(name, np.zeros((1, 1))), ()),
        (lambda name: given(name, np.zeros(0)), ()),
    ],
    ids=["blank", "mobile exporter", "Detectron"],
)
def test_two_inputs_behind_one_kind_of_placeholder_are_both_fed(fill, declared):
    inputs = infer_signature(two_inputs(fill("data"), fill("offsets"), declared=declared)).inputs
    assert {name: spec.shape for name, spec in inputs.items()} == {"data": ("N", 3), "offsets": ("N", 2)}


@pytest.mark.parametrize(
    "placeholders",
    [
        (blank("data", 1), blank("offsets", 1)),
        (blank("data", 4, 3), blank("offsets", 4, 2)),
        (given("data", np.zeros((4, 3))), given("offsets", np.zeros((4, 2)))),
        (given("offsets", np.zeros((1, 1))),),
        (given("data", np.ones((4, 3))), given("offsets", np.ones((4, 2)))),
    ],
)
def test_what_may_be_a_second_input_is_named_and_can_be_fed(placeholders):
    model = two_inputs(*placeholders)
    with pytest.warns(DevplaceWarning, match="'offsets' looks like an input"):
        assert input_names(model) == ["data"]
    assert set(infer_signature(model, {"data": (None, None), "offsets": ("f", ("N", 2))}).inputs) == {"data", "offsets"}


def test_a_constant_with_values_is_not_suspected():
    with warnings.catch_warnings(action="error"):
        assert input_names(two_inputs(blank("data", 1), given("offsets", np.ones(2)))) == ["data"]


def test_a_saved_batch_beside_another_input_is_named():
    with pytest.warns(DevplaceWarning, match="'data' looks like an input"):
        assert input_names(two_inputs(given("data", np.ones((4, 3))))) == ["offsets"]


def test_an_init_operator_that_names_no_output_is_pointed_out():
    model = model_of(
        FC, w=(2, 3), b=(2,), init=[Op.make("Print", "w", ()), Op.make("Python", "w", (), token="restore")]
    )
    with pytest.warns(DevplaceWarning, match=r"Python .* is never run") as caught:
        load(*model.to_netdefs())
    assert len(caught) == 1


def test_a_fill_that_changes_through_an_alias_is_no_weight():
    changing = [Op.make("Alias", "w", "view"), Op.make("Scale", "view", "view", scale=2.0)]
    assert list(model_of(FC, w=(2, 3), b=(2,), init=changing).weights) == ["b"]
