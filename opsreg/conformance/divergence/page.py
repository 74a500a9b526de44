"""A `Diff` as one self-contained HTML page."""

import math
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from opsreg.conformance.divergence.formats import (
    Section,
    conclusions,
    divergence_lines,
    drift_error,
    drift_sections,
    share,
)
from opsreg.conformance.divergence.results import Diff, Drift
from opsreg.conformance.reports.markup import page, tag

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 960, 380, 56, 24, 36, 44
_LOWEST_POWER = -17
_COLOURS = {
    "value": "#64748b",
    "output": "#2563eb",
    "the error grows most": "#d97706",
    "diverges": "#dc2626",
}


def as_html(result: Diff) -> str:
    *notes, verdict = conclusions(result)
    parts = [tag("p", note) for note in notes]
    parts += [tag("h2", "Relative error along the graph"), _figure(result)]
    for section in drift_sections(result):
        parts += _table(section)
    if result.divergences:
        parts.append(tag("h2", "Nodes that diverge"))
    for each in result.divergences:
        lines = (tag("p", line) for line in divergence_lines(each))
        parts.append(tag("section", *lines, class_="failure"))
    if rows := [(each.node, each.op, each.reason) for each in result.skipped]:
        parts += _table(Section("Skipped", ("Node", "Op", "Reason"), rows))
    return page("opsreg diff", verdict, result.passed, *parts)


def _table(section: Section) -> list[Element]:
    header = tag("tr", *(tag("th", column) for column in section.columns))
    rows = (tag("tr", *(tag("td", cell) for cell in row)) for row in section.rows)
    return [tag("h2", section.title), tag("table", tag("thead", header), *rows)]


class _Axes:
    """A logarithmic scale, with a row above it for what cannot be compared."""

    def __init__(self, result: Diff) -> None:
        powers = [math.log10(each.error) for each in result.drift if 0 < each.error < math.inf]
        self.top = max(math.ceil(max(powers, default=0)), _LOWEST_POWER + 1)
        self.bottom = max(min(math.floor(min(powers, default=0)), self.top - 2), _LOWEST_POWER)
        self.count = len(result.drift)

    def x(self, position: int) -> float:
        return round(_LEFT + (position + 0.5) / self.count * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(self, error: float) -> float:
        if error == math.inf:
            return _TOP / 2
        height = max(math.log10(error) - self.bottom, 0) / (self.top - self.bottom)
        return round(_HEIGHT - _BOTTOM - height * (_HEIGHT - _BOTTOM - _TOP), 1)

    def grid(self) -> Iterator[Element]:
        for error in (10.0**power for power in range(self.bottom, self.top + 1)):
            y = self.y(error)
            yield tag("path", d=f"M{_LEFT} {y}H{_WIDTH - _RIGHT}", stroke="#e2e8f0")
            yield _text(share(error), _LEFT - 6, y + 4, "end")
        for position in range(0, self.count, math.ceil(self.count / 10)):
            yield _text(str(position + 1), self.x(position), _HEIGHT - _BOTTOM + 18, "middle")
        yield _text("values, in the order they are computed", _WIDTH / 2, _HEIGHT - 6, "middle")


def _text(text: str, x: float, y: float, anchor: str, colour: str = "#475569") -> Element:
    return tag("text", text, x=x, y=y, fill=colour, **{"text-anchor": anchor})


def _figure(result: Diff) -> Element:
    points = [(position, each) for position, each in enumerate(result.drift) if each.error]
    if not points:
        return tag("p", "The two sides have the same values throughout.")
    axes, diverging = _Axes(result), {each.node for each in result.divergences}
    kinds = {each: "diverges" for each in result.drift if each.node in diverging}
    kinds = dict.fromkeys(result.outputs, "output") | kinds
    kinds = dict.fromkeys(result.amplifiers, "the error grows most") | kinds
    parts = list(axes.grid())
    if any(each.note for _, each in points):
        parts.append(_text("inf", _LEFT - 6, axes.y(math.inf) + 4, "end"))
    for position, each in sorted(points, key=lambda point: point[1] in kinds):
        parts.append(_dot(each, axes.x(position), axes.y(each.error), kinds.get(each, "value")))
    parts += _rises([point for point in points if point[1] in result.amplifiers], axes)
    keys = (tag("span", f"● {kind}", style=f"color: {c}") for kind, c in _COLOURS.items())
    caption = tag("p", "Point at a dot for its name. Values that are equal are left out.")
    plot = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    return tag("figure", plot, tag("figcaption", *keys, caption))


def _rises(amplifiers: Sequence[tuple[int, Drift]], axes: _Axes) -> Iterator[Element]:
    """A line up from the error of each one's inputs, and a label where there is room."""
    colour = _COLOURS["the error grows most"]
    labelled: list[tuple[float, float]] = []
    for position, each in sorted(amplifiers, key=lambda point: -point[1].error):
        x, y = axes.x(position), axes.y(each.error)
        start = axes.y(each.incoming) if each.incoming else _HEIGHT - _BOTTOM
        yield tag("path", d=f"M{x} {start}V{y}", stroke=colour)
        if all(abs(x - other_x) > 60 or abs(y - other_y) > 24 for other_x, other_y in labelled):
            labelled.append((x, y))
            yield _text(each.op, x, y - 8, "middle", colour)


def _dot(drift: Drift, x: float, y: float, kind: str) -> Element:
    title = tag("title", f"{drift.value} ({drift.op}): {drift_error(drift)}")
    return tag("circle", title, cx=x, cy=y, r=2 if kind == "value" else 4.5, fill=_COLOURS[kind])
