"""The packed-BGRA ends of style-transfer nets."""

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.layout import per_channel
from devplace.export.rules import rule
from devplace.graph import Value

_COLOURS = 3
_OPAQUE = 255


@rule("PackedInt8BGRANHWCToNCHWCStylizerPreprocess", ignores=["noise_size"], note="leaves the noise out")
def unpack_pixels(op: OpContext, pixels: Value, mean: Value, *, noise_std: float = 10.0) -> Value:
    if noise_std:
        op.warn(f"its random noise (noise_std={noise_std:g}) is left out, so flat areas may get less texture.")
    if pixels.dtype != np.uint8:
        raise op.error(f"its pixels are {pixels.spec}, but must be uint8. Give the type with `inputs=`.")
    op.g.refine(pixels, [None, None, None, _COLOURS + 1])
    planes = pixels.slice(3, 0, _COLOURS).move_axis(3, 1).cast(np.float32)
    return planes - per_channel(mean, planes, 1)


@rule("BRGNCHWCToPackedInt8BGRAStylizerDeprocess")
def pack_pixels(op: OpContext, planes: Value, mean: Value) -> Value:
    g = op.g
    g.refine(planes, [None, _COLOURS, None, None])
    colours = g.op("Clip", planes + per_channel(mean, planes, 1), 0, 255).cast(np.uint8).move_axis(1, 3)
    return g.op("Pad", colours, [0] * 7 + [1], _OPAQUE)
