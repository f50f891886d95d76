"""The learning rate at each step."""

import math
from bisect import bisect_right
from collections.abc import Callable

from devplace.errors import UsageError
from devplace.training.settings import Settings


def depends_on_length(settings: Settings) -> bool:
    return settings.schedule != "constant" and not settings.decay_at


def schedule(settings: Settings, total_steps: int | None) -> Callable[[int], float]:
    """The part of the peak rate, as a function of the number of steps done."""
    if total_steps is None and depends_on_length(settings):
        raise UsageError(f"`schedule={settings.schedule!r}` must know how long the run is. Give `steps=`.")
    if settings.schedule == "constant" and not settings.warmup_steps:
        return lambda done: 1.0
    warmup, total = settings.warmup_steps, total_steps or 0
    # With no steps given, the rate falls after a half and after three quarters of the run.
    milestones = sorted(settings.decay_at) or [math.ceil(total / 2), math.ceil(total * 3 / 4)]

    def factor(done: int) -> float:
        rise = (done + 1) / warmup if done < warmup else 1.0
        if settings.schedule == "step":
            return rise * settings.decay_factor ** bisect_right(milestones, done)
        if settings.schedule == "constant" or done <= warmup:
            return rise
        if done >= total:
            return 0.0
        if settings.schedule == "linear":
            return (total - done) / (total - warmup)
        return (1 + math.cos(math.pi * (done - warmup) / (total - warmup))) / 2

    return factor
