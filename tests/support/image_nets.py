"""Convolutional nets as ONNX graphs whose parameters are inputs, and their gradients by either path."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from devplace.autodiff import differentiate
from devplace.tuning import rewrite_for_training, spare_memory
from tests.support.gradients import in_any_runtime, model_of


class ImageNet:
    """Layers are added by calls that take and give the names of values. The input is `x`."""

    def __init__(self, shape, dtype=np.float64):
        self.dtype = dtype
        self.random = np.random.default_rng(0)
        self.nodes, self.constants, self.parameters = [], {}, []
        self.feeds = {"x": self.random.standard_normal(shape).astype(dtype)}

    def parameter(self, *shape, offset=0.0):
        self.parameters.append(name := f"p{len(self.parameters)}")
        spread = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.2
        self.feeds[name] = (offset + spread * self.random.standard_normal(shape)).astype(self.dtype)
        return name

    def constant(self, array):
        self.constants[name := f"c{len(self.constants)}"] = array
        return name

    def op(self, op_type, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [name := f"v{len(self.nodes)}"], **attributes))
        return name

    def conv(self, x, inputs, outputs, kernel=(3, 3), bias=False, group=1, **attributes):
        weights = [self.parameter(outputs, inputs // group, *kernel), *([self.parameter(outputs)] if bias else [])]
        return self.op("Conv", x, *weights, group=group, **attributes)

    def batch_norm(self, x, channels):
        running = (self.constant(self.random.uniform(0.5, 1.5, channels).astype(self.dtype)) for _ in range(2))
        scale, bias = self.parameter(channels, offset=1), self.parameter(channels)
        return self.op("BatchNormalization", x, scale, bias, *running, epsilon=2**-10, momentum=0.75)

    @property
    def output(self):
        return self.nodes[-1].output[0]

    def model(self, free_batch=False):
        specs = {name: (array.dtype, array.shape) for name, array in self.feeds.items()}
        if free_batch:
            specs["x"] = self.dtype, ("N", *self.feeds["x"].shape[1:])
        return ir.from_proto(model_of(self.nodes, specs, [self.output], self.constants))

    def results(self, free_batch=False, wrt=None, runtime=in_any_runtime, **options):
        """The output, the statistics, and the gradients in the stored layout; and the operators that gave them."""
        graph = rewrite_for_training(self.model(free_batch), self.parameters, **options)
        operators = {node.op_type for node in graph.model.graph}
        wrt = {name: f"d{name}" for name in wrt or self.feeds}
        forms = {"for_accelerator": options.get("for_accelerator", False)}
        proto = ir.to_proto(spare_memory(differentiate(graph.model, self.output, wrt, seed="seed", **forms)))
        onnx.checker.check_model(proto, full_check=True)
        operators |= {node.op_type for node in proto.graph.node if node.domain}
        feeds = self.feeds | {name: layout.to_tuned(self.feeds[name]) for name, layout in graph.layouts.items()}
        sizes = [size.dim_value or len(feeds["x"]) for size in proto.graph.output[0].type.tensor_type.shape.dim]
        feeds["seed"] = np.random.default_rng(1).standard_normal(sizes).astype(self.dtype)
        results = runtime(proto)(feeds)
        results |= {wrt[name]: graph.layouts[name].to_stored(results[wrt[name]]) for name in wrt.keys() & graph.layouts}
        return results, operators


def residual_net():
    """One of each layer that ResNets and MobileNets are made of, in float32."""
    net = ImageNet((4, 3, 20, 20), np.float32)
    x = net.op("Relu", net.batch_norm(net.conv("x", 3, 8, (5, 5), strides=[2, 2], pads=[2] * 4), 8))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = net.batch_norm(net.conv(x, 8, 8, group=8, pads=[1] * 4), 8)
    y = net.op("Clip", y, net.constant(np.float32(0)), net.constant(np.float32(6)))
    y = net.batch_norm(net.conv(y, 8, 16, strides=[2, 2], pads=[1] * 4), 16)
    x = net.op("Relu", net.op("Add", y, net.conv(x, 8, 16, (1, 1), bias=True, strides=[2, 2])))
    x = net.op("Flatten", net.op("AveragePool", x, kernel_shape=[3, 3]))
    x = net.op("LayerNormalization", x, net.parameter(16, offset=1), net.parameter(16))
    net.op("Gemm", x, net.parameter(5, 16), net.parameter(5), transB=1)
    return net
