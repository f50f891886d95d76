"""Placement takes time in proportion to the net: 100,000 operators against ten times the time of 10,000."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Row, Settings, interleave, seconds
from devplace.net import Model, Net, Op
from devplace.placement import place

SMALL, GROWTH = 10_000, 10


def residual_net(operators: int) -> Model:
    """Blocks of five operators with a weight, an in-place write, a skip connection and a step on the CPU."""
    ops: list[Op] = []
    init: list[Op] = []
    blob = "data"
    for block in range(operators // 5):
        init.append(Op.make("GivenTensorFill", (), f"w{block}", shape=[1, 1, 1, 1], values=[0.5]))
        ops += [
            Op.make("Conv", (blob, f"w{block}"), f"conv{block}", kernel=1),
            Op.make("Relu", f"conv{block}", f"conv{block}"),
            Op.make("Softsign", f"conv{block}", f"host{block}"),
            Op.make("Sigmoid", f"host{block}", f"gate{block}"),
            Op.make("Sum", (blob, f"gate{block}"), f"sum{block}"),
        ]
        blob = f"sum{block}"
    return Model(Net(tuple(ops), "residual", external_outputs=(blob,)), Net(tuple(init)))


def rows(settings: Settings) -> Iterator[Row]:
    # The minimum cut grows faster than the net, so it gets smaller ones.
    for work, minimize_copies, small in (
        ("Place", False, SMALL),
        ("Place, with the least copying,", True, SMALL // 20),
    ):
        models = {"small": residual_net(small), "large": residual_net(small * GROWTH)}
        run = partial(place, device="cuda:0", fallback=["Softsign"], minimize_copies=minimize_copies)
        run(residual_net(5))  # Reads the kernel tables and imports the solver.
        contenders = {size: partial(seconds, partial(run, model)) for size, model in models.items()}
        times = interleave(contenders, settings.repeats)
        peer = f"{GROWTH} times the time of {small:,}"
        scaled = [GROWTH * time for time in times["small"]]
        yield Row(
            f"{work} {small * GROWTH:,} operators",
            peer,
            "s",
            times["large"],
            scaled,
        )
