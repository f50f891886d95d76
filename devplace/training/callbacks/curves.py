"""A picture of a run's curves, as SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from devplace.tensors import Array

Series = tuple[Sequence[float], Sequence[float]]
"""Steps, and the value at each."""

_PANELS = {"loss": ("loss", "eval_loss"), "validation accuracy": ("eval_accuracy",), "learning rate": ("lr",)}
_WIDTH, _PANEL_HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 230, 70, 24, 34, 36
_TRAINING_COLOUR, _VALIDATION_COLOUR = "#1f6fb2", "#d9731a"
_MOST_POINTS = 600


def draw_curves(series: Mapping[str, Series]) -> str:
    """One panel for each of the loss, the validation accuracy and the learning rate that `series` has."""
    panels = {title: found for title, keys in _PANELS.items() if (found := {k: series[k] for k in keys if k in series})}
    last_step = max((steps[-1] for steps, _ in series.values()), default=1)
    height = _PANEL_HEIGHT * max(len(panels), 1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="sans-serif" font-size="12" fill="#333">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for row, (title, curves) in enumerate(panels.items()):
        parts += [f'<g transform="translate(0 {row * _PANEL_HEIGHT})">', *_panel(title, curves, last_step), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(title: str, curves: Mapping[str, Series], last_step: float) -> Iterator[str]:
    points = {key: (_thin(steps), _thin(values)) for key, (steps, values) in curves.items()}
    every_value = np.concatenate([values for _, values in points.values()])
    ticks = _ticks(every_value.min(), every_value.max())
    right, bottom = _WIDTH - _RIGHT, _PANEL_HEIGHT - _BOTTOM

    def x(step: float) -> str:
        return f"{_LEFT + step / last_step * (right - _LEFT):.1f}"

    def y(value: float) -> str:
        return f"{bottom - (value - ticks[0]) / (ticks[-1] - ticks[0]) * (bottom - _TOP):.1f}"

    yield f'<text x="{_LEFT}" y="20" font-size="14" font-weight="bold">{title}</text>'
    for tick in ticks:
        yield f'<path d="M{_LEFT} {y(tick)}H{right}" stroke="#e2e2e2"/>'
        yield f'<text x="{_LEFT - 8}" y="{y(tick)}" dy="4" text-anchor="end">{tick:.6g}</text>'
    for tick in _ticks(0, max(last_step, 5)):
        if tick <= last_step:
            yield f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick:,.0f}</text>'
    yield f'<text x="{right}" y="{bottom + 31}" text-anchor="end">step</text>'
    for place, (key, (steps, values)) in enumerate(points.items()):
        colour, name = (_VALIDATION_COLOUR, "validation") if key.startswith("eval_") else (_TRAINING_COLOUR, "training")
        path = " ".join(f"{x(step)},{y(value)}" for step, value in zip(steps, values, strict=True))
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        yield f'<circle cx="{x(steps[-1])}" cy="{y(values[-1])}" r="2.5" fill="{colour}"/>'
        if len(points) > 1:
            yield f'<text x="{right - 70 * place}" y="20" text-anchor="end" fill="{colour}">{name}</text>'


def _thin(values: Sequence[float]) -> Array:
    """The means of runs of neighbours, so that a long run makes a small picture."""
    pieces = np.array_split(np.asarray(values, np.float64), min(len(values), _MOST_POINTS))
    return np.array([piece.mean() for piece in pieces])


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers that enclose the range."""
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-30):
        low, high = min(low, 0), max(high, 0) or 1
    magnitude = 10.0 ** math.floor(math.log10((high - low) / 5))
    unit = next(multiple * magnitude for multiple in (1, 2, 5, 10) if multiple * magnitude * 5.001 >= high - low)
    return [count * unit for count in range(math.floor(low / unit), math.ceil(high / unit) + 1)]
