"""ONNX's own node tests with a float input and output, through `vjp`, against finite differences.

The differences are taken on the test's model as it is, by ONNX Runtime, or by ONNX's reference implementation where
that cannot load it or strays from it.
The model that `vjp` returns must also still give the same outputs.
"""

import contextlib
import functools
import itertools
import warnings
from collections import defaultdict

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

from devplace.autodiff import vjp
from devplace.errors import GraphError
from tests.support.gradients import in_onnx_runtime

FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
# The inputs that docs/gradients.md declares to be constants.
SETTINGS = {"Dropout": [1], "Resize": [1, 2], "Upsample": [1], "RoiAlign": [1]}
STEPS = (3e-3, 3e-4, 3e-2)


def float_names(values):
    return [value.name for value in values if value.type.tensor_type.elem_type in FLOATS]


def as_array(content):
    if isinstance(content, onnx.TensorProto):
        return onnx.numpy_helper.to_array(content)
    return np.asarray(content) if isinstance(content, np.generic) else content


def in_reference(model):
    evaluator, names = ReferenceEvaluator(model), [value.name for value in model.graph.output]
    return lambda feeds: dict(zip(names, evaluator.run(None, feeds), strict=True))


def runner(model, feeds, output, is_right):
    """A function from inputs to outputs, and its results for `feeds`. ONNX Runtime is preferred, as it is faster."""
    with contextlib.suppress(Exception):
        run = in_onnx_runtime(model)
        if is_right((results := run(feeds))[output]):
            return run, results
    return (run := in_reference(model)), run(feeds)


def slope_verdict(forward, feeds, name, output, y, seed, gradient, random):
    """Along a random direction. A derivative exists where two lengths of step, ahead and behind, give one slope."""
    x, slopes = feeds[name], []
    direction = random.standard_normal(x.shape) * np.isfinite(x) * np.maximum(np.abs(np.nan_to_num(x)) / 10, 1)
    terms, counted = np.where(direction == 0, 0, gradient) * direction, seed != 0
    here = y[counted].astype(np.float64)
    for step in STEPS:
        try:
            moved = [forward({**feeds, name: np.asarray(x + sign * step * direction, x.dtype)}) for sign in (1, -1)]
        except Exception:
            continue  # The operator takes only certain values here, such as whole numbers.
        if any(results[output].shape != y.shape for results in moved):
            continue
        ahead, behind = ((results[output][counted] - here) * seed[counted] / step for results in moved)
        slope, bend = np.sum(ahead - behind) / 2, np.linalg.norm(ahead + behind)
        rounding = 1e-6 * np.linalg.norm(here * seed[counted]) / step
        tolerance = 5e-3 * np.linalg.norm(ahead) + rounding + 1e-6
        if np.isfinite(bend) and bend <= 10 * tolerance and abs(slope - np.sum(terms)) <= 2 * tolerance:
            return "agrees"
        if np.isfinite(bend) and bend <= tolerance:
            slopes.append((slope, tolerance))
    for (first, slack), (second, more_slack) in itertools.combinations(slopes, 2):
        if abs(first - second) <= slack + more_slack:
            return f"disagrees: by {name}, {np.sum(terms)} for {first}"
    return "no derivative"


def are_close(a, b):
    scale = np.abs(b[np.isfinite(b)]).max(initial=1)
    return np.shape(a) == np.shape(b) and np.allclose(a, b, 1e-3, 1e-5 * scale, equal_nan=True)


def verdict_on(model, inputs, expected):
    graph, random = model.graph, np.random.default_rng(0)
    feeds = {value.name: as_array(content) for value, content in zip(graph.input, inputs, strict=True)}
    recorded = {value.name: as_array(content) for value, content in zip(graph.output, expected, strict=True)}
    settings = {node.input[at] for node in graph.node for at in SETTINGS.get(node.op_type, ()) if at < len(node.input)}
    wrt, verdicts = [name for name in float_names(graph.input) if name not in settings], set()
    try:
        backward = {output: vjp(model, output=output, wrt=wrt) for output in float_names(graph.output)}
    except GraphError as error:
        is_named = any(node.op_type in str(error) for node in graph.node)
        return f"refused: {error}" if is_named else f"crashes: {error}"
    if any(map(draws_numbers, graph.node)):
        return "no derivative"
    for output, with_gradients in backward.items():
        like = recorded[output]
        seed = np.asarray(random.standard_normal(like.shape) * np.isfinite(like), like.dtype)
        has_its_shape = functools.partial(lambda shape, y: y.shape == shape, like.shape)
        _, results = runner(with_gradients, {**feeds, f"{output}_grad": seed}, output, has_its_shape)
        forward, outputs = runner(model, feeds, output, functools.partial(are_close, results[output]))
        if not are_close(results[output], y := np.asarray(outputs[output])):
            return f"disagrees: {output} has changed"
        for name in wrt:
            gradient = results[f"{name}_grad"]
            if (gradient.shape, gradient.dtype) != (feeds[name].shape, feeds[name].dtype):
                return f"disagrees: the gradient of {name} is {gradient.dtype}{gradient.shape}"
            if np.isnan(y).any():
                verdicts.add("no derivative")
            else:
                verdicts.add(slope_verdict(forward, feeds, name, output, y, seed, gradient, random))
    return max(verdicts, key=lambda verdict: (verdict.startswith("disagrees"), verdict), default="no derivative")


def draws_numbers(node):
    return node.op_type.startswith(("Bernoulli", "Random")) or (node.op_type == "Dropout" and len(node.input) > 2)


def tally(cases):
    found = defaultdict(dict)
    for name, model, (inputs, expected) in cases:
        if float_names(model.graph.input) and float_names(model.graph.output):
            try:
                verdict = verdict_on(model, inputs, expected)
            except Exception as error:
                verdict = f"crashes: {error!r}"
            kind, _, reason = verdict.partition(": ")
            found[kind][name] = reason
    return found


def test_gradients_agree_with_finite_differences_or_are_refused_by_name():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = [(case.name, case.model, case.data_sets[0]) for case in load_model_tests(kind="node")]
        found = tally(cases)
    total = sum(map(len, found.values()))
    print({kind: len(names) for kind, names in found.items()})
    assert (found["disagrees"], found["crashes"]) == ({}, {})
    assert len(found["refused"]) <= 0.05 * total, found["refused"]
    assert len(found["agrees"]) >= 0.85 * total, list(found["no derivative"])
