import warnings

import pytest

from devplace import DevplaceWarning, Editor, Net, NetBuilder, Op, load
from devplace.editing.spelling import misspellings
from tests.support.small_models import SAMPLE_NETS, model_of

RELU = model_of(Op.make("Relu", "x", "y"))


@pytest.mark.parametrize(
    ("op", "words"),
    [
        (Op.make("Rleu", "y", "z"), "type 'Rleu'. Did you mean 'Relu'"),
        (Op.make("LeakyRelu", "y", "z", alpah=0.3), "'alpah' of LeakyRelu .* Did you mean 'alpha'"),
        (Op.make("Softmax", "y", "z", dim=1), "'dim' of Softmax .* It reads 'axis'"),
        (Op.make("MaxPool", "y", "z", kernel=3, padding=1), "'padding' of MaxPool"),
        (Op.make("If", "y", "z", then_net=Net((Op.make("Tahn", "y", "z"),))), "'Tahn'"),
    ],
)
def test_a_new_operator_is_checked(op, words):
    with pytest.warns(DevplaceWarning, match=words):
        Editor(RELU).append(op)


def test_set_arguments_and_built_nets_are_checked():
    editor = Editor(RELU)
    with pytest.warns(DevplaceWarning, match="'alpha' of Relu"):
        editor.set_args(editor["y"], alpha=0.1)
    builder = NetBuilder()
    with pytest.warns(DevplaceWarning, match="'strid' of Conv"):
        builder.conv(builder.input("x"), "conv", (3, 4), 3, strid=2)


def test_what_the_net_came_with_is_not_the_edits_fault():
    editor = Editor(model_of(Op.make("Mine", "x", "h"), Op.make("Scale", "h", "y", note="old")))
    with warnings.catch_warnings(action="error"):
        editor.set_args(editor["y"], scale=2.0)
        editor.append(Op.make("Mine", "y", "z"), Op.make("MaxPool", "z", "p", kernels=[2, 2], pad_l=1, order="NCHW"))


@pytest.mark.parametrize("name", ["detector", "digits", "int8", "lstm"])
def test_the_nets_that_caffe2_wrote_are_spelt_right(name):
    assert [found for op in load(SAMPLE_NETS / name).net.walk() for found in misspellings(op)] == []
