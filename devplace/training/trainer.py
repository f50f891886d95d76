"""`Trainer`. ONNX and ONNX Runtime are imported only by the processes that train, not by one that starts ranks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from devplace.arguments import as_path, require, wrong_type
from devplace.devices import Generator
from devplace.distributed import Communicator, spawn
from devplace.distributed.launchers import must_launch
from devplace.errors import UsageError
from devplace.files import PathLike
from devplace.training.callbacks.best import Monitor
from devplace.training.callbacks.tensorboard import require_tensorboard
from devplace.training.job import Job, as_rank
from devplace.training.reports import Measure, Metric, Progress, Result
from devplace.training.restarts import check_restarts, with_restarts
from devplace.training.run import Callback
from devplace.training.settings import Settings

if TYPE_CHECKING:
    import onnx

    from devplace.data import ImageOptions
    from devplace.net import Model
    from devplace.tensors import InputSpecs
    from devplace.training.fitting import Course
    from devplace.training.model.source import Source


class Trainer:
    """Trains a Caffe2 net or an ONNX model on a dataset. The model that you pass is left as it is.

    Args:
        model: A Caffe2 `Model`, an `onnx.ModelProto`, or the path of either.
        data: A path, a `Dataset` or arrays by name; a map-style dataset, such as PyTorch's or Hugging Face's; or an
            iterable of batches or of samples, such as a DataLoader.
        eval_data: Validation data, of any of these kinds.
        init: The weights of a Caffe2 net that is given as a path.
        inputs: As for `to_onnx`.
        rules: As for `to_onnx`.
        images: How image files become arrays.
        augment: Random changes to the training images, such as `crop,mirror,color=0.4`, or `none`. By default those
            of the net's ImageInput.
        workers: The threads with which each rank decodes images. By default its share of the cores.
        generator: Takes the place of `seed`.
        callbacks: Your own `Callback` objects.
        metrics: For each evaluation: by name, a `Metric` or a function that takes the outputs and the batch as NumPy
            arrays and gives a mean over its samples.
        pad: What fills up the shorter samples of a batch, by column. The default is 0, or the ignored label.
        batched: Whether the items of `data` are batches and not samples. By default their shapes tell.
        **settings: The fields of `Settings`.

    Raises:
        UsageError: A setting is unknown or wrong.
    """

    def __init__(
        self,
        model: "Model | onnx.ModelProto | PathLike",
        data: Any,
        *,
        eval_data: Any = None,
        init: PathLike | None = None,
        inputs: "InputSpecs | None" = None,
        rules: Sequence[PathLike] = (),
        images: "ImageOptions | None" = None,
        augment: str | None = None,
        workers: int | None = None,
        generator: Generator | None = None,
        callbacks: Iterable[Callback] = (),
        metrics: Mapping[str, Metric | Measure | str] | None = None,
        pad: Mapping[str, float] | None = None,
        batched: bool | None = None,
        **settings: Any,
    ) -> None:
        self._job = job = Job(model, init, inputs, rules, generator, metrics, settings)
        self.settings, self.model, self.data, self.eval_data = job.settings, model, data, eval_data
        self.init, self.inputs, self.rules, self.images = init, job.inputs, job.rules, images
        self.generator = job.generator
        require("callbacks", callbacks, Iterable, "a list of devplace.training.Callback objects")
        require("pad", pad, Mapping | None, "a number for each column, as in {'input_ids': 1}")
        require("batched", batched, bool | None, "True or False")
        require("augment", augment, str | None, "a text such as 'crop,mirror'")
        if not (workers is None or (isinstance(workers, int) and workers >= 1)):
            raise UsageError(f"`workers=` must be a whole number from 1 up, not {workers!r}.")
        self._augment, self._workers = augment, workers
        self._callbacks, self._pad, self._batched = list(callbacks), dict(pad or {}), batched
        for callback in self._callbacks:
            require("a callback", callback, Callback, "an object of a class derived from devplace.training.Callback")
        self._check_validation()

    def fit(
        self,
        folder: PathLike,
        *,
        ranks: int | None = None,
        resume: bool = False,
        overwrite: bool = False,
        progress: Callable[[Progress], object] | None = None,
        max_restarts: int = 0,
    ) -> Result:
        """Train. Under mpiexec or srun, every rank calls this, and an error on one ends the job.

        Args:
            folder: Gets the model, the checkpoint, the metrics and the curves.
            ranks: Without a launcher, how many processes to start. The trainer is pickled for them.
            resume: Whether to go on from the folder's checkpoint, if it has one.
            overwrite: Whether to replace a run that the folder holds.
            progress: Rank 0 calls it a few times a second.
            max_restarts: With `ranks`, how often to start again from the last checkpoint after a rank was killed or
                has stalled. An exception on a rank is never retried.

        Returns:
            What was done.

        Raises:
            UsageError: The loss cannot be attached to the model, or is ambiguous.
            DataError: The data does not fit the model.
            TrainingError: The folder holds another run, or the loss is not finite.
            Interrupted: SIGTERM or Ctrl-C ended the run, after a checkpoint was saved.
        """
        if not (progress is None or callable(progress)):
            raise wrong_type("progress", progress, "a function that takes a Progress, such as print")
        path, starts_ranks = as_path("folder", folder), must_launch(ranks)
        check_restarts(max_restarts, starts_ranks)
        if not starts_ranks:
            return self._fit(path, resume, overwrite, progress)

        def attempt(resumes: bool) -> Result:
            return spawn(ranks or 1, self._fit, path, resume or resumes, overwrite and not resumes, progress)

        return with_restarts(attempt, path, max_restarts, overwrite=overwrite)

    def plan(self, ranks: int | None = None) -> dict[str, Any]:
        """Check the model and the data, and say what `fit` would do. This needs no device.

        Args:
            ranks: As for `fit`.

        Returns:
            Plain data: the loss, each weight with whether it is trained and why, the ranks' shares and the exchange.

        Raises:
            UsageError: The loss cannot be attached to the model, or is ambiguous.
            DataError: The data does not fit the model.
        """
        from devplace.training.plan import describe_ranks

        with as_rank(self.settings) as communicator, communicator.guard():
            hosts = (ranks or 1,) if must_launch(ranks) else communicator.hosts
            course = self._course(communicator, self._job.open(ranks=sum(hosts)))
            sizes = [course.usual_size(rank, sum(hosts)) for rank in range(sum(hosts))]
            course.task.warn_of_coupling(sum(hosts), self._job.settings.accumulate)
            return course.plan | describe_ranks(self._job, course.task, sizes, hosts, communicator)

    def _fit(
        self, folder: Path, resume: bool, overwrite: bool, progress: Callable[[Progress], object] | None
    ) -> Result:
        with as_rank(self.settings) as communicator, communicator.guard():
            from devplace.training.fitting import fit

            course = partial(self._course, communicator)
            return fit(
                self._job, course, self._callbacks, communicator, folder, progress, resume=resume, overwrite=overwrite
            )

    def _course(self, communicator: Communicator, source: "Source") -> "Course":
        from devplace.data import ImageOptions
        from devplace.training.feeds import Reading, find_layouts
        from devplace.training.fitting import Course

        require("images", self.images, ImageOptions | None, "a devplace.data.ImageOptions")
        layouts = find_layouts(source, self.settings)
        reading = Reading(
            self.images or ImageOptions(), self._pad, self._batched, self._augment, self._workers, layouts
        )
        return Course(self._job, source, self.data, self.eval_data, reading, communicator)

    def _check_validation(self) -> None:
        settings = self.settings
        if settings.validation_split and self.eval_data is not None:
            raise UsageError("`validation_split=` and `eval_data=` exclude each other. Give one of them.")
        asked = {name: getattr(settings, name) for name in ("eval_every", "keep_best", "patience")}
        for name, value in {**asked, "metrics": self._job.metrics}.items():
            if value and self.eval_data is None and not settings.validation_split:
                raise UsageError(f"`{name}=` needs `eval_data=` or `validation_split=`.")
        Monitor.parse(settings.monitor, self._job.metrics)
        if settings.monitor != Settings.monitor and not (settings.keep_best or settings.patience):
            raise UsageError("`monitor=` needs `keep_best=True` or `patience=`.")
        if settings.tensorboard:
            require_tensorboard()
