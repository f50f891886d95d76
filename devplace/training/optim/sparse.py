"""A built-in optimizer on a model with large tables, of which a step updates only the rows that it has read."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping

import numpy as np

from devplace.distributed import Part
from devplace.distributed.strategy import BLOCK, squared_norm
from devplace.errors import TrainingError
from devplace.net.recipes.rows import put_rows, sum_rows
from devplace.training.optim.groups import Group, Updater
from devplace.training.optim.optimizers import Optimizer
from devplace.training.tables import Tables


class SparseUpdater(Updater):
    """Gives what the dense update would. `groups` has those of the tables last, at places past the flat array."""

    tables: Tables

    def __init__(
        self,
        optimizer: Optimizer,
        lr: float,
        factor: Callable[[int], float],
        groups: Mapping[int, Group],
        tables: Tables,
    ) -> None:
        super().__init__(optimizer, lr, factor, groups)
        self.tables, self._clip_norm = tables, optimizer.settings.clip_norm
        self._runs = [bisect_right(self._starts, place) - 1 for place in list(groups)[-len(tables.arrays) :]]
        self.apart = {"parameters": tables.arrays} | {
            f"slots/{slot}": {name: np.zeros(table.shape, np.float32) for name, table in tables.arrays.items()}
            for slot in optimizer.state_names
        }
        tables.by_rows = {name: [arrays[name] for arrays in self.apart.values()] for name in tables.arrays}

    def __call__(self, part: Part, step: int, updates: int) -> None:
        gradients = {name: sum_rows(*rows) for (name, _), rows in self.tables.take_gradients().items()}
        squares, scale = sum(squared_norm(sums.reshape(-1)) for _, sums in gradients.values()), 1.0
        if not math.isfinite(squares):
            raise TrainingError(f"the gradient is not finite at step {step + 1}. Lower the learning rate, or clip it.")
        if self._clip_norm is not None:
            scale = min(1.0, self._clip_norm / (math.sqrt(squares + squared_norm(part.gradient)) + 1e-6))
        for cut in (slice(start, start + BLOCK) for start in range(0, len(part.parameters), BLOCK)):
            slots = tuple(slot[cut] for slot in part.slots)
            super().__call__(Part(cut, part.parameters[cut], part.gradient[cut] * scale, slots), step, updates)
        for run, (name, (ids, sums)) in zip(self._runs, gradients.items(), strict=True):
            whole = self.tables.by_rows[name]
            taken = [array.take(ids, 0) for array in whole]
            weights, *state = (rows.reshape(-1) for rows in taken)
            self._update(run, Part(slice(0), weights, sums.reshape(-1) * scale, tuple(state)), step, updates)
            for array, rows in zip(whole, taken, strict=True):
                put_rows(array, ids, rows)
