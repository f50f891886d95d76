"""The device's side of a run's state."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from devplace.distributed.strategies.allreduce import Allreduce
from devplace.tensors import Array
from devplace.training.device.allreduce import THROUGH_THE_HOST, DeviceAllreduce
from devplace.training.device.memory import STATISTICS, DeviceMemory
from devplace.training.device.updates import device_update
from devplace.training.job import Job
from devplace.training.packing import Packing
from devplace.training.scaling import LossScale

if TYPE_CHECKING:
    from devplace.training.optim.following import NetUpdater
    from devplace.training.optim.groups import Updater


class Mirror:
    """The running statistics always change on the device. The weights do if a `resident` strategy can update them."""

    def __init__(self, memory: DeviceMemory) -> None:
        self.memory = memory
        self.resident: DeviceAllreduce | None = None
        self.obstacle = ""
        """Why there is none."""

    def resident_strategy(
        self, job: Job, updater: "Updater | NetUpdater", packing: Packing, scale: LossScale | None
    ) -> DeviceAllreduce | None:
        asked, scales = job.strategy(), bool(scale or job.settings.clip_norm)
        if type(asked) is not Allreduce:
            self.obstacle = f"{job.settings.strategy} works on the host's arrays"
        elif isinstance(update := device_update(updater, job.optimizer.state_names, packing, scales=scales), str):
            self.obstacle = update
        else:
            self.resident = DeviceAllreduce(asked, self.memory, update, scale)
        return self.resident

    def describe(self, hosts: Sequence[int]) -> dict[str, Any]:
        transport = self.resident.transport(hosts) if self.resident else THROUGH_THE_HOST
        return {
            "parameters_stay_on_device": self.resident is not None,
            "parameters_on_host_because": self.obstacle or None,
            "transport": transport if sum(hosts) > 1 else None,
        }

    def upload_weights(self) -> None:
        if self.resident is not None:
            self.resident.upload()

    def download_weights(self) -> None:
        if self.resident is not None:
            self.resident.download()

    def upload_statistics(self, statistics: Array) -> None:
        self.memory.upload(STATISTICS, statistics)

    def download_statistics(self, statistics: Array) -> None:
        self.memory.download(STATISTICS, statistics)

    def stop(self) -> None:
        """End the exchange, and free the programs of the update."""
        if self.resident is not None:
            self.resident.close()
