"""`--profile`: one timeline for all the ranks of a command, and a table of where the time went."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .console import say, say_table

if TYPE_CHECKING:
    from devplace.distributed import Communicator

ProfileOption = Annotated[
    Path | None,
    typer.Option(
        "--profile", metavar="TRACE.json", help="Write a timeline for Perfetto, and show where the time went."
    ),
]

_TABLE_ROWS = 12


@contextlib.contextmanager
def profiled(path: Path | None, communicator: "Communicator") -> Iterator[list[dict[str, Any]]]:
    """Record the block on every rank. Rank 0 then writes `path`, and fills the list with totals for `say_totals`."""
    totals: list[dict[str, Any]] = []
    if path is None:
        yield totals
        return
    from devplace import tracing
    from devplace.files import atomic_write, scratch_beside

    if communicator.rank == 0:
        scratch_beside(path).close()  # A place that cannot be written fails now, and not after hours of work.
    with tracing.record(communicator.rank) as trace:
        yield totals
    others = communicator.allgather(trace.events if communicator.rank else [])
    if communicator.rank == 0:
        for events in others:
            trace.merge(events)
        with atomic_write(path) as file:
            file.write(trace.to_json())
        totals += [total._asdict() for total in trace.totals()]


def say_totals(totals: Sequence[dict[str, Any]]) -> None:
    whole = sum(total["seconds"] for total in totals)
    if whole:
        say()
        say_table(
            ("WHERE THE TIME WENT", "KIND", "CALLS", "MS", "SHARE"),
            (
                (name, category, calls, f"{seconds * 1000:.1f}", f"{seconds / whole:.0%}")
                for category, name, calls, seconds in map(dict.values, totals[:_TABLE_ROWS])
            ),
        )
