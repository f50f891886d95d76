"""A recipe in a few lines, in the net's own terms."""

from functools import partial

from devplace.errors import TrainingError
from devplace.net.model import Model
from devplace.net.recipes.reading import optimizer_of, read_recipe
from devplace.net.recipes.recipe import Instruction, Recipe
from devplace.net.recipes.state import stored_value

_NAMES_IN_A_LINE = 4
_OF_ANY_OPERATOR = ("order", "use_cudnn", "cudnn_exhaustive_search", "ws_nbytes_limit")


def describe_net(model: Model) -> list[str]:
    """Nothing for a net with no optimizer, and the reason for one that cannot be followed."""
    if not optimizer_of(model):
        return []
    try:
        return describe(model, read_recipe(model))
    except TrainingError as error:
        return [str(error)]


def describe(model: Model, recipe: Recipe) -> list[str]:
    known = {n: stored_value(model, blob) for blob, n in recipe.stored.items()}
    scalars = {n: x.item() for n, x in known.items() if x is not None and x.size == 1}
    constants = {n: scalars[n] for blob, n in recipe.stored.items() if blob not in recipe.results and n in scalars}
    names = {n: f"{x:g}" for n, x in constants.items()} | {rate.value: "rate" for rate in recipe.rates}
    groups: dict[str, list[str]] = {}
    for weight in recipe.weights:
        calls = (_call(each, names) for each in recipe.needed_for(recipe.results[weight]) if _is_shown(each))
        groups.setdefault(", ".join(dict.fromkeys(calls)), []).append(weight)
    lines = [f"{calls} on {_some(weights)}" for calls, weights in groups.items()]
    makers = {each.outputs[0]: each.op for each in recipe.instructions}
    for rate in recipe.rates:
        if rate.value in makers:
            arguments = {name: x for name, x in makers[rate.value].args.items() if name not in _OF_ANY_OPERATOR}
            lines.append(f"the rate is LearningRate({', '.join(map(_keyword, arguments.items()))})")
        else:
            lines.append(f"the rate is the blob {rate.source!r}, which holds {rate.base:g}")
    counters = {each.inputs[0] for each in recipe.instructions if each.op.type.endswith("Iter")}
    lines += [f"{scalars[n]:,} iterations are done" for n in sorted(counters) if n in scalars]
    if recipe.replicas * recipe.machines > 1:
        lines.append(f"{recipe.replicas} replicas" + f" on each of {recipe.machines} machines" * (recipe.machines > 1))
    if recipe.batch_size:
        lines.append(f"a batch has {recipe.batch_size:,} samples")
    if missing := [blob for blob, n in recipe.stored.items() if known[n] is None]:
        lines.append(f"the weights lack {_some(missing)}")
    return list(dict.fromkeys(lines))


def _is_shown(instruction: Instruction) -> bool:
    return instruction.op.type not in ("Iter", "AtomicIter", "LearningRate")


def _call(instruction: Instruction, names: dict[int, str]) -> str:
    function = instruction.function
    keywords = function.keywords if isinstance(function, partial) else {}
    shown = [*(names[number] for number in instruction.inputs if number in names), *map(_keyword, keywords.items())]
    return instruction.op.type + (f"({', '.join(shown)})" if shown else "")


def _keyword(item: tuple[str, object]) -> str:
    return f"{item[0]}={item[1]:g}" if isinstance(item[1], float) else f"{item[0]}={item[1]}"


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_IN_A_LINE
    return ", ".join(names[:_NAMES_IN_A_LINE]) + f" and {more} more" * (more > 0)
