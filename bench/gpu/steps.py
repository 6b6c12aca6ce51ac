"""The steps of a run. Each is a process group with a time limit, so a hang costs only that."""

import contextlib
import dataclasses
import glob
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from . import rocshmem
from .kit import Kit
from .report import Row, emitted

NIXL_SETTINGS = ("NIXL_UCX_SGL_ENABLE=0", "NIXL_UCX_SGL_ENABLE=1")


@dataclasses.dataclass
class Step:
    name: str
    seconds: float
    command: list[str]
    # Makes a row of a successful command's output. Without it, the command emits its own rows.
    summarise: Callable[[str, str], Row] | None = None
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    lacks: str | None = None
    is_rival: bool = False

    def run(self, environment: dict[str, str], deadline: float, log: TextIO) -> list[Row]:
        if self.lacks:
            return [Row(self.name, "skipped", f"needs {self.lacks}")]
        seconds = max(min(self.seconds, deadline - time.monotonic()), 0)
        problem, output = execute(self.command, environment | self.variables, seconds)
        print(f"== {self.name}\n{output}", file=log, flush=True)
        rows: list[Row] = []
        try:
            rows = emitted(output)
            if not problem and self.summarise:
                rows.append(self.summarise(self.name, output))
        except (ValueError, LookupError) as error:
            problem = problem or f"its output cannot be read: {error!r}"
        if problem or not rows:
            print(output[-3000:], flush=True)
            last_line = output.strip().rpartition("\n")[2][-300:]
            detail = f"{problem or 'it gave no result'}: {last_line}"
            rows.append(Row(self.name, "skipped" if self.is_rival else "failed", detail))
        return rows


def execute(command: list[str], environment: dict[str, str], seconds: float) -> tuple[str, str]:
    """Gives what went wrong, if anything, and the output."""
    # Unlike a pipe, a file can be read while a stuck descendant still has it open.
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            return "it cannot be started", str(error)
        try:
            status = process.wait(seconds)
            problem = f"it ended with status {status}" if status else ""
        except subprocess.TimeoutExpired:
            problem = f"it ran out of its {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # A process that is stuck in the driver may not end.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
        log.seek(0)
        return problem, log.read().decode(errors="replace")


def of_rust_tests(name: str, output: str) -> Row:
    count = int(re.findall(r"test result: ok\. (\d+) passed", output)[-1])
    return Row(name, "passed" if count else "failed", f"{count} tests")


def of_verify(name: str, output: str) -> Row:
    document, _ = json.JSONDecoder().raw_decode(output, output.index('{\n  "'))
    return Row(name, "passed", f"{document['passed']} cases, and {document['skipped']} skipped")


def of_plugin(name: str, output: str) -> Row:
    return Row(name, "passed", "every case of the C host")


def plugin_step(kit: Kit, name: str, transport: str, cases: list[str], lacks: str | None) -> Step:
    command = [str(kit.nccl_host), "-m", "gpu", str(kit.plugin), *cases]
    variables = {"NCCL_SOCKET_IFNAME": "=lo", "FERRYWIRE_TRANSPORTS": transport}
    return Step(name, 60, command, of_plugin, variables, lacks)


def of_nccl(name: str, output: str) -> Row:
    result = json.loads(re.findall(r'^\{"check".*', output, re.MULTILINE)[-1])
    return Row(name, result["status"], "; ".join([result["reason"], *result.get("paths", [])]))


def installed_nixl() -> str | None:
    found = filter(importlib.util.find_spec, ("nixl", "nixl_cu13", "nixl_cu12"))
    return next((f"{package}._api" for package in found), None)


def every(kit: Kit, small: bool, nixl: str | None) -> list[Step]:
    python = [sys.executable, "-m"]
    tests = [str(kit.tests), "--ignored", "--test-threads=4"]
    verify = [*python, "ferrywire", "verify", "--json", "--filter"]
    speed = [*python, "gpu.speed", *(["--small"] if small else [])]
    nccl = [sys.executable, str(Path(__file__).with_name("nccl_check.py")), "--timeout=120"]
    no_nic = None if glob.glob("/sys/class/infiniband/*") else "an RDMA NIC"
    no_torch = None if importlib.util.find_spec("torch") else "PyTorch"
    # The benchmarks call CUDA's driver, and AMD's has this device file.
    no_cuda = "an NVIDIA GPU" if os.path.exists("/dev/kfd") else None
    no_compiler = None if rocshmem.compiler() else "nvcc or hipcc on PATH"
    nixl = nixl or installed_nixl()
    return [
        Step("tests", 120, [*tests, "real_gpu", "--skip=on_real_gpu"], of_rust_tests),
        Step("tests-nic", 30, [*tests, "on_real_gpu"], of_rust_tests, lacks=no_nic),
        Step("verify", 120, [*verify, "gpu/put/64K" if small else "gpu"], of_verify),
        *(
            Step(
                name,
                45,
                [*python, "gpu.order", name],
                variables={"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"},
                lacks=no_torch,
            )
            for name, expandable in (("torch", False), ("torch-expandable", True))
        ),
        Step("remap", 15, [*python, "gpu.remap"], lacks=no_cuda),
        *(
            Step(f"speed-{memory}", 45, [*speed, memory], lacks=no_cuda)
            for memory in ("whole", "slice", "expandable", "host")
        ),
        plugin_step(kit, "plugin", "shm", ["flagcx", "messages"], None),
        plugin_step(kit, "plugin-nic", "rc", ["v17", "rma,rccl"], no_nic),
        Step("rocshmem", 150, [*python, "gpu.rocshmem"], lacks=no_compiler),
        Step("nccl", 125, nccl, of_nccl),
        *(
            Step(
                f"nixl-{number}",
                45,
                [*speed, "whole", f"--nixl={nixl}", f"--nixl-setting={setting}"],
                lacks=no_cuda if nixl else "NIXL",
                is_rival=True,
            )
            for number, setting in enumerate(NIXL_SETTINGS, 1)
        ),
    ]
