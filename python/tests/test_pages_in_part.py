import numpy as np
import pytest


def cache(rng, layers, shape):
    return [rng.integers(1, 1 << 15, shape, np.int16) for _ in range(layers)]


def spans(rng, here, there):
    """Two ranges of one length, within these counts."""
    length = rng.integers(0, min(here, there) + 1)
    starts = (rng.integers(0, count - length + 1) for count in (here, there))
    return [slice(start, start + length) for start in starts]


def test_any_layers_and_heads_move_as_numpy_would_move_them(pair):
    rng = np.random.default_rng(1)
    for turn in range(150):
        outer = [(), (2,)][rng.integers(2)]
        page = list(rng.integers(1, 4, rng.integers(1, 4)))
        at = int(rng.integers(len(page)))
        layer_counts, head_counts = rng.integers(1, 4, 2), rng.choice([1, 2, 4], 2)
        here, there = (
            cache(rng, layers, (*outer, 5, *page[:at], heads, *page[at + 1 :]))
            for layers, heads in zip(layer_counts, head_counts, strict=True)
        )
        layers, heads = spans(rng, *layer_counts), spans(rng, *head_counts)
        ids = [rng.permutation(5)[:3] for _ in range(2)]

        expected = [np.array(here), np.array(there)]
        part = [
            (layers[side], *[slice(None)] * len(outer), ids[side], *[slice(None)] * at, heads[side])
            for side in range(2)
        ]
        target = turn % 2
        expected[target][part[target]] = expected[1 - target][part[1 - target]]

        with (
            pair.near.register_pages(here, axis=len(outer)) as local,
            pair.far.register_pages(there, name=f"kv{turn}", axis=len(outer)),
            pair.far.lease() as lease,
        ):
            [pair.peer.read_pages, pair.peer.write_pages][target](
                local,
                ids[0],
                pair.peer.pages(f"kv{turn}"),
                ids[1],
                layers=layers[0],
                remote_layers=layers[1],
                heads=heads[0],
                remote_heads=heads[1],
                head_axis=[at - len(page), len(outer) + 1 + at][turn % 3 % 2],
                lease=lease.id,
            ).wait()
            lease.wait()
        assert np.array_equal(here, expected[0])
        assert np.array_equal(there, expected[1])


def test_layers_go_one_by_one_into_a_stacked_array(pair):
    here, there = cache(np.random.default_rng(2), 3, (2, 4, 8)), np.zeros((3, 2, 4, 8), np.int16)
    pair.far.register_pages(there, name="kv", axis=2)
    local, remote = pair.near.register_pages(here, axis=1), pair.peer.pages("kv")
    for layer in range(3):
        pair.peer.write_pages(local, 1, remote, 2, layers=range(layer, layer + 1)).wait()
        assert np.array_equal(there[: layer + 1, :, 2], np.array(here)[: layer + 1, :, 1])
        assert not there[layer + 1 :].any()


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"layers": range(3)}, r"layers 0\.\.3 are out of range, as there are 2"),
        ({"layers": slice(-1, None)}, "layers.start"),
        ({"layers": range(0, 2, 2)}, "step of 2"),
        ({"remote_layers": range(1)}, r"local layers 0\.\.2 are not as many"),
        ({"remote_heads": range(2)}, "head_axis"),
        ({"head_axis": 0}, "not one after the ids"),
        ({"head_axis": -2}, r"local heads 0\.\.2 are not as many as the peer's 0\.\.4"),
        ({"head_axis": -2, "remote_heads": range(3, 5)}, "peer's heads 3..5 are out of range"),
        ({"head_axis": 1, "remote_heads": range(3)}, "different shapes"),
        ({}, "bytes in a page"),
    ],
)
def test_a_wrong_part_moves_nothing(pair, part, words):
    there = [np.zeros((4, 3, 4, 8), np.int16) for _ in range(2)]
    pair.far.register_pages(there, name="kv")
    local = pair.near.register_pages(cache(np.random.default_rng(3), 2, (4, 3, 2, 8)))
    with pytest.raises(ValueError, match=words):
        pair.peer.write_pages(local, 0, pair.peer.pages("kv"), 0, **part)
    pair.peer.notify(b"").wait()
    assert not np.any(there)


def test_a_part_of_another_type_is_refused(pair):
    pair.far.register_pages(np.zeros((4, 8), np.int16), name="kv")
    local = pair.near.register_pages(np.ones((4, 8), np.int16))
    with pytest.raises(TypeError, match="layers is a range or a slice, not int"):
        pair.peer.write_pages(local, 0, pair.peer.pages("kv"), 0, layers=0)
