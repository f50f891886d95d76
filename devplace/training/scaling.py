"""Dynamic loss scaling, which keeps small gradients from vanishing in float16."""

from collections.abc import Callable
from typing import Any

from devplace.errors import TrainingError

FIRST_SCALE, GROWS_AFTER_STEPS, _LARGEST_SCALE = 2.0**16, 2000, 2.0**24


class LossScale:
    """It halves at a step that overflows, and doubles after many that do not. `notes` gives those of the state."""

    def __init__(self, notes: Callable[[], dict[str, Any]]) -> None:
        self._notes = notes

    @property
    def value(self) -> float:
        return float(self._state()["scale"])

    def accepts(self, is_finite: bool, step: int) -> bool:
        """Whether the step's update is made. All ranks must be told the same."""
        state = self._state()
        if not is_finite and state["scale"] <= 1:
            raise TrainingError(
                f"the gradient is not finite at step {step + 1}, even with no loss scale, so training stops; the last "
                "checkpoint, if any, is kept. Lower the learning rate, look for NaN in the data, or use "
                '`precision="tf32"`, which has the range of float32.'
            )
        state["finite_steps"] = (state["finite_steps"] + 1) % GROWS_AFTER_STEPS if is_finite else 0
        if not is_finite:
            state["scale"], state["skipped_steps"] = state["scale"] / 2, state["skipped_steps"] + 1
        elif not state["finite_steps"]:
            state["scale"] = min(2 * state["scale"], _LARGEST_SCALE)
        return is_finite

    def _state(self) -> dict[str, Any]:
        first = {"scale": FIRST_SCALE, "finite_steps": 0, "skipped_steps": 0}
        state: dict[str, Any] = self._notes().setdefault("loss_scale", first)
        return state
