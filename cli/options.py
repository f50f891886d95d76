"""The arguments and options that commands share."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from devplace.errors import UsageError

NetArgument = Annotated[
    Path, typer.Argument(metavar="NET", help="A net, or a folder that holds predict_net.* and init_net.*.")
]
InitOption = Annotated[Path | None, typer.Option("--init", metavar="FILE", help="The init net, or a file of weights.")]
InputsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="NAME:SHAPE[:DTYPE]",
        help="An input, such as data:Nx3x224x224 or label:N:int32. Letters stand for free sizes. Repeatable.",
    ),
]
OutputsOption = Annotated[list[str] | None, typer.Option("--output", metavar="BLOB", help="An output. Repeatable.")]
FallbackOption = Annotated[
    list[str] | None,
    typer.Option(
        "--fallback",
        metavar="OP",
        help="Keep these operators on the CPU: a type, a name or a glob. A leading ! takes one off the list. "
        "Repeatable.",
    ),
]
RulesOption = Annotated[
    list[Path] | None, typer.Option("--rules", metavar="FILE", help="Conversion rules for your own operators.")
]
Int8Option = Annotated[
    str,
    typer.Option(
        "--int8",
        metavar="exact|qdq",
        help="Int8 operators bit for bit as in Caffe2, or as QuantizeLinear and DequantizeLinear, which may drift.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]

InputSpecs = dict[str, tuple[str | None, tuple[int | str | None, ...]]]

_DTYPE = r"bool|u?int(?:8|16|32|64)|float(?:16|32|64)?|double|half|int"
_DTYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32"}
_SIZE = r"[0-9]{1,18}|\?|[A-Za-wyz_][A-Za-wyz0-9_]*"
_INPUT = re.compile(rf"(?P<name>.+?):(?P<shape>(?:{_SIZE})(?:[x,](?:{_SIZE}))*|)(?::(?P<dtype>{_DTYPE}))?", re.DOTALL)


def parse_inputs(texts: Iterable[str] | None) -> InputSpecs:
    """The `--input` options, as `to_onnx` takes them. A dtype that is left out is None, to be inferred."""
    specs: InputSpecs = {}
    for text in texts or ():
        match = _INPUT.fullmatch(text)
        if match is None or re.fullmatch(_DTYPE, match["shape"]) or re.search("[0-9]X[0-9]|^.X[0-9]", match["shape"]):
            raise UsageError(
                f"cannot read --input {text!r}. Write NAME:SHAPE or NAME:SHAPE:DTYPE, "
                "such as data:Nx3x224x224, label:N:int32, or count::int64 for a scalar."
            )
        if match["name"] in specs:
            raise UsageError(f"--input names {match['name']!r} twice. Give it once.")
        sizes = re.split("[x,]", match["shape"]) if match["shape"] else []
        shape = tuple(int(size) if size.isdigit() else None if size == "?" else size for size in sizes)
        specs[match["name"]] = (_DTYPE_ALIASES.get(match["dtype"], match["dtype"]), shape)
    return specs


def refuse_overwriting(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """A command never changes the files that it reads."""
    sources = [path for path in inputs if path is not None and path.exists()]
    for output in outputs:
        if output is not None and output.exists() and any(output.samefile(source) for source in sources):
            raise UsageError(f"{output} is one of the inputs, and would be overwritten. Choose another output.")
