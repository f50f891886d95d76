"""ONNX Runtime is the judge: a graph that is called independent must give the same rows joined as apart."""

import random

import numpy as np
import onnx_ir as ir
import pytest

from devplace.errors import RunError
from devplace.graph.rows import row_dependence
from devplace.runtime.ort import Program
from tests.support.onnx_models import conv_net, normal, parse

WEIGHTS = {"w": normal(4, 4), "row": normal(4), "one": normal(1, 4, 4), "four": normal(4, 4, 4)}
WEIGHTS |= {name: np.int64([value]) for name, value in {"i0": 0, "i1": 1, "i2": 2, "i3": 3, "last": -1}.items()}


def ints(name, *values):
    return f"{name} = Constant<value_ints=[{', '.join(map(str, values))}]>()"


def model_of(body, opset=21, x="float[N, 4, 4]"):
    model = parse(f"({x} x) => (float[] y) {{ {body} }}", opset, **WEIGHTS)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def keeps_rows_apart(model):
    """Every size is 4, so that no mix-up of axes shows as a wrong shape."""
    session, x = Program.of(model, threads=1), normal(4, 4, 4)
    joined = session.run({"x": x})["y"]
    try:
        apart = np.concatenate([session.run({"x": part})["y"] for part in (x[:1], x[1:])])
    except (RunError, ValueError):
        return False
    return len(joined) == 4 and joined.shape == apart.shape and np.allclose(joined, apart, 1e-4, 1e-4)


INDEPENDENT = [
    "y = Add(x, row)",
    "y = Mul(one, x)",
    "y = MatMul(x, w)",
    "y = MatMul(x, row)",
    "y = MatMul(w, x)",
    "t = Transpose<perm=[0,2,1]>(x) y = MatMul(x, t)",
    "t = Transpose<perm=[1,2,0]>(x) s = Softmax<axis=1>(t) y = Transpose<perm=[2,0,1]>(s)",
    "m = ReduceMean<keepdims=0>(x, i1) y = Gemm(m, w, row)",
    "m = ReduceMax<keepdims=0>(x, last) t = Transpose(m) y = Gemm<transA=1>(t, w)",
    "y = Flatten(x)",
    f"{ints('s', -1, 2, 8)} y = Reshape(x, s)",
    f"{ints('s', 0, -1)} y = Reshape(x, s)",
    "s = Shape(x) n = Gather(s, i0) t = Concat<axis=0>(n, last) y = Reshape(x, t)",
    "s = Shape(x) n = Slice(s, i0, i2) t = Concat<axis=0>(n, i2, i2) y = Reshape(x, t)",
    "s = Shape(x) z = ConstantOfShape(s) y = Concat<axis=1>(x, z)",
    "s = Shape(x) e = Expand(one, s) y = Concat<axis=2>(x, e)",
    "u = Unsqueeze(x, i0) y = Squeeze(u, i0)",
    "a, y = Split<axis=1, num_outputs=2>(x)",
    "y, where = TopK(x, i2)",
    "y = Slice(x, i1, i3, last)",
    "k = ArgMax<axis=2, keepdims=0>(x) y = Gather(w, k)",
    "k = ArgMax<axis=1>(x) y = GatherElements<axis=1>(x, k)",
    "y = Gather<axis=1>(x, i1)",
    f"{ints('p', 0, 1, 0, 0, 1, 2)} y = Pad(x, p)",
    f"{ints('r', 1, 2, 1)} y = Tile(x, r)",
    "s = Constant<value_floats=[1.0, 1.0, 2.0]>() y = Resize(x, , s)",
    "y = LayerNormalization(x, row)",
    "y = InstanceNormalization(x, row, row)",
    "q = QuantizeLinear(x, row) y = DequantizeLinear(q, row)",
    "y = Dropout(x)",
]
DEPENDENT = [
    "y = Add(x, four)",
    "y = MatMul(x, four)",
    "y = Softmax<axis=0>(x)",
    "y = Softmax<axis=-3>(x)",
    "m = ReduceMean(x, i0) y = Sub(x, m)",
    "m = ReduceMax(x) y = Div(x, m)",
    "y = Transpose<perm=[1,0,2]>(x)",
    "t = Transpose<perm=[1,0,2]>(x) y = Add(x, t)",
    "m = ReduceMean<keepdims=0>(x, i1) y = Add(x, m)",
    "m = ReduceMean<keepdims=0>(x, i1) y = Gemm<transB=1>(m, m)",
    "m = ReduceMean<keepdims=0>(x, i1) y = Gemm<transA=1>(m, w)",
    "m = ReduceMean<keepdims=0>(x, i1) y = Gemm(m, w, w)",
    "m = ReduceMean<keepdims=0>(x, i1) y = MatMul(w, m)",
    "y = Flatten<axis=2>(x)",
    f"{ints('s', -1, 8)} y = Reshape(x, s)",
    f"{ints('s', 4, -1)} y = Reshape(x, s)",
    "s = Shape<end=1>(x) t = Concat<axis=0>(i2, s, last) r = Reshape(x, t) y = Transpose<perm=[1,0,2]>(r)",
    "s = Shape<end=1>(x) n = Cast<to=1>(s) y = Div(x, n)",
    "s = Shape<end=1>(x) t = Concat<axis=0>(s, s) y = ConstantOfShape(t)",
    "s = Shape<end=1>(x) y = Slice(x, i0, s, i1)",
    "y = Concat<axis=0>(x, x)",
    "y = Slice(x, i0, i2)",
    "y = Gather(x, i0)",
    "y = CumSum(x, i0)",
    "y, where = TopK<axis=0>(x, i1)",
    f"{ints('p', 1, 0, 0, -1, 0, 0)} y = Pad(x, p)",
    "y = LayerNormalization<axis=0>(x, row)",
    "v = Abs(row) y, mean, variance = BatchNormalization<training_mode=1>(x, row, row, row, v)",
    "p, where = MaxPool<kernel_shape=[2]>(x) y = Cast<to=1>(where)",
    "q = QuantizeLinear<axis=0>(x, row) y = Cast<to=1>(q)",
    "q, scale, zero = DynamicQuantizeLinear(x) y = Cast<to=1>(q)",
    "r = RandomUniform<shape=[4]>() y = Add(x, r)",
    "y = Identity(four)",
]


@pytest.mark.parametrize("body", INDEPENDENT)
def test_independent_rows_are_proved(body):
    assert row_dependence(ir.from_proto(model_of(body))) == ""
    assert keeps_rows_apart(model_of(body))


@pytest.mark.parametrize("body", DEPENDENT)
def test_mixed_rows_are_recognised(body):
    assert row_dependence(ir.from_proto(model_of(body)))
    assert not keeps_rows_apart(model_of(body))


def test_the_reason_names_its_subject():
    assert row_dependence(ir.from_proto(conv_net())) == ""
    fixed = model_of("y = Relu(x)", x="float[1, 4]")
    assert row_dependence(ir.from_proto(fixed)) == "the input 'x' has a fixed batch of 1"
    mixing = model_of("[over] y = Softmax<axis=0>(x)")
    assert row_dependence(ir.from_proto(mixing)) == "the operator Softmax 'over' may mix rows"


def test_an_old_softmax_reaches_over_all_later_axes():
    body = "t = Transpose<perm=[1,2,0]>(x) s = Softmax<axis=1>(t) y = Transpose<perm=[2,0,1]>(s)"
    assert row_dependence(ir.from_proto(model_of(body, opset=11)))
    assert not keeps_rows_apart(model_of(body, opset=11))


def random_body(rng):
    names, lines = ["x"], []
    for step in range(rng.randint(2, 5)):
        a, b, axis = names[-1], rng.choice([*names, *names, "w", "row", "one", "four"]), rng.randrange(3)
        order = ", ".join(map(str, rng.sample(range(3), 3)))
        choices = [
            f"Transpose<perm=[{order}]>({a})",
            f"Transpose<perm=[{order}]>({a})",
            f"Add({a}, {b})",
            f"MatMul({a}, {b})",
            f"MatMul({b}, {a})",
            f"Softmax<axis={axis - rng.choice([0, 3])}>({a})",
            f"ReduceSum<keepdims={rng.randrange(2)}>({a}, i{axis})",
            f"Unsqueeze({a}, i{axis})",
            f"Concat<axis={axis}>({a}, {b})",
            f"Flatten<axis={axis}>({a})",
            f"Reshape({a}, s{step})",
        ]
        sizes = [rng.choice([0, 1, 2, 4, 4, 16]) for _ in range(rng.randint(1, 2))]
        sizes.insert(rng.randrange(len(sizes) + 1), -1)
        lines += [ints(f"s{step}", *sizes), f"v{step} = {rng.choice(choices)}"]
        names.append(f"v{step}")
    return "\n".join([*lines, f"y = Identity({names[-1]})"])


def test_no_random_graph_is_wrongly_called_independent():
    proved = 0
    for seed in range(600):
        model = model_of(body := random_body(random.Random(seed)))
        if not row_dependence(ir.from_proto(model)):
            try:
                assert keeps_rows_apart(model), body
            except RunError:
                continue  # The graph is not valid.
            proved += 1
    assert proved > 25
