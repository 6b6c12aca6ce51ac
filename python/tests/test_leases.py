import asyncio

import numpy as np
import pytest

import ferrywire

SIZE = 1 << 20


def write(pair, lease, count=1):
    return pair.peer.write(pair.local, [0] * count, pair.remote, 0, SIZE, lease=lease)


def test_a_lease_ends_with_its_write_or_read(pair):
    with pair.far.lease() as lease:
        assert not lease.done()
        with pytest.raises(ferrywire.Timeout):
            lease.wait(0.01)
        write(pair, bytearray(lease.id)).wait()
        assert lease.wait() is None
        assert lease.done()
    assert np.array_equal(pair.target, pair.source)
    assert lease.done()

    back, lease = np.zeros(SIZE, np.uint8), pair.far.lease()
    pair.peer.read(pair.near.register(back), 0, pair.remote, 0, SIZE, lease=lease.id).wait()
    lease.wait()
    assert np.array_equal(back, pair.source)


def test_a_lease_that_is_closed_dropped_or_unknown_lets_nothing_land(pair):
    with pair.far.lease() as closed:
        pass
    for name in (closed.id, pair.far.lease().id, bytes(16)):
        with pytest.raises(ferrywire.Closed, match="lease"):
            write(pair, name).wait()
    with pytest.raises(ferrywire.Closed):
        closed.wait()
    assert not closed.done()
    assert not pair.target.any()


def test_an_id_of_another_length_or_type_is_refused(pair):
    with pytest.raises(ValueError, match="16 bytes, not 3"):
        write(pair, b"abc")
    with pytest.raises(TypeError, match="a lease's id is bytes, not str"):
        write(pair, "0" * 16)


def test_awaiting_a_lease_gives_its_outcome_and_a_timeout_leaves_it_open(pair):
    async def main():
        async with pair.far.lease() as lease:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(lease, 0.01)
            assert await asyncio.gather(lease, write(pair, lease.id)) == [None, None]
        async with pair.far.lease() as lease:
            endless = write(pair, lease.id, 100_000)
            waiter = asyncio.ensure_future(lease)
        for failed in (waiter, endless):
            with pytest.raises(ferrywire.Closed):
                await failed

    asyncio.run(main())


def test_closing_the_engine_ends_its_leases():
    with ferrywire.Engine() as engine:
        lease = engine.lease()
    with pytest.raises(ferrywire.Closed):
        lease.wait()
    with pytest.raises(ferrywire.Closed):
        engine.lease()


def test_a_hundred_thousand_may_be_open(pair):
    leases = [pair.far.lease() for _ in range(100_000)]
    assert len({lease.id for lease in leases}) == len(leases)
    for place, lease in enumerate(leases[::100]):
        pair.peer.write(pair.local, place, pair.remote, place, 1, lease=lease.id)
    for lease in leases[::100]:
        lease.wait()
    assert sum(lease.done() for lease in leases[::50]) == 1000
    assert np.array_equal(pair.target[:1000], pair.source[:1000])
