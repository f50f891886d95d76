"""Between a run's flat arrays and a checkpoint, which depends on neither the ranks, the device nor the tuning."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from devplace.errors import DevplaceWarning, TrainingError
from devplace.tensors import Array
from devplace.training.checkpoints import Checkpoint
from devplace.training.job import Job
from devplace.training.packing import Packing
from devplace.training.settings import option

# With other values of these, the saved step and state would mean something else.
_FIXED = {"samples": "the number of samples", "objective": "the loss", "frozen_weights": "the frozen weights"}
_FIXED |= {name: option(name) for name in ("batch_size", "accumulate", "shuffle", "seed", "optimizer")}
# These may be changed on purpose, or forgotten by mistake.
_NOTED = {"data": "the data", "loss_description": "the loss"}
_NOTED |= {name: option(name) for name in ("lr", "momentum", "nesterov", "betas", "epsilon", "weight_decay")}
_NOTED |= {name: option(name) for name in ("schedule", "warmup_steps", "decay_at", "decay_factor")}
_NOTED |= {name: option(name) for name in ("clip_norm", "sync_batch_norm", "strategy", "strategy_options")}


class Resumption:
    def __init__(self, job: Job, seed: int, parameters: Packing, statistics: Packing) -> None:
        task, settings = job.task, asdict(job.settings)
        self._packings = {"parameters": parameters, "statistics": statistics}
        run = {name: settings[name] for name in (*_FIXED, *_NOTED) if name in settings}
        run |= {"seed": seed, "lr": job.lr, "samples": len(task.feed), "objective": task.objective.kind or "own"}
        run |= {"data": task.feed.fingerprint(), "loss_description": task.objective.description}
        run["frozen_weights"] = task.checksum(task.trainable.frozen)
        self._run: dict[str, Any] = json.loads(json.dumps(run, default=str))

    def checkpoint(self, step: int, seconds: float, state: Mapping[str, Array]) -> Checkpoint:
        """It holds copies, in the layouts that the model stores."""
        stored = {kind: Packing(packing.shapes) for kind, packing in self._packings.items()}
        shapes = {kind: {name: list(shape) for name, shape in each.shapes.items()} for kind, each in stored.items()}
        return Checkpoint(step, seconds, self._run, shapes, _repacked(state, self._packings, stored))

    def state(self, checkpoint: Checkpoint, path: Path) -> dict[str, Array]:
        """The arrays, in this run's layouts. Raises if the checkpoint is another run's."""
        stored = {
            kind: Packing({name: tuple(shape) for name, shape in checkpoint.shapes[kind].items()})
            for kind in self._packings
        }
        for kind, packing in self._packings.items():
            for name in (*stored[kind].shapes, *packing.shapes):
                if (then := stored[kind].shapes.get(name)) != (now := packing.shapes.get(name)):
                    raise TrainingError(
                        f"cannot resume from {path}: it belongs to another model. The weight {name!r} was "
                        f"{_trained(then)}, and is now {_trained(now)}. Give the same net and --freeze."
                    )
        for name, label in _FIXED.items():
            if (then := checkpoint.run.get(name)) != self._run[name]:
                raise TrainingError(
                    f"cannot resume from {path}: {label} was {then}, and is now {self._run[name]}. "
                    "Give what the run began with, or start a new run from its model."
                )
        for name, label in _NOTED.items():
            if (then := checkpoint.run.get(name, self._run[name])) != self._run[name]:
                message = f"{label} was {then} before the checkpoint, and is {self._run[name]} from here on."
                warnings.warn(message, DevplaceWarning, stacklevel=2)
        return _repacked(checkpoint.arrays, stored, self._packings)


def _repacked(arrays: Mapping[str, Array], old: Mapping[str, Packing], new: Mapping[str, Packing]) -> dict[str, Array]:
    """Any array of a strategy that has one float for each parameter is taken to follow the parameters' layout."""
    repacked = {}
    for name, array in arrays.items():
        kind = "statistics" if name.endswith("statistics") else "parameters"
        follows = array.dtype == np.float32 and array.size and array.shape[-1:] == (old[kind].size,)
        repacked[name] = old[kind].repack(array, new[kind]) if follows else np.array(array)
    return repacked


def _trained(shape: tuple[int, ...] | None) -> str:
    return "not trained" if shape is None else f"trained with the shape {list(shape)}"
