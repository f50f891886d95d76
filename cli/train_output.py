"""What `devplace train` prints: its progress, its plan and its result."""

import dataclasses
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .console import can_draw, format_bytes, note, say, say_json, say_table, write_progress
from .profiling import say_totals

if TYPE_CHECKING:
    from devplace.training import Evaluation, Progress, Result

_SECONDS_BETWEEN_LINES = 5
_BAR_CELLS = 20


class ProgressDisplay:
    """A bar on a terminal. Elsewhere, as in a job's log, a line every few seconds."""

    def __init__(self) -> None:
        self._is_live = can_draw()
        self._drawn = False
        self._due = 0.0

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn:
            write_progress("\n")

    def show(self, progress: "Progress") -> None:
        status = (
            f"step {progress.step}/{progress.steps}  loss {progress.loss:.4g}  "
            f"{progress.samples_per_second:,.0f} samples/s  {_duration(progress.seconds_left)} left"
        )
        scores = _scores(progress.evaluation) if progress.evaluation else ""
        held_out = scores and f"step {progress.step}  epoch {progress.epoch}  {scores}"
        if self._is_live:
            self._draw(progress, status, held_out)
        elif time.monotonic() >= self._due or progress.step == progress.steps:
            note(f"{status}  {scores}".rstrip())
            self._due = time.monotonic() + _SECONDS_BETWEEN_LINES
        elif held_out:
            note(held_out)

    def _draw(self, progress: "Progress", status: str, held_out: str) -> None:
        import shutil

        width = shutil.get_terminal_size().columns - 1
        cells = max(0, min(_BAR_CELLS, width - len(status) - 3))
        done = cells * progress.step // progress.steps
        line = f"[{'#' * done}{'.' * (cells - done)}] {status}"[:width]
        above = f"\r{held_out.ljust(width)}\n" if held_out else ""
        # The cursor waits at the start, so that a rank's last words overwrite the bar and do not trail it.
        write_progress(f"{above}\r{line.ljust(width)}\r")
        self._drawn = True


def print_result(result: "Result", totals: Sequence[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        say_json(dataclasses.asdict(result) | {"profile": totals})
        return
    if result.loss is None:
        say(f"The run was already at step {result.steps}.")
    else:
        span = f"steps {result.resumed_from + 1} to {result.steps}" if result.resumed_from else f"{result.steps} steps"
        ranks = f" on {result.ranks} ranks" if result.ranks > 1 else ""
        say(f"Trained {span}{ranks} in {result.seconds:.3g} s, {result.samples_per_second:,.0f} samples/s.")
        say(f"Last loss {result.loss:.4g}.")
    if result.evaluation is not None:
        say(f"{_scores(result.evaluation).capitalize()}, on {result.evaluation.samples:,} samples.")
    if result.spread is not None:
        say(f"The replicas' mean is saved. Their spread is {result.spread:.2g} of its norm.")
    say(f"The results are in {result.folder}")
    say_totals(totals)


def print_plan(plan: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        say_json(plan)
        return
    buckets = ", ".join(f"{count} x {format_bytes(size)}" for size, count in Counter(plan["buckets"]).items())
    facts = {
        "Model": plan["model"],
        "Data": f"{plan['samples']:,} samples of {', '.join(map(' '.join, plan['inputs'].items()))}",
        "Loss": plan["loss"],
        "Steps": f"{plan['steps']:,}, with {plan['steps_per_epoch']:,} in an epoch",
        "Optimizer": f"{plan['optimizer']} at a rate of {plan['lr']:g}",
        "Trained": f"{format_bytes(plan['parameter_bytes'])} in {', '.join(plan['parameters'])}",
        "Frozen": ", ".join(plan["frozen"]) or "nothing",
        "Training mode": f"{plan['batch_norms']} batch norms, {plan['dropouts']} dropouts",
        "Graph": "tuned for the CPU" if plan["tuned"] else "plain",
        "Parameters": "stay on the device" if plan["parameters_stay_on_device"] else "are updated on the host",
        "Strategy": plan["strategy"],
        "Buckets": buckets or "none",
        "Sent": f"{format_bytes(plan['bytes_per_step'])} a step by the busiest rank, beside shared memory",
    }
    for name, fact in facts.items():
        say(f"{name + ':':<15}{fact}")
    say()
    say_table(("RANK", "DEVICE", "THREADS", "SAMPLES"), (list(rank.values()) for rank in plan["ranks"]))
    if plan["on_cpu"]:
        say()
        say_table(("ON THE CPU", "OUTPUT", "REASON"), (list(node.values()) for node in plan["on_cpu"]))


def _scores(evaluation: "Evaluation") -> str:
    accuracy = "" if evaluation.accuracy is None else f", accuracy {evaluation.accuracy:.2%}"
    return f"held-out loss {evaluation.loss:.4g}{accuracy}"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
