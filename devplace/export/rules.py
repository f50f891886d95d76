"""Conversion rules: how one is declared, and how it is called."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from devplace.export.context import REQUIRED, Blob, OpContext, Quantized
from devplace.graph import Value
from devplace.registry import Registry

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    convert: Callable[..., Any] | None
    """None for an operator that standard ONNX cannot express; `note` then says why."""
    family: str = "user"
    ignores: Collection[str] = ()
    note: str = ""
    nested: bool = False
    alias_of: str = ""
    """The operator type that this one converts as."""

    def apply(self, op: OpContext, inputs: Sequence[Blob]) -> Mapping[str, Blob]:
        """The blobs that the operator writes. Outputs that the rule does not give are left out."""
        assert self.convert is not None
        positional, keywords = _parameters(self.convert)
        if not self.nested:
            _check_inputs(op, positional, inputs)
        results = self.convert(op, *inputs, **{keyword.name: _read(op, keyword) for keyword in keywords})
        if isinstance(results, Mapping):
            return results
        results = [results] if isinstance(results, Value | Quantized) else results
        return {blob: result for blob, result in zip(op.source.outputs, results, strict=False) if result is not None}


RULES: Registry[Rule | Callable[..., Any]] = Registry("conversion rule", "devplace.rules")


def rule(
    *op_types: str, ignores: Collection[str] = (), note: str = "", nested: bool = False
) -> Callable[[Function], Function]:
    """Register a function as the conversion of these operator types.

    It takes an `OpContext`, then the operator's inputs (`Value`, or `Quantized` where it is annotated so), then its
    arguments as keyword-only parameters: `int`, `float`, `bool`, `str`, a `Sequence` of one of them, or any of these
    `| None`. It returns the output, or a sequence of outputs, which may be longer than the operator's.

    Args:
        *op_types: The Caffe2 operators.
        ignores: The arguments that do not change the result.
        note: A remark for the support table.
        nested: Whether the function is given no inputs, reads `op.workspace`, and returns the blobs that it writes
            by name.

    Returns:
        A decorator, which raises `PluginError` for a type that has a rule already.
    """

    def register(function: Function) -> Function:
        package, _, family = function.__module__.partition("devplace.export.operators.")
        for op_type in op_types:
            RULES.add(op_type, Rule(function, "user" if package else family.split(".")[0], ignores, note, nested))
        return function

    return register


def find_rule(op_type: str) -> Rule | None:
    """An entry point may name a bare function."""
    found = RULES.get(op_type)
    return found if found is None or isinstance(found, Rule) else Rule(found)


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[list[inspect.Parameter], list[inspect.Parameter]]:
    _, *parameters = inspect.signature(function, eval_str=True).parameters.values()
    keywords = [parameter for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
    return [parameter for parameter in parameters if parameter not in keywords], keywords


def _check_inputs(op: OpContext, parameters: Sequence[inspect.Parameter], inputs: Sequence[Blob]) -> None:
    is_variadic = any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters)
    fewest = sum(parameter.default is parameter.empty for parameter in parameters) - is_variadic
    if len(inputs) < fewest or (len(inputs) > len(parameters) and not is_variadic):
        takes = f"at least {fewest}" if len(inputs) < fewest else f"at most {len(parameters)}"
        raise op.error(f"it has {len(inputs)} inputs, but takes {takes}. Correct the net.")
    for position, (name, blob) in enumerate(zip(op.source.inputs, inputs, strict=True)):
        annotation = parameters[min(position, len(parameters) - 1)].annotation
        accepted = typing.get_args(annotation) or (annotation,)
        if isinstance(blob, Quantized) and Quantized not in accepted:
            raise op.error(f"its input {name!r} is an Int8 tensor. Put an Int8Dequantize before it.")
        if isinstance(blob, Value) and Quantized in accepted and Value not in accepted:
            raise op.error(f"its input {name!r} is not an Int8 tensor. Put an Int8Quantize before it.")


def _read(op: OpContext, parameter: inspect.Parameter) -> Any:
    default = REQUIRED if parameter.default is parameter.empty else parameter.default
    if default is not REQUIRED and not op.has(parameter.name):
        return default
    kind = parameter.annotation
    if type(None) in typing.get_args(kind):
        kind = typing.get_args(kind)[0]
    if typing.get_args(kind):
        return op.args(parameter.name, typing.get_args(kind)[0], default)
    if kind is parameter.empty and op.has(parameter.name):
        return op.source.args[parameter.name]
    return op.arg(parameter.name, kind, default)
