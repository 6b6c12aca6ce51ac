"""Runs the checks and benchmarks that need a real GPU, within ten minutes.

It needs a driver, NumPy and PyTorch, but no cargo and no network: first run it with --prepare
where cargo is, then copy the checkout and the kit's folder to the GPU machine. A failed check gives
the exit status 1, and a missed speed target does not.
"""

import argparse
import dataclasses
import json
import time
from pathlib import Path

from . import report, steps
from .kit import ROOT, Kit
from .report import Row

SECONDS_IN_ALL = 570


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/gpu-check", description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", metavar="STEP", help="run only the steps whose names start with these")
    add("--prepare", action="store_true", help="build the kit, and run nothing")
    add("--kit", type=Path, default=ROOT / "target/gpu-check", help="default: target/gpu-check")
    add("--json", type=Path, help="default: results.json in the kit")
    add("--small", action="store_true", help="use small sizes, whose speeds mean nothing")
    add("--nixl", metavar="MODULE", help="NIXL's API (default: the one that is installed)")
    return parser.parse_args()


def main() -> int:
    arguments = parse()
    kit = Kit(arguments.kit.resolve())
    if arguments.prepare:
        kit.prepare()
        return 0
    kit.require()
    every = steps.every(kit, arguments.small, arguments.nixl)
    for wanted in arguments.only:
        if not any(step.name.startswith(wanted) for step in every):
            raise SystemExit(f"no step is called {wanted!r}: {', '.join(it.name for it in every)}")
    path = arguments.json or kit.folder / "results.json"
    deadline = time.monotonic() + SECONDS_IN_ALL
    rows: list[Row] = []
    with path.with_suffix(".log").open("w") as log:
        for step in every:
            if not step.name.startswith(tuple(arguments.only) or ""):
                continue
            print(f"running {step.name}", flush=True)
            rows = report.with_best_of_each(rows + step.run(kit.environment(), deadline, log))
            # After each step, so that a run that is cut short leaves its results.
            document = {"small": arguments.small, "rows": list(map(dataclasses.asdict, rows))}
            path.write_text(json.dumps(document, indent=1) + "\n")
    print(f"\n{report.table(rows)}\nThe results are in {path}, and all output in {log.name}")
    return int(any(row.status == "failed" for row in rows))
