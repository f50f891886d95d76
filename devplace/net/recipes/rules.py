"""What each operator of an update computes, in NumPy. Its arguments are keywords, with Caffe2's defaults."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from devplace.kernels import updates
from devplace.net.recipes.rows import Occurrences, put_rows, sum_rows
from devplace.tensors import Array

_Function = TypeVar("_Function", bound=Callable[..., Any])
_VALUES_WORTH_A_ROUND = 1500


class NumpyRule(NamedTuple):
    function: Callable[..., Any]
    changes: tuple[int, ...]
    """The inputs that it changes in place, which are then its outputs. Without any, it returns new arrays."""
    results: int

    def place(self, name: str) -> int | None:
        """Of the input that the function calls so. Those named `lr`, `ids` and `values` mean the same everywhere."""
        names = list(inspect.signature(self.function).parameters)
        return names.index(name) if name in names else None


RULES: dict[str, NumpyRule] = {}


def rule(*types: str, changes: str = "", results: int = 1) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        places = tuple(map(list(inspect.signature(function).parameters).index, changes.split()))
        RULES.update(dict.fromkeys(types, NumpyRule(function, places, len(places) or results)))
        return function

    return register


@rule("Iter", "AtomicIter", changes="iteration")
def count(iteration: Array) -> None:
    iteration += 1


@rule("WeightedSum", changes="w")
def weighted_sum(w: Array, weight: Array, *terms: Array) -> None:
    if weight.item() != 1:
        w *= weight.item()
    for x, factor in zip(terms[::2], terms[1::2], strict=True):
        w += x.reshape(w.shape) * factor.item()


@rule("MomentumSGD", changes="g m")
def momentum_sgd(g: Array, m: Array, lr: Array, *, momentum: float = 0, nesterov: int = 0) -> None:
    g *= lr.item()
    m *= momentum
    m += g
    if nesterov:
        g += momentum * m
    else:
        g[...] = m


@rule("MomentumSGDUpdate", changes="g m w")
def momentum_sgd_update(g: Array, m: Array, lr: Array, w: Array, *, momentum: float = 0, nesterov: int = 0) -> None:
    momentum_sgd(g, m, lr, momentum=momentum, nesterov=nesterov)
    w -= g


@rule("Adagrad", changes="w h")
def adagrad(
    w: Array, h: Array, g: Array, lr: Array, *, epsilon: float = 1e-5, decay: float = 1, weight_decay: float = 0
) -> None:
    g = g + weight_decay * w if weight_decay else g
    if decay != 1:
        h *= decay
    h += _squares(g, h)
    _descend(w, g, h, lr.item(), epsilon)


@rule("Adam", changes="w m v")
def adam(
    w: Array,
    m: Array,
    v: Array,
    g: Array,
    lr: Array,
    iteration: Array,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-5,
) -> None:
    _moments(m, v, g, beta1, beta2)
    t = iteration.item() + 1
    _descend(w, m, v, lr.item() * math.sqrt(1 - beta2**t) / (1 - beta1**t), epsilon)


@rule("DecayAdagrad", changes="w m v")
def decay_adagrad(
    w: Array,
    m: Array,
    v: Array,
    g: Array,
    lr: Array,
    iteration: Array,
    *,
    beta1: float = 0.9,
    epsilon: float = 1e-5,
    weight_decay: float = 0,
    bias_correction_first: int = 1,
) -> None:
    m += (1 - beta1) * (g - m)
    v += g * g
    w *= 1 + lr.item() * weight_decay
    _descend(w, m, v, lr.item() / (1 - beta1 ** (iteration.item() + 1) if bias_correction_first else 1), epsilon)


@rule("RmsProp", changes="g squares m")
def rms_prop(
    g: Array, squares: Array, m: Array, scale: Array, *, decay: float = 0.9, momentum: float = 0, epsilon: float = 1e-5
) -> None:
    squares += (1 - decay) * (g * g - squares)
    m *= momentum
    m += scale.item() * g / np.sqrt(epsilon + squares)
    g[...] = m


@rule("Adadelta", changes="w h d")
def adadelta(w: Array, h: Array, d: Array, g: Array, lr: Array, *, epsilon: float = 1e-5, decay: float = 0.95) -> None:
    h += (1 - decay) * (g * g - h)
    delta = np.sqrt((d + epsilon) / (h + epsilon)) * g
    w += lr.item() * delta
    d += (1 - decay) * (delta * delta - d)


@rule("Wngrad", changes="w b")
def wngrad(w: Array, b: Array, g: Array, lr: Array, *, epsilon: float = 1e-5) -> None:
    w += lr.item() / (b.item() + epsilon) * g
    b += sum_of_squares(g) / (b + epsilon)


@rule("Ftrl", changes="w nz")
def ftrl(
    w: Array,
    nz: Array,
    g: Array,
    *,
    alpha: float = 0.005,
    beta: float = 1,
    lambda1: float = 1e-3,
    lambda2: float = 1e-3,
) -> None:
    n, z = nz[..., 0], nz[..., 1]
    z += g - (np.sqrt(n + g * g) - np.sqrt(n)) / alpha * w
    n += g * g
    w[...] = 0
    np.divide(lambda1 * np.sign(z) - z, (beta + np.sqrt(n)) / alpha + lambda2, out=w, where=np.abs(z) > lambda1)


@rule("WeightScale", changes="w")
def weight_scale(
    w: Array, iteration: Array, *, stepsize: int = 2**63 - 1, upper_bound_iter: int = 2**63 - 1, scale: float = 1
) -> None:
    if (t := iteration.item() + 1) % stepsize == 0 and t < upper_bound_iter:
        w *= scale


@rule("ScatterWeightedSum", changes="w")
def scatter_weighted_sum(w: Array, weight: Array, ids: Array, values: Array, lr: Array) -> None:
    if weight.item() != 1:
        Occurrences(ids).update(lambda _, rows: np.multiply(rows, weight.item(), out=rows), values, [w])
    distinct, sums = sum_rows(ids, values)
    put_rows(w, distinct, w.take(distinct, 0) + sums * lr.item())


@rule("SparseMomentumSGDUpdate", changes="values m w")
def sparse_momentum(
    values: Array, m: Array, lr: Array, w: Array, ids: Array, *, momentum: float = 0, nesterov: int = 0
) -> None:
    update = partial(momentum_sgd_update, momentum=momentum, nesterov=nesterov)
    Occurrences(ids).update(lambda g, w, m: update(g, m, lr, w), values, [w, m], keep=True)


@rule("SparseAdagrad", "RowWiseSparseAdagrad", changes="w h")
def sparse_adagrad(
    w: Array, h: Array, ids: Array, values: Array, lr: Array, *, epsilon: float = 1e-5, weight_decay: float = 0
) -> None:
    if updates.sparse_adagrad(w, h, ids, values, lr.item(), epsilon, weight_decay):
        return
    found, update = Occurrences(ids), partial(adagrad, epsilon=epsilon, weight_decay=weight_decay)
    if weight_decay or found.repeats.max(initial=0) <= 2 + values.size // _VALUES_WORTH_A_ROUND:
        found.update(lambda g, w, h: update(w, h, g, lr), values, [w, h])
        return
    # Without decay no step depends on the weights, so a frequent id can take all of its steps at once.
    g = values.reshape(ids.size, *w.shape[1:]).take(found.order, 0)
    squares, steps = np.maximum(found.running_sums(h.take(found.distinct, 0), _squares(g, h)), 0), np.zeros_like(g)
    _descend(steps, g, squares, lr.item(), epsilon)
    put_rows(h, found.distinct, squares[found.starts + found.repeats - 1])
    put_rows(w, found.distinct, w.take(found.distinct, 0) + np.add.reduceat(steps, found.starts))


@rule("SparseAdam", "RowWiseSparseAdam", changes="w m v")
def sparse_adam(
    w: Array,
    m: Array,
    v: Array,
    ids: Array,
    values: Array,
    lr: Array,
    iteration: Array,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-5,
    enableRAdam: int = 0,
) -> None:
    t, limit = iteration.item() + 1, 2 / (1 - beta2) - 1
    rho = limit - 2 * t * beta2**t / (1 - beta2**t)

    def update(g: Array, w: Array, m: Array, v: Array) -> None:
        if enableRAdam and rho < 5:
            _moments(m, v, g, beta1, beta2)
            w += lr.item() / (1 - beta1**t) * m
            return
        rectified = math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)) if enableRAdam else 1
        adam(w, m, v, g, lr * rectified, iteration, beta1=beta1, beta2=beta2, epsilon=epsilon)

    Occurrences(ids).update(update, values, [w, m, v])


@rule("SparseAdadelta", changes="w h d")
def sparse_adadelta(
    w: Array, h: Array, d: Array, ids: Array, values: Array, lr: Array, *, epsilon: float = 1e-5, decay: float = 0.95
) -> None:
    Occurrences(ids).update(
        lambda g, w, h, d: adadelta(w, h, d, g, lr, epsilon=epsilon, decay=decay), values, [w, h, d]
    )


@rule("SparseFtrl", changes="w nz")
def sparse_ftrl(
    w: Array,
    nz: Array,
    ids: Array,
    values: Array,
    *,
    alpha: float = 0.005,
    beta: float = 1,
    lambda1: float = 1e-3,
    lambda2: float = 1e-3,
) -> None:
    update = partial(ftrl, alpha=alpha, beta=beta, lambda1=lambda1, lambda2=lambda2)
    Occurrences(ids).update(lambda g, w, nz: update(w, nz, g), values, [w, nz])


@rule("Unique", results=2)
def unique(x: Array) -> Sequence[Array]:
    return np.unique(x.reshape(-1), return_inverse=True)


@rule("UnsortedSegmentSum")
def segment_sum(x: Array, segments: Array) -> Array:
    sums = np.zeros((segments.max(initial=-1) + 1, *x.shape[1:]), x.dtype)
    distinct, found = sum_rows(segments, x)
    sums[distinct] = found
    return sums


@rule("UnsortedSegmentMean")
def segment_mean(x: Array, segments: Array) -> Array:
    return np.divide(segment_sum(x, segments).T, np.maximum(np.bincount(segments), 1), dtype=x.dtype).T


@rule("Concat")
def concat(*parts: Array, axis: int = 1) -> Array:
    return np.concatenate(parts, axis)


@rule("Lars")
def lars(
    x: Array, g: Array, decay: Array, trust: Array, most: Array, *, offset: float = 0.5, lr_min: float = 0.02
) -> Array:
    norm, slope = np.sqrt(sum_of_squares(x)), np.sqrt(sum_of_squares(g))
    return np.fmax(np.fmin(trust / (slope / norm + decay + offset) if norm else 1, most), lr_min)


@rule("ClipTensorByScaling", changes="x")
def clip_by_scaling(x: Array, norm: Array, *, threshold: float) -> None:
    if norm.item() > threshold:
        x *= threshold / norm.item()


@rule("Clip", changes="x")
def clip(x: Array, *, min: float = -math.inf, max: float = math.inf) -> None:
    np.clip(x, min, max, out=x)


@rule("Scale", changes="x")
def scale(x: Array, *, scale: float = 1) -> None:
    x *= scale


@rule("SumSqrElements")
def sum_of_squares(x: Array, *, average: int = 0) -> Array:
    return total(x * x, average=average)


@rule("SumElements")
def total(x: Array, *, average: int = 0) -> Array:
    return np.asarray(x.sum() / (max(x.size, 1) if average else 1))


@rule("LpNorm")
def lp_norm(x: Array, *, p: int = 2, average: int = 0) -> Array:
    return total(np.abs(x) ** p, average=average).reshape(1)


@rule("Pow")
def power(x: Array, *, exponent: float) -> Array:
    return x**exponent


def _binary(function: np.ufunc) -> Callable[..., Array]:
    def apply(a: Array, b: Array, *, axis: int = -1) -> Array:
        is_aligned = axis >= 0 and b.size > 1
        result: Array = function(a, b.reshape(b.shape + (1,) * (a.ndim - axis - b.ndim)) if is_aligned else b)
        return result

    return apply


def _of_many(function: np.ufunc) -> Callable[..., Array]:
    return lambda first, *others: reduce(function, others, first.copy())


def _unary(function: np.ufunc) -> Callable[..., Array]:
    return lambda x: function(x)


for _wrap, _functions in (
    (_binary, {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}),
    (_of_many, {"Sum": np.add, "Max": np.maximum, "Min": np.minimum}),
    (_unary, {"Abs": np.abs, "Negative": np.negative, "Sign": np.sign, "Sqr": np.square, "Sqrt": np.sqrt}),
):
    for _type, _function in _functions.items():
        rule(_type)(_wrap(_function))


def _squares(g: Array, like: Array) -> Array:
    """Row-wise state has one mean for each row."""
    return g * g if like.ndim == g.ndim else (g * g).reshape(len(g), -1).mean(1)


def _moments(m: Array, v: Array, g: Array, beta1: float, beta2: float) -> None:
    m *= beta1
    m += (1 - beta1) * g
    v *= beta2
    v += (1 - beta2) * _squares(g, v)


def _descend(w: Array, direction: Array, squares: Array, rate: float, epsilon: float) -> None:
    root = np.sqrt(squares)
    root += epsilon
    step = direction / root.reshape(root.shape + (1,) * (w.ndim - root.ndim))
    step *= rate
    w += step
