"""Naming, padding and checking the samples and batches that a user's own data gives."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from devplace.data.collation import as_array, collate, named, numeric
from devplace.data.dataset import column_for
from devplace.data.layouts import Layouts
from devplace.data.loader import Arrays
from devplace.errors import DevplaceWarning
from devplace.tensors import Array
from devplace.training.model.source import Source
from devplace.training.objective.terms import CROSS_ENTROPY, choose_terms
from devplace.training.settings import Settings
from devplace.training.task import Task


class Items:
    """Turns the samples and batches of other libraries into the task's arrays."""

    def __init__(self, source: Source, settings: Settings, pad: Mapping[str, float], layouts: Layouts) -> None:
        self.layouts = layouts
        terms = choose_terms(source, settings)
        self._input_ranks = source.input_ranks([name for term in terms for name in term.outputs])
        targets = [term.target for term in terms if term.target] or [settings.target or "label"]
        self._names = list(dict.fromkeys([*self._input_ranks, *targets]))
        self._pad, self._ignored = pad, settings.ignore_label
        self._warned: set[str] = set()

    def arrays(self, item: Any) -> dict[str, Array]:
        return numeric(named(item, self._names))

    def first_batch(self, item: Any, name: str) -> Arrays:
        """All its arrays, with their samples first."""
        return self.layouts.by_sample(self.arrays(item), name)

    def first_samples(self, samples: Iterable[Any]) -> Arrays:
        arrays = [self.arrays(sample) for sample in samples]
        batch = collate(arrays, {}, self.layouts.ragged(arrays[0]))[0]
        self.layouts.settle_by_sample({name: column.shape for name, column in batch.items()})
        return batch

    def is_batch(self, item: Any, otherwise: bool) -> bool:
        arrays = self.arrays(item)
        for name, rank in self._input_ranks.items():
            if name in arrays and rank and not self.layouts[name].lengths and arrays[name].ndim in (rank - 1, rank):
                is_even = len({x.shape[:1] for x in arrays.values() if x.ndim}) == 1
                return arrays[name].ndim == rank and (is_even or not self.layouts.is_plain)
        return otherwise and len({x.shape[:1] for x in arrays.values()} | {()}) == 2

    def padding(self, task: Task) -> dict[str, float]:
        """For the columns that are not padded with 0."""
        labels = (name for name in ("label", "labels") if name in task.columns and name not in task.feeds)
        usual: dict[str, float] = {name: self._ignored for name in labels if task.columns[name].dtype.kind == "i"}
        checked = {task.feeds[each.input]: each.ignored for each in task.objective.checks if each.ignored is not None}
        return {
            **usual,
            **checked,
            **{column_for(name, task.columns, "the model's data"): x for name, x in self._pad.items()},
        }

    def batch(self, item: Any, task: Task, name: str) -> dict[str, Array]:
        """Empty if it has no samples."""
        parts = {} if item is None else named(item, self._names)
        given = {key: as_array(key, parts[column_for(key, parts, name)]) for key in task.columns} if parts else {}
        arrays = self.layouts.by_sample(given, name)
        return task.fit(arrays, name) if any(x.ndim == 0 or len(x) for x in arrays.values()) else {}

    def collated(self, samples: Sequence[Any], task: Task, name: str) -> dict[str, Array]:
        if not samples:
            return {}
        parts = [named(sample, self._names) for sample in samples]
        arrays = [{key: as_array(key, each[column_for(key, each, name)]) for key in task.columns} for each in parts]
        batch, padded = collate(arrays, self.padding(task), self.layouts.ragged(task.columns))
        for column in set(padded) - self._warned - set(self._pad):
            self._warned.add(column)
            if problem := self._padding_problem(column, task):
                message = (
                    f"shorter samples of {column!r} are padded with 0, {problem} Name it in `pad=` if that is meant."
                )
                warnings.warn(message, DevplaceWarning, stacklevel=2)
        return task.fit(batch, f"a batch of {name}")

    def _padding_problem(self, column: str, task: Task) -> str | None:
        if task.objective.targets.get(column, CROSS_ENTROPY) != CROSS_ENTROPY:
            return "and the loss counts those zeros. Write a loss function that masks them."
        is_masked = any(word in name.lower() for name in self._input_ranks for word in ("mask", "len"))
        if column in task.feeds and not is_masked and column not in self.padding(task):
            return "and the model has no mask or length as an input, so a sample's result may depend on its batch."
        return None
