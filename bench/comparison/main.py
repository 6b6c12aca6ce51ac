"""Install the peers, run them and ferrywire in turn on the same work, and write the results.

Exit status: 0 if every cell was measured, met or not; 1 if one could not be; 2 for a wrong call.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from . import front_ends, middleware, native, network, report, softroce
from .isolation import isolate
from .lab import RELEASE, Lab, install

SECTIONS = {
    "shm": native.shm,
    "tcp": native.tcp,
    "network": network.network,
    "fairness": native.fairness,
    "scaling": native.scaling,
    "sweep": native.sweep,
    "libfabric": middleware.over_libfabric,
    "ucx": middleware.over_ucx,
    "python": front_ends.python,
    "serving": front_ends.serving,
    "shmem": front_ends.shmem,
    "rc": softroce.rc,
}


def parse_arguments() -> argparse.Namespace:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ferrywire-compare"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    add("--repeats", type=int, default=3, help="turns for each contender (default: 3)")
    add("--seconds", type=float, default=0.5, help="about how long a turn lasts (default: 0.5)")
    add("--out", type=Path, default=RELEASE.parent / "compare", help="folder for the results")
    add("--cache", type=Path, default=cache, help="folder for the peers")
    add("--no-install", action="store_true", help="use what is already built and installed")
    add("--allow-exposed", action="store_true", help="run peers where they cannot be isolated")
    args = parser.parse_args()
    args.sections = [name for word in args.sections for name in word.split(",") if name]
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"no section is called {unknown[0]}; there are {', '.join(SECTIONS)}")
    if args.repeats < 1 or not 0.01 <= args.seconds <= 100:
        parser.error("--repeats takes 1 or more, and --seconds 0.01 to 100")
    return args


def main() -> int:
    args = parse_arguments()
    sections = list(dict.fromkeys(args.sections or SECTIONS))
    cache, out = args.cache.resolve(), args.out.resolve()
    lab = Lab(cache, out, cache / "venv/bin/python", args.repeats, args.seconds, args.allow_exposed)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"compare: {error}")
    if not args.no_install:
        install(lab, sections)
    if not isolate("--no-install") and not args.allow_exposed:
        sys.exit(
            "compare: the peers listen on every interface, and `unshare -n` or `ip` does not work "
            "here; pass --allow-exposed to run them anyway"
        )
    results: report.Results = {}
    for section in sections:
        print(f"== {section}", file=sys.stderr)
        results[section] = list(SECTIONS[section](lab))
        # After each section, so that an interrupted run keeps what it has.
        (out / "table.md").write_text(report.markdown(results))
        (out / "results.json").write_text(json.dumps(report.document(results), indent=1) + "\n")
        (out / "advantage.svg").write_text(report.chart(results))
    print(report.markdown(results))
    print(f"The table, its JSON and the plots are in {out}", file=sys.stderr)
    return int(any(cell.advantage is None for cells in results.values() for cell in cells))
