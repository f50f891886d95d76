"""The Int8 operators, each between an Int8Quantize and an Int8Dequantize. Results must agree to the last bit."""

import numpy as np

from cases import Case, cases, operator
from cases.detection_layers import aligned_arguments, regions
from cases.windows import per_axis, spell, window

PROBABILITIES = {"Y_scale": 1 / 256, "Y_zero_point": 0}


def scale(draw, around=0.02):
    """Powers of two give ties in the rounding."""
    value = around * draw.float(0.5, 2)
    value = draw.pick(value, 2.0 ** round(np.log2(value)))
    return {"Y_scale": value, "Y_zero_point": draw.pick(0, 128, draw.int(0, 255))}


class Net:
    def __init__(self, draw):
        self.draw, self.ops, self.fills, self.inputs = draw, [], [], {}

    def feed(self, array):
        name = f"in{len(self.inputs)}"
        self.inputs[name] = array
        return name

    def add(self, op_type, inputs, **args):
        name = f"blob{len(self.ops)}"
        self.ops.append(operator(op_type, inputs, [name], **args))
        return name

    def tensor(self, shape, own, low=-10):
        """Some of its values lie halfway between two levels, and some outside the range."""
        levels = self.draw.integers(shape, 2 * low, 530, np.float32) / 2 - own["Y_zero_point"]
        return self.add("Int8Quantize", [self.feed(levels * np.float32(own["Y_scale"]))], **own)

    def fill(self, array, own):
        name, is_bytes = f"weight{len(self.fills)}", array.dtype == np.uint8
        op_type = "Int8GivenTensorFill" if is_bytes else "Int8GivenIntTensorFill"
        values = array.tobytes() if is_bytes else array.ravel().tolist()
        self.fills.append(operator(op_type, [], [name], shape=list(array.shape), values=values, **own))
        return name

    def linear(self, op_type, x, own, shape, outputs, **args):
        """A layer with random weights, and its scale, at which most results are within the range."""
        draw, w = self.draw, {**scale(self.draw, 0.01), "Y_zero_point": self.draw.pick(128, self.draw.int(90, 160))}
        product = own["Y_scale"] * w["Y_scale"]
        weights = self.fill(draw.integers(shape, 0, 255, np.uint8), w)
        bias = self.fill(draw.integers([outputs], -9000, 9000), {"Y_scale": product, "Y_zero_point": 0})
        result = scale(draw, product * draw.pick(3, 100, 100, 100) * np.sqrt(np.prod(shape) / outputs))
        return self.add(op_type, [x, weights, bias], **args, **result), result

    def case(self, blob, *more):
        result = self.add("Int8Dequantize", [blob])
        return Case(self.ops, self.inputs, [result, *more], self.fills, rtol=0, atol=0)


def image_shape(draw, channels=None):
    return [draw.int(1, 2), *draw.ints(2, 5, 7), channels or draw.pick(1, 3, 9)]


def channels_last_window(draw, legacy_pads):
    kernel, args = window(draw, 2, legacy_pads)
    if args["legacy_pad"] in (2, 3):
        # A stride beyond the kernel would give QNNPACK negative pads, or windows that hold nothing.
        args = with_strides(args, [draw.int(1, size) for size in kernel])
    return kernel, {**args, "order": "NHWC"}


def with_strides(args, strides):
    return {**{name: value for name, value in args.items() if "stride" not in name}, "strides": strides}


@cases("Int8Quantize", "Int8Dequantize")
def round_trip(draw, op_type):
    net = Net(draw)
    return net.case(net.tensor(draw.shape(1, 4, 6), scale(draw)))


@cases("Int8Conv", "Int8ConvRelu")
def convolution(draw, op_type):
    net, own, group = Net(draw), scale(draw), draw.pick(1, 1, 2, 9)
    inputs, outputs = (1, 1) if group == 9 else (draw.pick(1, 3, 8), draw.int(1, 5))
    kernel, args = channels_last_window(draw, (1, 2))
    if args["legacy_pad"] != 2:
        args.update(spell(draw, "dilation", per_axis(draw, 2, 1, 2)))
    x, shape = net.tensor(image_shape(draw, inputs * group), own), [outputs * group, *kernel, inputs]
    return net.case(net.linear(op_type, x, own, shape, shape[0], group=group, **args)[0])


@cases("Int8Conv", "Int8ConvTranspose", "Int8FC")
def large_sums(draw, op_type):
    """The sums pass 2**24 before the bias brings them back, so float32 alone would round them."""
    net, own, channels = Net(draw), {"Y_scale": 1.0, "Y_zero_point": 0}, draw.int(300, 600)
    group = draw.int(1, 2) if op_type == "Int8Conv" else 1
    x = net.tensor([1, 1, 1, channels * group], own, low=254)
    shape = {"Int8Conv": [2, 1, 1, channels], "Int8ConvTranspose": [channels, 1, 1, 2], "Int8FC": [2, channels]}
    weights = net.fill(draw.integers(shape[op_type], 254, 255, np.uint8), own)
    bias = net.fill(np.full(2, -int(channels * 254.5 * 254.93), np.int32), own)
    args = {} if op_type == "Int8FC" else {"kernel": 1, "order": "NHWC", "group": group}
    return net.case(net.add(op_type, [x, weights, bias], Y_scale=draw.float(20, 40), Y_zero_point=128, **args))


@cases("Int8ConvTranspose")
def transposed(draw, op_type):
    net, own, inputs, outputs = Net(draw), scale(draw), draw.pick(1, 3, 9), draw.int(1, 5)
    kernel, args = channels_last_window(draw, (1, 2))
    if draw.int(0, 2) == 0:
        args = {"order": "NHWC", "kernels": kernel, "strides": kernel}
    else:
        args = with_strides(args, per_axis(draw, 2, 1, 3))
        args["adjs"] = [draw.int(0, stride - 1) for stride in args["strides"]]
    x = net.tensor([draw.int(1, 2), *draw.ints(2, 3, 4), inputs], own)
    return net.case(net.linear(op_type, x, own, [inputs, *kernel, outputs], outputs, **args)[0])


@cases("Int8FC")
def fully_connected(draw, op_type):
    net, own, shape, outputs = Net(draw), scale(draw), draw.shape(2, 4), draw.int(1, 20)
    x = net.tensor(shape, own)
    return net.case(net.linear(op_type, x, own, [outputs, int(np.prod(shape[1:]))], outputs)[0])


@cases("Int8Add", "Int8AddRelu", "Int8Sum", "Int8SumRelu")
def add(draw, op_type):
    net, shape = Net(draw), draw.pick(image_shape(draw), draw.shape(1, 3, 6))
    terms = [net.tensor(shape, scale(draw, draw.pick(0.02, 0.003))) for _ in range(2)]
    return net.case(net.add(op_type, terms, **scale(draw, 0.04)))


@cases("Int8Relu", "Int8LeakyRelu", "Int8Sigmoid", "Int8Softmax")
def activation(draw, op_type):
    net, own = Net(draw), scale(draw, draw.pick(0.02, 0.1))
    args = {"Int8Relu": own, "Int8LeakyRelu": {"alpha": draw.maybe(draw.float(0.1, 0.9)), **scale(draw, 0.04)}}
    shape = draw.pick([draw.int(1, 3), draw.pick(5, 81, 600)], draw.shape(1, 4))
    return net.case(net.add(op_type, [net.tensor(shape, own)], **args.get(op_type, PROBABILITIES)))


@cases("Int8MaxPool", "Int8MaxPoolRelu", "Int8AveragePool", "Int8AveragePoolRelu")
def pool(draw, op_type):
    net, own = Net(draw), scale(draw)
    kernel, args = channels_last_window(draw, (1, 2, 3))
    if kernel == [1, 1] or draw.int(0, 7) == 0:
        args = {"order": "NHWC", "global_pooling": 1}
    result = own if "Max" in op_type or draw.flag() else scale(draw)
    return net.case(net.add(op_type, [net.tensor(image_shape(draw), own)], **args, **result))


@cases("Int8RoIAlign")
def align(draw, op_type):
    net, own, shape = Net(draw), scale(draw), image_shape(draw)
    inputs = [net.tensor(shape, own), net.feed(regions(draw, shape[0]))]
    return net.case(net.add(op_type, inputs, order=draw.maybe("NHWC"), **aligned_arguments(draw), **scale(draw)))


@cases("Int8Concat")
def concat(draw, op_type):
    net, own, order, axis = Net(draw), scale(draw), draw.pick(None, "NHWC", "NCHW"), draw.maybe(draw.int(0, 3))
    shape, along = draw.shape(4, 4, 3), {"NHWC": 3, "NCHW": 1, None: 0}[order] if axis is None else axis
    shapes = [[*shape[:along], size, *shape[along + 1 :]] for size in draw.shape(1, 3)]
    return net.case(net.add(op_type, [net.tensor(each, own) for each in shapes], order=order, axis=axis, **own))


@cases("Int8ChannelShuffle", "Int8Flatten", "Int8Transpose", "Int8ResizeNearest", "Int8Slice")
def rearrangement(draw, op_type):
    net, own, shape = Net(draw), scale(draw), [*draw.ints(3, 2, 3), 12]
    factors = {f"{side}_scale": draw.pick(None, 2.0, draw.float(0.6, 3)) for side in ("height", "width")}
    args = {
        "Int8ChannelShuffle": {"group": draw.pick(2, 3, 4), "kernel": 1, "order": "NHWC"},
        "Int8Flatten": {"axis": draw.maybe(draw.int(0, 4))},
        "Int8Transpose": {"axes": draw.maybe(draw.rng.permutation(4).tolist())},
        "Int8ResizeNearest": draw.pick(factors, {"output_size": draw.ints(2, 3, 7)}),
        "Int8Slice": draw.pick(
            {"starts": [0, 0, 0, draw.int(0, 4)], "ends": [-1, -1, -1, draw.pick(-1, -3, 7)]},
            {"dim": draw.int(0, 3), "start_idx": 1, "end_idx": draw.pick(-1, 2)},
        ),
    }
    return net.case(net.add(op_type, [net.tensor(shape, own)], **args[op_type], **own))


@cases("Int8Reshape")
def reshape(draw, op_type):
    net, own, shape = Net(draw), scale(draw), draw.pick([0, -1], [-1, 2, 3], [-1])
    x = net.tensor([draw.int(1, 3), 2, 6], own)
    inputs, args = draw.pick(([x], {"shape": shape}), ([x, "in1"], {}))
    if not args:
        net.feed(np.array(shape, np.int64))
    net.ops.append(operator(op_type, inputs, ["reshaped", "old_shape"], **args, **own))
    return net.case("reshaped", "old_shape")


@cases("Int8Sum")
def residual_block(draw, op_type):
    """Several layers, so that a runtime's fusions have something to get wrong."""
    net, own, layer = Net(draw), scale(draw), {"order": "NHWC", "kernel": 3, "pad": 1}
    x = net.tensor([1, 4, 4, 16], own)
    y, hidden = net.linear("Int8ConvRelu", x, own, [16, 1, 1, 16], 16, order="NHWC", kernel=1)
    y, result = net.linear("Int8Conv", y, hidden, [16, 3, 3, 1], 16, group=16, **layer)
    y = net.add("Int8MaxPool", [net.add(op_type, [x, y], **result)], **layer, **result)
    return net.case(net.add("Int8Quantize", [net.add("Int8Dequantize", [y])], **scale(draw, result["Y_scale"])))
