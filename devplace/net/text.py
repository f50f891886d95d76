"""Text nets. Protobuf handles their structure, and NumPy their long lists of numbers."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import IO, Any

import numpy as np

from devplace.errors import FileError
from devplace.files import array_chunks, decode_text
from devplace.net import limits
from devplace.net.messages import MessageReader, read_only, to_message, too_deep, too_many_parts
from devplace.net.ops import Argument, Net
from devplace.net.schedule import Schedule, runs_of
from devplace.net.schema import NetDef, PlanDef
from devplace.tensors import Array
from devplace.wire import Buffer

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x19\x1b-\x1f]")
_START_OF_A_PLAN = re.compile(r"""(?:\s|#.*+|name\s*:\s*(?:"[^"\n]*"|'[^'\n]*'))*+(?:network|execution_step)\b""")
_FLOAT = r"-?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?|inf|nan)"
_INTEGER = r"-?(?:0|[1-9][0-9]{0,17})"
_TOKEN = re.compile(
    r"""(?P<verbatim>"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?|'[^'\\\n]*+(?:\\.[^'\\\n]*+)*+'?|\#.*)"""
    rf"|\b(?:(?P<floats>(?:floats: *{_FLOAT}\s+){{1,4096}})|(?P<ints>(?:ints: *{_INTEGER}\s+){{1,4096}})"
    r"|(?P<renamed>cuda_gpu_id\b))",
    re.ASCII,
)
_LONG_RUN_CHARACTERS = 400
_LONG_LIST = 64
_OTHER_FORMATS = {
    ("layer", "layers", "input", "input_dim", "input_shape", "net", "base_lr", "force_backward"): (
        "a Caffe 1 model, not a Caffe2 net. Translate it with Caffe2's caffe_translator first."
    ),
    ("ir_version", "producer_name", "graph"): "an ONNX model as text, not a Caffe2 net. Check the path.",
}


def is_text(content: Buffer) -> bool:
    """A binary net has a control character, the tag of an operator, right after its name."""
    head = content[: 1 << 16]
    # Only UTF-16 and UTF-32, which begin with zeros, use these bytes within other characters.
    return not _CONTROL_CHARACTER.search(decode_text(head) if 0 in head[:4] else head.decode("latin-1"))


def parse_text_net(content: bytes, what: str) -> Net:
    """`what` names the text in messages."""
    return _parse_as(NetDef, decode_text(content), what).nets[0]


def parse_text_nets(content: bytes, what: str) -> Net | Schedule:
    text = decode_text(content)
    return _parse_as(PlanDef, text, what) if _START_OF_A_PLAN.match(text) else _parse_as(NetDef, text, what).nets[0]


def _parse_as(message_class: Any, text: str, what: str) -> Schedule:
    try:
        return _parse(message_class, text, what, _LONG_RUN_CHARACTERS)
    except _MixedListError:
        return _parse(message_class, text, what, len(text) + 1)


class _MixedListError(Exception):
    """Protobuf read a part of a list and NumPy another, so their order is lost."""


class _Lists:
    """Lists of numbers that are kept from protobuf. In their place it sees a string that no file can guess."""

    def __init__(self) -> None:
        self._mark = os.urandom(12).hex()
        self._arrays: list[Array] = []
        self.pattern = re.compile(rf'strings: "{self._mark}([0-9]+)"')

    def add(self, array: Array) -> str:
        self._arrays.append(array)
        return f"{self._mark}{len(self._arrays) - 1}"

    def __getitem__(self, number: str | bytes) -> Array:
        return self._arrays[int(number)]

    def take_out(self, argument: Argument) -> Argument:
        arrays = [array for array in (argument.floats, argument.ints) if array is not None]
        if sum(map(len, arrays)) < _LONG_LIST:
            return argument
        marks = tuple(self.add(array).encode() for array in arrays)
        return replace(argument, floats=None, ints=None, strings=marks + argument.strings)

    def put_back(self, argument: Argument) -> Argument:
        mark = self._mark.encode()
        runs = [self[string.removeprefix(mark)] for string in argument.strings if string.startswith(mark)]
        if not runs:
            return argument
        if argument.floats is not None or argument.ints is not None:
            raise _MixedListError
        floats, ints = ([run for run in runs if run.dtype.kind == kind] for kind in "fi")
        return replace(
            argument,
            floats=read_only(np.concatenate(floats)) if floats else None,
            ints=read_only(np.concatenate(ints)) if ints else None,
            strings=tuple(string for string in argument.strings if not string.startswith(mark)),
        )


class _Outline:
    """A text net with its long lists taken out and its old field names renewed."""

    def __init__(self, text: str, long_run: int) -> None:
        self.lists = _Lists()
        self.lines_taken: list[int] = []
        self._verbatim: list[str] = []
        self._long_run = long_run
        self._end_of_last_run = -1
        self.text = _TOKEN.sub(self._substitute, text)

    def count(self, character: str) -> int:
        """How often it stands outside strings and comments."""
        return self.text.count(character) - sum(token.count(character) for token in self._verbatim)

    @property
    def structure_size(self) -> int:
        return len(self.text) - sum(map(len, self._verbatim))

    def _substitute(self, match: re.Match[str]) -> str:
        kind, token = match.lastgroup, match[0]
        if kind == "renamed":
            return "device_id"
        if kind == "verbatim":
            self._verbatim.append(token)
            return token
        if len(token) < self._long_run and match.start() != self._end_of_last_run:
            return token
        self._end_of_last_run = match.end()
        self.lines_taken.append(token.count("\n") - 1)
        numbers = np.fromstring(token.replace(f"{kind}:", ""), np.float64 if kind == "floats" else np.int64, sep=" ")
        with np.errstate(over="ignore"):
            return f'strings: "{self.lists.add(numbers.astype(np.float32) if kind == "floats" else numbers)}"\n'

    def original_line(self, line: int) -> int:
        earlier = "\n".join(self.text.split("\n", line - 1)[: line - 1])
        return line + sum(self.lines_taken[: len(self.lists.pattern.findall(earlier))])


def _parse(message_class: Any, text: str, what: str, long_run: int) -> Schedule:
    from google.protobuf import text_format  # Binary nets are spared its import.

    outline = _Outline(text, long_run)
    # Device options have braces too, one pair for each operator at most.
    if outline.count("{") + outline.count("<") > 2 * limits.MAX_PARTS:
        raise too_many_parts(what)
    if outline.structure_size > limits.MAX_TEXT_STRUCTURE:
        raise FileError(
            f"{what} has more than {limits.MAX_TEXT_STRUCTURE >> 20} MiB of text beside its strings and lists of "
            "numbers, which is the limit. Save the net as binary."
        )
    try:
        message = text_format.Parse(outline.text, message_class())
    except RecursionError:
        raise too_deep(what) from None
    except (text_format.ParseError, ValueError) as error:
        raise FileError(f"{what} is {_explain(error, outline)}") from None
    is_plan = message_class is PlanDef
    nets = map(MessageReader(what).net, message.network if is_plan else [message])
    return Schedule(
        tuple(_map_arguments(net, outline.lists.put_back) if outline.lines_taken else net for net in nets),
        tuple(runs_of(message.execution_step)) if is_plan else (),
    )


def _explain(error: Exception, outline: _Outline) -> str:
    problem = re.sub(r"^[0-9]+(:[0-9]+)? : ('.*': )?", "", str(error)).replace("devplace.caffe2.", "")
    if unknown := re.search(r'"NetDef" has no field named "(\w+)"', problem):
        for names, explanation in _OTHER_FORMATS.items():
            if unknown[1] in names:
                return explanation
    line = getattr(error, "GetLine", lambda: None)()
    structure = _TOKEN.sub("", outline.text)
    ends_early = line is not None and line > outline.text.rstrip().count("\n")
    if ends_early and re.match(r"\s*(name|op)\b", structure) and not structure.rstrip().endswith("}"):
        return "truncated: it ends in the middle of a field. Download or export it again."
    if ends_early and outline.count("{") > outline.count("}"):
        return "truncated: it ends before a closing brace. Download or export it again."
    where = f"line {outline.original_line(line)}: " if line else ""
    return f"not a Caffe2 net in text form: {where}{problem[:200].rstrip('.')}. Correct it, or check the path."


def _map_arguments(net: Net, change: Callable[[Argument], Argument]) -> Net:
    in_nested = functools.partial(_map_arguments, change=change)

    def changed(old: Argument) -> Argument:
        if old.n is not None or old.nets:
            old = replace(old, n=old.n and in_nested(old.n), nets=tuple(map(in_nested, old.nets)))
        return change(old)

    ops = tuple(replace(op, arguments=tuple(map(changed, op.arguments))) for op in net.ops)
    return replace(net, ops=ops, arguments=tuple(map(changed, net.arguments)))


def write_text_net(net: Net, file: IO[bytes], what: str) -> None:
    from google.protobuf import text_format

    lists = _Lists()
    message = to_message(_map_arguments(net, lists.take_out), NetDef())
    size = len(message.SerializePartialToString())
    message.DiscardUnknownFields()
    if len(message.SerializePartialToString()) != size:
        raise FileError(f"cannot write {what}: the net has unknown fields, which text would lose. Save it as binary.")
    text = text_format.MessageToString(message, as_utf8=False)
    position = 0
    for match in lists.pattern.finditer(text):
        line_start = text.rfind("\n", 0, match.start()) + 1
        file.write(text[position:line_start].encode())
        array = lists[match[1]]
        line = text[line_start : match.start()] + ("floats: %.9g\n" if array.dtype.kind == "f" else "ints: %d\n")
        for chunk in array_chunks(array):
            file.write((line * len(chunk) % tuple(chunk.tolist())).encode())
        position = match.end() + 1
    file.write(text[position:].encode())
