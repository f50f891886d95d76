"""`devplace edit`: the ready-made edits."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from .console import note, say, say_json
from .model_options import ModelArgument, PlanNetOption, TextOption, files_to_write, write_model
from .options import InitOption, InputsOption, JsonOption, OutputsOption, parse_inputs

_caffe2 = partial(typer.Option, rich_help_panel="Deploying a Caffe2 net")
_tuning = partial(typer.Option, rich_help_panel="Fine-tuning")


def command(
    path: ModelArgument,
    out: Annotated[
        Path,
        typer.Option(
            "-o", "--out", metavar="PATH", help="The folder or .onnx file to write.", rich_help_panel="Result"
        ),
    ],
    init: InitOption = None,
    net: PlanNetOption = None,
    inputs: InputsOption = None,
    outputs: OutputsOption = None,
    strip_training: Annotated[
        bool, _caffe2("--strip-training", help="Drop gradients, optimizers, readers and losses; set test mode.")
    ] = False,
    replica: Annotated[
        int | None, _caffe2("--replica", metavar="N", min=0, help="Keep only gpu_N/, and drop that scope.")
    ] = None,
    new_head: Annotated[
        int | None,
        _tuning(
            "--new-head",
            metavar="CLASSES",
            min=1,
            help="Put on a new, untrained last layer. A detector's background is not counted.",
        ),
    ] = None,
    after: Annotated[str | None, _tuning("--after", metavar="BLOB", help="Put the new head after this blob.")] = None,
    pool: Annotated[
        str | None,
        _tuning(
            "--pool",
            metavar="mean|first|none",
            help="In an ONNX model, give the new head the mean of all positions, the first token or each token.",
        ),
    ] = None,
    freeze: Annotated[
        str | None, _tuning("--freeze", metavar="BLOB", help="Keep training from changing anything up to here.")
    ] = None,
    fold_batch_norm: Annotated[
        bool, _caffe2("--fold-batch-norm", help="Fold SpatialBN and AffineChannel into convolutions.")
    ] = False,
    seed: Annotated[int | None, _tuning("--seed", metavar="N", min=0, help="The seed of new weights.")] = None,
    text: TextOption = False,
    as_json: JsonOption = False,
) -> None:
    """Edit a Caffe2 net or an ONNX model. With no edits, write a Caffe2 net in another format.

    --output and --input cut the model down to what lies between those blobs. The edits run in this order: strip, take a
    replica, cut, put on a head, freeze, fold. All take blob names as MODEL has them.

    \b
    Examples:
      devplace edit train_net.pbtxt --init checkpoint.minidb -o deploy --strip-training --fold-batch-norm
      devplace edit resnet50 -o trunk --output gpu_0/pool5
      devplace edit resnet50 -o tune --new-head 5 --freeze gpu_0/pool5
      devplace edit encoder.onnx -o tune.onnx --new-head 5 --after last_hidden_state --pool first
      devplace edit predictor.minidb -o plain --text
    """
    from devplace.editing import diff, edit
    from devplace.editing.models import open_model
    from devplace.editing.outlines import outline

    given = parse_inputs(inputs)
    original = open_model(path, init, net=net, seed=seed)
    written = files_to_write(original, path, out, text)
    model = edit(
        original,
        strip_training=strip_training,
        replica=replica,
        inputs=given,
        outputs=outputs or (),
        new_head=new_head,
        after=after,
        pool=pool,
        freeze=freeze,
        fold_batch_norm=fold_batch_norm,
        seed=seed,
    )
    write_model(model, written, text)

    result = outline(model)
    before, now = (Counter(op.type for op in each.net.walk()) for each in (outline(original), result))
    if fold_batch_norm and (left := now["SpatialBN"] + now["AffineChannel"]):
        note(f"norms not folded: {left}. One must be in test mode, and the only user of a convolution's result.")
    results = result.net.external_outputs
    if as_json:
        counts = {"operators": now.total(), "weights": len(result.weights), "outputs": results}
        say_json({"files": written, **counts, "removed": dict(before - now), "added": dict(now - before)})
        return
    names = " and ".join([str(written[0]), *(each.name for each in written[1:])])
    say(f"wrote {names}: {now.total()} operators, {len(result.weights)} weights")
    for label, changed in (("removed", before - now), ("added", now - before)):
        if changed:
            say(f"{label}: {', '.join(f'{count} {type}' for type, count in changed.most_common())}")
    # With no other edit to rename or rescale weights, these are the head's.
    for found in diff(original, model) if new_head and not (fold_batch_norm or replica is not None) else ():
        if found.part == "weight" and found.change != "removed":
            say(found)
    if results:
        say(f"outputs: {', '.join(results)}")
