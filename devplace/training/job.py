"""All that a run is asked to do, and what follows from it for each rank."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir

from devplace.data.sampler import Sampler
from devplace.devices import CPU, Device, Generator, default_generator
from devplace.distributed import Strategy, create_strategy
from devplace.errors import DeviceError, UsageError
from devplace.files import PathLike
from devplace.graph.files import load_onnx
from devplace.net import Model, load
from devplace.runtime.ort.providers import device_for_rank
from devplace.runtime.sources import find_onnx_file
from devplace.training.feed import Feed
from devplace.training.model.caffe2_source import Caffe2Source
from devplace.training.model.onnx_source import OnnxSource
from devplace.training.model.source import Source
from devplace.training.optim.optimizers import OPTIMIZERS, Optimizer
from devplace.training.optim.resident import can_run_on_device
from devplace.training.settings import Settings, option
from devplace.training.task import Task

# Ranks may differ in these and still take the same steps.
_LOCAL_SETTINGS = ("device", "fallback", "threads", "stall_seconds")


@dataclass(frozen=True)
class Job:
    task: Task
    held_out: Feed | None
    settings: Settings
    generator: Generator | None
    """None for the default of each rank's device."""

    @cached_property
    def optimizer(self) -> Optimizer:
        return OPTIMIZERS.resolve(self.settings.optimizer)(self.settings)

    @property
    def lr(self) -> float:
        return self.optimizer.default_lr if self.settings.lr is None else self.settings.lr

    @property
    def steps(self) -> int:
        return self.settings.steps or (self.settings.epochs or 1) * self.sampler(0, 1, None).steps_per_epoch

    def strategy(self) -> Strategy:
        return create_strategy(self.settings.strategy, self.settings.strategy_options)

    def sampler(self, rank: int, ranks: int, generator: Generator | None) -> Sampler:
        settings = self.settings
        shuffler = generator if settings.shuffle else None
        return Sampler(len(self.task.feed), settings.batch_size, settings.accumulate, rank, ranks, shuffler)

    def device(self, local_rank: int, local_size: int) -> Device:
        """A kind of device with no index gives each of a host's ranks its own, as does a net placed on one GPU."""
        asked = self.settings.device
        device = Device.parse(asked) if asked else self.task.planned_device or CPU
        is_exact = ":" in asked if asked else local_size == 1
        if device.kind == CPU.kind or is_exact:
            return Device(device.kind, device.index)
        try:
            return device_for_rank(device.kind, local_rank)
        except DeviceError:
            return Device(device.kind, local_rank)  # A plan needs no device, and a run says what is missing.

    def generator_for(self, device: Device) -> Generator:
        return self.generator or default_generator(device)

    def is_resident(self, strategy: Strategy, device: Device) -> bool:
        """Whether the parameters stay on the device between steps."""
        return device != CPU and strategy.allows_resident and can_run_on_device(self.optimizer)

    def common_ground(self, device: Device) -> dict[str, object]:
        """What all ranks must agree on."""
        settings = {option(name): value for name, value in asdict(self.settings).items() if name not in _LOCAL_SETTINGS}
        return {
            **settings,
            "the kind of device": device.kind,
            "the seed": self.generator_for(device).initial_seed,
            "the model": self.task.fingerprint(),
            "the data": self.task.feed.fingerprint(),
            "the held-out data": "none" if self.held_out is None else self.held_out.fingerprint(),
        }


def open_source(
    model: Model | onnx.ModelProto | PathLike,
    init: PathLike | None,
    rules: Sequence[PathLike],
    generator: Generator | None,
) -> Source:
    if isinstance(model, str | os.PathLike):
        if (path := find_onnx_file(Path(model))) is None:
            return Caffe2Source(load(model, init, seed=generator), rules)
        if init is None:
            return OnnxSource(load_onnx(path), str(path), [path])
    if init is not None:
        raise UsageError("--init goes with the path of a Caffe2 net. This model has its weights already.")
    if isinstance(model, Model):
        return Caffe2Source(model, rules)
    if not isinstance(model, onnx.ModelProto):
        raise UsageError(f"cannot train a {type(model).__name__}. Give a Model, an onnx.ModelProto or a path.")
    # The in-memory model shares its tensors with the proto, and renames them in place.
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return OnnxSource(ir.from_proto(copy), "the model")
