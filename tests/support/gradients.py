"""Small ONNX models, and ways to run and differentiate them."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as MissingKernel

from devplace import kernels
from devplace.autodiff import differentiate, vjp
from devplace.tuning import rewrite_for_training, spare_memory
from tests.support.reference_operators import OPERATORS


def model_of(nodes, inputs, outputs, constants=None, opset=21):
    """`inputs` maps names to (dtype, shape). The outputs' types are inferred."""
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            for name, (dtype, shape) in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()],
    )
    opsets = {"": opset, **{node.domain: 1 for node in nodes if node.domain}}
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid(*each) for each in opsets.items()], ir_version=10
    )
    return onnx.shape_inference.infer_shapes(model)


def in_onnx_runtime(proto, threads=1):
    """A function from named inputs to named outputs."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if any(opset.domain == kernels.DOMAIN for opset in proto.opset_import):
        options.register_custom_ops_library(str(kernels.library()))
        # So that a sanitizer sees the ends of each tensor.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    session = ort.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return _by_name(session, proto)


def tuned_vjp(proto, output, wrt):
    """As `vjp`, through the rewrites and kernels of training on the CPU."""
    model = rewrite_for_training(
        ir.from_proto(proto), (), uses_batch_statistics=lambda node: node.attributes.get_int("training_mode", 0)
    ).model
    gradients = {name: f"{name}_grad" for name in wrt}
    return ir.to_proto(spare_memory(differentiate(model, output, gradients, seed=f"{output}_grad")))


def in_any_runtime(proto):
    """The same, by ONNX's reference implementation where ONNX Runtime lacks a kernel, as it often does in float64."""
    try:
        return in_onnx_runtime(proto)
    except MissingKernel:
        return _by_name(ReferenceEvaluator(proto, new_ops=OPERATORS), proto)


def _by_name(runner, proto):
    inputs, outputs = ([value.name for value in values] for values in (proto.graph.input, proto.graph.output))
    return lambda feeds: dict(zip(outputs, runner.run(outputs, {name: feeds[name] for name in inputs}), strict=True))


def finite_difference(function, feeds, name, direction, step):
    """The slope of the number `function(feeds)` as `feeds[name]` moves along `direction`."""
    ahead, behind = (np.asarray(feeds[name] + sign * step * direction, feeds[name].dtype) for sign in (1, -1))
    return (function({**feeds, name: ahead}) - function({**feeds, name: behind})) / (2 * step)


def assert_slopes(proto, feeds, wrt, *, outputs=None, step=4e-3, tolerance=3e-3):
    """`vjp` keeps the model's outputs, and gives the slopes that ONNX Runtime shows on the model as it is."""
    forward, random = in_onnx_runtime(proto), np.random.default_rng(0)
    expected = forward(feeds)
    for output in outputs or [name for name, y in expected.items() if y.dtype.kind == "f"]:
        seed = random.standard_normal(expected[output].shape).astype(expected[output].dtype)
        results = in_onnx_runtime(vjp(proto, output=output, wrt=wrt))({**feeds, f"{output}_grad": seed})
        np.testing.assert_allclose(results[output], expected[output], rtol=1e-4, atol=1e-5, err_msg=output, strict=True)

        def projected(moved, output=output, seed=seed):
            return np.sum(forward(moved)[output] * seed, dtype=np.float64)

        for name in wrt:
            gradient, direction = results[f"{name}_grad"], random.standard_normal(feeds[name].shape)
            assert gradient.shape == feeds[name].shape
            slope = finite_difference(projected, feeds, name, direction, step)
            slack = tolerance * (np.linalg.norm(gradient * direction) + 0.2)
            assert abs(np.sum(gradient * direction) - slope) <= slack, (output, name, slope)


def typed(proto, feeds):
    """With the types of its outputs, as a file has them."""
    for value in proto.graph.output:
        value.ClearField("type")
    for value, y in zip(proto.graph.output, in_onnx_runtime(proto)(feeds).values(), strict=True):
        element = helper.np_dtype_to_tensor_dtype(y.dtype)
        value.CopyFrom(helper.make_tensor_value_info(value.name, element, [None] * y.ndim))
    return proto
