"""What a trained model remembers of its data, as entries of its ONNX metadata."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import NamedTuple

from devplace.data.dataset import Dataset
from devplace.data.images import ImageOptions
from devplace.errors import FileError, UsageError

KEY = "devplace.preprocessing"
FORMAT_VERSION = 1


class Preprocessing(NamedTuple):
    images: ImageOptions = ImageOptions()
    classes: tuple[str, ...] = ()


def model_metadata(dataset: Dataset) -> dict[str, str]:
    """What a model that was trained on `dataset` should remember, so that it can be run on an image with no options.

    Args:
        dataset: The training data.

    Returns:
        Entries for the ONNX model's `metadata_props`, which hold the dataset's `images` and `classes`. There are none
        if it has neither.
    """
    if dataset.images is None and not dataset.classes:
        return {}
    images = None if dataset.images is None else asdict(dataset.images)
    return {KEY: json.dumps({"version": FORMAT_VERSION, "images": images, "classes": dataset.classes})}


def read_preprocessing(metadata: Mapping[str, str], model: str) -> Preprocessing:
    """What `model_metadata` wrote; nothing for a model that has no such entry."""
    if KEY not in metadata:
        return Preprocessing()
    try:
        entry = json.loads(metadata[KEY])
        if entry["version"] != FORMAT_VERSION:
            raise FileError(
                f"{model} describes its preprocessing in version {entry['version']!r}, but this reads "
                f"{FORMAT_VERSION}. Upgrade devplace."
            )
        images = {name: tuple(x) if isinstance(x, list) else x for name, x in (entry["images"] or {}).items()}
        if not isinstance(entry["classes"], list) or not all(isinstance(name, str) for name in entry["classes"]):
            raise TypeError("the classes are not a list of names")
        return Preprocessing(ImageOptions(**images), tuple(entry["classes"]))  # type: ignore[arg-type]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, UsageError) as error:
        raise FileError(f"the metadata entry {KEY!r} of {model} is damaged ({error}). Correct or remove it.") from error
