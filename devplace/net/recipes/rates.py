"""The policies of Caffe2's LearningRate operator. Each gives the factor on `base_lr` at an iteration."""

import inspect
import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

Policy = Callable[[int], float]


def policy_of(arguments: Mapping[str, Any]) -> Policy:
    """Raises ValueError if there is no such policy, or its arguments are wrong."""
    name = arguments.get("policy")
    if name == "composite":
        return _composite(arguments)
    if not isinstance(name, str) or name not in _POLICIES:
        raise ValueError(f"its policy, {name!r}, is not one of Caffe2's")
    return partial(_POLICIES[name], **keywords_for(_POLICIES[name], arguments))


def keywords_for(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that `function` takes, which are all numbers. Like Caffe2, it ignores the others."""
    keywords = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY and (name in arguments or parameter.default is parameter.empty):
            if not isinstance(arguments.get(name), int | float):
                raise ValueError(f"it needs a number as {name!r}")
            keywords[name] = arguments[name]
    return keywords


def _composite(arguments: Mapping[str, Any]) -> Policy:
    lengths = arguments.get("sub_policy_num_iters")
    if not isinstance(lengths, list) or not lengths or not all(isinstance(n, int) and n > 0 for n in lengths):
        raise ValueError("it needs positive 'sub_policy_num_iters'")
    parts = []
    for prefix in (f"sub_policy_{index}_" for index in range(len(lengths))):
        own = {name.removeprefix(prefix): value for name, value in arguments.items() if name.startswith(prefix)}
        parts.append((policy_of(own | {"base_lr": arguments["base_lr"]}), float(own.get("lr_scale", 1))))
    later_starts = list(accumulate(lengths[:-1], initial=1))[1:]

    def factor(i: int) -> float:
        policy, scale = parts[bisect_right(later_starts, i)]
        return policy(i) * scale

    return factor


def _fixed(i: int) -> float:
    return 1


def _step(i: int, *, stepsize: int, gamma: float) -> float:
    return gamma ** (i // stepsize)


def _exp(i: int, *, gamma: float) -> float:
    return gamma**i


def _inv(i: int, *, gamma: float = 0, power: float = 0) -> float:
    return math.pow(1 + gamma * i, -power)


def _poly(i: int, *, max_iter: int, power: float = 0) -> float:
    if i > max_iter and power % 1:
        raise ValueError(f"iteration {i} is past its max_iter of {max_iter}, where the rate is not a number")
    return math.pow(1 - i / max_iter, power)


def _alter(i: int, *, active_period: int, inactive_period: int, active_first: int = 1) -> float:
    is_early = i % (active_period + inactive_period) < (active_period if active_first else inactive_period)
    return is_early == bool(active_first)


def _gate(i: int, *, multiplier_1: float = 1, multiplier_2: float = 1, num_iter: int = 0) -> float:
    return multiplier_1 if i < num_iter else multiplier_2


def _linear_warmup(i: int, *, start_multiplier: float = 0, num_iter: int = 0) -> float:
    return start_multiplier + (1 - start_multiplier) * i / num_iter if i < num_iter else 1


def _constant_warmup(i: int, *, multiplier: float = 0.5, num_iter: int = 0) -> float:
    return multiplier if i < num_iter else 1


def _piece_warmup(i: int, *, m1: float = 0.5, n1: int = 0, m2: float = 0.5, n2: int = 0, m3: float = 0.5) -> float:
    return m1 if i < n1 else m2 if i < n2 else m3


def _hill(
    i: int,
    *,
    num_iter: int = 0,
    start_multiplier: float = 0,
    gamma: float = 0,
    power: float = 0,
    end_multiplier: float = 0,
) -> float:
    if i < num_iter:
        return _linear_warmup(i, start_multiplier=start_multiplier, num_iter=num_iter)
    return max(end_multiplier, _inv(i - num_iter, gamma=gamma, power=power))


def _slope(i: int, *, num_iter_1: int = 0, multiplier_1: float = 0, num_iter_2: int, multiplier_2: float = 0) -> float:
    if i < num_iter_1:
        return multiplier_1
    progress = (i - num_iter_1) / (num_iter_2 - num_iter_1)
    return max(multiplier_2, multiplier_1 + progress * (multiplier_2 - multiplier_1))


def _cyclical(i: int, *, base_lr: float, stepsize: int, max_lr: float = 0.005, decay: float = 1) -> float:
    cycle, place = divmod(i, 2 * stepsize)
    return 1 + (abs(max_lr / base_lr) - 1) * (1 - abs(place / stepsize - 1)) * decay**cycle


def _cosine(
    i: int, *, min_lr: float = 0.1, max_lr: float = 0.5, period: int = 50, t_mult: float = 1, lr_shrink: float = 0.99
) -> float:
    restarts, place, length = i // period, float(i % period), float(period)
    if t_mult != 1:
        restarts = math.floor(math.log(1 - i / period * (1 - t_mult)) / math.log(t_mult))
        place, length = i - (1 - t_mult**restarts) / (1 - t_mult) * period, t_mult**restarts * period
    return lr_shrink**restarts * (min_lr + (max_lr - min_lr) * (1 + math.cos(math.pi * place / length)) / 2)


def _constant_then_linear(
    i: int,
    *,
    start_warmup_multiplier: float = 0.1,
    constant_warmup_num_iter: int = 10**7,
    linear_warmup_num_iter: int = 10**7,
) -> float:
    return _after_warmup(i, start_warmup_multiplier, constant_warmup_num_iter, linear_warmup_num_iter, _fixed)


def _after_warmup(i: int, start: float, constant: int, linear: int, later: Policy) -> float:
    if i >= constant + linear:
        return later(i - constant - linear)
    return start if i < constant else _linear_warmup(i - constant, start_multiplier=start, num_iter=linear)


def _composite_cyclical(
    i: int,
    *,
    base_lr: float,
    start_warmup_multiplier: float = 0.1,
    constant_warmup_num_iter: int = 10**7,
    linear_warmup_num_iter: int = 10**7,
    cyclical_max_lr: float = 0.05,
    cyclical_step_size: int = 10**6,
    cyclical_decay: float = 1,
) -> float:
    later = partial(
        _cyclical, base_lr=base_lr, stepsize=cyclical_step_size, max_lr=cyclical_max_lr, decay=cyclical_decay
    )
    return _after_warmup(i, start_warmup_multiplier, constant_warmup_num_iter, linear_warmup_num_iter, later)


def _composite_cosine(
    i: int,
    *,
    start_warmup_multiplier: float = 0.1,
    constant_warmup_num_iter: int = 10**7,
    linear_warmup_num_iter: int = 10**7,
    cosine_min_lr: float = 0.1,
    cosine_max_lr: float = 0.5,
    cosine_period: int = 50,
    cosine_t_mult: float = 1,
    cosine_lr_shrink: float = 0.99,
) -> float:
    limits = partial(_cosine, min_lr=cosine_min_lr, max_lr=cosine_max_lr)
    later = partial(limits, period=cosine_period, t_mult=cosine_t_mult, lr_shrink=cosine_lr_shrink)
    return _after_warmup(i, start_warmup_multiplier, constant_warmup_num_iter, linear_warmup_num_iter, later)


_POLICIES: dict[str, Callable[..., float]] = {
    "alter": _alter,
    "compositeCosine": _composite_cosine,
    "compositeCyclical": _composite_cyclical,
    "constantThenLinearWarmup": _constant_then_linear,
    "constantWarmup": _constant_warmup,
    "cosine": _cosine,
    "cyclical": _cyclical,
    "exp": _exp,
    "fixed": _fixed,
    "gate": _gate,
    "hill": _hill,
    "inv": _inv,
    "linearWarmup": _linear_warmup,
    "pieceWarmup": _piece_warmup,
    "poly": _poly,
    "slope": _slope,
    "step": _step,
}
