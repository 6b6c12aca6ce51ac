import os
import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest, skips
def test_call(): pytest.skip("needs a tool")
def test_import(): pytest.importorskip("no_such_module")
@pytest.mark.skipif(True, reason="needs a machine")
def test_mark(): pass
def test_hardware(): skips.skip_without_hardware("a GPU")
"""


def test_in_ci_only_hardware_tests_may_skip(tmp_path, pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("skips")
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('no_such_module')")

    def summary(ci):
        variables = {
            "CI": ci,
            "PYTHONPATH": str(Path(__file__).parent),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        command = [sys.executable, "-m", "pytest", "-pskips", "--continue-on-collection-errors"]
        done = subprocess.run(
            command,
            check=False,
            cwd=tmp_path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        return done.stdout.splitlines()[-1]

    assert " 5 skipped in " in summary("")
    assert " 2 failed, 1 skipped, 2 errors in " in summary("true")
