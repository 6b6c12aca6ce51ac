"""The build backend: maturin, after the command and the C libraries are put into the package.

They go into `ferrywire/prefix`, a relocatable tree with `bin`, `lib`, `include` and the
licence notices.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin
from ferrywire_notices import notices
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
PLUGIN, SHMEM, C_API = "libferrywire_nccl.so", "libferrywire_openshmem.so", "libferrywire_c.so"
PACKAGES = [f"ferrywire-{part}" for part in ("c", "cli", "nccl", "python", "shmem-c")]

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


def compile_parts(profile: str, target: str | None) -> list[dict[str, Any]]:
    """Build with cargo, and give its report on each thing that it made."""
    # As in .cargo/config.toml. Otherwise maturin writes its own, and compiles the extension again.
    os.environ.setdefault("PYO3_CONFIG_FILE", str(ROOT / "crates/python/pyo3.conf"))
    command = ["cargo", "build", "--profile", profile, "--message-format=json-render-diagnostics"]
    command += [f"--package={package}" for package in PACKAGES]
    command += [f"--target={target}"] if target else []
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    return [report for report in map(json.loads, output.splitlines()) if "filenames" in report]


def by_name(reports: list[dict[str, Any]]) -> dict[str, Path]:
    return {Path(file).name: Path(file) for report in reports for file in report["filenames"]}


def fill_prefix(config_settings: Settings) -> None:
    if not shutil.which("cargo"):
        raise SystemExit("building ferrywire needs cargo: see https://rustup.rs")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--profile", default="release")
    parser.add_argument("--target")
    options, _ = parser.parse_known_args(maturin.get_maturin_pep517_args(config_settings))

    reports = compile_parts(options.profile, options.target)
    made = by_name(reports)
    shutil.rmtree(PREFIX, ignore_errors=True)
    for folder, name in (("bin", "ferrywire"), ("lib", PLUGIN), ("lib", SHMEM), ("lib", C_API)):
        (PREFIX / folder).mkdir(parents=True, exist_ok=True)
        copy = shutil.copy(made[name], PREFIX / folder)
        if options.profile == "release":
            # Symbol names are a fifth of the size. The strip command comes with the linker.
            subprocess.run([*shlex.split(os.environ.get("STRIP", "strip")), copy], check=True)
    for name in (ROOT / "crates/nccl/library-names.txt").read_text().split():
        forward(name, PLUGIN)

    # The command writes the headers, so it must be one that runs here.
    if options.target:
        made = by_name(compile_parts(options.profile, "host-tuple"))
    subprocess.run([made["ferrywire"], "cc", "--install", PREFIX], check=True)
    (PREFIX / "compat").mkdir()
    shutil.copy(Path(__file__).with_name("sitecustomize.py"), PREFIX / "compat")
    outside = {Path(it["manifest_path"]) for it in reports if it["package_id"][:5] != "path+"}
    (PREFIX / "NOTICES.txt").write_text(notices(outside), "utf-8")


def forward(name: str, library: str) -> None:
    """A wheel has no symbolic links, so make an empty library that depends on the real one."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    source = ["-x", "c", os.devnull, "-x", "none"]
    linking = ["-Wl,--no-as-needed", "-L.", f"-l:{library}", "-Wl,-rpath,$ORIGIN"]
    subprocess.run(
        [*compiler, "-shared", "-o", name, *source, *linking], cwd=PREFIX / "lib", check=True
    )
