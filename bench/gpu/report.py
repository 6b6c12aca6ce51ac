"""A row of results: how a step's process hands it over, and how it is shown."""

import dataclasses
import json
from typing import Literal

MARK = "gpu-check row: "

Status = Literal["passed", "failed", "skipped", "met", "missed", "measured"]


@dataclasses.dataclass
class Row:
    name: str
    status: Status
    detail: str = ""
    gb_per_s: float | None = None
    # To one plain copy of as many bytes, which is timed in turns with it.
    ratio: float | None = None
    target: str = ""

    def emit(self) -> None:
        print(MARK + json.dumps(dataclasses.asdict(self)), flush=True)


def emitted(output: str) -> list[Row]:
    lines = (line.partition(MARK)[2] for line in output.splitlines())
    return [Row(**json.loads(line)) for line in lines if line]


def with_best_of_each(rows: list[Row]) -> list[Row]:
    """A rival runs with several settings, under one name."""
    best: dict[str, Row] = {}
    for row in rows:
        if row.name not in best or (row.gb_per_s or 0) > (best[row.name].gb_per_s or 0):
            best[row.name] = row
    return list(best.values())


def table(rows: list[Row]) -> str:
    lines = [("Check", "GB/s", "Of a copy", "Target", "Result", "")]
    for row in rows:
        speed = "" if row.gb_per_s is None else f"{row.gb_per_s:.1f}"
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
        lines.append((row.name, speed, ratio, row.target, row.status, row.detail))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)
