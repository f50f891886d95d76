"""What Caffe2's optimisers put into a net: fused and packed layers, freed blobs and shared storage."""

import numpy as np
from caffe2.proto import caffe2_pb2

from cases import Case, cases, operator

IDEEP = caffe2_pb2.DeviceOption(device_type=caffe2_pb2.PROTO_IDEEP)


@cases("ConvFusion")
def fused_convolution(draw, op_type):
    """The result has one pixel, as on some processors IDEEP hands a larger one to the CPU in NHWC order."""
    kind, group, kernel = draw.int(1, 3), draw.int(1, 2), draw.pick(1, 3)
    inputs = {"x": draw.floats([2, 2 * group, 2, 2]), "w": draw.floats([4, 2, kernel, kernel])}
    inputs.update({"b": draw.floats([4])} if draw.flag() else {})
    inputs.update({"s": draw.floats([2, 4, 1, 1])} if kind > 1 else {})
    names = [f"{name}_ideep" for name in inputs]
    result = names[-1] if kind > 1 else "y_ideep"
    args = {"kernel": kernel, "pad": kernel // 2, "stride": 2, "group": group, "fusion_type": kind}
    ops = [
        *(operator("CopyCPUToIDEEP", name, f"{name}_ideep", device_option=IDEEP) for name in inputs),
        operator(op_type, names, result, device_option=IDEEP, **args),
        operator("CopyIDEEPToCPU", result, "y", device_option=IDEEP),
    ]
    return Case(ops, inputs, ["y"])


@cases("FbFCPacked", "FbGemmPack", "FbGemmPackTranspose")
def packed_layer(draw, op_type):
    x, axis = draw.floats(draw.ints(3, 1, 3)), draw.int(1, 2)
    w = draw.floats([3, int(np.prod(x.shape[axis:]))]) * draw.pick(1, 1, 60000)
    packer = "FbGemmPack" if op_type == "FbFCPacked" else op_type
    w = w if packer == "FbGemmPack" else w.T
    init = [operator("GivenTensorFill", [], "w", shape=w.shape, values=w.ravel()), operator(packer, "w", "packed")]
    ops = [operator("FbFCPacked", ["x", "packed", "b"], "y", axis=axis)]
    return Case(ops, {"x": x, "b": draw.floats([3])}, ["y"], init, rtol=2e-5)


@cases("Free")
def freed(draw, op_type):
    ops = [operator("Tanh", "x", "h"), operator("Sqr", "h", "y"), operator(op_type, "h", "h")]
    return Case([*ops, operator("Add", ["x", "y"], "h")], {"x": draw.floats(draw.shape())}, ["y", "h"])


def sharing(write):
    """`h`, `view` and `second` share one storage when the operators that `write` gives run."""

    def generate(draw, op_type):
        alias = operator(op_type, "h", "view")
        if op_type == "AliasWithName":
            alias.arg.add(name="name", s=b"n")
        ops = [
            operator("Scale", "x", "h", scale=2.0),
            alias,
            operator("Alias", draw.pick("h", "view"), "second"),
            operator("Negative", "view", "before"),
            *write(draw.pick("h", "view")),
            operator("Negative", "view", "after"),
        ]
        x = draw.floats(draw.ints(2, 2, 3))
        return Case(ops, {"x": x}, ["before", "after", "h", "second"])

    generate.__name__ = write.__name__
    return cases("Alias", "AliasWithName")(generate)


@sharing
def in_place(blob):
    return [operator("Relu", blob, blob), operator("Add", [blob, "x"], blob)]


@sharing
def name_reused(blob):
    return [operator("Tanh", "x", blob)]


@sharing
def reshaped_first(blob):
    return [operator("ExpandDims", blob, blob, dims=[0]), operator("Relu", blob, blob)]


@sharing
def bound_anew(blob):
    return [operator("Tanh", "x", "other"), operator("Alias", "other", blob), operator("Relu", blob, blob)]
