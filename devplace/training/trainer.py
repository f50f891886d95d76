"""`Trainer`. ONNX and ONNX Runtime are imported only by the processes that train, not by one that starts ranks."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from devplace import tracing
from devplace.arguments import as_input_specs, as_path, as_paths, require, wrong_type
from devplace.devices import Generator
from devplace.devices.scopes import chosen_device
from devplace.distributed import Communicator, connect, create_strategy, spawn
from devplace.distributed.launchers import must_launch
from devplace.errors import DevplaceWarning, PluginError, UsageError, suggestion
from devplace.files import PathLike
from devplace.garbage import rare_collections
from devplace.training.optim.optimizers import OPTIMIZERS, Optimizer
from devplace.training.reports import Progress, Result
from devplace.training.settings import Settings

if TYPE_CHECKING:
    import onnx

    from devplace.data import ImageOptions
    from devplace.net import Model
    from devplace.tensors import InputSpecs
    from devplace.training.feed import Data
    from devplace.training.job import Job


class Trainer:
    """Trains a Caffe2 net or an ONNX model, which is left as it is. The other keywords are the fields of `Settings`.

    `model` may be a path; `init` then names the weights of a Caffe2 net. `data` and `eval_data` are paths, datasets or
    arrays by name. `generator` takes the place of `seed`. `inputs` and `rules` are as for `to_onnx`.
    """

    def __init__(
        self,
        model: "Model | onnx.ModelProto | PathLike",
        data: "Data",
        *,
        eval_data: "Data | None" = None,
        init: PathLike | None = None,
        inputs: "InputSpecs | None" = None,
        rules: Sequence[PathLike] = (),
        images: "ImageOptions | None" = None,
        generator: Generator | None = None,
        **settings: Any,
    ) -> None:
        for name in settings.keys() - Settings.__dataclass_fields__.keys():
            raise UsageError(f"a Trainer has no setting {name!r}.{suggestion(name, Settings.__dataclass_fields__)}")
        given = settings.get("device")
        device = chosen_device(given)
        # The text is kept as it was written, since `cuda` and `cuda:0` differ for ranks.
        self.settings = Settings(**{**settings, "device": device and str(given or device)})
        self.model, self.data, self.eval_data = model, data, eval_data
        self.init, self.inputs, self.rules, self.images = init, as_input_specs(inputs), as_paths("rules", rules), images
        require("generator", generator, Generator | None, "a devplace.Generator, or a number as `seed`")
        if generator is not None and self.settings.seed is not None:
            raise UsageError("a generator and a seed exclude each other. Give one of them.")
        self.generator = generator if self.settings.seed is None else Generator(self.settings.seed)
        self._check_choices()

    def fit(
        self,
        folder: PathLike,
        *,
        ranks: int | None = None,
        resume: bool = False,
        overwrite: bool = False,
        progress: Callable[[Progress], object] | None = None,
    ) -> Result:
        """Train, and leave the model, the checkpoint, the metrics and the curves in `folder`.

        Under mpiexec or srun, every rank calls this. Otherwise `ranks` starts so many processes. Rank 0 calls
        `progress` a few times a second.
        """
        if not (progress is None or callable(progress)):
            raise wrong_type("progress", progress, "a function that takes a Progress, such as print")
        arguments = as_path("folder", folder), resume, overwrite, progress
        return spawn(ranks or 1, self._fit, *arguments) if must_launch(ranks) else self._fit(*arguments)

    def plan(self, ranks: int | None = None) -> dict[str, Any]:
        """What `fit` would do, as plain data: devices, shares, weights, buckets and bytes. It needs no device."""
        from devplace.training.plan import describe

        with self._as_rank() as communicator:
            hosts = (ranks or 1,) if must_launch(ranks) else communicator.hosts
            return describe(self._job(sum(hosts)), hosts, communicator)

    def _fit(
        self, folder: Path, resume: bool, overwrite: bool, progress: Callable[[Progress], object] | None
    ) -> Result:
        with self._as_rank() as communicator:
            with tracing.span("read the model and the data"):
                from devplace.training.run import train

                job = self._job(communicator.size)
            return train(job, communicator, folder, progress, resume=resume, overwrite=overwrite)

    @contextlib.contextmanager
    def _as_rank(self) -> Iterator[Communicator]:
        communicator = connect(self.settings.stall_seconds)
        with communicator.guard(), warnings.catch_warnings(), rare_collections():
            if communicator.rank:
                warnings.simplefilter("ignore", DevplaceWarning)
            for message in self.settings.without_effect():
                warnings.warn(message, DevplaceWarning, stacklevel=4)
            yield communicator

    def _job(self, ranks: int) -> "Job":
        from devplace.data import ImageOptions
        from devplace.training.feed import Samples
        from devplace.training.job import Job, open_source
        from devplace.training.task import Task

        require("images", self.images, ImageOptions | None, "a devplace.data.ImageOptions")
        source, images = open_source(self.model, self.init, self.rules, self.generator), self.images or ImageOptions()
        task = Task(source, Samples(self.data, images, source.image_options), self.settings, self.inputs, ranks)
        held_out = None if self.eval_data is None else Samples(self.eval_data, images, source.image_options)
        return Job(task, None if held_out is None else task.held_out(held_out), self.settings, self.generator)

    def _check_choices(self) -> None:
        settings = self.settings
        try:
            optimizer = OPTIMIZERS.resolve(settings.optimizer)
            strategy = create_strategy(settings.strategy, settings.strategy_options)
        except PluginError as error:
            raise UsageError(str(error)) from error
        if not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
            raise UsageError(f"{settings.optimizer} is not an optimizer. Derive it from devplace.training.Optimizer.")
        if settings.sync_batch_norm and not strategy.in_step:
            raise UsageError(
                f"--sync-batch-norm needs ranks that are in step, and under {settings.strategy} they are not. "
                "Leave it out, or use allreduce or parameter-server."
            )
        if settings.eval_every and self.eval_data is None:
            raise UsageError("--eval-every needs --eval-data.")
