"""One run, the faults that it meets, and what must hold after each."""

import contextlib
import json
import random
import re
import shutil
import time
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGSEGV, SIGSTOP, SIGTERM

import numpy as np

from devplace.errors import FileError
from devplace.training.callbacks.folder import FILES
from devplace.training.checkpoints import CHECKPOINT, PREVIOUS_CHECKPOINT, Checkpoint
from tools.soak.jobs import PATIENCE_SECONDS, Job, processes, ranks, send, wait_until
from tools.soak.workloads import Workload

EVERY = 20
STALL_SECONDS = 10
ENDLESS = 10**9
FAULTS = {"killed rank": 5, "signal": 4, "killed launcher": 3, "stall": 2, "full disk": 2, "damaged checkpoint": 2}
MOMENTS = {"the start": 2, "a step": 4, "a checkpoint": 3, "the end": 1}


class Run:
    def __init__(self, root: Path, workload: Workload, rng: random.Random, *, ranks_change: bool) -> None:
        self._root, self._workload, self._rng, self._ranks_change = root, workload, rng, ranks_change
        self.folder = root / "disk" / "run"
        self._arguments = [*workload.write(root), *workload.options.split(), "--batch-size", 12]
        self._ranks = rng.choice((2, 2, 3))
        self._job: Job | None = None
        self._restarts = self._restarts_left = 0
        self._saved = self._model_step = 0
        """The steps of the checkpoint, and of the model."""
        self._before_damage: int | None = None
        self._losses: list[float] = []
        """Of the saved steps, which must never be taken again."""

    def meet_a_fault(self) -> str:
        rng = self._rng
        fault, moment = (rng.choices(list(each), list(each.values()))[0] for each in (FAULTS, MOMENTS))
        if fault in ("stall", "full disk", "damaged checkpoint") and moment in ("the start", "the end"):
            moment = "a step"
        if self._job is None or self._job.has_ended:
            if self._ranks_change:
                self._ranks = rng.choice((2, 3) if fault == "stall" else (1, 2, 2, 3))
            self._restarts = 0
            self._restarts_left = int(fault in ("killed rank", "stall") and self._ranks > 1 and rng.random() < 0.5)
            self._restarts_left *= moment != "the end"
            self._steps = self._saved + 2 * EVERY + 7 if moment == "the end" else ENDLESS
            self._start(self._steps, *["--stall-seconds", STALL_SECONDS] * (fault == "stall"))
        elif moment in ("the start", "the end") or fault == "stall":
            fault, moment = fault.replace("stall", "killed rank"), "a step"  # The restarted job has its options.
        print(f"  {fault} at {moment}, with --ranks {self._ranks}", end=": ", flush=True)
        self._await(moment)
        getattr(self, "_" + fault.replace(" ", "_"))(moment)
        print(f"saved step {self._saved}", flush=True)
        return fault

    def finish(self) -> None:
        assert self._job is not None
        if not self._job.has_ended:
            print("  ending the restarted job", end=": ")
            self._await("a step")
            self._signal("a step")
            print(f"saved step {self._saved}")
        self._restarts_left, self._steps = 0, self._saved + EVERY + 3
        self._start(self._steps)
        self._check_ending(0, "The results are in", is_saved=True)
        assert self._saved == self._model_step == self._steps, "the run is not finished"
        others = {file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*")} - {*FILES, "best"}
        assert not others, f"files are left in the folder: {others}"
        is_exact = self._workload.repeats and not self._ranks_change
        if is_exact or self._workload.ignores_ranks:
            shutil.rmtree(unbroken := self._root / "unbroken", ignore_errors=True)
            self._job = Job(
                self._root, [*self._arguments, "-o", unbroken, "--steps", self._steps, "--ranks", self._ranks]
            )
            assert self._job.finish() == 0, "the unbroken run failed"
            for name in (file.relative_to(unbroken) for file in unbroken.rglob(CHECKPOINT)):
                found, expected = (np.load(folder / name) for folder in (self.folder, unbroken))
                for array in (x for x in expected if x != "header"):
                    np.testing.assert_allclose(
                        found[array], expected[array], *[0 if is_exact else 1e-3] * 2, err_msg=array
                    )
                models = {(folder / name).with_name("model.onnx").read_bytes() for folder in (self.folder, unbroken)}
                assert len(models) == 1 or not is_exact, f"the model beside {name} differs from the unbroken run's"
            print(f"  equals an unbroken run {'bit for bit' if is_exact else 'within rounding'}", flush=True)

    def last_output(self) -> str:
        return self._job.output()[-3000:] if self._job else ""

    def close(self) -> None:
        if self._job is not None:
            self._job.clear_away()
        (self.folder.parent / "ballast").unlink(missing_ok=True)

    def _killed_rank(self, moment: str) -> None:
        rank, number = self._rng.randrange(self._ranks), self._rng.choice((SIGKILL, SIGKILL, SIGSEGV))
        send(self._process_of(rank), number, f"rank {rank}")
        self._check_loss("killed by signal" if self._ranks > 1 else "", moment)

    def _stall(self, moment: str) -> None:
        rank = self._rng.randrange(self._ranks)
        send(self._process_of(rank), SIGSTOP, f"rank {rank}")
        self._check_loss(rf"stalled.* for .*ranks? [^(]*\b{rank}\b[^(]*\(not answering", moment)

    def _killed_launcher(self, moment: str) -> None:
        assert self._job is not None
        found = {Path(words[0]).name: process for process, words in processes().items()}
        name = self._rng.choice(("devplace", "mpiexec", "hydra_pmi_proxy") if self._ranks > 1 else ("devplace",))
        send(found.get(name, self._job.process.pid), SIGKILL, name)
        self._check_ending(None, "", may_finish=moment == "the end")

    def _signal(self, moment: str) -> None:
        assert self._job is not None
        rank, number = self._rng.choice((None, self._rng.randrange(self._ranks))), self._rng.choice((SIGTERM, SIGINT))
        is_running = moment in ("a step", "a checkpoint")
        whom = "devplace" if rank is None else f"rank {rank}"
        send(self._job.process.pid if rank is None else self._process_of(rank), number, whom)
        if is_running:
            self._check_ending(1, "stopped by a signal", is_saved=True)
        else:
            self._check_ending(None, "", may_finish=moment == "the end")

    def _full_disk(self, _: str) -> None:
        with (self.folder.parent / "ballast").open("wb", buffering=0) as ballast:

            def fill() -> bool:
                assert self._job is not None
                with contextlib.suppress(OSError):
                    while ballast.write(bytes(1 << 20)):
                        pass
                return self._job.has_ended

            wait_until(fill, "the job goes on with a full disk")
        Path(ballast.name).unlink()
        self._check_ending(1, "No space left on device")

    def _damaged_checkpoint(self, _: str) -> None:
        assert self._job is not None
        wait_until(lambda: self._logged() > self._saved + 3 * EVERY, "the job does not get on")
        self._job.process.terminate()
        self._check_ending(1, "stopped by a signal", is_saved=True)
        content = bytearray((self.folder / CHECKPOINT).read_bytes())
        if self._rng.random() < 0.5:
            del content[self._rng.randrange(len(content)) :]
        else:
            content[200] ^= 1 << self._rng.randrange(8)
        (self.folder / CHECKPOINT).write_bytes(content)
        lost, self._saved = self._saved, Checkpoint.read(self.folder / PREVIOUS_CHECKPOINT).step
        assert 0 < lost - self._saved <= EVERY, f"the checkpoint before that of step {lost} is of step {self._saved}"
        del self._losses[self._saved :]
        self._before_damage = self._saved

    def _start(self, steps: int, *options: object) -> None:
        options += ("--checkpoint-every", EVERY, *("--checkpoint-seconds", 0.05) * (self._rng.random() < 0.3))
        options += ("--ranks", self._ranks, "--max-restarts", self._restarts_left, "--steps", steps, "--resume")
        self._model_before = self._model_version()
        self._job = Job(self._root, [*self._arguments, "-o", self.folder, *options])

    def _await(self, moment: str) -> None:
        job, rng = self._job, self._rng
        assert job is not None
        if moment == "the start":
            wait_until(lambda: job.has_ended or self._ranks == 1 or len(ranks()) == self._ranks, "no ranks start")
            time.sleep(2 * rng.random() ** 2)
        else:
            wait_until(lambda: job.has_ended or job.output().count("Loss:") > self._restarts, "the job does not start")
            step = self._steps if moment == "the end" else self._saved + 1 + rng.randrange(2 * EVERY)
            wait_until(lambda: job.has_ended or self._logged() >= step, "the job does not get on")
        if moment == "a checkpoint":
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not (job.has_ended or any(self.folder.glob(".*.part")) or time.monotonic() > deadline):
                time.sleep(0.0002)
        else:
            time.sleep(0.03 * rng.random())
        assert moment == "the end" or not job.has_ended, "the job ended by itself"

    def _process_of(self, rank: int) -> int:
        assert self._job is not None
        return ranks().get(rank, self._job.process.pid)

    def _check_loss(self, message: str, moment: str) -> None:
        job = self._job
        assert job is not None
        if not self._restarts_left:
            is_late = moment == "the end"
            self._check_ending(1 if message and not is_late else None, "" if is_late else message, may_finish=is_late)
            return
        self._restarts, self._restarts_left = 1, 0
        wait_until(lambda: job.has_ended or "Restart 1 of 1" in job.output(), "the job hangs")
        assert "Restart 1 of 1" in job.output(), "the job was not restarted"
        self._restarts = job.output().partition("Restart 1 of 1")[0].count("Loss:")
        self._check_folder(is_saved=False)

    def _check_ending(
        self, status: int | None, message: str, *, is_saved: bool = False, may_finish: bool = False
    ) -> None:
        """A `status` of None stands for any failure."""
        assert self._job is not None
        found, output = self._job.finish(), self._job.output()
        assert found == status or (status is None and (found or may_finish)), f"the exit status is {found}"
        assert re.search(message, output), f"the job does not say {message!r}"
        self._check_folder(is_saved=is_saved or not found)
        if self._model_version() not in (None, self._model_before):
            self._model_step = self._steps
        assert self._model_version() is None or self._model_step >= self._saved, "the model is older than the run"

    def _check_folder(self, *, is_saved: bool) -> None:
        saved, faults = 0, []
        for path in (path for name in (CHECKPOINT, PREVIOUS_CHECKPOINT) if (path := self.folder / name).exists()):
            try:
                saved = saved or Checkpoint.read(path).step
            except FileError as error:
                faults.append(error)
        assert not faults or saved == self._before_damage, f"a checkpoint is not whole: {faults}"
        assert saved >= self._saved, f"the checkpoint went back from step {self._saved} to {saved}"
        lines = self._lines()
        assert [line["step"] for line in lines] == list(range(1, len(lines) + 1)), "a step is missing or twice"
        losses = [line["loss"] for line in lines[:saved]]
        assert len(losses) == saved, f"{len(lines)} steps are logged, and {saved} are saved"
        assert losses[: self._saved] == self._losses, "saved steps were taken again"
        # While one checkpoint is being written, the steps go on until the next is due.
        most = 0 if is_saved else 2 * EVERY
        assert len(lines) - saved <= most, f"{len(lines)} steps were taken, and only {saved} are saved"
        self._saved, self._losses = saved, losses

    def _lines(self) -> list[dict[str, float]]:
        path = self.folder / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def _logged(self) -> int:
        path = self.folder / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def _model_version(self) -> int | None:
        path = self.folder / "model.onnx"
        return path.stat().st_mtime_ns if path.exists() else None
