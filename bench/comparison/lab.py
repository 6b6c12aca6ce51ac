"""Building ferrywire, installing its peers, and running commands."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .cells import MeasureError

ROOT = Path(__file__).resolve().parents[2]
RELEASE = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
FERRYWIRE = RELEASE / "ferrywire"

# The Debian packages that each section needs.
PACKAGES = {
    "shm": ["libfabric-bin"],
    "tcp": ["libfabric-bin"],
    "network": ["iperf3", "iproute2"],
    "libfabric": ["libfabric-bin"],
    "ucx": ["ucx-utils"],
    "shmem": ["openmpi-bin", "libopenmpi-dev"],
    "rc": ["perftest"],
}

Command = Sequence[str | Path]
Variables = dict[str, str] | None


@dataclass(frozen=True)
class Lab:
    cache: Path
    out: Path
    python: Path
    repeats: int
    seconds: float
    allow_exposed: bool

    @property
    def long_repeats(self) -> int:
        """For a benchmark that repeats its work itself."""
        return max(1, self.repeats // 3)

    @property
    def ucx(self) -> Path:
        return self.cache / "ucx"


@contextlib.contextmanager
def started(command: Command, variables: Variables = None) -> Iterator["subprocess.Popen[str]"]:
    """A process that is killed, with its children, at the end of the block."""
    try:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | (variables or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )
    except OSError as error:
        raise MeasureError(f"cannot run {command[0]}: {error.strerror}") from error
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def run(command: Command, variables: Variables = None, limit: float = 600) -> str:
    """The output of a command that must succeed."""
    name = Path(command[0]).name
    with started(command, variables) as process:
        try:
            output, errors = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired as error:
            raise MeasureError(f"{name} still ran after {limit:.0f} s") from error
    if process.returncode:
        tail = " ".join((errors.strip() or output).splitlines()[-4:])
        raise MeasureError(f"{name} exited with {process.returncode}: {tail}")
    return output


def step(*command: str | Path) -> bool:
    """An installation step. If it fails, the cells that need it say so."""
    print("+", shlex.join(map(str, command)), file=sys.stderr)
    try:
        return subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=False).returncode == 0
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return False


def is_installed(package: str) -> bool:
    try:
        return run(["dpkg-query", "-W", "-f=${db:Status-Status}", package]) == "installed"
    except MeasureError:
        return False


def install(lab: Lab, sections: list[str]) -> None:
    if not step("cargo", "build", "--release", "--workspace"):
        sys.exit("compare: ferrywire does not build")
    needed = {package for section in sections for package in PACKAGES.get(section, [])}
    packages = sorted(package for package in needed if not is_installed(package))
    if packages and not (os.geteuid() == 0 and step("apt-get", "install", "-y", *packages)):
        print(f"compare: please install {' '.join(packages)}", file=sys.stderr)
    if {"shm", "tcp"} & set(sections) and not (lab.ucx / "bin/ucx_perftest").exists():
        conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), "micromamba")
        step(
            conda, "create", "-y", "-p", lab.ucx, "--override-channels", "-c", "conda-forge", "ucx"
        )
    if {"python", "serving", "network"} & set(sections):
        if not lab.python.exists():
            step(sys.executable, "-m", "venv", lab.python.parents[1])
        pip = (lab.python, "-m", "pip", "install", "--quiet", "--no-deps")
        step(*pip, "-r", ROOT / "bench/requirements.txt")
        step(*pip, "--force-reinstall", ROOT)
