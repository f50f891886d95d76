"""A detector's calls on a photo or a folder of photos, with a picture of each."""

from pathlib import Path

from devplace import near_misses
from devplace.data.decoding import SUFFIXES
from devplace.data.image_files import entries_of, list_images
from devplace.errors import UsageError
from devplace.runtime.detection.detections import Detections, picture_format
from devplace.runtime.detection.detector import Detector, PreparedPhoto
from devplace.tensors import Array


def find_photos(path: Path) -> list[Path]:
    """None for a dataset of another kind."""
    if path.is_dir():
        entries = entries_of(path)
        is_stored = any(entry.suffix.lower() in (".npy", ".mdb") for entry in entries)
        return [] if is_stored else list_images(path, entries, as_classes=False)[0]
    if not path.is_file():
        return []
    with path.open("rb") as file:
        return [path] if path.suffix.lower() in SUFFIXES or near_misses.is_image(file.read(64)) else []


class PhotoCalls:
    def __init__(self, detector: Detector, data: Path, photos: list[Path], draw: Path | None, threshold: float) -> None:
        self.detector, self.photos, self._threshold = detector, photos, threshold
        self._pictures = [] if draw is None else _pictures(data, photos, draw)
        self.first: Detections | None = None

    def read(self, rows: range) -> tuple[int, PreparedPhoto]:
        return rows.start, self.detector.prepare(self.photos[rows.start])

    def run(self, call: tuple[int, PreparedPhoto]) -> dict[str, Array]:
        index, prepared = call
        found = self.detector.run(prepared)
        if index == 0:
            self.first = found
        if self._pictures:
            found.draw(self._pictures[index], self._threshold)
        return found.outputs


def _pictures(data: Path, photos: list[Path], draw: Path) -> list[Path]:
    """A folder of photos is mirrored in a folder of JPEGs."""
    if not data.is_dir():
        picture_format(draw)
        return [draw]
    if draw.resolve().is_relative_to(data.resolve()) or data.resolve().is_relative_to(draw.resolve()):
        raise UsageError(f"the pictures in {draw} would mix with the photos in {data}. Give `draw=` a folder apart.")
    if draw.is_file() or (draw.suffix.lower() in SUFFIXES and not draw.is_dir()):
        raise UsageError(f"{data} is a folder of photos, so `draw=` must be a folder too, not {draw}.")
    places = (draw / photo.relative_to(data) for photo in photos)
    return [place if place.suffix == ".jpg" else place.with_name(f"{place.name}.jpg") for place in places]
