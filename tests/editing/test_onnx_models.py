"""Inspecting, comparing and editing ONNX models. Stock ONNX Runtime runs the results, and NumPy judges them."""

import re

import numpy as np
import onnx
import pytest

import devplace
from devplace.editing import diff, edit, freeze, new_head
from devplace.errors import FileError, GraphError, UsageError
from tests.support.command_line import devplace_command
from tests.support.onnx_models import normal, parse
from tests.support.small_models import SAMPLE_NETS
from tests.support.stock_onnxruntime import run_stock

X = normal(4, 3)
W, V, B = normal(3, 3, seed=1), normal(5, 3, seed=2), normal(5, seed=3)
H = np.tanh(X @ W)
TOKENS, MASK = normal(2, 4, 3), np.int64([[1, 1, 1, 0], [1, 0, 0, 0]])


def classifier(head="z = Gemm<transB=1>(h, v, b) y = Softmax(z)", result="N, 5", opset=21, **weights):
    graph = f"(float[N, 3] x) => (float[{result}] y) {{ [first] a = MatMul(x, w) h = Tanh(a) {head} }}"
    arrays = {"w": W, "v": V, "b": B, **weights}
    return parse(
        graph,
        opset,
        **{name: array for name, array in arrays.items() if name == "w" or re.search(rf"\b{name}\b", head)},
    )


def run(model, **feeds):
    onnx.checker.check_model(model, full_check=True)
    return run_stock(model, feeds)[model.graph.output[0].name]


def weights_of(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)


def test_inspecting_gives_shapes_weights_and_faults():
    summary = devplace.inspect(classifier(), {"x": (8, 3)})
    assert [str(spec) for spec in (*summary.inputs.values(), *summary.outputs.values())] == [
        "float32[8, 3]",
        "float32[8, 5]",
    ]
    assert [(step.op.type, step.results[0].shape) for step in summary.operators][:2] == [
        ("MatMul", (8, 3)),
        ("Tanh", (8, 3)),
    ]
    assert (summary.parameters, summary.problems, summary.facts["opset"]) == (29, [], "21")
    assert "Gemm" in devplace.inspect(classifier(v=normal(5, 4))).problems[0]
    assert devplace.inspect(SAMPLE_NETS / "digits").op_counts["Conv"] == 2


def test_a_computed_shape_is_followed_in_an_old_opset():
    model = classifier("s = Shape(x) r = Reshape(h, s) y = Neg(r)", "N, 3", opset=11)
    assert devplace.inspect(model).operators[3].results[0].shape == ("N", 3)


def test_comparing_names_operators_attributes_weights_and_opsets():
    other = classifier(
        "z = Gemm<transB=1, alpha=2.0>(h, v, b) y = LogSoftmax(z)", opset=20, b=B + np.eye(5, dtype="f")[0]
    )
    assert diff(classifier(), classifier()) == []
    assert list(map(str, diff(classifier(), other))) == [
        "changed operator Gemm (writes 'z'): alpha unset -> 2.0",
        "removed operator Softmax (writes 'y')",
        "added operator LogSoftmax (writes 'y')",
        "changed weight 'b': 1 of 5 values differ, by up to 1",
        "changed metadata 'opset': '21' -> '20'",
    ]


@pytest.mark.parametrize(
    "head",
    [
        "c = Constant<value=float[9] {{1, 2, 3, 4, 5, 6, 7, 8, {}}}>() y = Neg(h)",
        "go = Constant<value=bool {{1}}>()"
        " y = If<then_branch=t() => (float[N, 3] p) <float k = {{{}}}> {{ p = Mul(h, k) }},"
        " else_branch=e() => (float[N, 3] q) {{ q = Neg(h) }}>(go)",
    ],
    ids=["constant", "weight of a branch"],
)
def test_comparing_sees_values_inside_nodes(head):
    first, second = (classifier(head.format(number), "N, 3") for number in (1, 2))
    assert [found.part for found in diff(first, second)] == ["operator"]


def test_cutting_keeps_what_lies_between():
    trunk = edit(classifier(), outputs=["h", "first"])
    assert ([value.name for value in trunk.graph.output], list(weights_of(trunk))) == (["h", "a"], ["w"])
    np.testing.assert_allclose(run(trunk, x=X), H, rtol=1e-5)
    rest = edit(classifier(), inputs={"h": (None, None)})
    assert [value.name for value in rest.graph.input] == ["h"]
    np.testing.assert_allclose(run(rest, h=X), softmax(X @ V.T + B), rtol=1e-5)


@pytest.mark.parametrize(
    ("head", "weights", "scores"),
    [
        ("y = Gemm<transB=1>(h, v, b)", {}, lambda new: H @ new["v"].T),
        ("m = MatMul(h, v) y = Add(b, m)", {"v": V.T}, lambda new: H @ new["v"]),
        (
            "t = Transpose(v) m = MatMul(h, t) y = Div(m, k)",
            {"k": np.float32(2)},
            lambda new: H @ new["head.weight"] / 2,
        ),
        ("m = Gemm(h, v, b) y = Reshape(m, s)", {"v": V.T, "s": np.int64([-1, 5])}, lambda new: H @ new["v"]),
    ],
    ids=["Gemm", "MatMul and Add", "tied", "constant shape"],
)
def test_the_last_layer_changes_its_width(head, weights, scores):
    model = new_head(classifier(head, **weights), 2)
    result, new = run(model, x=X), weights_of(model)
    assert result.shape == (4, 2)
    np.testing.assert_allclose(result, scores(new), atol=1e-6)
    np.testing.assert_array_equal(new["w"], W)


def test_a_weight_that_the_trunk_shares_stays_the_trunks():
    model = new_head(classifier("y = MatMul(h, w)", "N, 3"), 2)
    np.testing.assert_allclose(run(model, x=X), H @ weights_of(model)["head.weight"], atol=1e-6)


@pytest.mark.parametrize("opset", [11, 13, 21])
@pytest.mark.parametrize(
    ("pool", "features"),
    [(None, [TOKENS[0, :3].mean(0), TOKENS[1, 0]]), ("first", TOKENS[:, 0]), ("none", TOKENS)],
)
def test_a_head_after_tokens(pool, features, opset):
    graph = """(float[N, T, 3] x, int64[N, T] attention_mask) => (float[N, T, 3] y, int64[N, T] other) {
        m = Cast<to=1>(attention_mask) total = ReduceMin<keepdims=0>(m) h = Add(x, total) y = Neg(h)
        other = Identity(attention_mask) }"""
    model = new_head(parse(graph, opset), 5, after="h", pool=pool)
    weight = weights_of(model)["head.weight"]
    expected = softmax(np.array(features) @ (weight if pool == "none" else weight.T))
    np.testing.assert_allclose(run(model, x=TOKENS, attention_mask=MASK), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("sizes", "features"), [("H, W", lambda x: x.mean((2, 3))), ("2, 2", lambda x: x.reshape(2, -1))]
)
def test_a_head_after_a_feature_map(sizes, features):
    model = new_head(parse(f"(float[N, 3, {sizes}] x) => (float[N, 3, {sizes}] y) {{ y = Neg(x) }}"), 5, after="y")
    x = normal(2, 3, 2, 2)
    np.testing.assert_allclose(run(model, x=x), softmax(features(-x) @ weights_of(model)["head.weight"].T), rtol=1e-5)


@pytest.mark.parametrize(
    "head",
    [
        "z = Gemm<transB=1>(h, v, b) y = Softmax(z)",
        "skip = Add(h, a) y = Gemm<transB=1>(skip, v, b)",
        "tied = MatMul(h, w) y = Gemm<transB=1>(tied, v, b)",
    ],
    ids=["plain", "skip connection", "tied weight"],
)
def test_what_was_frozen_stays_so_in_training(tmp_path, head):
    onnx.save(classifier(head), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=X, label=np.arange(4))
    devplace_command("edit", tmp_path / "model.onnx", "--freeze", "h", "-o", tmp_path / "frozen.onnx")
    np.testing.assert_array_equal(run(onnx.load(tmp_path / "frozen.onnx"), x=X), run(classifier(head), x=X))
    options = ("--data", tmp_path / "data.npz", "--steps", 2, "--batch-size", 4, "-o", tmp_path / "run")
    devplace_command("train", tmp_path / "frozen.onnx", *options)
    changed = [found.subject for found in diff(tmp_path / "model.onnx", tmp_path / "run") if found.part == "weight"]
    assert sorted(changed) == ["'b'", "'v'"]


def test_a_frozen_output_keeps_its_name_and_freezing_twice_adds_nothing():
    model = freeze(classifier(), "y")
    assert ([value.name for value in model.graph.output], model.graph.node[-1].op_type) == (["y"], "Identity")
    np.testing.assert_allclose(run(model, x=X), softmax(H @ V.T + B), rtol=1e-5)
    once = freeze(classifier(), "h")
    assert diff(once, freeze(once, "h")) == []


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"outputs": ["frist"]}, GraphError, "Did you mean 'first'"),
        ({"inputs": {"x": (8, 4)}}, UsageError, "Only its dynamic sizes"),
        ({"inputs": {"z": (None, None)}, "outputs": ["h"]}, GraphError, "do not depend on 'z'"),
        ({"outputs": ["x"], "new_head": 2}, GraphError, "cannot find a last layer.*`after=`"),
        ({"freeze": "x"}, GraphError, "nothing to freeze"),
        ({"strip_training": True}, UsageError, "is for Caffe2 nets.*`outputs=`"),
        ({"new_head": 2, "pool": "first"}, UsageError, "`after=`"),
    ],
)
def test_mistakes_are_named(options, error, words):
    with pytest.raises(error, match=words):
        edit(classifier(), **options)


def test_a_layer_whose_width_matters_later_is_not_changed():
    with pytest.raises(GraphError, match=r"Mul node .* may depend on the width"):
        new_head(classifier("z = Gemm<transB=1>(h, v) y = Mul(z, b)"), 2)


def test_external_weights_stay_external_and_are_never_overwritten(tmp_path):
    source, big = tmp_path / "model.onnx", normal(3, 400)
    model = classifier("y = MatMul(h, v)", "N, 400", v=big)
    onnx.save(model, source, save_as_external_data=True, location="out.onnx.data", size_threshold=0)
    with pytest.raises(FileError, match="Pass its path"):
        edit(onnx.load(source, load_external_data=False))
    assert "would be overwritten" in devplace_command("edit", source, "-o", tmp_path / "out.onnx", status=2).err
    devplace_command("edit", source, "-o", tmp_path / "copy", "--input", "x:4x3")
    assert (tmp_path / "copy" / "model.onnx.data").is_file()
    np.testing.assert_allclose(run(onnx.load(tmp_path / "copy" / "model.onnx"), x=X), H @ big, atol=1e-5)


def test_the_commands_say_what_is_for_the_other_kind_of_model(tmp_path):
    onnx.save(classifier(), path := tmp_path / "model.onnx")
    for arguments, words in (
        (("inspect", path, "--init", path), "--init goes with the path of a Caffe2 net"),
        (("diff", path, SAMPLE_NETS / "digits"), "Convert the net first"),
        (("edit", path, "-o", tmp_path / "new.onnx", "--fold-batch-norm"), "--fold-batch-norm is for Caffe2 nets"),
    ):
        assert words in devplace_command(*arguments, status=2).err
    assert devplace_command("inspect", path, "--json").json["operator_counts"]["Gemm"] == 1


def test_nodes_may_come_in_any_order_but_each_value_must_exist():
    model = classifier()
    model.graph.node.reverse()
    assert diff(model, classifier()) == []
    del model.graph.node[2]
    with pytest.raises(FileError, match="uses 'h', which no node"):
        devplace.inspect(model)


def test_a_head_does_not_average_over_the_batch():
    model = parse("(float[N, 4, 3] x) => (float[4, N, 3] y) { y = Transpose<perm=[1, 0, 2]>(x) }")
    with pytest.raises(GraphError, match="needs the batch on the first axis"):
        new_head(model, 2, after="y")
