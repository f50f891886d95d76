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
    """The library's `profiled`, with the totals as `say_totals` and JSON take them."""
    from devplace import distributed

    rows: list[dict[str, Any]] = []
    with distributed.profiled(path, communicator) as totals:
        yield rows
    rows += [total._asdict() for total in totals]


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
