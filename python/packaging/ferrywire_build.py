"""The build backend: maturin, after the command and the C libraries are put into the package.

They go into `ferrywire/prefix`, a relocatable tree with `bin`, `lib` and `include`.
"""

import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

ROOT = Path(__file__).resolve().parents[2]
PREFIX = ROOT / "python/ferrywire/prefix"
PLUGIN, SHMEM = "libferrywire_nccl.so", "libferrywire_openshmem.so"
PACKAGES = ("ferrywire-cli", "ferrywire-nccl", "ferrywire-python", "ferrywire-shmem-c")

Settings = Mapping[str, Any] | None


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    fill_prefix(config_settings)
    try:
        return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
    finally:
        shutil.rmtree(PREFIX)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    fill_prefix(config_settings)
    return maturin.build_editable(wheel_directory, config_settings, metadata_directory)


def compile_parts(profile: str) -> dict[str, Path]:
    """Build with cargo, and give the files that it made by name."""
    if not shutil.which("cargo"):
        raise SystemExit("building ferrywire needs cargo: see https://rustup.rs")
    # As in .cargo/config.toml. Otherwise maturin writes its own, and compiles the extension again.
    os.environ.setdefault("PYO3_CONFIG_FILE", str(ROOT / "crates/python/pyo3.conf"))
    command = ["cargo", "build", "--profile", profile, "--message-format=json-render-diagnostics"]
    command += [f"--package={package}" for package in PACKAGES]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    made = (json.loads(line).get("filenames", []) for line in output.splitlines())
    return {Path(file).name: Path(file) for files in made for file in files}


def fill_prefix(config_settings: Settings) -> None:
    arguments = maturin.get_maturin_pep517_args(config_settings)
    profile = arguments[arguments.index("--profile") + 1] if "--profile" in arguments else "release"
    made = compile_parts(profile)
    shutil.rmtree(PREFIX, ignore_errors=True)
    for folder, name in (("bin", "ferrywire"), ("lib", PLUGIN), ("lib", SHMEM)):
        (PREFIX / folder).mkdir(parents=True, exist_ok=True)
        copy = shutil.copy(made[name], PREFIX / folder)
        if profile == "release":
            # Symbol names are a fifth of the size. The strip command comes with the linker.
            subprocess.run([os.environ.get("STRIP", "strip"), copy], check=True)
    for name in (ROOT / "crates/nccl/library-names.txt").read_text().split():
        forward(name, PLUGIN)
    subprocess.run([PREFIX / "bin/ferrywire", "cc", "--install", PREFIX], check=True)
    (PREFIX / "compat").mkdir()
    shutil.copy(Path(__file__).with_name("sitecustomize.py"), PREFIX / "compat")


def forward(name: str, library: str) -> None:
    """A wheel has no symbolic links, so make an empty library that depends on the real one."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    source = ["-x", "c", os.devnull, "-x", "none"]
    linking = ["-Wl,--no-as-needed", "-L.", f"-l:{library}", "-Wl,-rpath,$ORIGIN"]
    subprocess.run(
        [*compiler, "-shared", "-o", name, *source, *linking], cwd=PREFIX / "lib", check=True
    )
