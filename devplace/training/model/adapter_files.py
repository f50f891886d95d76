"""LoRA adapters without their model: an .npz with a JSON header. docs/trained-models.md describes the format."""

import json
import warnings
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from devplace.data import read_arrays
from devplace.errors import DevplaceWarning, FileError
from devplace.files import array_chunks, atomic_write
from devplace.tensors import Array
from devplace.training.model.source import ADAPTERS
from devplace.training.model.stored import Adapter, StoredModel, tensors_of
from devplace.training.passes.adapters import linear_layers

FORMAT, VERSION = "devplace adapters", 1


def write_adapters(
    path: Path,
    base: StoredModel,
    weights: Mapping[str, Array],
    adapters: Mapping[str, Adapter],
    notes: Mapping[str, str],
) -> None:
    scales = {name: adapter.scale for name, adapter in adapters.items()}
    header = {"format": FORMAT, "version": VERSION, "scales": scales, "base": _checksum(base, adapters)}
    arrays = {f"weights/{name}": array for name, array in weights.items()}
    for name, adapter in adapters.items():
        arrays |= {f"lora_A/{name}": adapter.down, f"lora_B/{name}": adapter.up}
    text = json.dumps({**header, "metadata": dict(notes)})
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, header=np.frombuffer(text.encode(), np.uint8), **arrays)


def with_adapters(base: StoredModel, path: Path) -> ir.Model:
    """`base` with what the file at `path` holds."""
    arrays = read_arrays(path)
    try:
        header = json.loads(arrays["header"].tobytes())
        if header["format"] != FORMAT:
            raise ValueError("it is another kind of file")
        if header["version"] > VERSION:
            raise FileError(
                f"{path} has adapter format {header['version']}, and this devplace reads up to {VERSION}. "
                "Upgrade devplace."
            )
        adapters = {
            name: Adapter(_floats(arrays[f"lora_A/{name}"]), _floats(arrays[f"lora_B/{name}"]), float(scale))
            for name, scale in header["scales"].items()
        }
        weights = {key[len("weights/") :]: _floats(arrays[key]) for key in arrays if key.startswith("weights/")}
        notes, checksum = {str(key): str(text) for key, text in header["metadata"].items()}, header["base"]
        json.dumps(notes, ensure_ascii=False).encode()  # ONNX holds only valid text.
        if not all(np.isfinite(part).all() for each in (*adapters.values(), weights.values()) for part in each):
            raise ValueError("it holds values that are not finite")
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise FileError(f"{path} is damaged, or does not hold adapters ({error}). Give a run's {ADAPTERS}.") from error
    tensors, layers = tensors_of(base.model), linear_layers(base.model.graph)
    misfits = [name for name, array in weights.items() if name not in base or base[name].shape != array.shape]
    for name, (down, up, _) in adapters.items():
        uses = layers.get(tensors[name], []) if name in tensors else []
        if not uses or down.shape[1:] != (uses[0].inputs,) or up.shape != (uses[0].outputs, *down.shape[:1]):
            misfits.append(name)
    if misfits:
        raise FileError(
            f"{path} belongs to another model: this one has no {misfits[0]!r} of that shape. Give the model that the "
            "run started from."
        )
    if checksum != _checksum(base, adapters):
        message = f"{path} was trained beside other weights than this model has, so the result will differ."
        warnings.warn(message, DevplaceWarning, stacklevel=2)
    model = base.with_weights(weights, adapters)
    model.metadata_props.update(notes)
    return model


def _floats(array: Array) -> Array:
    return array.astype(np.float32, casting="same_kind", copy=False)


def _checksum(base: StoredModel, names: Iterable[str]) -> str:
    total = 0
    for name in sorted(names):
        for chunk in array_chunks(base[name]):
            total = zlib.crc32(chunk.view(np.uint8).data, total)
    return f"{total:08x}"
