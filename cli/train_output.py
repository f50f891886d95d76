"""What `devplace train` prints: its conclusions, its progress, its plan and its result."""

import contextlib
import dataclasses
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from devplace.errors import WORDING

from .console import can_draw, format_bytes, note, printable, say, say_json, say_table
from .profiling import say_totals

if TYPE_CHECKING:
    from devplace.training import Callback, Evaluation, Progress, Result, Run

_SECONDS_BETWEEN_LINES = 5
_NAMES_IN_A_LINE = 4
_NOTABLE_WAIT_SECONDS, _NOTABLE_WAIT_SHARE = 1, 0.1


class ProgressDisplay(contextlib.ExitStack):
    """A bar on a terminal. Elsewhere, as in a job's log, a line every few seconds."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: Any = None
        self._due = 0.0

    def introduction(self) -> "Callback":
        from devplace.training import Callback

        class Introduction(Callback):
            def on_start(self, run: "Run") -> None:
                for name, fact in (_conclusions(run.plan) | _placement(run.train_step.placement)).items():
                    note(f"{name + ':':<12}{fact}")

        return Introduction()

    def show(self, progress: "Progress") -> None:
        step = f"step {progress.step}{'' if progress.steps is None else f'/{progress.steps}'}"
        left = "" if progress.seconds_left is None else f"  {_duration(progress.seconds_left)} left"
        status = f"{step}  loss {progress.loss:.4g}  {progress.samples_per_second:,.0f} samples/s{left}"
        scores = _scores(progress.evaluation) if progress.evaluation else ""
        evaluated = scores and f"step {progress.step}  epoch {progress.epoch}  {scores}"
        if can_draw():
            self._draw(progress, status, evaluated)
        elif time.monotonic() >= self._due or progress.step == progress.steps:
            note(f"{status}  {scores}".rstrip())
            self._due = time.monotonic() + _SECONDS_BETWEEN_LINES
        elif evaluated:
            note(evaluated)

    def _draw(self, progress: "Progress", status: str, evaluated: str) -> None:
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn

            console = Console(stderr=True, force_terminal=True, markup=False, highlight=False)
            bar = Progress(BarColumn(20), TextColumn("{task.description}"), console=console, auto_refresh=False)
            self._task, self._bar = bar.add_task(status), self.enter_context(bar)
            console.show_cursor()  # A job that a rank ends has no chance to.
        if evaluated:
            self._bar.console.print(printable(evaluated))
        self._bar.update(self._task, description=status, completed=progress.step, total=progress.steps, refresh=True)


def print_result(result: "Result", totals: Sequence[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        report = dataclasses.asdict(result)
        if result.evaluation is not None and not result.evaluation.metrics:
            del report["evaluation"]["metrics"]
        say_json(report | {"profile": totals})
        return
    if result.loss is None:
        say(f"The run was already at step {result.steps}.")
    else:
        span = f"steps {result.resumed_from + 1} to {result.steps}" if result.resumed_from else f"{result.steps} steps"
        ranks = f" on {result.ranks} ranks" if result.ranks > 1 else ""
        say(f"Trained {span}{ranks} in {result.seconds:.3g} s, {result.samples_per_second:,.0f} samples/s.")
        say(f"Last loss {result.loss:.4g}.")
    if result.evaluation is not None:
        say(f"V{_scores(result.evaluation)[1:]}, on {result.evaluation.samples:,} samples.")
    if result.best_step is not None:
        say(f"The best score was at step {result.best_step}{', so the run stopped early' * result.stopped_early}.")
    if result.spread is not None:
        say(f"The replicas' mean is saved. Their spread is {result.spread:.2g} of its norm.")
    _say_slow_ranks(result)
    say(f"The results are in {result.folder}")
    say_totals(totals)


def _say_slow_ranks(result: "Result") -> None:
    for slow, waits in enumerate(zip(*result.waits, strict=True)):
        mean = sum(waits) / (result.ranks - 1)
        if mean > max(_NOTABLE_WAIT_SECONDS, _NOTABLE_WAIT_SHARE * result.seconds):
            each = _some([f"rank {rank} for {seconds:.3g} s" for rank, seconds in enumerate(waits) if rank != slow])
            say(f"Rank {slow} was slow, and held the others up for {mean / result.seconds:.0%} of the time: {each}.")


def print_plan(plan: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        say_json(plan)
        return
    buckets = ", ".join(f"{count} x {format_bytes(size)}" for size, count in Counter(plan["buckets"]).items())
    validation = f", and {plan['validation_samples']:,} for validation" if plan["validation_samples"] else ""
    untuned = "in the forms that suit a GPU" if "transport" in plan else "plain"
    facts = {
        "Model": plan["model"],
        "Data": f"{plan['samples']:,} samples of {', '.join(map(' '.join, plan['inputs'].items()))}{validation}",
        **_conclusions(plan),
        "Steps": f"{plan['steps']:,}, with {plan['steps_per_epoch']:,} in an epoch",
        "Optimizer": f"{plan['optimizer']} at a rate of {plan['lr']:g}",
        "Training mode": f"{plan['batch_norms']} batch norm(s), {plan['dropouts']} dropout(s)",
        "Graph": f"optimized for the CPU, with {plan['kernels']}" if plan["tuned"] else untuned,
        "Precision": plan["precision"],
        "Parameters": "are updated on the host",
        **_placement(plan),
        "Strategy": plan["strategy"],
        **({"Sparse": f"only the rows that a step reads of {_some(plan['sparse'])}"} if plan["sparse"] else {}),
        "Buckets": buckets or "none",
        "Sent": f"{format_bytes(plan['bytes_per_step'])} a step by the busiest rank, beside shared memory",
    }
    for name, fact in facts.items():
        say(f"{name + ':':<15}{fact}")
    say()
    say_table(("RANK", "DEVICE", "THREADS", "SAMPLES"), (list(rank.values()) for rank in plan["ranks"]))
    say()
    has_groups = len({(each["lr"], each["weight_decay"]) for each in plan["weights"] if "lr" in each}) > 1
    say_table(("WEIGHT", "SHAPE", "ROLE", "WHY"), (_row(weight, has_groups) for weight in plan["weights"]))
    if plan["on_cpu"]:
        say()
        say_table(("ON THE CPU", "OUTPUT", "REASON"), ([x["type"], x["output"], x["reason"]] for x in plan["on_cpu"]))


def _conclusions(plan: Mapping[str, Any]) -> dict[str, str]:
    facts = {"Loss": "; ".join([plan["loss"], *plan["loss_conclusions"]])}
    if plan["recipe"]:
        facts["Recipe"] = "; ".join(plan["recipe"])
    if plan["classes"]:
        facts["Classes"] = f"{len(plan['classes'])} folders: {_some(plan['classes'])}"
    if plan["layouts"]:
        facts["Samples"] = "; ".join(_layout(name, layout) for name, layout in plan["layouts"].items())
    if plan["augmentation"] != "none":
        origin = plan["augmentation_from"] and f", from {plan['augmentation_from']}; --augment overrules it"
        facts["Augment"] = plan["augmentation"] + origin
    if plan["unused"]:
        facts["Not read"] = _some(plan["unused"])
    for role in ("trained", "frozen", "constant"):
        if weights := [weight for weight in plan["weights"] if weight["role"] == role]:
            values = sum(math.prod(weight["shape"]) for weight in weights)
            weights.sort(key=lambda weight: role == "constant" and -math.prod(weight["shape"]))
            names = [[weight["name"], *weight["other_names"]][:2][-1] for weight in weights]
            facts[role.capitalize()] = f"{values:,} values in {_some(names)}"
    return facts


def _placement(plan: Mapping[str, Any]) -> dict[str, str]:
    """Nothing for a run on the CPU."""
    if "transport" not in plan:
        return {}
    because = plan["parameters_on_host_because"]
    facts = {"Parameters": f"are updated on the host, because {because}" if because else "stay on the device"}
    if plan["transport"]:
        facts["Exchange"] = f"through {plan['transport']}"
    if (copied := plan["copied_bytes"]) is None:
        return facts | {"On the CPU": "only a machine with the device can tell all of it, and what is copied"}
    named = [f"{node['type']} {node['output']} ({', '.join(dict.fromkeys(node['nodes']))})" for node in plan["on_cpu"]]
    named += [f"{plan['shape_nodes_on_cpu']:,} nodes that work out shapes"] * bool(plan["shape_nodes_on_cpu"])
    more = f", and {copied['unsized']:,} copies whose sizes vary" * bool(copied["unsized"])
    facts["On the CPU"] = "; ".join(named) or "nothing"
    facts["Copied"] = f"{format_bytes(copied['up'])} up and {format_bytes(copied['down'])} down in a step{more}"
    return facts | ({"Launch": "a CUDA graph is replayed"} if plan["cuda_graph"] else {})


def _layout(name: str, layout: Mapping[str, Any]) -> str:
    place = f"counted by {layout['lengths']}" if layout["lengths"] else f"along axis {layout['axis']}"
    return f"{name} {place}, {layout['reason']}"


def _row(weight: Mapping[str, Any], has_groups: bool) -> list[str]:
    name = weight["name"] + (f" ({_some(weight['other_names'])})" if weight["other_names"] else "")
    rate = f"; lr {weight['lr']:g}, decay {weight['weight_decay']:g}" if has_groups and "lr" in weight else ""
    return [
        name,
        "x".join(map(str, weight["shape"])) or "scalar",
        weight["role"],
        WORDING.get()(weight["reason"]) + rate,
    ]


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_IN_A_LINE
    return ", ".join(names[:_NAMES_IN_A_LINE]) + (f" and {more} more" if more > 0 else "")


def _scores(evaluation: "Evaluation") -> str:
    shown = (f"{name} {score:{'.2%' if name == 'accuracy' else '.4g'}}" for name, score in evaluation.scores.items())
    return f"validation {', '.join(shown)}"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
