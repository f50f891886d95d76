"""Winograd's convolution of a small image, all at once. Its gradients come from the ordinary rules.

One banded matrix for each axis does the padding, the tiling and the transform together. Its cost grows with the
image's side, which is why larger images go by `tiles`.
"""

import math

import numpy as np

from devplace.graph import Value
from devplace.tensors import Array
from devplace.tuning.images import Image, compacted, mix_pixels, take_rows
from devplace.tuning.winograd import Sweep


def convolve(x: Image, kernel: Value, down: Sweep, across: Sweep, size: tuple[int, int]) -> Image:
    """`kernel` is transformed already, and shaped [points, inputs, outputs]."""
    # The matrices absorb any order of the lines, and any order of the columns that all lines share.
    lines, columns = compacted(x.rows[:, 0]), compacted(x.rows[0])
    pixels = x.arranged(lines[:, None] * len(columns) + columns)
    tiles = math.ceil(size[0] / down.tile), math.ceil(size[1] / across.tile)
    encoded = mix_pixels(pixels, _band(down, tiles[0], lines), _band(across, tiles[1], columns))

    points, batch = (len(down.encode), len(across.encode)), x.value.dim(1)
    encoded = encoded.reshape([points[0], tiles[0], points[1], -1, x.channels])
    products = encoded @ kernel.reshape([points[0], 1, points[1], *kernel.dims[1:]])
    decoded = mix_pixels(products, down.decode, across.decode, between=tiles[0])
    decoded = decoded.reshape([tiles[0] * down.tile * tiles[1] * across.tile, batch, kernel.dim(2)])
    written = _written_rows(down, across, size)
    return Image(take_rows(decoded, np.sort(written, axis=None)), compacted(written))


def _written_rows(down: Sweep, across: Sweep, size: tuple[int, int]) -> Array:
    """Along each axis, the first pixels of all tiles come first, then all second ones, and so on."""
    lines, columns = (
        np.arange(sweep.tile * math.ceil(length / sweep.tile)).reshape(sweep.tile, -1).T.ravel()
        for sweep, length in zip((down, across), size, strict=True)
    )
    return np.add.outer(lines[: size[0]] * len(columns), columns[: size[1]])


def _band(sweep: Sweep, tiles: int, places: Array) -> Array:
    """Shaped [points x tiles, length], for an axis whose coordinates lie at these places."""
    reads = sweep.positions(tiles)[:, :, None] == np.argsort(places)
    band: Array = np.einsum("po,tol->ptl", sweep.encode, reads)
    return band.reshape(-1, len(places))
