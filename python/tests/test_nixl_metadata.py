"""The NIXL drop-in's partial metadata, and its listener."""

import gc
import os
import socket
import sys

import numpy as np
import pytest
from support import eventually, isolated, listeners, pattern, program, run

import ferrywire
from ferrywire.compat import nixl
from ferrywire.compat.nixl import _exchange, _messages

HOST = "127.0.0.1"
LISTENER = """
    from ferrywire.compat import nixl
    agent = nixl.nixl_agent("far", nixl.nixl_agent_config(True, True, 0))
    print(agent.agent._exchange._engine.address.rpartition(":")[2])
    for name in sys.stdin:
        print(agent.check_remote_metadata(name.strip()))
"""


def agent_with(name, array, pieces=1, port=None):
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(True, port is not None, port))
    agent.array = array
    agent.parts = [
        agent.register_memory([(piece.ctypes.data, piece.nbytes, 0, "")], "DRAM")
        for piece in np.split(array, pieces)
    ]
    if port is not None:
        agent.address = agent.agent._exchange._engine.address
        agent.port = int(agent.address.rpartition(":")[2])
    return agent


def known(near, far):
    return [near.check_remote_metadata(far.name, part.trim()) for part in far.parts]


def read(near, far, index):
    sides = near.parts[index].trim(), far.parts[index].trim()
    handle = near.initialize_xfer("READ", *sides, far.name)
    near.transfer(handle)
    eventually(lambda: near.check_xfer_state(handle) == "DONE")


@pytest.mark.parametrize("seed", range(5))
def test_parts_add_up_in_any_order_and_whole_metadata_fills_the_gaps(seed):
    near, far = agent_with("near", np.zeros(48, np.uint8), 6), agent_with("far", pattern(48), 6)
    chosen = np.random.default_rng(seed).permutation(6)[:3].tolist()
    with pytest.raises(nixl.nixlNotFoundError, match="inc_conn_info"):
        near.add_remote_agent(far.get_partial_agent_metadata(far.parts[0]))
    for count, index in enumerate(chosen, 1):
        part = far.get_partial_agent_metadata(far.parts[index], count == 1)
        assert (far.agent._remotes.info.token.encode() in part) == (count == 1)
        assert near.add_remote_agent(part) == b"far"
        assert known(near, far) == [one in chosen[:count] for one in range(6)]
    near.add_remote_agent(far.get_agent_metadata())
    for index in range(6):
        read(near, far, index)
    assert np.array_equal(near.array, far.array)


def test_an_empty_part_connects_and_an_unregistered_one_is_refused():
    near, far = agent_with("near", pattern(8)), agent_with("far", pattern(8))
    near.add_remote_agent(far.get_partial_agent_metadata(far.get_reg_descs([], "DRAM")))
    assert near.check_remote_metadata("far") and known(near, far) == [False]
    with pytest.raises(nixl.nixlNotFoundError, match="registered"):
        far.get_partial_agent_metadata(near.parts[0])


@pytest.mark.parametrize("token", ["", "secret"])
def test_agents_meet_and_part_through_a_listener(monkeypatch, token):
    monkeypatch.setenv("FERRYWIRE_TOKEN", token)
    monkeypatch.setattr(_messages, "_PIECE", 50)
    near = agent_with("near", np.zeros(16, np.uint8), 2)
    far = agent_with("far", pattern(16), 2, port=0)
    near.fetch_remote_metadata("far", " localhost" if not token else HOST, far.port)
    eventually(lambda: all(known(near, far)))
    assert not far.check_remote_metadata("near")
    read(near, far, 1)
    assert np.array_equal(near.array[8:], far.array[8:])

    # The second is refused unless it arrives behind the first.
    near.send_partial_agent_metadata(near.parts[0], True, [], HOST, far.port)
    near.send_partial_agent_metadata(near.parts[1], False, [], HOST, far.port)
    eventually(lambda: all(known(far, near)))
    near.invalidate_local_metadata(HOST, far.port)
    eventually(lambda: not far.check_remote_metadata("near"))


def test_a_namesake_neither_replaces_nor_removes_an_agent_and_hears_why(caplog):
    first, second = agent_with("near", pattern(8)), agent_with("near", pattern(8))
    far = agent_with("far", pattern(8), port=0)
    far.add_remote_agent(first.get_agent_metadata())
    second.invalidate_local_metadata(HOST, far.port)
    second.send_local_metadata(HOST, far.port)
    eventually(lambda: "it was refused: \"another agent called 'near'" in caplog.text)
    assert known(far, first) == [True]


def test_a_frozen_listener_holds_up_no_call_and_no_other_listener(start, monkeypatch):
    monkeypatch.setenv("FERRYWIRE_TIMEOUT", "1000")
    monkeypatch.setattr(_exchange, "_MOST_REQUESTS", 3)
    frozen = start(LISTENER)
    port = int(frozen.line())
    frozen.freeze()
    near, other = agent_with("near", pattern(8)), agent_with("other", pattern(8), port=0)
    near.send_local_metadata(HOST, port)
    near.fetch_remote_metadata("far", HOST, port)
    near.fetch_remote_metadata("other", HOST, other.port)
    eventually(lambda: near.check_remote_metadata("other"))
    with pytest.raises(nixl.nixlBackendError, match="too much"):
        for _ in range(2):
            near.send_local_metadata(HOST, port)
    frozen.thaw()
    eventually(lambda: near.check_remote_metadata("far"))
    assert frozen.ask("near") == "True"


def test_a_dropped_agent_sends_what_it_queued_and_frees_its_port(monkeypatch):
    monkeypatch.setattr(_exchange, "_FLUSH_SECONDS", 30)
    gc.collect()
    far = agent_with("far", pattern(8), port=0)
    before = listeners()
    near = agent_with("near", pattern(8), port=0)
    with pytest.raises(nixl.nixlBackendError, match=f"cannot listen on {near.address}"):
        agent_with("another", pattern(8), port=near.port)
    far.add_remote_agent(near.get_agent_metadata())
    near.invalidate_local_metadata(HOST, far.port)
    address = near.address
    del near
    assert not far.check_remote_metadata("near") and address not in listeners()
    gc.collect()
    eventually(lambda: listeners() <= before)


def test_bad_addresses_raise_and_a_closed_port_is_logged(caplog):
    agent = agent_with("agent", pattern(8))
    for host, port in [(HOST, 0), (HOST, 1 << 16), ("two words", 1), (f"{HOST}:80", 80)]:
        with pytest.raises(nixl.nixlInvalidParamError):
            agent.send_local_metadata(host, port)
    with pytest.raises(nixl.nixlInvalidParamError, match="listen_port"):
        agent_with("other", pattern(8), port=-1)
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        agent.fetch_remote_metadata("far", *closed.getsockname())
        eventually(lambda: "enable_listen_thread" in caplog.text)


def test_what_a_peer_sends_is_bounded_and_junk_ends_no_listener(monkeypatch, caplog):
    monkeypatch.setattr(_messages, "LONGEST", 1000)
    monkeypatch.setattr(_messages, "_MOST_UNFINISHED", 1500)
    near, far = agent_with("near", pattern(256), 32), agent_with("far", pattern(8), port=0)
    with pytest.raises(nixl.nixlInvalidParamError, match="in parts"):
        near.send_local_metadata(HOST, far.port)
    with ferrywire.Engine() as engine:
        long, first, second, junk = (engine.connect(far.address) for _ in range(4))
        long.notify(b"+" + bytes(1001))
        eventually(lambda: long.closed)
        first.notify(b"+" + bytes(900)).wait()
        second.notify(b"+" + bytes(900))
        eventually(lambda: second.closed)
        nested = b'L{"regions": [], "x": ' + b"[" * 900
        for message in (b"", b"?", b"Lnonsense", b"I\xff", nested):
            junk.notify(message)
            assert engine.notification(60).data.startswith(_messages.REFUSED)
        assert not first.closed
    near.fetch_remote_metadata("far", HOST, far.port)
    eventually(lambda: near.check_remote_metadata("far"))


def test_a_listener_refuses_another_token_even_where_insecure_is_set(monkeypatch, caplog):
    monkeypatch.setenv("FERRYWIRE_INSECURE", "1")
    monkeypatch.setenv("FERRYWIRE_TOKEN", "secret")
    far = agent_with("far", pattern(8), port=0)
    for token in ("wrong", ""):
        caplog.clear()
        monkeypatch.setenv("FERRYWIRE_TOKEN", token)
        near = agent_with("near", pattern(8))
        near.fetch_remote_metadata("far", HOST, far.port)
        eventually(lambda: "fetching metadata from" in caplog.text)
        assert "token" in caplog.text and not near.check_remote_metadata("far")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_with_no_token_no_metadata_passes_between_users(start, monkeypatch, caplog):
    monkeypatch.setenv("FERRYWIRE_INSECURE", "1")
    stranger = start("""
        import logging
        from ferrywire.compat import nixl
        logging.basicConfig(stream=sys.stdout, level="ERROR")
        nixl.nixl_agent("loads every module", nixl.nixl_agent_config(True, True, 0))
        os.setuid(65534)
        agent = nixl.nixl_agent("stranger", nixl.nixl_agent_config(True, True, 0))
        print(agent.agent._exchange._engine.address.rpartition(":")[2])
        agent.fetch_remote_metadata("own", "127.0.0.1", int(input()))
        input()
        print(agent.check_remote_metadata("own"))
    """)
    own, port = agent_with("own", pattern(8), port=0), int(stranger.line())
    assert "user" in stranger.ask(own.port)
    own.send_local_metadata(HOST, port)
    eventually(lambda: "sending metadata to" in caplog.text)
    assert stranger.ask() == "False"


def test_only_a_token_takes_the_listener_beyond_loopback():
    code = program("""
        import subprocess
        from ferrywire.compat import nixl
        del os.environ["FERRYWIRE_LISTEN"]
        os.environ["FERRYWIRE_INSECURE"] = "1"
        for os.environ["FERRYWIRE_TOKEN"] in ("", "secret"):
            far = nixl.nixl_agent("far", nixl.nixl_agent_config(True, True))
            near = nixl.nixl_agent("near")
            print(subprocess.check_output(["ss", "-Hltn", "sport", "8888"], text=True).split()[3])
            near.fetch_remote_metadata("far", "192.0.2.1")
            while not near.check_remote_metadata("far"):
                time.sleep(0.002)
            try:
                near.send_local_metadata("192.0.2.2")
            except nixl.nixlNotAllowedError as error:
                print("FERRYWIRE_TOKEN" in str(error))
            del far
    """)
    done = run(*isolated(sys.executable, "-c", code, setup="ip address add 192.0.2.1/32 dev lo"))
    assert done.stdout.split() == ["127.0.0.1:8888", "True", "0.0.0.0:8888"]
