"""Where named arrays lie in one flat array."""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from devplace.tensors import Array

if TYPE_CHECKING:
    from devplace.tuning import Layout


class Packing:
    """The arrays follow each other in order. `shapes` are as the model stores them; tuning may ask for `layouts`."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], layouts: Mapping[str, "Layout"] | None = None) -> None:
        self.shapes, self.layouts = dict(shapes), dict(layouts or {})
        ends = list(accumulate(map(math.prod, shapes.values()), initial=0))
        self.slices = {name: slice(start, stop) for name, start, stop in zip(shapes, ends, ends[1:], strict=False)}
        self.size = ends[-1]

    def views(self, flat: Array) -> dict[str, Array]:
        """Each array, in its layout, as a contiguous view of `flat`."""
        return {name: flat[where].reshape(self._laid_out_shape(name)) for name, where in self.slices.items()}

    def pack(self, arrays: Mapping[str, Array]) -> Array:
        flat = np.empty(self.size, np.float32)
        for name, view in self.views(flat).items():
            view[...] = self.layouts[name].to_tuned(arrays[name]) if name in self.layouts else arrays[name]
        return flat

    def unpack(self, flat: Array) -> dict[str, Array]:
        """Copies of the arrays, as the model stores them."""
        return {
            name: (self.layouts[name].to_stored(view) if name in self.layouts else view).copy()
            for name, view in self.views(flat).items()
        }

    def repack(self, flat: Array, into: "Packing") -> Array:
        """A copy of `flat`, or of each of its rows, in another packing of the same arrays."""
        rows = [into.pack(self.unpack(row)) for row in flat.reshape(-1, self.size)]
        return rows[0] if flat.ndim == 1 else np.reshape(rows, flat.shape)

    def _laid_out_shape(self, name: str) -> tuple[int, ...]:
        shape = self.shapes[name]
        return tuple(shape[axis] for axis in self.layouts[name].axes) if name in self.layouts else shape
