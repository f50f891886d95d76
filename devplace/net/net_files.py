"""One file of a model: which format it has, what it holds, and what else it may be."""

import re
from itertools import islice
from pathlib import Path

from google.protobuf.message import DecodeError

from devplace import near_misses, wire
from devplace.errors import FileError
from devplace.files import decode_text
from devplace.net import limits
from devplace.net.binary import parse_binary_net
from devplace.net.messages import MessageReader, too_deep
from devplace.net.ops import Net
from devplace.net.schedule import Schedule, runs_of
from devplace.net.schema import NET_OP, PlanDef, TensorProtos
from devplace.net.text import is_text, parse_text_nets
from devplace.net.versions import nested_net
from devplace.wire import Buffer

NAMELESS_NET = Net(other_fields=b"\x0a\x00")
"""How a net with nothing in it is stored: with `name: ""`, as a file of no bytes looks like a failed download."""

_NAME_TAG, _OP_TAG, _ONNX_VERSION_TAG = 0x0A, 0x12, 0x08
_CAFFE1_LAYER, _CAFFE1_OLD_LAYER, _CAFFE1_OLD_LAYER_TYPE = 100, 2, 5
_LAST_NET_FIELD, _NUM_WORKERS = 9, 4
_PLAN_NETWORK = 2
_SHORTEST_HEADER = 8
_LONGEST_BLANK = 1 << 16
_BLANK = re.compile(r"(?:\s|#.*+)*+")
_DETECTRON_SECTION = re.compile(r"^(?:MODEL|_BASE_|FAST_RCNN|RPN):", re.MULTILINE)
_SAMPLE_BYTES = 16 << 20
_NET_ARGUMENTS = ("step_net", "then_net", "else_net", "cond_net", "loop_net")


def is_blank(content: Buffer) -> bool:
    """Whether it holds nothing but comments."""
    return len(content) <= _LONGEST_BLANK and is_text(content) and bool(_BLANK.fullmatch(decode_text(content[:])))


def parse_nets(content: Buffer, path: Path, *, is_binary: bool = False) -> Net | Schedule:
    """The binary or text NetDef or PlanDef in `content`."""
    if mistake := near_misses.explain(content):
        raise FileError(f"{path} {mistake}")
    parsed = _parse_text(content, path) if not is_binary and is_text(content) else _parse_binary(content, path)
    if parsed == Net():
        raise FileError(f"{path} is empty, apart from comments. Download or export it again.")
    for net in parsed.nets if isinstance(parsed, Schedule) else [parsed]:
        _check_operators(net, path, depth=0)
    return Net() if parsed == NAMELESS_NET else parsed


def _parse_text(content: Buffer, path: Path) -> Net | Schedule:
    try:
        return parse_text_nets(content[:], str(path))
    except FileError:
        # The start of a binary net is a newline, the length of its name and the name.
        if len(content) > 1 and content[0] == _NAME_TAG and len(content) - 2 <= content[1] and b":" not in content[2:]:
            return _parse_binary(content, path)
        if path.suffix.lower() in (".yaml", ".yml") or _DETECTRON_SECTION.search(decode_text(content[: 1 << 16])):
            raise FileError(f"{path} is a YAML configuration, not a net. {near_misses.DETECTRON_REMEDY}") from None
        raise


def _parse_binary(content: Buffer, path: Path) -> Net | Schedule:
    try:
        _refuse_other_messages(content, path)
        if _is_plan(content):
            return _parse_binary_plan(content, str(path))
        net = parse_binary_net(content, str(path))
    except wire.TruncatedError as error:
        if content[0] not in (_NAME_TAG, _OP_TAG):
            raise _not_a_net(content, path) from error
        raise FileError(f"{path} is truncated: {error}. Download or export it again.") from error
    except (wire.WireError, DecodeError) as error:
        raise _not_a_net(content, path) from error
    if not net.ops and any(map(_is_foreign, wire.fields(net.other_fields))):
        raise _not_a_net(content, path)
    return net


def _is_plan(content: Buffer) -> bool:
    """A plan has its nets where a net has its operators. The first may be an init net with nothing in it."""
    for field in islice(wire.fields(content), 16):
        if field[:2] == (_PLAN_NETWORK, wire.DELIMITED):
            if _has_operator_type(content, field):
                return False
            if _holds_operators(content, field):
                return True
    return False


def _parse_binary_plan(content: Buffer, what: str) -> Schedule:
    reader = MessageReader(what)
    plan = reader.parse(PlanDef, content[:])
    return Schedule(tuple(map(reader.net, plan.network)), tuple(runs_of(plan.execution_step)))


def _not_a_net(content: Buffer, path: Path) -> FileError:
    if len(content) < _SHORTEST_HEADER:
        return FileError(f"{path} is truncated: it has only {len(content)} bytes. Download or export it again.")
    return FileError(f"{path} is not a Caffe2 net, or is damaged. Check the path, or download it again.")


def _is_foreign(field: wire.Field) -> bool:
    expected = wire.VARINT if field.number == _NUM_WORKERS else wire.DELIMITED
    return field.number > _LAST_NET_FIELD or field.wire_type != expected


def _refuse_other_messages(content: Buffer, path: Path) -> None:
    """Other protobuf messages would parse as nets of nonsense. The first few fields give them away."""
    if content[0] == _ONNX_VERSION_TAG and content[2:3] in (b"\x12", b"\x1a", b"\x22", b"\x28", b"\x32", b"\x3a"):
        raise FileError(
            f"{path} is an ONNX model, not a Caffe2 net. Pass its path to the commands, which take it as it is."
        )
    for field, _ in zip(wire.fields(content), range(16), strict=False):
        if field.wire_type != wire.DELIMITED:
            continue
        if field.number == _CAFFE1_LAYER or (field.number == _CAFFE1_OLD_LAYER and _is_caffe1_layer(content, field)):
            raise FileError(
                f"{path} is a Caffe 1 model, not a Caffe2 net. Translate it with Caffe2's caffe_translator."
            )
        if field.number == 2:
            return
        if (
            field.number == 1
            and field.end - field.start < _SAMPLE_BYTES
            and _is_tensor(content[field.start : field.end])
        ):
            raise FileError(
                f"{path} holds TensorProtos, such as a dataset's record or a mean image, not a net. Check the path."
            )


def _first_fields(content: Buffer, message: wire.Field) -> list[wire.Field]:
    return [field for field, _ in zip(wire.fields(content, message.body, message.end), range(4096), strict=False)]


def _has_operator_type(content: Buffer, message: wire.Field) -> bool:
    try:
        return any(field[:2] == (4, wire.DELIMITED) for field in _first_fields(content, message))
    except wire.WireError:
        return False


def _is_caffe1_layer(content: Buffer, message: wire.Field) -> bool:
    return any(field[:2] == (_CAFFE1_OLD_LAYER_TYPE, wire.VARINT) for field in _first_fields(content, message))


def _holds_operators(content: Buffer, message: wire.Field) -> bool:
    inner = [field for field in _first_fields(content, message) if field[:2] == (NET_OP, wire.DELIMITED)]
    return bool(inner) and _has_operator_type(content, inner[0])


def _is_tensor(field: bytes) -> bool:
    try:
        tensor = TensorProtos.FromString(field).protos[0]
    except DecodeError:
        return False
    return bool(tensor.dims or tensor.HasField("data_type")) and min(field[2:]) < ord(" ")


def _check_operators(net: Net, path: Path, depth: int) -> None:
    if depth > limits.MAX_NESTING:
        raise too_deep(str(path))
    for position, op in enumerate(net.ops):
        if not op.type:
            raise FileError(
                f"{path} is not a Caffe2 net, or is damaged: operator {position} has no type. Check the file."
            )
        # The limits hold for nets that are stored as text inside an argument too.
        as_text = (nested_net(op, item.name) for item in op.arguments if item.s and item.name in _NET_ARGUMENTS)
        for nested in (*op.nested_nets, *filter(None, as_text)):
            _check_operators(nested, path, depth + 1)
