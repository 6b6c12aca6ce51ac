"""What a server needs so that it never blocks its loop or polls."""

import asyncio
import errno
import gc
import pickle
import select
import socket
import threading
import warnings
import weakref

import numpy as np
import pytest
from support import PATIENCE, eventually

import ferrywire


async def stays_pending(awaitable):
    """Start it, and show that the loop runs while it waits."""
    task = asyncio.ensure_future(awaitable)
    for _ in range(20):
        await asyncio.sleep(0.001)
    assert not task.done()
    return task


def test_connecting_and_looking_up_leave_the_loop_running(engine, server):
    async def main():
        server.freeze()
        connecting = await stays_pending(engine.connect_async(server.address))
        server.thaw()
        peer = await connecting
        server.freeze()
        region = await stays_pending(peer.region_async("pool"))
        pages = await stays_pending(peer.pages_async("pool"))
        server.thaw()
        assert (await region).nbytes == 64 << 20
        with pytest.raises(ferrywire.NotFound, match=r"peer\.region"):
            await pages

    asyncio.run(main())


def test_an_awaited_lookup_tells_a_cache_from_a_region(pair):
    pair.far.register_pages(np.zeros((5, 8)), name="kv")

    async def main():
        assert (await pair.peer.pages_async("kv")).count == 5
        with pytest.raises(ferrywire.NotFound, match=r"peer\.pages"):
            await pair.peer.region_async("kv")

    asyncio.run(main())


def test_a_cancelled_connect_is_given_up(engine):
    async def main(listener):
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        task = await stays_pending(engine.connect_async(address, timeout=10 * PATIENCE))
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as cancelled:
            await task
        return cancelled  # Its traceback holds the coroutine's frame.

    with socket.create_server(("127.0.0.1", 0)) as listener:
        _held = asyncio.run(main(listener))
        with listener.accept()[0] as dialled:
            dialled.settimeout(PATIENCE)
            while dialled.recv(4096):
                pass
    assert engine.peers() == []


def test_events_can_be_polled_waited_for_and_iterated(engine):
    events = engine.events()
    assert events.poll() is None
    with pytest.raises(ferrywire.Timeout, match="within 150ms"):
        events.wait(0.15)
    with ferrywire.Engine() as client:
        client.connect(engine.address)
        came = events.wait(PATIENCE)
        assert (came.kind, came.error, came.peer.error) == ("connected", None, None)
    left = eventually(events.poll)
    assert (left.kind, left.peer, left.error.cause) == ("disconnected", came.peer, "peer_closed")
    with ferrywire.Engine() as other:
        engine.connect(other.address)
        engine.close()
    assert [event.kind for event in events] == ["connected", "disconnected"]


def test_a_task_learns_that_a_peer_has_died(engine, server):
    async def watch(events):
        return [(event.kind, event.peer) async for event in events]

    async def main():
        watcher = asyncio.create_task(watch(engine.events()))
        peer = await engine.connect_async(server.address)
        closed = await stays_pending(peer.wait_closed())
        server.kill()
        error = await closed
        assert isinstance(error, ferrywire.PeerLost)
        assert (error.peer, error.cause) == (peer.address, "hung_up")
        await stays_pending(watcher)
        await engine.close_async()
        assert await watcher == [("connected", peer), ("disconnected", peer)]

    asyncio.run(main())


def test_an_error_carries_its_peer_cause_and_errno(engine):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(ferrywire.PeerLost) as raised:
            engine.connect(address)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.peer, error.cause, error.errno) == (address, "unreachable", errno.ECONNREFUSED)


def test_a_completion_queue_gives_transfers_as_they_end(engine, server):
    peer, own = engine.connect(server.address), engine.connect(engine.address)
    local, remote = engine.allocate(8, shared=False), peer.region("pool")
    queue = ferrywire.CompletionQueue()
    server.freeze()
    slow = peer.write(local, 0, remote, 0, 8)
    queue.push("slow", slow)
    queue.push(["quick"], own.notify(b""))
    key, quick = queue.wait(PATIENCE)
    assert (key, quick.wait(0), len(queue), queue.poll()) == (["quick"], None, 1, None)
    assert not select.select([queue], [], [], 0.05)[0]
    with pytest.raises(ferrywire.Timeout):
        queue.wait(0)
    with pytest.raises(ferrywire.Timeout, match="after 150ms") as late:
        slow.wait(0.15)
    assert late.value.peer == peer.address and type(late.value) is ferrywire.Timeout
    server.kill()
    assert select.select([queue], [], [], PATIENCE)[0]
    assert (queue.poll(), len(queue)) == (("slow", slow), 0)
    with pytest.raises(ferrywire.PeerLost):
        slow.wait(0)


def test_a_completion_queue_in_a_cycle_is_collected(pair):
    class Owner:
        pass

    owner = Owner()
    owner.queue = ferrywire.CompletionQueue()
    owner.queue.push(owner, pair.peer.notify(b""))
    alive = weakref.ref(owner)
    del owner
    gc.collect()
    assert alive() is None


def test_ready_waits_while_the_queue_is_long(engine, server):
    peer = engine.connect(server.address)
    local, remote = engine.allocate(64 << 20, shared=False), peer.region("pool")
    peer.ready().wait(PATIENCE)

    async def main():
        server.freeze()
        while (ready := peer.ready()).done():
            for _ in range(1000):
                peer.write(local, 0, remote, 0, 32 << 10)
        waiting = await stays_pending(ready)
        server.thaw()
        await waiting

    asyncio.run(main())


@pytest.mark.parametrize("which", ["engine", "peer", "region"])
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_async_with_waits_for_transfers_and_always_closes(engine, server, which, is_cancelled):
    peer = engine.connect(server.address)
    local, remote = engine.register(bytearray(8), name="local"), peer.region("pool")
    owner = {"engine": engine, "peer": peer, "region": local}[which]
    transfers = []

    async def block():
        async with owner as entered:
            assert entered is owner
            transfers.append(peer.write(local, 0, remote, 0, 8))

    async def main():
        server.freeze()
        task = await stays_pending(block())
        if is_cancelled:
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
        else:
            server.thaw()
            await task
            transfers[0].wait(0)

    asyncio.run(main())
    assert (local if which == "region" else peer).closed
    server.thaw()


def test_a_cancelled_close_ends_only_once_it_has_closed():
    may_end = threading.Event()

    class Slow:
        def close(self):
            may_end.wait(PATIENCE)

    async def main():
        task = await stays_pending(ferrywire._loops.close(Slow()))
        task.cancel()
        await stays_pending(task)
        may_end.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())


def test_closing_a_cache_can_be_awaited(engine):
    async def main():
        first, second = bytearray(8), bytearray(8)
        await engine.register_pages(first).close_async()
        async with engine.register_pages(second):
            pass
        first.clear()
        second.clear()

    asyncio.run(main())


def test_unshared_memory_is_hidden_and_released_after_its_transfers(pair):
    back = eventually(pair.far.peers)[0]
    source = pair.source.copy()
    alive = weakref.ref(source)
    local = pair.near.register(source, name="mine", shared=False)
    cache = pair.near.register_pages(np.ones((2, 8)), name="kv", shared=False)
    for look_up, name in [(back.region, "mine"), (back.region, "kv"), (back.pages, "kv")]:
        with pytest.raises(ferrywire.NotFound):
            look_up(name)
    there = np.zeros((2, 8))
    pair.far.register_pages(there, name="kv")
    pair.peer.write_pages(cache, 0, pair.peer.pages("kv"), 1).wait()
    assert there[1].all()
    transfer = pair.peer.write(local, 0, pair.remote, 0, 1 << 20)
    del source, local
    transfer.wait()
    assert np.array_equal(pair.target, pair.source)
    eventually(lambda: alive() is None)


def test_dropped_registrations_can_be_found_and_closed(engine):
    memory = bytearray(8)
    engine.register(memory, name="b")
    engine.register_pages(np.zeros((2, 8)), name="c")
    kept = engine.allocate(8, name="a")
    _unshared = engine.allocate(8, shared=False)
    a, b, c = engine.regions()
    assert (a.name, len(memoryview(a)), b.name, c.count) == ("a", 8, "b", 2)
    for found in a, b, c:
        found.close()
    memory.clear()
    assert kept.closed and engine.regions() == []


def test_only_an_open_unnamed_registration_warns_when_dropped(engine):
    gc.collect()
    for register in engine.register, engine.register_pages:
        with pytest.warns(ResourceWarning, match="dropped while open"):
            register(bytearray(8))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.allocate(8, name="named")
        engine.allocate(8, shared=False)
        engine.allocate(8).close()
        assert len(engine.regions()) == 3
    assert not caught


def test_memory_that_a_frozen_peer_is_copying_into_is_reported_busy(start):
    writer = start("""
        engine = ferrywire.Engine()
        local = engine.allocate(16 << 20, shared=False)
        while name := input():
            peer = engine.connect(input())
            remote = peer.pages(name)
            cache = engine.register_pages([memoryview(local).cast("B", (1, 16 << 20))] * 2)
            print("writing")
            try:
                while True:
                    peer.write_pages(cache, 0, remote, 0).wait()
            except ferrywire.Error:
                cache.close()
    """)
    with ferrywire.Engine(timeout=1) as engine:
        # The writer is nearly always inside a copy when it is frozen.
        for attempt in range(20):
            pool = engine.allocate(32 << 20, name=f"pool{attempt}")
            layers = np.frombuffer(pool, np.uint8).reshape(2, 1, -1)
            layers[:, :, -1] = 1
            cache = engine.register_pages(list(layers), name="kv")
            writer.ask(f"kv\n{engine.address}")
            eventually(lambda layers=layers: not layers[:, :, -1].any())
            writer.freeze()
            try:
                cache.close()
            except ferrywire.MemoryBusy as error:
                assert isinstance(error, ferrywire.Timeout) and error.cause == "memory_busy"
                assert cache.closed  # Every layer, also those behind the busy one.
                break
            finally:
                writer.thaw()
            pool.close()
        else:
            pytest.fail("the writer was never frozen inside a copy")
        cache.close()


def test_a_wait_for_room_can_be_cancelled(engine, server):
    peer = engine.connect(server.address)
    local, remote = engine.allocate(32 << 10, shared=False), peer.region("pool")

    async def main():
        server.freeze()
        while (other := peer.ready()).done():
            for _ in range(1000):
                peer.write(local, 0, remote, 0, 32 << 10)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await peer.ready()
        assert not other.done()
        server.thaw()
        await other

    asyncio.run(main())


@pytest.mark.parametrize("awaits_again", [False, True])
def test_a_message_that_arrives_with_the_timeout_is_not_lost(pair, awaits_again):
    inbox = pair.far.allocate(8)
    eventually(pair.far.peers)
    (back,) = pair.far.peers()
    lengths = []

    async def main():
        # Both run in the loop's next round, before it hears of the message.
        asyncio.get_running_loop().call_soon(lambda: pair.peer.send(1, b"late").wait())
        async with asyncio.timeout(0):
            lengths.append(await back.receive(1, inbox))
            if awaits_again:
                await asyncio.sleep(PATIENCE)
        await asyncio.sleep(0.01)

    if awaits_again:
        with pytest.raises(TimeoutError):
            asyncio.run(main())
    else:
        asyncio.run(main())
    assert lengths == [4]
