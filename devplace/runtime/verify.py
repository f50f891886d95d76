"""Checking a conversion: run it, and compare with what Caffe2 recorded."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from devplace.data.conforming import conform
from devplace.errors import ConversionError, DataError, DevplaceWarning, RunError, suggestion
from devplace.export import Export
from devplace.net import Model, Op
from devplace.net.versions import Dataflow
from devplace.runtime.ort import Program
from devplace.tensors import Array, InputSpecs, TensorSpec, format_shape

Convert = Callable[[InputSpecs, Sequence[str]], Export]
"""Exports the model under test with these inputs and outputs."""

_IMAGE_SIZES = (64, 224, 227, 32, 28, 299, *range(1, 321))


class Comparison(NamedTuple):
    blob: str
    producer: Op | None
    largest_error: float
    """Infinite where the types or shapes differ."""
    fault: str
    """Empty if the blob agrees."""


def run_export(exported: Export, inputs: Mapping[str, Array]) -> list[Array]:
    """The outputs in their order, computed on the CPU."""
    for name in exported.inputs.keys() - inputs.keys():
        raise DataError(f"the data has no array for the input {name!r}.{suggestion(name, inputs) or ' Add one.'}")
    feeds = {name: conform(name, inputs[name], spec) for name, spec in exported.inputs.items()}
    return list(Program.of(exported.model).run(feeds).values())


def made_up_inputs(model: Model, exported: Export, convert: Convert, outputs: Sequence[str]) -> dict[str, Array]:
    """One random sample, at the first image size that the net's weights allow."""
    declared = [spec.shape[-2] for spec in model.value_info.values() if spec.shape and len(spec.shape) > 3]
    has_image = any({"H", "W"} & set(spec.shape or ()) for spec in exported.inputs.values())
    for side in (*declared, *_IMAGE_SIZES) if has_image else (1,):
        samples = {name: _sample(spec, side if isinstance(side, int) else 1) for name, spec in exported.inputs.items()}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DevplaceWarning)
                convert({name: TensorSpec.of(sample) for name, sample in samples.items()}, outputs)
        except ConversionError:
            continue
        return samples
    raise RunError("found no input size with which to verify the result. Pass --data, or fix the sizes with --input.")


def compare(
    model: Model,
    exported: Export,
    convert: Convert,
    outputs: Sequence[str],
    inputs: Mapping[str, Array],
    recorded: Mapping[str, Array],
    rtol: float,
    atol: float,
) -> list[Comparison]:
    """Each recorded blob against ours, in the order in which the net makes them.

    The outputs come from `exported` itself. Other recorded blobs come from a second export that has them as outputs.
    """
    flow = Dataflow(model.net.ops)
    inner = [name for name in flow.written if name in recorded and name not in outputs]
    ours = dict(zip(outputs, run_export(exported, inputs), strict=True))
    if inner := _exportable(convert, exported, inner):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DevplaceWarning)
            wider = convert(exported.inputs, inner)
        ours.update(zip(inner, run_export(wider, inputs), strict=True))
    names = [name for name in ours if name in recorded]
    if not names:
        raise DataError(
            f"no recorded array is named after an output ({', '.join(outputs)}) or another blob. Rename them."
        )
    positions = {name: flow.producer.get(flow.final(name), -1) for name in names}
    return [
        _comparison(name, model.net.ops[place] if place >= 0 else None, ours[name], recorded[name], rtol, atol)
        for name, place in sorted(positions.items(), key=lambda item: item[1])
    ]


def _exportable(convert: Convert, exported: Export, names: Iterable[str]) -> list[str]:
    """A dump of a whole workspace also holds gradients and such, which the export cannot make from its inputs."""
    names = list(names)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DevplaceWarning)
            if not names or convert(exported.inputs, names).inputs.keys() <= exported.inputs.keys():
                return names
    except ConversionError:
        pass
    halves = (names[: len(names) // 2], names[len(names) // 2 :]) if len(names) > 1 else ()
    return [name for half in halves for name in _exportable(convert, exported, half)]


def _sample(spec: TensorSpec, side: int) -> Array:
    """Integers are 1, which serves as a length, an index and a label."""
    shape = [size if isinstance(size, int) else side if size in ("D", "H", "W") else 1 for size in spec.shape or ()]
    return np.random.default_rng(0).uniform(1, 1.9, shape).astype(spec.dtype)


def _comparison(blob: str, producer: Op | None, got: Array, want: Array, rtol: float, atol: float) -> Comparison:
    if got.shape != want.shape or want.dtype.kind not in "biuf":
        fault = f"is {TensorSpec.of(got)}, but was recorded as {want.dtype.name}{format_shape(want.shape)}"
        return Comparison(blob, producer, np.inf, fault)
    is_float = got.dtype.kind == "f"
    got, want = got.astype(np.float64), want.astype(np.float64)
    agrees = np.isclose(got, want, rtol * is_float, atol, equal_nan=True)
    with np.errstate(invalid="ignore"):
        errors = np.where(agrees & ~np.isfinite(want), 0, np.nan_to_num(np.abs(got - want), nan=np.inf, posinf=np.inf))
    largest = float(errors.max(initial=0))
    fault = "" if agrees.all() else f"differs in {(~agrees).sum():,} of {agrees.size:,} values, by up to {largest:.3g}"
    return Comparison(blob, producer, largest, fault)
