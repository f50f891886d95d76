"""`optimizer="net"`: the update that a Caffe2 net's own operators make, from the state in its checkpoint."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from devplace.distributed import Communicator, Part
from devplace.errors import TrainingError
from devplace.net import Model
from devplace.net.copies import originals
from devplace.net.recipes.outline import in_replica
from devplace.net.recipes.reading import read_recipe
from devplace.net.recipes.recipe import run
from devplace.net.recipes.state import stored_value
from devplace.net.saved_blobs import write_checkpoint
from devplace.net.versions import net_effects
from devplace.tensors import Array
from devplace.training.model.weights import listed
from devplace.training.packing import Packing
from devplace.training.tables import Tables, aligned_copy, lookups, source_of
from devplace.training.task import Task

_STATE = "slots/net"


class NetUpdater:
    """Every rank makes the whole update, as each of Caffe2's replicas did. `factor` scales the net's own rate."""

    def __init__(
        self,
        model: Model,
        replicas: int,
        task: Task,
        lr: float | None,
        factor: Callable[[int], float],
        ranks: Communicator,
    ) -> None:
        self._model, self._lr, self._factor = model, lr, factor
        self.given_lr: float | None = None
        self._originals, trained = originals(model.init), task.trainable.parameters
        self._like, frozen = trained[0], {name for x in task.trainable.frozen for name in task.trainable.roles[x].names}
        self._recipe = recipe = read_recipe(model, frozen, like=self._like)
        self._require_match(task, replicas)
        self._lookups = {(self._own(each.table), each.output): each for each in recipe.lookups}
        for table, output in self._lookups:
            if sum(source_of(node) == output for node in lookups(task.model.graph, table)) != 1:
                raise TrainingError(
                    f"the net updates some rows of {table!r}, but the loss does not read it by lookups such as "
                    f"{output!r} alone. Train on the net's own loss, or choose another `optimizer=`."
                )
        arrays = task.arrays(dict.fromkeys(table for table, _ in self._lookups))
        self.tables = Tables(task.model.graph, arrays, list(self._lookups), ranks) if arrays else None
        stored = {blob: stored_value(model, blob) for blob in recipe.stored if self._own(blob) not in trained}
        fed = {rate.source for rate in recipe.rates}
        if missing := [blob for blob, value in stored.items() if value is None and blob not in fed]:
            raise TrainingError(
                f"the net's optimizer reads {listed(missing)}, which its weights lack. Add these from the init net, as "
                "in devplace.load(net, init_net).with_weights(devplace.load(net, checkpoint).weights)."
            )
        self._stored = {blob: value for blob, value in stored.items() if value is not None}
        if recipe.rates and not recipe.rates[0].base and lr is None:
            raise TrainingError(
                f"the net's learning rate, {recipe.rates[0].source!r}, is 0 or missing, so a script set it. Give `lr=`."
            )
        self._for_rate = recipe.needed_for(recipe.rates[0].value) if recipe.rates else []
        self._fed_rates = [rate for rate in recipe.rates if rate.value in recipe.stored.values()]

    def allocated(self, packing: Packing) -> Self:
        recipe, self._packing, self._gradient = self._recipe, packing, np.zeros(packing.size, np.float32)
        gradients = packing.as_stored(self._gradient)
        # A frozen weight adds nothing to a norm over all gradients.
        self._values = {
            number: gradients[name]
            if (name := self._own(blob)) in gradients
            else np.zeros_like(self._model.weights[name])
            for blob, number in recipe.gradients.items()
        }
        layouts = {n: gradients[name] for blob, n in recipe.stored.items() if (name := self._own(blob)) in gradients}
        layouts |= {
            n: layouts[w] for each in recipe.instructions for w in each.inputs if w in layouts for n in each.inputs
        }
        state = {}
        for blob, value in self._stored.items():
            if blob in recipe.results:
                # Passes over arrays that are laid out alike are many times faster.
                like = layouts.get(recipe.stored[blob])
                if like is not None and like.shape == value.shape:
                    state[blob] = np.empty_like(like, value.dtype)
                    state[blob][...] = value
                else:
                    state[blob] = aligned_copy(value)
            self._values[recipe.stored[blob]] = state.get(blob, value)
        self.apart = {"parameters": self.tables.arrays if self.tables else {}, _STATE: state}
        for blob, table in recipe.changed_by_rows().items():
            if self.tables and (array := state.get(blob, self.tables.arrays.get(self._own(blob)))) is not None:
                self.tables.by_rows.setdefault(self._own(table), []).append(array)
        self._is_bound = False
        return self

    def rate(self, step: int) -> float:
        if not self._recipe.rates:
            return 0.0
        rates = self._rates(
            step, values := {n: self._values[n].copy() for x in self._for_rate for n in x.inputs if n in self._values}
        )
        run(self._for_rate, values, rates)
        return abs(float(values[self._recipe.rates[0].value].item()))

    def __call__(self, part: Part, step: int, updates: int) -> None:
        recipe = self._recipe
        if not self._is_bound:
            weights = self._packing.as_stored(part.parameters) | self.apart["parameters"]
            self._values |= {
                n: weights[name] for blob, n in recipe.stored.items() if (name := self._own(blob)) in weights
            }
            self._is_bound = True
        values, scale = dict(self._values), recipe.seed * recipe.machines
        np.multiply(part.gradient, scale, out=self._gradient)
        for key, (ids, rows) in self.tables.take_gradients().items() if self.tables else ():
            if not math.isfinite(np.vdot(rows, rows)):
                raise TrainingError(f"the gradient of {key[0]!r} is not finite at step {step + 1}. Lower the rate.")
            values[self._lookups[key].ids], values[self._lookups[key].values] = (
                ids,
                rows * scale if scale != 1 else rows,
            )
        with np.errstate(all="ignore"):
            run(recipe.instructions, values, self._rates(step, values))
        homes = ((self._values.get(recipe.stored.get(blob, -1)), values[n]) for blob, n in recipe.results.items())
        for home, value in [(home, value.copy()) for home, value in homes if home is not None and home is not value]:
            home[...] = value.reshape(home.shape)

    def learned_state(self) -> dict[str, Array]:
        """The state that depends on the weights or their gradients, unlike counters and rates."""
        recipe, state = self._recipe, self.apart[_STATE]
        weights = (number for blob, number in recipe.stored.items() if self._own(blob) in self._packing.shapes)
        reached = {*recipe.gradients.values(), *weights}
        for instruction in recipe.instructions:
            reached.update(() if reached.isdisjoint(instruction.inputs) else instruction.outputs)
        return {blob: array for blob, array in state.items() if recipe.results[blob] in reached}

    def outcome(self, arrays: Mapping[str, Any], gradients: Mapping[str, Any], step: int) -> dict[str, Any]:
        """What the weights and the state become, where `arrays` stand in for some of them. Nothing else is changed."""
        recipe, state, scale = self._recipe, self.apart[_STATE], self._recipe.seed * self._recipe.machines
        names = {blob: blob if blob in state else self._own(blob) for blob in recipe.stored}
        values = dict(self._values)
        for blob, number in recipe.stored.items():
            if names[blob] in arrays or blob in state:
                values[number] = (arrays[names[blob]] if names[blob] in arrays else state[blob]).copy()
        for blob, number in recipe.gradients.items():
            if (gradient := gradients.get(self._own(blob))) is not None:
                values[number] = gradient * scale if scale != 1 else gradient
        with np.errstate(all="ignore"):
            run(recipe.instructions, values, self._rates(step, values))
        changing = {*arrays, *state}
        return {names[blob]: values[number] for blob, number in recipe.results.items() if names.get(blob) in changing}

    def keep(self, state: Mapping[str, Array]) -> None:
        for blob, value in state.items():
            home = self.apart[_STATE][blob]
            home[...] = value.reshape(home.shape)

    def write(self, path: Path, weights: Mapping[str, Array]) -> None:
        """All the blobs that the net came with, as they are now, for each of its replicas."""
        model, changed = self._model, {**weights, **self.apart[_STATE]}
        blobs = {}
        for blob in dict.fromkeys([*model.weights, *net_effects(model.net).reads]):
            names = (self._own(blob), twin := in_replica(blob, self._like), self._own(twin))
            values = (changed[name] for name in names if name in changed)
            stored = (value for name in (blob, twin) if (value := stored_value(model, name)) is not None)
            if (value := next(values, None)) is not None or (value := next(stored, None)) is not None:
                blobs[blob] = value
        mutexes = dict.fromkeys(op.inputs[0] for op in model.net.ops if op.type == "AtomicIter")
        write_checkpoint(path, blobs, mutexes)

    def _own(self, blob: str) -> str:
        return self._originals.get(blob, blob)

    def _rates(self, step: int, values: dict[int, Array]) -> dict[int, float]:
        """Put the rates that a script would feed into `values`, and give the factors for those that are computed."""
        if not (rates := self._recipe.rates):
            if (self._lr, self.given_lr, self._factor(step)) != (None, None, 1):
                raise TrainingError("the net's optimizer has no rate to change. Leave out `lr=` and the schedule.")
            return {}
        first = abs(rates[0].base)
        wanted = (
            (first if self._lr is None else self._lr) * self._factor(step) if self.given_lr is None else self.given_lr
        )
        for rate in self._fed_rates:
            values[rate.value] = np.array(
                [wanted * rate.base / first if first else math.copysign(wanted, rate.base)], "f"
            )
        return {rate.value: wanted / first for rate in rates} if first and wanted != first else {}

    def _require_match(self, task: Task, replicas: int) -> None:
        # The source makes one replica's loss stand for all only if it knows it for a loss.
        replicas = replicas if set(task.source.losses()).issuperset(self._recipe.losses) else 1
        if replicas != self._recipe.replicas:
            raise TrainingError(
                f"the net's optimizer adds up {self._recipe.replicas} replicas, and the loss is that of {replicas}. "
                "Leave out `loss=`, or take one replica with `devplace edit`."
            )
        for value in (value for value in task.model.graph.outputs if value.name in self._recipe.losses):
            if any(size != 1 for size in value.shape or ()):
                raise TrainingError(
                    f"the net's loss {value.name!r} has many values. Caffe2 descends their sum, not their mean. "
                    "Append an AveragedLoss and scale the rate, or choose another `optimizer=`."
                )
        updated, trained = [self._own(blob) for blob in self._recipe.weights], task.trainable.parameters
        if others := [name for name in trained if name not in updated]:
            raise TrainingError(
                f"the net's optimizer does not update {listed(others)}. Name these with `freeze=`, or choose another "
                "`optimizer=`."
            )
        if others := [name for name in updated if name not in trained]:
            raise TrainingError(
                f"the net's optimizer updates {listed(others)}, which the loss does not depend on. Train on the net's "
                "own loss, or choose another `optimizer=`."
            )
