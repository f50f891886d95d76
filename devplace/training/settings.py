"""What a run is asked to do. Checking it imports nothing heavy, so that a wrong call fails before ranks start."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real

from devplace.arguments import as_names, require, wrong_type
from devplace.errors import UsageError

SCHEDULES = ("constant", "step", "cosine")
# What each choice does not read. An optimizer from a plugin may read anything.
_UNREAD: dict[str, dict[str, tuple[str, ...]]] = {
    "optimizer": {
        "sgd": ("betas", "epsilon"),
        "adam": ("momentum",),
        "adamw": ("momentum",),
        "adagrad": ("momentum", "betas"),
    },
    "schedule": {"constant": ("decay_factor",), "cosine": ("decay_factor",)},
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is an option of `devplace train`, with dashes for underscores. docs/training.md explains them."""

    loss: str | None = None
    output: str | None = None
    target: str | None = None
    freeze: Sequence[str] = ()

    steps: int | None = None
    epochs: int | None = None
    batch_size: int = 64
    accumulate: int = 1
    shuffle: bool = True
    seed: int | None = None

    optimizer: str = "sgd"
    lr: float | None = None
    momentum: float = 0.0
    nesterov: bool = False
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    clip_norm: float | None = None

    schedule: str = "constant"
    warmup_steps: int = 0
    decay_at: Sequence[int] = ()
    decay_factor: float = 0.1

    device: str | None = None
    fallback: Sequence[str] = ()
    tuning: bool = True
    threads: int | None = None
    strategy: str = "allreduce"
    strategy_options: Mapping[str, str] = field(default_factory=dict)
    sync_batch_norm: bool = False
    stall_seconds: float | None = None

    checkpoint_every: int = 1000
    eval_every: int | None = None

    train: Sequence[str] = ()
    lora: int | None = None
    lora_layers: Sequence[str] = ()
    lora_alpha: float | None = None
    lora_save: str = "merged"

    def __post_init__(self) -> None:
        for name in ("freeze", "train", "lora_layers", "fallback"):
            object.__setattr__(self, name, as_names(name, getattr(self, name)))
        for name in ("decay_at", "betas"):
            require(name, getattr(self, name), Iterable, "a list of numbers")
            object.__setattr__(self, name, tuple(_number(f"an entry of {name}", x) for x in getattr(self, name)))
        require("strategy_options", self.strategy_options, Mapping, "a dict, such as {'k': 8}")
        for each in fields(self):
            value = getattr(self, each.name)
            if each.type in (str, str | None):
                require(each.name, value, str if each.type is str else str | None, "a name")
            elif each.type in (int, float) or (each.type in (int | None, float | None) and value is not None):
                object.__setattr__(self, each.name, _number(each.name, value))
        if problem := next(self._problems(), None):
            raise UsageError(problem)

    def without_effect(self) -> Iterator[str]:
        """A message for each option that was given, but that the optimizer or the schedule does not read."""
        for choice, unread in _UNREAD.items():
            for name in unread.get(chosen := getattr(self, choice), ()):
                if getattr(self, name) != getattr(Settings, name):
                    yield f"`{name}=` has no effect with `{choice}={chosen!r}`."

    def _problems(self) -> Iterator[str]:
        least = dict.fromkeys(("steps", "epochs", "batch_size", "accumulate", "threads", "eval_every", "lora"), 1)
        for name, lowest in (least | dict.fromkeys(("seed", "warmup_steps", "checkpoint_every"), 0)).items():
            if (count := getattr(self, name)) is not None and (not isinstance(count, int) or count < lowest):
                yield f"`{name}=` must be a whole number from {lowest} up, not {count!r}."
        for name in ("lr", "weight_decay", "decay_factor"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                yield f"`{name}=` must be a number from 0 up, not {value}."
        for name in ("epsilon", "clip_norm", "stall_seconds", "lora_alpha"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                yield f"`{name}=` must be a number above 0, not {value}."
        for name, value in (("momentum", self.momentum), *(("betas", beta) for beta in self.betas)):
            if not 0 <= value < 1:
                yield f"`{name}=` must be at least 0 and below 1, not {value}."
        if len(self.betas) != 2:
            yield f"`betas=` takes two numbers, not {len(self.betas)}."
        if self.steps and self.epochs:
            yield "`steps=` and `epochs=` exclude each other. Give one of them."
        if self.nesterov and not (self.momentum and self.optimizer == "sgd"):
            yield "`nesterov=True` needs `optimizer='sgd'` and a `momentum=` above 0."
        if self.schedule not in SCHEDULES:
            yield f"there is no schedule named {self.schedule!r}. Choose one of: {', '.join(SCHEDULES)}."
        if self.lora_save not in ("merged", "adapters"):
            yield f"`lora_save=` is merged or adapters, not {self.lora_save!r}."
        if self.lora is None and (self.lora_layers or self.lora_alpha or self.lora_save != "merged"):
            yield "the options of LoRA need its rank. Give that with `lora=`."
        if self.decay_at and self.schedule != "step":
            yield "`decay_at=` needs `schedule='step'`."


def _number(name: str, value: object) -> float:
    """As Python's own, since a checkpoint's JSON cannot hold NumPy's."""
    if not isinstance(value, Real):
        raise wrong_type(name, value, "a number")
    return int(value) if isinstance(value, Integral) else float(value)
