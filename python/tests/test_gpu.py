"""GPU memory from Python: on the test driver, whose memory the CPU cannot touch, and on a GPU."""

import os
import sys
from pathlib import Path

import pytest
from skips import skip_without_hardware
from support import FAKE_GPU, run

import ferrywire

CASES = FAKE_GPU / "cases.py"


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_device_memory_moves_by_every_route_into_the_package(drivers, transport):
    scenario = Path(__file__).with_name("scenarios") / "device_memory.py"
    output = run(
        sys.executable,
        scenario,
        drivers["hip"],
        env=os.environ | {"FERRYWIRE_TRANSPORTS": transport},
    )
    assert output.stdout.split() == ["refused", "dlpack", "interface", "mooncake", "nixl", "mori"]


@pytest.mark.parametrize("vendor", ["cuda", "hip"])
@pytest.mark.parametrize(
    "case",
    [
        "a_tensor_follows_the_current_stream_of_its_gpu",
        "reads_and_messages_follow_the_stream",
        "a_cache_on_two_gpus_follows_both_streams",
        "a_stream_may_be_named_or_refused",
        "other_arrays_follow_their_own_streams",
        "allocated_memory_is_viewed_and_ordered",
        "allocated_memory_follows_each_framework",
        "shards_move_between_gpus_and_hosts_by_every_route",
        "updates_and_tensors_follow_the_stream",
        "fp8_keeps_its_dtype",
        "other_threads_run_while_the_gpu_is_busy",
        "drop_ins_follow_the_streams_that_their_originals_do",
        "mooncake_batches_and_stream_calls_follow_their_streams",
        "remapped_memory_fails_in_each_front_ends_own_way",
        "mori_unmaps_what_its_owner_deregisters",
    ],
)
def test_on_a_stand_in(drivers, case, vendor):
    run(sys.executable, CASES, case, env=os.environ | {"TEST_GPU_LIBRARY": drivers[vendor]})


def test_allocate_takes_the_host_as_a_device_and_refuses_what_is_none(engine):
    for device in (None, "cpu"):
        region = engine.allocate(8, device=device, shared=False)
        assert bytes(region) == bytes(8) and not hasattr(region, "__cuda_array_interface__")
    for device in ("gpu", "cuda:", "cuda:-1", "hip:0", -1, 1 << 70):
        with pytest.raises(ValueError, match="device is"):
            engine.allocate(8, device=device)
    for device in (True, 0.0, b"cuda"):
        with pytest.raises(TypeError, match="device is"):
            engine.allocate(8, device=device)


def test_host_memory_follows_no_stream(pair):
    pair.peer.write(pair.local, 0, pair.remote, 0, 1 << 20, stream=0x1234).wait()
    assert (pair.target == pair.source).all()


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
