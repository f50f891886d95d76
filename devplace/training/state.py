"""All that changes as a model trains. A checkpoint holds this, and depends on neither the ranks nor the device."""

import contextlib
import copy
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from devplace.distributed import Communicator, ReplicaStrategy, Strategy, UpdateRule
from devplace.errors import DeviceError
from devplace.runtime.ort.pool import trim_host_pool
from devplace.tensors import Array
from devplace.training.checkpoints import Apart, Checkpoint, require_finite
from devplace.training.job import Job
from devplace.training.optim.groups import Updater
from devplace.training.packing import Packing
from devplace.training.scaling import LossScale

if TYPE_CHECKING:
    from devplace.training.device.mirror import Mirror
    from devplace.training.optim.following import NetUpdater

# The copies for a checkpoint of this size take the place of the passes' working memory, and do not add to it.
_MAKES_ROOM_FROM_BYTES = 32 << 20


class TrainState:
    """All that changes as a model trains, and so all that a checkpoint holds. Get one from `TrainStep.state`."""

    def __init__(self, stored: Mapping[str, Array]) -> None:
        self._stored = stored
        self.waiting: Checkpoint | None = None
        self.is_allocated = False
        self.seconds = 0.0
        self.notes: dict[str, Any] = {}
        self.loss_scale: LossScale | None = None
        self._mirror: Mirror | None = None
        """With one, the host's arrays are copies of the device's, and are as they were at the step `_downloaded_at`."""
        self._downloaded_at = 0
        self._viewed: dict[str, dict[str, Array]] = {}

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return self.strategy.steps if self.is_allocated else self.waiting.step if self.waiting else 0

    @property
    def weights(self) -> Mapping[str, Array]:
        """Each weight and running statistic by its name, as a new array on the host in the model's own layout."""
        return _Arrays(self._stored, lambda: ChainMap(self._views("statistics"), self._views("parameters")))

    @property
    def slots(self) -> dict[str, Mapping[str, Array]]:
        """Each of the optimizer's arrays of state, such as `velocity`, for each trained weight.

        With `optimizer="net"` there is one entry, `net`, which has the state by the names of its blobs.
        """
        kinds = (*self._optimizer.state_names, *self.updater.apart) if self.is_allocated else ()
        names = (kind.removeprefix("slots/") for kind in kinds if kind != "parameters")
        return {name: _Arrays({}, partial(self._views, f"slots/{name}")) for name in names}

    def allocate(
        self,
        job: Job,
        communicator: Communicator,
        packings: Mapping[str, Packing],
        updater: "Updater | NetUpdater",
        run: Mapping[str, Any],
        mirror: "Mirror | None" = None,
    ) -> None:
        self.loss_scale = LossScale(lambda: self.notes) if job.settings.precision == "float16" else None
        resident = mirror and mirror.resident_strategy(job, updater, packings["parameters"], self.loss_scale)
        self.strategy: Strategy = resident or job.strategy()
        self.packings, self.updater, self._mirror, self.is_resident = packings, updater, mirror, bool(resident)
        self._optimizer, self._communicator, self._run = job.optimizer, communicator, run
        self.statistics = np.zeros(packings["statistics"].size, np.float32)
        # Each rank keeps its own statistics, which count in the consensus by the samples that it has seen.
        self.usual_samples: int | None = None
        self._samples_seen = 0
        size, slots = packings["parameters"].size, self._optimizer.state_names
        # An updater with arrays of its own is given the whole gradient on every rank. It clips that.
        clip_norm, is_whole = None if updater.apart else job.settings.clip_norm, bool(updater.apart and not resident)
        self.strategy.start(communicator, UpdateRule(size, slots, updater, clip_norm, is_whole))
        # A gradient that the host must first download or unscale is not final when its stage ends.
        self.overlaps = self.strategy.overlaps and (self.is_resident or not (mirror or self.loss_scale))
        self.is_allocated = True

    def add_up(self, array: Array) -> None:
        # A sum over the ranks between two steps. Ranks that run ahead of each other must first meet.
        may_meet = self.strategy.in_step or isinstance(self.strategy, ReplicaStrategy)
        with contextlib.nullcontext() if may_meet else self.strategy.consensus():
            self._communicator.allreduce(array)

    def note_statistics(self, samples: int, *, synchronised: bool) -> None:
        # After a pass. Where they are synchronised, a rank with no samples gets those of the others.
        self._samples_seen += samples
        if synchronised:
            self._set_statistics(self._mean(self._own_statistics(), min(samples, 1)))

    @contextlib.contextmanager
    def consensus(self) -> Iterator[None]:
        # Collective. Inside the block, every rank has the one model that is evaluated and saved.
        own = self._own_statistics().copy()
        with self.strategy.consensus():
            self._set_statistics(self._mean_statistics())
            try:
                yield
            finally:
                self._set_statistics(own)

    def leave_device(self) -> None:
        # From then on the host's arrays are the state. Those of a device that has failed are not passed off as it.
        if self._mirror is not None:
            with contextlib.suppress(DeviceError):
                self._download()
                mirror, self._mirror = self._mirror, None
                mirror.memory.free()

    def changed_weights(self) -> dict[str, Array]:
        # Tables are too large to copy, so they are valid only until the next step.
        views, tables = self._views("parameters") | self._views("statistics"), self.updater.apart.get("parameters", {})
        return {name: view if name in tables else view.copy() for name, view in views.items()}

    def checkpoint(self) -> Checkpoint | None:
        # Collective. On rank 0, copies of everything but what lies `apart`.
        self._download()
        if self.strategy.parameters.nbytes >= _MAKES_ROOM_FROM_BYTES:
            trim_host_pool()
        arrays = self.strategy.state() | {"statistics": self._mean_statistics()}
        if self.statistics.size and (rows := self._communicator.gather(self.statistics)) is not None:
            arrays["replicas/statistics"] = rows
        if self._communicator.rank:
            return None
        for name in self.packings:  # Tables are checked as they are written.
            require_finite(arrays[name], self.step)
        arrays = _repacked(
            arrays, self.packings, {kind: Packing(each.shapes) for kind, each in self.packings.items()}, {}
        )
        notes = copy.deepcopy(self.notes)
        return Checkpoint(self.step, self.seconds, self._run, self._shapes(), arrays, notes, apart=self.updater.apart)

    def start_from(self, weights: Mapping[str, Array]) -> None:
        leads = self._communicator.rank == 0
        self._load({kind: packing.pack(weights) for kind, packing in self.packings.items()} if leads else {})

    def restore(self, checkpoint: Checkpoint | None) -> None:
        # Collective. Rank 0 has the checkpoint.
        arrays, self.waiting = {}, None
        if checkpoint is not None and self._communicator.rank == 0:
            checkpoint.require_run(self._run, self._shapes(), self.updater.apart)
            stored = {kind: Packing(checkpoint.shapes[kind]) for kind in self.packings}
            arrays = _repacked(checkpoint.arrays, stored, self.packings, checkpoint.apart)
            self.seconds = checkpoint.seconds
            # With another strategy or device, other weights may have been tables.
            for kind, own in self.updater.apart.items():
                saved = _named(checkpoint, kind)
                for name, array in own.items():
                    array[...] = saved.get(name, 0)
        self._load(arrays)
        self.notes = self._communicator.allgather(checkpoint and checkpoint.notes)[0]

    def _views(self, name: str) -> dict[str, Array]:
        kind = "statistics" if name == "statistics" else "parameters"
        if not self.is_allocated:
            return _named(self.waiting, name) if self.waiting else {}
        self._download()
        if name not in self._viewed:
            slots = zip(self._optimizer.state_names, self.strategy.slots, strict=True)
            flat = {"parameters": self.strategy.parameters, "statistics": self.statistics}
            flat |= {f"slots/{slot}": array for slot, array in slots}
            dense = self.packings[kind].as_stored(flat[name]) if name in flat else {}
            self._viewed[name] = dense | self.updater.apart.get(name, {})
        return self._viewed[name]

    def _download(self) -> None:
        if self._mirror is not None and self._downloaded_at != self.step:
            self._own_statistics()
            self._mirror.download_weights()
            self._downloaded_at = self.step

    def _own_statistics(self) -> Array:
        if self._mirror is not None:
            self._mirror.download_statistics(self.statistics)
        return self.statistics

    def _set_statistics(self, values: Array) -> None:
        self.statistics[...] = values
        if self._mirror is not None:
            self._mirror.upload_statistics(self.statistics)

    def _shapes(self) -> dict[str, dict[str, list[int]]]:
        return {kind: packing.shapes for kind, packing in self.packings.items()}

    def _load(self, arrays: Mapping[str, Array]) -> None:
        self.strategy.restore({name: array for name, array in arrays.items() if not name.endswith("statistics")})
        for array in (array for own in self.updater.apart.values() for array in own.values()):
            self._communicator.broadcast(array.ravel("K"))
        if self.statistics.size:
            rows, ranks = arrays.get("replicas/statistics"), self._communicator.size
            if arrays and (rows is None or len(rows) != ranks):
                rows = np.tile(arrays["statistics"], (ranks, 1))
            self._communicator.scatter(rows, self.statistics)
        if self._mirror is not None:
            self._mirror.upload_statistics(self.statistics)
            self._mirror.upload_weights()
            self._downloaded_at = self.step

    def _mean_statistics(self) -> Array:
        samples = self._samples_seen if self.usual_samples is None else self.usual_samples
        return self._mean(self.statistics, samples)

    def _mean(self, values: Array, weight: int) -> Array:
        """Over the ranks. Where none has any weight, they count alike."""
        if not values.size:
            return values
        weighted = np.append(values, 1).astype(np.float64) * (weight or 2.0**-60)
        self._communicator.allreduce(weighted)
        return np.array(weighted[:-1] / weighted[-1], np.float32)


class _Arrays(Mapping[str, Array]):
    """The arrays as they are when each is read. Those that change hide the stored ones."""

    def __init__(self, stored: Mapping[str, Array], changing: Callable[[], Mapping[str, Array]]) -> None:
        self._stored, self._changing = stored, changing

    def __getitem__(self, name: str) -> Array:
        changing = self._changing()
        return np.array(changing[name] if name in changing else self._stored[name], order="C")

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._changing(), *self._stored]))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _named(checkpoint: Checkpoint, kind: str) -> dict[str, Array]:
    packing = Packing(checkpoint.shapes["statistics" if kind == "statistics" else "parameters"])
    flat = packing.as_stored(checkpoint.arrays[kind]) if kind in checkpoint.arrays else {}
    return flat | dict(checkpoint.apart.get(kind, {}))


def _repacked(
    arrays: Mapping[str, Array], old: Mapping[str, Packing], new: Mapping[str, Packing], apart: Apart
) -> dict[str, Array]:
    """Copies. Any array of a strategy that has one float for each parameter is taken to follow their layout."""
    repacked = {}
    for name, array in arrays.items():
        kind = "statistics" if name.endswith("statistics") else "parameters"
        if array.dtype == np.float32 and (array.size or name in apart) and array.shape[-1:] == (old[kind].size,):
            named = (old[kind].as_stored(array[index]) for index in np.ndindex(array.shape[:-1]))
            rows = [new[kind].pack({**row, **apart.get(name, {})}) for row in named]
            repacked[name] = rows[0] if array.ndim == 1 else np.reshape(rows, (*array.shape[:-1], new[kind].size))
        else:
            repacked[name] = np.array(array)
    return repacked
