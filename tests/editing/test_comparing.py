from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from devplace import Device, Model, Net
from devplace.editing import alignment, diff
from devplace.net.fills import fill_ops, quantized_fill
from tests.support.edited_nets import model_of, op


def differences(first, second, **options):
    return [str(difference) for difference in diff(first, second, **options)]


def test_structure_is_compared_operator_by_operator():
    first = model_of(op("Scale x > a", scale=2.0), "Relu a > b", "Exp b > c", outputs="c")
    second = model_of(op("Scale x > a", scale=3.0), "Add a z > b", "Exp b > d", outputs="d")
    assert differences(first, first) == []
    assert differences(first, second) == [
        "changed inputs: x -> x, z",
        "changed outputs: c -> d",
        "changed operator Scale (writes 'a'): scale 2.0 -> 3.0",
        "removed operator Relu (writes 'b')",
        "added operator Add (writes 'b')",
        "changed operator Exp (writes 'c'): outputs ['c'] -> ['d']",
    ]


def test_devices_and_nested_nets_count():
    first, second = (model_of(op("If go >", then_net=Net((op(f"{type} x > y"),)))) for type in ("Exp", "Log"))
    (found,) = differences(first, second)
    assert "in then_net, removed operator Exp" in found
    on_gpu = replace(first, net=replace(first.net, device_option=Device.parse("cuda:1").to_option()))
    assert differences(first, on_gpu) == ["changed operator If (writes nothing): device 'cpu' -> 'cuda:1'"]


def test_weights_are_compared_by_value():
    first = model_of(w=[1, 2, np.nan, np.inf], shaped=[1], broken=[1], gone=[1])
    second = model_of(w=[1.25, 2.5, np.nan, np.inf], shaped=[[1]], broken=[np.nan], new=np.array([1, 2]))
    assert differences(first, second) == [
        "changed weight 'w': 2 of 4 values differ, by up to 0.5",
        "changed weight 'shaped': float32[1] -> float32[1, 1]",
        "changed weight 'broken': 1 of 1 values differ, by up to inf",
        "removed weight 'gone': float32[1]",
        "added weight 'new': int64[2]",
    ]
    assert differences(first, second, tolerance=0.3)[0].startswith("changed weight 'w': 1 of 4")


def test_scales_and_computed_weights_count():
    def model(scale, value):
        fills = quantized_fill("q", np.ones(1, np.uint8), scale, 0), *fill_ops("w", np.array([value], "f"))
        return replace(model_of(), init=Net((*fills, op("Exp w > w"))))

    assert differences(model(0.5, 1), model(0.25, 2)) == [
        "changed weight 'q': scale and zero point (0.5, 0) -> (0.25, 0)",
        "changed init operator GivenTensorFill (writes 'w'): values [1.0] -> [2.0]",
    ]


def longest_common_length(first, second):
    row = [0] * (len(second) + 1)
    for item in first:
        above = row[:]
        for at, other in enumerate(second):
            row[at + 1] = above[at] + 1 if item == other else max(above[at + 1], row[at])
    return row[-1]


@pytest.mark.parametrize("seed", range(40))
def test_as_many_operators_are_paired_as_can_be(seed):
    random = np.random.default_rng(seed)
    first, second = (random.integers(4, size=random.integers(60)).tolist() for _ in range(2))
    pairs = list(alignment.matches(first, second))
    assert all(first[i] == second[j] for i, j in pairs)
    assert all(a < c and b < d for (a, b), (c, d) in pairwise(pairs))
    assert len(pairs) == longest_common_length(first, second)


def test_a_long_renamed_net_shows_just_what_was_inserted(monkeypatch):
    monkeypatch.setattr(alignment, "_WINDOW", 64)
    kinds = np.random.default_rng(0).choice(["Relu", "Tanh", "Exp"], 1000).tolist()
    longer = [kind for at, old in enumerate(kinds) for kind in ([old, "Exp"] if at % 10 == 0 else [old])]
    first, second = (
        Model(Net(tuple(op(f"{kind} {name}{at} > {name}{at + 1}") for at, kind in enumerate(each))))
        for name, each in (("a", kinds), ("b", longer))
    )
    changes = Counter(found.change for found in diff(first, second) if found.part == "operator")
    assert changes == {"changed": 1000, "added": 100}
