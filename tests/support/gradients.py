"""Small ONNX models, and ways to run and differentiate them."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as MissingKernel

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
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return onnx.shape_inference.infer_shapes(model)


def in_onnx_runtime(proto):
    """A function from named inputs to named outputs."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = ort.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return _by_name(session, proto)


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
