"""Winograd's convolution as a Scan over a few tiles at a time.

Its intermediate values are twice the size of the image or more. Taken a few tiles at a time they stay in the cache,
and none is kept for the backward pass, which is one more such Scan.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import onnx_ir as ir

from devplace.graph import Size, Value
from devplace.graph.derivatives import Gradients, Step, attach_rule
from devplace.graph.nodes import values_read
from devplace.graph.windows import Window
from devplace.tensors import Array, TensorSpec
from devplace.tuning.images import OUTSIDE, Image, Layer, compacted, mix_pixels, rows_at, take_rows
from devplace.tuning.winograd import Scheme, Sweep, schemes_for

_FEWEST_ROWS = 64
_LARGEST_JOINT_TRANSFORM = 16 * 36
_FEWEST_VALUES_PER_POINT = 1024


@dataclass(frozen=True)
class Tiling:
    """Tiles that cover a result, in turns of `group` tiles. Within a turn, the tile is the fastest axis."""

    down: Sweep
    across: Sweep
    size: tuple[int, ...]
    wanted_group: float

    @property
    def grid(self) -> tuple[int, int]:
        return math.ceil(self.size[0] / self.down.tile), math.ceil(self.size[1] / self.across.tile)

    @functools.cached_property
    def group(self) -> int:
        tiles = math.prod(self.grid)
        divisors = (count for count in range(1, tiles + 1) if tiles % count == 0)
        return min(divisors, key=lambda count: abs(math.log(count / self.wanted_group)))

    def source_rows(self, rows: Array) -> Array:
        """The rows of the source that each turn reads."""
        return self._by_turn(rows_at(rows, self.down.positions(self.grid[0]), self.across.positions(self.grid[1])))

    def result_rows(self, rows: Array) -> Array:
        """The rows, in an image of the result's size, of what each turn writes. Tiles may reach OUTSIDE."""
        sweeps = zip(self.grid, (self.down, self.across), strict=True)
        return self._by_turn(rows_at(rows, *(np.arange(n * sweep.tile).reshape(n, -1) for n, sweep in sweeps)))

    @property
    def rows(self) -> Array:
        """Those of the finished image."""
        return compacted(self._written_rows)

    def padded_image(self, turns: Value, batch: Size, channels: Size) -> Image:
        """The stacked results of the turns, with rows that belong to no pixel where tiles reach outside."""
        pixels = math.prod(self.grid) * self.down.tile * self.across.tile
        return Image(turns.reshape([pixels, batch, channels]), self._written_rows)

    @functools.cached_property
    def _written_rows(self) -> Array:
        pixels = self.result_rows(np.arange(math.prod(self.size)).reshape(self.size)).ravel()
        return np.argsort(pixels)[np.count_nonzero(pixels == OUTSIDE) :].reshape(self.size)

    def _by_turn(self, by_tile: Array) -> Array:
        return by_tile.reshape(-1, self.group, *by_tile.shape[2:]).transpose(0, 2, 3, 1)


def likely_rows(layer: Layer, channels: int) -> Array:
    """The order of pixels that a 3x3 convolution gives. Layers that can choose take it, which spares reordering."""
    down, across = schemes_for([Window(3, 1, 1, 1, 1)] * 2, layer.size, layer.batch)
    return Tiling(down.forward, across.forward, layer.size, _wanted_group(layer, channels)).rows


def convolve(layer: Layer, x: Image, kernel: Value, down: Scheme, across: Scheme, *, depthwise: bool) -> Image:
    """`kernel` is transformed already, and shaped [points, inputs, outputs], with one input where it is depthwise."""
    outputs = cast(int, kernel.shape[2])
    forward = Tiling(down.forward, across.forward, layer.size, _wanted_group(layer, outputs, depthwise))
    backward = Tiling(down.backward, across.backward, x.rows.shape, _wanted_group(layer, x.channels, depthwise))
    reader = _Reader(x, forward)

    def turn(*slices: Value) -> list[Value]:
        encoded = reader.encode(*slices)
        products = encoded * kernel if depthwise else encoded @ kernel
        return [_transform(products, down.forward.decode, across.forward.decode)]

    [turns] = _scan(turn, reader.sequences)
    # The Scan reads both from the outer graph, after the constants that it runs over.
    places = [values_read(cast(ir.Node, turns.ir.producer())).index(value.ir) for value in (x.value, kernel)]
    attach_rule(turns, _Backward(forward, backward, x.rows, places, depthwise))
    return Image(forward.padded_image(turns, x.value.dim(1), outputs).arranged(forward.rows), forward.rows)


@dataclass(frozen=True)
class _Backward:
    """The rule of the forward Scan. Reversing that node by node would scatter into the whole image at each turn."""

    forward: Tiling
    backward: Tiling
    input_rows: Array
    places: Sequence[int]
    depthwise: bool

    def __call__(self, step: Step, *inputs: Value, **attributes: object) -> Gradients:
        x, kernel = (inputs[place] for place in self.places)
        needs_x, needs_kernel = (step.needed[place] for place in self.places)
        reader = _Reader(self.forward.padded_image(step.dy, x.dim(1), kernel.dim(2)), self.backward)
        wanted = self.backward.result_rows(self.input_rows)
        tiles = take_rows(x, wanted.reshape(len(wanted), -1))
        running = [step.g.full(kernel.dims, 0, kernel.dtype)] if needs_kernel and len(wanted) > 1 else []
        # Many turns share one transposed copy. A lone one does without: ONNX Runtime folds that into its product.
        shared = kernel.transpose(0, 2, 1) if len(wanted) > 1 else None
        down, across = self.backward.down.decode, self.backward.across.decode

        def turn(*slices: Value) -> list[Value]:
            totals, (tile, *rest) = slices[: len(running)], slices[len(running) :]
            dy, results = reader.encode(*rest), []
            if needs_kernel:
                results.append(step.g.op("Sum", *totals, self._of_kernel(tile, dy)))
            if needs_x:
                turned = kernel.transpose(0, 2, 1) if shared is None else shared
                products = dy * kernel if self.depthwise else dy @ turned
                results.append(_transform(products, down, across))
            return results

        results = _scan(turn, [tiles, *reader.sequences], running)
        gradients: list[Value | None] = [None] * len(inputs)
        if needs_x:
            gradients[self.places[0]] = self.backward.padded_image(results[-1], *x.dims[1:]).arranged(self.input_rows)
        if needs_kernel:
            gradients[self.places[1]] = results[0].reshape_like(kernel)
        return gradients

    def _of_kernel(self, tile: Value, dy: Value) -> Value:
        """One turn's share of the transformed kernel's gradient, from the input's tile and the transformed `dy`."""
        down, across = self.backward.down.decode.T, self.backward.across.decode.T
        if self.depthwise:
            return (_transform(tile, down, across).reshape_like(dy) * dy).sum([1], keepdims=True)
        # Transposed before the transform, while it is small.
        channels = tile.dim(2)
        tile = tile.reshape([down.shape[1] * across.shape[1], -1, channels]).transpose(0, 2, 1)
        return _transform(tile, down, across).reshape([dy.dim(0), channels, -1]) @ dy


class _Reader:
    """Gathers and transforms the windows of one turn. `sequences` holds what each turn needs to know for that."""

    def __init__(self, source: Image, tiling: Tiling) -> None:
        self._source, self._tiling = source.value, tiling
        rows = tiling.source_rows(source.rows)
        inside = rows != OUTSIDE
        arrays = [np.where(inside, rows, rows.max((1, 2, 3), keepdims=True)).reshape(len(rows), -1)]
        if tiling.group == 1:
            # Padding costs nothing: a lone tile has transforms of its own, which ignore what is outside.
            arrays.append(tiling.down.encode * inside.any((2, 3))[:, None])
            arrays.append(tiling.across.encode * inside.any((1, 3))[:, None])
        elif not inside.all():
            arrays.append(inside.reshape(len(rows), -1, 1, 1))
        g, dtype = source.value.g, source.value.dtype
        self.sequences = [g.constant(array, dtype if at else np.int64) for at, array in enumerate(arrays)]

    def encode(self, rows: Value, *padding: Value) -> Value:
        """Shaped [points, tiles x batch, channels]."""
        windows, down, across = self._source.gather(rows), self._tiling.down.encode, self._tiling.across.encode
        if self._tiling.group == 1:
            encoded = mix_pixels(windows, *padding)
        else:
            encoded = _transform(functools.reduce(operator.mul, padding, windows), down, across)
        return encoded.reshape([len(down) * len(across), -1, self._source.dim(2)])


def _transform(x: Value, down: Array, across: Array) -> Value:
    """Multiply along both axes of a tile. A small tile takes one product, which is cheaper than two passes."""
    if down.size * across.size > _LARGEST_JOINT_TRANSFORM:
        return mix_pixels(x, down, across)
    joint = x.g.constant(np.kron(down, across), x.dtype)
    return joint @ x.reshape([joint.dim(1), -1])


def _scan(body: Callable[..., list[Value]], sequences: Sequence[Value], states: Sequence[Value] = ()) -> list[Value]:
    """`body(*states, *slices)` gives the new states, then the values to stack."""
    g, turns = sequences[0].g, sequences[0].shape[0]
    with g.subgraph("tiles") as graph:
        carried = [g.input("total", state.dtype, state.shape) for state in states]
        slices = [g.input("turn", sequence.dtype, sequence.shape[1:]) for sequence in sequences]
        results = [g.output("", result) for result in body(*carried, *slices)]
    specs = [
        TensorSpec(result.dtype, result.shape if at < len(states) else (turns, *result.shape))
        for at, result in enumerate(results)
    ]
    attributes = [ir.AttrGraph("body", graph), ir.AttrInt64("num_scan_inputs", len(sequences))]
    return g.node("Scan", [*states, *sequences], attributes, specs)


def _wanted_group(layer: Layer, channels: int, depthwise: bool = False) -> float:
    """Enough tiles that a turn outweighs its fixed costs, and each product the packing of its kernel."""
    rows = max(_FEWEST_VALUES_PER_POINT / channels, 1 if depthwise else max(_FEWEST_ROWS, channels))
    return rows * layer.threads / layer.batch
