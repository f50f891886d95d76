"""Convolutions, pools, resizing and padding."""

import numpy as np

from cases import cases, single


def spell(draw, name, values, sides="hw"):
    """One of the ways to write a spatial argument."""
    ways = [{f"{name}s": values}]
    if len(values) == len(sides):
        ways.append({f"{name}_{side}": value for side, value in zip(sides, values)})
        ways += [{name: values[0]}] * (len(set(values)) == 1) * 2
    return draw.pick(*ways)


def per_axis(draw, axes, low, high):
    return draw.pick([draw.int(low, high)] * axes, draw.ints(axes, low, high))


def in_order(order, array):
    return np.ascontiguousarray(np.moveaxis(array, 1, -1)) if order == "NHWC" else array


def window(draw, axes, legacy_pads):
    """The kernel, and the arguments of a window."""
    kernel, legacy = per_axis(draw, axes, 1, 3), draw.pick(None, None, *legacy_pads)
    args = {**spell(draw, "kernel", kernel), **spell(draw, "stride", per_axis(draw, axes, 1, 3)), "legacy_pad": legacy}
    if legacy not in (1, 2):
        args.update(spell(draw, "pad", per_axis(draw, 2 * axes, 0, min(kernel) - 1), "tlbr"))
    return kernel, {**args, "order": draw.pick("NCHW", "NHWC")}


def spatial_axes(draw, op_type):
    return int(op_type[-2]) if op_type.endswith("D") else draw.pick(1, 2, 2, 2, 3) if op_type != "ConvRelu" else 2


@cases("Conv", "Conv1D", "Conv2D", "Conv3D", "ConvRelu")
def convolution(draw, op_type):
    axes, group = spatial_axes(draw, op_type), draw.int(1, 2)
    kernel, args = window(draw, axes, (1, 2))
    if args["legacy_pad"] != 2:
        args.update(spell(draw, "dilation", per_axis(draw, axes, 1, 2)))
    inputs, outputs = draw.int(1, 2), draw.int(1, 2) * group
    x = draw.floats([draw.int(1, 2), inputs * group, *draw.ints(axes, 5, 8 - axes)])
    tensors = [in_order(args["order"], x), in_order(args["order"], draw.floats([outputs, inputs, *kernel]))]
    return single(op_type, tensors + [draw.floats([outputs])] * draw.flag(), group=group, **args)


@cases("Conv")
def fused_activation(draw, op_type):
    """Only NNPACK reads the activation, and it declines NHWC and pads as large as the kernel."""
    order, kernel = draw.pick("NCHW", "NCHW", "NCHW", "NHWC"), draw.pick(1, 3, 3)
    x, w = draw.floats([draw.int(1, 2), 2, 5, 4]), draw.floats([3, 2, kernel, kernel])
    args = {"engine": draw.pick(*["NNPACK"] * 5, "CUDNN,NNPACK", "EIGEN,NNPACK"), "order": order, "pad": draw.flag()}
    tensors = [in_order(order, x), in_order(order, w), draw.floats([3])]
    case = single(op_type, tensors, kernel=kernel, activation=draw.pick("Relu", "Relu", "Relu", "identity"), **args)
    return case._replace(rtol=1e-3, atol=1e-3)


@cases("ConvTranspose")
def transposed(draw, op_type):
    kernel, args = window(draw, 2, (1, 2))
    group, inputs, outputs = draw.ints(3, 1, 2)
    x, w = draw.floats([2, inputs * group, *draw.ints(2, 3, 4)]), draw.floats([inputs * group, outputs, *kernel])
    tensors = [in_order(args["order"], x), in_order(args["order"], w)] + [draw.floats([outputs * group])] * draw.flag()
    stride = min(np.min(value) for name, value in args.items() if name.startswith("stride"))
    return single(op_type, tensors, group=group, **args, **spell(draw, "adj", per_axis(draw, 2, 0, stride - 1)))


@cases(*(f"{kind}Pool{rank}" for kind in ("Max", "Average") for rank in ("", "1D", "2D", "3D")))
def pool(draw, op_type):
    axes = spatial_axes(draw, op_type)
    kernel, args = window(draw, axes, (1, 2, 3, 3))
    if args["legacy_pad"] == 3:
        # A stride beyond the kernel gives windows that hold nothing, for which Caffe2's results are arbitrary.
        args = {name: value for name, value in args.items() if "stride" not in name}
        args["strides"] = [draw.int(1, size) for size in kernel]
    if draw.int(0, 7) == 0:
        args = {"order": args["order"], "global_pooling": 1, "kernels": [1] * axes}
    if "Average" in op_type:
        args["count_include_pad"] = draw.flag()
    x = draw.floats([draw.int(1, 2), draw.int(1, 2), *draw.ints(axes, 3, 8 - axes)])
    return single(op_type, [in_order(args["order"], x)], **args)


@cases("NCHW2NHWC", "NHWC2NCHW")
def reorder(draw, op_type):
    return single(op_type, [draw.floats(draw.shape(3, 5, 3))])


@cases("ChannelShuffle")
def shuffle(draw, op_type):
    group, order = draw.int(1, 3), draw.pick("NCHW", "NHWC")
    return single(op_type, [in_order(order, draw.floats([2, group * draw.int(1, 3), 2, 3]))], group=group, order=order)


@cases("ResizeNearest", "UpsampleBilinear")
def resize(draw, op_type):
    x = draw.floats([draw.int(1, 2), 2, *draw.ints(2, 2, 5)])
    height, width = (draw.pick(1.0, 2.0, 3.0, draw.float(0.5, 1.3), draw.float(1, 3)) for _ in range(2))
    order = draw.pick("NCHW", "NHWC") if op_type == "ResizeNearest" else None
    if draw.flag():
        return single(op_type, [in_order(order, x), np.array([height, width], np.float32)], order=order)
    return single(op_type, [in_order(order, x)], height_scale=height, width_scale=width, order=order)


@cases("PadImage")
def pad(draw, op_type):
    order, mode = draw.pick("NCHW", "NHWC"), draw.pick(None, "constant", "edge", "reflect")
    x = in_order(order, draw.floats([1, 2, *draw.ints(2, 4, 5)]))
    pads = spell(draw, "pad", per_axis(draw, 4, -1, 3), "tlbr")
    return single(op_type, [x], order=order, mode=mode, value=draw.maybe(1.5), **pads)
