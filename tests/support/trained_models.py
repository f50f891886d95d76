"""Small ONNX models, and what training makes of them."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper, parser

from devplace.training import Settings
from devplace.training.model.opening import open_source
from devplace.training.model.trainable import find_trainable


def model_of(text, opset=17, **shapes):
    """Each keyword is an initializer, or the shape of a random one."""
    domains = ', "com.microsoft": 1' if "com.microsoft" in text else ""
    model = parser.parse_model(f'<ir_version: {10 if opset > 17 else 8}, opset_import: ["": {opset}{domains}]> {text}')
    random = np.random.default_rng(0)
    for name, given in shapes.items():
        array = given if isinstance(given, np.ndarray) else random.standard_normal(given, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def initializers(model):
    """Of a message, a file or a run's folder."""
    if isinstance(model, Path):
        model = onnx.load(model / "model.onnx" if model.is_dir() else model)
    return {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}


def source_of(model, **settings):
    return open_source(model, None, (), None, Settings(**settings))


def forward_of(source):
    return source.forward({}, source.outputs)


def roles_of(model, **settings):
    forward = forward_of(source_of(model, **settings))
    graph = forward.model.graph
    return find_trainable(graph, list(graph.outputs), forward.weights, settings.get("freeze", ())).roles


def forward_proto(model):
    return ir.to_proto(forward_of(source_of(model)).model)
