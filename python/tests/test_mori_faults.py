"""The MORI-IO drop-in's fences, and its reports of lost engines."""

import threading

import pytest
from drop_ins import SIZE, Far, Mori
from support import eventually

from ferrywire.compat import mori


def writer_to(target, name):
    """A side with a function that writes all of its memory to the target's."""
    side = Mori(name)
    side.memory[:] = b"w" * SIZE
    side.meet(target.card())
    local, remote = side.offer(), target.offer()
    side.push = lambda: side.write(local, remote, SIZE)
    return side


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_fenced_engine_alone_stays_out_until_it_is_unfenced(monkeypatch, transport):
    monkeypatch.setenv("FERRYWIRE_TRANSPORTS", transport)
    target = Mori("target")
    stale, other = writer_to(target, "stale"), writer_to(target, "other")
    assert stale.push() and other.push()
    result = target.engine.fence_remote_engine("stale")
    assert result.ok and (result.endpoints_fenced, result.endpoints_failed) == (1, 0)
    target.memory[:] = bytes(SIZE)
    assert not any(stale.push() for _ in range(3)) and target.memory[:] == bytes(SIZE)
    assert not writer_to(target, "stale").push() and other.push()
    again = target.engine.fence_remote_engine("stale")
    assert again.ok and again.endpoints_fenced == 0
    assert [target.engine.unfence_remote_engine("stale") for _ in range(2)] == [True, False]
    assert eventually(stale.push)


def test_nothing_lands_behind_a_fence_that_races_with_dials_and_writes():
    target = Mori("target")
    writer, stop = writer_to(target, "writer"), threading.Event()
    pushes = threading.Semaphore(0)

    def keep_writing():
        while not stop.is_set():
            writer.push()
            pushes.release()

    thread = threading.Thread(target=keep_writing)
    thread.start()
    try:
        for tries in range(30):
            target.engine.unfence_remote_engine("writer")
            for _ in range(tries % 3):
                pushes.acquire()
            target.engine.fence_remote_engine("writer")
            target.memory[:] = bytes(SIZE)
            while pushes.acquire(blocking=False):
                pass
            pushes.acquire()
            assert target.memory[:] == bytes(SIZE)
    finally:
        stop.set()
        thread.join()


def test_a_write_that_a_fence_cut_off_is_not_sent_again(start, monkeypatch):
    monkeypatch.setenv("FERRYWIRE_TIMEOUT", "1000")
    monkeypatch.setenv("MORI_IO_ENABLE_NOTIFICATION", "0")
    near, far = Mori("near"), Far(start, Mori)
    near.meet(far.card)
    whole = near.offer()
    assert near.write(whole, far.whole, 1)
    far.process.freeze()
    finish = near.start(False, whole, far.whole, SIZE)
    link = near.engine._remotes["far"].link
    # The frozen owner cannot fence, so cut the connection from this side, as its fence would.
    for peer in near.engine._engine.peers():
        peer.close()
    far.process.thaw()
    assert not finish() and link.transport is None


def test_a_dead_writer_is_safe_to_fence_and_a_key_never_seen_is_not(start):
    target, far = Mori("target"), Far(start, Mori)
    far(f"side.meet({target.card()!r})")
    assert far(f"side.write({far.whole!r}, {target.offer()!r}, 4)")
    far.process.kill()
    eventually(lambda: not target.engine._engine.peers())
    assert target.engine.fence_remote_engine("far").ok
    for _ in range(2):
        unknown = target.engine.fence_remote_engine("fra")
        assert not unknown.ok and not unknown.peer_known and "'fra'" in unknown.message
    assert not mori.IOEngine("idle", mori.IOEngineConfig()).fence_remote_engine("far").ok


def test_a_fence_ends_this_sides_transfers_and_later_ones_dial_again(start, monkeypatch):
    monkeypatch.setenv("FERRYWIRE_TIMEOUT", "1000")
    near, far = Mori("near"), Far(start, Mori)
    near.meet(far.card)
    whole = near.offer()
    assert near.write(whole, far.whole, 1)
    far.process.freeze()
    finish = near.start(True, whole, far.whole, SIZE)
    result = near.engine.fence_remote_engine("far")
    assert result.ok and result.endpoints_fenced == 1 and result.transfers_failed > 0
    assert not finish()
    near.engine.unfence_remote_engine("far")
    far.process.thaw()
    assert near.write(whole, far.whole, SIZE) and near.engine.pop_peer_failure() is None


@pytest.mark.parametrize("is_killed", [True, False])
def test_each_loss_of_an_engine_is_reported_once(start, is_killed):
    near = Mori("near")
    whole = near.offer()
    for _ in range(2):
        far = Far(start, Mori)
        near.meet(far.card)
        assert near.write(whole, far.whole, 1) and near.engine.pop_peer_failure() is None
        if is_killed:
            far.process.kill()
        else:
            far.process.stdin.close()
            far.process.wait()
            assert not near.write(whole, far.whole, 1)
        event = eventually(near.engine.pop_peer_failure)
        assert event.remote_engine_key == "far" and "127.0.0.1" in event.detail
        assert event.reason == mori.PeerFailureReason.PEER_UNREACHABLE
        assert not near.write(whole, far.whole, 1) and near.engine.pop_peer_failure() is None
