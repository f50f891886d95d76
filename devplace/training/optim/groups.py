"""Parameter groups, and the update of the flat parameters by the optimizer of each."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from devplace.distributed import Part
from devplace.distributed.strategy import BLOCK
from devplace.errors import UsageError, suggestion
from devplace.tensors import Array
from devplace.training.optim.fused import fastest_update
from devplace.training.optim.optimizers import Optimizer

if TYPE_CHECKING:
    from devplace.training.model.trainable import Trainable
    from devplace.training.settings import Settings
    from devplace.training.tables import Tables

# The state of a weight that gets no gradient decays into denormal numbers, which are slow on some processors.
_FLUSH_EVERY, _FLUSH_BELOW = 64, 1e-30


class Group(NamedTuple):
    lr: float
    weight_decay: float


def groups_of(trainable: "Trainable", settings: "Settings", lr: float) -> dict[str, Group]:
    """For each parameter. Where globs overlap, the later one wins for what it sets."""
    groups = dict.fromkeys(trainable.parameters, Group(lr, settings.weight_decay))
    for glob, options in settings.groups.items():
        if not (names := trainable.matching(glob)):
            hint = suggestion(glob, trainable.parameters) or " The plan lists them."
            raise UsageError(f"the group {glob!r} matches no trained weight.{hint}")
        groups.update((name, groups[name]._replace(**options)) for name in names)
    return groups


class Updater:
    """Called by a strategy, perhaps on another thread. `factor` is the schedule, as a part of the peak rate."""

    tables: "Tables | None" = None

    def __init__(
        self, optimizer: Optimizer, lr: float, factor: Callable[[int], float], groups: Mapping[int, Group]
    ) -> None:
        """`groups` has each parameter's, by where it begins in the flat array."""
        self._lr, self._factor = lr, factor
        self.apart: dict[str, dict[str, Array]] = {}
        """Weights and state outside the flat arrays, by kind and name. With any, it needs the whole gradient."""
        self.given_lr: float | None = None
        """Takes the place of the schedule's rate. A group's own rate keeps its proportion to it."""
        self.runs = dict(next(run) for _, run in groupby(groups.items(), lambda item: item[1]))
        """The group of each stretch of neighbours that have one, by where it begins."""
        self._starts, self._peaks = list(self.runs), [group.lr for group in self.runs.values()]
        self._by_decay = {
            decay: type(optimizer)(replace(optimizer.settings, weight_decay=decay))
            for decay in {group.weight_decay for group in groups.values()} - {optimizer.settings.weight_decay}
        } | {optimizer.settings.weight_decay: optimizer}
        self._updates = [fastest_update(self.optimizer_of(group)) for group in self.runs.values()]
        self._scratch = np.empty(BLOCK, np.float32)

    def optimizer_of(self, group: Group) -> Optimizer:
        return self._by_decay[group.weight_decay]

    def rate(self, step: int, peak: float | None = None) -> float:
        if self.given_lr is None:
            return (self._lr if peak is None else peak) * self._factor(step)
        return (
            self.given_lr if peak is None or peak == self._lr else peak * (self.given_lr / self._lr if self._lr else 1)
        )

    def __call__(self, part: Part, step: int, updates: int) -> None:
        if len(self._starts) == 1:
            self._update(0, part, step, updates)
            return
        first, end = part.where.start, part.where.start + len(part.parameters)
        for run in range(bisect_right(self._starts, first) - 1, bisect_right(self._starts, end - 1)):
            stop = self._starts[run + 1] if run + 1 < len(self._starts) else end
            cut = slice(max(self._starts[run] - first, 0), stop - first)
            piece = Part(cut, part.parameters[cut], part.gradient[cut], tuple(slot[cut] for slot in part.slots))
            self._update(run, piece, step, updates)

    def _update(self, run: int, part: Part, step: int, updates: int) -> None:
        count, rate = len(part.parameters), self.rate(step, self._peaks[run])
        scratch = self._scratch[:count] if count <= BLOCK else np.empty(count, np.float32)
        self._updates[run](part.parameters, part.gradient, part.slots, scratch, rate, updates + 1)
        if updates % _FLUSH_EVERY == _FLUSH_EVERY - 1:
            for slot in part.slots:
                slot *= np.abs(slot, out=scratch) >= _FLUSH_BELOW
