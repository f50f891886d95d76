"""The packed-BGRA ends of style-transfer nets."""

import numpy as np

from cases import cases, single


@cases("PackedInt8BGRANHWCToNCHWCStylizerPreprocess")
def unpack(draw, op_type):
    pixels = draw.integers([*draw.ints(3, 1, 4), 4], 0, 255, np.uint8)
    # Caffe2's generator wants some deviation, and this much vanishes in float32.
    return single(op_type, [pixels, draw.floats([3], 90, 130)], noise_std=1e-20, noise_size=draw.maybe(7))


@cases("BRGNCHWCToPackedInt8BGRAStylizerDeprocess")
def pack(draw, op_type):
    planes = draw.floats([draw.int(1, 2), 3, *draw.ints(2, 1, 4)], -200, 200)
    return single(op_type, [planes, draw.floats(draw.pick([3], [1, 3]), 90, 130)])
