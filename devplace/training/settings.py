"""What a run is asked to do. Checking it imports nothing heavy, so that a wrong call fails before ranks start."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from devplace.arguments import as_names, require, require_precision, wrong_type
from devplace.errors import UsageError

Loss = str | Callable[..., Any] | Mapping[str | Callable[..., Any], float]

NET = "net"
"""The optimizer that a Caffe2 training net has in its own operators."""

SCHEDULES = ("constant", "step", "cosine", "linear")
# What each choice does not read. An optimizer from a plugin may read anything.
_UNREAD: dict[str, dict[str, tuple[str, ...]]] = {
    "optimizer": {
        "sgd": ("betas", "epsilon"),
        "adam": ("momentum",),
        "adamw": ("momentum",),
        "adagrad": ("momentum", "betas"),
        NET: ("momentum", "betas", "epsilon", "weight_decay", "clip_norm"),
    },
    "schedule": {"constant": ("decay_factor",), "cosine": ("decay_factor",), "linear": ("decay_factor",)},
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `Trainer` and `TrainStep`. Each is also an option of `devplace train`.

    Args:
        loss: A blob of the model; `cross-entropy`, `bce`, `mse` or `l1`; a function, or its `module:name`; or a sum of
            these, as text or as a dict of weights. By default the model's own loss, or the one that fits the data.
        output: The blob that a built-in loss is attached to, or that a function is given.
        target: The array of the data that a built-in loss compares it with.
        freeze: Globs for the weights and operators that do not change.
        steps: The length of the run in updates.
        epochs: Its length in passes over the data. The default is one.
        batch_size: The samples of a batch, on all ranks together. With `optimizer="net"`, the default is that
            of the net's reader.
        accumulate: The batches whose mean gradient makes one update.
        shuffle: Whether each epoch takes the samples in a new order.
        batch_axes: For arrays of the data, the axis along which the model takes their samples. By default its
            recurrent layers and the shapes tell.
        lengths: For arrays of ragged values, the array that holds each sample's number of them. By default a Caffe2
            net's operators tell.
        seed: Decides random fills, that order, the validation split and dropout.
        optimizer: `sgd`, `adam`, `adamw`, `adagrad`, the `module:name` of an `Optimizer`, or `net` for the one in a
            Caffe2 training net, which goes on from the state in its checkpoint.
        lr: The peak learning rate. The default is the optimizer's.
        momentum: For SGD.
        nesterov: Whether that momentum is Nesterov's.
        betas: For Adam.
        epsilon: For Adam and AdaGrad.
        weight_decay: For every trained weight that no group sets otherwise.
        clip_norm: The Euclidean norm to which a larger gradient is scaled down.
        schedule: `constant`, `step`, `cosine` or `linear`.
        warmup_steps: The steps over which the rate first rises.
        decay_at: The steps after which the step schedule lowers the rate.
        decay_factor: What it then multiplies the rate by.
        device: Such as `cuda`, which gives each rank its own GPU. The default is the model's, or the CPU.
        fallback: Globs for the operators that stay on the CPU.
        precision: `float32`; `tf32`, which lets a GPU round the factors of products; or `float16` products with
            float32 weights and a dynamic loss scale.
        cuda_graphs: Whether a GPU replays a step of fixed shapes as a CUDA graph.
        deterministic: Whether what a GPU would add in any order runs on the CPU, so that a run can repeat.
        tuning: Whether the graph is optimized for the CPU.
        threads: For each rank. The default is its share of the cores.
        strategy: How the ranks exchange gradients.
        strategy_options: That strategy's options.
        sync_batch_norm: Whether batch norm takes its statistics over all ranks.
        stall_seconds: How long a rank waits for another before it ends the job.
        checkpoint_every: The steps between checkpoints. With 0 there is one only at the end.
        checkpoint_seconds: A checkpoint is also taken once about so many seconds have passed since the last.
        eval_every: The steps between evaluations. The default is an epoch.
        train: Globs for the constants that should be trained after all.
        lora: The rank of the adapters that are trained in place of the weights.
        lora_layers: Globs for the layers that get one.
        lora_alpha: Adapters are scaled by this over their rank.
        lora_save: `merged` or `adapters`.
        class_axis: The axis of the output along which the classes lie.
        output_kind: Whether the output holds `logits` or `probabilities`.
        ignore_label: The class number that an attached cross-entropy leaves out.
        class_weights: One weight for each class, for the same.
        label_smoothing: The part of each target that it spreads over all classes.
        groups: For each glob, the `lr` and `weight_decay` of the weights that it matches.
        validation_split: The part of the data that is set aside for validation.
        monitor: The score that `keep_best` and `patience` follow: `loss`, `accuracy`, `min:METRIC` or `max:METRIC`.
        keep_best: Whether the model and the checkpoint with the best score are kept in `best/`.
        patience: How many evaluations without a better score end the run.
        tensorboard: Whether event files are written to `tensorboard/`.

    Raises:
        UsageError: A value has the wrong type or is out of range, or two exclude each other.
    """

    loss: Loss | None = None
    output: str | None = None
    target: str | None = None
    freeze: Sequence[str] = ()

    steps: int | None = None
    epochs: int | None = None
    batch_size: int = 64
    accumulate: int = 1
    shuffle: bool = True
    batch_axes: Mapping[str, int] = field(default_factory=dict)
    lengths: Mapping[str, str] = field(default_factory=dict)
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
    precision: str = "float32"
    cuda_graphs: bool = True
    deterministic: bool = False
    tuning: bool = True
    threads: int | None = None
    strategy: str = "allreduce"
    strategy_options: Mapping[str, str] = field(default_factory=dict)
    sync_batch_norm: bool = False
    stall_seconds: float | None = None

    checkpoint_every: int = 1000
    checkpoint_seconds: float | None = None
    eval_every: int | None = None

    train: Sequence[str] = ()
    lora: int | None = None
    lora_layers: Sequence[str] = ()
    lora_alpha: float | None = None
    lora_save: str = "merged"

    class_axis: int | None = None
    output_kind: str | None = None
    ignore_label: int = -100
    class_weights: Sequence[float] = ()
    label_smoothing: float = 0.0
    groups: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    validation_split: float | None = None
    monitor: str = "loss"
    keep_best: bool = False
    patience: int | None = None
    tensorboard: bool = False

    def __post_init__(self) -> None:
        for name in ("freeze", "train", "lora_layers", "fallback"):
            object.__setattr__(self, name, as_names(name, getattr(self, name)))
        for name in ("decay_at", "betas", "class_weights"):
            require(name, getattr(self, name), Iterable, "a list of numbers")
            object.__setattr__(self, name, tuple(_number(f"an entry of {name}", x) for x in getattr(self, name)))
        require("strategy_options", self.strategy_options, Mapping, "a dict, such as {'k': 8}")
        for name, kind, example in (("batch_axes", Integral, "{'input': 1}"), ("lengths", str, "{'ids': 'lengths'}")):
            require(name, getattr(self, name), Mapping, f"a dict, such as {example}")
            for key, value in getattr(self, name).items():
                require(f"the entry {key!r} of {name}", value, kind, f"one as in {example}")
        if isinstance(self.loss, Mapping):
            weights = {term: _number("the weight of a loss", weight) for term, weight in self.loss.items()}
            object.__setattr__(self, "loss", weights or None)
        elif not (self.loss is None or isinstance(self.loss, str) or callable(self.loss)):
            raise wrong_type("loss", self.loss, "a name, a function, or a dict of these with their weights")
        wanted = "options for each glob, as in {'*.bias': {'weight_decay': 0}}"
        require("groups", self.groups, Mapping, wanted)
        for glob, options in self.groups.items():
            require("the glob of a group", glob, str, wanted)
            require(f"the group {glob!r}", options, Mapping, wanted)
        groups = {glob: {key: _number(key, x) for key, x in options.items()} for glob, options in self.groups.items()}
        object.__setattr__(self, "groups", groups)
        for each in fields(self):
            value = getattr(self, each.name)
            if each.type in (str, str | None):
                require(each.name, value, str if each.type is str else str | None, "a name")
            elif each.type in (int, float) or (each.type in (int | None, float | None) and value is not None):
                object.__setattr__(self, each.name, _number(each.name, value))
        require_precision(self.precision)
        if problem := next(self._problems(), None):
            raise UsageError(problem)

    def without_effect(self) -> Iterator[str]:
        """Internal to devplace: a message for each option that the optimizer or the schedule does not read."""
        for choice, unread in _UNREAD.items():
            for name in unread.get(chosen := getattr(self, choice), ()):
                if getattr(self, name) != getattr(Settings, name):
                    yield f"`{name}=` has no effect with `{choice}={chosen!r}`."

    def _problems(self) -> Iterator[str]:
        least = dict.fromkeys(
            ("steps", "epochs", "batch_size", "accumulate", "threads", "eval_every", "lora", "patience"), 1
        )
        for name, lowest in (least | dict.fromkeys(("seed", "warmup_steps", "checkpoint_every"), 0)).items():
            if (count := getattr(self, name)) is not None and (not isinstance(count, int) or count < lowest):
                yield f"`{name}=` must be a whole number from {lowest} up, not {count!r}."
        for name in ("lr", "weight_decay", "decay_factor"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                yield f"`{name}=` must be a number from 0 up, not {value}."
        for name in ("epsilon", "clip_norm", "stall_seconds", "checkpoint_seconds", "lora_alpha"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                yield f"`{name}=` must be a number above 0, not {value}."
        for name, value in (
            ("momentum", self.momentum),
            ("label_smoothing", self.label_smoothing),
            *(("betas", beta) for beta in self.betas),
        ):
            if not 0 <= value < 1:
                yield f"`{name}=` must be at least 0 and below 1, not {value}."
        if len(self.betas) != 2:
            yield f"`betas=` takes two numbers, not {len(self.betas)}."
        if self.steps and self.epochs:
            yield "`steps=` and `epochs=` exclude each other. Give one of them."
        if self.nesterov and not (self.momentum and self.optimizer == "sgd"):
            yield "`nesterov=True` needs `optimizer='sgd'` and a `momentum=` above 0."
        if self.groups and self.optimizer == NET:
            yield "`groups=` and `optimizer='net'` exclude each other, as the net has its own rates and decays."
        if self.schedule not in SCHEDULES:
            yield f"there is no schedule named {self.schedule!r}. Choose one of: {', '.join(SCHEDULES)}."
        if self.output_kind not in (None, "logits", "probabilities"):
            yield f"`output_kind=` is logits or probabilities, not {self.output_kind!r}."
        for name in ("class_axis", "ignore_label"):
            if not isinstance(getattr(self, name), int | None):
                yield f"`{name}=` must be a whole number, not {getattr(self, name)}."
        if not all(0 <= weight < math.inf for weight in self.class_weights):
            yield "`class_weights=` must be numbers from 0 up."
        if self.validation_split is not None and not 0 < self.validation_split < 1:
            yield f"`validation_split=` must be above 0 and below 1, not {self.validation_split}."
        for glob, options in self.groups.items():
            for key, value in options.items():
                if key not in ("lr", "weight_decay") or not 0 <= value < math.inf:
                    yield f"the group {glob!r} cannot have {key}={value}. Give it lr or weight_decay, from 0 up."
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
