"""An optimizer with its schedule, in the form that a strategy calls."""

from collections.abc import Callable

import numpy as np

from devplace import distributed
from devplace.devices import Device
from devplace.distributed.strategy import BLOCK
from devplace.runtime.ort import Tensor
from devplace.training.optim.optimizers import Optimizer
from devplace.training.optim.resident import ResidentParameters

# The state of a weight that gets no gradient decays into denormal numbers, which are slow on some processors.
_FLUSH_EVERY, _FLUSH_BELOW = 64, 1e-30


class Updates:
    """Starts `strategy`. With a `resident` device, the parameters live there from `upload` on."""

    def __init__(
        self,
        strategy: distributed.Strategy,
        communicator: distributed.Communicator,
        size: int,
        optimizer: Optimizer,
        rate: Callable[[int], float],
        resident: Device | None,
    ) -> None:
        self._strategy, self._optimizer, self._rate, self._device = strategy, optimizer, rate, resident
        self._scratch = np.empty(BLOCK, np.float32)
        self._resident: ResidentParameters | None = None
        clip_norm = optimizer.settings.clip_norm
        strategy.start(
            communicator,
            distributed.Optimizer(size, optimizer.state_names, self._update, clip_norm, resident is not None),
        )

    @property
    def parameters(self) -> Tensor:
        """The flat parameters that the next step reads."""
        return self._strategy.parameters if self._resident is None else self._resident.tensors[0]

    def upload(self) -> None:
        if self._device is not None:
            self._resident = ResidentParameters(self._strategy, self._optimizer, self._device)

    def download(self) -> None:
        if self._resident is not None:
            self._resident.download()

    def _update(self, part: distributed.Part, step: int, updates: int) -> None:
        if self._resident is not None:
            self._resident.update(part.gradient, self._rate(step), updates + 1)
            return
        count = len(part.parameters)
        if count > len(self._scratch):
            self._scratch = np.empty(count, np.float32)
        scratch = self._scratch[:count]
        self._optimizer.update(part.parameters, part.gradient, part.slots, scratch, self._rate(step), updates + 1)
        if updates % _FLUSH_EVERY == _FLUSH_EVERY - 1:
            for slot in part.slots:
                slot *= np.abs(slot, out=scratch) >= _FLUSH_BELOW
