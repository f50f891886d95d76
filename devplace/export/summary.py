"""What a net holds, as far as can be told without running it."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from devplace.devices import Device
from devplace.errors import ConversionError, DevplaceWarning
from devplace.export.exporter import blob_specs, export
from devplace.export.signature import make_plan
from devplace.files import PathLike
from devplace.net import Model, Op
from devplace.net.versions import Dataflow, Version
from devplace.placement import misplaced
from devplace.tensors import InputSpecs, TensorSpec


class Step(NamedTuple):
    op: Op
    device: str
    results: list[TensorSpec | None]


@dataclass(frozen=True)
class Summary:
    """None stands for a type and shape that are not known."""

    inputs: dict[str, TensorSpec | None]
    outputs: dict[str, TensorSpec | None]
    weights: dict[str, TensorSpec]
    """Those that the net reads."""
    steps: list[Step]
    op_counts: Counter[str]
    """Those of nested nets too."""
    misplaced: list[str]
    problems: Sequence[str]
    """Why it would not convert as it is."""


def summarize(
    model: Model, inputs: InputSpecs | None = None, outputs: Sequence[str] | None = None, rules: Iterable[PathLike] = ()
) -> Summary:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DevplaceWarning)
        plan, whole = make_plan(model, inputs, outputs), make_plan(model, inputs, whole_net=True)
        specs = blob_specs(model, inputs, rules=rules)
    try:
        export(model, inputs, outputs, rules=rules)
        problems: Sequence[str] = ()
    except ConversionError as error:
        problems = error.problems
    flow = Dataflow(model.net.ops)
    steps = [
        Step(op, str(Device.from_option(op.device_option or model.net.device_option)), list(map(specs.get, writes)))
        for op, writes in zip(model.net.ops, flow.writes, strict=True)
    ]
    return Summary(
        inputs={**plan.inputs, **dict.fromkeys(plan.unknown_inputs)},
        outputs={name: specs.get(flow.final(name)) for name in plan.outputs},
        weights={name: specs[Version(name, 0)] for name in whole.weights if Version(name, 0) in specs},
        steps=steps,
        op_counts=Counter(op.type for op in model.net.walk()),
        misplaced=misplaced(model),
        problems=problems,
    )
