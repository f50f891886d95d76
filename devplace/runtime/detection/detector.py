"""`Detector`: from a photo to an R-CNN's inputs, and from its outputs back to the photo."""

import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from devplace.arguments import require, wrong_type
from devplace.data import ImageOptions
from devplace.data.decoding import ImageDecoder
from devplace.data.image_files import open_image
from devplace.data.images import ImageTransform
from devplace.errors import DataError, DevplaceWarning, FileError, UsageError
from devplace.files import PathLike
from devplace.runtime.class_names import Classes, read_class_names
from devplace.runtime.detection.detections import Detections
from devplace.runtime.detection.roles import check_roles, find_roles
from devplace.runtime.executor import Executor
from devplace.tensors import Array, TensorSpec

if TYPE_CHECKING:
    from PIL.Image import Image

# Detectron's and Detectron2's sizes for testing, and the coarsest stride of their feature pyramids.
_SHORTER_SIDE, _LONGER_SIDE, _STRIDE = 800, 1333, 32
# That of graph.metadata, whose package would import onnx.
_HEAD_KEY, _HEAD_VERSION = "devplace.detector", 1


class PreparedPhoto(NamedTuple):
    photo: "Image"
    size: tuple[int, int]
    """The width and height that it was resized to."""
    inputs: dict[str, Array]


def detector_inputs(executor: Executor) -> dict[str, TensorSpec]:
    """The image and `im_info`, in that order, if the model takes these and nothing else."""
    if not executor.variants.knows_inputs:
        # Detectron2's nets begin with a Cast, which takes any type.
        names = sorted(executor.variants.unknown_inputs, key=lambda name: name.endswith("im_info"))
        if len(names) != 2 or not names[1].endswith("im_info"):
            return {}
        stand_ins = {names[0]: np.zeros((1, 3, 1, 1), np.float32), names[1]: np.ones((1, 3), np.float32)}
        executor.variants.admit(stand_ins, None)
        return {name: executor.inputs[name] for name in names}
    inputs = executor.inputs
    images = [name for name, spec in inputs.items() if len(spec.shape or ()) == 4]
    infos = [name for name, spec in inputs.items() if (spec.shape or ())[1:] == (3,) or name.endswith("im_info")]
    return {name: inputs[name] for name in (images[0], infos[0])} if len(inputs) == 2 and images and infos else {}


class Detector:
    """Finds objects in photos with a model that takes an image and `im_info`, as Detectron's R-CNNs do.

    A photo is resized whole, and padded with zeros at the right and the bottom. `im_info` gets the resized height and
    width and a scale of 1, so that every net gives its boxes in the resized pixels, whether or not it divides by the
    scale itself. They are then mapped back to the photo.

    Args:
        executor: The model.
        images: `resize` is the shorter side, by default 800, and the longer one is at most 1333/800 of it. With a
            `size`, or a net that fixes one, the photo is fitted into that. The other options are as for a dataset.
        classes: The names of the classes, with or without the background: a list, a file of lines, or `coco`.
        roles: The output that holds the `boxes`, `scores`, `classes`, `masks`, `keypoints` or `heatmaps`, where shapes
            and names do not tell.

    Raises:
        UsageError: The model does not take such inputs, or `roles` names what it does not have.
    """

    def __init__(
        self,
        executor: Executor,
        *,
        images: ImageOptions | None = None,
        classes: Classes | None = None,
        roles: Mapping[str, str] | None = None,
    ) -> None:
        require("executor", executor, Executor, "a devplace.Executor")
        require("images", images, ImageOptions | None, "a devplace.data.ImageOptions")
        require("roles", roles, Mapping | None, "the names of outputs by their roles, in a dict")
        if not (inputs := detector_inputs(executor)):
            takes = ", ".join(f"{name!r} as {spec}" for name, spec in executor.inputs.items())
            raise UsageError(f"a detector takes an image and im_info, which is Nx3, but this model takes {takes}.")
        self._executor, self._given_roles = executor, dict(roles or {})
        check_roles(self._given_roles, executor.outputs)
        (self._image, self._spec), (self._info, _) = inputs.items()
        self._options = images or ImageOptions()
        self._decoder = ImageDecoder(self._options.background)
        self._names = _names_by_class(read_class_names(classes), executor.variants.main.facts.metadata)
        self.roles: dict[str, str] = dict(self._given_roles)
        """The output that was taken for each role, in the latest photo in which anything was found."""
        self.images: ImageOptions | None = None
        """How the latest photo was prepared, with every default settled."""

    def detect(self, photo: "PathLike | Image") -> Detections:
        """Run the model on one photo.

        Args:
            photo: An image file, or a Pillow image.

        Returns:
            The objects, in the photo's own pixels.

        Raises:
            DataError: The photo cannot be read, or it is not clear which output has which role.
            RunError: The model fails on it.
        """
        return self.run(self.prepare(photo))

    def prepare(self, photo: "PathLike | Image") -> PreparedPhoto:
        """Internal to devplace: the first half of `detect`, which another thread may do ahead."""
        from PIL import Image

        if isinstance(photo, str | os.PathLike):
            photo = open_image(Path(photo), self._decoder)
        elif not isinstance(photo, Image.Image):
            raise wrong_type("photo", photo, "the path of an image, or a Pillow image")
        spec = self._spec
        # With a stand-in of one pixel, only a size that was given or that the net fixes comes back larger.
        limits = ImageTransform(replace(self._options, resize=None), spec, Image.new("L", (1, 1))).options.size
        assert limits is not None
        shorter = self._options.resize or (None if min(limits) > 1 else _SHORTER_SIDE)
        zooms = [limit / side for limit, side in zip(limits, photo.size[::-1], strict=True) if limit > 1]
        if shorter:
            zooms += [shorter / min(photo.size), shorter * _LONGER_SIDE / _SHORTER_SIDE / max(photo.size)]
        width, height = (max(1, round(side * min(zooms))) for side in photo.size)
        rows, columns = (
            limit if limit > 1 else -(-side // _STRIDE) * _STRIDE
            for limit, side in zip(limits, (height, width), strict=True)
        )
        transform = ImageTransform(replace(self._options, size=(rows, columns), resize=None), spec, photo)
        self.images = replace(transform.options, resize=min(width, height))
        pixels = np.zeros((1, *transform.sample_shape), np.float32)
        transform.normalize(photo.convert("RGB").resize((width, height), Image.Resampling.BILINEAR), pixels[0])
        inputs = {self._image: pixels, self._info: np.array([[height, width, 1]], np.float32)}
        return PreparedPhoto(photo, (width, height), inputs)

    def run(self, prepared: PreparedPhoto) -> Detections:
        """Internal to devplace: the second half of `detect`."""
        outputs = self._executor.run(prepared.inputs)
        roles = find_roles(outputs, self._given_roles)
        if not len(outputs[roles["boxes"]]):
            # A net that skips its mask head leaves a dummy there.
            outputs = {name: x if x.ndim else np.empty(0, x.dtype) for name, x in outputs.items()}
            boxes, nothing = outputs[roles["boxes"]], np.empty(0, np.float32)
            return Detections(prepared.photo, boxes, nothing, nothing.astype(np.int64), (), None, None, outputs)
        self.roles = roles
        zoom = (np.array(prepared.photo.size) / prepared.size).astype(np.float32)
        outputs[roles["boxes"]][:, :4] *= np.tile(zoom, 2)
        if "keypoints" in roles:
            outputs[roles["keypoints"]][:, :2] *= zoom[:, None]
        order = np.argsort(-outputs[roles["scores"]], kind="stable")
        found = {role: outputs[name][order] for role, name in roles.items()}
        classes = found["classes"].astype(np.int64)
        names = tuple(self._names.get(number) or str(number) for number in classes.tolist())
        masks = _own_masks(found["masks"], classes, roles["masks"]) if "masks" in found else None
        keypoints = _keypoints(found)
        return Detections(prepared.photo, found["boxes"], found["scores"], classes, names, masks, keypoints, outputs)


def _names_by_class(names: tuple[str, ...], metadata: Mapping[str, str]) -> dict[int, str]:
    """A list of the objects alone starts at the net's first object class; one with the background too starts at 0."""
    try:
        head: Any = json.loads(metadata.get(_HEAD_KEY, "null"))
        if "version" in head and head["version"] > _HEAD_VERSION:
            raise FileError(
                f"the model describes its classes in version {head['version']}, but this reads {_HEAD_VERSION}. "
                "Upgrade devplace."
            )
        count, first = int(head["classes"]), int(head["first_class"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        problem = "the model does not say whether its class 0 is the background"
    else:
        if len(names) == count:
            return dict(enumerate(names, first))
        if len(names) == count + 1 and (first or "background" not in names[0].lower()):
            return dict(enumerate(names))
        if len(names) == count + 1:
            return dict(enumerate(names[1:]))
        problem = f"the model has {count} classes and the background"
    if names:
        message = f"`classes=` gives {len(names)} names, but {problem}. The first is taken for class 0: check that."
        warnings.warn(message, DevplaceWarning, stacklevel=3)
    return dict(enumerate(names))


def _own_masks(masks: Array, classes: Array, name: str) -> Array:
    """A mask head gives a mask for every class, or one for all."""
    if masks.shape[1] == 1:
        return masks[:, 0]
    if classes.max() >= masks.shape[1]:
        raise DataError(f"{name!r} has masks for {masks.shape[1]} classes, but one is {classes.max()}. Check `roles=`.")
    return masks[np.arange(len(masks)), classes]


def _keypoints(found: Mapping[str, Array]) -> Array | None:
    """From HeatmapMaxKeypoint's rows, or else from the centre of each heat map's highest cell."""
    if "keypoints" in found:
        return found["keypoints"][:, :3].transpose(0, 2, 1)
    if "heatmaps" not in found or found["boxes"].shape[1] != 4:
        return None
    count, points, side, _ = found["heatmaps"].shape
    cells = found["heatmaps"].reshape(count, points, -1)
    within = (np.stack(np.divmod(cells.argmax(2), side)[::-1], axis=2) + 0.5) / side
    low, high = found["boxes"][:, None, :2], found["boxes"][:, None, 2:]
    return np.dstack([low + within * (high - low), cells.max(2)]).astype(np.float32)
