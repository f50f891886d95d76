"""A picture of a placed net, as an SVG that stands alone.

Operators are listed in running order, in columns like a newspaper's, so the text keeps its size however long the net.
Each column has a lane for the CPU and one for the device, and a copy spans both.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from html import escape
from typing import NamedTuple

from devplace.devices import CPU
from devplace.placement.explanation import Explanation, PlacedOp

_ROW, _BOX_HEIGHT = 27, 20
_BOX_WIDTH, _LANE_SHIFT = 250, 56
_NUMBERS, _ARCS = 34, 62
_COLUMN = _NUMBERS + _BOX_WIDTH + _LANE_SHIFT + _ARCS
_MARGIN, _HEADER, _LINE = 20, 84, 17
_LEAST_ROWS = 14
_CHARACTER = 6.7
_HOST, _COPY, _BOUNDARY = ("#e4e7eb", "#616e7c"), ("#ffd9a0", "#c25e00"), ("#ffffff", "#9aa5b1")
_DEVICES = (("#bfe0ff", "#1464a5"), ("#c4ecd5", "#1b7f4b"), ("#e3d2f7", "#6b3fa0"), ("#f9d0dd", "#a82a56"))
_NOT_FOR_XML = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class _Box(NamedTuple):
    kind: str
    label: str
    colours: tuple[str, str]
    lanes: tuple[int, int]
    """The leftmost and the rightmost that it covers."""
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    note: str = ""
    """Shown when the pointer rests on the box."""


def draw(explanation: Explanation, format_bytes: Callable[[int], str] = "{:,} B".format) -> str:
    """Draw a placed model, with a box for each operator in its device's colour.

    Args:
        explanation: What `explain` gave.
        format_bytes: Turns the size of a copy into text.

    Returns:
        The text of an SVG file that stands alone.
    """
    counts = explanation.operators_by_device
    others = [device for device in counts if device != CPU]
    colours = {CPU: _HOST} | {device: _DEVICES[index % len(_DEVICES)] for index, device in enumerate(others)}
    boxes = [
        *(_Box("input", blob, _BOUNDARY, (0, 0), writes=(blob,)) for blob in explanation.inputs),
        *(_box(step, colours.get(step.device, _HOST), format_bytes) for step in explanation.steps),
        *(_Box("output", blob, _BOUNDARY, (0, 0), reads=(blob,)) for blob in explanation.outputs),
    ]
    # About three units wide to two high.
    columns = max(1, min(round(math.sqrt(1.5 * len(boxes) * _ROW / _COLUMN)), math.ceil(len(boxes) / _LEAST_ROWS)))
    rows = max(1, math.ceil(len(boxes) / columns))
    legend = [(f"{count:,} on {device}", colours[device]) for device, count in counts.items()]
    legend.append((f"{len(explanation.copies):,} copies", _COPY))
    reasons = Counter((step.op.type, step.reason) for step in explanation.fallbacks)
    notes = [f"{count} x {op_type} on the CPU: {reason}" for (op_type, reason), count in reasons.items()]
    width = 2 * _MARGIN + max(columns, 2) * _COLUMN
    bottom = _HEADER + rows * _ROW + _LINE
    height = bottom + len(notes) * _LINE + _MARGIN // 2
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="11" fill="#1f2933">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        _text(_MARGIN, 30, _fitted(explanation.name, 80), 'font-size="16" font-weight="bold"'),
        *_legend(legend),
        *_edges(boxes, rows),
        *(_draw_box(box, index, rows) for index, box in enumerate(boxes)),
        *(_text(_MARGIN, bottom + index * _LINE, _fitted(note, 120)) for index, note in enumerate(notes)),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _box(step: PlacedOp, colours: tuple[str, str], format_bytes: Callable[[int], str]) -> _Box:
    op, nesting = step.op, "\u2502 " * step.depth
    # What a nested net reads and writes is drawn at its own operators.
    reads, writes = (op.inputs[:1], ()) if op.type in ("If", "While", "Do") else (op.inputs, op.outputs)
    if copy := step.transfer:
        note = f"{op.type} of {step.label}: {copy.spec or 'unknown shape'}"
        label = step.label if copy.bytes is None else f"{step.label} ({copy.size_text(format_bytes)})"
        return _Box(f"{nesting}copy to {copy.destination}", label, _COPY, (0, 1), reads, writes, note)
    lane = int(step.device != CPU)
    note = f"{op} on {step.device}" + (f": {step.reason}" if step.reason else "")
    return _Box(nesting + op.type, step.label, colours, (lane, lane), reads, writes, note)


def _corner(index: int, rows: int) -> tuple[int, int]:
    """The top left of a row's first lane."""
    return _MARGIN + _NUMBERS + index // rows * _COLUMN, _HEADER + index % rows * _ROW


def _draw_box(box: _Box, index: int, rows: int) -> str:
    left, top = _corner(index, rows)
    x, width = left + box.lanes[0] * _LANE_SHIFT, _BOX_WIDTH + (box.lanes[1] - box.lanes[0]) * _LANE_SHIFT
    room = int((width - 14) / _CHARACTER)
    kind = _fitted(box.kind, room)
    label = _fitted(box.label, room - len(kind) - 1)
    radius = 10 if box.colours in (_COPY, _BOUNDARY) else 2
    return (
        f"<g><title>{_plain(box.note or box.label)}</title>"
        f'<rect x="{x}" y="{top}" width="{width}" height="{_BOX_HEIGHT}" rx="{radius}" '
        f'fill="{box.colours[0]}" stroke="{box.colours[1]}"/>'
        + _text(left - 5, top + 14, str(index), 'text-anchor="end" font-size="9" fill="#7b8794"')
        + _text(x + 7, top + 14, kind, 'font-weight="bold"')
        + _text(x + width - 7, top + 14, label, 'text-anchor="end"')
        + "</g>"
    )


def _edges(boxes: list[_Box], rows: int) -> Iterator[str]:
    """A stub joins neighbours, an arc joins rows of one column, and a row number points into another column."""
    writers: dict[str, int] = {}
    pointers = []
    for index, box in enumerate(boxes):
        left, top = _corner(index, rows)
        edge, middle = left + _BOX_WIDTH + _LANE_SHIFT, _BOX_HEIGHT // 2
        sources = sorted({writers[blob] for blob in box.reads if blob in writers})
        for source in (source for source in sources if source // rows == index // rows):
            start = _corner(source, rows)[1]
            if source == index - 1:
                path = f"M{left + (_BOX_WIDTH + _LANE_SHIFT) // 2} {start + _BOX_HEIGHT}V{top}"
            else:
                bulge = edge + min(_ARCS, 10 + 9 * math.sqrt(index - source))
                ends = [left + _BOX_WIDTH + end.lanes[1] * _LANE_SHIFT for end in (boxes[source], box)]
                y0, y1 = start + middle + 3, top + middle - 3
                path = f"M{ends[0]} {y0}H{edge}C{bulge:.0f} {y0} {bulge:.0f} {y1} {edge} {y1}H{ends[1]}"
            yield f'<path d="{path}" fill="none" stroke="#52606d" stroke-opacity="0.7"/>'
        if far := [str(source) for source in sources if source // rows != index // rows]:
            x = left + _BOX_WIDTH + box.lanes[1] * _LANE_SHIFT + 3
            listed = ",".join(far[:2]) + "\u2026" * (len(far) > 2)
            pointers.append(_text(x, top + 13, f"\u2190{listed}"))
        writers.update(dict.fromkeys(box.writes, index))
    yield '<g font-size="9" fill="#52606d" stroke="#fff" stroke-width="5" paint-order="stroke">'
    yield from pointers
    yield "</g>"


def _legend(entries: list[tuple[str, tuple[str, str]]]) -> Iterator[str]:
    x = _MARGIN
    for text, (fill, stroke) in entries:
        yield f'<rect x="{x}" y="46" width="22" height="14" rx="2" fill="{fill}" stroke="{stroke}"/>'
        yield _text(x + 28, 57, text)
        x += 48 + round(len(text) * _CHARACTER)


def _text(x: int, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{_plain(text)}</text>'


def _fitted(text: str, room: int) -> str:
    """Names differ at their ends, so the middle gives way."""
    if len(text) <= room:
        return text
    return f"{text[: room // 2]}\u2026{text[len(text) - (room - 1) // 2 :]}" if room > 2 else ""


def _plain(text: str) -> str:
    return escape(_NOT_FOR_XML.sub("\ufffd", text))
