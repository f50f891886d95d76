"""All that changes as a model trains. A checkpoint holds this, and depends on neither the ranks nor the device."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from devplace.devices import Device
from devplace.distributed import Communicator, Part, UpdateRule
from devplace.distributed.strategy import BLOCK
from devplace.errors import TrainingError
from devplace.tensors import Array
from devplace.training.checkpoints import Checkpoint
from devplace.training.job import Job
from devplace.training.optim.resident import ResidentParameters
from devplace.tuning import Layout

# The state of a weight that gets no gradient decays into denormal numbers, which are slow on some processors.
_FLUSH_EVERY, _FLUSH_BELOW = 64, 1e-30


class Packing:
    """Where named arrays lie in one flat array. `shapes` are as the model stores them; a graph may want `layouts`."""

    def __init__(self, shapes: Mapping[str, Any], layouts: Mapping[str, Layout] | None = None) -> None:
        self.shapes, self.layouts = {name: list(shape) for name, shape in shapes.items()}, dict(layouts or {})
        ends = list(accumulate(map(math.prod, shapes.values()), initial=0))
        self.slices = {name: slice(start, stop) for name, start, stop in zip(shapes, ends, ends[1:], strict=False)}
        self.size = ends[-1]

    def axes(self, name: str) -> tuple[int, ...]:
        return self.layouts[name].axes if name in self.layouts else tuple(range(len(self.shapes[name])))

    def views(self, flat: Array) -> dict[str, Array]:
        """Each array in its layout, contiguous."""
        shapes = {name: [shape[axis] for axis in self.axes(name)] for name, shape in self.shapes.items()}
        return {name: flat[where].reshape(shapes[name]) for name, where in self.slices.items()}

    def as_stored(self, flat: Array) -> dict[str, Array]:
        """Views with the model's order of axes."""
        return {name: view.transpose(np.argsort(self.axes(name)).tolist()) for name, view in self.views(flat).items()}

    def pack(self, arrays: Mapping[str, Array]) -> Array:
        flat = np.empty(self.size, np.float32)
        for name, view in self.as_stored(flat).items():
            view[...] = arrays[name]
        return flat


class TrainState:
    """The weights, the optimizer's slots, batch norm's running statistics and the step."""

    def __init__(
        self,
        job: Job,
        communicator: Communicator,
        device: Device,
        packings: Mapping[str, Packing],
        rate: Callable[[int], float],
        run: Mapping[str, Any],
    ) -> None:
        self.samples, self.seconds = 0, 0.0
        self.strategy, self.packings, self.rate = job.strategy(), packings, rate
        self._optimizer, self._communicator, self._run = job.optimizer, communicator, run
        self._device = device if job.is_resident(self.strategy, device) else None
        self.resident: ResidentParameters | None = None
        self.statistics = np.zeros(packings["statistics"].size, np.float32)
        self.statistics_weight = 1.0
        """Each rank keeps its own statistics. This is their part in the consensus."""
        self._scratch = np.empty(BLOCK, np.float32)
        size, slots = packings["parameters"].size, self._optimizer.state_names
        rule = UpdateRule(size, slots, self._update, job.settings.clip_norm, self._device is not None)
        self.strategy.start(communicator, rule)

    @property
    def step(self) -> int:
        return self.strategy.steps

    @property
    def weights(self) -> dict[str, Array]:
        """Views of the parameters and the statistics, as the model stores them."""
        if self.resident is not None:
            self.resident.download()
        flat = {"parameters": self.strategy.parameters, "statistics": self.statistics}
        return {name: view for kind in flat for name, view in self.packings[kind].as_stored(flat[kind]).items()}

    @contextlib.contextmanager
    def consensus(self) -> Iterator[None]:
        """Collective. Inside the block, every rank has the one model that is evaluated and saved."""
        own = self.statistics.copy()
        with self.strategy.consensus():
            self.statistics[...] = self._mean_statistics()
            try:
                yield
            finally:
                self.statistics[...] = own

    def checkpoint(self) -> Checkpoint | None:
        """Collective. On rank 0, copies of everything."""
        if self.resident is not None:
            self.resident.download()
        arrays = self.strategy.state() | {"statistics": self._mean_statistics()}
        if self.statistics.size and (rows := self._communicator.gather(self.statistics)) is not None:
            arrays["replicas/statistics"] = rows
        if self._communicator.rank:
            return None
        if not all(np.isfinite(arrays[name]).all() for name in self.packings):
            raise TrainingError(
                f"the weights are not finite after step {self.step}, so training stops; the last checkpoint, if any, "
                "is kept. Lower the learning rate, or clip the gradient."
            )
        stored = {kind: Packing(packing.shapes) for kind, packing in self.packings.items()}
        return Checkpoint(self.step, self.seconds, self._run, self._shapes(), _repacked(arrays, self.packings, stored))

    def start_from(self, weights: Mapping[str, Array]) -> None:
        """Collective. Rank 0's are read."""
        leads = self._communicator.rank == 0
        self._load({kind: packing.pack(weights) for kind, packing in self.packings.items()} if leads else {})

    def restore(self, checkpoint: Checkpoint | None, path: Path) -> None:
        """Collective. Rank 0 has the checkpoint. Raises if it is another run's."""
        arrays = {}
        if checkpoint is not None:
            checkpoint.require_run(self._run, self._shapes(), path)
            stored = {kind: Packing(checkpoint.shapes[kind]) for kind in self.packings}
            arrays, self.seconds = _repacked(checkpoint.arrays, stored, self.packings), checkpoint.seconds
        self._load(arrays)

    def _shapes(self) -> dict[str, dict[str, list[int]]]:
        return {kind: packing.shapes for kind, packing in self.packings.items()}

    def _load(self, arrays: Mapping[str, Array]) -> None:
        self.strategy.restore({name: array for name, array in arrays.items() if not name.endswith("statistics")})
        if self.statistics.size:
            rows, ranks = arrays.get("replicas/statistics"), self._communicator.size
            if arrays and (rows is None or len(rows) != ranks):
                rows = np.tile(arrays["statistics"], (ranks, 1))
            self._communicator.scatter(rows, self.statistics)
        if self._device is not None:
            self.resident = ResidentParameters(self.strategy, self._optimizer, self._device)

    def _mean_statistics(self) -> Array:
        weighted = np.append(self.statistics, 1).astype(np.float64) * self.statistics_weight
        if self.statistics.size:
            self._communicator.allreduce(weighted)
        return (weighted[:-1] / (weighted[-1] or 1)).astype(np.float32)

    def _update(self, part: Part, step: int, updates: int) -> None:
        if self.resident is not None:
            self.resident.update(part.gradient, self.rate(step), updates + 1)
            return
        count = len(part.parameters)
        scratch = self._scratch[:count] if count <= BLOCK else np.empty(count, np.float32)
        self._optimizer.update(part.parameters, part.gradient, part.slots, scratch, self.rate(step), updates + 1)
        if updates % _FLUSH_EVERY == _FLUSH_EVERY - 1:
            for slot in part.slots:
                slot *= np.abs(slot, out=scratch) >= _FLUSH_BELOW


def _repacked(arrays: Mapping[str, Array], old: Mapping[str, Packing], new: Mapping[str, Packing]) -> dict[str, Array]:
    """Copies. Any array of a strategy that has one float for each parameter is taken to follow their layout."""
    repacked = {}
    for name, array in arrays.items():
        kind = "statistics" if name.endswith("statistics") else "parameters"
        if array.dtype == np.float32 and array.size and array.shape[-1:] == (old[kind].size,):
            rows = [new[kind].pack(old[kind].as_stored(row)) for row in array.reshape(-1, old[kind].size)]
            repacked[name] = rows[0] if array.ndim == 1 else np.reshape(rows, array.shape)
        else:
            repacked[name] = np.array(array)
    return repacked
