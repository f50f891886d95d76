import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import devplace
from devplace import Device, Editor, Net, device_scope
from devplace.editing import initializers
from devplace.errors import NetError
from devplace.net.fills import quantized_fill
from devplace.tensors import TensorSpec
from tests.support.edited_nets import SAMPLE_NETS, lines, model_of, op
from tests.support.real_caffe2 import run_all_in_caffe2


def mlp():
    ops = ("FC x w b > h", "Relu h > h", "FC h v c > y", "Softmax y > p")
    return model_of(*ops, outputs="p", w=np.eye(2, dtype="f"), b=[0, 1], v=[[1, 2], [3, 4]], c=[0, 0])


def branching(*then_ops):
    return op("If go >", then_net=Net(tuple(map(op, then_ops))))


@pytest.fixture
def digits():
    return Editor(devplace.load(SAMPLE_NETS / "digits"))


def test_finds_operators_by_type_name_and_blobs():
    model = model_of(replace(op("Conv x w > a"), name="first[0]"), "ConvTranspose a w > b", "Relu b > b")
    editor = Editor(model)
    conv, transposed, relu = editor
    assert editor.find("Conv") == editor.find(name="first[0]") == editor.find(name="f*") == [conv]
    assert editor.find("Conv*") == editor.find(reads="w") == [conv, transposed]
    assert editor.find(writes="b") == [transposed, relu]
    assert editor.find("Relu", writes="a") == []


def test_producers_and_consumers_follow_in_place_writes_and_branches():
    editor = Editor(model_of("Tanh x > h", "Exp h > side", "Relu h > h", branching("Log h > y")))
    tanh, exp, relu, branch = editor
    assert editor["h"] is editor.producer("h") is relu
    assert editor.producer("h", at=relu) is relu.producer() is tanh
    assert tanh.consumers() == editor.consumers("h", at=exp) == [exp, relu]
    assert editor.consumers("h") == [branch]
    assert editor.producer("x") is None
    assert editor.ancestors("y") == [tanh, relu, branch]


def test_chains_stop_at_a_second_reader_and_at_an_output():
    ops = ("Tanh x > a", "Relu a > a", "Tanh a > b", "Relu b > c", "Exp b > d", "Tanh c > e", "Relu e > f")
    editor = Editor(model_of(*ops, outputs="d e f"))
    assert editor.chains("Tanh", "Rel*") == [list(editor)[:2]]


def test_shapes_follow_the_edits(digits):
    assert digits.spec("pool2") == TensorSpec(np.dtype("f"), ("N", 16, 4, 4))
    digits.set_args(digits["pool2"], stride=1)
    assert digits.spec("pool2").shape == ("N", 16, 7, 7)
    assert digits.spec("conv1_w").shape == (16, 1, 3, 3)


def test_an_input_behind_a_dummy_fill_is_an_input():
    model = model_of(op("Conv data w > y", kernel=1), data=[0], w=np.ones((2, 3, 1, 1), "f"))
    assert Editor(model).inputs == ("data",)


def test_editing_without_shapes_leaves_onnx_unimported():
    script = (
        "import sys, devplace; from devplace.editing import *; model = devplace.load(sys.argv[1]);"
        "fold_batch_norm(freeze(new_head(strip_training(model), 3), 'pool2')); sys.exit('onnx' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, SAMPLE_NETS / "digits"], check=True)


def test_the_model_that_was_given_never_changes():
    model = mlp()
    editor = Editor(model)
    assert editor.model() is model
    editor.rename("h", "hidden")
    assert model == mlp() != editor.model()


def test_insert_after_takes_over_later_readers_and_outputs():
    editor = Editor(mlp())
    editor.insert_after(editor.find("FC")[0], op("Tanh h > t"), op("Exp t > e"))
    editor.insert_after("p", op("Log p > log_p"))
    editor.insert_after("x", op("Abs x > x_abs"))
    editor.insert_after("y", op("Exp y > side"), rewire=False)
    assert lines(editor.model()) == [
        *("Abs x > x_abs", "FC x_abs w b > h", "Tanh h > t", "Exp t > e", "Relu e > h"),
        *("FC h v c > y", "Exp y > side", "Softmax y > p", "Log p > log_p"),
    ]
    assert editor.outputs == ("log_p",)


def test_insert_before_serves_one_reader():
    editor = Editor(model_of("Exp x > a", "Log x > b"))
    editor.insert_before(editor["a"], op("Abs x > positive"))
    assert lines(editor.model()) == ["Abs x > positive", "Exp positive > a", "Log x > b"]


def test_rewiring_reaches_into_branches():
    editor = Editor(model_of("Tanh x > h", branching("Log h > y")))
    editor.insert_after("h", op("Abs h > positive"))
    assert editor["y"].args["then_net"].ops == (op("Log positive > y"),)


@pytest.mark.parametrize(
    ("ops", "outputs", "left", "new_outputs"),
    [
        (["Tanh x > a", "Relu a > b", "Exp b > c"], "c", ["Tanh x > a", "Exp a > c"], "c"),
        (["Tanh x > a", "Relu a > a", "Exp a > c"], "c", ["Tanh x > a", "Exp a > c"], "c"),
        (["Tanh x > a", "Relu a > b"], "b", ["Tanh x > a"], "a"),
        (["Tanh x > a", "Relu a > b"], "a b", ["Tanh x > a", "Copy a > b"], "a b"),
        (["Relu x > b", "Exp x > x", "Add x b > c"], "c", ["Copy x > b", "Exp x > x", "Add x b > c"], "c"),
        (["Relu x > b", "Softmax b > x"], "x", ["Copy x > b", "Softmax b > x"], "x"),
        (["Relu x > b", "ScatterAssign b i s > b"], "b", ["Copy x > b", "ScatterAssign b i s > b"], "b"),
        (["Relu x > b", "Mine b > b"], "b", ["Copy x > b", "Mine b > b"], "b"),
    ],
)
def test_remove_rewires_or_leaves_a_copy(ops, outputs, left, new_outputs):
    editor = Editor(model_of(*ops, outputs=outputs))
    editor.remove(*editor.find("Relu"))
    assert lines(editor.model()) == left
    assert editor.outputs == tuple(new_outputs.split())


def test_weights_and_declarations_follow_a_removal():
    editor = Editor(mlp())
    editor.remove(editor["y"])
    model = editor.model()
    assert list(model.weights) == ["w", "b"]
    assert model.net.external_inputs == ("x", "w", "b")


def test_what_was_idle_stays_until_pruned():
    model = model_of("Relu x > y", "Exp x > dead", outputs="y", spare=[1])
    editor = Editor(replace(model, net=replace(model.net, external_inputs=("x", "unused"))))
    editor.rename("y", "z")
    assert (list(editor.model().weights), editor.model().net.external_inputs) == (["spare"], ("x", "unused"))
    editor.prune()
    pruned = editor.model()
    assert (lines(pruned), pruned.init.ops, pruned.net.external_inputs) == (["Relu x > z"], (), ("x",))


def test_pruning_keeps_the_value_that_a_branch_may_leave():
    editor = Editor(model_of(branching("Log x > y"), "Exp y > z", outputs="z", y=[1]))
    editor.prune()
    assert list(editor.model().weights) == ["y"]


def test_a_replaced_chain_goes_where_reused_names_allow():
    editor = Editor(model_of("Tanh x > a", "Exp z > x", "Relu a > b", "Add b x > c", outputs="c"))
    (new,) = editor.replace([editor["a"], editor["b"]], op("Sigmoid x > b"))
    assert lines(editor.model()) == ["Sigmoid x > b", "Exp z > x", "Add b x > c"]
    assert new.consumers() == [editor["c"]]


def test_handles_follow_their_operators():
    editor = Editor(mlp())
    relu, softmax = editor["h"], editor["p"]
    editor.rename("h", "hidden")
    editor.set_args(softmax, axis=1, order="NCHW")
    editor.set_args(softmax, order=None)
    assert (relu.inputs, dict(softmax.args)) == (("hidden",), {"axis": 1})
    editor.remove(relu)
    with pytest.raises(NetError, match="removed"):
        relu.consumers()
    with pytest.raises(NetError, match="another editor"):
        Editor(mlp()).remove(softmax)


def test_crowded_insertions_keep_their_order():
    editor = Editor(model_of("Relu x > x", "Exp x > y"))
    first = next(iter(editor))
    added = [editor.insert_after(first, op("Tanh x > x"))[0] for _ in range(300)]
    assert [node.producer() for node in added] == [*added[1:], first]


def test_renaming_every_blob_leaves_the_sample_nets_computing_the_same():
    runs, expected = [], []
    for name in ("lstm", "int8", "detector"):
        model = devplace.load(SAMPLE_NETS / name)
        editor = Editor(model)
        for blob in {blob for each in model.net.ops for blob in each.inputs + each.outputs}:
            editor.rename(blob, f"new_{blob}")
        assert set(editor.model().value_info) == {f"new_{blob}" for blob in model.value_info}
        inputs = {f"new_{blob}": array for blob, array in np.load(SAMPLE_NETS / name / "inputs.npz").items()}
        runs.append((editor.model(), inputs, editor.outputs))
        expected.append(np.load(SAMPLE_NETS / name / "expected.npz"))
    for results, wanted in zip(run_all_in_caffe2(runs), expected, strict=True):
        for blob, array in wanted.items():
            np.testing.assert_allclose(results[f"new_{blob}"], array, rtol=1e-4, atol=1e-5)


def test_cut_halves_compose_in_caffe2(digits):
    model = digits.model()
    digits.cut(outputs=["conv2"])
    tail = Editor(model)
    tail.cut(inputs=["conv2"])
    assert [node.type for node in digits][-2:] == ["Conv", "Relu"]
    assert tail.model().value_info == {"conv2": TensorSpec(np.dtype("f"), ("N", 16, 8, 8))}
    assert tail.model().net.external_inputs == ("conv2", "fc3_w", "fc3_b", "logits_w", "logits_b")
    (middle,) = run_all_in_caffe2([(digits.model(), np.load(SAMPLE_NETS / "digits/inputs.npz"), ["conv2"])])
    (result,) = run_all_in_caffe2([(tail.model(), middle, ["prob"])])
    np.testing.assert_allclose(result["prob"], np.load(SAMPLE_NETS / "digits/expected.npz")["prob"], atol=1e-5)


def test_cutting_at_a_weight_makes_it_an_input():
    editor = Editor(mlp())
    editor.cut(inputs=["w"])
    assert editor.inputs == ("x", "w")
    assert "w" not in editor.model().weights
    assert editor.model().value_info["w"].shape == (2, 2)


def test_weights_are_set_added_and_unshared():
    editor = Editor(model_of("Mul x w > a", "Mul a w > b", "Add b bias > c", w=[1, 2]))
    own = editor.unshare("w", editor["b"])
    editor.set_weight(own, np.array([3.0, 4.0]))
    editor.set_weight("bias", [0.5, 0.5])
    editor.add_weight("gain", initializers.constant([2], 2))
    editor.append(op("Mul c gain > d"))
    weights = editor.model().weights
    assert {name: array.tolist() for name, array in weights.items()} == {
        "w": [1, 2],
        own: [3, 4],
        "bias": [0.5, 0.5],
        "gain": [2, 2],
    }
    assert all(array.dtype == np.float32 for array in weights.values())
    assert editor.inputs == ("x",)
    assert editor.unshare("w", editor["a"]) == "w"


def test_weights_stay_the_views_that_they_were(digits):
    before = digits.weights["fc3_w"]
    digits.rename("fc3_w", "renamed")
    digits.prune()
    assert np.shares_memory(digits.model().weights["renamed"], before)


def test_half_and_quantised_weights_keep_their_form():
    model = model_of("Mine half q > y", half=np.ones(2, np.float16))
    fill = quantized_fill("q", np.zeros(2, np.uint8), 0.5, 7)
    editor = Editor(replace(model, init=Net((*model.init.ops, fill))))
    editor.rename("half", "other")
    editor.set_weight("other", [2, 3])
    editor.set_weight("q", [1, 255])
    edited = editor.model()
    assert set(edited.weights) == set(editor.weights) == {"other", "q"}
    assert (edited.weights["other"].dtype, edited.weights["q"].tolist()) == (np.float16, [1, 255])
    assert (edited.init.ops[-1].args["Y_scale"], edited.init.ops[-1].args["Y_zero_point"]) == (0.5, 7)
    with pytest.raises(NetError, match="cannot hold"):
        editor.set_weight("q", [1, 256])


def test_new_operators_take_the_device_of_their_scope_or_neighbour():
    gpu = Device.parse("cuda:1").to_option()
    editor = Editor(model_of(replace(op("Relu x > y"), device_option=gpu)))
    (near,) = editor.insert_after("y", op("Exp y > z"))
    with device_scope("cpu"):
        (scoped,) = editor.insert_after("z", op("Log z > out"))
    assert (near.op.device_option, scoped.op.device_option) == (gpu, Device("cpu").to_option())


REFUSED = {
    "reads 'typo'": lambda e: e.insert_after("h", op("Add h typo > z")),
    "Put it after": lambda e: e.insert_after("x", op("Add x y > z")),
    "would overwrite 'b'": lambda e: e.insert_after("x", op("Exp x > b"), rewire=False),
    "would overwrite the output": lambda e: e.append(op("Exp x > p")),
    "overwrites 'h' before": lambda e: e.insert_after("x", op("Exp c > h")),
    "would overwrite 'v'": lambda e: e.insert_before(e["y"], op("Exp h > v")),
    "the next run needs": lambda e: e.append(op("Exp p > w")),
    "does not read": lambda e: e.insert_before(e["p"], op("Exp x > z")),
    "takes 3 inputs": lambda e: e.append(op("FC h v > z")),
    "cannot write its output": lambda e: e.insert_after("y", op("Softmax y > y")),
    "needs the argument 'is_test'": lambda e: e.insert_after("h", op("Dropout h > d")),
    "must write it": lambda e: e.replace(e["h"], op("Tanh h > other")),
    "is taken": lambda e: e.rename("h", "w"),
    "no blob 'hh'. Did you mean 'h'": lambda e: e.set_outputs("y", "hh"),
    r"float32\[2\], and cannot become": lambda e: e.set_weight("b", np.zeros(3)),
    "no weight 'h'": lambda e: e.set_weight("h", [1.0]),
    "do not depend on 'p'": lambda e: e.cut(["p"], ["h"]),
    "cannot initialise": lambda e: e.add_weight("new", op("Relu x >")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refused_edit_changes_nothing(message):
    editor = Editor(mlp())
    editor.set_args(editor["p"], axis=1)
    before, nodes = editor.model(), list(editor)
    with pytest.raises(NetError, match=message):
        REFUSED[message](editor)
    assert (editor.model(), list(editor)) == (before, nodes)


def test_removal_is_refused_where_nothing_can_stand_in():
    editor = Editor(model_of("Split x > a b", "Add a b > c"))
    with pytest.raises(NetError, match="stand in for 'b'"):
        editor.remove(editor["a"])


def test_operators_that_pass_a_name_through_another_are_not_replaced_together():
    editor = Editor(model_of("Tanh x > a", "Exp z > a", "Relu a > b"))
    first, _, last = editor
    with pytest.raises(NetError, match="several values"):
        editor.replace([first, last], first.op, last.op)


def test_a_cut_is_refused_where_one_name_would_need_two_values():
    editor = Editor(model_of("Tanh x > h", "Exp h > skip", "Relu h > h", "Add h skip > y", outputs="y"))
    with pytest.raises(NetError, match="before the cut"):
        editor.cut(["h"])


def test_an_atomic_block_takes_back_all_of_its_edits():
    editor = Editor(model := mlp())

    def edits():
        with editor.atomic():
            editor.remove(editor["h"])
            editor.rename("w", "first")
            editor.set_weight("b", [5, 5])
            editor.cut(outputs=["y"])
            editor.rename("y", "b")

    with pytest.raises(NetError):
        edits()
    assert editor.model() is model
    editor.rename("p", "q")
    editor.rename("q", "p")
    assert editor.model() == model
