"""Loading a source: from memory, from disk, or by converting and optimising it."""

import contextlib
import json
import os
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path

from devplace import tracing
from devplace.devices import CPU, backend_of
from devplace.errors import DevplaceWarning, FileError, RunError
from devplace.runtime.cache import keys
from devplace.runtime.cache.disk import MODEL_FILE, DiskCache
from devplace.runtime.cache.memory import ExecutorCache
from devplace.runtime.loaded import Facts, LoadedModel
from devplace.runtime.ort import Program, SessionSettings, warn_of_surprises
from devplace.runtime.ort.plan import ModelPlan
from devplace.runtime.sources import Conversion, Converted, ModelSource, UnknownInputs

# About what ONNX Runtime and the plan take for a node.
_NODE_BYTES = 4096
_BUILT_IN_BACKENDS = ("cpu", "cuda", "webgpu")
# Catching warnings changes the state of the whole process.
_converting = threading.Lock()


class ModelLoader:
    """For one source, as it was when the loader was made."""

    def __init__(
        self, source: ModelSource, fallback: Sequence[str], memory: ExecutorCache | None, disk: DiskCache | None
    ) -> None:
        self.source = source
        self._fallback = fallback
        self._memory, self._disk = memory, disk
        with tracing.span("digest", "cache"):
            self._digest = source.digest(disk)
        self._is_fresh = True
        self._keys: set[tuple[str, str]] = set()

    def load(self, conversion: Conversion, settings: SessionSettings) -> LoadedModel:
        backend = backend_of(settings.device)
        placement = (settings.device, self._fallback, backend.provider, backend.provider_options)
        rules = [keys.file_digest(Path(path), None) for path in conversion.rules]
        options = (conversion.inputs, conversion.outputs, conversion.int8, rules, settings.precision)
        disk_key = keys.digest(self._digest, options, placement, keys.environment())
        # A session's threads do not survive a fork, and it profiles only for the trace that it was opened in.
        trace = tracing.active()
        memory_key = keys.digest(disk_key, settings, os.getpid(), trace and trace.started_ns)
        self._keys.add((memory_key, disk_key))

        def load_anew() -> LoadedModel:
            if self._disk and (noted := self._disk.recall(disk_key)):
                raise UnknownInputs(*json.loads(noted))
            try:
                return self._from_disk(disk_key, settings) or self._build(disk_key, conversion, settings)
            except UnknownInputs as error:
                if self._disk and self._is_unchanged():  # Finding that out again would import onnx.
                    self._disk.note(disk_key, json.dumps([error.problems, error.readable, error.fed]))
                raise

        # The caller may destroy a CUDA stream, so a session that launches on one must not outlive the executor.
        memory = self._memory if settings.cuda_stream is None else None
        try:
            loaded = load_anew() if memory is None else memory.get(memory_key, load_anew)
        finally:
            self._is_fresh = False
        for message in loaded.facts.warnings:
            warnings.warn(message, DevplaceWarning, stacklevel=3)
        warn_of_surprises(loaded.program)
        return loaded

    def release(self) -> None:
        """Drop what was loaded from the memory cache."""
        for memory_key, _ in list(self._keys):
            if self._memory is not None:
                self._memory.invalidate(memory_key)

    def invalidate(self) -> None:
        self.release()
        for _, disk_key in list(self._keys):
            if self._disk is not None:
                self._disk.invalidate(disk_key)

    def _from_disk(self, key: str, settings: SessionSettings) -> LoadedModel | None:
        if self._disk is None:
            return None
        with tracing.span("check disk cache", "cache"):
            found = self._disk.find(key)
        if found is None:
            tracing.instant("disk cache miss", "cache")
            return None
        path, details = found
        try:
            program = Program(path, ModelPlan.from_json(details["plan"]), settings, optimized=settings.device == CPU)
        except RunError:
            self._disk.invalidate(key)
            return None
        tracing.instant("disk cache hit", "cache")
        return LoadedModel(program, Facts(*details["facts"]))

    def _build(self, key: str, conversion: Conversion, settings: SessionSettings) -> LoadedModel:
        from devplace.graph.files import save_onnx
        from devplace.graph.float16 import with_float16_products
        from devplace.runtime.ort.preparation import prepare, serialized

        with tracing.span("convert"):
            converted, messages = self._convert(conversion)
            model = with_float16_products(converted.model) if settings.precision == "float16" else converted.model
            model, plan = prepare(model, settings.device, self._fallback)
            facts = _facts(converted, plan, messages, settings)
        is_storable = converted.storable and settings.device.kind in _BUILT_IN_BACKENDS
        disk = self._disk if is_storable else None
        with disk.scratch() if disk else contextlib.nullcontext() as scratch:
            program = None
            if scratch is not None:
                with contextlib.suppress(RunError, FileError):  # The disk may be full.
                    if settings.device == CPU:
                        with serialized(model) as content:
                            program = Program(content, plan, settings, save_optimized=scratch / MODEL_FILE)
                    else:
                        # An optimised model has lost its pins, so it is the pinned one that is kept.
                        save_onnx(model, scratch / MODEL_FILE)
                        program = Program(scratch / MODEL_FILE, plan, settings)
            is_saved = program is not None
            if program is None:
                with serialized(model) as content:
                    program = Program(content, plan, settings)
            # Weights are views of their files, and have only now been read.
            if not self._is_unchanged():
                raise FileError(f"{self.source.name} has changed since it was opened. Make a new Executor.")
            if disk and scratch and is_saved:
                about = {"model": self.source.name, "device": str(settings.device)}
                with tracing.span("write disk cache", "cache"):
                    disk.store(key, scratch, about, {"plan": plan.to_json(), "facts": facts})
        return LoadedModel(program, facts)

    def _is_unchanged(self) -> bool:
        return (self._is_fresh and not self.source.is_file) or self.source.digest(self._disk) == self._digest

    def _convert(self, conversion: Conversion) -> tuple[Converted, list[str]]:
        """With the warnings, which those who get the model from a cache must hear too."""
        with _converting, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DevplaceWarning)
            converted = self.source.convert(conversion)
        for other in caught:
            if not issubclass(other.category, DevplaceWarning):
                warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
        ours = (str(warning.message) for warning in caught if issubclass(warning.category, DevplaceWarning))
        return converted, list(dict.fromkeys(ours))


def _facts(converted: Converted, plan: ModelPlan, messages: list[str], settings: SessionSettings) -> Facts:
    from devplace.graph.files import tensors
    from devplace.graph.guards import fed_lookups
    from devplace.graph.pins import source_operator
    from devplace.graph.rows import draws_random_numbers, row_dependence

    model = converted.model
    nbytes = sum(tensor.nbytes for tensor in tensors(model)) + _NODE_BYTES * (len(plan.nodes) + 1)
    shareable = not any(map(draws_random_numbers, model.graph.all_nodes()))
    ours = {key: text for key, text in model.metadata_props.items() if key.startswith("devplace.")}
    lookups = [
        (name, rows, "{} {!r}".format(*source_operator(node)))
        for node, name, rows in (() if settings.device == CPU else fed_lookups(model.graph))
    ]
    names, may_overflow = (converted.readable, converted.weights), settings.precision == "float16"
    return Facts(row_dependence(model), nbytes, shareable, *names, messages, ours, lookups, may_overflow)
