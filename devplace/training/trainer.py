"""`Trainer`. ONNX and ONNX Runtime are imported only by the processes that train, not by one that starts ranks."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from devplace import tracing
from devplace.arguments import as_path, require, wrong_type
from devplace.devices import Generator
from devplace.distributed import Communicator, connect, spawn
from devplace.distributed.launchers import must_launch
from devplace.errors import DevplaceWarning, UsageError
from devplace.files import PathLike
from devplace.garbage import rare_collections
from devplace.training.job import Job
from devplace.training.reports import Progress, Result

if TYPE_CHECKING:
    import onnx

    from devplace.data import Dataset, ImageOptions
    from devplace.data.samples import Data
    from devplace.net import Model
    from devplace.tensors import InputSpecs
    from devplace.training.task import Task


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
        self._job = job = Job(model, init, inputs, rules, generator, settings)
        self.settings, self.model, self.data, self.eval_data = job.settings, model, data, eval_data
        self.init, self.inputs, self.rules, self.images = init, job.inputs, job.rules, images
        self.generator = job.generator
        if self.settings.eval_every and eval_data is None:
            raise UsageError("`eval_every=` needs `eval_data=`.")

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
            return describe(self._job, self._task(sum(hosts))[0], hosts, communicator)

    def _fit(
        self, folder: Path, resume: bool, overwrite: bool, progress: Callable[[Progress], object] | None
    ) -> Result:
        with self._as_rank() as communicator:
            with tracing.span("read the model and the data"):
                from devplace.training.fitting import fit

                task, validation = self._task(communicator.size)
            return fit(self._job, task, validation, communicator, folder, progress, resume=resume, overwrite=overwrite)

    @contextlib.contextmanager
    def _as_rank(self) -> Iterator[Communicator]:
        communicator = connect(self.settings.stall_seconds)
        with communicator.guard(), warnings.catch_warnings(), rare_collections():
            if communicator.rank:
                warnings.simplefilter("ignore", DevplaceWarning)
            for message in self.settings.without_effect():
                warnings.warn(message, DevplaceWarning, stacklevel=4)
            yield communicator

    def _task(self, ranks: int) -> "tuple[Task, Dataset | None]":
        from devplace.data import ImageOptions
        from devplace.data.samples import Samples
        from devplace.training.task import Task

        require("images", self.images, ImageOptions | None, "a devplace.data.ImageOptions")
        source, images = self._job.open(), self.images or ImageOptions()
        task = Task(source, Samples(self.data, images, source.image_options), self.settings, self.inputs, ranks)
        held_out = None if self.eval_data is None else Samples(self.eval_data, images, source.image_options)
        return task, None if held_out is None else task.held_out(held_out)
