"""The training loop, as each rank runs it: a loader, a step and callbacks."""

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from devplace import tracing
from devplace.data.loader import Loader, Position, one_epoch
from devplace.distributed import Communicator, StopSignals
from devplace.distributed.waits import WaitLedger
from devplace.errors import RunError, TrainingError, UsageError
from devplace.training import plan
from devplace.training.augmenting import choose_augmentation
from devplace.training.callbacks.best import EarlyStopping, KeepBest, Monitor
from devplace.training.callbacks.evaluation import OwedEvaluation, Validation
from devplace.training.callbacks.folder import RunFolder, check_folder, checkpoint_version
from devplace.training.callbacks.metrics import Journal
from devplace.training.callbacks.saving import Saving
from devplace.training.callbacks.tensorboard import TensorBoard
from devplace.training.checkpoints import CHECKPOINT, Checkpoint
from devplace.training.feeds import ArrayFeed, Feed, IterableFeed, Reading, SampleFeed, open_feed
from devplace.training.job import Job
from devplace.training.reports import Interrupted, Progress, Result
from devplace.training.run import Callback, Run
from devplace.training.step import TrainStep
from devplace.training.task import Task

if TYPE_CHECKING:
    from devplace.training.model.source import Source


class Course:
    """The data of a run, fitted to the model, and how many steps it makes."""

    def __init__(
        self, job: Job, source: "Source", data: Any, eval_data: Any, reading: Reading, communicator: Communicator
    ) -> None:
        self._job, settings = job, job.settings
        self.feed = open_feed(data, "the dataset", source, settings, reading, communicator)
        self.task = task = Task(source, self.feed.samples, settings, job.inputs, for_metrics=bool(job.metrics))
        self.feed.bind(task)
        device = job.device(task.planned_device, communicator.local_rank, communicator.local_size)
        self.generator = job.generator_for(device)
        self.validation: Feed | None = None
        if eval_data is not None:
            self.validation = open_feed(eval_data, "the validation data", source, settings, reading, communicator)
            self.validation.bind(task, is_validation=True)
        ignores = [feed.check(communicator.rank, communicator.size) for feed in (self.feed, self.validation) if feed]
        self.is_counted = not task.objective.counts_only_labels or any(communicator.allgather(ignores[0]))
        if settings.validation_split:
            if not isinstance(self.feed, ArrayFeed | SampleFeed):
                raise UsageError("an iterable cannot be split for validation. Give `eval_data=` instead.")
            self.validation = self.feed.split(settings.validation_split, self.generator)
        self._augmentation, origin = choose_augmentation(reading.augment, source, task.dataset)
        if isinstance(self.feed, ArrayFeed):
            self.feed.augment(self._augmentation, self.generator)
        if isinstance(self.feed, IterableFeed) and not self.feed.is_repeatable and (settings.epochs or 1) > 1:
            raise UsageError("the dataset is an iterator, which lasts one epoch. Give a list or a DataLoader.")
        if "accuracy" in settings.monitor.split(":") and not task.objective.has_accuracy:
            raise UsageError("this loss gives no accuracy for `monitor=`. Follow the loss, or a metric of your own.")
        self.steps_per_epoch = self.feed.steps_per_epoch(settings.accumulate)
        self.epochs = None if settings.steps else settings.epochs or 1
        self.steps = settings.steps or (self.steps_per_epoch and self.steps_per_epoch * (self.epochs or 1))
        self.plan = plan.describe_task(job, task) | plan.describe_data(
            job, task, self.feed, self.validation, self.steps
        )
        self.plan |= {"augmentation": str(self._augmentation), "augmentation_from": origin}

    def usual_size(self, rank: int, ranks: int) -> int:
        """Raises if the model cannot take all the numbers of samples that the rank would get."""
        sizes = self.feed.sizes(rank, ranks, self._job.settings.accumulate, self.steps)
        self.task.require_sizes([*sizes, *(self.validation.sizes(rank, ranks, 1, None) if self.validation else ())])
        return sizes[0]

    def record(self) -> dict[str, Any]:
        settings = self._job.settings
        record = {name: getattr(settings, name) for name in ("batch_size", "shuffle", "validation_split")}
        record |= {"samples": self.feed.count, "data": self.feed.fingerprint(), "augment": str(self._augmentation)}
        return record | {"validation data": self.validation.fingerprint() if self.validation else "none"}

    def position(self, run: Run) -> Position:
        if self.feed.count and self.steps_per_epoch:
            return Position(*divmod(run.step, self.steps_per_epoch))
        return Position(*run.state.notes.get("position", ()))

    def is_finished(self, step: int, position: Position) -> bool:
        return step == self.steps if self.epochs is None else position.epoch >= self.epochs


def fit(
    job: Job,
    make_course: Callable[["Source"], Course],
    callbacks: Sequence[Callback],
    communicator: Communicator,
    path: Path,
    report: Callable[[Progress], object] | None,
    *,
    resume: bool,
    overwrite: bool,
) -> Result:
    """Collective. Nothing in the folder changes until all that can be checked has been."""
    settings, leads = job.settings, communicator.rank == 0
    version = checkpoint_version(path)
    with tracing.span("read the model and the data"):
        checkpoint = Checkpoint.read_last(path) if leads and resume else None
        step = TrainStep.of(
            job, as_released=communicator.allgather(bool(checkpoint and checkpoint.is_of_first_release))[0]
        )
        if leads:
            check_folder(path, step.source.files, resume=resume, overwrite=overwrite)
        course = make_course(step.source)
    step.state.waiting, resumed = checkpoint, checkpoint.path if checkpoint else None
    del checkpoint
    size = course.usual_size(communicator.rank, communicator.size)
    step.start(course.task, size, course.steps, course.record(), course.is_counted)
    step.state.usual_samples = size if course.feed.count else None
    if course.steps and step.state.step > course.steps:
        raise TrainingError(
            f"{path / CHECKPOINT} is at step {step.state.step}, and this run would end at step {course.steps}. "
            "Ask for more `steps=` or `epochs=`: they count from the start of the run."
        )
    run = Run(step, step.state, path, course.plan, course.steps, step.state.step, step.state.step)
    with contextlib.closing(step), RunFolder(path) if leads else contextlib.nullcontext() as folder:
        if folder is not None:
            # Another run may have come and gone while this one was starting.
            check_folder(path, step.source.files, resume=resume, overwrite=overwrite)
            folder.begin(run.step, resumed, version)
        loader = course.feed.loader(step.ranks, job.settings.accumulate, course.generator if settings.shuffle else None)
        # A second signal must not cut the saving short.
        with StopSignals() as signals:
            waiting = _Waiting()
            listed = [*_all(job, course, step, callbacks, folder, report), *[waiting] * (communicator.size > 1)]
            try:
                seconds, failure = _loop(run, course, loader, listed, signals)
            except RunError:  # A batch that the graph cannot take has changed no weight.
                if folder and communicator.size == 1 and run.samples and (last := step.state.checkpoint()):
                    folder.save(last, step.state.updater.tables)
                raise
            waits = waiting.ledger.settle(communicator) if communicator.size > 1 else ()
            communicator.barrier()  # No rank may end the job while the first is still writing.
    if failure is not None:
        raise failure
    if run.is_interrupted:
        communicator.barrier()  # A rank whose data has failed ends the job with its own message.
        raise Interrupted(
            f"stopped by a signal after step {run.step}{f' of {run.steps}' if run.steps else ''}, which is saved in "
            f"{path / CHECKPOINT}. Go on with `resume=True`."
        )
    loss, speed = (run.loss, run.samples / seconds) if run.samples else (None, None)
    best = (
        Monitor.parse(settings.monitor, job.metrics).best(run)[0] if settings.keep_best or settings.patience else None
    )
    is_early = not course.is_finished(run.step, course.position(run))
    measured = run.evaluation, run.measures.get("spread"), best, is_early, waits
    return Result(path, run.step, run.resumed_from, communicator.size, loss, seconds, speed, *measured)


def _loop(
    run: Run, course: Course, loader: Loader, callbacks: Sequence[Callback], signals: StopSignals
) -> tuple[float, Exception | None]:
    """Gives the seconds that the steps took, and the error of this rank's data if that ended them."""
    step, state, position, failure = run.train_step, run.state, course.position(run), None
    run.is_last = course.is_finished(run.step, position)
    for callback in callbacks:
        callback.on_start(run)
    hooks = [callback.on_step for callback in callbacks if type(callback).on_step is not Callback.on_step]
    most = (
        0 if run.is_last else run.steps - run.step if run.steps and (course.feed.count or not course.epochs) else None
    )
    earlier, began = state.seconds, time.perf_counter()
    with contextlib.closing(loader.portions(position, most)) as portions:
        for portion in portions:
            run.lr = state.updater.rate(run.step)
            reasons = signals.received is not None, portion.failure is not None, run.is_stop_asked
            run.loss, stops = step.take(portion.batches, True in reasons, portion.upcoming)
            run.step, run.epoch, run.ends_epoch = run.step + 1, position.epoch + 1, not portion.after.place
            for batch in portion.batches:
                run.samples += batch.total
            state.notes["position"] = position = portion.after
            state.seconds = earlier + time.perf_counter() - began
            run.is_last, run.evaluation, run.measures = course.is_finished(run.step, position), None, {}
            if stops and not run.is_last:
                state.add_up(given := np.array(reasons, np.int64))
                run.is_last, run.is_interrupted, failure = True, bool(given[:2].any()), portion.failure
            for hook in hooks:
                hook(run)
            if run.is_last:
                break
    seconds = time.perf_counter() - began
    for callback in callbacks:
        callback.on_end(run)
    return seconds, failure


class _Waiting(Callback):
    every_rank = True

    def on_start(self, run: Run) -> None:
        self.ledger = WaitLedger()

    def on_step(self, run: Run) -> None:
        self.ledger.note_step()


class _Stopping(Callback):
    """Tells all ranks of a callback's wish to stop, where that costs little. Otherwise the next step carries it."""

    every_rank = True

    def on_start(self, run: Run) -> None:
        run.state.add_up(asked := np.array([run.is_stop_asked], np.int64))
        run.is_last |= bool(asked[0])

    def on_step(self, run: Run) -> None:
        if run.evaluation is not None or (run.is_stop_asked and run.train_step.ranks.size == 1):
            self.on_start(run)


def _all(
    job: Job,
    course: Course,
    step: TrainStep,
    given: Sequence[Callback],
    folder: RunFolder | None,
    report: Callable[[Progress], object] | None,
) -> list[Callback]:
    """This rank's callbacks, in the order in which they are called."""
    settings, monitor = job.settings, Monitor.parse(job.settings.monitor, job.metrics)
    journal = Journal(folder.metrics, report) if folder else None
    saving = Saving(folder, settings.checkpoint_every, settings.checkpoint_seconds)

    def save(run: Run) -> None:
        if journal is not None and run.step > run.resumed_from:
            journal.record(run)
        saving.save(run, wait=True)

    batches = None
    if course.validation is not None:
        known = course.validation.steps_per_epoch(1) if course.validation.count else None
        batches = partial(one_epoch, course.validation.loader(step.ranks, 1, None), known)
    validation = Validation(batches, settings.eval_every, save)
    best = KeepBest(monitor, save) if settings.keep_best else None
    patience = EarlyStopping(monitor, settings.patience) if settings.patience else None
    board = TensorBoard() if settings.tensorboard else None
    listed = (validation, best, patience, *given, OwedEvaluation(validation), _Stopping(), journal, board, saving)
    validation.listeners = callbacks = [each for each in listed if each and (each.every_rank or folder)]
    return callbacks
