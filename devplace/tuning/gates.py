"""Finding Gelu and SiLU, however an exporter has spelt them out.

Each chain of smooth operators on one value and on scalar constants is evaluated at a few points. Two such functions
that agree at all of them are the same.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from devplace.graph import Value
from devplace.tensors import Array
from devplace.tuning.kernel_nodes import suits_kernels
from devplace.tuning.sites import NodeSite, Successor

_POINTS = np.array([-40, -6.1, -3.3, -1.7, -0.83, -0.21, 0.013, 0.37, 1.1, 2.3, 4.7, 55, 1e4])


def _erf(x: Array) -> Array:
    return np.array([math.erf(each) for each in np.atleast_1d(x)])


def _gelu(x: Array, approximate: str = "none") -> Array:
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return np.asarray(x / 2 * (1 + (np.tanh(inner) if approximate == "tanh" else _erf(x / math.sqrt(2)))))


_SMOOTH: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Div": np.divide,
    "Erf": _erf,
    "Gelu": _gelu,
    "Mul": np.multiply,
    "Pow": np.power,
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "Tanh": np.tanh,
}
_BY_MODE = (_gelu(_POINTS), _gelu(_POINTS, "tanh"), _POINTS * _SMOOTH["Sigmoid"](_POINTS))


def gate(site: NodeSite, inputs: Sequence[Value | None], attributes: Mapping[str, Any]) -> Successor | None:
    """The kernel, if this node completes one of its functions."""
    if (found := _completed(site, inputs, attributes)) is None:
        return None
    x = site.laid_out(found[1], is_last := site.is_channels_last(found[1]))
    return Successor(site.kernel("Gate", [x], [x.shape], mode=found[0])[0], is_last)


def standard_gelu(site: NodeSite, *inputs: Value | None, **attributes: Any) -> Successor | None:
    """ONNX's own operator, if this node completes it. A GPU then runs one kernel, and keeps one tensor."""
    mode, x = _completed(site, inputs, attributes) or (None, None)
    if x is None or mode not in (0, 1) or site.node.op_type == "Gelu":
        return None
    return Successor(x.g.op("Gelu", x, approximate="tanh" if mode else "none"))


def _completed(
    site: NodeSite, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
) -> tuple[int, Value] | None:
    """Which of the functions this node completes, and of what."""
    if site.node.op_type not in _SMOOTH or not suits_kernels(site.y):
        return None
    known, roots, operands = site.findings.curves, set(), []
    for x in (x for x in inputs if x is not None):
        if x.constant is not None and x.constant.size == 1:
            operands.append(x.constant.astype(np.float64).ravel())
        else:
            root, samples = known.get(x.ir, (x, _POINTS))
            roots.add(root)
            operands.append(samples)
    if len(roots) != 1 or (root := roots.pop()).known_shape != site.y.shape or not suits_kernels(root):
        return None
    with np.errstate(all="ignore"):
        samples = _SMOOTH[site.node.op_type](*operands, **attributes)
    for mode, expected in enumerate(_BY_MODE):
        if np.allclose(samples, expected, rtol=2e-7, atol=2e-7):
            return mode, root
    known[site.y.ir] = root, samples
    return None
