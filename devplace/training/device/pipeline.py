"""Programs that run on a device's queue, one after another, and are replayed as CUDA graphs where that is safe."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Self, cast

import numpy as np

from devplace import tracing
from devplace.devices import CPU
from devplace.errors import DevplaceWarning
from devplace.runtime.ort import Program, Tensor
from devplace.runtime.ort.work_queue import WorkQueue
from devplace.training.passes.stages import Stage

# By then cuDNN has its plans, and the arena its size.
_RUNS_BEFORE_CAPTURE, _MOST_FAILED_CAPTURES = 2, 3


class DevicePipeline:
    """One program for each stage. What is not `resident` is fed to `run`, or handed from stage to stage.

    A captured graph goes on using addresses that the arena counts as free. So it is dropped as soon as another
    pipeline may have taken memory to keep, as a kernel does that rearranges its weights.
    """

    def __init__(
        self,
        queue: WorkQueue,
        stages: Sequence[Stage],
        programs: Sequence[Program],
        resident: Collection[str],
        *,
        replays: bool,
    ) -> None:
        self.stages, self.programs, self._queue = stages, programs, queue
        made = {name for program in programs for name in program.outputs}
        self._last_reader = {name: index for index, program in enumerate(programs) for name in program.inputs}
        self._handed_on = (made & self._last_reader.keys()) - {name for stage in stages for name in stage.sums}
        self._needed = [[name for name in program.inputs if name not in resident] for program in programs]
        self.uploaded = {
            name: program.inputs[name]
            for program, needed in zip(programs, self._needed, strict=True)
            for name in needed
            if name not in made and name in program.inputs_on_device
        }
        """What is fed, and read on the device."""
        self.on_device = {*resident, *self._handed_on}
        self._needs_host = not all(
            each.crossings and each.crossings.is_empty and each.outputs.keys() <= self.on_device for each in programs
        )
        self._is_fixed = all(spec.nbytes is not None for program in programs for spec in program.inputs.values())
        self.replays = replays and queue.can_capture and self._is_fixed and not self._needs_host
        self._graphs: list[Callable[[], None]] = []
        self._runs = self._runs_in_era = self._failed_captures = 0
        self._era = queue.era = queue.era + 1

    def bind(self, memory: Mapping[str, Tensor]) -> Self:
        """`memory` has all that is resident."""
        self._buffers = {
            name: self._queue.zeros(cast(tuple[int, ...], spec.shape), spec.dtype)
            for name, spec in self.uploaded.items()
            if self._is_fixed
        }
        self._bindings = []
        for index, program in enumerate(self.programs):
            given = {**memory, **{name: x for name, x in self._buffers.items() if name in program.inputs_on_device}}
            # ONNX Runtime wants on the host an input that it has optimized away, and would download it for nothing.
            for name in program.crossings.unread.intersection(given) if program.crossings else ():
                given[name] = np.zeros(given[name].shape, given[name].dtype)
            on_host = program.crossings.host_outputs if program.crossings else ()
            staying = {name: program.device for name in self._handed_on if name not in on_host}
            inputs = {name: given[name] for name in program.inputs if name in given}
            outputs = {name: memory.get(name, staying.get(name, CPU)) for name in program.outputs}
            self._bindings.append(program.bind(inputs, outputs))
            self._needed[index] = [name for name in program.inputs if name not in inputs]
        return self

    def run(
        self, values: dict[str, Tensor], after: Callable[[Any, int, dict[str, Tensor]], None] | None = None
    ) -> None:
        """Adds the outputs to `values`. Where there are several stages, it calls `after` with each one's number."""
        queue = self._queue
        for name in self.uploaded:
            if name in self._buffers:
                queue.copy(self._buffers[name], values[name])
            elif isinstance(array := values[name], np.ndarray):
                values[name] = queue.upload(array)
        if self._era != queue.era:
            self._graphs, self._runs_in_era = [], 0
        # A profile shows operators only where they are launched one by one.
        if self.replays and not self._graphs and self._runs_in_era >= _RUNS_BEFORE_CAPTURE and not tracing.active():
            self._capture()
        for index in range(len(self._bindings)):
            if self._graphs:
                self._graphs[index]()
            else:
                self._run_stage(index, values)
            if after is not None and len(self._bindings) > 1:
                after(self, index, values)
        if not self._graphs:
            self._note_plain_run()

    def _run_stage(self, index: int, values: dict[str, Tensor]) -> None:
        binding, needed = self._bindings[index], self._needed[index]
        values.update(self._queue.run(binding, {name: values[name] for name in needed}, needs_host=self._needs_host))
        binding.release(needed)
        for name in self._handed_on.intersection(needed):
            if self._last_reader[name] == index:
                del values[name]

    def _capture(self) -> None:
        """All stages before the first is launched, since an exchange that is under way may use the default stream."""
        values, graphs = dict[str, Tensor](), []
        for index in range(len(self._bindings)):
            if isinstance(graph := self._queue.capture(partial(self._run_stage, index, values)), str):
                self._note_failed_capture(graph)
                return
            graphs.append(graph)
        self._graphs, self._failed_captures = graphs, 0

    def _note_failed_capture(self, reason: str) -> None:
        self._failed_captures += 1
        if self._failed_captures == _MOST_FAILED_CAPTURES:
            self.replays = False
            message = (
                f"the step cannot be replayed as a CUDA graph, so its kernels are launched one by one: {reason}. "
                "The results are the same. `cuda_graphs=False` accepts that."
            )
            warnings.warn(message, DevplaceWarning, stacklevel=2)

    def _note_plain_run(self) -> None:
        self._runs, self._runs_in_era = self._runs + 1, self._runs_in_era + 1
        if self._runs == 1 or not self._is_fixed:
            self._queue.era += 1
        self._era = self._queue.era
