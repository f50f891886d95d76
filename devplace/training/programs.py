"""A graph loaded into ONNX Runtime as one session for each stage, and bound once to the caller's memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from devplace.devices import CPU
from devplace.runtime.ort import DeviceTensor, Program, SessionSettings, Tensor, warn_of_surprises
from devplace.tensors import Array, TensorSpec
from devplace.training.passes.stages import Stage


class Stages:
    """The inputs and outputs named in `own` that are not in `memory` get arrays on the host, in `arrays`."""

    def __init__(
        self,
        stages: Sequence[Stage],
        own: Iterable[str],
        memory: Mapping[str, Tensor],
        settings: SessionSettings,
        fallback: Sequence[str],
    ) -> None:
        self.sessions = [
            Program.of(
                stage.model,
                settings.device,
                threads=settings.threads,
                fallback=fallback,
                spin=settings.spin,
                pooled=settings.pooled,
            )
            for stage in stages
        ]
        self._device = settings.device
        specs = {name: spec for each in self.sessions for name, spec in {**each.inputs, **each.outputs}.items()}
        own = [name for name in own if name in specs and name not in memory]
        self.arrays = {name: np.zeros(_shape(specs[name]), specs[name].dtype) for name in own}
        bound: dict[str, Tensor] = {**memory, **self.arrays}
        self.sums: list[Array | None] = []
        """After each stage, what is to be replaced by its sum over the ranks."""
        for stage in stages:
            self.sums.append(_bind_sums(stage, specs, bound) if stage.sums else None)
        for name, spec in specs.items():
            if name not in bound and spec.nbytes is not None:
                bound[name] = self._allocate(spec)
        # A value whose shape only a run can tell is handed from stage to stage.
        self._bindings = [
            session.bind(
                {name: bound[name] for name in session.inputs if name in bound},
                {name: bound.get(name, settings.device) for name in session.outputs},
            )
            for session in self.sessions
        ]

    def run(self, after_stage: Callable[[int], None] | None = None) -> None:
        for index, binding in enumerate(self._bindings):
            if made := binding.run():
                self.rebind(made)
            if after_stage is not None:
                after_stage(index)

    def rebind(self, inputs: Mapping[str, Tensor]) -> None:
        for session, binding in zip(self.sessions, self._bindings, strict=True):
            binding.bind({name: tensor for name, tensor in inputs.items() if name in session.inputs})

    def warn_of_surprises(self) -> None:
        warn_of_surprises(*self.sessions)

    def _allocate(self, spec: TensorSpec) -> Tensor:
        array = np.zeros(_shape(spec), spec.dtype)
        stays_on_host = self._device == CPU or spec.dtype != np.float32 or not array.size
        return array if stays_on_host else DeviceTensor.from_array(array, self._device)


def _bind_sums(stage: Stage, specs: Mapping[str, TensorSpec], bound: dict[str, Tensor]) -> Array:
    """One array for all the stage's sums, so that they travel in one message."""
    sizes = [int(np.prod(_shape(specs[name]))) for name in stage.sums]
    packed = np.zeros(sum(sizes), np.float32)
    for name, piece in zip(stage.sums, np.split(packed, np.cumsum(sizes)[:-1]), strict=True):
        bound[name] = piece.reshape(_shape(specs[name]))
    return packed


def _shape(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(int(dim or 0) for dim in spec.shape or ())
