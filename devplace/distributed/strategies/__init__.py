"""The strategies, by name."""

import inspect
import typing
from collections.abc import Mapping

from devplace.distributed.strategies.allreduce import Allreduce
from devplace.distributed.strategies.batched_server import BatchedServer
from devplace.distributed.strategies.local_sgd import LocalSgd
from devplace.distributed.strategies.neighbors import Neighbors
from devplace.distributed.strategies.parameter_server import ParameterServer
from devplace.distributed.strategy import Strategy
from devplace.errors import PluginError, UsageError, suggestion
from devplace.registry import Registry

STRATEGIES: Registry[type[Strategy]] = Registry("strategy", "devplace.strategies")
STRATEGIES.add("allreduce", Allreduce)
STRATEGIES.add("parameter-server", ParameterServer)
STRATEGIES.add("neighbors", Neighbors)
STRATEGIES.add("local-sgd", LocalSgd)
STRATEGIES.add("batched-server", BatchedServer)

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def create_strategy(reference: str = "allreduce", options: Mapping[str, object] | None = None) -> Strategy:
    """Make a strategy.

    Args:
        reference: Its name, or `module:Class`.
        options: Its options. Those given as text take the type that it declares.

    Returns:
        The strategy, not yet started.

    Raises:
        PluginError: There is no such strategy.
        UsageError: An option is unknown, missing or of the wrong type.
    """
    kind = STRATEGIES.resolve(reference)
    if not (isinstance(kind, type) and issubclass(kind, Strategy)):
        raise PluginError(f"{reference} is not a strategy. Derive it from devplace.distributed.Strategy.")
    if inspect.isabstract(kind):
        raise PluginError(f"the strategy {reference} is incomplete. Give it an `exchange` method.")
    declared = inspect.signature(kind, eval_str=True).parameters
    arguments = {}
    for given, value in (options or {}).items():
        name = given.replace("-", "_")
        if name not in declared:
            hint = suggestion(name, declared) or f" It takes: {', '.join(declared) or 'none'}."
            raise UsageError(f"the strategy {reference} has no option {given!r}.{hint}")
        arguments[name] = _parse(value, declared[name], reference) if isinstance(value, str) else value
    for name, option in declared.items():
        variadic = option.kind in (option.VAR_KEYWORD, option.VAR_POSITIONAL)
        if name not in arguments and option.default is option.empty and not variadic:
            raise UsageError(f"the strategy {reference} needs the option {name!r}. Give it a value.")
    return kind(**arguments)


def _parse(text: str, option: inspect.Parameter, reference: str) -> object:
    declared = type(option.default) if option.annotation is option.empty else option.annotation
    kinds = typing.get_args(declared) or (declared,)
    for kind in (bool, int, float):
        if kind in kinds:
            try:
                return _BOOLEANS[text.lower()] if kind is bool else kind(text)
            except (KeyError, ValueError):
                raise UsageError(
                    f"the option {option.name} of {reference} is {text!r}. Give it a value of type {kind.__name__}."
                ) from None
    return text
