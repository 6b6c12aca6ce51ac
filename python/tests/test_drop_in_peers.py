"""The drop-ins with peers that pause, exit and come back."""

import gc
import os
import sys
import time
from pathlib import Path

import pytest
from drop_ins import SIZE, Far, Mooncake, Mori, Nixl
from support import eventually, isolated, program, run, run_python

import ferrywire
from ferrywire.compat import _common, mooncake, mori, nixl

KINDS = [Mooncake, Mori, Nixl]


def meeting(start, kind):
    """A side here, with a pattern that it has offered, and one in another process."""
    near, far = kind("near"), Far(start, kind)
    near.memory[:] = b"n" * SIZE
    near.whole = near.offer()
    return near, far


def connected(start, kind):
    near, far = meeting(start, kind)
    near.meet(far.card)
    assert near.write(near.whole, far.whole, 1)
    return near, far


def connections():
    return sum(len(stats["peers"]) for stats in ferrywire._native.all_stats())


@pytest.fixture(autouse=True)
def no_earlier_engines():
    gc.collect()


@pytest.mark.parametrize("kind", KINDS)
def test_no_call_waits_for_a_frozen_peer_and_transfers_move_unpolled(start, kind, monkeypatch):
    # A call that dialled would outlast the test.
    monkeypatch.setenv("FERRYWIRE_TIMEOUT", "1000")
    near, far = meeting(start, kind)
    far.process.freeze()
    near.meet(far.card)
    transfers = [near.start(False, near.whole, far.whole, SIZE) for _ in range(3)]
    far.process.thaw()
    eventually(lambda: far.memory[:] == near.memory[:])
    assert all(finish() for finish in transfers)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pause_that_outlasts_several_dials_fails_nothing(start, kind, monkeypatch):
    monkeypatch.setattr(_common, "_DIAL_SECONDS", 0.3)
    near, far = meeting(start, kind)
    far.process.freeze()
    near.meet(far.card)
    finish = near.start(False, near.whole, far.whole, SIZE)
    time.sleep(1)
    far.process.thaw()
    assert finish() and far.memory[:] == near.memory[:]


@pytest.mark.parametrize("kind", KINDS)
def test_the_engine_waits_out_a_pause_of_thirty_seconds(kind, monkeypatch):
    asked, start_engine = [], ferrywire._native.start_engine

    def record(settings, fallbacks):
        asked.append(fallbacks["timeout"][0])
        return start_engine(settings, fallbacks)

    monkeypatch.setattr(ferrywire._native, "start_engine", record)
    kind("near")
    longest_heartbeat = 5
    assert asked[-1] > 30 + longest_heartbeat


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("busy", [False, True])
def test_a_pair_recovers_from_a_pause_that_ends_its_connection(start, kind, busy, monkeypatch):
    monkeypatch.setenv("FERRYWIRE_TIMEOUT", "2")
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "2")
    monkeypatch.setattr(mooncake._engine, "_LEAST_SECONDS", 2)
    near, far = connected(start, kind)
    far.process.freeze()
    if busy:
        assert not near.read(near.whole, far.whole, SIZE)
    eventually(lambda: not connections())
    far.process.thaw()
    far("None")
    far.memory[:] = b"f" * SIZE
    assert near.read(near.whole, far.whole, SIZE) and near.memory[:] == far.memory[:]


@pytest.mark.parametrize("kind", KINDS)
def test_a_caller_that_was_given_up_dials_again(start, kind, monkeypatch):
    monkeypatch.setenv("FERRYWIRE_TIMEOUT", "1")
    near = kind("near")
    monkeypatch.delenv("FERRYWIRE_TIMEOUT")
    far, whole = Far(start, kind), near.offer()
    far(f"side.meet({near.card()!r})")
    write = f"side.write({far.whole!r}, {whole!r}, 4)"
    assert far(write)
    far.process.freeze()
    eventually(lambda: not connections())
    far.process.thaw()
    far.memory[:4] = b"back"
    eventually(lambda: far(write))
    assert near.memory[:4] == b"back"


@pytest.mark.parametrize("kind", KINDS)
def test_a_peer_that_exits_fails_its_transfers_long_before_any_limit(start, kind, monkeypatch):
    monkeypatch.setenv("FERRYWIRE_TIMEOUT", "1000")
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "1000")
    near, far = connected(start, kind)
    far.process.freeze()
    finish = near.start(False, near.whole, far.whole, SIZE)
    far.process.kill()
    assert not finish()
    assert not near.write(near.whole, far.whole, SIZE)


def test_a_mooncake_call_outlives_its_connection(start, monkeypatch):
    monkeypatch.setenv("FERRYWIRE_TIMEOUT", "2")
    near, far = connected(start, Mooncake)
    far.process.freeze()
    finish = near.start(False, near.whole, far.whole, SIZE)
    eventually(lambda: not connections())
    far.process.thaw()
    assert finish() and far.memory[:] == near.memory[:]


def test_a_failed_mooncake_write_never_lands_and_fails_no_other_call(start, monkeypatch):
    near, far = connected(start, Mooncake)
    far.process.freeze()
    patient = near.start(False, near.whole, far.whole, 8)
    eventually(lambda: any(stats["in_flight"] for stats in ferrywire._native.all_stats()))
    near.engine._seconds = 0.2
    assert not near.write(near.whole, (far.whole[0] + 100,), 8)
    far.memory[100:108] = b"reused!!"
    far.process.thaw()
    assert patient()
    assert far.memory[:8] + far.memory[100:108] == b"nnnnnnnnreused!!"


def test_a_mooncake_call_does_not_carry_on_with_a_restarted_peer(start, monkeypatch):
    near, far = connected(start, Mooncake)
    far.process.freeze()
    request = near.engine._link(far.card).move_addresses(False, near.base, far.whole[0], 8)
    far.process.kill()
    far.process.wait()
    port = far.card.rpartition(":")[2]
    monkeypatch.setenv("MC_MIN_RPC_PORT", port)
    monkeypatch.setenv("MC_MAX_RPC_PORT", port)
    assert Far(start, Mooncake).card == far.card
    with pytest.raises(ferrywire.PeerLost, match="restarted"):
        request.wait()


def test_nixl_handles_follow_a_new_connection_and_notify_once(start, monkeypatch):
    monkeypatch.setenv("FERRYWIRE_TIMEOUT", "2")
    near, far = connected(start, Nixl)
    lost, later = (near.prepare(False, near.whole, far.whole, 8, tag) for tag in (b"1", b"2"))
    far.process.freeze()
    assert not near.post(lost)()
    assert not near.agent.check_remote_metadata("far")
    far.process.thaw()
    eventually(lambda: near.agent.check_remote_metadata("far"))
    assert near.post(later)()
    assert far("side.agent.get_new_notifs()")["near"] in ([b"1", b"2"], [b"2"])


def test_nixl_notifications_wait_in_order_even_for_an_agent_that_is_removed(start):
    near, far = meeting(start, Nixl)
    far.process.freeze()
    near.meet(far.card)
    sent = [b"%d" % number for number in range(400)]
    for number, message in enumerate(sent):
        if number == 200:
            far.process.thaw()
        near.agent.send_notif("far", message)
    near.agent.remove_remote_agent("far")
    eventually(lambda: len(far("side.agent.update_notifs()").get("near", ())) >= len(sent))
    assert far("side.agent.update_notifs()") == {"near": sent}
    eventually(lambda: not connections())


def test_a_nixl_notification_sent_just_before_exit_arrives():
    near = Nixl("near")
    code = """
        from ferrywire.compat.nixl import nixl_agent
        agent = nixl_agent("brief")
        agent.send_notif(agent.add_remote_agent(sys.argv[1].encode()), b"bye")
    """
    run_python(code, near.card())
    assert eventually(near.agent.get_new_notifs) == {"brief": [b"bye"]}


def test_a_mori_write_posted_just_before_exit_lands():
    near = Mori("near")
    code = """
        sys.path.append(sys.argv[1])
        from drop_ins import Mori
        side = Mori("brief")
        side.memory[:3] = b"bye"
        side.meet(bytes.fromhex(sys.argv[2]))
        side.start(False, side.offer(), bytes.fromhex(sys.argv[3]), 3)
    """
    run_python(code, Path(__file__).parent, near.card().hex(), near.offer().hex())
    assert near.memory[:3] == b"bye"


def test_a_transfer_waits_for_a_route_to_its_peer():
    code = """
        import subprocess, threading
        sys.path.append(sys.argv[1])
        from drop_ins import Mooncake
        near, far = Mooncake("near"), Mooncake("far")
        near.memory[:2] = b"up"
        near.meet(far.card())
        subprocess.run("ip address del 127.0.0.1/8 dev lo".split(), check=True)
        finish = near.start(False, near.offer(), far.offer(), 2)
        time.sleep(1)
        subprocess.run("ip address add 127.0.0.1/8 dev lo".split(), check=True)
        assert finish() and far.memory[:2] == b"up"
    """
    run(*isolated(sys.executable, "-c", program(code), Path(__file__).parent))


def test_a_second_nixl_agent_of_one_name_is_refused_until_the_first_is_removed(start):
    near, first = connected(start, Nixl)
    second = Far(start, Nixl)
    with pytest.raises(nixl.nixlNotAllowedError, match="remove_remote_agent"):
        near.meet(second.card)
    assert near.write(near.whole, first.whole, 8)
    near.agent.remove_remote_agent("far")
    near.meet(second.card)
    assert near.write(near.whole, second.whole, 8) and second.memory[:8] == b"n" * 8


@pytest.mark.parametrize("token", ["", "shared"])
def test_nothing_reaches_another_nixl_agent_at_the_same_address(start, monkeypatch, token):
    monkeypatch.setenv("FERRYWIRE_TOKEN", token)
    near, far = connected(start, Nixl)
    monkeypatch.setenv("FERRYWIRE_LISTEN", far("side.agent.agent._engine.address"))
    far.process.kill()
    far.process.wait()
    eventually(lambda: not connections())
    other = Far(start, Nixl, "other")
    near.agent.send_notif("far", b"for far")
    with pytest.raises(nixl.nixlRemoteDisconnectError, match="another has its address"):
        handle = near.prepare(False, near.whole, far.whole, 8)
        near.agent.transfer(handle)
        eventually(lambda: near.agent.check_xfer_state(handle) == "DONE")
    assert other("side.agent.get_new_notifs()") == {}


def test_a_restarted_mori_engine_has_other_transfer_ids():
    lives = (mori.IOEngine("same", mori.IOEngineConfig()) for _ in range(2))
    first, second = (engine.allocate_transfer_uid() for engine in lives)
    assert abs(first - second) > 1 << 20 and max(first, second) < 1 << 63


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_stays_of_peers_that_have_gone(kind):
    near = kind("near")
    whole = near.offer()

    def visit(number):
        far = kind(f"far-{number}")
        there = far.offer()
        near.meet(far.card())
        assert near.write(whole, there, 8)
        if kind is Nixl:
            near.agent.remove_remote_agent(near.other)
        if kind is Mori:
            near.engine.deregister_remote_engine(far.engine.get_engine_desc())
        del far
        eventually(lambda: not connections() and not dialling_threads())

    def dialling_threads():
        try:
            names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        except OSError:
            return True
        return "ferrywire-dial\n" in names

    visit(0)
    files = len(os.listdir("/proc/self/fd"))
    for number in range(1, 10):
        visit(number)
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= files)
    assert sum(type(one) is ferrywire._native.Link for one in held_by(near)) <= 1


def held_by(root):
    """The objects that a side's engine or agent leads to, through its own containers."""
    found, queue = {}, [getattr(root, "engine", None) or root.agent]
    while queue:
        one = queue.pop()
        if id(one) not in found and not isinstance(one, type):
            found[id(one)] = one
            if isinstance(one, dict | list | tuple) or "ferrywire" in type(one).__module__:
                queue += gc.get_referents(one)
    return found.values()
