"""`devplace train`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from devplace.errors import UsageError

from . import data_options as images
from .options import FallbackOption, InitOption, InputsOption, JsonOption, RulesOption, parse_inputs, refuse_overwriting
from .profiling import ProfileOption, profiled
from .train_output import ProgressDisplay, print_plan, print_result


def _option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


def _flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def command(
    context: typer.Context,
    net: Annotated[
        Path, typer.Argument(metavar="NET", help="A Caffe2 net, a folder that holds one, or an .onnx model.")
    ],
    data: Annotated[
        Path, _option("--data", "PATH", "An .npz, a folder of .npy, an LMDB, a minidb, or a folder of images by class.")
    ],
    out: Annotated[Path | None, typer.Option("-o", "--out", metavar="DIR", help="The folder for the results.")] = None,
    init: InitOption = None,
    inputs: InputsOption = None,
    rules: RulesOption = None,
    loss: Annotated[
        str | None, _option("--loss", "BLOB", "A blob of the net, cross-entropy or mse. Chosen where it is clear.")
    ] = None,
    output: Annotated[str | None, _option("--output", "BLOB", "What cross-entropy or mse is attached to.")] = None,
    target: Annotated[str | None, _option("--target", "ARRAY", "What it is compared with. Default: label.")] = None,
    freeze: Annotated[
        list[str] | None, _option("--freeze", "GLOB", "Weights or operators that do not change. Repeatable.")
    ] = None,
    train: Annotated[list[str] | None, _option("--train", "GLOB", "Constants to train after all. Repeatable.")] = None,
    lora: Annotated[int | None, _option("--lora", "RANK", "Train low-rank adapters in place of the weights.")] = None,
    lora_layers: Annotated[list[str] | None, _option("--lora-layers", "GLOB", "Which layers. Repeatable.")] = None,
    lora_alpha: Annotated[float | None, _option("--lora-alpha", "X", "Scales adapters by X / RANK.")] = None,
    lora_save: Annotated[str | None, _option("--lora-save", "HOW", "merged (default) or adapters.")] = None,
    steps: Annotated[int | None, _option("--steps", "N", "Train for so many updates.")] = None,
    epochs: Annotated[int | None, _option("--epochs", "N", "Or for so many passes over the data. Default: 1.")] = None,
    batch_size: Annotated[int | None, _option("--batch-size", "N", "Over all ranks together. Default: 64.")] = None,
    accumulate: Annotated[int | None, _option("--accumulate", "N", "Update once for every N batches.")] = None,
    no_shuffle: Annotated[bool, _flag("--no-shuffle", "Take the samples in their stored order.")] = False,
    seed: Annotated[int | None, _option("--seed", "N", "For random fills, shuffling and dropout. Default: 0.")] = None,
    optimizer: Annotated[
        str | None, _option("--optimizer", "NAME", "sgd (default), adam, adamw, adagrad or module:Class.")
    ] = None,
    lr: Annotated[float | None, _option("--lr", "X", "The learning rate. Default: 0.01, or 0.001 for Adam.")] = None,
    momentum: Annotated[float | None, _option("--momentum", "X", "For sgd. Default: 0.")] = None,
    nesterov: Annotated[bool, _flag("--nesterov", "Use Nesterov's momentum.")] = False,
    betas: Annotated[tuple[float, float] | None, _option("--betas", "X Y", "For Adam. Default: 0.9 0.999.")] = None,
    epsilon: Annotated[float | None, _option("--epsilon", "X", "For Adam and AdaGrad. Default: 1e-8.")] = None,
    weight_decay: Annotated[float | None, _option("--weight-decay", "X", "On every trained weight.")] = None,
    clip_norm: Annotated[float | None, _option("--clip-norm", "X", "Scale the gradient down to this norm.")] = None,
    schedule: Annotated[str | None, _option("--schedule", "NAME", "constant (default), step or cosine.")] = None,
    warmup_steps: Annotated[int | None, _option("--warmup-steps", "N", "Raise the rate over the first steps.")] = None,
    decay_at: Annotated[
        list[int] | None, _option("--decay-at", "STEP", "For the step schedule. Repeatable. Default: at 1/2 and 3/4.")
    ] = None,
    decay_factor: Annotated[float | None, _option("--decay-factor", "X", "For the same. Default: 0.1.")] = None,
    eval_data: Annotated[Path | None, _option("--eval-data", "PATH", "Held-out data to evaluate on.")] = None,
    eval_every: Annotated[int | None, _option("--eval-every", "STEPS", "Default: after each epoch.")] = None,
    ranks: Annotated[int | None, _option("--ranks", "N", "Start so many processes on this host.")] = None,
    strategy: Annotated[
        str | None,
        _option(
            "--strategy",
            "NAME",
            "allreduce (default), parameter-server, neighbors, local-sgd, batched-server or module:Class.",
        ),
    ] = None,
    strategy_options: Annotated[
        list[str] | None, _option("--strategy-option", "KEY=VALUE", "Such as k=8 or compression=fp16. Repeatable.")
    ] = None,
    sync_batch_norm: Annotated[bool, _flag("--sync-batch-norm", "Take statistics over all ranks' samples.")] = False,
    stall_seconds: Annotated[
        float | None, _option("--stall-seconds", "X", "End the job when a rank waits so long. Default: 300.")
    ] = None,
    device: Annotated[
        str | None, _option("--device", "DEVICE", "cuda gives each rank its own GPU. Default: the net's, or cpu.")
    ] = None,
    fallback: FallbackOption = None,
    threads: Annotated[int | None, _option("--threads", "N", "For each rank. Default: its share of the cores.")] = None,
    no_tuning: Annotated[bool, _flag("--no-tuning", "On the CPU, run the graph without its rewrites.")] = False,
    checkpoint_every: Annotated[
        int | None, _option("--checkpoint-every", "STEPS", "Default: 1000. With 0, only at the end and on a signal.")
    ] = None,
    resume: Annotated[bool, _flag("--resume", "Go on from the folder's checkpoint, if it has one.")] = False,
    overwrite: Annotated[bool, _flag("--overwrite", "Replace the run that the folder holds.")] = False,
    dry_run: Annotated[bool, _flag("--dry-run", "Check everything, print the plan, and write nothing.")] = False,
    profile: ProfileOption = None,
    image_size: images.ImageSizeOption = None,
    image_resize: images.ImageResizeOption = None,
    channel_order: images.ChannelOrderOption = None,
    mean: images.MeanOption = None,
    scale: images.ScaleOption = None,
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

    given = context.params | {"shuffle": not no_shuffle, "tuning": not no_tuning}
    given["strategy_options"] = _pairs(strategy_options or [])
    names = (field.name for field in dataclasses.fields(Settings))
    settings: dict[str, Any] = {name: given[name] for name in names if given[name] not in (None, ())}
    image_texts = (image_size, channel_order, mean, scale, image_resize)
    image_options = images.image_options(*image_texts) if any(text is not None for text in image_texts) else None
    trainer = Trainer(
        net,
        data,
        eval_data=eval_data,
        init=init,
        inputs=parse_inputs(inputs),
        rules=rules or (),
        images=image_options,
        **settings,
    )
    if profile:
        _check_profile(profile, out, net, init, [data, eval_data, *(rules or ())])
    starts_ranks = must_launch(ranks)
    if dry_run:
        plan = trainer.plan(ranks)
        if connect().rank == 0:
            print_plan(plan, as_json)
    elif out is None:
        raise UsageError("give a folder for the results with -o.")
    elif ranks and starts_ranks:
        raise typer.Exit(launch(ranks, ["-m", "devplace.cli", *context.obj]))
    else:
        communicator = connect(stall_seconds)
        with communicator.guard():
            communicator.require_agreement({"--profile": profile is not None})
            with profiled(profile, communicator) as totals, ProgressDisplay() as display:
                result = trainer.fit(out, resume=resume, overwrite=overwrite, progress=display.show)
        if communicator.rank == 0:
            print_result(result, totals, as_json)


def _check_profile(profile: Path, out: Path | None, net: Path, init: Path | None, others: list[Path | None]) -> None:
    """The timeline is written last, and must replace neither an input nor a result."""
    from devplace.files import find_onnx_file
    from devplace.net.loading import model_files
    from devplace.training.callbacks.saving import FILES

    refuse_overwriting([profile], [*model_files(find_onnx_file(net) or net, init), *others])
    taken = [out, *(out / name for name in FILES)] if out else []
    if profile.is_dir() or profile.resolve() in map(Path.resolve, taken):
        raise UsageError(f"--profile names {profile}, which is a folder or a result of the run. Choose another file.")


def _pairs(texts: list[str]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise UsageError(f"cannot read --strategy-option {text!r}. Write KEY=VALUE, such as k=8.")
    return {key: value for key, _, value in (text.partition("=") for text in texts)}
