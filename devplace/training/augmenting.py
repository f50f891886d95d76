"""Which augmentation a run has: the one that was asked for, or else that of the net's ImageInput."""

import warnings

from devplace.data import Dataset
from devplace.data.augmentation import Augmentation, unfollowed
from devplace.data.dataset import reader_of
from devplace.data.images import image_input
from devplace.errors import DevplaceWarning, UsageError
from devplace.training.model.source import Source

_WEIGHTED_LABELS = (3, 4)


def choose_augmentation(asked: str | None, source: Source, dataset: Dataset) -> tuple[Augmentation, str]:
    """Also gives where it comes from, if not from the user."""
    reader = source.net and image_input(source.net)
    is_followed = asked is None and not source.as_released
    own = Augmentation.of_image_input(reader.args) if reader and is_followed else Augmentation()
    chosen = own if asked is None else Augmentation.parse(asked)
    if dataset.images is None:
        if own:
            _warn(f"its augmentation ({own}) is not applied, since {dataset.name} gives arrays and not images")
        elif chosen:
            raise UsageError(
                f"`augment=` changes images, and {dataset.name} gives arrays, which are fed as they are. Give image "
                "files or a database of images. One of raw pixels is read as images once an image option is set."
            )
        return Augmentation(), ""
    if chosen.resize and chosen.resize[0] < min(size := dataset.images.size or (0, 0)):
        raise UsageError(
            f"images resized to {chosen.resize[0]} are too small to cut {size[0]}x{size[1]} from. "
            "Give longer sides to resize in `augment=`."
        )
    if reader:
        for remark in unfollowed(reader.args):
            _warn(remark)
        if (
            len(reader_of(dataset).specs)
            == len(reader.outputs) + (reader.args.get("label_type") in _WEIGHTED_LABELS) + 1
        ):
            _warn(f"the bounding boxes in the records of {dataset.name} are not cut out")
    return chosen, "the net's ImageInput" if own else ""


def _warn(remark: str) -> None:
    warnings.warn(f"the net's ImageInput is not followed in full: {remark}.", DevplaceWarning, stacklevel=2)
