"""The training loop, as each rank runs it."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from devplace.data import Dataset
from devplace.data.loader import Loader, SampledLoader
from devplace.data.sampler import Sampler, share_of
from devplace.data.samples import fingerprint
from devplace.distributed import Communicator, StopSignals
from devplace.errors import TrainingError
from devplace.training.callbacks.evaluation import Validation
from devplace.training.callbacks.metrics import Journal
from devplace.training.callbacks.saving import CHECKPOINT, RunFolder, Saving, check_folder
from devplace.training.job import Job
from devplace.training.reports import Interrupted, Progress, Result
from devplace.training.run import Callback, Run
from devplace.training.step import TrainStep
from devplace.training.task import Task


def fit(
    job: Job,
    task: Task,
    validation: Dataset | None,
    communicator: Communicator,
    path: Path,
    report: Callable[[Progress], object] | None,
    *,
    resume: bool,
    overwrite: bool,
) -> Result:
    """Collective. Nothing in the folder changes until all that can be checked has been."""
    settings, rank, ranks = job.settings, communicator.rank, communicator.size
    if rank == 0:
        check_folder(path, task.source.files, resume=resume, overwrite=overwrite)
    for dataset in filter(None, (task.dataset, validation)):
        task.check_labels(dataset, share_of(len(dataset), rank, ranks))
    generator = job.generator_for(job.device(task.planned_device, communicator.local_rank, communicator.local_size))
    order = generator if settings.shuffle else None
    sampler = Sampler(len(task.dataset), settings.batch_size, settings.accumulate, rank, ranks, order)
    steps = settings.steps or (settings.epochs or 1) * sampler.steps_per_epoch
    task.require_sizes(sizes := sampler.share_sizes(steps))
    data = {"samples": len(task.dataset), "data": fingerprint(task.dataset)}
    data["validation data"] = "none" if validation is None else fingerprint(validation)
    step = TrainStep(job, task, communicator, steps, sizes[0] or 1, data)
    held_out = None
    if validation is not None:
        in_order = Sampler(len(validation), settings.batch_size, 1, rank, ranks, None)
        task.require_sizes(in_order.share_sizes(in_order.steps_per_epoch))
        held_out = SampledLoader(validation, in_order)

    with RunFolder(path) if rank == 0 else contextlib.nullcontext() as folder:
        checkpoint = folder.last_checkpoint() if folder and resume else None
        if communicator.allgather(checkpoint is not None)[0]:
            step.state.restore(checkpoint, path / CHECKPOINT)
        if (first := step.state.step) > steps:
            raise TrainingError(
                f"{path / CHECKPOINT} is at step {first}, and this run would end at step {steps}. "
                "Ask for more `steps=` or `epochs=`: they count from the start of the run."
            )
        del checkpoint
        step.state.samples = sampler.samples_in(first)
        callbacks: list[Callback] = [Validation(held_out, settings.eval_every)]
        if folder is not None:
            folder.begin(first)
            callbacks.append(Journal(folder.metrics, report))
        callbacks.append(Saving(folder, settings.checkpoint_every))
        run = Run(step, step.state, path, steps, first, first)
        # A second signal must not cut the saving short.
        with StopSignals() as signals:
            seconds = _loop(run, SampledLoader(task.dataset, sampler), callbacks, signals)
            communicator.barrier()  # No rank may end the job while the first is still writing.
    if run.is_interrupted:
        raise Interrupted(
            f"stopped by a signal after step {run.step} of {steps}, which is saved in {path / CHECKPOINT}. "
            "Go on with `resume=True`."
        )
    samples = step.state.samples - sampler.samples_in(first)
    loss, speed = (run.loss, samples / seconds) if samples else (None, None)
    return Result(path, steps, first, ranks, loss, seconds, speed, run.evaluation, run.measures.get("spread"))


def _loop(run: Run, loader: Loader, callbacks: Sequence[Callback], signals: StopSignals) -> float:
    """Gives the seconds that the steps took."""
    step, state = run.train_step, run.state
    for callback in callbacks:
        callback.on_start(run)
    earlier, began = state.seconds, time.perf_counter()
    with contextlib.closing(loader.portions(run.step, run.steps)) as portions:
        for portion in portions:
            step.stop_requested = signals.received is not None
            run.lr, run.loss = state.rate(run.step), step(*portion.batches)
            run.step, run.epoch, run.ends_epoch = state.step, portion.epoch + 1, portion.ends_epoch
            run.is_last, run.evaluation, run.measures = step.stopping or run.step == run.steps, None, {}
            state.seconds = earlier + time.perf_counter() - began
            for callback in callbacks:
                callback.on_step(run)
            if run.is_last:
                break
    run.is_interrupted, seconds = run.step < run.steps, time.perf_counter() - began
    for callback in callbacks:
        callback.on_end(run)
    return seconds
