"""A loaded model, with what it has learnt about each shape of input that it has seen."""

import threading
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from devplace.data.conforming import conform
from devplace.devices import CPU
from devplace.errors import DataError, DevplaceWarning, RunError, suggestion
from devplace.runtime.ort import DeviceTensor, Program, Tensor
from devplace.tensors import Array, DType

_MAX_WORKSPACES = 256


class Facts(NamedTuple):
    """What was found out when the model was prepared, as plain JSON data."""

    row_dependence: str
    """Why calls cannot be joined; empty if they can."""
    nbytes: int
    shareable: bool
    """False for a model that draws random numbers: its session has a state."""
    readable: Sequence[str]
    weights: Sequence[str]
    warnings: Sequence[str]
    metadata: Mapping[str, str]
    """Our own entries among the model's."""
    lookups: Sequence[tuple[str, int, str]]
    """Each input that indexes a table, the table's rows and the operator. Empty on the CPU, which checks by itself."""
    may_overflow: bool
    """Its products were converted to float16."""


@dataclass(slots=True)
class Workspace:
    """For inputs of one type and shape, which were checked once."""

    is_exact: bool
    """They need no conversion."""
    on_host: bool
    rows: int
    group: str | None
    """Calls of one group can be joined. None for a call that must run alone."""
    samples: Mapping[str, tuple[DType, tuple[int, ...]]] = field(default_factory=dict)
    """In a group, the type and shape of one row of each input."""


class LoadedModel:
    """A program, what is known of its model, and the checks that inputs of each type and shape have passed."""

    def __init__(self, program: Program, facts: Facts) -> None:
        self.program = program
        self.facts = facts
        self._workspaces: dict[Hashable, Workspace] = {}
        self._lock = threading.Lock()

    def known(self, inputs: dict[str, Any]) -> Workspace | None:
        """The workspace of earlier inputs that were like these."""
        return self._workspaces.get(_signature(inputs))

    def admit(self, inputs: dict[str, Any]) -> tuple[Workspace, Mapping[str, Any]]:
        """The inputs as the model takes them, or a DataError."""
        feeds = self._conform(inputs)
        signature = _signature(inputs)
        if (workspace := self._workspaces.get(signature)) is None:
            workspace = self._workspace(feeds, is_exact=signature is not None and _is_same(inputs, feeds))
            if signature is not None:
                with self._lock:
                    if len(self._workspaces) >= _MAX_WORKSPACES:
                        del self._workspaces[next(iter(self._workspaces))]
                    self._workspaces[signature] = workspace
        return workspace, feeds

    def run(
        self, workspace: Workspace, feeds: Mapping[str, Any], out: Mapping[str, Tensor] | None, keep_on_device: bool
    ) -> dict[str, Any]:
        program = self.program
        if self.facts.lookups:
            self._check_indices(feeds)
        if workspace.on_host and not out and not keep_on_device:
            return self._watched(program.run(feeds)) if self.facts.may_overflow else program.run(feeds)
        out = out or {}
        _refuse_overlap(feeds, out)
        targets = dict.fromkeys(program.outputs, program.device if keep_on_device else CPU)
        made = program.bind(outputs={**targets, **out}).run(feeds)
        if keep_on_device:
            made = {name: DeviceTensor.over(x) if isinstance(x, np.ndarray) else x for name, x in made.items()}
        return self._watched({name: out[name] if name in out else made[name] for name in program.outputs})

    def run_joined(
        self, calls: Sequence[Mapping[str, bytes]], workspaces: Sequence[Workspace]
    ) -> list[dict[str, Array]]:
        """One run for calls of one group, given the bytes of their inputs."""
        edges = [0, *accumulate([workspace.rows for workspace in workspaces])]
        feeds: dict[str, Array] = {
            name: np.ndarray((edges[-1], *shape), dtype, bytearray().join([call[name] for call in calls]))
            for name, (dtype, shape) in workspaces[0].samples.items()
        }
        self._check_indices(feeds)
        joined = self._watched(self.program.run(feeds))
        if len(calls) == 1:
            return [joined]
        results: list[dict[str, Array]] = [{} for _ in calls]
        for name, array in joined.items():
            if array.shape[:1] != (edges[-1],):
                raise RunError(
                    f"the output {name!r} has the shape {array.shape} for {edges[-1]} rows. Run calls alone."
                )
            # Copies, so that a result holds neither the whole batch's memory nor other callers' answers.
            for result, (start, end) in zip(results, pairwise(edges), strict=True):
                result[name] = array[start:end].copy()
        return results

    def _check_indices(self, feeds: Mapping[str, Tensor]) -> None:
        for name, rows, source in self.facts.lookups:
            if isinstance(ids := feeds[name], np.ndarray) and (wrong := ids[(ids < -rows) | (ids >= rows)]).size:
                raise RunError(
                    f"the operator {source} failed: the index {wrong[0]} in {name!r} is out of range for its {rows} "
                    "rows. Check the inputs' values."
                )

    def _watched(self, outputs: dict[str, Any]) -> dict[str, Any]:
        for name, y in outputs.items() if self.facts.may_overflow else ():
            if isinstance(y, np.ndarray) and y.dtype.kind == "f" and not np.isfinite(y).all():
                message = f'the output {name!r} is not finite, as when float16 overflows. Try `precision="tf32"`.'
                warnings.warn(message, DevplaceWarning, stacklevel=2)
        return outputs

    def _conform(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        specs = self.program.inputs
        takes = ", ".join(f"{name!r} as {spec}" for name, spec in specs.items()) or "no input"
        for name in inputs:
            if name not in specs and name not in self.facts.readable:
                raise DataError(f"the model has no input {name!r}.{suggestion(str(name), specs)} It takes {takes}.")
            if name not in specs and name in self.facts.weights:
                raise DataError(f"{name!r} is a weight of the model, which takes {takes}. Name it as an input.")
        if missing := [name for name in specs if name not in inputs]:
            raise DataError(f"the input {missing[0]!r} is missing. The model takes {takes}.")
        return {
            name: inputs[name] if isinstance(inputs[name], DeviceTensor) else conform(name, inputs[name], spec)
            for name, spec in specs.items()
        }

    def _workspace(self, feeds: Mapping[str, Tensor], is_exact: bool) -> Workspace:
        on_host = not any(isinstance(x, DeviceTensor) for x in feeds.values())
        lengths = {x.shape[0] if x.shape else 0 for x in feeds.values()}
        has_text = any(x.dtype.hasobject for x in feeds.values())  # Its bytes are only addresses.
        if self.facts.row_dependence or has_text or not on_host or len(lengths) != 1 or 0 in lengths:
            return Workspace(is_exact, on_host, 1, None)
        samples = {name: (x.dtype, tuple(x.shape[1:])) for name, x in feeds.items()}
        # A string, as it keeps its hash.
        return Workspace(is_exact, on_host, lengths.pop(), f"{id(self)} {samples}", samples)


def _signature(inputs: Mapping[str, Any]) -> Hashable:
    """None for what has no dtype and shape, such as a list."""
    signature: tuple[Hashable, ...] = ()
    try:
        for name, x in inputs.items():
            signature += (name, type(x), x.dtype, tuple(x.shape))
    except (AttributeError, TypeError):
        return None
    return signature


def _is_same(inputs: Mapping[str, Any], feeds: Mapping[str, Tensor]) -> bool:
    return inputs.keys() == feeds.keys() and _signature(inputs) == _signature({name: feeds[name] for name in inputs})


def _refuse_overlap(feeds: Mapping[str, Tensor], out: Mapping[str, Tensor]) -> None:
    """ONNX Runtime would overwrite the memory while it still had to read it."""
    for name, buffer in out.items():
        if not isinstance(buffer, np.ndarray | DeviceTensor):
            raise DataError(f"the buffer for {name!r} is a {type(buffer).__name__}. Give an array or a DeviceTensor.")
    pairs = [*((output, feed) for output in out.items() for feed in feeds.items()), *combinations(out.items(), 2)]
    for (name, first), (other, second) in pairs:
        both_arrays = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
        if first is second or (both_arrays and np.may_share_memory(first, second)):
            raise DataError(f"the buffer for the output {name!r} overlaps {other!r}. Give it memory of its own.")
