"""Operator types and arguments that nothing knows. Caffe2 fails late on the first, and ignores the second."""

import json
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from importlib.resources import files

from devplace.editing.forms import known_types
from devplace.errors import suggestion
from devplace.net.ops import Op

# These pass any argument on to something else.
_OPEN_ENDED = ("ATen", "Python", "RecurrentNetwork")
_WINDOW_ARGUMENTS = {
    *(f"{name}{form}" for name in ("kernel", "stride", "dilation", "adj") for form in ("", "s", "_h", "_w")),
    *("pad", "pads", "pad_t", "pad_l", "pad_b", "pad_r", "legacy_pad", "global_pooling", "group"),
    *("algo", "conv_algorithm", "convolution_transform_strategy", "use_gpu_engine"),
}


def misspellings(op: Op) -> Iterator[tuple[str, str]]:
    """Each unknown argument's name, or an empty one for the type, with what to tell the user."""
    probed, recorded = _table("caffe2_arguments.json"), _table("caffe2_recorded_arguments.json")
    if op.type not in known_types() and op.type not in probed and not _has_rule(op.type):
        remedy = suggestion(op.type, known_types()) or " If it is your own, converting it needs a rule."
        yield "", f"Caffe2 has no operator of the type {op.type!r}.{remedy}"
    if op.type not in probed or op.type.startswith(_OPEN_ENDED):
        return
    known = {
        *probed[op.type],
        *probed.get(op.type.removeprefix("Depth"), ()),
        *recorded.get(op.type.removeprefix("Depth"), ()),
    }
    if not known.isdisjoint(("kernel", "kernels", "pad_t", "pads")):
        known |= _WINDOW_ARGUMENTS
    for name in sorted(set(op.args).difference(known, recorded["*"])):
        # Of a type that was never recorded only the documented arguments are known, which may not be all.
        if op.type in recorded or get_close_matches(name, known, cutoff=0.75):
            takes = f" It reads {', '.join(map(repr, sorted(known)[:12])) or 'none'}."
            yield (
                name,
                f"no Caffe2 kernel is known to read the argument {name!r} of {op}.{suggestion(name, known) or takes}",
            )


def _has_rule(op_type: str) -> bool:
    from devplace.export.rules import find_rule  # Importing onnx takes a second.

    return find_rule(op_type) is not None


@cache
def _table(name: str) -> dict[str, list[str]]:
    table: dict[str, list[str]] = json.loads(files("devplace.schemas").joinpath(name).read_bytes())
    return table
