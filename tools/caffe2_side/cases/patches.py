"""Operators that take an image apart into windows or blocks."""

import numpy as np

from cases import cases, single
from cases.windows import in_order, per_axis, spell, window


def output_sizes(sizes, kernel, strides, dilations, pads):
    reach = np.array(dilations) * (np.array(kernel) - 1) + 1
    return ((np.array(sizes) + np.reshape(pads, (2, -1)).sum(0) - reach) // strides + 1).tolist()


@cases("Im2Col", "Col2Im")
def columns(draw, op_type):
    order, pad = draw.pick("NCHW", "NHWC"), draw.int(0, 2)
    sides = {name: per_axis(draw, 2, 1, most) for name, most in (("kernel", 3), ("stride", 3), ("dilation", 2))}
    args = {"order": order, "pad": pad}
    for name, (height, width) in sides.items():
        args.update({name: height, f"{name}_w": None if width == height else width})
    x = draw.floats([*draw.ints(2, 1, 2), *draw.ints(2, 5, 6)])
    if op_type == "Im2Col":
        return single(op_type, [in_order(order, x)], **args)
    shape = [len(x), x.shape[1] * np.prod(sides["kernel"]), *output_sizes(x.shape[2:], *sides.values(), [pad] * 4)]
    return single(op_type, [in_order(order, draw.floats(shape)), in_order(order, x)], **args)


@cases("LC", "LC1D", "LC2D", "LC3D")
def locally_connected(draw, op_type):
    axes = int(op_type[2]) if op_type != "LC" else draw.int(1, 3)
    order = draw.pick("NCHW", "NHWC") if axes == 2 else "NCHW"
    kernel, strides, dilations = (per_axis(draw, axes, 1, 2) for _ in range(3))
    pads, (count, inputs, outputs), sizes = per_axis(draw, 2 * axes, 0, 1), draw.ints(3, 1, 2), draw.ints(axes, 3, 4)
    places = output_sizes(sizes, kernel, strides, dilations, pads)
    w = draw.floats([*places, outputs, *([inputs, *kernel] if order == "NCHW" else [*kernel, inputs])])
    tensors = [in_order(order, draw.floats([count, inputs, *sizes])), w] + [
        draw.floats([*places, outputs])
    ] * draw.flag()
    args = {**spell(draw, "kernel", kernel), **spell(draw, "stride", strides), **spell(draw, "pad", pads, "tlbr")}
    return single(op_type, tensors, order=order, dilations=dilations, **args)


@cases("SpaceToBatch", "BatchToSpace")
def blocks(draw, op_type):
    block, pad, top = draw.int(1, 3), draw.int(0, 1), draw.maybe(draw.int(0, 1))
    count, (height, width) = draw.int(1, 2), draw.ints(2, 3, 4)
    shape = [count * block * block, 2, height, width]
    if op_type == "SpaceToBatch":
        shape = [count, 2, height * block - pad - (pad if top is None else top), width * block - 2 * pad]
    return single(op_type, [draw.floats(shape)], block_size=block, pad=pad, pad_t=top)


@cases("LpPool")
def norm_pool(draw, op_type):
    _, args = window(draw, 2, (1, 2, 3))
    if draw.int(0, 5) == 0:
        args = {"order": args["order"], "global_pooling": 1}
    x = draw.floats([*draw.ints(2, 1, 2), *draw.ints(2, 3, 6)])
    return single(op_type, [in_order(args["order"], x)], p=draw.pick(None, 1.0, 2.5), **args)


@cases("ResizeNearest3D")
def resize_volume(draw, op_type):
    factors = draw.pick([draw.pick(1.0, 2.0, 3.0), 2.0, 2.0], [draw.pick(1.0, 3.0, draw.float(0.6, 2)) for _ in "thw"])
    args = dict(zip(("temporal_scale", "height_scale", "width_scale"), factors))
    return single(op_type, [draw.floats([1, 2, *draw.ints(3, 2, 3)])], **args)


@cases("IntegralImage")
def integral_image(draw, op_type):
    return single(op_type, [draw.floats(draw.shape(4, 4, 3))])
