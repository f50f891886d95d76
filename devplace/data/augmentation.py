"""Random changes to training images, with the meaning that Caffe2's ImageInput gives them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from devplace.errors import UsageError, suggestion
from devplace.tensors import Array

LONGEST_SIDE = 1 << 14

_JITTERS = ("brightness", "contrast", "saturation")
_DEFAULTS = {"area": "0.08:1", "color": "0.4", "lighting": "0.1"} | dict.fromkeys(_JITTERS, "0.4")
_ASPECT_RATIOS, _ATTEMPTS = (3 / 4, 4 / 3), 10
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# The principal components of ImageNet's colours, as columns in RGB, each times its eigenvalue.
_COMPONENTS = np.array(
    [[-144.7125, 183.396, 102.2295], [-148.104, -1.1475, -207.57], [-148.818, -177.174, 107.1765]]
) * [0.2175, 0.0188, 0.0045]


@dataclass(frozen=True)
class Augmentation:
    """Each field is a word of `augment=`. docs/training-data.md describes them."""

    area: tuple[float, float] | None = None
    resize: tuple[int, int] | None = None
    crop: bool = False
    mirror: bool = False
    brightness: float = 0
    contrast: float = 0
    saturation: float = 0
    lighting: float = 0

    @classmethod
    def parse(cls, text: str) -> "Augmentation":
        chosen: dict[str, Any] = {}
        for word in () if text.strip() == "none" else map(str.strip, text.split(",")):
            name, _, value = map(str.strip, word.partition("="))
            if name not in (known := [*(each.name for each in fields(cls)), "color"]):
                hint = suggestion(name, known) or f" Write none, or some of {', '.join(known)}, with commas between."
                raise UsageError(f"`augment=` has no change named {name!r}.{hint}")
            chosen |= dict.fromkeys(_JITTERS if name == "color" else [name], _parsed(name, value))
        return cls(**chosen)

    @classmethod
    def of_image_input(cls, args: Mapping[str, Any]) -> "Augmentation":
        if args.get("is_test"):
            return cls()
        words = ["crop", *["mirror"] * bool(args.get("mirror")), *["area"] * (args.get("scale_jitter_type") == 1)]
        if -1 not in (sides := args.get("random_scale", [-1])):
            words.append(f"resize={':'.join(map(str, sides))}")
        # Caffe2 changes no colours where the GPU normalizes the images, or where they are gray.
        if args.get("color", 1) and not args.get("use_gpu_transform"):
            words += [f"{name}={args.get(f'img_{name}', 0.4):g}" for name in _JITTERS if args.get("color_jitter")]
            words += [f"lighting={args.get('color_lighting_std', 0.1):g}"] * bool(args.get("color_lighting"))
        return cls.parse(",".join(words))

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __str__(self) -> str:
        """As `parse` reads it."""
        words = (
            name if value is True else f"{name}={':'.join(f'{x:g}' for x in np.ravel(value))}"
            for name, value in vars(self).items()
            if value
        )
        return ",".join(words) or "none"

    @property
    def changes_colors(self) -> bool:
        return bool(self.brightness or self.contrast or self.saturation or self.lighting)

    def draw(self, seed: int, place: int) -> "Draw":
        """For the sample at this place in the run."""
        return Draw(self, np.random.default_rng((seed, place)))


class Draw(NamedTuple):
    """The random choices for one reading of one image."""

    asked: Augmentation
    random: np.random.Generator

    def window(self, width: int, height: int) -> tuple[int, int, int, int] | None:
        """A part of the image that is to fill the whole sample: its left, top, right and bottom."""
        if self.asked.area is None:
            return None
        for _ in range(_ATTEMPTS):
            area = math.ceil(self.random.uniform(*self.asked.area) * width * height)
            ratio = self.random.uniform(*_ASPECT_RATIOS)
            across, down = int(math.sqrt(area * ratio)), int(math.sqrt(area / ratio))
            if 1 <= across <= width and 1 <= down <= height:
                left, top = self._up_to(width - across), self._up_to(height - down)
                return left, top, left + across, top + down
        return None

    def shorter_side(self) -> int | None:
        sides = self.asked.resize
        return sides and sides[0] + self._up_to(sides[1] - sides[0])

    def offset(self, spare: int) -> int:
        return self._up_to(spare) if self.asked.crop else spare // 2

    def changed(self, planes: Array) -> Array:
        """Of planes of red, green and blue, or of one gray. Values may leave the range from 0 to 255."""
        asked = self.asked
        if asked.mirror and self.random.random() < 0.5:
            planes = planes[..., ::-1]
        if not asked.changes_colors:
            return planes
        planes = planes.astype(np.float32, order="C")
        # Each jitter is a blend with black, with the image's mean gray or with each pixel's gray, and they commute.
        bright, contrast, saturation = (1 + self.random.uniform(-1, 1) * getattr(asked, name) for name in _JITTERS)
        gray = np.einsum("c,chw->hw", _LUMA, planes) if len(planes) == 3 else planes[0].copy()
        planes *= bright * contrast * saturation
        planes += bright * (contrast * (1 - saturation) * gray + (1 - contrast) * gray.mean())
        shift = _COMPONENTS @ self.random.normal(0, asked.lighting, 3)
        planes += shift.astype(np.float32)[:, None, None] if len(planes) == 3 else _LUMA @ shift
        return planes

    def _up_to(self, most: int) -> int:
        return int(self.random.integers(most + 1))


def unfollowed(args: Mapping[str, Any]) -> Iterator[str]:
    """What an ImageInput with these arguments does to its samples, and devplace does not."""
    if all(args.get(f"bounding_{name}", -1) >= 0 for name in ("ymin", "xmin", "height", "width")):
        yield "its bounding box is not cut out"
    if args.get("label_type") in (1, 3):
        yield "its lists of labels are fed as they are stored, and not as one value for each class"


def _parsed(name: str, text: str) -> Any:
    if name in ("crop", "mirror"):
        if text:
            raise UsageError(f"{name} takes no value in `augment=`. Name it or leave it out.")
        return True
    try:
        numbers = tuple(map(int if name == "resize" else float, (text or _DEFAULTS.get(name, "")).split(":")))
    except ValueError:
        numbers = ()
    if name in ("area", "resize"):
        most, example = (1, _DEFAULTS[name]) if name == "area" else (LONGEST_SIDE, "256:480")
        if len(numbers) == 2 and 0 < numbers[0] <= numbers[1] <= most:
            return numbers
        wanted = f"the least and the most, above 0 and up to {most}, as in {name}={example}"
    elif len(numbers) == 1 and 0 <= numbers[0] < math.inf:
        return numbers[0]
    else:
        wanted = f"a number from 0 up, as in {name}={_DEFAULTS[name]}"
    raise UsageError(f"cannot read {name}={text} in `augment=`. Give {wanted}.")
