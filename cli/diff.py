"""`devplace diff`: how two models differ."""

from pathlib import Path
from typing import Annotated

import typer

from .console import say, say_json
from .model_options import ModelArgument
from .options import InitOption, JsonOption


def command(
    path: ModelArgument,
    other: Annotated[Path, typer.Argument(metavar="OTHER", help="The model of the same kind to compare it with.")],
    init: InitOption = None,
    other_init: Annotated[
        Path | None, typer.Option("--other-init", metavar="FILE", help="The init net or the weights of OTHER.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option("--tolerance", metavar="X", min=0, help="Ignore weights' differences up to this size.")
    ] = 0.0,
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit with 1 if the models differ.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Compare two models' inputs, outputs, operators and weights.

    \b
    Examples:
      devplace diff original edited
      devplace diff model.onnx run/model.onnx
      devplace diff net.pbtxt net.pbtxt --init epoch_1.minidb --other-init epoch_2.minidb --tolerance 1e-6
    """
    from devplace.editing import diff
    from devplace.editing.models import open_model

    differences = diff(open_model(path, init), open_model(other, other_init), tolerance=tolerance)
    if as_json:
        say_json({"same": not differences, "differences": [difference._asdict() for difference in differences]})
    else:
        say("\n".join(str(difference).replace("\n", "\\n") for difference in differences) or "no differences")
    if differences and exit_code:
        raise typer.Exit(1)
