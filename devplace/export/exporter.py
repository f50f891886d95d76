"""Exporting a whole model: its inputs, the weights that it needs, its operators and its outputs."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from devplace.devices import Device
from devplace.errors import ConversionError, DevplaceWarning, GraphError, UsageError
from devplace.export.context import Absent, Blob, Options
from devplace.export.converter import Converter, tensor_of
from devplace.export.omissions import warn_of_omissions
from devplace.export.signature import make_plan
from devplace.export.table import read_tables
from devplace.files import PathLike
from devplace.garbage import rare_collections
from devplace.graph import Builder, files
from devplace.graph.peepholes import sink_transposes
from devplace.net import Model
from devplace.net.model import require_model
from devplace.net.versions import Version
from devplace.tensors import GivenInputs, TensorSpec

INT8_MODES = ("exact", "qdq")


@dataclass(frozen=True)
class Export:
    """A checked ONNX model, whose weights are still views of the files that they came from."""

    model: ir.Model
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    """By their ONNX names: the blobs' own, but with a suffix for one that overwrites an input."""
    output_blobs: Sequence[str]
    """The blob behind each output."""

    def save(self, path: PathLike) -> None:
        """Write the model atomically and in constant memory. Weights over 2 GB go to `path` + `.data`."""
        files.save_onnx(self.model, path)

    def proto(self) -> onnx.ModelProto:
        return files.to_proto(self.model)


def to_onnx(
    model: Model,
    inputs: GivenInputs | None = None,
    outputs: Sequence[str] | None = None,
    *,
    int8: str = "exact",
    rules: Iterable[PathLike] = (),
    training: bool = False,
) -> onnx.ModelProto:
    """`export(...).proto()`."""
    return export(model, inputs, outputs, int8=int8, rules=rules, training=training).proto()


@rare_collections()
def export(
    model: Model,
    inputs: GivenInputs | None = None,
    outputs: Sequence[str] | None = None,
    *,
    int8: str = "exact",
    rules: Iterable[PathLike] = (),
    training: bool = False,
) -> Export:
    """Convert as much of `model` as `outputs` need. What is not given of the inputs and outputs is inferred.

    `inputs` maps blobs to (dtype, shape); a size may be a name or None, to leave it free. `int8` is `exact` or `qdq`.
    `rules` are rule files. With `training`, each float weight stays an initializer with its blob's name and layout,
    and SpatialBN and Dropout become one inference-mode node each.
    """
    require_model(model)
    if int8 not in INT8_MODES:
        raise UsageError(f"there is no int8 mode {int8!r}. Choose one of: {', '.join(INT8_MODES)}.")
    plan = make_plan(model, inputs, outputs)
    g = Builder(model.net.name or "main", rewrites=[sink_transposes])
    converter = Converter(g, Options(int8, training), read_tables(rules), pins=_is_placed(model))
    converter.problems += plan.problems
    after = plan.run(converter, model)

    results = {}
    for name in plan.outputs:
        blob = after.get(name, Absent(f"nothing writes the output {name!r} on every path. Choose another."))
        if (value := tensor_of(blob)) is not None:
            value = g.output(name, value)
            results[value.ir.name or name] = value.spec
        elif isinstance(blob, Absent) and blob.reason:
            converter.problems.append(blob.reason)
    converter.raise_problems()
    try:
        files.check(g.finish())
    except GraphError as error:
        raise ConversionError(f"{error}. Check the shapes given with `inputs=`.") from error
    if not training:
        warn_of_omissions(plan, {name: after[name] for name in plan.outputs})
    return Export(g.model, plan.inputs, results, plan.outputs)


def blob_specs(
    model: Model, inputs: GivenInputs | None = None, *, rules: Iterable[PathLike] = ()
) -> dict[Version, TensorSpec]:
    """The type and shape of each version of each blob of the net, as far as they can be found."""
    require_model(model)
    plan = make_plan(model, inputs, whole_net=True)
    versions: dict[Version, Blob] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DevplaceWarning)
        plan.run(Converter(Builder(), Options(), read_tables(rules), pins=False), model, versions)
    return {version: value.spec for version, blob in versions.items() if (value := tensor_of(blob)) is not None}


def _is_placed(model: Model) -> bool:
    options = {model.net.device_option, *(op.device_option for op in model.net.walk())}
    return any(Device.from_option(option).kind != "cpu" for option in options)
