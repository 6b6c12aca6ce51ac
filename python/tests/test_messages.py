"""Messages, atomics, signals and flushes."""

import asyncio

import numpy as np
import pytest
from support import PATIENCE, eventually

import ferrywire


@pytest.fixture
def back(pair):
    """The far end of the pair's connection."""
    return eventually(pair.far.peers)[0]


def test_messages_are_matched_by_tag_and_give_their_length(pair, back):
    large = back.receive(1, pair.owned, 100)
    small = back.receive(2**64 - 1, pair.owned, 0, 100)
    assert pair.peer.send(2**64 - 1, bytearray(b"hello")).wait() is None
    pair.peer.send(1, pair.local, 8, 500_000).wait()
    assert (small.wait(), large.wait()) == (5, 500_000)
    assert bytes(pair.target[:6]) == b"hello\0"
    assert np.array_equal(pair.target[100:500_100], pair.source[8:500_008])


def test_an_await_gives_the_value(pair, back):
    async def main():
        pair.peer.send(0, b"abc")
        pair.peer.send(0, b"")
        assert await back.receive(0, pair.owned) == 3
        assert await asyncio.wait_for(back.receive(0, pair.owned), PATIENCE) == 0
        loads = [pair.peer.atomic(pair.remote, at, "load", width=4) for at in (0, 4)]
        assert await asyncio.gather(*loads) == [int.from_bytes(b"abc", "little"), 0]

    asyncio.run(main())


def test_a_long_message_is_truncated(pair, back):
    pair.peer.send(0, b"hello")
    with pytest.raises(ferrywire.Truncated):
        back.receive(0, pair.owned, 0, 2).wait()
    assert bytes(pair.target[:3]) == b"he\0"


@pytest.mark.parametrize("width", [4, 8])
def test_each_atomic_gives_the_old_value(pair, width):
    old = 0
    for op, value, expected, new in [
        ("add", -1, None, 2 ** (8 * width) - 1),
        ("swap", np.int64(12), None, 12),
        ("and", 6, None, 4),
        ("or", 5, None, 5),
        ("xor", 3, None, 6),
        ("compare_swap", 9, 7, 6),
        ("compare_swap", 9, 6, 9),
        ("load", None, None, 9),
    ]:
        transfer = pair.peer.atomic(pair.remote, 8, op, value, expected=expected, width=width)
        assert (transfer.wait(), pair.owned.load(8)) == (old, new)
        old = new


def test_a_wrong_request_is_refused(pair):
    peer, local, remote = pair.peer, pair.local, pair.remote
    signal = ferrywire.Signal(remote, 0, "add", 1)
    for call, words in [
        (lambda: peer.atomic(remote, 0, "sub", 1), "op is load"),
        (lambda: peer.atomic(remote, 0, "add"), "needs the argument value"),
        (lambda: peer.atomic(remote, 0, "load", 1), "no value"),
        (lambda: peer.atomic(remote, 0, "compare_swap", 1), "needs the argument expected"),
        (lambda: peer.atomic(remote, 0, "swap", 1, expected=0), "compare_swap"),
        (lambda: peer.atomic(remote, 0, "add", 2**32, width=4), "32 bits"),
        (lambda: peer.atomic(remote, 0, "add", 1, width=2), "4 or 8"),
        (lambda: peer.atomic(remote, 4, "add", 1), "not aligned"),
        (lambda: local.load(1 << 20), "out of range"),
        (lambda: peer.send(-1, b""), "tag is negative"),
        (lambda: peer.send(0, b"abc", 1), "for a region"),
        (lambda: peer.receive(0, local, 2 << 20), "out of range"),
        (lambda: peer.write(local, 0, remote, 0, 8, notify=b"", signal=signal), "not both"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    assert not pair.target.any()


def test_a_signal_follows_its_data(pair):
    flags = pair.far.allocate(8, name="flags")
    signal = ferrywire.Signal(pair.peer.region("flags"), 0, "add", 1)
    pair.peer.write(pair.local, 0, pair.remote, 0, 1 << 20, signal=signal)
    eventually(lambda: flags.load(0))
    assert np.array_equal(pair.target, pair.source)
    pair.far.register_pages(np.zeros((4, 8)), name="kv")
    cache = pair.near.register_pages(np.ones((4, 8)))
    pair.peer.write_pages(cache, 0, pair.peer.pages("kv"), 1, signal=signal).wait()
    assert flags.load(0) == 2


def test_a_flush_waits_for_earlier_transfers_and_stats_outlast_the_peer(engine, server):
    peer = engine.connect(server.address)
    local, remote = engine.allocate(64), peer.region("pool")
    server.freeze()
    write = peer.write(local, 0, remote, 0, 64)
    flush = peer.flush()
    with pytest.raises(ferrywire.Timeout):
        flush.wait(0.05)
    server.thaw()
    assert flush.wait() is None and write.done()
    assert peer.stats().keys() == engine.stats()["peers"][0].keys()
    peer.close()
    assert peer.stats()["bytes_written"] == 64
