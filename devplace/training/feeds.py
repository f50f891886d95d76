"""The kinds of data that a run takes: arrays and files, samples by index, and iterables."""

import copy
import math
import os
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple, Protocol, Self, cast

import numpy as np

from devplace.data import Dataset, ImageOptions
from devplace.data.augmentation import Augmentation
from devplace.data.dataset import find_column, take_images
from devplace.data.layouts import GIVEN, Layouts, SampleLayout
from devplace.data.loader import Arrays, IterableLoader, Loader, Ranks, SampledLoader
from devplace.data.sampler import Sampler, share_of
from devplace.data.samples import Samples, fingerprint
from devplace.data.workers import DecodingPool
from devplace.devices import Generator
from devplace.distributed import Communicator
from devplace.errors import DataError, DevplaceWarning, UsageError
from devplace.tensors import Array, TensorSpec
from devplace.training.items import Items
from devplace.training.model.source import Source
from devplace.training.objective.terms import choose_terms
from devplace.training.settings import Settings
from devplace.training.task import PROBED_SAMPLES, Task

# Small steps are read many at a time, since a call to the dataset or to a thread costs as much as one of them.
_CHUNK_BYTES, _MOST_STEPS = 1 << 20, 256
_RAGGED_BYTES = 256
_IMAGES_FOR_A_WORKER, _MOST_IMAGES = 8, 128


class Reading(NamedTuple):
    """How the user wants data to be read."""

    images: ImageOptions
    pad: Mapping[str, float]
    batched: bool | None
    augment: str | None
    workers: int | None
    layouts: Layouts


class Feed(Protocol):
    samples: Samples
    description: str
    count: int | None
    """The samples of an epoch, where that is known."""

    def bind(self, task: Task, *, is_validation: bool = False) -> None:
        """Fit the data to a task, which was made from `samples` unless this is validation data."""

    def check(self, rank: int, ranks: int) -> bool:
        """Check what can be checked of this rank's part. Tells whether the loss may ignore a label."""

    def fingerprint(self) -> str: ...

    def steps_per_epoch(self, accumulate: int) -> int | None: ...

    def sizes(self, rank: int, ranks: int, accumulate: int, steps: int | None) -> list[int]:
        """The numbers of samples that a rank is known to get at a time, the usual one first."""

    def loader(self, ranks: Ranks, accumulate: int, order: Generator | None) -> Loader: ...


def find_layouts(source: Source, settings: Settings) -> Layouts:
    given = {name: SampleLayout(int(axis), reason=GIVEN) for name, axis in settings.batch_axes.items()}
    given |= {name: SampleLayout(0, lengths, GIVEN) for name, lengths in settings.lengths.items()}
    told = {name: layout for name, layout in source.layouts().items() if not find_column(name, given)} | given
    if all(layout.is_plain for layout in told.values()):
        return Layouts(told)
    with warnings.catch_warnings(action="ignore"):  # The data may yet feed what looks like a weight.
        inputs = source.input_ranks([name for term in choose_terms(source, settings) for name in term.outputs])
    # Lengths that the init net makes are the same for every batch, and do not count samples.
    fixed = [name for name, layout in told.items() if name not in given and layout.lengths not in (None, *inputs)]
    return Layouts({name: layout for name, layout in told.items() if name not in fixed}, inputs)


def open_feed(data: Any, name: str, source: Source, settings: Settings, reading: Reading, ranks: Communicator) -> Feed:
    """Collective. `name` is what messages call data that has no path."""
    if isinstance(data, Mapping) and any(_is_ragged(column) for column in data.values()):
        data = _ListedColumns(data)
    if isinstance(data, Dataset | Mapping | np.ndarray | str | os.PathLike) or not isinstance(data, Iterable | Sized):
        if reading.pad or reading.batched is not None:
            raise UsageError("`pad=` and `batched=` are for samples or batches of your own. Leave them out.")
        return ArrayFeed(
            Samples(cast(Any, data), reading.images, source.image_options, reading.layouts),
            settings,
            reading.workers or ranks.threads,
        )
    if reading.images != ImageOptions():
        raise UsageError(f"{name} gives arrays, which are fed as they are. Leave out the image options.")
    items = Items(source, settings, reading.pad, reading.layouts)
    if isinstance(data, Sized) and hasattr(data, "__getitem__") and not _is_iterable_dataset(data):
        if not len(data):
            raise DataError(f"{name} is empty: it has no samples.")
        may_hold_batches = isinstance(data, list | tuple)
        if not (items.is_batch(data[0], may_hold_batches) if reading.batched is None else reading.batched):
            return SampleFeed(data, name, items, settings, ranks)
    return IterableFeed(data, name, items, reading.batched, settings, ranks)


def shared_example(arrays: Arrays | None, name: str, layouts: Layouts, ranks: Communicator) -> Samples:
    """Collective. A few samples of the first rank that has any, so that all ranks conclude the same from them."""
    few = {key: layouts[key].fed(x[:PROBED_SAMPLES]) for key, x in (arrays or {}).items() if x.ndim}
    has_samples = any(len(arrays[key]) for key in few) if arrays else False
    told = ranks.allgather([(key, x.dtype.str, x.shape) for key, x in few.items()] if has_samples else None)
    if (teller := next((rank for rank, specs in enumerate(told) if specs), None)) is None:
        raise DataError(
            f"{name} has no samples. Give arrays of numbers by name, with the samples along the first axis."
        )
    example = {}
    for key, dtype, shape in told[teller]:
        example[key] = few[key].copy() if ranks.rank == teller else np.zeros(shape, dtype)
        ranks.allreduce(example[key].reshape(-1).view(np.uint8))
    if not layouts.is_plain:
        layouts.known = {key: SampleLayout(*each) for key, each in ranks.allgather(layouts.known)[teller].items()}
    return Samples.like(example, name, layouts)


class _Indexed:
    """Samples that can be read in any order, so that the ranks can share them and a run can resume anywhere."""

    count: int | None
    rows: Array | None = None
    """Those that a validation split has left it."""

    def __init__(self, settings: Settings) -> None:
        self._batch_size = settings.batch_size

    def split(self, part: float, generator: Generator) -> Self:
        """Give a random `part` of the samples to a feed of their own."""
        count, other = self.count or 0, copy.copy(self)
        if not 0 < (size := round(part * count)) < count:
            raise UsageError(f"`validation_split={part}` of {count} samples leaves one side empty. Choose another.")
        order = generator.derive("validation split").numpy().permutation(count)
        self.rows, self.count, other.rows, other.count = (
            np.sort(order[size:]),
            count - size,
            np.sort(order[:size]),
            size,
        )
        return other

    def steps_per_epoch(self, accumulate: int) -> int:
        return self._sampler(0, 1, accumulate).steps_per_epoch

    def sizes(self, rank: int, ranks: int, accumulate: int, steps: int | None) -> list[int]:
        return self._sampler(rank, ranks, accumulate).share_sizes(steps or self.steps_per_epoch(accumulate))

    def loader(self, ranks: Ranks, accumulate: int, order: Generator | None) -> Loader:
        sampler = self._sampler(ranks.rank, ranks.size, accumulate, order)

        def read(batches: Sequence[Array], places: Sequence[int]) -> Sequence[Arrays]:
            return self._read(batches if self.rows is None else [self.rows[indices] for indices in batches], places)

        chunk_steps = self._chunk_steps(sum(x.stop - x.start for x in sampler.shares(0)))
        return SampledLoader(read, sampler, chunk_steps, self._rest)

    def _sampler(self, rank: int, ranks: int, accumulate: int, order: Generator | None = None) -> Sampler:
        return Sampler(self.count or 0, self._batch_size, accumulate, rank, ranks, order)

    def _chunk_steps(self, samples: int) -> int:
        return 1

    def _rest(self) -> None:
        """Free what only reading needs."""

    def _read(self, batches: Sequence[Array], places: Sequence[int]) -> Sequence[Arrays]:
        raise NotImplementedError


class ArrayFeed(_Indexed):
    description = "samples of one shape"

    def __init__(self, samples: Samples, settings: Settings, workers: int) -> None:
        super().__init__(settings)
        self.samples, self._pool = samples, DecodingPool(workers)
        self._augmentation, self._seed = Augmentation(), 0
        self._in_bytes: Dataset | None = None

    def split(self, part: float, generator: Generator) -> Self:
        other = super().split(part, generator)
        other._pool = DecodingPool(self._pool.workers)
        return other

    def augment(self, augmentation: Augmentation, generator: Generator) -> None:
        """Make this the feed that is trained on. One that was split off before stays as it is."""
        self._augmentation, self._seed = augmentation, generator.derive("augmentation").initial_seed
        # Changed colours are no longer whole numbers, nor within a byte's range.
        self._in_bytes = None if augmentation.changes_colors else self._task.offer_bytes()

    def bind(self, task: Task, *, is_validation: bool = False) -> None:
        dataset = self.samples.fit(task.columns) if is_validation else task.dataset
        if dataset.classes and task.dataset.classes and dataset.classes != task.dataset.classes:
            raise DataError(
                f"{dataset.name} and {task.dataset.name} have folders for different classes, so their labels differ "
                "in meaning. Give both the same folders."
            )
        self._task, self._dataset, self.count = task, dataset, len(dataset)

    def check(self, rank: int, ranks: int) -> bool:
        return self._task.check_dataset(self._dataset, share_of(len(self._dataset), rank, ranks))

    def fingerprint(self) -> str:
        return fingerprint(self._dataset)

    def _chunk_steps(self, samples: int) -> int:
        specs = self._dataset.specs
        each = sum(TensorSpec(dtype, (shape or ())[1:]).nbytes or _RAGGED_BYTES for dtype, shape in specs.values())
        # Workers idle at the end of a chunk, so each should have several images in it.
        least = min(_IMAGES_FOR_A_WORKER * self._pool.workers, _MOST_IMAGES) if self._dataset.images else 0
        return min(math.ceil(max(_CHUNK_BYTES / max(each, 1), least) / max(samples, 1)), _MOST_STEPS)

    def _rest(self) -> None:
        self._pool.close()

    def _read(self, batches: Sequence[Array], places: Sequence[int]) -> Sequence[Arrays]:
        ends, rows = np.cumsum([0, *map(len, batches)]).tolist(), np.concatenate(batches)
        dataset = self._in_bytes if self._in_bytes is not None and self._task.byte_inputs else self._dataset
        if dataset.images is None:
            columns = dataset.take(rows) if len(rows) else {}
        else:
            every = (first + at for first, batch in zip(places, batches, strict=True) for at in range(len(batch)))
            draws = [self._augmentation.draw(self._seed, place) for place in every] if self._augmentation else []
            columns = take_images(dataset, rows, draws, self._pool)
        self._task.layouts.require_lengths(columns, self._dataset.name, rows)
        return [{name: x[start:end] for name, x in columns.items()} for start, end in pairwise(ends)]


class SampleFeed(_Indexed):
    """A map-style dataset: anything with a length whose items are samples."""

    description = "samples by index, padded for each batch"

    def __init__(self, data: Any, name: str, items: Items, settings: Settings, ranks: Communicator) -> None:
        super().__init__(settings)
        self._data, self._name, self.items, self.count = data, name, items, len(data)
        few = items.first_samples(data[index] for index in range(min(len(data), PROBED_SAMPLES)))
        self.samples = shared_example(few, name, items.layouts, ranks)

    def bind(self, task: Task, *, is_validation: bool = False) -> None:
        self._task = task

    def check(self, rank: int, ranks: int) -> bool:
        self._read([np.arange(min(len(self._data), PROBED_SAMPLES))] if isinstance(self._task.batch, str) else [])
        return True

    def fingerprint(self) -> str:
        return f"{len(self._data)} samples"  # Augmentation may make each reading differ.

    def _read(self, batches: Sequence[Array], places: Sequence[int] = ()) -> Sequence[Arrays]:
        samples = ([self._data[index] for index in indices.tolist()] for indices in batches)
        return [self.items.collated(each, self._task, self._name) for each in samples]


class IterableFeed:
    """Each rank iterates its own batches, or its own samples, of which it then makes its share of a batch."""

    count: int | None = None

    def __init__(
        self, data: Any, name: str, items: Items, batched: bool | None, settings: Settings, ranks: Communicator
    ) -> None:
        self._data, self._name, self.items = data, name, items
        # Looking at the first items must not cost the first epoch its order, nor a generator its items.
        self._first_epoch: Iterator[Any] | None = self._begin(0)
        self.is_repeatable = self._first_epoch is not data
        few = list(islice(self._first_epoch, 1))
        guesses = ranks.allgather(items.is_batch(few[0], True) if few and batched is None else batched)
        self._is_batched = next((guess for guess in guesses if guess is not None), True)
        self.description = f"an iterable of {'batches' if self._is_batched else 'samples, padded for each batch'}"
        self._share = 1 if self._is_batched else max(1, len(share_of(settings.batch_size, ranks.rank, ranks.size)))
        few += [] if self._is_batched else islice(self._first_epoch, PROBED_SAMPLES - 1)
        self._first_epoch = chain(few, self._first_epoch)
        self.first = (items.first_batch(few[0], name) if self._is_batched else items.first_samples(few)) if few else {}
        self.samples = shared_example(self.first, name, items.layouts, ranks)
        checksum = zlib.crc32(b"".join(array.tobytes() for array in self.first.values()))
        own = None if (length := _length(data)) is None else math.ceil(length / self._share)
        lengths, checksums = zip(*ranks.allgather((own, checksum)), strict=True)
        self._most: int | None = None if None in lengths else max(lengths)
        if ranks.size > 1 and len(set(checksums)) == 1:
            message = (
                f"all ranks get the same first batch from {name}, so they repeat each other's work. Give each rank its "
                "own part, as PyTorch's DistributedSampler does, or pass a dataset that can be indexed."
            )
            warnings.warn(message, DevplaceWarning, stacklevel=2)
        if self._is_batched and settings.batch_size != Settings.batch_size:
            warnings.warn(f"`batch_size=` has no effect, as {name} makes its own batches.", DevplaceWarning, 2)

    def bind(self, task: Task, *, is_validation: bool = False) -> None:
        self._task = task
        if is_validation and not self.is_repeatable:
            raise UsageError(f"{self._name} is an iterator, which can be read only once. Give a list or a DataLoader.")

    def check(self, rank: int, ranks: int) -> bool:
        return True

    def fingerprint(self) -> str:
        return "an iterable" if self._most is None else f"{self._most} batches"

    def steps_per_epoch(self, accumulate: int) -> int | None:
        return None if self._most is None else math.ceil(self._most / accumulate)

    def sizes(self, rank: int, ranks: int, accumulate: int, steps: int | None) -> list[int]:
        return [max((len(x) for x in self.first.values() if x.ndim), default=0) if self._is_batched else self._share]

    def loader(self, ranks: Ranks, accumulate: int, order: Generator | None) -> Loader:
        return IterableLoader(self._epoch, accumulate, ranks, self._name, repeats=self.is_repeatable)

    def _begin(self, epoch: int) -> Iterator[Any]:
        # PyTorch's DistributedSampler and Hugging Face's datasets repeat one order unless they are told the epoch.
        for owner in (self._data, getattr(self._data, "sampler", None), getattr(self._data, "dataset", None)):
            if callable(set_epoch := getattr(owner, "set_epoch", None)):
                set_epoch(epoch)
        items: Iterator[Any] = iter(self._data)
        return items

    def _epoch(self, number: int, skipped: int) -> Iterator[Arrays]:
        begun, self._first_epoch = self._first_epoch, None
        items = islice(
            begun if begun and (number == 0 or not self.is_repeatable) else self._begin(number),
            skipped * self._share,
            None,
        )
        while group := list(islice(items, self._share)):
            if not self._is_batched:
                yield self.items.collated(group, self._task, self._name)
            elif batch := self.items.batch(group[0], self._task, f"a batch of {self._name}"):
                # The loop looks one batch ahead, and an iterable may fill the same buffer again.
                yield {name: array.copy() for name, array in batch.items()}


class _ListedColumns:
    """Columns of lists, as a tokenizer gives them, read by sample."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = columns
        if len({len(column) for column in columns.values()}) > 1:
            raise DataError("the columns of the dataset differ in their number of samples. Give each one for a sample.")

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: column[index] for name, column in self._columns.items()}


def _is_ragged(column: Any) -> bool:
    rows = column if isinstance(column, list | tuple) else ()
    return len({len(row) for row in rows if isinstance(row, list | tuple) or getattr(row, "shape", None)}) > 1


def _is_iterable_dataset(data: object) -> bool:
    """PyTorch's and Hugging Face's inherit an indexing that does not give samples."""
    return any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except TypeError:  # A DataLoader has the method even where its dataset has no length.
        return None
