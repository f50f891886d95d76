"""The runtimes for which a model can be lowered."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from devplace.lowering.forms import Forms
from devplace.registry import Registry
from devplace.tensors import Array


@dataclass(frozen=True)
class Runtime:
    """A program that runs ONNX models, and what it needs of them.

    Attributes:
        title: What messages call it.
        forms: The passes that give nodes a form which it computes right, or refuse them.
        operators: The ONNX operators that may be left after those. None allows all.
        run: Runs a file on the named inputs, and gives the outputs in their order. It raises ImportError where the
            runtime is not installed. None stands for ONNX Runtime.
        opset: The opset to write unless the user chooses one.
        newest_opset: The newest that it reads.
    """

    title: str
    forms: Forms = field(default_factory=Forms)
    operators: Collection[str] | None = None
    run: Callable[[Path, Mapping[str, Array]], list[Array]] | None = None
    opset: int | None = None
    newest_opset: int | None = None


DEFAULT_RUNTIME = "onnxruntime"

RUNTIMES: Registry[Runtime] = Registry("runtime", "devplace.runtimes")
RUNTIMES.add(DEFAULT_RUNTIME, Runtime("ONNX Runtime"))
