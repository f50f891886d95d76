"""Small ONNX models, written as text."""

import numpy as np
import onnx
import onnx.parser


def parse(graph, opset=21, **weights):
    """The model of a graph in ONNX's text syntax, with these arrays as initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> net {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dense(weight):
    """y = relu(x @ weight)."""
    rows, columns = weight.shape
    graph = f"(float[N, {rows}] x) => (float[N, {columns}] y) {{ [fc] h = MatMul(x, w) [relu] y = Relu(h) }}"
    return parse(graph, w=weight)


def conv_net():
    """Takes x, of shape (N, 2, 8, 8)."""
    graph = """(float[N, 2, 8, 8] x) => (float[N, 4] y) {
        [conv1] c = Conv(x, w1)
        [norm] b = BatchNormalization(c, scale, shift, shift, scale)
        [relu] r = Relu(b)
        [pool] p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
        [conv2] q = Conv(p, w2)
        [flat] y = Flatten(q)
    }"""
    scale = np.float32([0.5, 1, 2])
    return parse(graph, w1=normal(3, 2, 3, 3), w2=normal(4, 3, 3, 3), scale=scale, shift=normal(3))
