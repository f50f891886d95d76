"""`TrainStep`: one update of a model from a batch, on one rank or on each of many."""

import contextlib
import json
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import onnx

from devplace import tracing
from devplace.arguments import as_path
from devplace.data import model_metadata
from devplace.data.loader import Arrays, Batch, IterableLoader, Ranks, one_epoch
from devplace.data.sampler import share_of
from devplace.devices import Device, Generator
from devplace.distributed import Communicator, connect
from devplace.errors import DataError, DevplaceWarning, FileError, UsageError
from devplace.files import PathLike, writing_to
from devplace.net import Model
from devplace.runtime.ort import providers
from devplace.tensors import InputSpecs
from devplace.training.backward import Passes
from devplace.training.checkpoints import CAFFE2_CHECKPOINT, CHECKPOINT, FIXED, NOTED, Checkpoint
from devplace.training.feeds import find_layouts, shared_example
from devplace.training.items import Items
from devplace.training.job import Job, as_rank
from devplace.training.model.source import Source
from devplace.training.optim.groups import Updater
from devplace.training.optim.schedules import depends_on_length
from devplace.training.optim.updaters import plan_update
from devplace.training.plan import describe_task
from devplace.training.programs import Programs, has_own_memory
from devplace.training.reports import Evaluation, Measure, Metric
from devplace.training.settings import Settings
from devplace.training.state import TrainState
from devplace.training.task import Task

if TYPE_CHECKING:
    from devplace.training.device.mirror import Mirror

# Ranks may differ in these and still take the same steps. The loss is compared by its description.
_LOCAL_SETTINGS = ("device", "fallback", "cuda_graphs", "threads", "stall_seconds", "loss")
_OF_THE_LOOP = """epochs batch_size shuffle checkpoint_every checkpoint_seconds eval_every validation_split keep_best
patience tensorboard"""


class TrainStep:
    """Trains a model one batch at a time, in a loop of your own. The model that you pass is left as it is.

    Under a launcher it joins the other ranks, and every rank must then call its methods in the same order. In a
    `with` block, an exception on one rank ends the whole job. The graph is built from the first batch.

    Args:
        model: A Caffe2 `Model`, an `onnx.ModelProto`, or the path of either.
        init: The weights of a Caffe2 net that is given as a path.
        inputs: As for `to_onnx`.
        rules: As for `to_onnx`.
        generator: Takes the place of `seed`.
        metrics: For `evaluate`: by name, a `Metric` or a function that takes the outputs and the batch as NumPy
            arrays and gives a mean over its samples.
        **settings: The fields of `Settings`. `steps` is the length of the schedule, and `accumulate` cuts each batch
            into so many pieces to save memory.

    Raises:
        UsageError: A setting is unknown or wrong.
        FileError: The model cannot be read.
    """

    state: TrainState
    """The weights, the optimizer's state and the step."""
    source: Source
    communicator: Communicator
    placement: dict[str, Any]
    _passes: Passes | None
    _mirror: "Mirror | None"

    def __init__(
        self,
        model: Model | onnx.ModelProto | PathLike,
        *,
        init: PathLike | None = None,
        inputs: InputSpecs | None = None,
        rules: Sequence[PathLike] = (),
        generator: Generator | None = None,
        metrics: Mapping[str, Metric | Measure | str] | None = None,
        **settings: Any,
    ) -> None:
        job = Job(model, init, inputs, rules, generator, metrics, settings)
        with as_rank(job.settings):
            for name in _OF_THE_LOOP.split():
                if getattr(job.settings, name) != getattr(Settings, name):
                    warnings.warn(f"`{name}=` has no effect on a TrainStep: your loop decides it.", DevplaceWarning, 2)
            self._open(job, as_released=False)

    @classmethod
    def of(cls, job: Job, *, as_released: bool) -> Self:
        step = cls.__new__(cls)
        step._open(job, as_released=as_released)
        return step

    def __enter__(self) -> Self:
        self._exits.enter_context(self.communicator.guard())
        return self

    def __exit__(self, *failure: Any) -> None:
        self.close()
        self._exits.__exit__(*failure)

    def __call__(self, batch: Any, *, lr: float | None = None) -> float:
        """Take one step.

        Args:
            batch: This rank's samples, of any number and length: NumPy arrays or anything with DLPack, by name or as
                a tuple of the inputs and then the target. A rank that has none passes `None`.
            lr: The learning rate of this step, in place of the schedule's.

        Returns:
            The loss before the update, as the mean over the samples of all ranks.

        Raises:
            DataError: The batch does not fit the model, or no rank has a sample.
            TrainingError: The loss or the gradient is not finite.
        """
        if lr is not None and not 0 <= lr < math.inf:
            raise UsageError(f"`lr=` must be a number from 0 up, not {lr}.")
        self.prepare(batch)
        pieces = self._pieces(self._items.batch(batch, self.task, "the batch"))
        batches = [each for each in self.ranks.share(pieces)[0] if each.total]
        if not batches:
            raise DataError("the batch has no samples on any rank. Leave it out.")
        self.state.updater.given_lr = None if lr is None else float(lr)
        loss = self.take(batches)[0]
        if self.state.strategy.in_step:
            return loss
        size = sum(each.size for each in batches)  # Ranks that run apart each give their own loss.
        self.state.add_up(weighted := np.array([loss * size, size]))
        return float(weighted[0] / weighted[1])

    def prepare(self, batch: Any) -> None:
        """Build the graph from a batch without taking a step. The first step or evaluation does this by itself.

        Args:
            batch: As for a step.

        Raises:
            UsageError: The loss cannot be attached to the model, or is ambiguous.
            DataError: The batch does not fit the model.
        """
        if self._is_closed:
            raise UsageError("this TrainStep is closed. Use it inside its `with` block.")
        if self.state.is_allocated:
            return
        job = self._job
        with as_rank(job.settings, warns=False):
            self._items = Items(self.source, job.settings, {}, find_layouts(self.source, job.settings))
            first = None if batch is None else self._items.first_batch(batch, "the batch")
            samples = shared_example(first, "the batch", self._items.layouts, self.communicator)
            task = Task(self.source, samples, job.settings, job.inputs, for_metrics=bool(job.metrics))
            arrays = self._items.batch(batch, task, "the batch")
            self.start(task, len(next(iter(self._pieces(arrays)[0].values()), ())), job.settings.steps, {})

    def evaluate(self, batches: Any) -> Evaluation:
        """Measure the model in inference mode, without changing it.

        Args:
            batches: One batch by name, or an iterable of batches. Ranks may have different numbers of them.

        Returns:
            The scores over the samples of all ranks.

        Raises:
            DataError: A batch does not fit the model, or there is none.
        """
        given = iter([batches] if batches is None or isinstance(batches, Mapping) else batches)
        self.prepare(first := next(given, None))

        def epoch(*_: int) -> Iterator[Arrays]:
            fitted = (self._items.batch(each, self.task, "the batch") for part in ([first], given) for each in part)
            return ({name: array.copy() for name, array in each.items()} for each in fitted if each)

        return self.measure(one_epoch(IterableLoader(epoch, 1, self.ranks, "the validation data", repeats=True)))

    def plan(self) -> dict[str, Any]:
        """What was concluded about the model and the loss.

        Returns:
            Plain data: the loss, and each weight with whether it is trained and why. On an accelerator also the
            nodes `on_cpu`, and the `copied_bytes` of a step.

        Raises:
            UsageError: There has been no batch yet.
        """
        return describe_task(self._job, self._started().task) | self.placement

    def save(self, path: PathLike) -> None:
        """Write a checkpoint of the state, atomically. Rank 0 writes it.

        Args:
            path: A file, or a folder for `checkpoint.npz`.

        Raises:
            FileError: It cannot be written, or is a file of the model.
            TrainingError: The weights are not finite.
        """
        file = self._checkpoint_file(path)
        if checkpoint := self._started().state.checkpoint():
            self._require_no_input([file])
            checkpoint.write(file)
        self.communicator.barrier()

    def restore(self, path: PathLike) -> None:
        """Go on from a checkpoint, which may come from any number of ranks, or from a `Trainer`.

        Args:
            path: A file, or a folder that holds `checkpoint.npz`. Before the first batch, every rank reads it.

        Raises:
            FileError: It is missing or damaged.
            TrainingError: It belongs to another model or optimizer. Before the first batch, that batch raises this.
        """
        is_reader = self.communicator.rank == 0 or not self.state.is_allocated
        checkpoint = Checkpoint.read(self._checkpoint_file(path)) if is_reader else None
        if self.state.is_allocated:
            self.load(checkpoint)
            return
        self.state.waiting = checkpoint
        if checkpoint and checkpoint.is_of_first_release:
            self.source, self._as_released = self._job.open(as_released=True), True

    def model(self) -> Model | onnx.ModelProto:
        """The trained model, ready for inference.

        Returns:
            A `Model` for a Caffe2 net, and an `onnx.ModelProto` for an ONNX model.

        Raises:
            UsageError: There has been no batch yet.
        """
        with self._started().state.consensus():
            return self.source.result(self.state.changed_weights())

    def save_model(self, folder: PathLike) -> None:
        """Write the trained model as `Trainer` does, load it again, and check that it computes what was trained.

        Args:
            folder: Gets `model.onnx`, and for a Caffe2 net its nets too. With `optimizer="net"` it also gets
                `for_caffe2.minidb`, from which Caffe2 can go on. Rank 0 writes them.

        Raises:
            FileError: A file cannot be written, or is one of the model that is being trained.
            TrainingError: What was written gives other outputs.
        """
        folder = as_path("folder", folder)
        with self._started().state.consensus(), tracing.span("write the results"):
            if self.communicator.rank == 0:
                way_back = [CAFFE2_CHECKPOINT] * self._job.follows_net
                self._require_no_input(folder / name for name in (*self.source.written, *way_back))
                with writing_to(folder):
                    folder.mkdir(parents=True, exist_ok=True)
                weights = self.state.changed_weights()
                if not isinstance(self.state.updater, Updater):
                    self.state.updater.write(folder / CAFFE2_CHECKPOINT, weights)
                self.source.save(folder, weights, model_metadata(self.task.dataset))
                self.task.verify(folder, weights)
            self.communicator.barrier()

    def close(self) -> None:
        """Free the sessions and the device's memory. The state can still be read and saved."""
        if self._mirror is not None:
            self._mirror.stop()  # First, since freeing memory waits for an exchange that may never end.
        self._is_closed, self._passes = True, None
        self.state.leave_device()

    def start(self, task: Task, size: int, steps: int | None, data: Mapping[str, Any], is_counted: bool = True) -> None:
        # Collective. `size` is this rank's usual number of samples, and `data` what a checkpoint records of them.
        job, communicator, settings = self._job, self.communicator, self._job.settings
        device = providers.require(job.device(task.planned_device, communicator.local_rank, communicator.local_size))
        generator, ranks = job.generator_for(device), communicator.size
        run = self._record(task, generator, steps) | dict(data)
        run |= {
            name: getattr(job.asked, name) for name in ("batch_size", "accumulate", "sync_batch_norm") if name in run
        }
        if ranks > 1:
            self._require_agreement(task, device, run, data)
        task.warn_of_coupling(ranks, settings.accumulate)
        threads = settings.threads or (communicator.threads if ranks > 1 else None)
        update = plan_update(job, task, device, steps, communicator)
        kind, passes = _kinds(device)
        programs = kind(task, settings, device, generator, threads, ranks, update.tables)
        packings = programs.packings(task.fed_shapes(task.batch if isinstance(task.batch, int) else size or 1))
        updater, record = update.updater(packings["parameters"]), json.loads(json.dumps(run, default=str))
        self.task, waiting, self._mirror = task, self.state.waiting, programs.mirror
        self.state.allocate(job, communicator, packings, updater, record, programs.mirror)
        self._passes = passes(task, programs, self.state)
        self.placement = self._passes.placement(communicator.hosts)
        self._passes.is_counted &= is_counted
        if communicator.allgather(waiting is not None)[0]:
            self.load(waiting)
        else:
            self.state.start_from(task.arrays((*task.trainable.parameters, *task.trainable.statistics)))
            self.state.notes["shapes"] = communicator.allgather(programs.usual)

    def load(self, checkpoint: Checkpoint | None) -> None:
        assert self._passes is not None
        self.state.restore(checkpoint)
        programs, earlier = self._passes.programs, self.state.notes.get("shapes", ())
        if self.task.sizes_vary and len(earlier) == self.communicator.size:
            usual = tuple(map(tuple, earlier[self.communicator.rank]))
            programs.usual = usual if list(map(len, usual)) == list(map(len, programs.usual)) else programs.usual
        self.state.notes["shapes"] = self.communicator.allgather(programs.usual)

    def take(self, batches: Sequence[Batch], stop: bool = False, upcoming: Arrays | None = None) -> tuple[float, bool]:
        # Collective. One update from batches that are fitted and placed. Gives the loss, and whether any rank stops.
        assert self._passes is not None
        return self._passes.step(batches, stop, upcoming)

    def measure(self, batches: Iterable[Batch]) -> Evaluation:
        assert self._passes is not None
        with self.state.consensus(), tracing.span("evaluate"):
            return self._passes.evaluate(batches, self._job.metrics)

    def _open(self, job: Job, *, as_released: bool) -> None:
        self._job, self._as_released, self._is_closed = job, as_released, False
        self.communicator = connect(job.settings.stall_seconds)
        self.source = job.open(as_released=as_released)
        self.state = TrainState(self.source.weights)
        self.ranks = Ranks(self.communicator.rank, self.communicator.size, self.state.add_up)
        self._passes, self._mirror, self.placement = None, None, {}
        self._exits = contextlib.ExitStack()

    def _started(self) -> Self:
        if not self.state.is_allocated:
            raise UsageError("the first batch decides what trains, and there has been none. Call prepare(batch) first.")
        return self

    def _pieces(self, arrays: Arrays) -> list[Arrays]:
        if (count := self._job.settings.accumulate) == 1:
            return [arrays]
        rows = (share_of(len(next(iter(arrays.values()), ())), piece, count) for piece in range(count))
        return [{name: array[each.start : each.stop] for name, array in arrays.items()} for each in rows]

    def _record(self, task: Task, generator: Generator, steps: int | None) -> dict[str, Any]:
        """What a checkpoint keeps of the run, to tell it from another."""
        settings = self._job.settings
        compared = {*FIXED, *NOTED}.difference(_OF_THE_LOOP.split())
        return {name: value for name, value in vars(settings).items() if name in compared} | {
            "seed": generator.initial_seed,
            "lr": self._job.lr,
            "schedule_steps": steps if depends_on_length(settings) else None,
            "objective": task.objective.kind,
            "loss_description": task.objective.description,
            "graph": task.graph_checksum,
            "frozen_weights": task.checksum(task.trainable.frozen),
            "weight_rules": 1 if self._as_released else 2,
        }

    def _require_agreement(self, task: Task, device: Device, run: Mapping[str, Any], data: Mapping[str, Any]) -> None:
        settings = self._job.settings
        shared = {f"`{name}=`": value for name, value in vars(settings).items() if name not in _LOCAL_SETTINGS}
        shared |= {"the kind of device": device.kind, "the seed": run["seed"], "the loss": run["loss_description"]}
        weights = task.checksum((*task.trainable.parameters, *task.trainable.statistics))
        shared["the model"] = f"{run['graph']}, weights of {weights} and frozen ones of {run['frozen_weights']}"
        self.communicator.require_agreement(shared | {f"the {name}": value for name, value in data.items()})
        if task.objective.gathers and not self._job.strategy().in_step:
            raise UsageError(
                f"all_gather needs ranks that are in step, and under {settings.strategy} they are not. Use allreduce."
            )
        if device.kind != "cuda" or ":" in (settings.device or ""):
            return
        if len(set(self.communicator.allgather(providers.identity(device)))) < self.communicator.size:
            message = "a host has fewer GPUs than ranks, so some ranks share one."
            warnings.warn(message, DevplaceWarning, stacklevel=2)

    def _require_no_input(self, files: Iterable[Path]) -> None:
        for file in files:
            if file.exists() and any(each.exists() and file.samefile(each) for each in self.source.files):
                raise FileError(f"{file} is one of the inputs, and would be overwritten. Choose another output.")

    @staticmethod
    def _checkpoint_file(path: PathLike) -> Path:
        file = as_path("path", path)
        return file / CHECKPOINT if file.is_dir() else file


def _kinds(device: Device) -> tuple[type[Programs], type[Passes]]:
    if not has_own_memory(device):
        return Programs, Passes
    from devplace.training.device.backward import DevicePasses
    from devplace.training.device.programs import DevicePrograms

    return DevicePrograms, DevicePasses
