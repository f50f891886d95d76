"""The learning rate at each step."""

import math
from bisect import bisect_right
from collections.abc import Callable

from devplace.training.settings import Settings


def schedule(settings: Settings, peak: float, total_steps: int) -> Callable[[int], float]:
    """The rate as a function of the number of steps done."""
    warmup = settings.warmup_steps
    # With no steps given, the rate falls after a half and after three quarters of the run.
    milestones = sorted(settings.decay_at) or [math.ceil(total_steps / 2), math.ceil(total_steps * 3 / 4)]

    def rate(done: int) -> float:
        factor = (done + 1) / warmup if done < warmup else 1.0
        if settings.schedule == "step":
            factor *= settings.decay_factor ** bisect_right(milestones, done)
        elif settings.schedule == "cosine" and done > warmup:
            factor *= (1 + math.cos(math.pi * (done - warmup) / (total_steps - warmup))) / 2
        return peak * factor

    return rate
