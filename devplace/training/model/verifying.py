"""Running a model that was just saved, and holding it to what the trainer itself computed."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from devplace.errors import DevplaceError, TrainingError
from devplace.graph.cleanup import remove_unused
from devplace.graph.old_operators import OLDEST_OPSET
from devplace.graph.opsets import to_current_opset
from devplace.graph.rows import draws_random_numbers
from devplace.runtime.ort import Program
from devplace.tensors import Array
from devplace.training.passes.shapes import as_inputs, large_weights
from devplace.training.passes.widening import half_types, widen

# Of the error's norm, relative to the output's. Rounding the weights to the model's own type makes most of it.
_TOLERANCES = {ir.DataType.FLOAT16: 2e-2, ir.DataType.BFLOAT16: 1e-1}
_QUANTISED_TOLERANCE, _TOLERANCE = 5e-2, 1e-3
_NOISE_FACTOR = 3


def cut(model: ir.Model, outputs: Iterable[str]) -> ir.Model:
    """A copy that computes these values of the main graph, from only the inputs that they need."""
    model = model.clone()
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in outputs)
    used = remove_unused(model.graph)
    for value in [value for value in model.graph.inputs if value not in used]:
        model.graph.inputs.remove(value)
        model.graph.initializers.pop(value.name or "", None)
    return model


def run(model: ir.Model, batch: Mapping[str, Array]) -> dict[str, Array]:
    """On the CPU, with the inputs that it takes, in the types that it takes. `model` is consumed."""
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)
    model.ir_version = max(model.ir_version, 4)
    weights = large_weights(model)  # A session would make copies of these.
    as_inputs(model, weights)
    program, given = Program.of(model, threads=1, spin=False, pooled=True), {**batch, **weights}
    return program.run({name: np.require(given[name], spec.dtype, ["C", "A"]) for name, spec in program.inputs.items()})


def require_outputs(what: object, model: ir.Model, batch: Mapping[str, Array], expected: Mapping[str, Array]) -> None:
    """Raise unless `model`, which messages call `what`, gives `expected` for `batch`."""
    model = cut(model, expected)
    if model.opset_imports.get("", OLDEST_OPSET) < OLDEST_OPSET:
        model = to_current_opset(model)
    nodes, halves = list(model.graph.all_nodes()), half_types(model)
    is_quantised = any("Quantize" in node.op_type or node.op_type == "MatMulNBits" for node in nodes)
    tolerance = max([_QUANTISED_TOLERANCE if is_quantised else _TOLERANCE, *(_TOLERANCES[each] for each in halves)])
    if ir.DataType.BFLOAT16 in halves:  # ONNX Runtime has few kernels for it on the CPU.
        widen(model)
    try:
        found = run(model.clone(), batch)
    except DevplaceError as error:
        raise TrainingError(f"{what} was written, but does not run: {error} The checkpoint has the weights.") from error
    if any(map(draws_random_numbers, nodes)):
        return
    errors = {name: _error(found[name], np.asarray(array)) for name, array in expected.items()}
    if not (doubtful := [name for name, error in errors.items() if not error <= tolerance]):
        return
    # Where a model rounds or chooses, as quantised ones do, the last bit of a sum can change its outputs by much.
    shaken = run(_shaken(model), batch)
    for name in (name for name in doubtful if not errors[name] <= _NOISE_FACTOR * _error(shaken[name], found[name])):
        raise TrainingError(
            f"{what} does not compute what was trained: its {name!r} is off by {errors[name]:.2%}. Do not use it. The "
            "checkpoint has the weights; please report this."
        )


def _error(found: Array, expected: Array) -> float:
    if found.size != expected.size:
        return np.inf
    if expected.dtype.kind != "f":
        return 0  # A class that is chosen may flip with rounding.
    # Masked scores would drown the others.
    counts = np.abs(expected := expected.astype(np.float64).ravel()) < np.finfo(np.float16).max
    counts |= not counts.any() and np.isfinite(expected)
    error = np.linalg.norm(found.astype(np.float64).ravel()[counts] - expected[counts])
    return float(error / max(np.linalg.norm(expected[counts]), 1e-2 * np.sqrt(max(counts.sum(), 1))))


def _shaken(model: ir.Model) -> ir.Model:
    """With its vectors of float32, such as biases, changed in their last bits."""
    random = np.random.default_rng(0)
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        is_operand = any(node.op_type in ("Resize", "Upsample") for node in value.consumers())
        if tensor is not None and tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) == 1 and not is_operand:
            factors = random.uniform(1 - 1e-6, 1 + 1e-6, tensor.size).astype(np.float32)
            value.const_value = ir.Tensor(tensor.numpy() * factors, name=name)
    return model
