"""Builds rocSHMEM's example, test kernels and put benchmark, and runs them: two ranks, one GPU."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .kit import ROOT
from .report import Row

FERRYWIRE = [sys.executable, "-m", "ferrywire"]
TESTS = ROOT / "tests/rocshmem"
SOURCES = {
    "moe": [ROOT / "examples/moe_kernels.cu"],
    "suite": sorted((TESTS / "kernels").glob("*.cu")),
    "put_bandwidth": [ROOT / "bench/gpu/put_bandwidth.cu"],
}
# Two processes take turns on a GPU, so each wait for the other costs milliseconds.
CASES = (
    "puts gets values signals signals_to_self order flood=100000 atomics waits teams barriers "
    "collectives reductions alltoallv alltoallv_calls=300 host streams"
)
ROUTES = {
    "mapped": {},
    "proxy over shm": {"ROCSHMEM_BACKEND": "ro", "FERRYWIRE_TRANSPORTS": "shm"},
    "proxy over tcp": {"ROCSHMEM_BACKEND": "ro", "FERRYWIRE_TRANSPORTS": "tcp"},
}
ONE_GPU = {
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
    "ROCSHMEM_HEAP_SIZE": "640M",
    "FERRYWIRE_KERNEL_TIMEOUT": "10",
}
LEAST_RATIO = 0.9


def compiler() -> str | None:
    name = "hipcc" if os.path.exists("/dev/kfd") else "nvcc"
    return name if shutil.which(name) else None


def cc(*arguments: str | Path) -> None:
    flags = ["-arch=native", f"-I{TESTS / 'cuda'}"] if compiler() == "nvcc" else []
    command = [*FERRYWIRE, "cc", "-O2", *flags, *map(str, arguments)]
    subprocess.run(command, env=os.environ | {"FERRYWIRE_CC": compiler() or ""}, check=True)


def build(folder: Path) -> None:
    """The files compile side by side: in turn they would take half of the step's time."""
    objects = {it: folder / f"{it.stem}.o" for sources in SOURCES.values() for it in sources}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda source: cc("-c", source, "-o", objects[source]), objects))
    for name, sources in SOURCES.items():
        cc(*(objects[source] for source in sources), "-o", folder / name)


def run(name: str, program: Path, arguments: str, variables: dict[str, str]) -> tuple[Row, str]:
    command = [*FERRYWIRE, "run", "-n", "2", str(program), *arguments.split()]
    environment = os.environ | ONE_GPU | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    print(done.stdout, done.stderr, sep="", flush=True)
    if done.returncode:
        return Row(name, "failed", done.stderr.partition("\n")[0][:300]), ""
    return Row(name, "passed"), done.stdout


def judge(output: str) -> list[Row]:
    speeds = {name: float(it) for name, it in re.findall(r"bandwidth (\w+) (\S+)", output)}
    rows = []
    for scope, size in (("workgroup", "56 KiB"), ("wave", "7 KiB")):
        ratio = speeds[scope] / speeds["copy"]
        row = Row(f"rocSHMEM: {size} puts by a {scope}", "missed", "", speeds[scope], ratio)
        row.target = f"{LEAST_RATIO} of a copy"
        if ratio >= LEAST_RATIO:
            row.status = "met"
        rows.append(row)
    return rows


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        build(folder)
        for route, variables in ROUTES.items():
            run(f"rocSHMEM example, {route}", folder / "moe", "", variables)[0].emit()
            run(f"rocSHMEM kernels, {route}", folder / "suite", CASES, variables)[0].emit()
        row, output = run("rocSHMEM puts", folder / "put_bandwidth", f"{256 << 20} 4096 256", {})
        for it in judge(output) if output else [row]:
            it.emit()


if __name__ == "__main__":
    main()
