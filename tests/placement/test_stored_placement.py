from pathlib import Path

import devplace
from devplace.placement import misplaced


def test_a_net_placed_by_version_1_is_valid_and_moves_back_under_its_own_names():
    placed = devplace.load(Path(__file__).parent / "placed_version_1")
    assert misplaced(placed, host_boundary=True) == []
    assert [(op.type, op.inputs, op.outputs) for op in devplace.place(placed, "cpu").net.ops] == [
        ("FC", ("x", "w", "b"), ("h",)),
        ("Relu", ("h",), ("h",)),
        ("Tanh", ("h",), ("y",)),
    ]
