import contextlib
import os
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, Child, pattern, run

import ferrywire


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("FERRYWIRE_", "MC_", "MORI_", "UCX_", "NIXL_", "VLLM_", "SGLANG_")):
            monkeypatch.delenv(name)
    # A NIXL agent would otherwise listen on this host's own address.
    monkeypatch.setenv("FERRYWIRE_LISTEN", "127.0.0.1:0")


@pytest.fixture
def engine():
    with ferrywire.Engine() as engine:
        yield engine


@pytest.fixture(params=["shm", "tcp"])
def pair(request):
    """A connection from `near` to `far`, each with 1 MiB: a pattern here and zeros there."""
    with (
        ferrywire.Engine(transports=[request.param]) as near,
        ferrywire.Engine(transports=[request.param]) as far,
    ):
        source, target = pattern(1 << 20), np.zeros(1 << 20, np.uint8)
        owned = far.register(target, name="target")
        peer = near.connect(far.address)
        assert peer.transport == request.param
        yield types.SimpleNamespace(
            near=near,
            far=far,
            peer=peer,
            source=source,
            target=target,
            owned=owned,
            local=near.register(source),
            remote=peer.region("target"),
        )


@pytest.fixture
def start():
    """Starts Python code in a process that ends with the test."""
    with contextlib.ExitStack() as children:
        yield lambda code, *arguments: children.enter_context(Child(code, *arguments))


@pytest.fixture
def server(start):
    """Another process, with a 64 MiB region called "pool"."""
    child = start("""
        engine = ferrywire.Engine()
        engine.register(bytearray(64 << 20), name="pool")
        print(engine.address)
        sys.stdin.read()
    """)
    child.address = child.line()
    return child


@pytest.fixture(scope="session")
def drivers():
    """The stand-in GPU drivers' libraries, under "cuda" and "hip"."""
    built = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug/ferrywire-test-gpu"
    if built.exists():
        command = [built]
    elif shutil.which("cargo"):
        command = ["cargo", "run", "--quiet", "--package=ferrywire-test-gpu"]
    else:
        pytest.skip("needs cargo, to build the test driver")
    return dict(line.split("=") for line in run(*command, cwd=ROOT).stdout.splitlines())
