"""An LSTM, a GRU or an RNN with sequence lengths, as one with none. OpenCV and OpenVINO may pass over them."""

import numpy as np

from devplace.graph import Value
from devplace.lowering.forms import Lowered, NoFormError, Site

_SATURATING = 1e4
_LENGTHS = 4


def without_lengths(site: Site, x: Value, *rest: Value | None) -> Lowered:
    lengths = site.inputs[_LENGTHS] if len(site.inputs) > _LENGTHS else None
    if lengths is None:
        return None
    if site.attributes.keys() & {"activations", "clip"} or site.attributes.get("layout"):
        raise NoFormError(f"it may pass over the lengths of such an {site.op_type}")
    g, direction = site.g, site.attributes.get("direction", "forward")
    steps, ends = g.range(x.dim(0)).with_rank(3), lengths.cast(np.int64).unsqueeze(1)
    backwards = g.where(steps < ends, ends - 1 - steps, steps)

    def one_way(way: int, is_reversed: bool) -> list[Value]:
        def ordered(rows: Value) -> Value:
            return g.op("GatherElements", rows, backwards.expand(rows.dims)) if is_reversed else rows

        w, r, biases, _, *states = (given if given is None else given.slice(0, way, way + 1) for given in rest)
        assert w is not None
        inputs = [ordered(x), w]
        if site.op_type == "LSTM":
            # One more input shuts the gates after an end, so that the memory stays.
            gates = np.repeat(np.array([-_SATURATING, 0, _SATURATING, 0], x.dtype), site.attributes["hidden_size"])
            inputs = [g.concat([inputs[0], (steps >= ends).cast(x.dtype)], 2), g.concat([w, gates[None, :, None]], 2)]
        y, *final = site.again(*inputs, r, biases, None, *states, direction=None)
        y = g.where(steps < ends, y.squeeze(1), 0)
        return [ordered(y).unsqueeze(1), g.where(steps.equal(ends - 1), y, 0).sum([0], keepdims=True), *final[1:]]

    ways = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    results = zip(*(one_way(way, is_reversed) for way, is_reversed in enumerate(ways)), strict=True)
    return [g.concat(parts, 0 if place else 1) for place, parts in enumerate(results)]
