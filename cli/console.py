"""Printing. Results go to standard output, the rest to standard error. Names from files stay plain text."""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """`text` with the characters that a terminal would obey spelt out."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(text: object = "") -> None:
    """Print a result."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def note(text: object) -> None:
    """Print progress or advice."""
    write_progress(f"{printable(text)}\n")


def can_draw() -> bool:
    """Whether a progress bar may be drawn. Ranks that `--ranks` starts write to a pipe that ends at the terminal."""
    is_terminal = sys.stderr.isatty() or os.environ.get("TTY_COMPATIBLE") == "1"
    return is_terminal and os.environ.get("TERM") != "dumb"


def write_progress(text: str) -> None:
    """Write to standard error as it is. The work goes on if nobody reads that any more."""
    try:
        sys.stderr.write(text)
        sys.stderr.flush()
    except OSError:
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Send the rest of a broken stream nowhere. Python would otherwise fail again as it flushes at exit."""
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


def open_closed_streams() -> None:
    """After `2>&-`, a result file would get the number 2, and with it whatever a library prints."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            # The lowest free number is this stream's.
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w" if number else "r", errors="replace"))


def warn(text: str) -> None:
    note(f"warning: {text}")


def fail(text: str) -> None:
    note(f"error: {text}")


def say_json(report: object) -> None:
    """JSON has no NaN or infinity, so they become null."""
    plain = json.loads(json.dumps(report, default=str), parse_constant=lambda _: None)
    print(json.dumps(plain, indent=2))


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, one line to a row and never cut, so that grep and awk work on them."""
    lines = [list(header), *([printable(cell).replace("\n", "\\n") for cell in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    for line in lines:
        say("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5 or unit == "GB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"
