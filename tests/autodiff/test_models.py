"""The walk over whole graphs, and what it refuses."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

from devplace.autodiff import GRADIENT_RULES, differentiate, vjp
from devplace.errors import DevplaceWarning, GraphError, UsageError
from devplace.graph import metadata
from tests.support.gradients import assert_slopes, in_onnx_runtime, model_of

X = np.float32([[1, -2, 3], [4, 5, -6]])
MATRIX = (np.float32, X.shape)


def node(op_type, inputs, outputs, facts=None, **attributes):
    made = helper.make_node(op_type, inputs.split(), outputs.split(), **attributes)
    helper.set_metadata_props(made, facts or {})
    return made


def gradients(proto, wrt, seed=None, **feeds):
    backward = vjp(proto, output="y", wrt=wrt)
    onnx.checker.check_model(backward, full_check=True)
    assert [(entry.domain, entry.version) for entry in backward.opset_import] == [("", 21)]
    results = in_onnx_runtime(backward)({**feeds, "y_grad": np.ones_like(X) if seed is None else seed})
    return [results[f"{name}_grad"] for name in wrt]


def test_uses_of_one_value_add_up():
    nodes = [node("Mul", "x x", "square"), node("Mul", "square x", "cube"), node("Sum", "cube x x", "y")]
    np.testing.assert_array_equal(gradients(model_of(nodes, {"x": MATRIX}, "y"), ["x"], x=X)[0], 3 * X**2 + 2)


def test_weights_intermediate_values_and_unrelated_inputs():
    nodes = [node("Mul", "x w", "h"), node("Mul", "h h", "y")]
    proto = model_of(nodes, {"x": MATRIX, "other": (np.float32, ["N"])}, "y", {"w": np.float32([2, 2, 2])})
    before = proto.SerializeToString()
    dw, dh, dother = gradients(proto, ["w", "h", "other"], x=X, other=X[0])
    np.testing.assert_array_equal(dw, (4 * X * X).sum(0))
    np.testing.assert_array_equal(dh, 4 * X)
    np.testing.assert_array_equal(dother, [0, 0, 0])
    assert proto.SerializeToString() == before


def test_inputs_that_share_one_gradient_each_get_an_output():
    proto = model_of([node("Add", "a b", "y")], {"a": MATRIX, "b": MATRIX}, "y")
    np.testing.assert_array_equal(gradients(proto, ["a", "b"], X, a=X, b=X), [X, X])


@pytest.mark.parametrize("rows", [(1, 2), (2, 1), (2, 2), (0, 1)])
def test_free_sizes_broadcast_either_way(rows):
    proto = model_of([node("Mul", "a b", "y")], {"a": (np.float32, ["A", 3]), "b": (np.float32, ["B", 3])}, "y")
    a, b = X[: rows[0]], X[: rows[1]] + 1
    seed = np.ones_like(a * b)
    for actual, own, other in zip(gradients(proto, ["a", "b"], seed, a=a, b=b), (a, b), (b, a), strict=True):
        np.testing.assert_array_equal(actual, (seed * other).sum(0, keepdims=True) if len(own) == 1 else seed * other)


def test_without_a_seed_the_gradient_is_that_of_the_sum():
    model = ir.from_proto(model_of([node("Mul", "x x", "y")], {"x": (np.float32, ["N", 3])}, "y"))
    results = in_onnx_runtime(ir.to_proto(differentiate(model, "y", {"x": "slope"})))({"x": X})
    np.testing.assert_array_equal(results["slope"], 2 * X)


def test_a_gradient_can_be_differentiated_again():
    model = ir.from_proto(model_of([node("Sin", "x", "y")], {"x": MATRIX}, "y"))
    model = differentiate(differentiate(model, "y", {"x": "first"}), "first", {"x": "second"})
    np.testing.assert_allclose(in_onnx_runtime(ir.to_proto(model))({"x": X})["second"], -np.sin(X), rtol=1e-5)


@pytest.mark.parametrize("opset", [11, 17, 21, 23])
def test_stop_gradient_survives_a_change_of_opset(opset):
    stop = node("Identity", "h", "fixed", {metadata.STOP_GRADIENT: "1"})
    proto = model_of([node("Asinh", "x", "h"), stop, node("Mul", "fixed x", "y")], {"x": MATRIX}, "y", opset=opset)
    np.testing.assert_allclose(gradients(proto, ["x"], x=X)[0], np.arcsinh(X), rtol=1e-6)


def test_gradient_nodes_inherit_source_and_pin():
    pinned = {metadata.SOURCE_TYPE: "Swish", metadata.DEVICE: "cpu", metadata.LAYER_ANNOTATION: "cpu"}
    placed = {metadata.SOURCE_TYPE: "Tanh", metadata.DEVICE: "cuda:0"}
    proto = model_of([node("Sigmoid", "x", "h", pinned), node("Tanh", "h", "y", placed)], {"x": MATRIX}, "y")
    added = list(ir.from_proto(vjp(proto, output="y", wrt=["x"])).graph)[2:]
    assert [dict(made.metadata_props) for made in added] == [placed] * 3 + [pinned] * 3


def test_dropout_in_training_mode_passes_gradients_where_it_kept_values():
    constants = {"ratio": np.float32(0.25), "on": np.True_}
    proto = model_of([node("Dropout", "x ratio on", "y")], {"x": (np.float32, [200])}, "y", constants)
    ones = np.ones(200, np.float32)
    results = in_onnx_runtime(vjp(proto, output="y", wrt=["x"]))({"x": ones, "y_grad": ones})
    assert 0 < np.count_nonzero(results["y"]) < 200
    np.testing.assert_allclose(results["x_grad"], results["y"], rtol=1e-6)


@pytest.mark.parametrize(("op_type", "attributes"), [("ReduceMax", {}), ("MaxPool", {"kernel_shape": [3]})])
def test_ties_share_the_gradient_in_a_model_from_elsewhere(op_type, attributes):
    tied = node(op_type, "x", "y", {metadata.SOURCE_TYPE: op_type}, **attributes)
    proto = model_of([tied], {"x": (np.float32, [1, 1, 3])}, "y")
    [dx] = gradients(proto, ["x"], np.float32([[[1]]]), x=np.float32([[[2, 1, 2]]]))
    assert dx.ravel().tolist() == [0.5, 0, 0.5]


def test_a_table_in_half_precision():
    proto = model_of([node("Gather", "x rows", "y")], {"x": (np.float16, [3]), "rows": (np.int64, [3])}, "y")
    [dx] = gradients(proto, ["x"], np.float16([1, 2, 4]), x=np.float16([0, 0, 0]), rows=np.int64([2, 0, 2]))
    assert (dx.dtype, dx.tolist()) == (np.float16, [2, 0, 5])


def test_kinks_give_no_nan():
    x = np.float32([[0, 0, 0], [0, 2, 3]])
    for made, constants, expected in (
        (node("Pow", "x p", "y"), {"p": np.float32([0, 1, 2])}, [[0, 1, 0], [0, 1, 6]]),
        (node("ReduceProd", "x axes", "y"), {"axes": [1]}, [[0, 0, 0], [6, 0, 0]]),
        (node("ReduceL2", "x axes", "y"), {"axes": [0]}, [[0, 0, 0], [0, 1, 1]]),
    ):
        proto = model_of([made], {"x": MATRIX}, "y", constants)
        seed = np.ones_like(in_onnx_runtime(proto)({"x": x})["y"])
        np.testing.assert_array_equal(gradients(proto, ["x"], seed, x=x)[0], expected)


def test_an_older_opset_keeps_its_meaning_and_its_weights():
    """Softmax flattened its input before opset 13, and ReduceSum took its axes as an attribute."""
    weights = np.linspace(-1, 1, 72, dtype=np.float32).reshape(2, 6, 6)
    nodes = [node("Softmax", "x", "p", axis=1), node("Mul", "p w", "h"), node("ReduceSum", "h", "y", axes=[1, 2])]
    proto = model_of(nodes, {"x": (np.float32, weights.shape)}, "y", {"w": weights}, opset=11)
    dx, dw = gradients(proto, ["x", "w"], np.ones((2, 1, 1), np.float32), x=np.zeros_like(weights))
    np.testing.assert_allclose(dx, (weights - weights.mean((1, 2), keepdims=True)) / 36, atol=1e-7)
    np.testing.assert_allclose(dw, 1 / 36, rtol=1e-6)


def test_local_functions_are_inlined():
    proto = model_of([node("Mul", "x x", "y")], {"x": MATRIX}, "y")
    proto.functions.append(helper.make_function("own", "Square", ["x"], ["y"], proto.graph.node, proto.opset_import))
    proto.graph.node[0].CopyFrom(node("Square", "x", "y", domain="own"))
    proto.opset_import.append(helper.make_opsetid("own", 1))
    results = in_onnx_runtime(vjp(proto, output="y", wrt=["x"]))({"x": X, "y_grad": np.ones_like(X)})
    np.testing.assert_array_equal(results["x_grad"], 2 * X)


def branch_that_draws():
    nodes = [node("RandomNormalLike", "x", "noise"), node("Mul", "x noise", "z")]
    body = helper.make_graph(nodes, "body", [], [helper.make_tensor_value_info("z", 1, X.shape)])
    return node("If", "flag", "y", then_branch=body, else_branch=body, name="choice")


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        (
            [node("OptionalGetElement", "x", "y", {metadata.SOURCE_TYPE: "Fancy", metadata.SOURCE_OUTPUT: "blob"})],
            21,
            "no gradient rule for ONNX's OptionalGetElement, from the Fancy operator 'blob'.*StopGradient",
        ),
        ([branch_that_draws()], 21, "the If node 'choice': the RandomNormalLike node .* would draw other numbers"),
        ([node("ReduceMean", "x", "y", axes=[1])], 21, "ReduceMean node 'y': it has no attribute 'axes'"),
        ([node("BitCast", "x", "y", to=1)], 26, "BitCast node 'y' needs opset 26.*opset 21"),
    ],
)
def test_what_cannot_be_differentiated_is_named(nodes, opset, message):
    proto = model_of(
        nodes,
        {
            "x": MATRIX,
            "flag": (bool, []),
        },
        "y",
        opset=opset,
    )
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, X.shape))
    with pytest.raises(GraphError, match=message):
        vjp(proto, output="y", wrt=["x"])


def test_an_operator_of_another_domain_does_not_borrow_a_standard_rule():
    proto = model_of([node("Relu", "x", "y")], {"x": MATRIX}, "y")
    proto.graph.node[0].domain = "vendor"
    with pytest.raises(GraphError, match=r"no gradient rule for the vendor\.Relu node"):
        vjp(proto, output="y", wrt=["x"])


@pytest.mark.parametrize(
    ("output", "wrt", "error", "message"),
    [
        ("y", ["dat"], GraphError, "no value named 'dat'.*Did you mean 'data'"),
        ("z", ["data"], GraphError, "no value named 'z'"),
        ("y", ["count"], GraphError, r"'count' is int64\[\], and only floating-point"),
        ("y", ["w"], GraphError, "to be called 'w_grad', but the graph has that name"),
        ("y", "data", UsageError, r"wrt=\['data'\]"),
    ],
)
def test_wrong_calls(output, wrt, error, message):
    inputs = {"data": MATRIX, "w": MATRIX, "w_grad": MATRIX, "count": (np.int64, [])}
    with pytest.raises(error, match=message):
        vjp(model_of([node("Add", "data w", "y")], inputs, "y"), output=output, wrt=wrt)


@pytest.mark.parametrize("size", [8, 9, "H"])
@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [0, 0, 1, 1]])
def test_the_gradients_of_convolutions_and_pools_have_the_forms_that_stay_on_a_gpu(size, pads):
    nodes = [
        node("Conv", "x w", "h", strides=[2, 2], pads=pads),
        node("MaxPool", "h", "y", kernel_shape=[3, 3], strides=[2, 2], pads=pads),
    ]
    proto = model_of(nodes, {"x": (np.float32, ["N", 2, size, size]), "w": (np.float32, [2, 2, 3, 3])}, "y")
    graph = ir.from_proto(vjp(proto, output="y", wrt=["x", "w"])).graph
    spreads = [made.attributes.get_ints("pads") for made in graph if made.op_type == "ConvTranspose"]
    assert [each[:2] == each[2:] for each in spreads] == [True, True]
    assert [made.op_type for made in graph].count("Conv") == 1


def test_a_variable_that_only_counts_as_a_constant_is_named():
    proto = model_of([node("Resize", "x x scales", "y")], {"x": MATRIX, "scales": (np.float32, [2])}, "y")
    proto.graph.node[0].input[1] = ""
    with pytest.warns(DevplaceWarning, match="'scales' counts as a constant in the Resize node 'y'"):
        vjp(proto, output="y", wrt=["x", "scales"])


def test_a_rule_of_the_user_takes_the_place_of_ours(monkeypatch):
    monkeypatch.setattr(GRADIENT_RULES, "_entries", {})
    GRADIENT_RULES.add("Asinh", lambda step, x: [step.dy * 7])
    assert gradients(model_of([node("Asinh", "x", "y")], {"x": MATRIX}, "y"), ["x"], x=X)[0][0, 0] == 7


SAME = 'kernel_shape = [3], strides = [2], auto_pad = "SAME_{}"'


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (13, f"y = Conv <{SAME.format('UPPER')}> (x, w)"),
        (13, f"y = ConvTranspose <{SAME.format('UPPER')}> (x, w)"),
        (13, f"y = MaxPool <{SAME.format('LOWER')}> (x)"),
        (13, f"y = AveragePool <{SAME.format('UPPER')}> (x)"),
        (20, "p = MaxPool <kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1> (w)  y = Flatten (p)"),
        (14, "y = SimplifiedLayerNormalization <axis = -1, epsilon = 0.125, stash_type = 1> (w, s)"),
        (12, "y = LayerNormalization <axis = -1> (w, s, s)"),
        (23, "y = Attention <is_causal = 1, q_num_heads = 1, kv_num_heads = 1> (x, x, x)"),
        (
            18,
            """rankless = Squeeze (x)
            at = Constant <value_ints = [0, 1, 1]> ()  three = Gather <axis = -1> (rankless, at)
            normal = LayerNormalization (three, s)
            zero = Constant <value_ints = [0]> ()  y = Slice (normal, zero, one)""",
        ),
    ],
)
@pytest.mark.parametrize("length", [4, 5])
def test_what_exporters_and_optimizers_write_with_dynamic_sizes(opset, nodes, length):
    proto = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": {opset}]>
        main (float[N, 2, T] x, float[2, 2, 3] w, float[3] s) => (float[] y) <int64[1] one = {{1}}> {{ {nodes} }}""")
    random, shapes = np.random.default_rng(0), {"x": (2, 2, length), "w": (2, 2, 3), "s": (3,)}
    feeds = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    assert_slopes(proto, feeds, list(feeds), step=1e-3)
