"""One whole version or an error, whoever changes the tensors meanwhile."""

import types

import numpy as np
import pytest
from support import PATIENCE

import ferrywire
from ferrywire import Shard


@pytest.fixture
def sets(pair):
    here, there = np.zeros(1000), np.ones(1000)
    pair.local, pair.owned = (
        engine.register_tensors({"w": array}, name="weights")
        for engine, array in ((pair.near, here), (pair.far, there))
    )
    pair.remote = pair.peer.tensors("weights")
    return types.SimpleNamespace(
        **vars(pair),
        here=here,
        there=there,
        read=lambda **options: pair.peer.read_tensors(pair.local, pair.remote, **options),
        write=lambda **options: pair.peer.write_tensors(pair.local, pair.remote, **options),
    )


def assert_waits(transfer):
    with pytest.raises(ferrywire.Timeout):
        transfer.wait(0.02)
    assert transfer.version is None


def test_a_read_waits_for_the_update_and_tells_its_version(sets):
    assert sets.read().wait() == sets.owned.version == 0
    with sets.owned.update(version=7):
        read = sets.read(notify=b"read")
        assert_waits(read)
        assert sets.owned.version is None
        sets.there[:] = 7
        with pytest.raises(ValueError, match="already"), sets.owned.update():
            pass
    with sets.owned.update():  # It lets the read that was waiting go first.
        sets.there[:] = 8
    assert read.wait() == read.version == sets.local.version == sets.here[0] == sets.here[-1]
    assert sets.far.notification(0).data == b"read"
    assert sets.read().wait() == 8


def test_a_write_waits_for_an_update_at_either_end(sets):
    with sets.local.update(version=3):
        write = sets.write()
        assert_waits(write)
        sets.here[:] = 3
    assert write.wait() == sets.owned.version == 3 and (sets.there == 3).all()
    with sets.owned.update(version=4):
        write = sets.write()
        assert_waits(write)
        sets.there[:] = 4
    assert write.wait() == sets.owned.version == 3 and (sets.there == 3).all()


def test_after_a_failed_update_reads_fail_until_the_next(sets):
    with pytest.raises(KeyError), sets.owned.update(version=1):
        raise KeyError
    with pytest.raises(ferrywire.Closed, match="no whole version"):
        sets.read().wait()
    assert (sets.owned.version, sets.local.version) == (None, 0) and not sets.here.any()
    with sets.owned.update(version=2):
        pass
    assert sets.read().wait() == 2


@pytest.mark.parametrize("end", ["cancel", "owned", "local", "far"])
@pytest.mark.parametrize("updated", ["owned", "local"])
def test_a_transfer_that_waits_for_its_turn_can_be_ended(sets, updated, end):
    update = getattr(sets, updated).update()
    update.__enter__()
    write = sets.write()
    assert_waits(write)
    write.cancel() if end == "cancel" else getattr(sets, end).close()
    errors = {"cancel": ferrywire.Cancelled, "far": (ferrywire.Closed, ferrywire.PeerLost)}
    with pytest.raises(errors.get(end, ferrywire.Closed)):
        write.wait(PATIENCE)
    update.__exit__(KeyError, None, None)
    assert sets.there.all()


def test_shards_of_a_new_version_are_a_mixture_unless_they_land_in_an_update(sets):
    halves = [
        sets.near.register_tensors(
            {"w": np.full(500, 5.0)}, shards={"w": Shard([1000], [start])}, shared=False
        )
        for start in (0, 500)
    ]
    for half in halves:
        with half.update(version=5):
            pass
    sets.peer.write_tensors(halves[0], sets.remote).wait()
    with pytest.raises(ferrywire.Closed, match="no whole version"):
        sets.read().wait()

    with sets.owned.update(version=5):
        for half in halves:
            with sets.far.lease() as lease:
                sets.peer.write_tensors(half, sets.remote, lease=lease.id)
                lease.wait(PATIENCE)
    with sets.local.update(version=9):
        assert sets.read().wait(PATIENCE) == 5
    assert sets.local.version == 9 and (sets.here == 5).all()


def test_a_closed_lease_moves_nothing_and_spoils_no_version(sets):
    lease = sets.far.lease()
    lease.close()
    for start in (sets.read, sets.write):
        with pytest.raises(ferrywire.Closed, match="lease"):
            start(lease=lease.id).wait()
    assert sets.there.all() and not sets.here.any()
    assert sets.owned.version == sets.local.version == 0


READER = """
    engine = ferrywire.Engine()
    peer = engine.connect(sys.argv[1])
    local = engine.register_tensors({"w": bytearray(8)}, shared=False)
    read = peer.read_tensors(local, peer.tensors("weights"))
    peer.tensors("weights")
    print("asked")
    try:
        print(read.wait())
    except ferrywire.Closed as error:
        print(error)
"""


def test_a_dead_reader_holds_up_no_update(engine, start):
    owned = engine.register_tensors({"w": bytearray(8)}, name="weights")
    with owned.update():
        reader = start(READER, engine.address)
        reader.line()
        reader.freeze()
    reader.kill()
    with owned.update(timeout=float("inf")):
        pass
    assert owned.version == 2


def test_a_write_into_a_set_waits_for_a_frozen_reader_which_then_fails(start):
    # The reader is silent for as long as the write waits, and so may be lost as well.
    with ferrywire.Engine(timeout=1.5) as engine:
        memory = bytearray(8)
        owned = engine.register_tensors({"w": memory}, name="weights")
        local = engine.register_tensors({"w": b"new data"}, shared=False, writable=False)
        peer = engine.connect(engine.address)
        with owned.update():
            reader = start(READER.replace("Closed", "Error"), engine.address)
            reader.line()
            reader.freeze()
        write = peer.write_tensors(local, peer.tensors("weights"))
        assert write.wait(PATIENCE) == 0 and memory == b"new data"
        reader.thaw()
        assert not reader.line().isdigit()


def test_an_owner_keeps_only_so_many_waiting_transfers(engine):
    owned = engine.register_tensors({}, name="weights")
    local, peer = engine.register_tensors({}, shared=False), engine.connect(engine.address)
    remote = peer.tensors("weights")
    with owned.update():
        reads = [peer.read_tensors(local, remote) for _ in range(4097)]
        with pytest.raises(ferrywire.QueueFull):
            reads.pop().wait(PATIENCE)
    assert {read.wait(PATIENCE) for read in reads} == {1}
