"""Products in float16, and everything that would suffer from it in float32."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from devplace import DevplaceWarning, Executor
from devplace.export import export
from devplace.graph import Builder, loop
from devplace.graph.float16 import with_float16_products
from devplace.runtime.ort import Program
from tests.support import recorded_cases
from tests.support.gradients import in_onnx_runtime, model_of
from tests.support.image_nets import residual_net
from tests.support.recorded_cases import arrays_of, read_cases

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def narrow_operators(model):
    return {
        node.op_type
        for node in model.graph.all_nodes()
        if node.op_type != "Cast" and node.outputs[0].dtype == ir.DataType.FLOAT16
    }


def assert_close_in_real_float16(model, feeds, tolerance=5e-3):
    """By ONNX's reference implementation, because ONNX Runtime's CPU kernels widen most nodes again."""
    before = ir.to_proto(model).SerializeToString()
    converted = with_float16_products(model)
    assert ir.to_proto(model).SerializeToString() == before
    onnx.checker.check_model(proto := ir.to_proto(converted), full_check=True)
    expected = in_onnx_runtime(ir.to_proto(model))(feeds)
    for array, result in zip(expected.values(), ReferenceEvaluator(proto).run(list(expected), feeds), strict=True):
        np.testing.assert_allclose(result, array, atol=tolerance * np.abs(array).max(), strict=True)
    return converted


@pytest.mark.parametrize("masking", ["added", "chosen", "stored"])
def test_attention_masks_do_not_overflow_even_where_a_whole_row_is_masked(masking):
    g, lowest = Builder(), np.finfo(np.float32).min
    x, kept = g.input("x", np.float32, [2, 4, 8]), g.input("kept", np.int64, [2, 1, 4])
    scores = (x @ normal(8, 8)) @ x.transpose(0, 2, 1) * 0.125
    masked = {
        "added": lambda: scores + (1 - kept.cast(np.float32)) * lowest,
        "chosen": lambda: g.where(kept > 0, scores, lowest),
        "stored": lambda: scores + np.float32([[0], [0], [0], [-1e9]]),
    }[masking]()
    g.output("y", g.op("Softmax", masked) @ x)
    feeds = {"x": normal(2, 4, 8), "kept": np.array([[[1, 1, 0, 0]], [[0, 0, 0, 0]]])}
    assert narrow_operators(assert_close_in_real_float16(g.finish(), feeds)) >= {"MatMul"}


def test_squares_and_sums_that_pass_the_range_of_float16():
    g = Builder()
    y = g.input("x", np.float32, [3, 64]) @ (normal(64, 512) * 100)
    g.output("y", (y / g.op("Sqrt", (y * y).reduce("Mean", [1], keepdims=True) + 1e-12)) @ normal(512, 2))
    g.output("loss", ((y - 1) * (y - 1)).sum())
    assert narrow_operators(assert_close_in_real_float16(g.finish(), {"x": normal(3, 64)})) == {"MatMul"}


def test_a_chain_between_products_has_no_casts():
    g = Builder()
    hidden = g.op("Gelu", g.input("x", np.float32, [3, 8]) @ normal(8, 8) + normal(8))
    g.output("y", hidden.reshape([6, 4]) @ normal(4, 2))
    converted = assert_close_in_real_float16(g.finish(), {"x": normal(3, 8)})
    assert [node.op_type for node in converted.graph].count("Cast") == 2
    assert {value.dtype for value in converted.graph.initializers.values()} == {ir.DataType.FLOAT16, ir.DataType.INT64}


def test_positions_and_weights_out_of_range_stay_in_float32():
    g = Builder()
    g.output("angles", g.input("positions", np.int64, [2]).cast(np.float32).unsqueeze(1) @ normal(1, 4))
    x = g.input("x", np.float32, [2, 4])
    g.output("large", x @ (normal(4, 4) * 1e6))
    g.output("small", x @ (normal(4, 4) * 1e-7))
    feeds = {"positions": np.array([4097, 70001]), "x": normal(2, 4)}
    assert not narrow_operators(assert_close_in_real_float16(g.finish(), feeds, 1e-6))


def test_a_loop_casts_an_outer_weight_once():
    g = Builder()
    w = g.input("w", np.float32, [4, 4])
    start = g.input("x", np.float32, [2, 4])
    [state] = loop(g, lambda turn, states: (None, [g.op("Tanh", states[0] @ w)], []), [start], count=3)
    g.output("y", state)
    converted = assert_close_in_real_float16(g.finish(), {"w": normal(4, 4) / 2, "x": normal(2, 4)})
    assert [node.op_type for node in converted.graph] == ["Cast", "Loop"]
    assert "MatMul" in narrow_operators(converted)


def test_a_file_of_an_old_opset_without_types():
    nodes = [helper.make_node("Relu", ["x"], ["a"]), helper.make_node("MatMul", ["a", "w"], ["y"])]
    proto = model_of(nodes, {"x": (np.float32, [2, 4])}, ["y"], {"w": normal(4, 3)}, opset=9)
    del proto.graph.value_info[:]
    assert "MatMul" in narrow_operators(assert_close_in_real_float16(ir.from_proto(proto), {"x": normal(2, 4)}))


def test_a_training_graph_gives_float32_gradients_near_the_plain_ones():
    net = residual_net()

    def runtime(proto):
        converted = with_float16_products(ir.from_proto(proto), net.parameters)
        narrow = narrow_operators(converted)
        assert narrow >= {"Conv", "ConvTranspose", "Gemm", "MatMul"}
        assert not any(operator.startswith("Reduce") or operator.endswith("Normalization") for operator in narrow)
        program = Program.of(converted)
        return lambda feeds: program.run({name: feeds[name] for name in program.inputs})

    expected, _ = net.results(tuned=False)
    results, _ = net.results(tuned=False, for_accelerator=True, runtime=runtime)
    for name, array in expected.items():
        assert results[name].dtype == np.float32
        assert np.linalg.norm(results[name] - array) <= 0.03 * np.linalg.norm(array) + 1e-4, name


def test_an_overflow_that_reaches_an_output_is_reported():
    proto = model_of([helper.make_node("MatMul", ["x", "x"], ["y"])], {"x": (np.float32, [2, 2])}, ["y"])
    with Executor(proto, precision="float16") as executor, pytest.warns(DevplaceWarning, match="'y' is not finite"):
        executor.run({"x": np.full((2, 2), 1e30, np.float32)})


@pytest.mark.filterwarnings("ignore::devplace.DevplaceWarning")
@pytest.mark.parametrize("int8", ["exact", "qdq"])
def test_quantized_layers_keep_their_arithmetic(int8):
    cases = [case for case in read_cases() if case["op"] in ("Int8Conv", "Int8ConvTranspose", "Int8FC")]
    assert cases
    for case in cases:
        inputs = {name: (array.dtype, array.shape) for name, array in arrays_of(case["inputs"]).items()}
        model = export(recorded_cases.model_of(case), inputs, list(case["outputs"]), int8=int8).model
        assert not narrow_operators(with_float16_products(model)), case["name"]
