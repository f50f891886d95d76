"""Whole models with their gradients added."""

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir


def vjp(proto: onnx.ModelProto, *, output: str, wrt: Sequence[str]) -> onnx.ModelProto:
    """A copy of `proto` with the input `<output>_grad` and, for each name in `wrt`, the output `<name>_grad`."""
    raise NotImplementedError


def differentiate(model: ir.Model, output: str, wrt: Mapping[str, str], *, seed: str | None = None) -> ir.Model:
    """`model` with more outputs: for each `name: gradient_name` of `wrt`, the gradient of `output` by `name`.

    `seed` names a new input, shaped like `output`, that holds the gradient of `output` itself. Without one it is 1.
    A value that `output` does not depend on gets zeros. Gradient nodes carry the source and the pin of their forward
    node. The model is consumed: use only the result.
    """
    raise NotImplementedError
