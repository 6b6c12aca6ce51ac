"""Named tensors between any two shardings and layouts, checked against NumPy."""

import asyncio
import itertools
import pickle
import weakref

import numpy as np
import pytest
from support import pattern

import ferrywire
from ferrywire import Shard


def connect(pair, here, there, here_shards=None, there_shards=None):
    owned = pair.far.register_tensors(there, name="weights", shards=there_shards)
    local = pair.near.register_tensors(here, shared=False, shards=here_shards)
    return local, pair.peer.tensors("weights"), owned


def random_view(random, memory, shape):
    """A view with its dimensions in any order, each perhaps reversed or with gaps."""
    order = random.permutation(len(shape))
    steps = random.choice([1, 1, 1, -1, 2, -2], len(shape))
    outer = [shape[axis] * abs(steps[axis]) + random.integers(2) for axis in order]
    view = memory[: int(np.prod(outer))].reshape(outer).transpose(np.argsort(order))
    view = view[(..., *(slice(None, None, step) for step in steps))]
    return view[(..., *map(slice, shape))]


def random_box(random, whole):
    ends = [sorted(random.integers(size + 1, size=2)) for size in whole]
    return [
        (0, size) if random.integers(2) else tuple(it) for size, it in zip(whole, ends, strict=True)
    ]


def common_part(box, other):
    ends = [
        (max(a[0], b[0]) - a[0], min(a[1], b[1]) - a[0]) for a, b in zip(box, other, strict=True)
    ]
    return (..., *(slice(start, max(start, end)) for start, end in ends))


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("call", ["read", "write"])
def test_any_two_shards_exchange_their_common_part_and_nothing_else(pair, call, mapped):
    random, count = np.random.default_rng(mapped * 2 + len(call)), 300
    sizes = [4 << 20] * 2
    memories = [pattern(size, seed) for seed, size in enumerate(sizes)]
    if mapped:
        memories[1] = np.frombuffer(pair.far.allocate(sizes[1], name="pool"), np.uint8)
        memories[1][:] = pattern(sizes[1], 1)
    source, target = (1, 0) if call == "read" else (0, 1)
    expected = [memory.copy() for memory in memories]
    tensors, shards, used, moved = [{}, {}], [{}, {}], [0, 0], 0
    for name in map(str, range(count)):
        whole = random.integers(1, 7, random.integers(5))
        dtype = np.dtype(random.choice(["u1", "u2", "u4", "u8"]))
        boxes, copies = [random_box(random, whole) for _ in range(2)], []
        for side, box in enumerate(boxes):
            shape, seed = [end - start for start, end in box], random.integers(1 << 30)
            view, copy = (
                random_view(np.random.default_rng(seed), it[side][used[side] :].view(dtype), shape)
                for it in (memories, expected)
            )
            used[side] += 8 * int(np.prod([2 * size + 1 for size in shape]))
            tensors[side][name] = view
            shards[side][name] = Shard(whole, [start for start, _ in box])
            copies.append(copy)
        part = copies[source][common_part(boxes[source], boxes[target])]
        copies[target][common_part(boxes[target], boxes[source])] = part
        moved += part.nbytes

    local, remote, _ = connect(pair, *tensors, *shards)
    counter = "bytes_read" if call == "read" else "bytes_written"
    before = pair.peer.stats()[counter]
    assert getattr(pair.peer, f"{call}_tensors")(local, remote).wait() == 0
    assert all((memory == copy).all() for memory, copy in zip(memories, expected, strict=True))
    assert pair.peer.stats()[counter] - before == moved > 3000


def test_overlapping_destinations_are_refused_unless_tied_or_given_the_same_bytes(engine):
    random, outcomes = np.random.default_rng(1), []
    peer = engine.connect(engine.address)
    for _ in range(400):
        shapes = {name: random.integers(1, 4, 2) for name in "abc"[: random.integers(1, 4)]}
        places = [
            {name: (random.integers(12, 20), random.integers(-1, 6, 2)) for name in shapes}
            for _ in range(2)
        ]
        if random.integers(3) == 0:
            places[1] = places[0]
        if "b" in shapes and random.integers(3) == 0:
            shapes["b"], places[1]["b"] = shapes["a"], places[1]["a"]

        def views(memory, places, shapes=shapes):
            return {
                name: np.ndarray(shapes[name], np.uint8, memory, offset, strides)
                for name, (offset, strides) in places.items()
            }

        # Each byte of the source holds its own offset.
        source, target = np.arange(64, dtype=np.uint8), np.zeros(64, np.uint8)
        origins, offsets = (views(source, it) for it in places)
        last_of_each = {frozenset(it.flat): name for name, it in offsets.items()}.values()

        def pairs(names, offsets=offsets, origins=origins):
            return {
                it
                for name in names
                for it in zip(offsets[name].flat, origins[name].flat, strict=True)
            }

        with (
            engine.register_tensors(origins, name="source"),
            engine.register_tensors(views(target, places[1]), shared=False) as local,
        ):
            try:
                peer.read_tensors(local, peer.tensors("source")).wait()
            except ValueError as error:
                assert "share" in str(error) and not target.any()
                assert len(dict(pairs(shapes))) < len(pairs(shapes))
                outcomes.append("refused")
            else:
                assert set(zip(target.nonzero()[0], target[target > 0], strict=True)) == pairs(
                    last_of_each
                )
                outcomes.append("tied" if len(last_of_each) < len(shapes) else "moved")
    assert min(map(outcomes.count, ["refused", "tied", "moved"])) > 20


def test_a_large_transpose_crosses_many_frames(pair):
    matrix = pattern(300 * 401 * 2).view(np.uint16).reshape(300, 401)
    target, back = np.zeros((401, 300), np.uint16).T, np.zeros_like(matrix)
    local, remote, _ = connect(pair, {"w": matrix}, {"w": target})
    pair.peer.write_tensors(local, remote).wait()
    pair.peer.read_tensors(pair.near.register_tensors({"w": back}, shared=False), remote).wait()
    assert (target == matrix).all() and (back == matrix).all()


@pytest.mark.parametrize("call", ["read_tensors", "write_tensors"])
@pytest.mark.parametrize(
    "odd, message",
    [
        ({"w": np.ones(4, np.int16)}, '"w" is "int16" here, and "float16" at the peer'),
        ({"w": np.ones((2, 2), np.float16)}, r'"w" has the whole shape \[2, 2\] here, and \[4\]'),
        ({"x": np.ones(0)}, '"x" is not at the peer'),
    ],
)
def test_a_tensor_that_differs_is_named_and_nothing_moves(pair, call, odd, message):
    here, there = {"first": np.ones(3)} | odd, {"first": np.zeros(3), "w": np.zeros(4, np.float16)}
    local, remote, _ = connect(pair, here, there)
    with pytest.raises(ValueError, match=message):
        getattr(pair.peer, call)(local, remote)
    pair.peer.flush().wait()
    assert here["first"].all() and not there["first"].any()


@pytest.mark.parametrize(
    "tensors, shards, error, message",
    [
        ([np.ones(2)], None, TypeError, "maps names to arrays"),
        ({1: np.ones(2)}, None, TypeError, "name is a str"),
        ({"step": None}, None, TypeError, 'tensor "step"'),
        ({"w": b"fixed"}, None, ValueError, '"w".*read-only'),
        ({"w": np.ones(2)}, {"v": Shard([2], [0])}, ValueError, '"v", which is not among'),
        ({"w": np.ones(2)}, {"w": Shard([3], [2])}, ValueError, '"w".*does not fit'),
        ({"w": np.ones(2)}, {"w": Shard([2, 2], [0, 0])}, ValueError, '"w" has 1 dimensions'),
    ],
)
def test_bad_tensors_are_refused_and_leave_the_name_free(engine, tensors, shards, error, message):
    with pytest.raises(error, match=message):
        engine.register_tensors(tensors, name="weights", shards=shards)
    assert engine.register_tensors({}, name="weights").names == []


def test_a_shard_is_a_value():
    shard = Shard(shape=np.array([35, 22]), start=[18, 0])
    assert repr(shard) == "ferrywire.Shard(shape=(35, 22), start=(18, 0))"
    assert {pickle.loads(pickle.dumps(shard))} == {shard}
    for shape, start in ([2], [0, 0]), ([2], [-1]):
        with pytest.raises(ValueError):
            Shard(shape, start)


def test_rights_look_ups_and_closing(pair):
    weights = np.ones(8)
    owned = pair.far.register_tensors({"w": weights}, name="weights", writable=False)
    local = pair.near.register_tensors({"w": np.zeros(8)}, shared=False)
    remote = asyncio.run(pair.peer.tensors_async("weights"))
    assert (remote.name, remote.names, remote.nbytes) == ("weights", ["w"], 64)
    assert [it.name for it in pair.far.regions()] == ["target", "weights"]
    with pytest.raises(ferrywire.AccessDenied):
        pair.peer.write_tensors(local, remote)
    with pytest.raises(ferrywire.NotFound, match=r"peer\.tensors\(\)"):
        pair.peer.region("weights")

    owned.close()
    alive, weights = weakref.ref(weights), None
    assert owned.closed and alive() is None
    with pytest.raises(ferrywire.NotFound, match="no tensors"):
        pair.peer.tensors("weights")
    pair.far.register_tensors({"w": np.ones(8)}, name="weights")
    with pytest.raises(ferrywire.Closed):
        pair.peer.read_tensors(local, remote).wait()


def test_a_malformed_description_is_an_error(pair):
    # One region of 8 bytes, and in it the tensor "w" of 9 bytes.
    too_long = b"\x07\x01\x08\x01\x01w\x01b\x01\x00\x00\x01\x09\x00\x09\x02"
    pair.far.register(bytearray(4), name="2#7.0")
    for name, (description, message) in enumerate(
        [
            (b"\xff" * 40, "no description"),
            (too_long, "takes bytes 0..9 of memory that has 8"),
            (b"\x07\x01\x08\x00", "should have 8 bytes"),
            (np.zeros(65 << 20, np.uint8), "at most 64 MiB"),
        ]
    ):
        pair.far.register(description, name=f"{name}#tensors", writable=False)
        with pytest.raises(ValueError, match=message):
            pair.peer.tensors(str(name))


def test_thousands_of_separate_tensors_move_as_one_transfer(pair):
    here, there = ({str(n): np.full(3, n * sign) for n in range(2500)} for sign in (1, -1))
    local, remote, _ = connect(pair, here, there)
    pair.peer.write_tensors(local, remote, notify=b"all").wait()
    assert pair.far.notification(0).data == b"all"
    assert list(itertools.chain(*there.values())) == list(itertools.chain(*here.values()))
