"""The names of a model's classes, from a file, a list or a well-known dataset."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from devplace.arguments import as_names
from devplace.errors import DevplaceWarning
from devplace.files import PathLike, read_text

Classes = PathLike | Sequence[str]

_COCO = """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, stop sign,
parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella, handbag,
tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, surfboard,
tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot,
hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop, mouse, remote, keyboard,
cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear, hair drier,
toothbrush"""


def read_class_names(classes: Classes | None) -> tuple[str, ...]:
    """A path has a name on each line. `coco`, unless there is such a file, stands for that dataset's 80 classes."""
    if not isinstance(classes, str | os.PathLike):
        return as_names("classes", classes)
    if str(classes).lower() == "coco" and not Path(classes).is_file():
        return tuple(name.strip() for name in _COCO.split(","))
    if not (lines := read_text(classes).rstrip().splitlines()):
        warnings.warn(f"{classes} names no class. Write one name on each line.", DevplaceWarning, stacklevel=2)
    return tuple(line.strip() for line in lines)
