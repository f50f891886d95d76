"""The matrices of Winograd's convolution along one axis, forward and backward, for any stride."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from devplace.graph.windows import Window
from devplace.tensors import Array

# With infinity these make 8 points. More of them would cost too much precision in float32.
_FINITE_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)
_LARGEST_TILE = 4
# Transforming, packing and keeping one point of the kernel costs about as much as multiplying this many rows by it.
_KERNEL_COST_IN_ROWS = 100


@dataclass(frozen=True)
class Sweep:
    """Tile t of the result is `decode @ (transformed kernel * (encode @ source[t * step + offsets]))`."""

    offsets: Array
    step: int
    encode: Array
    decode: Array

    @property
    def tile(self) -> int:
        return len(self.decode)

    def positions(self, tiles: int) -> Array:
        return np.arange(tiles)[:, None] * self.step + self.offsets


@dataclass(frozen=True)
class Scheme:
    kernel: Array
    """Transforms the taps. Both sweeps use the same transformed kernel."""
    forward: Sweep
    backward: Sweep
    """From the gradient of the output to that of the input."""


def schemes_for(windows: Sequence[Window], size: Sequence[int], batch: int) -> list[Scheme]:
    """For each axis of a result of this size, with the tile that costs least."""

    def cost(schemes: Sequence[Scheme]) -> int:
        tiles = (math.ceil(length / scheme.forward.tile) for length, scheme in zip(size, schemes, strict=True))
        return math.prod(len(scheme.kernel) for scheme in schemes) * (math.prod(tiles) * batch + _KERNEL_COST_IN_ROWS)

    return list(min(itertools.product(*map(_candidates, windows)), key=cost))


def largest_tile(window: Window) -> int:
    """Less than 1 where the method does not apply."""
    longest_phase = math.ceil(window.taps / window.stride)
    return min(_LARGEST_TILE, len(_FINITE_POINTS) + 2 - longest_phase) if window.dilation == 1 else 0


@functools.cache
def _candidates(window: Window) -> list[Scheme]:
    return [_scheme(window, tile) for tile in range(1, largest_tile(window) + 1)]


def _scheme(window: Window, tile: int) -> Scheme:
    """A stride of s makes s phases: convolutions of stride 1, each of every s-th tap with every s-th pixel."""
    stride = window.stride
    phases = [np.arange(first, window.taps, stride) for first in range(min(stride, window.taps))]
    kernels, forward, backward = [], [], []
    for first, taps in enumerate(phases):
        encode, kernel, decode = _toom_cook(tile, len(taps))
        kernels.append(kernel @ np.eye(window.taps)[taps])
        reach = np.arange(len(encode))
        forward.append((reach * stride + first - window.before, encode, decode))
        # Backward is the same correlation read from the far end, over the input pixels that belong to this phase.
        pixels = np.arange((first - window.before) % stride, stride * tile, stride)[::-1]
        last_reader = (pixels[0] + window.before - first) // stride
        backward.append((last_reader - reach, encode, np.eye(stride * tile)[:, pixels] @ decode))
    return Scheme(np.vstack(kernels), _merged(forward, stride * tile), _merged(backward, tile))


def _merged(phases: list[tuple[Array, Array, Array]], step: int) -> Sweep:
    offsets = np.unique(np.concatenate([own for own, _, _ in phases]))
    encoders = [encode @ (own[:, None] == offsets) for own, encode, _ in phases]
    return Sweep(offsets, step, np.vstack(encoders), np.hstack([decode for _, _, decode in phases]))


def _toom_cook(tile: int, taps: int) -> tuple[Array, Array, Array]:
    """The transforms of the data, of the kernel and of the products: polynomial multiplication, transposed."""
    if taps == 1:
        return np.eye(tile), np.ones((tile, 1)), np.eye(tile)
    if tile == 1:
        return np.eye(taps), np.eye(taps), np.ones((1, taps))
    points = np.array(_FINITE_POINTS[: tile + taps - 2], np.float64)

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Lagrange's denominators go to the kernel, so the matrices that touch the data are exact in float32.
    others = [np.delete(points, index) for index in range(len(points))]
    numerators = [np.append(np.polynomial.polynomial.polyfromroots(roots), 0) for roots in others]
    denominators = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]
    encode = np.vstack([*numerators, np.polynomial.polynomial.polyfromroots(points)])
    return encode, evaluation(taps) / np.array([*denominators, 1])[:, None], evaluation(tile).T
