"""`devplace diff`: how two nets differ."""

from pathlib import Path
from typing import Annotated

import typer

from .console import say, say_json
from .options import InitOption, JsonOption, NetArgument


def command(
    net: NetArgument,
    other: Annotated[Path, typer.Argument(metavar="OTHER", help="The net or folder to compare it with.")],
    init: InitOption = None,
    other_init: Annotated[
        Path | None, typer.Option("--other-init", metavar="FILE", help="The init net or the weights of OTHER.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option("--tolerance", metavar="X", min=0, help="Ignore weights' differences up to this size.")
    ] = 0.0,
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit with 1 if the nets differ.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Compare two nets' inputs, outputs, operators and weights.

    \b
    Examples:
      devplace diff original edited
      devplace diff net.pbtxt net.pbtxt --init epoch_1.minidb --other-init epoch_2.minidb --tolerance 1e-6
    """
    from devplace.editing import diff
    from devplace.net import load

    differences = diff(load(net, init), load(other, other_init), tolerance=tolerance)
    if as_json:
        say_json({"same": not differences, "differences": [difference._asdict() for difference in differences]})
    else:
        say("\n".join(str(difference).replace("\n", "\\n") for difference in differences) or "no differences")
    if differences and exit_code:
        raise typer.Exit(1)
