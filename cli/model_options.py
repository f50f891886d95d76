"""What the commands share that take a Caffe2 net or an ONNX model, and write one of the same kind."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from devplace.errors import UsageError

from .options import refuse_overwriting

if TYPE_CHECKING:
    import onnx_ir as ir

    from devplace.net import Model

ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An .onnx file, a Caffe2 net, or a folder that holds either.")
]
PlanNetOption = Annotated[
    str | None, typer.Option("--net", metavar="NAME", help="The net to take from a PlanDef that has several.")
]
TextOption = Annotated[
    bool, typer.Option("--text", help="Write a Caffe2 net as .pbtxt files in place of .pb.", rich_help_panel="Result")
]


def files_to_write(
    model: "Model | ir.Model", source: Path, out: Path | None, text: bool, read: Iterable[Path] = ()
) -> list[Path]:
    """Where `-o` puts this kind of model. None of them may be a file that is read."""
    from devplace.files import ONNX_MODEL, find_onnx_file
    from devplace.net import Model

    if out is None:
        return []
    if isinstance(model, Model):
        if out.suffix.lower() == ".onnx" and not out.is_dir():
            raise UsageError(f"a Caffe2 net is written to a folder, not to {out}. For ONNX, use `devplace convert`.")
        nets = [out / f"{name}_net.{'pbtxt' if text else 'pb'}" for name in ("predict", "init")]
        refuse_overwriting([*nets, out / "value_info.json"], [*model.files, *read])
        return nets
    from devplace.graph.files import external_files

    if text:
        raise UsageError("--text is for Caffe2 nets. Leave it out for an ONNX model.")
    target = out if out.suffix.lower() == ".onnx" or out.is_file() else out / ONNX_MODEL
    refuse_overwriting([target, Path(f"{target}.data")], [find_onnx_file(source), *external_files(model), *read])
    return [target]


def write_model(model: "Model | ir.Model", written: list[Path], text: bool) -> None:
    """An ONNX model whose weights lay in a file beside it is written so again."""
    from devplace.net import Model

    if isinstance(model, Model):
        model.save(written[0].parent, text=text)
        return
    from devplace.graph.files import external_files, save_onnx

    save_onnx(model, written[0], external=bool(external_files(model)))
