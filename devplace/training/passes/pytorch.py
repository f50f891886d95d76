"""What PyTorch's two exporters record about the model that a file came from."""

import re
from collections.abc import Iterator
from functools import cached_property

import onnx_ir as ir

FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
FX_NODE = "pkg.torch.onnx.fx_node"
SCOPES = "pkg.torch.onnx.name_scopes"

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_SIGNATURE_LINE = re.compile(r"^\S+: (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'", re.MULTILINE)
_QUOTED = re.compile(r"'([^']*)'")
# The TorchScript exporter's names for what it has folded. Older releases wrote the number alone.
_ANONYMOUS = re.compile(r"(onnx::\w+_)?\d+")


class Records:
    """The default exporter's list of parameters and buffers. It is empty for a file from anywhere else."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        lines = _SIGNATURE_LINE.findall(graph.metadata_props.get(_SIGNATURE, ""))
        self.is_parameter: dict[str, bool] = {name: kind == "PARAMETER" for kind, name in lines}

    def sources(self, value: ir.Value) -> list[str]:
        """The parameters and buffers that an initializer is, or was computed from."""
        name = value.name or ""
        # A convolution that takes in a batch norm gets a bias that is named after its weight.
        names = (name, *folded_from(value)) if name in self.is_parameter else folded_from(value)
        fused = [name.removesuffix("weight_bias") + "bias"] if name.removesuffix("_bias") in self.is_parameter else []
        return [each for each in names if each in self.is_parameter] or fused

    def parameters(self, value: ir.Value) -> list[str]:
        return [name for name in self.sources(value) if self.is_parameter.get(name, True)]

    def missing(self) -> dict[str, list[str]]:
        """By module, the parameters and buffers that no initializer comes from."""
        values = (value for graph in (self._graph, *self._graph.subgraphs()) for value in graph.initializers.values())
        present = {name for value in values for name in self.sources(value)}
        found: dict[str, list[str]] = {}
        for name in self.is_parameter:
            if name not in present:
                found.setdefault(self.owner(name), []).append(name)
        return found

    def owner(self, name: str) -> str:
        """The innermost module around a parameter that was called."""
        while name and name not in self._modules:
            name = name.rpartition(".")[0]
        return name

    @cached_property
    def _modules(self) -> set[str]:
        return {module for node in self._graph.all_nodes() for module in _scopes(node)}


def folded_from(value: ir.Value) -> list[str]:
    return _QUOTED.findall(value.metadata_props.get(FOLDED_FROM, ""))


def is_anonymous(value: ir.Value) -> bool:
    return _ANONYMOUS.fullmatch(value.name or "") is not None


def module_of(node: ir.Node) -> str | None:
    """The path of the module whose call made the node, as `named_modules` gives it."""
    if scopes := _scopes(node):
        return scopes[-1]
    if not (node.name or "").startswith("/"):
        return None
    # The TorchScript exporter writes `/body/body.0/Conv` for the module `body.0`.
    parts = (node.name or "").split("/")[1:-1]
    following = [*parts[1:], ""]
    return ".".join(part for part, after in zip(parts, following, strict=False) if not after.startswith(f"{part}."))


def is_later_call(module: str | None, first: str | None) -> bool:
    """The TorchScript exporter numbers the further calls of a module."""
    return module is not None and first is not None and re.fullmatch(rf"{re.escape(first)}_\d+", module) is not None


def folded_batch_norms(graph: ir.Graph) -> Iterator[ir.Node]:
    """The layers into which an exporter has folded the batch norm behind them."""
    for node in graph.all_nodes():
        names = [value.name or "" for value in node.inputs[1:] if value is not None]
        is_legacy = node.op_type == "Conv" and len(names) == 2 and all(n.startswith("onnx::Conv_") for n in names)
        if is_legacy or "FuseBatchNorm" in node.metadata_props.get("pkg.onnxscript.rewriter.rule_name", ""):
            yield node


def _scopes(node: ir.Node) -> list[str]:
    """From the outermost module to the innermost. The last entry of the record is the call."""
    return _QUOTED.findall(node.metadata_props.get(SCOPES, ""))[:-1]
