"""The operators whose inputs after the first are weights."""

from devplace.net.ops import Net

LAYERS = frozenset(
    "Conv Conv1D Conv2D Conv3D ConvFusion ConvRelu ConvTranspose FC FCTransposed FbFCPacked SpatialBN AffineChannel "
    "InstanceNorm GroupNorm PRelu Int8Conv Int8ConvRelu Int8ConvTranspose Int8FC".split()
)


def layer_weights(net: Net) -> dict[str, None]:
    """The blobs that are read where only a weight makes sense, in order."""
    # A fused convolution's fourth input is the tensor that it adds.
    return {
        blob: None
        for op in net.walk()
        if op.type in LAYERS
        for blob in op.inputs[1 : 3 if op.type == "ConvFusion" else None]
    }
