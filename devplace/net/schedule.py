"""What a PlanDef holds."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from devplace.net.ops import Net
from devplace.net.schema import Message


class Schedule(NamedTuple):
    nets: tuple[Net, ...]
    runs: tuple[tuple[str, bool], ...]
    """The name of each net that the execution steps run, in order, and whether it runs more than once there."""


def runs_of(steps: Iterable[Message], repeats: bool = False) -> Iterator[tuple[str, bool]]:
    for step in steps:
        again = repeats or step.num_iter > 1 or step.run_every_ms or step.criteria_network or step.should_stop_blob
        again = bool(again) and not step.only_once
        yield from runs_of(step.substep, again)
        yield from ((name, again) for name in step.network)
