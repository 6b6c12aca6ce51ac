"""Broadcasts between engines of one process, and to receivers that are killed or frozen."""

import contextlib
import hashlib
import itertools
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE, eventually, pattern

import ferrywire
from ferrywire import Shard

SIZE = 24 << 20


class End:
    def __init__(self, engine, arrays, shards=None):
        self.engine, self.arrays = engine, arrays
        self.tensors = engine.register_tensors(arrays, name="weights", shards=shards)

    def served(self):
        return self.engine.stats()["bytes_served"]


class Lab:
    def __init__(self, stack, transport):
        self.stack, self.transport, self.receivers = stack, transport, []
        self.pool = stack.enter_context(ThreadPoolExecutor(8))

    def engine(self, **settings):
        engine = ferrywire.Engine(transports=[self.transport], **settings)
        self.stack.callback(engine.close)
        return engine

    def open(self, arrays, **settings):
        self.source = End(self.engine(**settings), arrays)
        self.broadcast = self.source.engine.broadcast(self.source.tensors)

    def join(self, arrays=None, shards=None, relay=True):
        arrays = arrays or {name: np.zeros_like(it) for name, it in self.source.arrays.items()}
        end = End(self.engine(), arrays, shards)
        peer = end.engine.connect(self.source.engine.address)
        end.subscription = peer.subscribe("weights", end.tensors, relay=relay)
        self.receivers.append(end)
        return end

    def publish(self, version):
        with self.source.tensors.update(version):
            for seed, array in enumerate(self.source.arrays.values(), start=100 * version):
                array[...] = pattern(array.nbytes, seed).view(array.dtype).reshape(array.shape)

    def listen(self, end, **options):
        return self.pool.submit(end.subscription.receive, PATIENCE, **options)

    def sync(self, version, **options):
        self.publish(version)
        calls = [self.listen(end) for end in self.receivers]
        delivery = self.broadcast.send(PATIENCE, **options)
        assert [call.result() for call in calls] == [version] * len(calls)
        assert all(end.tensors.version == version for end in self.receivers)
        assert delivery.version == version
        return delivery

    def assert_equal(self, end):
        for name, array in self.source.arrays.items():
            assert np.array_equal(end.arrays[name], array), name


@pytest.fixture(params=["shm", "tcp"])
def lab(request):
    with contextlib.ExitStack() as stack:
        yield Lab(stack, request.param)


def flat(nbytes=SIZE):
    return {"w": np.zeros(nbytes, np.uint8)}


def test_the_source_sends_one_copy_and_relays_pass_it_on(lab):
    lab.open(flat())
    ends = [lab.join() for _ in range(3)]
    lab.broadcast.wait_for(3, timeout=0)
    versions = itertools.count(1)

    def sends_one_copy():
        seen, before = [], lab.source.served()
        delivery = lab.sync(next(versions), progress=lambda *now: seen.append(now))
        assert sorted(delivery.updated) == sorted(end.engine.address for end in ends)
        assert not delivery.failed
        assert seen == sorted(seen) and seen[-1] == (3 * SIZE, 3 * SIZE)
        for end in ends:
            lab.assert_equal(end)
        return lab.source.served() - before < 1.1 * SIZE

    # On a busy machine a receiver may be late, and is then fed by the source.
    for _ in range(2):
        eventually(sends_one_copy)


def test_a_receiver_deals_with_no_third_party_unless_its_program_agrees(lab):
    lab.open(flat(4 << 20))
    private = [lab.join(relay=False), lab.join(), lab.join(), lab.join(relay=False)][::3]
    lab.sync(1)
    for end in private:
        lab.assert_equal(end)
        assert [peer.address for peer in end.engine.peers()] == [lab.source.engine.address]


def test_a_source_cannot_make_such_a_receiver_dial(engine):
    with ferrywire.Engine() as source, socket.create_server(("127.0.0.1", 0)) as third:
        source.register_tensors(flat(8), name="weights")
        local = engine.register_tensors(flat(8), name="weights")
        subscription = engine.connect(source.address).subscribe("weights", local)
        peer, join = eventually(source.peers)[0], bytearray(99)
        door = hashlib.sha256(b"ferrywire broadcast weights").digest()[:8]
        length = peer.receive(
            int.from_bytes(door, "little"), source.register(join, name="j")
        ).wait()
        tag = sum((byte & 127) << 7 * at for at, byte in enumerate(join[2 : length - 2]))
        address = b"127.0.0.1:%d" % third.getsockname()[1]
        # An offer, and a start with pieces of 256 KiB that names a relay.
        peer.send(tag, b"\x01\x02")
        call = ThreadPoolExecutor(1).submit(subscription.receive, PATIENCE)
        peer.receive(tag, source.register(bytearray(99), name="ready")).wait()
        peer.send(tag, b"\x01\x04\x07\x80\x80\x10\x01%c%s\x01t\x09" % (len(address), address))
        assert call.exception(PATIENCE).cause == "protocol"
        third.setblocking(False)
        with pytest.raises(BlockingIOError):
            third.accept()


@pytest.mark.parametrize("seed", range(4))
def test_receivers_of_any_shards_and_strides_get_their_parts(lab, seed):
    rng = random.Random(seed)

    def zeros(shape):
        order = rng.sample(range(len(shape) - 1), len(shape) - 1) + [len(shape) - 1]
        array = np.zeros([shape[it] for it in order], np.int32).transpose(np.argsort(order))
        return array[::-1] if len(shape) > 1 and rng.random() < 0.3 else array

    shapes = {"bias": (7,), "matrix": (700, 500), "experts": (3, 400, 300), "empty": (0, 4)}
    lab.open({name: zeros(shape) for name, shape in shapes.items()} | {"step": np.array(0)})
    boxes = [{name: [slice(0, size) for size in shape] for name, shape in shapes.items()}]
    for _ in range(4):
        box = {name: list(ranges) for name, ranges in rng.choice(boxes).items()}
        for ranges in box.values():
            axis = rng.randrange(len(ranges))
            start, stop = ranges[axis].start, ranges[axis].stop
            cut = rng.randint(start, stop)
            ranges[axis] = rng.choice([slice(start, cut), slice(cut, stop), slice(start, stop)])
        boxes.append(box)
    for box in boxes:
        arrays = {name: zeros([it.stop - it.start for it in box[name]]) for name in box}
        shards = {name: Shard(shapes[name], [it.start for it in box[name]]) for name in box}
        lab.join(arrays | {"step": np.array(0)}, shards)
    assert not lab.sync(1).failed
    for end, box in zip(lab.receivers, boxes, strict=True):
        for name, array in end.arrays.items():
            assert np.array_equal(array, lab.source.arrays[name][tuple(box.get(name, ()))]), name


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_relay_with_tied_tensors_passes_on_only_what_the_source_has(lab, is_tied):
    first, last, own, other = (np.zeros(4 << 20, np.uint8) for _ in range(4))
    lab.open({"first": first, "last": first if is_tied else last, "more": np.zeros(SIZE, np.uint8)})
    # Being larger, these two come first.
    tied = [
        lab.join({"first": it, "last": it, "more": np.zeros(SIZE, np.uint8)}) for it in (own, other)
    ]
    apart = lab.join({"first": np.zeros_like(own), "last": np.zeros_like(own)})
    lab.sync(1)
    assert all(np.array_equal(end.arrays["first"], lab.source.arrays["last"]) for end in tied)
    assert all(np.array_equal(it, lab.source.arrays[name]) for name, it in apart.arrays.items())


RECEIVER = """
    import numpy as np
    engine = ferrywire.Engine(transports=[sys.argv[1]])
    arrays = {"w": np.zeros(int(sys.argv[3]), np.uint8), "more": np.zeros(8, np.uint8)}
    weights = engine.register_tensors(arrays, name="weights")
    subscription = engine.connect(sys.argv[2]).subscribe("weights", weights, relay=True)
    print(engine.address)

    def fail(done, total):
        if 0 < done < total:
            os.kill(os.getpid(), int(sys.argv[4]))
        # The next call is then due at once, when a few pieces have landed.
        time.sleep(0.1)

    subscription.receive(progress=fail)
"""


@pytest.mark.parametrize("number", [9, 19], ids=["killed", "frozen"])
def test_a_relay_that_dies_or_freezes_fails_alone(lab, start, number):
    lab.open(flat() | {"more": np.zeros(8, np.uint8)})
    # It holds the most, so the others hang from it.
    child = start(RECEIVER, lab.transport, lab.source.engine.address, SIZE, number)
    address = child.line()
    ends = [lab.join(flat()) for _ in range(2)]
    lab.publish(1)
    calls = [lab.listen(end) for end in ends]
    sending = lab.pool.submit(lab.broadcast.send, PATIENCE)
    assert [call.result() for call in calls] == [1, 1]
    assert all(np.array_equal(end.arrays["w"], lab.source.arrays["w"]) for end in ends)
    child.kill()
    (failed,) = sending.result().failed.items()
    assert failed[0] == address and isinstance(failed[1], ferrywire.PeerLost)
    assert not lab.sync(2).failed and len(lab.broadcast.receivers()) == 2


def test_an_interrupted_relay_has_no_version_and_spoils_no_other(lab):
    lab.open(flat() | {"more": np.zeros(8, np.uint8)})
    relay, other = lab.join(), lab.join(flat())
    lab.publish(1)

    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt
        threading.Event().wait(0.1)

    def receive_then_scribble():
        with pytest.raises(KeyboardInterrupt):
            relay.subscription.receive(PATIENCE, progress=interrupt)
        relay.arrays["w"][:] = 0

    calls = lab.pool.submit(receive_then_scribble), lab.listen(other)
    delivery = lab.broadcast.send(PATIENCE)
    assert [call.result() for call in calls] == [None, 1] and relay.tensors.version is None
    assert np.array_equal(other.arrays["w"], lab.source.arrays["w"])
    assert "interrupted" in str(delivery.failed[relay.engine.address])
    assert not lab.sync(2).failed
    lab.assert_equal(relay)


def test_a_receiver_that_does_not_call_is_waited_for_once_and_may_come_back(lab):
    lab.open(flat(4096))
    absent = lab.join()
    assert "within 10ms" in str(lab.broadcast.send(0.01).failed[absent.engine.address])
    lab.receivers.clear()
    lab.join()
    assert "has not called" in str(lab.sync(1).failed[absent.engine.address])

    for peer in lab.source.engine.peers():
        peer.flush().wait()
    with pytest.raises(ferrywire.Timeout):
        absent.subscription.receive(0)
    absent.engine.peers()[0].flush().wait()
    assert absent.tensors.version == 0 and not absent.arrays["w"].any()
    lab.receivers.append(absent)
    assert not lab.sync(2).failed
    lab.assert_equal(absent)


def test_an_update_that_cannot_wait_fails_the_broadcast_and_nobody_keeps_a_mixture(lab):
    lab.open(flat())
    end = lab.join()

    def update_midway(done, total):
        if end.tensors.version is None:
            with lab.source.tensors.update(2, timeout=0):
                lab.source.arrays["w"][:] = 2

    def until_updated(done, total):
        if end.tensors.version is None:
            eventually(lambda: lab.source.tensors.version == 2)

    call = lab.listen(end, progress=until_updated)
    with pytest.raises(ferrywire.Closed, match="were updated"):
        lab.broadcast.send(PATIENCE, progress=update_midway)
    assert isinstance(call.exception(), ferrywire.Error) and end.tensors.version is None


def test_closing_either_end_is_told_to_the_other(lab):
    lab.open(flat(4096))
    leaver, stayer = lab.join(), lab.join()
    leaver.subscription.close()
    eventually(lambda: lab.broadcast.receivers() == [stayer.engine.address])
    with pytest.raises(ferrywire.Timeout, match="fewer than 2"):
        lab.broadcast.wait_for(2, timeout=0)
    call = lab.listen(stayer)
    lab.broadcast.close()
    assert "has closed the broadcast" in str(call.exception())
    for closed in (lab.broadcast.send, leaver.subscription.receive, stayer.subscription.wait):
        with pytest.raises(ferrywire.Closed):
            closed()


def test_what_cannot_work_is_refused_at_once(engine):
    with ferrywire.Engine() as source:
        half = {"w": np.zeros(4, np.uint8)}
        weights = source.register_tensors(half, name="weights", shards={"w": Shard([8], [0])})
        peer = engine.connect(source.address)
        whole = engine.register_tensors(flat(8), name="whole")
        hidden = engine.register_tensors(half, shared=False, shards={"w": Shard([8], [0])})
        with pytest.raises(ValueError, match='"w" holds'):
            peer.subscribe("weights", whole)
        with pytest.raises(ferrywire.NotFound):
            peer.subscribe("other", whole)
        with pytest.raises(ValueError, match="cannot be relayed"):
            peer.subscribe("weights", hidden, relay=True)
        with pytest.raises(ValueError, match="cannot be broadcast"):
            engine.broadcast(hidden)
        with pytest.raises(ValueError, match="another engine"):
            engine.broadcast(weights)
        vast = dict.fromkeys("abcdefgh", np.broadcast_to(np.uint8(0), 1 << 50))
        source.register_tensors(vast | half, name="vast", writable=False)
        with pytest.raises(ValueError, match="would cut"):
            peer.subscribe("vast", engine.register_tensors(flat(4), name="small"))
        broadcast = source.broadcast(weights)
        with pytest.raises(TypeError, match="progress is"):
            broadcast.send(progress=True)
        with contextlib.suppress(KeyError), weights.update():
            raise KeyError
        with pytest.raises(ferrywire.Closed):
            broadcast.send()
