"""What a training loop asks of its data, and the two loaders: for samples by index, and for an iterable of batches."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from itertools import count, islice, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from devplace import tracing
from devplace.data.sampler import Sampler
from devplace.devices import CPU, Stream
from devplace.errors import DataError
from devplace.tensors import Array

Arrays = Mapping[str, Array]
Read = Callable[[Sequence[Array], Sequence[int]], Sequence[Arrays]]
"""Gives a batch for each list of indices. It is also told how many samples of the run come before each list."""


class Batch(NamedTuple):
    """This rank's share of one batch, fitted to the model. It may be empty."""

    arrays: Arrays
    size: int
    offset: int
    """How many of the batch's samples the ranks before this one have."""
    total: int
    """The samples of the batch, on all ranks."""


class Position(NamedTuple):
    """How many epochs are done, and how many steps of the next."""

    epoch: int = 0
    place: int = 0


class Portion(NamedTuple):
    """What one step takes."""

    batches: Sequence[Batch]
    after: Position
    failure: Exception | None = None
    """What reading on will raise, so that the loop can save first."""
    upcoming: Arrays | None = None
    """The very arrays of the next step's first batch, where they are read already: they can be uploaded meanwhile."""


class Loader(Protocol):
    def portions(self, start: Position, most: int | None) -> Generator[Portion, None, None]:
        """Collective. Epoch after epoch, for at most so many steps. Close it to end the reading."""


class Ranks(NamedTuple):
    rank: int
    size: int
    add_up: Callable[[Array], None]

    def share(self, batches: Sequence[Arrays], has_more: bool = False) -> tuple[list[Batch], bool]:
        """Collective. Each batch with its place among all ranks', and whether any rank has more."""
        sizes = np.zeros((self.size, len(batches) + 1), np.int64)
        sizes[self.rank] = [*(len(next(iter(arrays.values()), ())) for arrays in batches), has_more]
        if self.size > 1:
            self.add_up(sizes)
        places = zip(sizes[self.rank].tolist(), sizes[: self.rank].sum(0).tolist(), sizes.sum(0).tolist(), strict=True)
        return [Batch(arrays, *place) for arrays, place in zip(batches, places, strict=False)], bool(sizes[:, -1].any())


def one_epoch(loader: Loader, steps: int | None = None) -> Iterator[Batch]:
    with contextlib.closing(loader.portions(Position(), steps)) as portions:
        for portion in portions:
            yield from portion.batches
            if portion.after.epoch:
                return


class SampledLoader:
    """Reads `chunk_steps` steps at a time, ahead of the loop, and calls `rest` whenever the reading ends."""

    def __init__(self, read: Read, sampler: Sampler, chunk_steps: int, rest: Callable[[], None] = lambda: None) -> None:
        self._read_batches, self._sampler, self._chunk_steps, self._rest = read, sampler, chunk_steps, rest

    def portions(self, start: Position, most: int | None) -> Generator[Portion, None, None]:
        first = start.epoch * self._sampler.steps_per_epoch + start.place
        steps = range(first, first + (2**62 if most is None else most))
        chunks = (steps[at : at + self._chunk_steps] for at in range(1, len(steps), self._chunk_steps))
        if not steps:
            return
        with contextlib.ExitStack() as reading, Stream(CPU, name="data") as stream:
            reading.callback(self._rest)
            chunk = self._read(steps[:1])
            coming = deque(stream.submit(self._read, each) for each in islice(chunks, 1))
            try:
                while coming:
                    yield from _looking_ahead(chunk)
                    coming.extend(stream.submit(self._read, each) for each in islice(chunks, 1))
                    with tracing.span("wait for data"):
                        failure = coming[0].exception()
                    if failure is None:
                        yield from _looking_ahead([chunk[-1], coming[0].result()[0]])
                    else:
                        yield chunk[-1]._replace(failure=failure)  # type: ignore[arg-type]
                    chunk = coming.popleft().result()
                yield from _looking_ahead(chunk)
                yield chunk[-1]
            finally:
                for future in coming:
                    future.cancel()
                with contextlib.suppress(Exception):  # Nobody needs what was read ahead, nor its errors.
                    stream.synchronize()

    def _read(self, steps: range) -> list[Portion]:
        sampler = self._sampler
        plan = [(step, sampler.shares(step)) for step in steps]
        rows = [
            sampler.order(step // sampler.steps_per_epoch)[x.start : x.stop] for step, shares in plan for x in shares
        ]
        places = [step // sampler.steps_per_epoch * sampler.samples + x.start for step, shares in plan for x in shares]
        with tracing.span("read data", samples=sum(map(len, rows))):
            batches = iter(self._read_batches(rows, places))
        return [
            Portion(
                [Batch(next(batches), share.stop - share.start, share.offset, share.total) for share in shares],
                Position(*divmod(step + 1, sampler.steps_per_epoch)),
            )
            for step, shares in plan
        ]


def _looking_ahead(portions: Sequence[Portion]) -> Iterator[Portion]:
    """All but the last."""
    for present, following in pairwise(portions):
        yield Portion(present.batches, present.after, None, following.batches[0].arrays if following.batches else None)


class IterableLoader:
    """`epoch(number, skipped)` gives this rank's batches. An epoch lasts until every rank has run out of them."""

    def __init__(
        self, epoch: Callable[[int, int], Iterator[Arrays]], accumulate: int, ranks: Ranks, name: str, *, repeats: bool
    ) -> None:
        self._epoch, self._accumulate, self._ranks, self._name = epoch, accumulate, ranks, name
        self._repeats = repeats

    def portions(self, start: Position, most: int | None) -> Generator[Portion, None, None]:
        yield from islice(self._endless(start), most)

    def _endless(self, start: Position) -> Iterator[Portion]:
        for epoch in count(start.epoch):
            first = start.place if epoch == start.epoch else 0
            batches = self._epoch(epoch, first * self._accumulate)
            coming = list(islice(batches, self._accumulate))
            for place in count(first + 1):
                present, failure = coming, None
                try:
                    with tracing.span("wait for data"):
                        coming = list(islice(batches, self._accumulate))
                except Exception as error:
                    failure = error
                filled: list[Arrays] = [*present, *[{}] * (self._accumulate - len(present))]
                shares, has_more = self._ranks.share(filled, bool(coming))
                if not any(share.total for share in shares):
                    raise self._exhausted(epoch, place)
                if not (has_more or self._repeats or failure):
                    failure = self._exhausted(epoch + 1, 1)
                after = Position(epoch, place) if has_more else Position(epoch + 1, 0)
                upcoming = coming[0] if coming and failure is None else None
                yield Portion([share for share in shares if share.total], after, failure, upcoming)
                if failure is not None:
                    raise failure
                if not has_more:
                    break

    def _exhausted(self, epoch: int, place: int) -> DataError:
        return DataError(
            f"{self._name} gives no batch for step {place} of epoch {epoch + 1}. Give an iterable that starts again "
            "each time, such as a list or a DataLoader, and not a generator."
        )
