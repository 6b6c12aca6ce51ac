"""`tools/gpu-check`, from end to end on the stand-in driver."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import FAKE_GPU, ROOT

import ferrywire

RUST_TESTS_PASS = "echo 'test result: ok. 3 passed; 0 failed'"


@pytest.fixture
def gpu_check(drivers, tmp_path):
    """Runs it on a kit of the installed package, with a script in place of the Rust tests."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/ferrywire").symlink_to(Path(ferrywire.__file__).parent)

    def run(*arguments, tests=RUST_TESTS_PASS, **variables):
        (tmp_path / "gpu-tests").write_text(f"#!/bin/sh\n{tests}\n")
        (tmp_path / "gpu-tests").chmod(0o755)
        variables |= {
            "LD_LIBRARY_PATH": os.path.dirname(drivers["cuda"]),
            "TEST_GPU_LIBRARY": drivers["cuda"],
            "PYTHONPATH": str(FAKE_GPU),
        }
        command = [sys.executable, ROOT / "tools/gpu-check", "--small", f"--kit={tmp_path}"]
        done = subprocess.run([*command, *arguments], env=os.environ | variables, check=False)
        rows = json.loads((tmp_path / "results.json").read_text())["rows"]
        return done.returncode, {row["name"]: row for row in rows}

    return run


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")


@pytest.mark.timeout(600)
def test_every_step_runs_and_a_missed_target_is_no_failure(gpu_check, bench, tmp_path):
    from gpu.kit import Kit

    Kit(tmp_path).build_nccl_host()
    status, rows = gpu_check("--nixl=ferrywire.compat.nixl")
    assert status == 0

    def with_status(*wanted):
        return {name for name, row in rows.items() if row["status"] in wanted}

    assert with_status("skipped") - {"tests-nic", "plugin-nic"} == {"nccl", "rocshmem"}
    assert {"tests", "verify", "remap", "plugin"} < with_status("passed")
    assert sum("overtakes" in row["detail"] for row in rows.values()) == 4
    assert len(with_status("met", "missed")) == 10 and len(with_status("measured")) == 5
    assert rows["GPU to GPU, mapped: 256 x 4 KiB"]["status"] == "missed"


def test_a_failed_check_fails_the_run_and_the_rest_still_run(gpu_check):
    status, rows = gpu_check("tests", "remap", tests="echo broken; exit 101")
    assert (status, rows["tests"]["status"], rows["remap"]["status"]) == (1, "failed", "passed")
    assert "broken" in rows["tests"]["detail"]


def test_a_step_that_hangs_is_ended(bench):
    from gpu.steps import Step

    step = Step("stuck", 0.2, ["sleep", "600"])
    [row] = step.run(dict(os.environ), time.monotonic() + 600, sys.stdout)
    assert row.status == "failed" and "ran out" in row.detail


def test_a_benchmark_that_moves_nothing_fails(drivers):
    code = """if __name__ == "__main__":
        from gpu import contenders, speed
        contenders.Ferrywire.prepare = lambda *_: lambda: None
        speed.main()"""
    env = os.environ | {"LD_LIBRARY_PATH": os.path.dirname(drivers["cuda"])}
    command = [sys.executable, "-c", code, "--small", "whole"]
    done = subprocess.run(command, cwd=ROOT / "bench", env=env, capture_output=True, check=False)
    assert done.returncode == 1 and b"wrong bytes" in done.stderr
