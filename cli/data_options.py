"""The options that say how images become a net's input."""

import re
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from devplace.errors import UsageError

if TYPE_CHECKING:
    from devplace.data import ImageOptions

_option = partial(typer.Option, rich_help_panel="Images")

ImageSizeOption = Annotated[
    str | None,
    _option(
        "--image-size", metavar="H[xW]", help="Cut images to this size. By default the net's, or the first image's."
    ),
]
ImageResizeOption = Annotated[
    int | None,
    _option("--image-resize", metavar="N", help="Resize an image's shorter side to N before its centre is cut."),
]
ChannelOrderOption = Annotated[
    str | None,
    _option("--channel-order", metavar="bgr|rgb|gray", help="By default bgr, as in Caffe2, or gray for 1 channel."),
]
MeanOption = Annotated[
    str | None,
    _option("--mean", metavar="X[,X,X]", help="Subtract this from pixels of 0 to 255, in the channels' order."),
]
ScaleOption = Annotated[
    str | None,
    _option("--scale", metavar="X[,X,X]", help="Then multiply them by this, such as 1/255 or 0.017."),
]
BackgroundOption = Annotated[
    int | None,
    _option("--background", metavar="GRAY", help="Lay transparent pixels over this gray, from 0 to 255 (white)."),
]
AugmentOption = Annotated[
    str | None,
    _option(
        "--augment",
        metavar="CHANGES",
        help="none, or some of crop,mirror,area,resize=LO:HI,color,lighting. By default the net's ImageInput's.",
    ),
]
WorkersOption = Annotated[
    int | None,
    _option("--workers", metavar="N", help="Threads that decode images. By default the rank's share of the cores."),
]


def image_options(
    size: str | None = None,
    channel_order: str | None = None,
    mean: str | None = None,
    scale: str | None = None,
    resize: int | None = None,
    background: int | None = None,
) -> "ImageOptions":
    """The options above, as `open_dataset` takes them."""
    from devplace.data import ImageOptions

    order: Any = channel_order and channel_order.lower().replace("grey", "gray")
    return ImageOptions(
        _size(size), order, _numbers("--mean", mean), _numbers("--scale", scale), resize, None, background
    )


def _size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})(?:[xX,]([0-9]{1,9}))?", text.strip())
    if match is None:
        raise UsageError(f"cannot read --image-size {text!r}. Write a side or HEIGHTxWIDTH, such as 224 or 240x320.")
    return int(match[1]), int(match[2] or match[1])


def _numbers(option: str, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        quotients = (number.partition("/") for number in text.split(","))
        return tuple(float(top) / (float(bottom) if slash else 1) for top, slash, bottom in quotients)
    except (ValueError, ZeroDivisionError):
        raise UsageError(
            f"cannot read {option} {text!r}. Write one number or three, such as 127.5, 1/255 or 104,117,123."
        ) from None
