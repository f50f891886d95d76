"""`predict`: a model on a whole dataset, in batches and on any number of ranks."""

import contextlib
import os
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from devplace.arguments import as_path, as_paths, require
from devplace.data import Dataset, ImageOptions
from devplace.devices import Device
from devplace.distributed import Communicator, connect, profiled, spawn
from devplace.distributed.launchers import must_launch
from devplace.errors import DevplaceWarning, UsageError
from devplace.files import PathLike, find_onnx_file
from devplace.net.loading import model_files
from devplace.runtime.class_names import Classes, read_class_names
from devplace.runtime.detection.detections import THRESHOLD, Detections
from devplace.runtime.detection.detector import Detector, detector_inputs
from devplace.runtime.detection.photos import PhotoCalls, find_photos
from devplace.runtime.executor import Executor
from devplace.runtime.feeds import CallPlan, Data, plan_calls
from devplace.runtime.ort.plan import Assignment
from devplace.runtime.ort.providers import device_for_rank
from devplace.runtime.results import Results
from devplace.runtime.streaming import run_calls
from devplace.tensors import Array, TensorSpec
from devplace.tracing import Total

if TYPE_CHECKING:
    import onnx

    from devplace.net import Model


class TopClass(NamedTuple):
    """One of the likeliest classes of an image."""

    output: str
    """The output that holds the scores."""
    number: int
    name: str | None
    score: float


@dataclass(frozen=True)
class Prediction:
    """What `predict` did and found."""

    arrays: Mapping[str, Array] = field(repr=False)
    """Each output for the whole dataset, if they were kept. Where an output does not have one row for each sample,
    `NAME.rows` says how many rows each call gave."""
    specs: Mapping[str, TensorSpec]
    """The type and shape of each of those arrays, kept or not."""
    first: Mapping[str, Array] = field(repr=False)
    """The outputs of the first call."""
    samples: int
    calls: int
    ranks: int
    seconds: float
    assignment: Assignment = field(repr=False)
    """Where each node ran."""
    images: ImageOptions | None = None
    """How images were prepared, with every default settled; for a detector, one of them."""
    top: Sequence[TopClass] = ()
    """For a classifier on one image, its likeliest classes."""
    detections: Detections | None = field(default=None, repr=False)
    """For a detector on one photo, what it found."""
    roles: Mapping[str, str] = field(default_factory=dict)
    """For a detector, the output that was taken for its boxes, its scores and so on."""
    profile: Sequence[Total] = ()
    """With `profile`, where the time went."""


@dataclass(frozen=True)
class _Order:
    """The arguments of `predict`, once they are checked."""

    model: Any
    data: Data | None
    out: Path | None
    keep: bool
    device: str | Device | None
    batch_size: int | None
    images: ImageOptions
    classes: tuple[str, ...]
    top: int
    draw: Path | None
    threshold: float
    roles: Mapping[str, str]
    profile: Path | None
    progress: Callable[..., Iterable[Any]] | None
    options: Mapping[str, Any]


def predict(
    model: "Executor | Model | onnx.ModelProto | PathLike",
    data: Data | None = None,
    out: PathLike | None = None,
    *,
    keep: bool | None = None,
    device: str | Device | None = None,
    batch_size: int | None = None,
    images: ImageOptions | None = None,
    classes: Classes | None = None,
    top: int = 5,
    draw: PathLike | None = None,
    threshold: float = THRESHOLD,
    roles: Mapping[str, str] | None = None,
    ranks: int | None = None,
    profile: PathLike | None = None,
    progress: Callable[..., Iterable[Any]] | None = None,
    **options: Any,
) -> Prediction | None:
    """Run a model on a dataset, as `devplace run` does. Under a launcher such as mpiexec, the ranks share the calls.

    Args:
        model: An Executor, or what one takes.
        data: Arrays by name, a Dataset, or a path that `open_dataset` takes. None for a model without inputs.
        out: An .npz file for the results, which appears whole or not at all.
        keep: Whether the results stay in memory. By default they do unless there is an `out`.
        device: Where to run. A kind with no index, such as `cuda`, gives each rank of a host its own device.
        batch_size: The samples in one call. By default up to 64, if the model's rows are independent.
        images: How images are prepared. What is not set comes from the model, if it was trained by devplace.
        classes: The names of the classes: a list, a file of lines, or `coco`. By default those that the model has.
        top: How many classes to report for one image.
        draw: For a detector, the picture to draw its objects in; for a folder of photos, a folder.
        threshold: The lowest score of an object that is drawn.
        roles: For a detector, as `Detector` takes them.
        ranks: Start so many processes on this host. The other arguments must then be picklable.
        profile: A file for the timeline of all ranks.
        progress: Is called as `progress(samples, total=count)`, and wraps that range as `tqdm` does.
        **options: The further options of `Executor`, such as `outputs`, `threads` and `precision`.

    Returns:
        The results and a report. Under a launcher, ranks other than 0 get None.

    Raises:
        UsageError: An argument is wrong, or an output file is one of the inputs.
        FileError: A file cannot be read or written.
        DataError: The data does not fit the model.
        RunError: The model fails.
    """
    require("data", data, str | os.PathLike | Mapping | Dataset | None, "a path, a Dataset, or arrays by name")
    require("images", images, ImageOptions | None, "a devplace.data.ImageOptions")
    require("threshold", threshold, Real, "a score")
    for name, count in (("batch_size", 1 if batch_size is None else batch_size), ("top", top)):
        if not isinstance(count, Integral) or count < 1:
            raise UsageError(f"`{name}=` is {count!r}. Give a whole number of 1 or more.")
    if isinstance(model, Executor) and (options or device or (ranks or 1) > 1):
        raise UsageError("an Executor has its device and options already, and stays in this process. Pass its model.")
    files = {"out": out, "draw": draw, "profile": profile}
    written = {name: as_path(name, path) for name, path in files.items() if path is not None}
    _refuse_overwriting(written, [data, classes, *_files_of(model, options)])
    order = _Order(
        *(model, data, written.get("out"), out is None if keep is None else keep, device, batch_size),
        *(images or ImageOptions(), read_class_names(classes), top, written.get("draw"), threshold, roles or {}),
        *(written.get("profile"), progress, options),
    )
    if not must_launch(ranks):
        return _on_rank(order)
    prediction, messages = spawn(ranks or 1, _with_warnings, order)
    for message in messages:
        warnings.warn(message, DevplaceWarning, stacklevel=2)
    return prediction


def _files_of(model: object, options: Mapping[str, Any]) -> list[object]:
    rules = as_paths("rules", options.get("rules"))
    if not isinstance(model, str | os.PathLike):
        return [*getattr(model, "files", ()), *rules]
    return [*model_files(find_onnx_file(Path(model)) or model, options.get("init")), *rules]


def _refuse_overwriting(written: Mapping[str, Path], read: Iterable[object]) -> None:
    sources = [Path(path) for path in read if isinstance(path, str | os.PathLike) and Path(path).is_file()]
    seen: dict[Path, str] = {}
    for name, path in written.items():
        if path.exists() and any(map(path.samefile, sources)):
            raise UsageError(f"{path} is one of the inputs, and would be overwritten. Choose another output.")
        if (other := seen.setdefault(path.resolve(), name)) != name:
            raise UsageError(f"`{other}=` and `{name}=` both name {path}. Give two files.")


def _with_warnings(order: _Order) -> tuple[Prediction | None, list[str]]:
    """So that the caller gets the warnings of all ranks, once."""
    with warnings.catch_warnings(record=True) as caught:
        prediction = _on_rank(order)
    everyone = connect().allgather([str(warning.message) for warning in caught])
    return prediction, list(dict.fromkeys(message for messages in everyone for message in messages))


def _on_rank(order: _Order) -> Prediction | None:
    communicator = connect()
    is_root = communicator.rank == 0
    with (
        communicator.guard(),
        profiled(order.profile, communicator) as totals,
        Results(order.out if is_root else None, order.keep) as results,
        _executor(order, communicator) as executor,
    ):
        remembered = executor.variants.preprocessing()
        photos = _photo_calls(
            executor, order, order.images.over(remembered.images), order.classes or remembered.classes
        )
        if photos is None:
            plan, run = plan_calls(executor.variants, order.data, order.batch_size, order.images), executor.run
        else:
            plan = CallPlan(len(photos.photos), 1, photos.read)
        calls = run_calls(plan, photos.run if photos else run, communicator)
        first: Mapping[str, Array] = {}
        start = time.perf_counter()
        with _counting(order.progress if is_root and plan.calls > 1 else None, plan.samples) as counter:
            for rows, outputs in calls:
                results.add(len(rows), outputs)
                first = first or outputs
                deque(islice(counter, len(rows)), maxlen=0)
        seconds, assignment = time.perf_counter() - start, executor.assignment
    if not is_root:
        return None
    counts = (plan.samples, plan.calls, communicator.size)
    report = Prediction(results.arrays, results.specs, first, *counts, seconds, assignment, plan.images, profile=totals)
    if photos is not None:
        found = photos.first if plan.samples == 1 else None
        return replace(report, images=photos.detector.images, detections=found, roles=photos.detector.roles)
    if plan.samples == 1 and not plan.is_arrays:
        return replace(report, top=_top_classes(first, order.top, order.classes, remembered.classes))
    return report


@contextlib.contextmanager
def _counting(progress: Callable[..., Iterable[Any]] | None, samples: int) -> Iterator[Iterator[Any]]:
    """An iterator to advance once for each finished sample. Its bar ends with the block, also after an error."""

    def count() -> Generator[Any, None, None]:
        yield from () if progress is None else progress(range(samples), total=samples)

    with contextlib.closing(count()) as counter:
        next(counter, None)  # A bar counts an item when the next is asked for.
        yield counter


def _executor(order: _Order, communicator: Communicator) -> contextlib.AbstractContextManager[Executor]:
    if isinstance(order.model, Executor):
        return contextlib.nullcontext(order.model)
    is_alone = communicator.local_size == 1
    threads = order.options.get("threads") or (None if is_alone else communicator.threads)
    device = device_for_rank(order.device, communicator.local_rank) if isinstance(order.device, str) else order.device
    return Executor(order.model, device, **{"spin": is_alone, **order.options, "threads": threads})


def _photo_calls(executor: Executor, order: _Order, images: ImageOptions, names: Sequence[str]) -> PhotoCalls | None:
    if (
        isinstance(order.data, str | os.PathLike)
        and detector_inputs(executor)
        and (photos := find_photos(Path(order.data)))
    ):
        if (order.batch_size or 1) > 1:
            raise UsageError("a detector is given one photo at a time, as their sizes differ. Leave `batch_size=` out.")
        detector = Detector(executor, images=images, classes=names, roles=order.roles)
        return PhotoCalls(detector, Path(order.data), photos, order.draw, order.threshold)
    if order.draw or order.roles:
        raise UsageError("`draw=` and `roles=` are for image files, and a model that takes an image and im_info.")
    return None


def _top_classes(
    outputs: Mapping[str, Array], count: int, given: Sequence[str], remembered: Sequence[str]
) -> list[TopClass]:
    rows = {name: x for name, x in outputs.items() if x.dtype.kind == "f" and x.ndim > 1 and x.size == x.shape[1] > 1}
    if not rows:
        return []
    names = dict(enumerate(given or remembered))
    output = next((name for name, x in rows.items() if x.size == len(names)), next(iter(rows)))
    scores = rows[output].reshape(-1)
    if names and len(names) != len(scores):
        source = "`classes=` gives" if given else "the model was trained on"
        warnings.warn(
            f"{source} {len(names):,} names, but the output {output!r} has {len(scores):,} scores. "
            "The first name is taken for class 0: check that.",
            DevplaceWarning,
            stacklevel=2,
        )
    best = (-scores).argsort(kind="stable")[:count].tolist()
    return [TopClass(output, number, names.get(number), float(scores[number])) for number in best]
