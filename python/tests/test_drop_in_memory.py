"""The drop-ins' registrations: overlapping ones, many of them, and tensors."""

import gc
import json
import pickle
import random
import time
import weakref

import pytest
from drop_ins import SIZE, Far, Mooncake, Mori, Nixl
from support import eventually

import ferrywire
from ferrywire.compat import nixl


@pytest.mark.parametrize("kind", [Mooncake, Mori, Nixl])
@pytest.mark.parametrize("released", ["base", "view"])
def test_releasing_a_view_or_its_base_leaves_the_other(kind, released):
    near, far = kind("near"), kind("far")
    near.memory[:] = b"n" * SIZE
    here, there = ({"base": side.offer(), "view": side.offer(64, 64)} for side in (near, far))
    near.meet(far.card())
    assert near.write(here["view"], there["view"], 1)
    near.release(here.pop(released))
    far.release(gone := there.pop(released))
    (local,), (remote,) = here.values(), there.values()
    assert near.write(local, remote, SIZE if released == "view" else 64)
    assert far.memory[64:128] == b"n" * 64
    if released == "base":
        assert not near.write(local, gone, 8) and far.memory[:8] == bytes(8)


@pytest.mark.parametrize("kind", [Mooncake, Nixl])
@pytest.mark.parametrize("seed", range(4))
def test_exactly_the_bytes_of_live_registrations_can_be_reached(kind, seed):
    rng, near, far = random.Random(seed), kind("near"), kind("far")
    whole, live = near.offer(), {}
    for _ in range(60):
        offset = rng.randrange(512)
        if offset not in live:
            live[offset] = far.offer(offset, rng.choice([1, 7, 16, 17, 64, 100, 300]))
            near.meet(far.card())
        if rng.random() < 0.8:
            far.release(live.pop(rng.choice(list(live))))
        held = {at + byte for at, length in live.values() for byte in range(length)}
        at, length = far.base + rng.randrange(600), rng.randrange(1, 40)
        assert near.write(whole, (at,), length) == held.issuperset(range(at, at + length))


def test_a_nixl_transfer_under_way_moves_to_the_registration_that_is_left(start):
    near, far = Nixl("near"), Far(start, Nixl)
    near.memory[:] = b"n" * SIZE
    view = far("side.offer(64, 64)")
    whole = near.offer()
    near.offer(0, 64)
    near.meet(far("side.card()"))
    assert near.write(whole, view, 1)
    handles = [near.prepare(True, whole, view, 64, b"%d" % number) for number in range(2)]
    far.memory[64:128] = b"f" * 64
    far.process.freeze()
    finish = near.post(handles[0])
    near.release(whole)
    far.process.thaw()
    far(f"side.release({far.whole})")
    # Nobody polls the transfer.
    assert eventually(lambda: far("side.agent.get_new_notifs()")) == {"near": [b"0"]}
    assert finish() and near.memory[:64] == b"f" * 64
    assert near.post(handles[1])()
    assert far("side.agent.get_new_notifs()") == {"near": [b"1"]}


@pytest.mark.parametrize("kind", [Mooncake, Nixl])
def test_a_transfer_under_way_never_moves_to_a_later_registration(start, kind):
    near, far = kind("near"), Far(start, kind)
    whole = near.offer()
    near.meet(far.card)
    assert near.read(whole, far.whole, SIZE)
    far.process.freeze()
    finish = near.start(True, whole, far.whole, SIZE)
    eventually(lambda: any(stats["in_flight"] for stats in ferrywire._native.all_stats()))
    near.release(whole)
    near.memory[:] = b"n" * SIZE
    near.offer()
    far.process.thaw()
    assert not finish() and near.memory[:] == b"n" * SIZE


def test_nixl_metadata_adds_to_what_is_known_in_any_order():
    near, far = Nixl("near"), Nixl("far")
    whole, offers, cards = near.offer(), [], []
    for offset in range(0, 64, 8):
        offers.append(far.offer(offset, 8))
        cards.append(far.card())
    for card in cards[2], cards[-1], cards[0]:
        near.meet(card)
    assert all(near.write(whole, offer, 8) for offer in offers)


def test_nixl_reads_the_metadata_of_the_first_release():
    near, far = Nixl("near"), Nixl("far")
    whole, regions = near.offer(), []
    for offset in (64, 0):
        name = f"{far.base + offset:#x}/{len(regions)}"
        regions.append(
            ferrywire._native.register_address(far.agent.agent._engine, name, far.base + offset, 8)
        )
        card = json.loads(far.card())
        del card["proof"]
        near.meet(json.dumps(card | {"regions": sorted(one.name for one in regions)}).encode())
        assert near.write(whole, (far.base + offset,), 8)
    assert not near.write(whole, (far.base + 8,), 8)


def test_mooncake_asks_its_peer_only_about_new_buffers():
    near, far = Mooncake("near"), Mooncake("far")
    whole = near.offer()
    near.meet(far.card())
    assert near.write(whole, far.offer(0, 8), 8)
    # Only a listing of every name would come across this one.
    name = f"{far.base + 16:#x}/0/8"
    ferrywire._native.register_address(far.engine._engine, name, far.base + 16, 8)
    assert near.write(whole, far.offer(8, 8), 8)
    assert not near.write(whole, (far.base + 16,), 8)


def test_the_names_of_closed_regions_are_forgotten():
    near, far = Nixl("near"), Nixl("far")
    whole, names = near.offer(), []
    for _ in range(200):
        offer = far.offer(0, 8)
        near.meet(far.card())
        names += json.loads(far.card())["regions"]
        assert near.write(whole, offer, 8)
        far.release(offer)
    near.meet(far.card())
    link = near.agent.agent._remotes.get("far").link
    del far
    gc.collect()
    # Without a connection, a region that is still remembered counts as there.
    eventually(lambda: link.transport is None)
    assert len(names) == 200 and sum(map(link.has, names)) < 100


@pytest.mark.parametrize("listed", [False, True])
def test_nixl_holds_a_tensor_in_place_until_it_is_deregistered(listed):
    torch = pytest.importorskip("torch")
    agent, tensor = nixl.nixl_agent("owner"), torch.zeros(1 << 16)
    descs = agent.register_memory(agent.get_reg_descs([tensor]) if listed else tensor)
    assert pickle.loads(pickle.dumps(descs)) == descs and len(pickle.dumps(descs)) < 1000
    with pytest.raises(RuntimeError):
        tensor.resize_(1 << 20)
    alive = weakref.ref(tensor)
    del tensor
    gc.collect()
    assert alive() is not None
    agent.deregister_memory(descs)
    eventually(lambda: alive() is None)


@pytest.mark.parametrize("connected", [False, True])
def test_nixl_telemetry_ends_with_the_transfer_and_not_with_the_poll(connected):
    near, far = Nixl("near"), Nixl("far")
    whole, there = near.offer(), far.offer()
    near.meet(far.card())
    if connected:
        assert near.write(whole, there, 8)
    handle = near.prepare(False, whole, there, SIZE, b"landed")
    began = time.monotonic()
    near.agent.transfer(handle)
    eventually(far.agent.get_new_notifs)
    eventually(lambda: not any(stats["in_flight"] for stats in ferrywire._native.all_stats()))
    ended = time.monotonic()
    time.sleep(0.3)
    telemetry = near.agent.get_xfer_telemetry(handle)
    assert 0 < telemetry.postDuration <= telemetry.xferDuration <= (ended - began) * 1e6
    assert (telemetry.totalBytes, telemetry.descCount) == (SIZE, 1)
