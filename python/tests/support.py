"""Helpers for the tests."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
FAKE_GPU = ROOT / "python/tests/scenarios/fake_gpu"
COMMAND = str(Path(sys.executable).with_name("ferrywire"))
PATIENCE = 60


def pattern(nbytes, seed=1):
    """Random bytes, none of them zero."""
    return np.random.default_rng(seed).integers(1, 256, nbytes, np.uint8)


def eventually(probe):
    deadline = time.monotonic() + PATIENCE
    while not (value := probe()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
    return value


def program(code):
    return "import ferrywire, os, sys, time\n" + textwrap.dedent(code)


def run(*command, **options):
    """The output of a command that must succeed."""
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=110, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def run_python(code, *arguments, **options):
    return run(sys.executable, "-c", program(code), *arguments, **options)


def isolated(*command, setup="true"):
    """The command in a network namespace of its own, which has only loopback."""
    for unshare in (["unshare", "-n"], ["unshare", "-rn"]):
        prefix = [*unshare, "sh", "-c", f'ip link set lo up && {setup} && exec "$@"', "sh"]
        if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode == 0:
            return [*prefix, *command]
    pytest.skip("needs a network namespace and iproute2")


def listeners():
    """The TCP addresses that this process listens on."""
    lines = run("ss", "-Hltnp").stdout.splitlines()
    return {line.split()[3] for line in lines if f"pid={os.getpid()}," in line}


class Child(subprocess.Popen):
    def __init__(self, code, *arguments):
        command = [sys.executable, "-u", "-c", program(code), *map(str, arguments)]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def line(self):
        line = self.stdout.readline()
        assert line, f"the child ended with status {self.wait()}"
        return line.strip()

    def ask(self, text=""):
        print(text, file=self.stdin, flush=True)
        return self.line()

    def freeze(self):
        self.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def thaw(self):
        self.send_signal(signal.SIGCONT)

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)
