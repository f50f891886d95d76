"""Many named arrays in one flat array."""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from devplace.tensors import Array
from devplace.tuning import Layout


def gradient_of(name: str) -> str:
    """The output of a training graph that holds a parameter's gradient."""
    return f"training/gradient of {name}"


class Packing:
    """Where named arrays lie in one flat array. `shapes` are as the model stores them; a graph may want `layouts`.

    Each begins at a multiple of `alignment`, with zeros between them.
    """

    def __init__(
        self, shapes: Mapping[str, Any], layouts: Mapping[str, Layout] | None = None, alignment: int = 1
    ) -> None:
        self.shapes, self.layouts = {name: list(shape) for name, shape in shapes.items()}, dict(layouts or {})
        sizes = [math.prod(shape) for shape in shapes.values()]
        *starts, self.size = accumulate((size + -size % alignment for size in sizes), initial=0)
        self.slices = {name: slice(at, at + size) for name, at, size in zip(shapes, starts, sizes, strict=True)}

    def axes(self, name: str) -> tuple[int, ...]:
        return self.layouts[name].axes if name in self.layouts else tuple(range(len(self.shapes[name])))

    def views(self, flat: Array) -> dict[str, Array]:
        """Each array in its layout, contiguous."""
        shapes = {name: [shape[axis] for axis in self.axes(name)] for name, shape in self.shapes.items()}
        return {name: flat[where].reshape(shapes[name]) for name, where in self.slices.items()}

    def as_stored(self, flat: Array) -> dict[str, Array]:
        """Views with the model's order of axes."""
        return {name: view.transpose(np.argsort(self.axes(name)).tolist()) for name, view in self.views(flat).items()}

    def pack(self, arrays: Mapping[str, Array]) -> Array:
        flat = np.zeros(self.size, np.float32)
        for name, view in self.as_stored(flat).items():
            view[...] = arrays[name]
        return flat
