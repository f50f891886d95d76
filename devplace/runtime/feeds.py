"""How a file of data is cut into the calls of a model."""

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from devplace.data import Dataset, ImageOptions, open_dataset, read_arrays
from devplace.data.dataset import column_for
from devplace.errors import DataError, DevplaceError, DevplaceWarning, FileError, UsageError
from devplace.files import PathLike
from devplace.runtime.variants import Variants
from devplace.tensors import Array, TensorSpec

Data = Dataset | Mapping[str, Array] | PathLike

_MOST_ROWS = 64
_BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class CallPlan:
    """Calls that cover the samples in order. Without a `batch_size`, there is one call on the arrays as they are."""

    samples: int
    batch_size: int | None
    read: Callable[[range], Any]
    is_arrays: bool = True
    images: ImageOptions | None = None

    @property
    def calls(self) -> int:
        return math.ceil(self.samples / self.batch_size) if self.batch_size else 1

    def rows(self, call: int) -> range:
        size = self.batch_size or self.samples
        return range(call * size, min((call + 1) * size, self.samples))


def plan_calls(variants: Variants, data: Data | None, batch_size: int | None, images: ImageOptions) -> CallPlan:
    """A model whose rows may depend on each other is given batches only where the caller or its inputs ask for them."""
    if data is None:
        if inputs := variants.main.program.inputs:
            raise UsageError(f"the model takes {', '.join(map(repr, inputs))}. Pass arrays or images with `data=`.")
        return CallPlan(1, None, lambda _: {})
    if isinstance(data, Dataset | Mapping) and images != ImageOptions():
        raise UsageError("`images=` applies to image files, and this data is read already. Leave it out.")
    if isinstance(data, Mapping):
        return _of_stored(variants, {name: np.asarray(x) for name, x in data.items()}, "the data", batch_size)
    if not isinstance(data, Dataset) and images == ImageOptions():
        try:
            stored = read_arrays(data)
        except FileError:
            pass  # Opening it as a dataset says what is wrong with it, if anything.
        else:
            return _of_stored(variants, stored, os.fspath(data), batch_size)
    inputs = variants.main.program.inputs
    if isinstance(data, Dataset):
        dataset = data.fit(inputs)
    else:
        images = variants.source.completed(images.over(variants.preprocessing().images))
        dataset = open_dataset(data, inputs=inputs, images=images)
    size = _fixed_batch(inputs) or (1 if variants.main.facts.row_dependence else _fitting(dataset))
    return replace(_in_batches(dataset, batch_size or size, inputs), is_arrays=False, images=dataset.images)


def _of_stored(variants: Variants, stored: Mapping[str, Array], path: str, batch_size: int | None) -> CallPlan:
    # Whatever else the file holds, such as labels that the net does not read, is never opened.
    if not variants.knows_inputs:
        return _of_arrays(
            variants, {name: stored[name] for name in stored if name in variants.readable}, path, batch_size
        )
    inputs = variants.main.program.inputs
    if path.lower().endswith(".npy") and len(inputs) == 1:
        stored = dict(zip(inputs, stored.values(), strict=False))
    arrays = {name: stored[column_for(name, stored, path)] for name in inputs}
    feed = _of_arrays(variants, arrays, path, batch_size)
    weights = {name: stored[name] for name in stored if name in variants.main.facts.weights and name not in inputs}
    return replace(feed, read=lambda rows: {**feed.read(rows), **weights})


def _of_arrays(variants: Variants, arrays: dict[str, Array], path: str, batch_size: int | None) -> CallPlan:
    lengths = {len(array) if array.ndim else 0 for array in arrays.values()}
    if batch_size is None and (len(lengths) != 1 or 0 in lengths):
        return CallPlan(1, None, lambda _: arrays)
    dataset = Dataset.of(arrays, path)
    if not len(dataset):
        raise DataError(f"{path} is empty: it has no samples. Save it again.")
    loaded = variants.main if variants.knows_inputs else None
    with contextlib.suppress(DevplaceError):  # The first real call says what is wrong.
        loaded = variants.admit(dataset.take(np.arange(1)), None)[0]
    inputs = loaded.program.inputs if loaded and variants.knows_inputs else {}
    if loaded and not loaded.facts.row_dependence:
        return _in_batches(dataset, batch_size or _fitting(dataset), inputs)
    if size := batch_size or _fixed_batch(inputs):
        return _in_batches(dataset, size, inputs)
    if loaded and len(dataset) > _MOST_ROWS:
        warnings.warn(
            f"all {len(dataset):,} samples go into one call, because {loaded.facts.row_dependence}. "
            "Pass `batch_size=` to run them in batches.",
            DevplaceWarning,
            stacklevel=2,
        )
    return CallPlan(len(dataset), None, lambda _: arrays)


def _in_batches(dataset: Dataset, size: int, inputs: Mapping[str, TensorSpec]) -> CallPlan:
    if (fixed := _fixed_batch(inputs)) and (size != fixed or len(dataset) % fixed):
        raise DataError(
            f"the model takes batches of exactly {fixed}, but {dataset.name} has {len(dataset):,} samples in batches "
            f"of {size}. Make that axis dynamic with `inputs=`, or export the model with a dynamic one."
        )
    return CallPlan(len(dataset), size, lambda rows: dataset.take(np.arange(rows.start, rows.stop)))


def _fixed_batch(inputs: Mapping[str, TensorSpec]) -> int | None:
    return next((spec.shape[0] for spec in inputs.values() if spec.shape and isinstance(spec.shape[0], int)), None)


def _fitting(dataset: Dataset) -> int:
    sample = sum(TensorSpec(spec.dtype, (spec.shape or ())[1:]).nbytes or 0 for spec in dataset.specs.values())
    return max(1, min(_MOST_ROWS, _BATCH_BYTES // max(sample, 1)))
