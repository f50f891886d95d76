"""From samples and batches as other libraries give them to arrays by name."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from devplace.data.ragged import Ragged
from devplace.errors import DataError
from devplace.tensors import Array

_HOST = 1  # DLPack's number for it.


def as_array(name: str, given: Any) -> Array:
    """Of anything that NumPy or DLPack can read, with no copy where it is on the host."""
    try:
        if isinstance(given, np.ndarray) or not hasattr(given, "__dlpack__"):
            return np.asarray(given)
        return np.from_dlpack(given) if given.__dlpack_device__()[0] == _HOST else np.from_dlpack(given, device="cpu")
    except ValueError as error:
        raise DataError(f"{name!r} is not an array: its rows differ in length. Pad them to one shape.") from error
    except (BufferError, RuntimeError, TypeError) as error:
        raise DataError(f"cannot read {name!r}: {error}. Give a plain array or tensor of numbers.") from error


def named(item: Any, names: Sequence[str]) -> dict[str, Any]:
    """A sample's or a batch's parts by name. The parts of a tuple that are no dicts take `names` in order."""
    if isinstance(item, Mapping):
        return dict(item)
    parts = item if isinstance(item, tuple | list) else [item]
    found = {name: x for part in parts if isinstance(part, Mapping) for name, x in part.items()}
    free = [name for name in names if name not in found]
    for place, part in enumerate(part for part in parts if not isinstance(part, Mapping)):
        found[free[place] if place < len(free) else f"item{len(found)}"] = part
    return found


def numeric(parts: Mapping[str, Any]) -> dict[str, Array]:
    """The parts that are arrays of numbers. Texts, file names and the like stay behind."""
    arrays = {}
    for name, part in parts.items():
        try:
            array = as_array(name, part)
        except DataError:
            if isinstance(part, list | tuple):
                continue
            raise
        if array.dtype.kind in "biuf":
            arrays[name] = array
    return arrays


def collate(
    samples: Sequence[Mapping[str, Array]], padding: Mapping[str, float], ragged: Collection[str] = ()
) -> tuple[dict[str, Array], list[str]]:
    """One batch, in which shorter samples are filled up at their ends; and the columns where that was needed."""
    batch, padded = {}, []
    for name in samples[0]:
        arrays = [sample[name] for sample in samples if name in sample]
        shapes = {array.shape for array in arrays}
        if name in ragged and len(arrays) == len(samples) and len({x.shape[1:] for x in arrays if x.size}) < 2:
            batch[name] = Ragged.of_samples(arrays)
            continue
        if name in ragged or len(arrays) < len(samples) or len(set(map(len, shapes))) > 1:
            raise DataError(f"some samples lack {name!r}, or have it with another number of axes. Make them alike.")
        if len(shapes) == 1:
            batch[name] = np.stack(arrays)
            continue
        fill = padding.get(name, 0)
        dtype = np.result_type(*{array.dtype for array in arrays if array.size}, np.min_scalar_type(fill))
        batch[name] = np.full((len(arrays), *map(max, *shapes)), fill, dtype)
        for row, array in zip(batch[name], arrays, strict=True):
            row[tuple(map(slice, array.shape))] = array
        padded.append(name)
    return batch, padded
