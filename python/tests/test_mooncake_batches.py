"""The Mooncake drop-in's batches, notifications, managed buffers and topology."""

import json
import mmap

import numpy as np
import pytest
from drop_ins import SIZE, Far, Mooncake
from support import eventually, pattern

from ferrywire.compat import mooncake
from ferrywire.compat.mooncake import TransferEngine, TransferNotify, TransferOpcode


@pytest.fixture
def near():
    side = Mooncake("near")
    side.memory[:] = pattern(SIZE).tobytes()
    side.offer()
    return side


@pytest.fixture
def far():
    side = Mooncake("far")
    side.offer()
    return side


def test_batches_move_their_blocks_and_report_their_end_once(near, far, caplog):
    engine, sent = near.engine, near.memory[:]
    ids = [
        engine.transfer_submit_write(far.card(), near.base, far.base, 8),
        engine.batch_transfer_async_write(far.card(), [near.base + 8], [far.base + 8], [8]),
        engine.batch_transfer_async(
            far.card(), [near.base + 16], [far.base + 16], [8], mooncake.Write
        ),
    ]
    assert all(ids) and engine.get_batch_transfer_status(ids + ids) == 0
    assert far.memory[:25] == sent[:24] + b"\0"
    local, remote = [near.base + 100, near.base + 108], [far.base + 8, far.base]
    batch = engine.batch_transfer_async_read(far.card(), local, remote, [8, 8])
    assert eventually(lambda: engine.transfer_check_status(batch)) == 1
    assert near.memory[100:116] == sent[8:16] + sent[:8]
    assert engine.transfer_check_status(batch) == -1 and "freed" in caplog.text
    assert engine.get_batch_transfer_status([]) == 0 > engine.get_batch_transfer_status([0])


def test_a_bad_batch_gives_no_id_or_fails_later(near, far, monkeypatch):
    write = near.engine.batch_transfer_async_write
    assert write(far.card(), [8], [far.base], [8]) == 0
    assert write(far.card(), [near.base], [far.base], [8, 8]) == 0
    assert write("no port", [near.base], [far.base], [8]) == 0
    bad, good = (write(far.card(), [near.base], [at], [8]) for at in (8, far.base))
    monkeypatch.setattr(mooncake._batches, "_MOST_BATCHES", 2)
    assert write(far.card(), [near.base], [far.base], [8]) == 0
    assert near.engine.get_batch_transfer_status([bad, good]) == -1
    assert far.memory[:8] == near.memory[:8] and write(far.card(), [near.base], [far.base], [8])


def test_no_batch_call_waits_for_a_frozen_peer(start, monkeypatch):
    monkeypatch.setenv("FERRYWIRE_TIMEOUT", "1000")
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "1000")
    near, far = Mooncake("near"), Far(start, Mooncake)
    near.memory[:4] = b"late"
    near.offer()
    far.process.freeze()
    assert near.engine.warmup_efa_segment(far.card) == 0
    batch = near.engine.transfer_submit_write(far.card, near.base, far.whole[0], 4)
    assert batch and near.engine.transfer_check_status(batch) == 0
    far.process.thaw()
    eventually(lambda: far.memory[:4] == b"late")
    assert near.engine.get_batch_transfer_status([batch]) == 0


def test_a_batch_that_times_out_has_ended_by_the_time_it_says_so(start, monkeypatch):
    monkeypatch.setenv("FERRYWIRE_TIMEOUT", "1000")
    near, far = Mooncake("near"), Far(start, Mooncake)
    near.offer()
    far.memory[:] = b"f" * SIZE
    assert near.engine.send_probe(far.card) == 0
    far.process.freeze()
    with monkeypatch.context() as hurried:
        hurried.setattr(near.engine, "_seconds", 0.05)
        batch = near.engine.batch_transfer_async_read(far.card, [near.base], [far.whole[0]], [SIZE])
    assert eventually(lambda: near.engine.transfer_check_status(batch)) == -2
    far.process.thaw()
    assert near.engine.transfer_sync_read(far.card, near.base, far.whole[0], 1) == 0
    assert near.memory[:] == b"f" + bytes(SIZE - 1)


def test_a_notification_follows_its_transfer_and_only_a_good_one(near, far):
    notes = [TransferNotify("né", "a\0b"), TransferNotify(), TransferNotify(name="", msg="x")]
    sync, batch = near.engine.transfer_sync, near.engine.batch_transfer_sync
    assert sync(far.card(), near.base, 8, 8, TransferOpcode.Write, TransferNotify("bad", "")) < 0
    assert sync(far.card(), near.base, far.base, 8, TransferOpcode.Write, notes[0]) == 0
    assert batch(far.card(), [near.base + 8], [far.base], [8], TransferOpcode.Read, notes[1]) == 0
    assert batch(far.card(), [], [], [], TransferEngine.TransferOpcode.Write, notes[2]) == 0
    assert sync(far.card(), near.base, far.base, 8, TransferOpcode.Write) == 0
    assert far.engine.get_notifies() == notes and far.engine.get_notifies() == []
    assert near.memory[:16] == far.memory[:8] * 2


def test_a_stream_call_moves_its_blocks_or_raises(near, far):
    near.engine.batch_transfer_write_on_cuda(far.card(), [near.base], [far.base], [8])
    near.engine.transfer_read_on_cuda(far.card(), near.base + 8, far.base, 8)
    assert near.memory[:16] == far.memory[:8] * 2
    with pytest.raises(RuntimeError, match="0x8 is not in memory"):
        near.engine.transfer_write_on_cuda(far.card(), near.base, 8, 8)


def test_managed_buffers_are_reachable_until_they_are_freed(near):
    far = Mooncake("far")
    engine = far.engine
    assert near.engine.get_first_buffer_address(far.card()) == 0
    buffers = [engine.allocate_managed_buffer(size) for size in (16, 0, 1 << 20)]
    assert all(buffers) and engine.allocate_managed_buffer(1 << 62) == 0
    for asker in (near.engine, engine):
        assert asker.get_first_buffer_address(far.card()) == buffers[0]
    assert engine.write_bytes_to_buffer(buffers[0], b"0123456789", 9) == 0
    assert near.engine.transfer_sync_write(far.card(), near.base, buffers[0], 4) == 0
    assert engine.read_bytes_from_buffer(buffers[0], 10) == near.memory[:4] + b"45678\0"
    assert engine.unregister_memory(buffers[0]) < 0 == engine.free_managed_buffer(buffers[0], 16)
    assert engine.free_managed_buffer(buffers[0], 16) < 0
    assert near.engine.transfer_sync_write(far.card(), near.base, buffers[0], 4) < 0
    assert near.engine.get_first_buffer_address(far.card()) == buffers[1]


def test_a_freed_buffer_gives_its_memory_back(near):
    def mapped():
        with open("/proc/self/statm") as sizes:
            return int(sizes.read().split()[0]) * mmap.PAGESIZE

    buffer = near.engine.allocate_managed_buffer(1 << 30)
    with_it = mapped()
    assert near.engine.free_managed_buffer(buffer, 1 << 30) == 0
    assert mapped() < with_it - (1 << 29)


def test_copying_at_a_bad_address_is_an_error_and_not_a_crash(near):
    constant = np.frombuffer(mmap.mmap(-1, SIZE, prot=mmap.PROT_READ), np.uint8)
    for address, length in [(8, 1), (constant.ctypes.data, 1), (near.base, 2), (2**64 - 1, 1)]:
        assert near.engine.write_bytes_to_buffer(address, b"x", length) < 0
    with pytest.raises(ValueError, match="0x8"):
        near.engine.read_bytes_from_buffer(8, 1)


def test_the_topology_gives_each_node_its_nearest_nics(tmp_path, monkeypatch):
    for node in (0, 1):
        (tmp_path / f"devices/system/node/node{node}").mkdir(parents=True)
        files = {
            "device/numa_node": node,
            "ports/1/state": "4: ACTIVE",
            "ports/1/link_layer": "InfiniBand",
            "ports/1/rate": "400 Gb/sec (4X NDR)",
            "ports/1/lid": "0x1",
            "ports/1/gids/0": "fe80:0000:0000:0000:0000:0000:0000:0001",
        }
        for name, text in files.items():
            path = tmp_path / f"class/infiniband/mlx5_{node}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
    monkeypatch.setenv("FERRYWIRE_SYSFS", str(tmp_path))
    both, one = (json.loads(TransferEngine().get_local_topology(it)) for it in (None, "mlx5_1"))
    assert (both["cpu:0"], both["cpu:1"]) == ([["mlx5_0"], ["mlx5_1"]], [["mlx5_1"], ["mlx5_0"]])
    assert one["cpu:0"] == one["cpu:1"] == [["mlx5_1"], []]
