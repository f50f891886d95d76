"""The walk that rewrites a forward graph."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from devplace.errors import GraphError
from devplace.graph import Builder, Value
from devplace.graph.derivatives import attach_rule, may_be_infinite
from devplace.graph.nodes import attributes_of, describe, lineage, operator_of
from devplace.graph.opsets import to_current_opset
from devplace.tuning import accelerated, elementwise, pooling
from devplace.tuning.batch_norm import BatchStatistics, Channels, by_batch_statistics, by_running_statistics
from devplace.tuning.convolution import convolution
from devplace.tuning.images import Image, Layer, is_image
from devplace.tuning.parameters import Layout, absorb_transposes

# Each is called as `form(layer, *inputs, **attributes)` where the output is an image, and gives None to keep the node.
_TUNED_FORMS: dict[str, Callable[..., Image | None]] = {
    **dict.fromkeys(elementwise.ELEMENTWISE_OPERATORS, elementwise.elementwise),
    "AveragePool": pooling.average_pool,
    "Concat": elementwise.concat,
    "Conv": convolution,
    "GlobalAveragePool": pooling.global_average_pool,
    "MaxPool": pooling.max_pool,
    "ReduceMean": pooling.reduce_mean,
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

    `tuned` turns on the rewrites for the CPU. The layouts are the same for every batch size. It may be dynamic, but
    a fixed one gives a faster graph. So does the right number of `threads`, those that will run it.
    `for_accelerator` gives batch norm the form that suits a GPU.

    With `synchronised`, each sum over the batch passes through an Identity that carries the metadata key
    `devplace.graph.metadata.GLOBAL_SUM`, and so does its gradient. The caller cuts the graph at these, and feeds each
    output with the sum of its input over all ranks: a vector of fixed size and of the activations' type.
    The backward sums mix the ranks' gradients, so each rank's share of the batch must be in the seed of
    `differentiate` (or in the loss), and not be applied to the finished gradients.
    """
    rewriter = _Rewriter(Builder.from_model(to_current_opset(model.clone())), synchronised, for_accelerator)
    for node in list(rewriter.g.model.graph):
        with rewriter.g.annotated(lineage(node)):
            if operator_of(node) == "BatchNormalization":
                rewriter.batch_norm(node, uses_batch_statistics(node))
            elif tuned:
                rewriter.tune(node, threads)
    result = rewriter.finish()
    if not tuned:
        return TrainingGraph(result, {}, rewriter.statistics)
    for node in result.graph:
        if (
            operator_of(node) == "Relu"
            and node.outputs[0].dtype == ir.DataType.FLOAT
            and not may_be_infinite(node.outputs[0])
        ):
            attach_rule(rewriter.g.wrap(node.outputs[0]), elementwise.relu_gradient)
    return TrainingGraph(result, absorb_transposes(result.graph, parameters), rewriter.statistics)


class _Rewriter:
    """Builds the new nodes beside the old ones. An old node that is still read becomes an Identity of its successor."""

    def __init__(self, g: Builder, synchronised: bool, for_accelerator: bool) -> None:
        self.g = g
        self.statistics: list[BatchStatistics] = []
        self._synchronised, self._for_accelerator = synchronised, for_accelerator
        self._images: dict[ir.Value, Image] = {}

    def tune(self, node: ir.Node, threads: int) -> None:
        form, (output, *others) = _TUNED_FORMS.get(operator_of(node)), node.outputs
        if form is None or any(map(_is_read, others)) or any(v and v.type is None for v in (*node.inputs, output)):
            return
        inputs = [None if value is None else self.g.wrap(value) for value in node.inputs]
        layer = Layer(node, self.g.wrap(output), self._images, threads)
        if is_image(layer.y) and (image := form(layer, *inputs, **attributes_of(node))):
            self._images[output] = image

    def batch_norm(self, node: ir.Node, uses_batch_statistics: bool) -> None:
        if any(map(_is_read, node.outputs[1:])):
            raise GraphError(f"the graph reads the running statistics that {describe(node)} writes. Remove that use.")
        x, scale, bias, *running = (self.g.wrap(value) for value in node.inputs if value is not None)
        settings = {"epsilon": np.float32(1e-5).item(), "momentum": 0.9, **attributes_of(node)}
        image = self._images.get(x.ir)
        if uses_batch_statistics:
            if self._for_accelerator and not (image or self._synchronised) and accelerated.suits_cudnn(x):
                y, *moments = accelerated.batch_norm(x, scale, bias, settings["epsilon"])
            else:
                channels = Channels.tuned(image) if image else Channels.plain(x)
                y, *moments = by_batch_statistics(
                    channels, scale, bias, settings["epsilon"], synchronised=self._synchronised
                )
            names = [value.ir.name or "" for value in running]
            outputs = [self._new_output(f"{name}_batch", value) for name, value in zip(names, moments, strict=True)]
            self.statistics.append(BatchStatistics(names[0], names[1], outputs[0], outputs[1], settings["momentum"]))
        elif image:
            y = by_running_statistics(Channels.tuned(image), scale, bias, running[0], running[1], settings["epsilon"])
        else:
            node.attributes.pop("training_mode", None)
            node.resize_outputs(1)
            return
        if image:
            self._images[node.outputs[0]] = image.with_value(y)
        else:
            _redirect(node, y.cast(x.dtype))

    def finish(self) -> ir.Model:
        for value, image in self._images.items():
            is_tuned = (reader.outputs[0] in self._images for reader in value.consumers())
            if (node := value.producer()) is not None and (value.is_graph_output() or not all(is_tuned)):
                with self.g.annotated(lineage(node)):
                    _redirect(node, image.plain())
        self.g.model.graph.sort()
        return self.g.finish()

    def _new_output(self, name: str, value: Value) -> str:
        # A copy, because two batch norms of one input share their moments.
        [copy] = self.g.node("Identity", [value], [], [value.spec])
        self.g.label(copy, name)
        self.g.model.graph.outputs.append(copy.ir)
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
