import asyncio
import gc
import os

import numpy as np
import pytest
from support import run_python

import ferrywire


def test_many_transfers_are_awaited_at_once(pair):
    async def main():
        starts = range(0, 1 << 20, 512)
        transfers = [pair.peer.write(pair.local, at, pair.remote, at, 512) for at in starts]
        await asyncio.gather(*transfers)
        assert await transfers[0] is None

    asyncio.run(main())
    assert np.array_equal(pair.target, pair.source)


def test_an_await_sleeps_until_the_engine_wakes_it(engine, server):
    peer = engine.connect(server.address)
    local, remote = engine.allocate(8), peer.region("pool")
    server.freeze()
    transfer = peer.write(local, 0, remote, 0, 8)

    async def main():
        loop, turns = asyncio.get_running_loop(), []
        select = loop._selector.select
        loop._selector.select = lambda timeout: turns.append(timeout) or select(timeout)
        waiters = [asyncio.ensure_future(transfer) for _ in range(2)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.shield(transfer), 0.5)
        assert len(turns) < 12 and not transfer.done()
        server.thaw()
        await asyncio.gather(*waiters)

    asyncio.run(main())


def test_an_await_raises_what_wait_would(engine, server):
    peer = engine.connect(server.address)
    local, remote = engine.allocate(8), peer.region("pool")
    server.freeze()

    async def main():
        asyncio.get_running_loop().call_later(0.01, server.kill)
        await peer.write(local, 0, remote, 0, 8)

    with pytest.raises(ferrywire.PeerLost):
        asyncio.run(main())


def test_a_cancelled_await_loses_no_notification(pair):
    async def main():
        abandoned, *readers = (asyncio.create_task(pair.far.next_notification()) for _ in range(3))
        await asyncio.sleep(0)
        abandoned.cancel()
        pair.peer.notify(b"one")
        pair.peer.notify(b"two")
        assert {note.data for note in await asyncio.gather(*readers)} == {b"one", b"two"}
        asyncio.get_running_loop().call_later(0.01, pair.far.close)
        with pytest.raises(ferrywire.Closed):
            await pair.far.next_notification()

    asyncio.run(main())


def test_closed_loops_leave_no_descriptor(pair):
    async def main():
        await pair.peer.write(pair.local, 0, pair.remote, 0, 8)

    def descriptors_after(loops):
        for _ in range(loops):
            asyncio.run(main())
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    assert descriptors_after(1) >= descriptors_after(20)


async def awaiting(transfer):
    await transfer


async def by_wait_for(transfer):
    await asyncio.wait_for(transfer, 0.001)


async def by_wait_for_with_no_time(transfer):
    await asyncio.wait_for(transfer, 0)


async def by_timeout(transfer):
    async with asyncio.timeout(0):
        await transfer


async def by_a_failing_sibling(transfer):
    async def fail():
        raise TimeoutError

    async with asyncio.TaskGroup() as group:
        group.create_task(awaiting(transfer))
        group.create_task(fail())


async def by_cancelling_again_and_again(transfer):
    task = asyncio.create_task(awaiting(transfer))
    await asyncio.sleep(0)
    while task.cancel():
        await asyncio.sleep(0.001)
    await task


async def before_its_task_has_started(transfer):
    task = asyncio.ensure_future(transfer)
    task.cancel()
    await task


@pytest.fixture
def stuck_read(engine, server):
    """A read of zeros into ones, which cannot end until the server thaws."""
    peer, target = engine.connect(server.address), np.ones(64 << 20, np.uint8)
    local, remote = engine.register(target), peer.region("pool")
    peer.read(local, 0, remote, 0, 8).wait()
    server.freeze()
    return peer.read(local, 0, remote, 0, len(target))


@pytest.mark.parametrize(
    "cancel",
    [
        by_wait_for,
        by_wait_for_with_no_time,
        by_timeout,
        by_a_failing_sibling,
        by_cancelling_again_and_again,
        before_its_task_has_started,
    ],
)
def test_a_cancelled_await_ends_only_with_its_transfer(server, stuck_read, cancel):
    async def main():
        task = asyncio.create_task(cancel(stuck_read))
        for _ in range(20):
            await asyncio.sleep(0.001)  # The loop runs meanwhile.
        assert not task.done()
        server.thaw()
        with pytest.raises((TimeoutError, asyncio.CancelledError, ExceptionGroup)):
            await task
        assert stuck_read.done()

    asyncio.run(main())
    with pytest.raises(ferrywire.Cancelled):
        stuck_read.wait(0)


def test_the_end_of_a_loop_cancels_and_waits_for_its_transfers(server, stuck_read):
    async def main():
        task = asyncio.create_task(awaiting(stuck_read))
        await asyncio.sleep(0)

        def thaw_once_cancelled():
            if task.cancelling():
                loop.call_soon(server.thaw)
            else:
                loop.call_soon(thaw_once_cancelled)

        loop = asyncio.get_running_loop()
        loop.call_soon(thaw_once_cancelled)

    asyncio.run(main())
    with pytest.raises(ferrywire.Cancelled):
        stuck_read.wait(0)


def test_a_cancelled_await_reports_the_cancellation_if_the_peer_dies(server, stuck_read):
    async def main():
        task = asyncio.create_task(awaiting(stuck_read))
        await asyncio.sleep(0)
        task.cancel()
        server.kill()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert stuck_read.done()


def test_the_first_await_needs_no_descriptor():
    run_python("""
        import asyncio, resource
        engine = ferrywire.Engine(transports="tcp")
        peer = engine.connect(engine.address)

        async def main():
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
            note = asyncio.create_task(engine.next_notification())
            await asyncio.sleep(0)
            await peer.notify(b"hello")
            assert (await note).data == b"hello"

        asyncio.run(main())
    """)
