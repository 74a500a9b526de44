"""A report as one self-contained HTML page."""

import math
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from opsreg.conformance.references.comparison import LARGEST_OCTAVE, PROFILE_LENGTH, SMALLEST_OCTAVE
from opsreg.conformance.reports.markup import page, tag
from opsreg.conformance.reports.results import DECLARATION, Report, Result, grouped

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 300, 150, 38, 16, 8, 20
_LEAST_ULP, _MOST_ULP = 0.25, 4.0**10
_COLOURS = ("#2563eb", "#d97706", "#0d9488", "#a21caf", "#64748b", "#be123c")


def as_html(report: Report) -> str:
    anchors = {result: f"failure{number}" for number, result in enumerate(report.results)}
    failed = [_failures(result, anchors[result]) for result in report.results if result.failures]
    return page(
        "opsreg conformance",
        report.summary,
        report.passed,
        tag("h2", "Ops, dtypes and kernels"),
        tag("p", "A figure is the largest error in ULP. Hover for the checks that were applied."),
        tag("div", _matrix(report, anchors), class_="scroll"),
        *([tag("h2", "Failures"), *failed] if failed else []),
        *_plots(report),
    )


def _matrix(report: Report, anchors: dict[Result, str]) -> Element:
    header = tag("tr", *(tag("th", name) for name in ("op", "kernel", *report.dtypes)))
    rows = []
    for op, results in grouped(report.results, lambda result: result.op).items():
        by_kernel = grouped(results, lambda result: result.label)
        for position, (label, row) in enumerate(by_kernel.items()):
            name = [] if position else [tag("th", op, rowspan=len(by_kernel))]
            by_dtype = {result.dtype: result for result in row}
            columns = [""] if label == DECLARATION else report.dtypes
            cells = [_cell(by_dtype.get(dtype), anchors) for dtype in columns]
            cells[0].set("colspan", str(len(report.dtypes) // len(columns)))
            rows.append(tag("tr", *name, tag("td", label, class_="kernel"), *cells))
    return tag("table", tag("thead", header), tag("tbody", *rows))


def _cell(result: Result | None, anchors: dict[Result, str]) -> Element:
    if result is None:
        return tag("td")
    link = tag("a", result.brief, href=f"#{anchors[result]}")
    title = f"{result.cases} cases: {', '.join(result.checks)}"
    return tag("td", link if result.failures else result.brief, class_=result.status, title=title)


def _failures(result: Result, anchor: str) -> Element:
    parts = [tag("h3", result.name)]
    for failure in result.failures:
        parts.append(tag("p", tag("b", failure.check), tag("span", failure.message)))
        parts.extend([tag("pre", failure.snippet)] if failure.snippet else [])
    return tag("section", *parts, id=anchor, class_="failure")


def _plots(report: Report) -> Iterator[Element]:
    measured = [result for result in report.results if result.max_ulp]
    if not measured:
        return
    labels = list(grouped(measured, lambda result: result.label))
    colours = {label: _COLOURS[index % len(_COLOURS)] for index, label in enumerate(labels)}
    yield tag("h2", "Error plots")
    yield tag(
        "p",
        "The largest error in ULP, against x for an elementwise formula and against the result "
        "for any other op. Both scales are logarithmic. Exact results are left out.",
    )
    for op, results in grouped(measured, lambda result: result.op).items():
        keys = (
            tag("span", f"● {label}", style=f"color: {colours[label]}")
            for label in grouped(results, lambda result: result.label)
        )
        figures = (
            tag("figure", _plot(row, colours), tag("figcaption", dtype))
            for dtype, row in grouped(results, lambda result: result.dtype).items()
        )
        yield tag("section", tag("h3", op, *keys), tag("div", *figures, class_="plots"))


def _plot(results: Sequence[Result], colours: dict[str, str]) -> Element:
    largest = min(_MOST_ULP, max(4, *(result.max_ulp or 0 for result in results)))
    powers = math.ceil(math.log(largest, 4))

    def y_of(ulp: float) -> float:
        share = math.log(min(max(ulp, _LEAST_ULP), _MOST_ULP) / _LEAST_ULP, 4) / (powers + 1)
        return round(_HEIGHT - _BOTTOM - share * (_HEIGHT - _BOTTOM - _TOP), 1)

    def x_of(index: int) -> float:
        return round(_LEFT + index * (_WIDTH - _LEFT - _RIGHT) / (PROFILE_LENGTH - 1), 1)

    parts = []
    for power in range(-1, powers + 1) if powers < 4 else range(0, powers + 1, 2):
        y, label = y_of(4.0**power), f"{4.0**power:g}" if power < 6 else f"2^{2 * power}"
        parts.append(tag("path", d=f"M{_LEFT} {y}H{_WIDTH - _RIGHT}", class_="grid"))
        parts.append(tag("text", label, x=_LEFT - 4, y=y + 3, class_="ulp"))
    middle = PROFILE_LENGTH // 2
    for value in (-(2 ** (LARGEST_OCTAVE - 1)), -1, 0, 1, 2 ** (LARGEST_OCTAVE - 1)):
        steps = math.copysign(math.frexp(value)[1] - SMALLEST_OCTAVE, value) if value else 0
        parts.append(tag("text", str(value), x=x_of(middle + int(steps)), y=_HEIGHT - 5))
    for result in results:
        points = [f"{x_of(i)},{y_of(ulp)}" for i, ulp in enumerate(result._profile) if ulp >= 0]
        parts.append(tag("polyline", points=" ".join(points), stroke=colours[result.label]))
    return tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
