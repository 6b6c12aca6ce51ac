"""A pytest plugin: when `CI` is set, only a test that lacks a GPU or a NIC may be skipped.

Tests skip in pytest's usual ways, and `-ra` in pyproject.toml lists each skip with its reason.
"""

import os

import pytest

_HARDWARE = "needs hardware: "


def skip_without_hardware(what):
    pytest.skip(_HARDWARE + what)


def _judged(report):
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if _HARDWARE not in reason:
            report.outcome = "failed"
            report.longrepr = f"a test must not be skipped when CI is set. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _judged((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _judged((yield))
