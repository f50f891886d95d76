"""The walk that rewrites a forward graph."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from devplace import kernels
from devplace.errors import GraphError
from devplace.graph import Builder, Value
from devplace.graph.nodes import attributes_of, describe, lineage, operator_of
from devplace.graph.opsets import to_current_opset
from devplace.tuning import accelerated, elementwise, gates, layers
from devplace.tuning.backward import attach_gradient_kernel
from devplace.tuning.batch_norm import BatchStatistics, by_batch_statistics
from devplace.tuning.parameters import Layout, absorb_transposes
from devplace.tuning.selections import select_early
from devplace.tuning.sites import Findings, NodeSite, Successor

_EPSILON, _MOMENTUM = np.float32(1e-5).item(), 0.9

# Each is called as `form(site, *inputs, **attributes)`, and gives None to keep the node.
_FORMS: dict[str, Callable[..., Successor | None]] = {
    **dict.fromkeys(elementwise.ELEMENTWISE_OPERATORS, elementwise.elementwise),
    "AveragePool": layers.pool,
    "Concat": elementwise.concat,
    "Conv": layers.convolution,
    "Gemm": layers.linear,
    "GlobalAveragePool": layers.spatial_mean,
    "LayerNormalization": layers.layer_norm,
    "MatMul": layers.linear,
    "MaxPool": layers.pool,
    "ReduceMean": layers.spatial_mean,
    "Transpose": elementwise.transpose,
}


@dataclass(frozen=True)
class TrainingGraph:
    model: ir.Model
    """Differentiate this very object, or a clone: some nodes carry gradient rules, which files do not keep."""
    layouts: Mapping[str, Layout]
    """Only the parameters whose layout changed. Their inputs keep their names."""
    statistics: Sequence[BatchStatistics]


def rewrite_for_training(
    model: ir.Model,
    parameters: Collection[str],
    *,
    tuned: bool = True,
    uses_batch_statistics: Callable[[ir.Node], bool] = lambda node: True,
    synchronised: bool = False,
    threads: int = 1,
    for_accelerator: bool = False,
) -> TrainingGraph:
    """A forward graph in opset 21, ready to differentiate. `model` is left as it is, and `parameters` are inputs of it.

    Each BatchNormalization node that `uses_batch_statistics` accepts normalises by the batch, whatever its mode;
    the others use their running statistics. All graph inputs and outputs stay, in their order.

    `tuned` uses the CPU kernels, where they are built, and `threads` is the number that they share their work among.
    `for_accelerator` gives batch norm and Gelu the forms that suit a GPU.

    With `synchronised`, each sum over the batch passes through an Identity that carries the metadata key
    `devplace.graph.metadata.GLOBAL_SUM`, and so does its gradient. The caller cuts the graph at these, and feeds each
    output with the sum of its input over all ranks: a vector of fixed size and of the activations' type.
    The backward sums mix the ranks' gradients, so each rank's share of the batch must be in the seed of
    `differentiate` (or in the loss), and not be applied to the finished gradients.
    """
    g = Builder.from_model(to_current_opset(model.clone()))
    if tuned and select_early(g):
        g = Builder.from_model(g.finish())
    rewriter = _Rewriter(g, Findings(threads), set(parameters), tuned and kernels.library() is not None)
    for node in list(g.model.graph):
        with g.before(node), g.annotated(lineage(node)):
            if operator_of(node) != "BatchNormalization":
                rewriter.tune(node, for_accelerator=for_accelerator)
            elif any(map(_is_read, node.outputs[1:])):
                raise GraphError(
                    f"the graph reads the running statistics that {describe(node)} writes. Remove that use."
                )
            elif uses_batch_statistics(node):
                rewriter.batch_norm(node, synchronised=synchronised, for_accelerator=for_accelerator)
            else:
                rewriter.frozen_batch_norm(node)
    result = rewriter.finish()
    return TrainingGraph(result, absorb_transposes(result.graph, parameters) if tuned else {}, rewriter.statistics)


class _Rewriter:
    """Builds the new nodes beside the old ones. An old node that is still read becomes an Identity of its successor."""

    def __init__(self, g: Builder, findings: Findings, parameters: set[str], uses_kernels: bool) -> None:
        self._g, self._findings, self._parameters, self._uses_kernels = g, findings, parameters, uses_kernels
        self.statistics: list[BatchStatistics] = []

    def tune(self, node: ir.Node, *, for_accelerator: bool) -> None:
        form, (output, *others) = _FORMS.get(operator_of(node)), node.outputs
        if not self._uses_kernels:
            form = gates.standard_gelu if for_accelerator and form is elementwise.elementwise else None
        if form is None or any(map(_is_read, others)):
            return
        if any(value is not None and value.type is None for value in (*node.inputs, output)):
            return
        inputs = [None if value is None else self._g.wrap(value) for value in node.inputs]
        if successor := form(NodeSite(node, self._g.wrap(output), self._findings), *inputs, **attributes_of(node)):
            self._findings.successors[output] = successor

    def batch_norm(self, node: ir.Node, *, synchronised: bool, for_accelerator: bool) -> None:
        x, scale, bias, *running = (self._g.wrap(value) for value in node.inputs if value is not None)
        site, epsilon = NodeSite(node, x, self._findings), node.attributes.get_float("epsilon", _EPSILON)
        if self._uses_kernels and not synchronised and (found := layers.batch_norm(site, x, scale, bias, epsilon)):
            successor, *moments = found
        elif for_accelerator and not synchronised and accelerated.suits_cudnn(x):
            y, *moments = accelerated.batch_norm(x, scale, bias, epsilon)
            successor = Successor(y)
        else:
            is_last = site.is_channels_last(x)
            y, *moments = by_batch_statistics(
                site.laid_out(x, is_last), 3 if is_last else 1, scale, bias, epsilon, synchronised=synchronised
            )
            successor = Successor(y.cast(x.dtype), is_last)
        self._findings.successors[node.outputs[0]] = successor
        names, momentum = [value.ir.name or "" for value in running], node.attributes.get_float("momentum", _MOMENTUM)
        outputs = [self._new_output(f"{name}_batch", value) for name, value in zip(names, moments, strict=True)]
        self.statistics.append(BatchStatistics(names[0], names[1], outputs[0], outputs[1], momentum))

    def frozen_batch_norm(self, node: ir.Node) -> None:
        node.attributes.pop("training_mode", None)
        node.resize_outputs(1)
        x, scale, bias, *running = (self._g.wrap(value) for value in node.inputs if value is not None)
        # The kernel has no gradient for the statistics.
        may_train = any(v.constant is None and (v.ir.producer() or v.ir.name in self._parameters) for v in running)
        if self._uses_kernels and not may_train:
            site, epsilon = NodeSite(node, x, self._findings), node.attributes.get_float("epsilon", _EPSILON)
            if found := layers.batch_norm(site, x, scale, bias, epsilon, running):
                self._findings.successors[node.outputs[0]] = found[0]

    def finish(self) -> ir.Model:
        g = self._g
        for value, successor in self._findings.successors.items():
            if (node := value.producer()) is not None:
                with g.before(node), g.annotated(lineage(node)):
                    _redirect(node, successor.plain())
        g.model.graph.sort()
        g.finish()
        for node in g.model.graph if self._uses_kernels else ():
            attach_gradient_kernel(g, node, self._findings.threads)
        return g.model

    def _new_output(self, name: str, value: Value) -> str:
        # A copy, because two batch norms of one input share their moments.
        [copy] = self._g.node("Identity", [value], [], [value.spec])
        self._g.label(copy, name)
        self._g.model.graph.outputs.append(copy.ir)
        return copy.ir.name or ""


def _is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _redirect(node: ir.Node, successor: Value) -> None:
    """The output keeps its name and its readers."""
    node.op_type = "Identity"
    node.attributes.clear()
    node.resize_outputs(1)
    node.resize_inputs(1)
    node.replace_input_with(0, successor.ir)
