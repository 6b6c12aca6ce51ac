"""The results as a Markdown table, as JSON and as a chart."""

import math
import os
import platform
import re
from html import escape
from pathlib import Path

from .cells import Cell, Figure, MeasureError

Results = dict[str, list[Cell]]

NOTES = (
    "Each figure is the median of interleaved runs, and a peer keeps its best setting. Advantage "
    "is how many times better ferrywire is. A ping-pong's time is half a round trip. "
    "`ucx_perftest` counts a put when it completes locally, and ferrywire when it is delivered. "
    "`ucx_perftest`, `ib_write_bw` and `iperf3` cannot check their bytes; every other "
    "contender does."
)

# How far the longest labels reach left of the chart's origin.
MARGIN = 70
COLOURS = {"met": "#009e73", "MISSED": "#d55e00", "": "#999999"}


def hardware() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    name = model[1] if model else platform.machine()
    return f"{name}, {len(os.sched_getaffinity(0))} cores, Linux {platform.release()}"


def number(figure: Figure | None) -> str:
    if figure is None or isinstance(figure, MeasureError):
        return "-"
    return f"{figure:,.0f}" if figure >= 1000 else f"{figure:.3g}"


def errors(cell: Cell) -> list[str]:
    return [str(figure) for figure in (cell.ours, cell.theirs) if isinstance(figure, MeasureError)]


def markdown(results: Results) -> str:
    lines = [f"{hardware()}. {NOTES}"]
    for section, cells in results.items():
        lines += ["", f"### {section}", ""]
        lines.append("| Work | Unit | ferrywire | Beside | Its figure | Advantage | Target | |")
        lines.append("| --- | --- | ---: | --- | ---: | ---: | ---: | --- |")
        for cell in cells:
            figures = [number(cell.ours), cell.rival, number(cell.theirs), number(cell.advantage)]
            row = [cell.work, cell.unit, *figures, number(cell.target), cell.verdict]
            lines.append(f"| {' | '.join(row)} |")
        for error in sorted({error for cell in cells for error in errors(cell)}):
            lines += ["", f"Not measured: {error}"]
    return "\n".join(lines) + "\n"


def document(results: Results) -> dict[str, object]:
    def plain(figure: Figure | None) -> float | None:
        return None if isinstance(figure, MeasureError) or figure == math.inf else figure

    rows = [
        {"section": section, "work": cell.work, "unit": cell.unit, "ferrywire": plain(cell.ours)}
        | {"rival": cell.rival, "theirs": plain(cell.theirs), "advantage": plain(cell.advantage)}
        | {"target": cell.target, "verdict": cell.verdict, "errors": errors(cell)}
        for section, cells in results.items()
        for cell in cells
    ]
    return {"hardware": hardware(), "results": rows}


def chart(results: Results) -> str:
    """A bar for each advantage on a logarithmic scale, with a tick at its target."""

    def x(advantage: float) -> int:
        return round(520 + 50 * math.log2(min(max(advantage, 0.25), 32)))

    def text(left: int, top: int, anchor: str, words: str) -> str:
        return f"<text x='{left}' y='{top}' text-anchor='{anchor}'>{escape(words)}</text>"

    y, shapes = 44, []
    for section, cells in results.items():
        for cell in cells:
            if (
                cell.advantage is None
                or cell.rival in ("bound", "native API")
                or section == "sweep"
            ):
                continue
            left, right = sorted((x(1), x(cell.advantage)))
            shapes += [
                text(410, y + 11, "end", f"{section}: {cell.work}, beside {cell.rival}"),
                (
                    f"<rect x='{left}' y='{y}' width='{max(right - left, 1)}' height='13' "
                    f"fill='{COLOURS[cell.verdict]}'/>"
                ),
                text(820, y + 11, "end", f"{number(cell.advantage)}x"),
            ]
            if cell.target is not None:
                shapes.append(
                    f"<path d='M{x(cell.target)} {y - 2}v17' stroke='#000' stroke-width='2'/>"
                )
            y += 19
    grid = [
        f"<path d='M{x(tick)} 40V{y}' stroke='#ddd'/>" + text(x(tick), 35, "middle", f"{tick:g}x")
        for tick in (0.25, 0.5, 1, 2, 4, 8, 16, 32)
    ]
    title = text(820, 16, "end", "How many times better ferrywire is; a tick marks the target")
    opening = (
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{830 + MARGIN}' height='{y + 8}' "
        f"viewBox='-{MARGIN} 0 {830 + MARGIN} {y + 8}' font-family='sans-serif' font-size='12'>"
        f"<rect x='-{MARGIN}' width='100%' height='100%' fill='#fff'/>"
    )
    return "\n".join([opening, title, *grid, *shapes, "</svg>\n"])
