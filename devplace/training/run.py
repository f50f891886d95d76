"""The training loop, as each rank runs it."""

import contextlib
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from devplace import tracing
from devplace.data.sampler import share_of
from devplace.devices import Device
from devplace.distributed import Communicator, StopSignals
from devplace.errors import DevplaceWarning, TrainingError
from devplace.runtime.ort import SessionSettings, providers
from devplace.tensors import Array
from devplace.training.backward import Backward
from devplace.training.callbacks.evaluation import Evaluator
from devplace.training.callbacks.journal import Journal
from devplace.training.folder import CHECKPOINT, RunFolder, check_folder
from devplace.training.job import Job
from devplace.training.loader import Loader
from devplace.training.optim.schedules import schedule
from devplace.training.optim.updates import Updates
from devplace.training.passes.dropout import Masks
from devplace.training.reports import Evaluation, Interrupted, Progress, Result
from devplace.training.resuming import Resumption
from devplace.training.statistics import RunningStatistics


def train(
    job: Job,
    communicator: Communicator,
    path: Path,
    report: Callable[[Progress], object] | None,
    *,
    resume: bool,
    overwrite: bool,
) -> Result:
    """Collective. Nothing in the folder changes until all that can be checked has been."""
    if communicator.rank == 0:
        check_folder(path, job.task.source.files, resume=resume, overwrite=overwrite)
    run = _Run(job, communicator, path)
    with RunFolder(path) if communicator.rank == 0 else contextlib.nullcontext() as folder:
        earlier_seconds = run.restore(folder, resume)
        # A second signal must not cut the saving short.
        with StopSignals() as signals:
            return run.loop(folder, signals, earlier_seconds, report)


def _warn_of_sharing(job: Job, communicator: Communicator, device: Device) -> None:
    last = job.device(communicator.local_size - 1, communicator.local_size)
    if device.kind == "cuda" and ":" not in (job.settings.device or "") and last.index < communicator.local_size - 1:
        message = f"this host has fewer GPUs than its {communicator.local_size} ranks, so some ranks share one."
        warnings.warn(message, DevplaceWarning, stacklevel=2)


class _Run:
    """`folder` is None on all ranks but the first."""

    def __init__(self, job: Job, communicator: Communicator, path: Path) -> None:
        self._job, self._communicator, self._path = job, communicator, path
        task, settings, rank, ranks = job.task, job.settings, communicator.rank, communicator.size
        device = providers.require(job.device(communicator.local_rank, communicator.local_size))
        if ranks > 1:
            communicator.require_agreement(job.common_ground(device))
            _warn_of_sharing(job, communicator, device)
        for feed in filter(None, (task.feed, job.held_out)):
            feed.check_labels(share_of(len(feed), rank, ranks))
        generator = job.generator_for(device)
        self._sampler = job.sampler(rank, ranks, generator)
        masks = Masks(list(task.masks.values()), generator) if task.masks else None
        self._loader = Loader(task.feed, self._sampler, masks)

        sizes = self._sampler.share_sizes(job.steps)
        task.require_sizes(sizes)
        largest_share = job.sampler(0, ranks, None).share_sizes(1)[0]
        threads = settings.threads or (communicator.threads if ranks > 1 else None)
        sessions = SessionSettings(device, threads, pooled=True)
        self._backward = Backward(task, settings, sessions, ranks, sizes[0] or largest_share)
        self._evaluator = job.held_out and Evaluator(
            task, job.held_out, communicator, settings, sessions, largest_share
        )

        self._strategy, self._rate = job.strategy(), schedule(settings, job.lr, job.steps)
        resident = device if job.is_resident(self._strategy, device) else None
        packing = self._backward.packing
        self._updates = Updates(self._strategy, communicator, packing.size, job.optimizer, self._rate, resident)
        # Synchronised statistics are the same on every rank that had samples, as the first always has.
        weight = (
            float(rank == 0) if self._backward.synchronised else sizes[0] / min(settings.batch_size, len(task.feed))
        )
        self._statistics = RunningStatistics(task.arrays(task.trainable.statistics), communicator, weight)
        self._resumption = Resumption(job, generator.initial_seed, packing, self._statistics.packing)

    def restore(self, folder: RunFolder | None, resume: bool) -> float:
        """Start from the checkpoint or from the model's weights. Gives the seconds that earlier launches trained."""
        state: dict[str, Array] = {}
        packing = self._backward.packing
        checkpoint = folder.last_checkpoint() if folder and resume else None
        if checkpoint is not None:
            state = self._resumption.state(checkpoint, self._path / CHECKPOINT)
            if checkpoint.step > self._job.steps:
                raise TrainingError(
                    f"{self._path / CHECKPOINT} is at step {checkpoint.step}, and this run would end at step "
                    f"{self._job.steps}. Ask for more --steps or --epochs: they count from the start of the run."
                )
        elif folder is not None:
            initial = packing.pack(self._job.task.arrays(packing.shapes))
            state = {"parameters": initial, "statistics": self._statistics.values}
        self._statistics.restore(state)
        self._strategy.restore({name: array for name, array in state.items() if not name.endswith("statistics")})
        self._updates.upload()
        self._backward.attach(self._strategy, self._updates, self._statistics).warn_of_surprises()
        self._communicator.barrier()
        if folder is not None:
            folder.begin(self._strategy.steps)
        return checkpoint.seconds if checkpoint else 0.0

    def loop(
        self,
        folder: RunFolder | None,
        signals: StopSignals,
        earlier_seconds: float,
        report: Callable[[Progress], object] | None,
    ) -> Result:
        strategy, backward, settings = self._strategy, self._backward, self._job.settings
        first, last = strategy.steps, self._job.steps
        evaluate_every = (settings.eval_every or self._sampler.steps_per_epoch) if self._evaluator else last
        save_every = settings.checkpoint_every or last
        journal = None
        if folder is not None:
            journal = Journal(folder.metrics, self._sampler, range(first, last), self._rate, earlier_seconds, report)
        began, loss = time.perf_counter(), None
        evaluation, spread = self._measure() if first == last else (None, None)
        with contextlib.closing(self._loader.steps(first, last)) as steps:
            for step, batches in enumerate(steps, first + 1):
                part = backward.run(batches)
                with tracing.span("exchange and update"):
                    loss, stop = strategy.step(part, signals.received is not None, sum(each.weight for each in batches))
                evaluation, spread = self._measure() if step % evaluate_every == 0 or step == last else (None, None)
                if journal is not None:
                    journal.add(step, loss, evaluation, spread)
                if stop or step % save_every == 0 or step == last:
                    self._save(folder, journal)
                if stop and step < last:
                    self._close(folder)
                    raise Interrupted(
                        f"stopped by a signal after step {step} of {last}, which is saved in "
                        f"{self._path / CHECKPOINT}. Go on with --resume."
                    )
        seconds = time.perf_counter() - began
        with strategy.consensus(), tracing.span("write the results"):
            weights = self._weights()
            if folder is not None:
                self._job.task.source.save(self._path, weights, self._job.task.columns)
        self._close(folder)
        samples = self._sampler.samples_in(last) - self._sampler.samples_in(first)
        rate = samples / seconds if samples else None
        return Result(self._path, last, first, self._communicator.size, loss, seconds, rate, evaluation, spread)

    def _weights(self) -> dict[str, Array]:
        """Collective, inside the strategy's consensus. The parameters and statistics as the model stores them."""
        self._updates.download()
        parameters = self._backward.packing.unpack(self._strategy.parameters)
        return parameters | self._statistics.packing.unpack(self._statistics.consensus())

    def _measure(self) -> tuple[Evaluation | None, float | None]:
        with self._strategy.consensus():
            return self._evaluator.run(self._weights()) if self._evaluator else None, self._strategy.spread()

    def _save(self, folder: RunFolder | None, journal: Journal | None) -> None:
        with tracing.span("checkpoint"):
            self._updates.download()
            state = self._strategy.state() | self._statistics.state()
            if folder is not None and journal is not None:
                if not all(np.isfinite(state[name]).all() for name in ("parameters", "statistics")):
                    raise TrainingError(
                        f"the weights are not finite after step {self._strategy.steps}, so training stops; the last "
                        "checkpoint, if any, is kept. Lower the learning rate, or clip the gradient."
                    )
                folder.save(self._resumption.checkpoint(self._strategy.steps, journal.seconds, state))

    def _close(self, folder: RunFolder | None) -> None:
        """No rank may end the job while the first is still writing."""
        if folder is not None:
            folder.wait()
            folder.draw()
        self._communicator.barrier()
