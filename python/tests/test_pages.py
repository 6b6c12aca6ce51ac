import numpy as np
import pytest
from support import pattern, run_python

import ferrywire


def layers(count, shape, seed=None):
    size = int(np.prod(shape))
    fill = (lambda n: pattern(size, seed + n)) if seed else (lambda n: np.zeros(size, np.uint8))
    return [fill(number).reshape(shape) for number in range(count)]


@pytest.mark.parametrize("seed", range(5))
def test_pages_move_by_id_in_every_layer(pair, seed):
    rng = np.random.default_rng(seed)
    here, there = layers(4, (2, 30, 16, 8), seed=9), layers(4, (2, 50, 16, 8))
    local = pair.near.register_pages(here, axis=1)
    pair.far.register_pages(there, name="kv", axis=-3)
    remote = pair.peer.pages("kv")
    assert (local.count, remote.count, remote.block_nbytes) == (30, 50, 4 * 2 * 16 * 8)
    # Sorted ids have neighbours, which are merged.
    sources, targets = (np.sort(rng.permutation(count)[:25]) for count in (30, 50))
    pair.peer.write_pages(local, sources, remote, targets.tolist(), notify=b"done")
    assert pair.far.notification(30).data == b"done"
    expected = np.zeros_like(there)
    expected[:, :, targets] = np.array(here)[:, :, sources]
    assert np.array_equal(there, expected)
    with pytest.raises(ferrywire.Timeout):
        pair.far.notification(0)


def test_one_array_pairs_with_a_list_of_layers(pair):
    here, there = np.zeros((3, 2, 8, 64), np.uint8), layers(6, (10, 64), seed=1)
    pair.far.register_pages(there, name="kv", writable=False)
    local, remote = pair.near.register_pages(here, axis=2), pair.peer.pages("kv")
    pair.peer.read_pages(local, 5, remote, 9).wait()
    assert np.array_equal(here[:, :, 5].reshape(6, 64), np.array(there)[:, 9])
    with pytest.raises(ferrywire.AccessDenied):
        pair.peer.write_pages(local, 5, remote, 0).wait()


def test_a_wrong_request_moves_no_page(pair):
    there = layers(2, (8, 64))
    pair.far.register_pages(there, name="kv")
    remote = pair.peer.pages("kv")
    for arrays, sources, targets, words in [
        (layers(2, (8, 64), 1), [0, 8], [0, 1], r"local_ids\[1\] is 8, but the cache has 8 pages"),
        (layers(2, (9, 64), 1), [8], [8], r"remote_ids\[0\] is 8"),
        (layers(2, (8, 64), 1), [0, 1], 0, "2 items, but remote_ids has 1"),
        (layers(3, (8, 64), 1), [0], [0], "3 pages for each block id, but the peer's has 2"),
        (layers(1, (8, 64), 1) + layers(1, (8, 32), 1), [0], [0], "32 bytes in a page"),
    ]:
        with pytest.raises(ValueError, match=words):
            pair.peer.write_pages(pair.near.register_pages(arrays), sources, remote, targets)
    pair.peer.notify(b"").wait()
    assert not np.any(there)


def test_a_cache_is_registered_whole_or_not_at_all(pair):
    first = bytearray(64)
    for arrays, axis, words in [([first, bytes(64)], 0, "read-only"), ([first], 1, "no axis 1")]:
        with pytest.raises(ValueError, match=words):
            pair.far.register_pages(arrays, name="kv", axis=axis)
    first.clear()
    with pair.far.register_pages(layers(2, (8, 64)), name="kv") as cache:
        with pytest.raises(ValueError, match="kv"):
            pair.far.register_pages(layers(3, (4, 4)), name="kv")
        assert pair.peer.pages("kv").count == 8
    assert cache.closed
    with pytest.raises(ferrywire.NotFound, match="no paged cache"):
        pair.peer.pages("kv")


def test_a_fragmented_8192_token_request_goes_through_in_one_call():
    """SGLang's default page size on Llama 3.1 8B: 64 buffers x 8192 tokens = 524,288 x 2 KiB."""
    rng, tokens = np.random.default_rng(0), 8192
    here, there = np.zeros((2, 64, tokens, 256), np.uint64)
    here[:] = np.arange(1, 64 * tokens + 1).reshape(64, tokens, 1)
    sources, targets = rng.permutation(tokens), rng.permutation(tokens)

    def assert_moved(origins, destinations):
        expected = np.empty((64, tokens), np.uint64)
        expected[:, destinations] = here[:, origins, 0]
        for layer, stamps in zip(there, expected, strict=True):
            assert (layer == stamps[:, None]).all()

    with ferrywire.Engine() as near, ferrywire.Engine() as far:
        far.register_pages(list(there), name="kv")
        far.register(there, name="flat")
        peer = near.connect(far.address)
        peer.write_pages(near.register_pages(list(here)), sources, peer.pages("kv"), targets).wait()
        assert_moved(sources, targets)

        starts = np.arange(64)[:, None] * tokens
        local, remote = (((starts + ids) * 2048).ravel() for ids in (targets, sources))
        peer.write(near.register(here), local, peer.region("flat"), remote, 2048).wait()
        assert_moved(targets, sources)


def test_a_destination_may_not_repeat_but_a_source_may(pair):
    here, there = layers(2, (8, 64), seed=1), layers(2, (8, 64))
    pair.far.register_pages(there, name="kv")
    local, remote = pair.near.register_pages(here), pair.peer.pages("kv")
    with pytest.raises(ValueError, match="remote_ids has 3 more than once"):
        pair.peer.write_pages(local, [0, 1, 2], remote, [3, 5, 3])
    with pytest.raises(ValueError, match="local_ids has 1 more than once"):
        pair.peer.read_pages(local, np.array([1, 1]), remote, [0, 1])
    assert not np.any(there) and np.all(here)
    pair.peer.write_pages(local, [1, 1], remote, [5, 3]).wait()
    pair.peer.read_pages(local, [7, 6], remote, [3, 3]).wait()
    assert all((layer[[6, 7]] == layer[1]).all() for layer in here)


def test_asking_for_the_wrong_kind_names_the_right_call(pair):
    pair.far.register_pages(layers(2, (8, 64)), name="kv")
    pair.far.register(b"", name="empty", writable=False)
    with pytest.raises(ferrywire.NotFound, match=r"peer\.pages"):
        pair.peer.region("kv")
    with pytest.raises(ferrywire.NotFound, match=r"peer\.region"):
        pair.peer.pages("target")
    assert pair.peer.region("empty").nbytes == 0


def test_errors_call_a_cache_by_its_name(pair):
    owned = pair.far.register_pages(layers(2, (8, 64)), name="kv", writable=False)
    local, remote = pair.near.register_pages(layers(2, (8, 64)), name="mine"), pair.peer.pages("kv")
    with pytest.raises(ferrywire.AccessDenied, match='"kv"'):
        pair.peer.write_pages(local, 0, remote, 0).wait()
    with pytest.raises(ValueError, match='"kv"'):
        pair.near.connect(pair.far.address).read_pages(local, 0, remote, 0)
    with pytest.raises(ValueError, match='"frozen"'):
        pair.near.register_pages([b"bytes"], name="frozen")
    owned.close()
    with pytest.raises(ferrywire.Closed, match='"kv"'):
        pair.peer.read_pages(local, 0, remote, 0).wait()
    local.close()
    with pytest.raises(ferrywire.Closed, match='"mine"'):
        pair.peer.read_pages(local, 0, remote, 0)


def test_one_call_is_one_transfer(engine, start):
    owner = start("""
        engine = ferrywire.Engine()
        layers = [memoryview(bytearray(2 << 20)).cast("B", (2, 1 << 20)) for _ in range(32)]
        engine.register_pages(layers, name="kv")
        print(engine.address)
        sys.stdin.read()
    """)
    peer = engine.connect(owner.line())
    local, remote = engine.register_pages(layers(32, (2, 1 << 20))), peer.pages("kv")
    peer.write_pages(local, 0, remote, 0).wait()
    owner.freeze()
    transfer = peer.write_pages(local, [0, 1], remote, [0, 1])
    assert engine.stats()["in_flight"] == 1
    transfer.cancel()
    owner.thaw()
    with pytest.raises(ferrywire.Cancelled):
        transfer.wait()
    assert [engine.stats()[name] for name in ("transfers", "failures", "in_flight")] == [1, 1, 0]


def test_a_call_too_large_for_the_memory_left_raises():
    output = run_python("""
        import numpy as np, resource
        engine = ferrywire.Engine(transports="tcp")
        peer = engine.connect(engine.address)
        cache = engine.register_pages([np.zeros((2, 50_000, 1), np.uint8)] * 80, axis=1)
        remote, ids = peer.pages(cache.name), np.arange(50_000)[::-1].copy()
        huge = bytearray(48 << 20)
        size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
        resource.setrlimit(resource.RLIMIT_AS, (size + (64 << 20),) * 2)
        for call in (
            lambda: peer.write_pages(cache, ids, remote, ids),
            lambda: peer.write_pages(cache, range(1 << 40), remote, range(1 << 40)),
            lambda: peer.write_pages(cache, 0, remote, 0, notify=huge),
            lambda: peer.notify(huge),
        ):
            try:
                call()
            except (ferrywire.Error, ValueError):
                print("raised")
        peer.write_pages(cache, 0, remote, 1).wait()
    """).stdout
    assert output.split() == ["raised"] * 4
