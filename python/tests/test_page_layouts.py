"""Which caches may exchange pages."""

import array

import numpy as np
import pytest
from support import pattern

import ferrywire


class DLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class CudaArray:
    def __init__(self, array, typestr):
        self.array = array
        self.__cuda_array_interface__ = array.__array_interface__ | {"typestr": typestr}


def sources_of(dtype):
    """A cache of four pages of this type, from every library and protocol that has the type."""
    torch, ml_dtypes = pytest.importorskip("torch"), pytest.importorskip("ml_dtypes")
    tensor = torch.zeros(4, dtype=getattr(torch, dtype))
    ndarray = np.zeros(4, getattr(ml_dtypes, dtype, dtype))
    sources = [tensor, ndarray, DLPack(tensor), CudaArray(ndarray, ndarray.dtype.str)]
    if not hasattr(ml_dtypes, dtype):
        sources.append(memoryview(ndarray))
    return sources


def exchange(pair, here, there, axes=(0, 0)):
    with (
        pair.near.register_pages(here, axis=axes[0]) as local,
        pair.far.register_pages(there, axis=axes[1]) as owned,
    ):
        remote = pair.peer.pages(owned.name)
        pair.peer.write_pages(local, [0], remote, [1]).wait()


@pytest.mark.parametrize(
    "dtype",
    ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "int64", "bool"],
)
def test_a_dtype_is_the_same_whoever_describes_it(pair, dtype):
    first, *others = sources_of(dtype)
    for other in others:
        exchange(pair, first, other)
        exchange(pair, other, first)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("bfloat16", "float16"),
        ("int16", "float16"),
        ("int8", "uint8"),
        ("float8_e4m3fn", "float8_e5m2"),
        ("float8_e4m3fn", "float8_e4m3fnuz"),
    ],
)
def test_another_dtype_is_refused_by_name(pair, one, other):
    for here, there in zip(sources_of(one)[:3], sources_of(other), strict=False):
        with pytest.raises(ValueError, match=rf"dtypes.* {one} \[.* {other} \["):
            exchange(pair, here, there)
    assert pair.near.stats()["transfers"] == 0


def test_byte_order_and_the_fields_of_records_count(pair):
    fields = [(f"field_{number}", "f4") for number in range(30)]
    exchange(pair, np.zeros(4, fields), np.zeros(4, fields))
    exchange(pair, array.array("f", [0] * 4), np.zeros(4, "f4"))
    for one, other in [("<f4", ">f4"), (fields, [*fields[:-1], ("last", "i4")])]:
        with pytest.raises(ValueError, match="dtypes"):
            exchange(pair, np.zeros(4, one), np.zeros(4, other))


IDS = 5


def cache(shapes):
    """Arrays of these shapes, and the axis of their ids, counted from the end."""
    arrays = [np.zeros(shape, np.float16) for shape in shapes]
    return arrays, shapes[0].index(IDS) - len(shapes[0])


def exchange_both_ways(pair, one, other, refusal=None):
    for (here, local_axis), (there, remote_axis) in [(one, other), (other, one)]:
        if refusal is None:
            exchange(pair, here, there, (local_axis, remote_axis))
        else:
            with pytest.raises(ValueError, match=refusal):
                exchange(pair, here, there, (local_axis, remote_axis))


LAYERS = [(2, IDS, 16, 4)] * 6


@pytest.mark.parametrize(
    "shapes",
    [
        [(6, 2, IDS, 16, 4)],
        [(12, IDS, 16, 4)],
        [(IDS, 16, 4)] * 12,
        [(3, 2, IDS, 16, 4)] * 2,
        [(4, 2, IDS, 16, 4), (2, IDS, 16, 4), (1, 2, IDS, 16, 4)],
        [(1, 2, 1, IDS, 1, 16, 1, 4)] * 6,
    ],
)
def test_layers_may_be_grouped_in_any_way(pair, shapes):
    exchange_both_ways(pair, cache(LAYERS), cache(shapes))
    exchange_both_ways(pair, cache([(2, 2, IDS, 16, 4)] * 3), cache(shapes))


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ([(2, IDS, 4, 16)] * 6, r"different shapes.*\[2, ids, 4, 16\]"),
        ([(IDS, 2, 16, 4)] * 6, r"pages for each block id.*\[ids, 2, 16, 4\]"),
        ([(2, 6, IDS, 16, 4)], r"different orders.*\[2, 6, ids, 16, 4\]"),
        ([(6, IDS, 16, 4)] * 2, r"different orders.*2 arrays of float16 \[6, ids, 16, 4\]"),
        ([*LAYERS[:5], (2, IDS, 4, 16)], "different shapes"),
    ],
)
def test_another_layout_is_refused(pair, shapes, words):
    exchange_both_ways(pair, cache(LAYERS), cache(shapes), words)
    assert pair.near.stats()["transfers"] == 0


@pytest.mark.parametrize("layers", [3, 4, 32])
def test_stacks_in_different_orders_are_refused(pair, layers):
    for by_layer in [(layers, 2, IDS, 8)], [(2, IDS, 8)] * layers:
        for stacked in [(2, layers, IDS, 8)], [(layers, IDS, 8)] * 2:
            exchange_both_ways(pair, cache(by_layer), cache(stacked), "different orders")


@pytest.mark.parametrize("name", ["kv", "é" * 120, 'a#0/1:1x4"'])
def test_each_layer_has_its_own_dtype_under_any_name(pair, name):
    def layers(*dtypes):
        return [np.zeros((4, 8), dtype) for dtype in dtypes]

    pair.far.register_pages(layers("f2", "f2", "i2", "f2"), name=name)
    remote = pair.peer.pages(name)
    same = pair.near.register_pages(layers("f2", "f2", "i2", "f2"))
    pair.peer.write_pages(same, 0, remote, 0).wait()
    other = pair.near.register_pages(layers("f2", "f2", "i2", "i2"))
    with pytest.raises(ValueError, match="int16.*float16"):
        pair.peer.read_pages(other, 0, remote, 0)


def test_a_cache_of_the_first_release_is_checked_by_size(pair):
    there = np.zeros((2, 2, 4, 16), np.uint8)
    pair.far.register(b"", name="kv", writable=False)
    for index, layer in enumerate(there):
        pair.far.register(layer, name=f"kv#{index}/2:2x4")
    remote, here = pair.peer.pages("kv"), pattern(there.size).reshape(there.shape)
    local = pair.near.register_pages(here.view(np.float16), axis=2)
    pair.peer.write_pages(local, range(4), remote, range(4)).wait()
    assert np.array_equal(here, there)
    smaller = pair.near.register_pages(np.zeros((4, 4, 8), np.uint8), axis=1)
    with pytest.raises(ValueError, match="8 bytes in a page"):
        pair.peer.write_pages(smaller, 0, remote, 0)


def test_the_names_that_peers_read_stay_as_they_are(pair):
    pair.far.register_pages([np.zeros((2, 4, 1, 8, 3), np.float16)] * 2, name="kv", axis=1)
    for name in ["kv#0/2:2x4", "kv#1/2:2x4", "kv#0=2;8,3;float16"]:
        assert pair.peer.region(name).name == name
    with pytest.raises(ferrywire.NotFound):
        pair.peer.region("kv#1=2;8,3;float16")
