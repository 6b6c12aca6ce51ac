"""The installed wheel, and the examples."""

import ctypes
import importlib.metadata
import inspect
import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support import COMMAND, ROOT, run

import ferrywire

PACKAGE = Path(ferrywire.__file__).parent


def test_the_package_is_small_and_depends_on_nothing():
    assert sum(file.stat().st_size for file in PACKAGE.rglob("*") if file.is_file()) < 38e6
    distribution = importlib.metadata.distribution("ferrywire")
    assert all("extra ==" in requirement for requirement in distribution.requires)
    assert "abi3" in distribution.read_text("WHEEL")
    assert distribution.version == ferrywire.__version__


def test_the_command_is_installed(tmp_path):
    assert ferrywire.__version__ in run(COMMAND, "--version", cwd=tmp_path).stdout
    assert (
        subprocess.run([COMMAND, "no-such-command"], capture_output=True, check=False).returncode
        == 2
    )
    assert not Path(COMMAND).with_name("oshcc").exists()


def test_the_c_libraries_are_installed_and_work(tmp_path):
    paths = json.loads(run(COMMAND, "paths", "--json").stdout)
    assert all(Path(path).resolve().is_relative_to(PACKAGE.resolve()) for path in paths.values())
    for plugin in ("nccl_plugin", "rccl_plugin"):
        assert ctypes.CDLL(paths[plugin]).ncclNetPlugin_v10
    (tmp_path / "hello.c").write_text("""
        #include <shmem.h>
        #include <stdio.h>
        int main(void) { shmem_init(); printf("%d\\n", shmem_my_pe()); shmem_finalize(); }
    """)
    run(paths["oshcc"], "hello.c", "-o", "hello", cwd=tmp_path)
    output = run(paths["oshrun"], "-np", "2", "./hello", cwd=tmp_path).stdout
    assert sorted(output.split()) == ["0", "1"]


def test_the_c_example_builds_against_the_wheel(tmp_path):
    paths = json.loads(run(COMMAND, "paths", "--json").stdout)
    library = Path(paths["c_library"])
    flags = [f"-I{paths['shmem_include']}", library, f"-Wl,-rpath,{library.parent}"]
    run("cc", ROOT / "examples/transfer.c", *flags, cwd=tmp_path)
    assert run(tmp_path / "a.out").stdout == "request 7: 8192 bytes, 42 42\n"


def test_every_bundled_crate_has_its_notice():
    listed, _, texts = (PACKAGE / "prefix/NOTICES.txt").read_text().partition("=" * 80)
    crates = re.findall(r"^(\S+-\d\S*): ", listed, re.MULTILINE)
    assert len(crates) > 20 and [crate for crate in crates if f"\n{crate}/" not in texts] == []
    assert re.search(r"^aws-lc-sys-\S+/aws-lc/LICENSE$", texts, re.MULTILINE)


def test_the_stubs_match_the_extension(tmp_path):
    pytest.importorskip("mypy")
    # The buffer protocol has a method only from Python 3.12 on, and PyO3 makes the other two.
    allowed = ["Region.__buffer__", "__all__", "Transfer.__class_getitem__"]
    (tmp_path / "allowed").write_text("".join(f"ferrywire._native.{name}\n" for name in allowed))
    allow = ["--allowlist", "allowed", "--ignore-unused-allowlist"]
    run(sys.executable, "-m", "mypy.stubtest", "ferrywire._native", *allow, cwd=tmp_path)


def test_everything_public_has_a_docstring():
    classes = [getattr(ferrywire, name) for name in ferrywire.__all__]
    members = [member for cls in classes for name, member in vars(cls).items() if name[0] != "_"]
    members = [member for member in members if member is not None]  # an attribute's default
    assert [thing for thing in classes + members if not inspect.getdoc(thing)] == []


def test_the_readme_transfer_works():
    example = ROOT / "examples/transfer.py"
    assert run(sys.executable, example).stdout == "b'req-7' [7 7]\n"
    assert example.read_text() in (ROOT / "README.md").read_text()


def test_prefill_and_decode_generate_what_one_process_would():
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    output = run(sys.executable, ROOT / "examples/disaggregated.py").stdout
    assert "the 24 tokens are the same" in output


def test_three_servers_follow_a_trainer():
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    done = run(sys.executable, ROOT / "examples/weights.py")
    assert done.stdout.count("4 of 4 ranks give the trainer's logits") == 3
    assert "version 3: 100%" in done.stderr


def test_the_source_package_holds_every_part(tmp_path):
    code = "import ferrywire_build, sys; print(ferrywire_build.build_sdist(sys.argv[1]))"
    code = f"import sys; sys.path.insert(0, 'python/packaging'); {code}"
    built = run(sys.executable, "-c", code, tmp_path, cwd=ROOT)
    with tarfile.open(tmp_path / built.stdout.split()[-1]) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"python/packaging/ferrywire_build.py", "crates/nccl/Cargo.toml", "Cargo.lock"} <= names
