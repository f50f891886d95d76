"""What a run is asked to do, checked without reading the model, and what follows from it for each rank."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from devplace.arguments import as_input_specs, as_paths, require
from devplace.devices import CPU, Device, Generator, default_generator
from devplace.devices.scopes import chosen_device
from devplace.distributed import Communicator, Strategy, connect, create_strategy
from devplace.errors import DeviceError, DevplaceWarning, PluginError, UsageError, suggestion
from devplace.files import PathLike
from devplace.garbage import rare_collections
from devplace.training.optim.optimizers import OPTIMIZERS, Optimizer
from devplace.training.reports import Measure, Metric, as_metrics
from devplace.training.settings import NET, Settings

if TYPE_CHECKING:
    import onnx

    from devplace.net import Model
    from devplace.net.recipes.recipe import Recipe
    from devplace.tensors import InputSpecs
    from devplace.training.model.source import Source


class Job:
    def __init__(
        self,
        model: "Model | onnx.ModelProto | PathLike",
        init: PathLike | None,
        inputs: "InputSpecs | None",
        rules: Sequence[PathLike],
        generator: Generator | None,
        metrics: Mapping[str, Metric | Measure | str] | None,
        keywords: Mapping[str, Any],
    ) -> None:
        for name in keywords.keys() - Settings.__dataclass_fields__.keys():
            raise UsageError(f"training has no setting {name!r}.{suggestion(name, Settings.__dataclass_fields__)}")
        device = chosen_device(given := keywords.get("device"))
        # The text is kept as it was written, since `cuda` and `cuda:0` differ for ranks.
        self.settings = settings = Settings(**{**keywords, "device": device and str(given or device)})
        self.model, self.init, self.inputs, self.rules = model, init, as_input_specs(inputs), as_paths("rules", rules)
        require("generator", generator, Generator | None, "a devplace.Generator, or a number as `seed=`")
        if generator is not None and settings.seed is not None:
            raise UsageError("a generator and a seed exclude each other. Give one of them.")
        self.generator = generator if settings.seed is None else Generator(settings.seed)
        """None for the default of each rank's device."""
        self.follows_net, self._has_batch_size = settings.optimizer == NET, "batch_size" in keywords
        self.asked = settings
        """`settings`, before a net's batch is divided as its replicas had it, which depends on the ranks."""
        self.recipe: Recipe | None = None
        """With `optimizer="net"`, what `open` has read from the net."""
        # The net's optimizer keeps its state apart, so it asks of a strategy what plain SGD does.
        self._optimizer_name = "sgd" if self.follows_net else settings.optimizer
        try:
            self.metrics = as_metrics(metrics)
            optimizer, strategy = OPTIMIZERS.resolve(self._optimizer_name), self.strategy()
        except PluginError as error:
            raise UsageError(str(error)) from error
        if not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
            raise UsageError(f"{settings.optimizer} is not an optimizer. Derive it from devplace.training.Optimizer.")
        if self.follows_net and not strategy.allows_resident:
            raise UsageError(
                f"`optimizer='net'` needs the whole gradient on every rank, which {settings.strategy} does not give. "
                "Use allreduce."
            )
        if settings.sync_batch_norm and not strategy.in_step:
            raise UsageError(
                f"`sync_batch_norm=True` needs ranks that are in step, and under {settings.strategy} they are not. "
                "Leave it out, or use allreduce or parameter-server."
            )

    @cached_property
    def optimizer(self) -> Optimizer:
        return OPTIMIZERS.resolve(self._optimizer_name)(Settings() if self.follows_net else self.settings)

    @property
    def lr(self) -> float:
        if self.recipe is not None and self.settings.lr is None:
            return next((abs(rate.base) for rate in self.recipe.rates), 0.0)
        return self.optimizer.default_lr if self.settings.lr is None else self.settings.lr

    def open(self, *, as_released: bool = False, ranks: int | None = None) -> "Source":
        from devplace.net.roles.training_nets import is_backward
        from devplace.training.model.opening import open_source

        source = open_source(self.model, self.init, self.rules, self.generator, self.settings, as_released=as_released)
        net = getattr(source, "whole", None)
        if self.follows_net and net is None:
            raise UsageError("`optimizer='net'` follows a Caffe2 training net, and an ONNX model has no optimizer.")
        if net is not None and (self.follows_net or any(map(is_backward, net.net.ops))):
            self._read_optimizer(net, ranks)
        return source

    def _read_optimizer(self, net: "Model", ranks: int | None) -> None:
        from devplace.net.recipes.reading import optimizer_of, read_recipe

        if self.follows_net:
            self.recipe = read_recipe(net)
            if self.recipe.batch_size and not self._has_batch_size:
                self.asked = replace(self.asked, batch_size=self.recipe.batch_size)
            if (self.asked.loss, self.asked.output, self.asked.target) == (None, None, None):
                self.asked = replace(self.asked, loss=dict.fromkeys(self.recipe.losses, 1.0))
            ranks = ranks or connect(self.asked.stall_seconds).size
            self.settings = _with_groups_of_samples(self.asked, self.recipe.batch_norm_groups, ranks)
        elif types := optimizer_of(net):
            message = (
                f"the net has an optimizer of its own ({', '.join(types)}). {self.settings.optimizer} takes its place, "
                "without its learning rate, weight decay and state. To go on with those, pass `optimizer='net'`."
            )
            warnings.warn(message, DevplaceWarning, stacklevel=2)

    def strategy(self) -> Strategy:
        return create_strategy(self.settings.strategy, self.settings.strategy_options)

    def device(self, planned: Device | None, local_rank: int, local_size: int) -> Device:
        """A kind of device with no index gives each of a host's ranks its own, as does a net placed on one GPU."""
        from devplace.runtime.ort.providers import device_for_rank

        asked = self.settings.device
        device = Device.parse(asked) if asked else planned or CPU
        is_exact = ":" in asked if asked else local_size == 1
        if device.kind == CPU.kind or is_exact:
            return Device(device.kind, device.index)
        try:
            return device_for_rank(device.kind, local_rank)
        except DeviceError:
            return Device(device.kind, local_rank)  # A plan needs no device, and a run says what is missing.

    def generator_for(self, device: Device) -> Generator:
        return self.generator or default_generator(device)


def _with_groups_of_samples(settings: Settings, groups: int, ranks: int) -> Settings:
    """So that batch norm takes its statistics over each of so many equal parts of a batch, on any number of ranks."""
    if not groups or settings.sync_batch_norm:
        return settings
    passes = groups if groups % ranks else groups // ranks
    if settings.batch_size % passes:
        message = f"batch norm will differ from the net's, as its {groups} replicas cannot share this `batch_size=`."
        warnings.warn(message, DevplaceWarning, stacklevel=2)
        passes = 1
    divided = replace(settings, batch_size=settings.batch_size // passes, accumulate=settings.accumulate * passes)
    return replace(divided, sync_batch_norm=bool(groups % ranks))


@contextlib.contextmanager
def as_rank(settings: Settings, *, warns: bool = True) -> Iterator[Communicator]:
    """Join the job's ranks, of which only the first gives warnings."""
    communicator = connect(settings.stall_seconds)
    with warnings.catch_warnings() if communicator.rank else contextlib.nullcontext(), rare_collections():
        if communicator.rank:
            warnings.simplefilter("ignore", DevplaceWarning)
        for message in settings.without_effect() if warns else ():
            warnings.warn(message, DevplaceWarning, stacklevel=4)
        yield communicator
