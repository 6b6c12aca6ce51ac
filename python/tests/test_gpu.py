"""GPU memory from Python: on the test driver, whose memory the CPU cannot touch, and on a GPU."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from skips import skip_without_hardware
from support import ROOT, run

import ferrywire


@pytest.fixture(scope="module")
def driver():
    built = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug/ferrywire-test-gpu"
    if built.exists():
        command = [built]
    elif shutil.which("cargo"):
        command = ["cargo", "run", "--quiet", "--package=ferrywire-test-gpu"]
    else:
        pytest.skip("needs cargo, to build the test driver")
    return dict(line.split("=") for line in run(*command, cwd=ROOT).stdout.splitlines())["hip"]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_device_memory_moves_by_every_route_into_the_package(driver, transport):
    scenario = Path(__file__).with_name("scenarios") / "device_memory.py"
    output = run(
        sys.executable, scenario, driver, env=os.environ | {"FERRYWIRE_TRANSPORTS": transport}
    )
    assert output.stdout.split() == ["refused", "dlpack", "interface", "mooncake", "nixl", "mori"]


def test_a_cuda_tensor_is_written_in_place(engine):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        skip_without_hardware("a GPU")
    source = torch.randn(4, 64, 128, dtype=torch.bfloat16, device="cuda")
    target = torch.zeros_like(source)
    torch.cuda.synchronize()
    with ferrywire.Engine() as other:
        other.register_pages(target, name="kv", axis=1)
        peer, local = engine.connect(other.address), engine.register_pages(source, axis=1)
        peer.write_pages(local, range(64), peer.pages("kv"), range(63, -1, -1)).wait()
    assert torch.equal(target, source.flip(1))
