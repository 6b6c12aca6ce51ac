"""`ferrywire run --compat`, and the drop-ins beside the packages that they replace."""

import importlib.util
import json
import os
import sys
import venv
from pathlib import Path

import pytest
from support import COMMAND, isolated, run

COMPAT = [COMMAND, "run", "--compat", "--"]


@pytest.mark.parametrize(("name", "package"), [("mooncake", "mooncake"), ("nixl", "nixl_cu12")])
def test_a_connector_gets_the_same_results_from_both(name, package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}: see bench/requirements.txt")
    script = [sys.executable, Path(__file__).with_name("scenarios") / f"{name}_connector.py"]
    original, ours = (
        json.loads(run(*isolated(*prefix, *script)).stdout.splitlines()[-1])
        for prefix in ([], COMPAT)
    )
    assert original["module"].startswith(package) and ours["module"].startswith("ferrywire")
    assert ours["results"] == original["results"]
    assert ours["results"]["the pages arrived"]


IMPORTS = """
from mooncake.engine import TransferEngine
from mori.cpp import TransferStatus
from mori.io import IOEngine
from nixl import nixl_agent
from nixl._api import nixl_agent_config, nixl_thread_sync_t
from nixl._bindings import nixlBackendError, nixlCancelledError, nixlRemoteDisconnectError
from nixl_rocm._bindings import nixlXferTelemetry
for name in TransferEngine, TransferStatus, IOEngine, nixl_agent, nixlXferTelemetry:
    assert name.__module__.startswith("ferrywire.compat"), name
"""


def test_children_get_the_drop_ins_whatever_they_do_to_their_path():
    code = (
        f"import subprocess, sys; subprocess.run([sys.executable, '-Ic', {IMPORTS!r}], check=True)"
    )
    run(*COMPAT, sys.executable, "-c", code)


def test_an_interpreter_without_the_package_gets_the_drop_ins(tmp_path):
    venv.create(tmp_path)
    run(*COMPAT, tmp_path / "bin/python", "-c", IMPORTS)


def test_the_rest_of_an_original_stays_importable(tmp_path):
    files = {
        "sitecustomize.py": "import sys; sys.customised = True",
        "mooncake/__init__.py": "MARK = 1",
        "mooncake/store.py": "MARK = 2",
        "mooncake/engine.py": "raise ImportError",
        "mori/__init__.py": "from . import cpp, io",
        "mori/cpp.py": "MARK = 3",
        "mori/io/__init__.py": "raise ImportError",
        "mori/io/fabric_allocator.py": "MARK = 4",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    code = """if True:
        import sys, mooncake.engine, mooncake.store, mori.io.fabric_allocator
        from importlib.metadata import packages_distributions
        kept = mooncake, mooncake.store, mori.cpp, mori.io.fabric_allocator
        print([module.MARK for module in kept], sys.customised, "nixl" in packages_distributions())
        print(mooncake.engine.TransferEngine.__module__[:25], mori.io.IOEngine.__module__[:21])
    """
    output = run(
        *COMPAT, sys.executable, "-c", code, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert output.stdout.splitlines() == [
        "[1, 2, 3, 4] True False",
        "ferrywire.compat.mooncake ferrywire.compat.mori",
    ]


def test_nothing_is_replaced_or_imported_without_compat():
    code = "import sys, importlib.util as u; print('ferrywire' in sys.modules, u.find_spec('mori'))"
    assert run(sys.executable, "-c", code).stdout == "False None\n"


@pytest.mark.parametrize("by_flag", [True, False])
def test_only_the_chosen_libraries_are_replaced(by_flag):
    code = """if True:
        import importlib.util as u, nixl._api
        print(nixl._api.nixl_agent.__module__[:9], u.find_spec("mori"))
        print(u.find_spec("mooncake.engine").origin == "ferrywire.compat")
    """
    prefix = (
        [COMMAND, "run", "--compat=NIXL", "--"] if by_flag else ["env", "FERRYWIRE_COMPAT=nixl"]
    )
    assert run(*isolated(*prefix, sys.executable, "-c", code)).stdout == "ferrywire None\nFalse\n"


def test_mori_s_other_parts_can_be_named_where_it_is_not_installed():
    code = """if True:
        import ferrywire, mori
        def as_vllm_does(op: mori.ops.EpDispatchCombineOp): ...
        try:
            mori.ops.EpDispatchCombineOp(None)
        except ferrywire.Unsupported as error:
            print(error)
    """
    assert "install MORI" in run(*COMPAT, sys.executable, "-c", code).stdout
