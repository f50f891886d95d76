"""What a detector found in one photo."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from devplace.arguments import as_path
from devplace.errors import UsageError
from devplace.files import PathLike, atomic_write
from devplace.tensors import Array

if TYPE_CHECKING:
    from PIL.Image import Image

THRESHOLD = 0.5

_COLORS = (
    *((230, 60, 60), (50, 130, 240), (40, 170, 90), (235, 140, 20), (160, 80, 220)),
    *((0, 165, 175), (220, 70, 170), (140, 150, 20), (100, 100, 230), (175, 105, 60)),
)
_MASK_OPACITY = 110
_JPEG_QUALITY = 92


@dataclass(frozen=True, eq=False)
class Detections:
    """One row for each object, the highest score first. Coordinates are in the pixels of the upright photo."""

    photo: "Image"
    """The photo, as a Pillow image."""
    boxes: Array
    """Rows of left, top, right and bottom. A rotated box is its centre, width, height and angle in degrees."""
    scores: Array
    classes: Array
    names: tuple[str, ...]
    """The name of each row's class, or its number where it has none."""
    masks: Array | None
    """For each row, a small square of probabilities that covers its box. `mask` pastes one into the photo."""
    keypoints: Array | None
    """For each row and keypoint, its x, y and score."""
    outputs: dict[str, Array]
    """The model's own outputs in its own order, with the boxes and keypoints in the photo's pixels."""

    def __len__(self) -> int:
        return len(self.boxes)

    def mask(self, index: int) -> Array:
        """The pixels that belong to an object.

        Args:
            index: The object's row.

        Returns:
            Booleans of the photo's height and width.

        Raises:
            UsageError: The model gives no masks.
        """
        from PIL import Image

        if self.masks is None:
            raise UsageError("this detector gives no masks. If one of its outputs holds them, name it with `roles=`.")
        whole = np.zeros((self.photo.height, self.photo.width), bool)
        corners = _corners(self.boxes[index])
        low = np.floor(corners.min(0)).clip(0, self.photo.size).astype(int)
        high = np.ceil(corners.max(0)).clip(0, self.photo.size).astype(int)
        sides = np.stack([corners[1] - corners[0], corners[3] - corners[0]], axis=1)
        if (high > low).all() and np.linalg.det(sides):
            # A border of zeros lets the mask fade out at the box's edge.
            cells = np.pad(self.masks[index].astype(np.float32), 1)
            to_cells = np.linalg.inv(sides) * self.masks.shape[-1]
            affine = np.column_stack([to_cells, to_cells @ (low - corners[0]) + 1]).ravel().tolist()
            size = (int(high[0] - low[0]), int(high[1] - low[1]))
            pasted = Image.fromarray(cells).transform(size, Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
            whole[low[1] : high[1], low[0] : high[0]] = np.asarray(pasted) > 0.5
        return whole

    def draw(self, path: PathLike | None = None, threshold: float = THRESHOLD) -> "Image":
        """Draw the masks, boxes, keypoints and names on a copy of the photo.

        Args:
            path: Where to save the picture, if anywhere. Its suffix chooses the format.
            threshold: Objects of a lower score are left out.

        Returns:
            The picture, as a Pillow image.

        Raises:
            UsageError: The suffix is not that of an image.
            FileError: The file cannot be written.
        """
        from PIL import Image, ImageDraw, ImageFont

        picture = self.photo.convert("RGB")
        shown = [(index, _COLORS[index % len(_COLORS)]) for index in range((self.scores >= threshold).sum())][::-1]
        for index, color in shown if self.masks is not None else ():
            picture.paste(color, mask=Image.fromarray(self.mask(index) * np.uint8(_MASK_OPACITY)))
        pen, width = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 400))
        for index, color in shown:
            pen.polygon(_corners(self.boxes[index]).ravel().tolist(), outline=color, width=width)
            for x, y, _ in () if self.keypoints is None else self.keypoints[index].tolist():
                pen.ellipse((x - 2 * width, y - 2 * width, x + 2 * width, y + 2 * width), color, "white")
        font = ImageFont.load_default(max(10, max(picture.size) // 55))
        labels: list[tuple[float, float, float, float]] = []
        for index, color in reversed(shown):
            text = f"{' '.join(self.names[index].split())[:60]} {self.scores[index]:.0%}"
            _, _, across, down = pen.textbbox((width, width), text, font)
            left, top = _corners(self.boxes[index]).min(0).tolist()
            left, top = max(0, min(left, picture.width - across - width)), max(0, top - down - width)
            right, height = left + across + width, down + width
            for other in sorted(labels, key=lambda label: label[1]):  # Move down, past the labels that it would hide.
                if left < other[2] and other[0] < right and top < other[3] and other[1] < top + height:
                    top = other[3]
            labels.append((left, top, right, top + height))
            pen.rectangle(labels[-1], color)
            pen.text((left + width, top + width), text, "white", font)
        if path is not None:
            kind = picture_format(as_path("path", path))
            with atomic_write(path) as file:
                picture.save(file, kind, **({"quality": _JPEG_QUALITY} if kind == "JPEG" else {}))
        return picture

    def to_json(self, threshold: float = 0.0) -> list[dict[str, Any]]:
        """The objects as plain data, without their masks.

        Args:
            threshold: Objects of a lower score are left out.

        Returns:
            For each object its `class`, `name`, `score` and `box`, and its `keypoints` if there are any.
        """
        return [
            {"class": int(self.classes[row]), "name": self.names[row], "score": float(self.scores[row])}
            | {"box": self.boxes[row].tolist()}
            | ({} if self.keypoints is None else {"keypoints": self.keypoints[row].tolist()})
            for row in range((self.scores >= threshold).sum())
        ]


def picture_format(path: Path) -> str:
    formats = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".webp": "WEBP", ".bmp": "BMP"}
    if path.suffix.lower() not in formats:
        raise UsageError(f"cannot tell the format of the picture {path}. End its name in {', '.join(formats)}.")
    return formats[path.suffix.lower()]


def _corners(box: Array) -> Array:
    """Clockwise from the top left. Caffe2's angles turn counter-clockwise."""
    if len(box) == 4:
        return box[[[0, 1], [2, 1], [2, 3], [0, 3]],].astype(float)
    cos, sin = np.cos(np.radians(box[4])), np.sin(np.radians(box[4]))
    upright = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * box[2:4] / 2
    corners: Array = box[:2] + upright @ np.array([[cos, -sin], [sin, cos]])
    return corners
