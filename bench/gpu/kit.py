"""The folder of built files that the checks need on a machine without cargo."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MOST_BYTES = 50 << 20


class Kit:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.site = folder / "site"  # The unpacked wheel.
        self.tests = folder / "gpu-tests"
        self.nccl_host = folder / "nccl-host"  # The plugin's C test host.
        self.plugin = self.site / "ferrywire/prefix/lib/libferrywire_nccl.so"

    def prepare(self) -> None:
        if not shutil.which("cargo"):
            raise SystemExit("--prepare needs cargo: run it elsewhere, and copy the kit here")
        shutil.rmtree(self.site, ignore_errors=True)
        install = ["install", "--quiet", "--no-deps", "--no-compile", f"--target={self.site}"]
        subprocess.run([sys.executable, "-m", "pip", *install, ROOT], check=True)
        subprocess.run(["strip", "-o", self.tests, build_tests()], check=True)
        self.build_nccl_host()
        size = sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())
        if size >= MOST_BYTES:
            raise SystemExit(f"{self.folder} holds {size >> 20} MiB, not under {MOST_BYTES >> 20}")
        print(f"{self.folder} is ready, and holds {size >> 20} MiB")

    def build_nccl_host(self) -> None:
        sources = sorted((ROOT / "tests/nccl/host").glob("*.c"))
        command = ["cc", "-O1", "-std=gnu11", "-D_GNU_SOURCE", "-o", self.nccl_host, *sources]
        subprocess.run([*map(str, command), "-pthread", "-ldl"], check=True)

    def require(self) -> None:
        if not (self.tests.exists() and (self.site / "ferrywire").exists()):
            raise SystemExit(f"{self.folder} has no kit: run --prepare on a machine with cargo")

    def environment(self) -> dict[str, str]:
        folders = [str(self.site), str(ROOT / "bench"), os.environ.get("PYTHONPATH", "")]
        path = os.pathsep.join(filter(None, folders))
        return {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}


def build_tests() -> str:
    command = ["cargo", "test", "--release", "--no-run", "--package=ferrywire-test-gpu"]
    command += ["--test=gpu", "--message-format=json-render-diagnostics"]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    made = (json.loads(line) for line in output.splitlines())
    return next(
        str(it["executable"]) for it in made if it.get("executable") and it["profile"]["test"]
    )
