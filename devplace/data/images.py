"""Turning pictures into a net's input: size, channel order, mean and scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from devplace.data.augmentation import LONGEST_SIDE, Draw
from devplace.errors import DataError, UsageError
from devplace.net import Net, Op
from devplace.tensors import Array, TensorSpec

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class ImageOptions:
    """An image is resized, cut to its centre, and becomes `(pixel - mean) * scale`, for pixels from 0 to 255.

    Raises:
        UsageError: An option has a value that no image can have.
    """

    size: tuple[int, int] | None = None
    """Height and width. By default the net's, or else the first image's."""
    channel_order: Literal["bgr", "rgb", "gray"] | None = None
    """By default BGR, as in Caffe2, or gray for a net that takes one channel."""
    mean: float | Sequence[float] | None = None
    """One value, or one for each channel in `channel_order`. By default 0."""
    scale: float | Sequence[float] | None = None
    """Likewise. By default 1."""
    resize: int | None = None
    """The length of the shorter side before the cut. By default the image just covers `size`."""
    layout: Literal["NCHW", "NHWC"] | None = None
    """By default what the shape of the net's input shows, or else NCHW."""
    background: int | None = None
    """The gray, from 0 to 255, over which transparent pixels are laid. By default white, with a warning."""
    min_size: int | None = None
    """Where `resize` is not set: a shorter side below this is enlarged to it, and larger images stay as they are."""
    warp: bool | None = None
    """Whether both sides are resized to that length, which distorts the image. By default not."""

    def __post_init__(self) -> None:
        if self.channel_order not in (None, "bgr", "rgb", "gray"):
            raise UsageError(f"there is no channel order {self.channel_order!r}. Choose bgr, rgb or gray.")
        if self.layout not in (None, "NCHW", "NHWC"):
            raise UsageError(f"there is no image layout {self.layout!r}. Choose NCHW or NHWC.")
        if self.size is not None and (np.shape(self.size) != (2,) or not all(map(_is_side, self.size))):
            raise UsageError(f"the image size {self.size!r} is not a height and a width from 1 to {LONGEST_SIDE}.")
        for side in (self.resize, self.min_size):
            if side is not None and not _is_side(side):
                raise UsageError(f"cannot resize images to {side!r}. Give a length from 1 to {LONGEST_SIDE}.")
        if self.background is not None and not (isinstance(self.background, int) and 0 <= self.background <= 255):
            raise UsageError(f"`background=` is {self.background!r}. Give a gray from 0, for black, to 255, for white.")
        for name, values in (("mean", self.mean), ("scale", self.scale)):
            numbers = np.asarray(0 if values is None else values)
            if numbers.dtype.kind not in "iuf" or numbers.size not in (1, 3) or not np.isfinite(numbers).all():
                raise UsageError(f"the image {name} is {values!r}. Give one number, or one for each channel.")

    def completed_by(self, net: Net) -> "ImageOptions":
        """These options, with those left unset taken from a net's ImageInput operator.

        Args:
            net: A Caffe2 net. One without that operator changes nothing.

        Returns:
            New options.
        """
        if (reader := image_input(net)) is None:
            return self
        args = reader.args
        crop, shorter = args.get("crop"), args.get("scale", -1)
        least = args.get("minsize", -1) if -1 in (sides := args.get("random_scale", [-1])) else sides[0]
        with np.errstate(divide="ignore"):
            scale = np.reciprocal(np.array(args.get("std_per_channel") or args.get("std", 1), float)).tolist()
        own = ImageOptions(
            size=None if crop is None else (crop, crop),
            channel_order="bgr" if args.get("color", 1) else "gray",
            mean=args.get("mean_per_channel") or args.get("mean", 0),
            scale=scale,
            resize=shorter if shorter != -1 else None,
            layout="NCHW" if args.get("use_gpu_transform") else "NHWC",
            min_size=least if least != -1 else None,
            warp=bool(args.get("warp")) or None,
        )
        return self.over(own)

    def over(self, defaults: "ImageOptions") -> "ImageOptions":
        """These options, with those left unset taken from others.

        Args:
            defaults: Where unset options come from.

        Returns:
            New options.
        """
        chosen: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(defaults, **{name: value for name, value in chosen.items() if value is not None})


def image_input(net: Net) -> Op | None:
    return next((op for op in net.ops if op.type == "ImageInput"), None)


def _is_side(length: object) -> bool:
    return isinstance(length, int | np.integer) and 1 <= int(length) <= LONGEST_SIDE


def image_of_pixels(pixels: Array) -> "Image":
    """The picture in a database's raw bytes, which are gray or BGR, with the channels last or first."""
    from PIL import Image

    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype != np.uint8 or not pixels.size or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)):
        raise ValueError(f"it holds {TensorSpec.of(pixels)}, and image options apply only to the bytes of an image")
    is_gray = pixels.shape[2:] != (3,)
    return Image.fromarray(np.ascontiguousarray(pixels.reshape(pixels.shape[:2]) if is_gray else pixels[..., ::-1]))


class ImageTransform:
    """`ImageOptions` with every default settled, from the net's input and from the first image."""

    def __init__(self, options: ImageOptions, wanted: TensorSpec | None, first: "Image") -> None:
        shape = wanted.shape if wanted and wanted.shape and len(wanted.shape) == 4 else (None,) * 4
        looks_channels_last = shape[3] in (1, 3) and shape[1] not in (1, 3)
        self._channels_last = options.layout == "NHWC" if options.layout else looks_channels_last
        channels, height, width = (shape[3], *shape[1:3]) if self._channels_last else shape[1:]
        self._order = options.channel_order or ("gray" if channels == 1 else "bgr")
        self._height, self._width = options.size or (
            height if isinstance(height, int) else first.height,
            width if isinstance(width, int) else first.width,
        )
        self._resize = options.resize or options.min_size
        count = 1 if self._order == "gray" else 3
        self._mean = np.array(0 if options.mean is None else options.mean, np.float32).reshape(-1, 1, 1)
        self._scale = np.array(1 if options.scale is None else options.scale, np.float32).reshape(-1, 1, 1)
        if max(len(self._mean), len(self._scale)) > count:
            raise DataError("the images are read as gray, with one channel. Give one mean and one scale.")
        if self._resize and self._resize < min(self._height, self._width):
            raise DataError(
                f"images resized to {self._resize} are too small to cut {self._height}x{self._width} from. "
                "Resize them to a longer side, or cut a smaller size."
            )
        size = (int(self._height), int(self._width))
        self.options = replace(
            options,
            size=size,
            channel_order=self._order,
            mean=tuple(np.ravel(0 if options.mean is None else options.mean).astype(float).tolist()),
            scale=tuple(np.ravel(1 if options.scale is None else options.scale).astype(float).tolist()),
            resize=None if options.resize is None else int(options.resize),
            layout="NHWC" if self._channels_last else "NCHW",
            min_size=None if options.resize or options.min_size is None else int(options.min_size),
        )
        self.sample_shape = (*size, count) if self._channels_last else (count, *size)
        self.spec = TensorSpec(np.dtype(np.float32), self.sample_shape)

    def write(self, image: "Image", out: Array, draw: Draw | None = None) -> None:
        """Put one image into a sample's place. A place for bytes gets them without the mean and the scale."""
        self.normalize(self._cut(image, draw), out, draw)

    def normalize(self, image: "Image", out: Array, draw: Draw | None = None) -> None:
        """Put an image that needs no resizing into the top left corner of a sample's place."""
        mode = "L" if self._order == "gray" else "RGB"
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
        planes = pixels.reshape(image.height, image.width, -1).transpose(2, 0, 1)
        planes = draw.changed(planes) if draw else planes
        target = (out.transpose(2, 0, 1) if self._channels_last else out)[:, : image.height, : image.width]
        planes = planes[::-1] if self._order == "bgr" else planes
        if out.dtype == np.uint8:
            np.copyto(target, planes, "no")
            return
        np.subtract(planes, self._mean, out=target)
        target *= self._scale

    def _cut(self, image: "Image", draw: Draw | None) -> "Image":
        from PIL.Image import Resampling

        size = (self._width, self._height)
        if draw and (window := draw.window(*image.size)):
            return image.crop(window).resize(size, Resampling.BILINEAR)
        # Whole pixels of the resized image are cut, so that one which needs no resizing is not blurred.
        width, height = self._resized(image, (draw and draw.shorter_side()) or self._resize)
        left, top = (draw.offset(x) if draw else x // 2 for x in (width - self._width, height - self._height))
        across, down = image.width / width, image.height / height
        right, bottom = min((left + self._width) * across, image.width), min((top + self._height) * down, image.height)
        return image.resize(size, Resampling.BILINEAR, (left * across, top * down, right, bottom))

    def _resized(self, image: "Image", side: int | None) -> tuple[int, int]:
        """The width and height before the cut, which they always cover."""
        if side and self.options.min_size and side <= min(image.size):
            side = min(image.size)
        elif self.options.warp:
            return max(side or 0, self._width), max(side or 0, self._height)
        zoom = max(self._height / image.height, self._width / image.width, (side or 0) / min(image.size))
        width, height = (max(math.floor(have * zoom + 1e-6), 1) for have in image.size)
        return width, height
