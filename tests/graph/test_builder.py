import numpy as np
import onnx_ir as ir
import pytest

from devplace.errors import GraphError
from devplace.graph import Builder, branch, loop
from devplace.graph.files import check, to_proto
from devplace.graph.peepholes import sink_transposes
from tests.support.stock_onnxruntime import run_stock


def run(g, feeds, **outputs):
    for name, value in outputs.items():
        g.output(name, value)
    check(g.finish())
    return run_stock(to_proto(g.model), feeds)


def op_types(g):
    return [node.op_type for node in g.model.graph]


def test_a_mistake_raises_where_it_is_made():
    g = Builder()
    x = g.input("x", "float32", ("N", 3))
    with pytest.raises(GraphError, match=r"Add cannot take float32\[N, 3\], float32\[4\]"):
        x + np.ones(4, np.float32)
    with pytest.raises(GraphError, match="Add cannot take"):
        x + x.cast(np.int64)
    with pytest.raises(GraphError, match=r"0\.5 cannot be combined with int64"):
        x.cast(np.int64) * 0.5
    with pytest.raises(GraphError, match="no attribute 'axes'"):
        g.op("Softmax", x, axes=1)
    with pytest.raises(TypeError, match="no truth"):
        bool(x > 0)


def test_two_unknown_sizes_are_not_taken_for_equal():
    g = Builder()
    a, b = (g.input(name, "float32", (None, None)) for name in "ab")
    feeds = {"a": np.zeros((2, 6), np.float32), "b": np.zeros((3, 4), np.float32)}
    assert run(g, feeds, y=a.reshape_like(b))["y"].shape == (3, 4)


@pytest.mark.parametrize("batch", [0, 1, 3])
def test_reshapes_with_free_sizes_also_take_empty_tensors(batch):
    g = Builder()
    x = g.input("x", "float32", ("N", 2, "W"))
    forms = {"a": [x.dim(0), x.size(1)], "b": [x.dim(0) * x.dim(2), 2], "c": [x.dim(0), 1, x.dim(2), 2]}
    results = run(
        g, {"x": np.ones((batch, 2, 5), np.float32)}, **{name: x.reshape(dims) for name, dims in forms.items()}
    )
    assert [result.shape for result in results.values()] == [(batch, 10), (batch * 5, 2), (batch, 1, 5, 2)]


@pytest.mark.parametrize(
    "compute",
    [
        lambda a, b: a // b,
        lambda a, b: a % b,
        lambda a, b: a.g.op("Clip", a, -4, 5) + a.g.op("Clip", b, 0),
        lambda a, b: a.slice(0, -1, None, -2),
        lambda a, b: a.gather(b % 3),
        lambda a, b: a.g.where(a > b, a, -b),
        lambda a, b: a.reshape([2, 2]).transpose().reduce("Max", [0]),
        lambda a, b: (a.cast(np.float32) / 2).cast(np.int32),
        lambda a, b: a.g.op("Range", a.gather(0), a.gather(1), 3),
    ],
)
def test_folding_agrees_with_running(compute):
    a, b = np.array([-7, 7, 5, -3]), np.array([2, -2, 3, -2])
    g = Builder()
    folded = compute(g.constant(a), g.constant(b)).constant
    ran = run(g, {"a": a, "b": b}, y=compute(g.input("a", a.dtype, [4]), g.input("b", b.dtype, [4])))["y"]
    np.testing.assert_array_equal(folded, ran, strict=True)


def test_rearranged_weights_stay_views_and_small_ones_do_not_grow():
    g, weight = Builder(), np.zeros((200, 300), np.float32)
    assert np.shares_memory(g.constant(weight).reshape([200, 3, 100]).transpose(2, 0, 1).constant, weight)
    assert g.full([1000, 1000], 1, np.float32).constant is None


def test_types_that_onnx_runtime_lacks_are_widened():
    g = Builder()
    x = g.input("x", bool, [3])
    results = run(g, {"x": np.array([True, False, True])}, y=g.where(x, ~x, True))
    np.testing.assert_array_equal(results["y"], np.array([False, True, False]), strict=True)


def test_transposes_sink_through_elementwise_nodes_and_cancel():
    g = Builder(rewrites=[sink_transposes])
    x, bias = np.random.default_rng(0).normal(size=(2, 3, 4, 5)).astype(np.float32), np.arange(3, dtype=np.float32)
    last = g.input("x", x.dtype, x.shape).move_axis(1, -1)
    y = g.concat([g.op("Relu", last + bias), last], 3).move_axis(-1, 1)
    expected = np.concatenate([np.maximum(x + bias[:, None, None], 0), x], 1)
    np.testing.assert_array_equal(run(g, {"x": x}, y=y)["y"], expected)
    assert op_types(g) == ["Add", "Relu", "Concat"]


def test_a_loop_loosens_the_shape_of_a_state_that_grows():
    g = Builder()
    x = g.input("x", "float32", [1, 2])

    def body(index, states):
        [grown] = branch((index % 2).equal(0), lambda: [g.concat([states[0], x])], lambda: [states[0] * 2])
        return None, [grown], [index]

    grown, indices = loop(g, body, [x], count=3)
    assert (grown.spec.shape, indices.spec.shape) == ((None, 2), (3,))
    np.testing.assert_array_equal(run(g, {"x": np.ones((1, 2), np.float32)}, y=grown)["y"][:, 0], [2, 2, 1])


def test_outputs_take_their_names_from_anything_but_inputs():
    g = Builder()
    x = g.input("x", "float32", [1])
    g.label(early := x + 1, "y")
    results = run(g, {"x": np.zeros(1, np.float32)}, y=early * 3, x=early, same=early)
    assert {name: result.item() for name, result in results.items()} == {"y": 3, "x_1": 1, "same": 1}


def test_shapes_are_followed_through_a_foreign_model():
    model = ir.from_onnx_text("""
        <ir_version: 10, opset_import: ["" : 21]>
        main (float[N, 4, 6] x) => (float[?, ?, ?, ?] y) {
            batch = Shape <end = 1> (x)
            rest = Constant <value_ints = [4, 2, 3]> ()
            target = Concat <axis = 0> (batch, rest)
            split = Reshape (x, target)
            y = Relu (split)
        }""")
    assert Builder.from_model(model)["split"].shape == ("N", 4, 2, 3)
