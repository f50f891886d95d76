"""`devplace train`."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from devplace.errors import UsageError

from . import data_options as images
from .options import FallbackOption, InitOption, InputsOption, JsonOption, RulesOption, parse_inputs, refuse_overwriting
from .profiling import ProfileOption, profiled
from .train_output import ProgressDisplay, print_plan, print_result


def _option(group: str, name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False, rich_help_panel=group)


_data, _loss, _weights = (partial(_option, group) for group in ("Data", "Loss", "What is trained"))
_rate, _validation = (partial(_option, group) for group in ("Optimizer and schedule", "Validation"))
_ranks, _results = (partial(_option, group) for group in ("Ranks and devices", "Results"))

Text = str | None
Texts = list[str] | None
Whole = int | None
Number = float | None


def command(
    context: typer.Context,
    net: Annotated[
        Path, typer.Argument(metavar="NET", help="A Caffe2 net, a folder that holds one, or an .onnx model.")
    ],
    data: Annotated[
        Path, _data("--data", "PATH", "An .npz, a folder of .npy, an LMDB, a minidb, or a folder of images by class.")
    ],
    out: Annotated[
        Path | None,
        typer.Option("-o", "--out", metavar="DIR", help="The folder for the results.", rich_help_panel="Results"),
    ] = None,
    init: InitOption = None,
    inputs: InputsOption = None,
    rules: RulesOption = None,
    loss: Annotated[
        Text, _loss("--loss", "LOSS", "A blob, cross-entropy, bce, mse, l1, module:function, or a sum: 'a + 0.1*b'.")
    ] = None,
    output: Annotated[Text, _loss("--output", "BLOB", "What a built-in loss is attached to.")] = None,
    target: Annotated[Text, _loss("--target", "ARRAY", "What it is compared with. Default: label.")] = None,
    class_axis: Annotated[Whole, _loss("--class-axis", "N", "The output's axis of classes. Default: inferred.")] = None,
    output_kind: Annotated[Text, _loss("--output-kind", "KIND", "logits or probabilities. Default: inferred.")] = None,
    ignore_label: Annotated[Whole, _loss("--ignore-label", "N", "A label that does not count. Default: -100.")] = None,
    class_weights: Annotated[Text, _loss("--class-weights", "X,X,...", "One weight for each class.")] = None,
    label_smoothing: Annotated[Number, _loss("--label-smoothing", "X", "For cross-entropy. Default: 0.")] = None,
    freeze: Annotated[Texts, _weights("--freeze", "GLOB", "Weights, modules or operators to keep. Repeatable.")] = None,
    train: Annotated[Texts, _weights("--train", "GLOB", "Constants to train after all. Repeatable.")] = None,
    lora: Annotated[Whole, _weights("--lora", "RANK", "Train low-rank adapters in place of the weights.")] = None,
    lora_layers: Annotated[Texts, _weights("--lora-layers", "GLOB", "The layers that get one. Repeatable.")] = None,
    lora_alpha: Annotated[Number, _weights("--lora-alpha", "X", "Scales adapters by X / RANK.")] = None,
    lora_save: Annotated[Text, _weights("--lora-save", "HOW", "merged (default) or adapters.")] = None,
    steps: Annotated[Whole, _data("--steps", "N", "Train for so many updates.")] = None,
    epochs: Annotated[Whole, _data("--epochs", "N", "Or for so many passes over the data. Default: 1.")] = None,
    batch_size: Annotated[Whole, _data("--batch-size", "N", "Over all ranks. Default: 64, or the net's own.")] = None,
    accumulate: Annotated[Whole, _data("--accumulate", "N", "Update once for every N batches.")] = None,
    no_shuffle: Annotated[bool, _data("--no-shuffle", None, "Take the samples in their stored order.")] = False,
    batch_axes: Annotated[
        Texts, _data("--batch-axes", "ARRAY=N", "The axis of its samples. Default: inferred. Repeatable.")
    ] = None,
    lengths: Annotated[
        Texts, _data("--lengths", "ARRAY=LENGTHS", "The lengths of ragged values. Default: inferred. Repeatable.")
    ] = None,
    seed: Annotated[Whole, _data("--seed", "N", "For random fills, shuffling and dropout. Default: 0.")] = None,
    optimizer: Annotated[
        Text, _rate("--optimizer", "NAME", "sgd (default), adam, adamw, adagrad, module:Class, or net: the net's own.")
    ] = None,
    lr: Annotated[Number, _rate("--lr", "X", "The rate. Default: 0.01, 0.001 for Adam, or the net's own.")] = None,
    momentum: Annotated[Number, _rate("--momentum", "X", "For sgd. Default: 0.")] = None,
    nesterov: Annotated[bool, _rate("--nesterov", None, "Use Nesterov's momentum.")] = False,
    betas: Annotated[tuple[float, float] | None, _rate("--betas", "X Y", "For Adam. Default: 0.9 0.999.")] = None,
    epsilon: Annotated[Number, _rate("--epsilon", "X", "For Adam and AdaGrad. Default: 1e-8.")] = None,
    weight_decay: Annotated[Number, _rate("--weight-decay", "X", "On every trained weight.")] = None,
    groups: Annotated[
        Texts, _rate("--group", "GLOB:KEY=X", "Such as '*.bias:weight_decay=0' or 'head.*:lr=0.1'. Repeatable.")
    ] = None,
    clip_norm: Annotated[Number, _rate("--clip-norm", "X", "Scale the gradient down to this norm.")] = None,
    schedule: Annotated[Text, _rate("--schedule", "NAME", "constant (default), step, cosine or linear.")] = None,
    warmup_steps: Annotated[Whole, _rate("--warmup-steps", "N", "Raise the rate over the first steps.")] = None,
    decay_at: Annotated[
        list[int] | None, _rate("--decay-at", "STEP", "For the step schedule. Repeatable. Default: at 1/2 and 3/4.")
    ] = None,
    decay_factor: Annotated[Number, _rate("--decay-factor", "X", "For the same. Default: 0.1.")] = None,
    eval_data: Annotated[Path | None, _validation("--eval-data", "PATH", "Validation data to evaluate on.")] = None,
    validation_split: Annotated[Number, _validation("--validation-split", "X", "Or this part of the data.")] = None,
    eval_every: Annotated[Whole, _validation("--eval-every", "STEPS", "Default: after each epoch.")] = None,
    metrics: Annotated[Texts, _validation("--metric", "module:name", "A metric of your own. Repeatable.")] = None,
    keep_best: Annotated[
        bool, _validation("--keep-best", None, "Keep the best model and checkpoint in best/.")
    ] = False,
    patience: Annotated[Whole, _validation("--patience", "N", "Stop after N evaluations with no better score.")] = None,
    monitor: Annotated[
        Text, _validation("--monitor", "SCORE", "loss (default), accuracy, min:NAME or max:NAME.")
    ] = None,
    ranks: Annotated[Whole, _ranks("--ranks", "N", "Start so many processes on this host.")] = None,
    strategy: Annotated[
        Text,
        _ranks(
            "--strategy",
            "NAME",
            "allreduce (default), parameter-server, neighbors, local-sgd, batched-server or module:Class.",
        ),
    ] = None,
    strategy_options: Annotated[
        Texts, _ranks("--strategy-option", "KEY=VALUE", "Such as k=8 or compression=fp16. Repeatable.")
    ] = None,
    sync_batch_norm: Annotated[bool, _ranks("--sync-batch-norm", None, "Take statistics over all ranks.")] = False,
    stall_seconds: Annotated[
        Number, _ranks("--stall-seconds", "X", "End the job when a rank waits so long. Default: 300.")
    ] = None,
    max_restarts: Annotated[
        int, _ranks("--max-restarts", "N", "With --ranks, go on up to N times after a rank is killed or stalls.")
    ] = 0,
    device: Annotated[
        Text, _ranks("--device", "DEVICE", "cuda gives each rank its own GPU. Default: the net's, or cpu.")
    ] = None,
    fallback: FallbackOption = None,
    precision: Annotated[Text, _ranks("--precision", "NAME", "float32 (default), tf32 or float16.")] = None,
    no_cuda_graphs: Annotated[bool, _ranks("--no-cuda-graphs", None, "Launch a GPU's kernels one by one.")] = False,
    deterministic: Annotated[
        bool, _ranks("--deterministic", None, "On a GPU, avoid kernels that add in any order. Much slower.")
    ] = False,
    threads: Annotated[Whole, _ranks("--threads", "N", "For each rank. Default: its share of the cores.")] = None,
    no_tuning: Annotated[bool, _ranks("--no-tuning", None, "On the CPU, run the graph without optimizing it.")] = False,
    checkpoint_every: Annotated[
        Whole, _results("--checkpoint-every", "STEPS", "Default: 1000. With 0, only at the end and on a signal.")
    ] = None,
    checkpoint_seconds: Annotated[
        Number, _results("--checkpoint-seconds", "X", "Also take one when so long has passed since the last.")
    ] = None,
    resume: Annotated[bool, _results("--resume", None, "Go on from the folder's checkpoint, if it has one.")] = False,
    overwrite: Annotated[bool, _results("--overwrite", None, "Replace the run that the folder holds.")] = False,
    tensorboard: Annotated[bool, _results("--tensorboard", None, "Write event files to tensorboard/.")] = False,
    dry_run: Annotated[
        bool, _results("--dry-run", None, "Check everything, print the plan, and write nothing.")
    ] = False,
    profile: ProfileOption = None,
    image_size: images.ImageSizeOption = None,
    image_resize: images.ImageResizeOption = None,
    channel_order: images.ChannelOrderOption = None,
    mean: images.MeanOption = None,
    scale: images.ScaleOption = None,
    background: images.BackgroundOption = None,
    augment: images.AugmentOption = None,
    workers: images.WorkersOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train or fine-tune a Caffe2 net or an ONNX model, in one process or across MPI ranks.

    \b
    Examples:
      devplace train sample_nets/digits -o run --data sample_nets/digits/train.npz --epochs 5
      devplace train model.onnx -o run --data train.npz --optimizer adam --freeze 'encoder.*' --ranks 2
      mpiexec -n 4 devplace train resnet50 -o run --data train_lmdb --device cuda --resume
    """
    from devplace.distributed import connect, launch
    from devplace.distributed.launchers import must_launch
    from devplace.training import Settings, Trainer
    from devplace.training.restarts import check_restarts, with_restarts

    given = context.params | {"shuffle": not no_shuffle, "tuning": not no_tuning, "groups": _groups(groups or [])}
    given["cuda_graphs"] = not no_cuda_graphs
    given["strategy_options"] = _pairs("--strategy-option", strategy_options or [])
    given["lengths"] = _pairs("--lengths", lengths or [])
    axes = {name: _number("--batch-axes", text) for name, text in _pairs("--batch-axes", batch_axes or []).items()}
    given["batch_axes"] = {name: int(axis) if axis.is_integer() else axis for name, axis in axes.items()}
    given["class_weights"] = (
        [_number("--class-weights", x) for x in class_weights.split(",")] if class_weights else None
    )
    names = (field.name for field in dataclasses.fields(Settings))
    settings: dict[str, Any] = {name: given[name] for name in names if given[name] not in (None, ())}
    image_texts = (image_size, channel_order, mean, scale, image_resize, background)
    display = ProgressDisplay()
    trainer = Trainer(
        net,
        data,
        eval_data=eval_data,
        init=init,
        inputs=parse_inputs(inputs),
        rules=rules or (),
        images=images.image_options(*image_texts) if any(text is not None for text in image_texts) else None,
        augment=augment,
        workers=workers,
        callbacks=[display.introduction()],
        metrics={reference.rpartition(":")[2]: reference for reference in metrics or ()},
        **settings,
    )
    if profile:
        _check_profile(profile, out, net, init, [data, eval_data, *(rules or ())])
    starts_ranks = must_launch(ranks)
    check_restarts(max_restarts, starts_ranks)
    if dry_run:
        plan = trainer.plan(ranks)
        if connect().rank == 0:
            print_plan(plan, as_json)
    elif out is None:
        raise UsageError("give a folder for the results with -o.")
    elif ranks and starts_ranks:
        resuming = ["train", "--resume", *(word for word in context.obj[1:] if word != "--overwrite")]

        def attempt(resumes: bool) -> int:
            return launch(ranks, ["-m", "devplace.cli", *(resuming if resumes else context.obj)])

        raise typer.Exit(with_restarts(attempt, out, max_restarts, overwrite=overwrite))
    else:
        communicator = connect(stall_seconds)
        with communicator.guard():
            communicator.require_agreement({"--profile": profile is not None})
            with profiled(profile, communicator) as totals, display:
                result = trainer.fit(out, resume=resume, overwrite=overwrite, progress=display.show)
        if communicator.rank == 0:
            print_result(result, totals, as_json)


def _check_profile(profile: Path, out: Path | None, net: Path, init: Path | None, others: list[Path | None]) -> None:
    """The timeline is written last, and must replace neither an input nor a result."""
    from devplace.files import find_onnx_file
    from devplace.net.loading import model_files
    from devplace.training.callbacks.folder import FILES

    refuse_overwriting([profile], [*model_files(find_onnx_file(net) or net, init), *others])
    taken = [out, *(out / name for name in FILES)] if out else []
    if profile.is_dir() or profile.resolve() in map(Path.resolve, taken):
        raise UsageError(f"--profile names {profile}, which is a folder or a result of the run. Choose another file.")


def _groups(texts: list[str]) -> dict[str, dict[str, float]]:
    options: dict[str, list[str]] = {}
    for glob, _, pairs in (text.rpartition(":") for text in texts):
        if not glob:
            raise UsageError(
                f"cannot read --group {pairs!r}. Write GLOB:KEY=X, such as '*.bias:weight_decay=0,lr=0.1'."
            )
        options.setdefault(glob, []).extend(pairs.split(","))
    return {
        glob: {key.strip().replace("-", "_"): _number("--group", x) for key, x in _pairs("--group", pairs).items()}
        for glob, pairs in options.items()
    }


def _pairs(flag: str, texts: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for key, equals, value in (text.partition("=") for text in texts):
        if not equals:
            raise UsageError(f"cannot read {flag} {key!r}. Write KEY=VALUE.")
        if pairs.setdefault(key, value) != value:
            raise UsageError(f"{flag} gives {key!r} two values. Give it once.")
    return pairs


def _number(flag: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise UsageError(f"cannot read {text!r} in {flag}. Write a number, such as 0.5.") from None
