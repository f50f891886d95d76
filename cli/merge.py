"""`devplace merge`: a model with its LoRA adapters."""

from pathlib import Path
from typing import Annotated

import typer

from .console import say, say_json
from .options import JsonOption


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The .onnx file that the run started from.")],
    adapters: Annotated[Path, typer.Argument(metavar="ADAPTERS", help="The run's folder, or its adapters.npz.")],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="FILE", help="The .onnx file to write.")],
    as_json: JsonOption = False,
) -> None:
    """Merge the LoRA adapters of a run with --lora-save adapters into their model.

    \b
    Examples:
      devplace merge model.onnx run -o tuned.onnx
    """
    from devplace.training import merge_adapters

    merge_adapters(model, adapters, out)
    if as_json:
        say_json({"files": [out]})
    else:
        say(f"wrote {out}")
