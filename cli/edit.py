"""`devplace edit`: the ready-made edits."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from devplace.errors import UsageError

from .console import note, say, say_json
from .options import InitOption, InputsOption, JsonOption, NetArgument, OutputsOption, parse_inputs, refuse_overwriting


def command(
    net: NetArgument,
    folder: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="The folder to write the new nets to.")],
    init: InitOption = None,
    inputs: InputsOption = None,
    outputs: OutputsOption = None,
    strip_training: Annotated[
        bool, typer.Option("--strip-training", help="Drop gradients, optimizers, readers and losses; set test mode.")
    ] = False,
    replica: Annotated[
        int | None, typer.Option("--replica", metavar="N", min=0, help="Keep only gpu_N/, and drop that scope.")
    ] = None,
    new_head: Annotated[
        int | None, typer.Option("--new-head", metavar="CLASSES", min=1, help="Put on a new, untrained last layer.")
    ] = None,
    after: Annotated[
        str | None, typer.Option("--after", metavar="BLOB", help="Put the new head after this blob.")
    ] = None,
    freeze: Annotated[
        str | None, typer.Option("--freeze", metavar="BLOB", help="Keep training from changing anything up to here.")
    ] = None,
    fold_batch_norm: Annotated[
        bool, typer.Option("--fold-batch-norm", help="Fold SpatialBN and AffineChannel into convolutions.")
    ] = False,
    seed: Annotated[int | None, typer.Option("--seed", metavar="N", min=0, help="The seed of new weights.")] = None,
    text: Annotated[bool, typer.Option("--text", help="Write .pbtxt files in place of .pb.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Edit a net, or with no edits convert it between formats.

    The edits run in the order of the options below, and take blob names as NET has them. --output and --input cut the
    net down to what lies between those blobs.

    \b
    Examples:
      devplace edit train_net.pbtxt --init checkpoint.minidb -o deploy --strip-training --fold-batch-norm
      devplace edit resnet50 -o trunk --output gpu_0/pool5
      devplace edit resnet50 -o tune --new-head 5 --freeze gpu_0/pool5
      devplace edit predictor.minidb -o plain --text
    """
    if after is not None and new_head is None:
        raise UsageError("--after says where --new-head goes. Give --new-head CLASSES too.")
    given = parse_inputs(inputs)

    from devplace import editing
    from devplace.net import load

    model = original = load(net, init, seed=seed)
    suffix = ".pbtxt" if text else ".pb"
    written = [folder / f"predict_net{suffix}", folder / f"init_net{suffix}"]
    refuse_overwriting([*written, folder / "value_info.json"], original.files)
    if strip_training:
        model = editing.strip_training(model, outputs or ())
    if replica is not None:
        model = editing.take_replica(model, replica, keep_scope=True)
    if given or outputs:
        editor = editing.Editor(model, given)
        editor.cut(list(given), outputs or ())
        model = editor.model()
    if new_head is not None:
        model = editing.new_head(model, new_head, after=after)
    if freeze is not None:
        model = editing.freeze(model, freeze)
    if fold_batch_norm:
        model = editing.fold_batch_norm(model)
    if replica is not None:
        model = editing.take_replica(model, replica)
    model.save(folder, text=text)

    before, now = (Counter(op.type for op in each.net.walk()) for each in (original, model))
    if fold_batch_norm and (left := now["SpatialBN"] + now["AffineChannel"]):
        note(f"norms not folded: {left}. One must be in test mode, and the only user of a convolution's result.")
    report = {
        "files": written,
        "operators": now.total(),
        "weights": len(model.weights),
        "outputs": model.net.external_outputs,
        "removed": dict(before - now),
        "added": dict(now - before),
    }
    if as_json:
        say_json(report)
        return
    say(f"wrote {written[0]} and {written[1].name}: {now.total()} operators, {len(model.weights)} weights")
    for label, counts in (("removed", before - now), ("added", now - before)):
        if counts:
            say(f"{label}: {', '.join(f'{count} {type}' for type, count in counts.most_common())}")
    if model.net.external_outputs:
        say(f"outputs: {', '.join(model.net.external_outputs)}")
