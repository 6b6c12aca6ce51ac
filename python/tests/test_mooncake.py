"""Where the Mooncake drop-in promises more than the original does."""

import itertools
import mmap
import socket
import sys

import numpy as np
import pytest
from support import isolated, listeners, pattern, program, run

import ferrywire
from ferrywire.compat.mooncake import TransferEngine

TARGET = """
    import ctypes
    from ferrywire.compat.mooncake import TransferEngine
    engine, pool = TransferEngine(), (ctypes.c_char * (32 << 20))()
    ctypes.memset(pool, 7, 32 << 20)
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0
    assert engine.register_memory(ctypes.addressof(pool), 32 << 20) == 0
    print(f"127.0.0.1:{engine.get_rpc_port()}", ctypes.addressof(pool))
    sys.stdin.read()
"""


def started(*arrays, host="127.0.0.1", protocol="rdma"):
    engine = TransferEngine()
    assert engine.initialize(host, "P2PHANDSHAKE", protocol, "") == 0
    for array in arrays:
        assert engine.register_memory(array.ctypes.data, array.nbytes) == 0
    engine.arrays, engine.session = arrays, f"{host}:{engine.get_rpc_port()}"
    return engine


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize("seed", range(10))
def test_any_blocks_land_over_any_overlapping_registrations(seed):
    rng, source, target = np.random.default_rng(seed), pattern(4096), np.zeros(4096, np.uint8)

    def views(array):
        cuts = [0, *sorted(rng.choice(range(1, 4096), 5, replace=False)), 4096]
        pieces = [array[start:end] for start, end in itertools.pairwise(cuts)]
        return [*pieces, pieces[0], *(array[start:][:700] for start in rng.integers(4000, size=4))]

    near, far = started(*views(source)), started(*views(target))
    local, remote = rng.integers(3800, size=16), rng.permutation(16) * 256
    lengths, expected = rng.integers(257, size=16), np.zeros_like(target)
    for at, to, length in zip(local, remote, lengths, strict=True):
        expected[to : to + length] = source[at : at + length]
    columns = local + source.ctypes.data, remote + target.ctypes.data, lengths
    assert near.batch_transfer_sync_write_arrays(far.session, *np.array(columns, np.uint64)) == 0
    assert np.array_equal(target, expected)


def test_a_buffer_is_reachable_while_any_registration_of_it_lasts(caplog):
    source, target = pattern(64), np.zeros(64, np.uint8)
    near, far = started(source), started(target, target)

    def write():
        target[:] = 0
        status = near.transfer_sync_write(far.session, source.ctypes.data, target.ctypes.data, 64)
        return status, target.any()

    for _ in range(2):
        assert write() == (0, True)
        assert far.unregister_memory(target.ctypes.data) == 0
    assert write() == (-1, False)
    assert f"{target.ctypes.data:#x} is not in memory that {far.session}" in caplog.text
    assert far.register_memory(target.ctypes.data, 64) == 0
    assert write() == (0, True)


def test_a_batch_with_one_bad_block_moves_nothing():
    source, target = pattern(64), np.zeros(128, np.uint8)
    near, far = started(source), started(target[:64])
    local, remote = [source.ctypes.data] * 2, [target.ctypes.data, target.ctypes.data + 60]
    assert near.batch_transfer_sync_write(far.session, local, remote, [8, 8]) < 0
    assert not target.any()


def test_a_bad_address_is_an_error_and_not_a_crash(caplog):
    source, good = pattern(8), np.zeros(8, np.uint8)
    near, far = started(source), started()
    assert far.batch_register_memory([good.ctypes.data, 4096], [8, 8]) < 0
    assert "0x1000" in caplog.text and far.unregister_memory(good.ctypes.data) < 0
    constant = np.frombuffer(mmap.mmap(-1, 4096, prot=mmap.PROT_READ), np.uint8)
    assert far.register_memory(constant.ctypes.data, 4096) == 0
    arguments = far.session, source.ctypes.data, constant.ctypes.data, 8
    assert near.transfer_sync_write(*arguments) < 0
    assert near.transfer_sync_read(*arguments) == 0 and not source.any()


def test_a_call_that_times_out_has_ended_its_transfer(start, monkeypatch, caplog):
    monkeypatch.setenv("FERRYWIRE_TIMEOUT", "1000")
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "1")
    monkeypatch.setattr("ferrywire.compat.mooncake._engine._LEAST_SECONDS", 1)
    target, mine = start(TARGET), np.zeros(32 << 20, np.uint8)
    (session, base), near = target.line().split(), started(mine)
    assert near.send_probe(session) == 0
    target.freeze()
    assert near.transfer_sync_read(session, mine.ctypes.data, int(base), mine.nbytes) < 0
    assert "took over 1 s" in caplog.text
    target.thaw()
    assert near.transfer_sync_read(session, mine.ctypes.data, int(base), 8) == 0
    assert np.flatnonzero(mine).tolist() == list(range(8))


def test_a_session_recovers_when_its_peer_restarts(start, monkeypatch):
    mine, port = np.zeros(8, np.uint8), str(free_port())
    near = started(mine)
    monkeypatch.setenv("MC_MIN_RPC_PORT", port)
    monkeypatch.setenv("MC_MAX_RPC_PORT", port)
    for _ in range(2):
        target = start(TARGET)
        session, base = target.line().split()
        assert session == f"127.0.0.1:{port}" and near.send_probe(session) == 0
        assert near.transfer_sync_read(session, mine.ctypes.data, int(base), 8) == 0
        assert TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") < 0
        target.kill()
        target.wait()
        assert near.transfer_sync_read(session, mine.ctypes.data, int(base), 8) < 0


def test_ipv6_sessions_work_with_and_without_brackets():
    code = program("""
        from ferrywire.compat.mooncake import TransferEngine
        engine = TransferEngine()
        assert engine.initialize("::1", "P2PHANDSHAKE", "tcp", "") == 0
        port = engine.get_rpc_port()
        print([engine.send_probe(f"{host}:{port}") for host in ("::1", "[::1]", "fe80::1%lo")])
    """)
    assert run(*isolated(sys.executable, "-c", code)).stdout == "[0, 0, -102]\n"


def test_it_binds_only_its_address_and_follows_the_protocol():
    before = listeners()
    engine = started(host="127.0.0.2", protocol="tcp")
    assert listeners() - before == {engine.session}
    with ferrywire.Engine() as native:
        assert native.connect(engine.session).transport == "tcp"


@pytest.mark.parametrize(
    ("variables", "outcome"),
    [
        ({}, "no engine"),
        ({"FERRYWIRE_TOKEN": "secret"}, "refused"),
        ({"FERRYWIRE_INSECURE": "1"}, "admitted"),
    ],
)
def test_beyond_loopback_it_wants_a_token_or_leave_to_admit_anyone(monkeypatch, variables, outcome):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    code = program("""
        from ferrywire.compat.mooncake import TransferEngine
        engines = TransferEngine(), TransferEngine()
        if any(one.initialize("192.0.2.1", "P2PHANDSHAKE", "tcp", "") for one in engines):
            sys.exit(print("no engine"))
        session = f"192.0.2.1:{engines[1].get_rpc_port()}"
        assert engines[0].send_probe(session) == 0
        os.environ["FERRYWIRE_TOKEN"] = ""
        try:
            ferrywire.Engine().connect(session)
            print("admitted")
        except ferrywire.AccessDenied:
            print("refused")
    """)
    done = run(*isolated(sys.executable, "-c", code, setup="ip address add 192.0.2.1/24 dev lo"))
    assert done.stdout == f"{outcome}\n"
    assert ("FERRYWIRE_INSECURE" in done.stderr) == (not variables)


def test_a_translated_address_is_advertised_and_every_address_is_bound(monkeypatch):
    monkeypatch.setenv("FERRYWIRE_TOKEN", "secret")
    code = program("""
        from ferrywire.compat.mooncake import TransferEngine
        engine = TransferEngine()
        assert engine.initialize("198.51.100.7", "P2PHANDSHAKE", "tcp", "") == 0
        print(ferrywire.Engine().connect(f"192.0.2.1:{engine.get_rpc_port()}").address)
    """)
    done = run(*isolated(sys.executable, "-c", code, setup="ip address add 192.0.2.1/24 dev lo"))
    assert done.stdout.startswith("198.51.100.7:")


def test_a_setting_that_cannot_be_met_is_named(caplog, monkeypatch):
    assert TransferEngine().initialize("127.0.0.1", "etcd://127.0.0.1:2379", "rdma", "") < 0
    assert TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "absent_0") < 0
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "soon")
    assert TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") < 0
    assert TransferEngine().register_memory(4096, 8) < 0
    for words in ("P2PHANDSHAKE", "absent_0", "MC_TRANSFER_TIMEOUT", "initialize has not"):
        assert words in caplog.text


def test_a_method_that_is_not_offered_names_itself():
    with pytest.raises(ferrywire.Unsupported, match="TransferEngine.get_engine"):
        TransferEngine().get_engine()
    assert not hasattr(TransferEngine(), "a_method_of_a_later_release")
