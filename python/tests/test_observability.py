import errno
import logging
import os
import signal

import pytest
from support import eventually, run_python

import ferrywire

CONNECT = "engine = ferrywire.Engine(); engine.connect(engine.address).close()"


def test_a_background_thread_logs_through_logging(caplog, server):
    caplog.set_level(logging.DEBUG, "ferrywire")
    with ferrywire.Engine() as engine:
        engine.connect(server.address)
        caplog.clear()
        server.kill()
        eventually(lambda: server.address in caplog.text)
    assert {record.name for record in caplog.records} == {"ferrywire"}


def test_the_library_is_silent_unless_asked():
    assert run_python(CONNECT).stderr == ""
    assert "127.0.0.1" in run_python(CONNECT, env=os.environ | {"FERRYWIRE_LOG": "debug"}).stderr


def test_a_bad_log_level_is_named(monkeypatch):
    monkeypatch.setenv("FERRYWIRE_LOG", "loud")
    with pytest.raises(ValueError, match="FERRYWIRE_LOG"):
        ferrywire.Engine()


def test_counters_reach_stats_and_prometheus(pair):
    client = pytest.importorskip("prometheus_client")
    from ferrywire.prometheus import Collector

    registry, labels = client.CollectorRegistry(), {"engine": pair.near.address}
    registry.register(Collector())
    pair.peer.write(pair.local, 0, pair.remote, 0, 1000).wait()
    pair.peer.read(pair.local, 0, pair.remote, 0, 24).wait()
    (peer,) = pair.near.stats()["peers"]
    assert (peer["address"], peer["bytes_written"]) == (pair.far.address, 1000)
    by_transport = labels | {"transport": pair.peer.transport}
    assert registry.get_sample_value("ferrywire_peers", by_transport) == 1
    pair.peer.close()
    assert registry.get_sample_value("ferrywire_bytes_written_total", labels) == 1000
    assert registry.get_sample_value("ferrywire_bytes_read_total", labels) == 24
    assert registry.get_sample_value("ferrywire_in_flight", labels) == 0


def test_a_frozen_peer_stands_out_in_stats_and_prometheus(server):
    client = pytest.importorskip("prometheus_client")
    from ferrywire.prometheus import Collector

    registry = client.CollectorRegistry()
    registry.register(Collector())
    with ferrywire.Engine(transports="tcp") as engine, ferrywire.Engine() as other:
        healthy = [engine.connect(other.address) for _ in range(2)]
        frozen = engine.connect(server.address)
        local, remote = engine.allocate(8), frozen.region("pool")
        os.kill(server.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, server.pid, os.WSTOPPED | os.WNOWAIT)
        stuck = frozen.read(local, 0, remote, 0, 8)
        for peer in healthy:
            peer.notify(b"").wait()
        eventually(lambda: frozen.stats()["rails"][0]["oldest"] > 0.05)

        def sample(name, peer, **labels):
            labels |= {"engine": engine.address, "peer": peer.address}
            return registry.get_sample_value(f"ferrywire_{name}", labels)

        rail = frozen.stats()["rails"][0]["name"]
        assert sample("oldest_transfer_seconds", frozen) > 0.05
        assert sample("rail_oldest_transfer_seconds", frozen, rail=rail) > 0.05
        assert sample("oldest_transfer_seconds", healthy[0]) == 0
        assert sample("transfer_seconds_count", healthy[0]) == 2

        os.kill(server.pid, signal.SIGCONT)
        stuck.wait()
        stats = frozen.stats()
        assert (stats["oldest"], stats["latency"]["count"]) == (0, 1)
        assert 0.05 < stats["latency"]["sum"] <= stats["latency"]["p50"]
        assert sample("transfer_seconds_bucket", frozen, le="0.016384") == 0
        assert sample("transfer_seconds_bucket", frozen, le="+Inf") == 1
        assert sample("rail_latency_seconds_sum", frozen, rail=rail) > 0.05


@pytest.mark.parametrize("encrypt", [None, False])
def test_flows_and_their_encryption_reach_stats_and_prometheus(encrypt):
    client = pytest.importorskip("prometheus_client")
    from ferrywire.prometheus import Collector

    registry, encrypted = client.CollectorRegistry(), encrypt is None
    registry.register(Collector())
    with ferrywire.Engine(transports="tcp", encrypt=encrypt, encrypt_local=True) as engine:
        stats = engine.connect(engine.address).stats()
        assert (stats["flows"], stats["encrypted"]) == (1, encrypted)
        assert [rail["encrypted"] for rail in stats["rails"]] == [encrypted]
        labels = {"engine": engine.address, "encrypted": str(not encrypted).lower()}
        assert registry.get_sample_value("ferrywire_flows", labels) == 0
        labels["encrypted"] = str(encrypted).lower()
        assert registry.get_sample_value("ferrywire_flows", labels) >= 1


def test_an_exception_carries_the_errno_of_the_system(engine):
    with pytest.raises(ferrywire.Error) as caught:
        ferrywire.Engine(listen=engine.address)
    assert caught.value.errno == errno.EADDRINUSE
    with pytest.raises(ferrywire.NotFound) as caught:
        engine.connect(engine.address).region("absent")
    assert caught.value.errno is None


@pytest.mark.parametrize("set_up", ["", "import logging; logging.basicConfig()"])
def test_warnings_and_errors_need_no_descriptor(server, set_up):
    code = f"""
        import resource, signal
        {set_up}
        engine = ferrywire.Engine()
        peer = engine.connect(sys.argv[1])
        local, remote = engine.allocate(64 << 20), peer.region("pool")
        os.kill(int(sys.argv[2]), signal.SIGSTOP)
        peer.write(local, 0, remote, 0, 64 << 20)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        engine.close()
        try:
            peer.notify(b"")
        except ferrywire.Closed:
            print("raised")
    """
    done = run_python(code, server.address, str(server.pid))
    (line,) = done.stderr.splitlines()
    assert "1 running transfer" in line and done.stdout == "raised\n"


def test_the_first_error_may_come_while_the_interpreter_is_torn_down():
    done = run_python("""
        class Late:
            def __del__(self, write=os.write, closed=ferrywire.Closed):
                try:
                    self.engine.register(bytearray(8))
                except closed:
                    write(1, b"raised")

        late = Late()
        late.engine = ferrywire.Engine()
    """)
    assert (done.stdout, done.stderr) == ("raised", "")


def test_messages_hold_no_control_characters(engine):
    for call in (lambda text: ferrywire.Engine(**{text: 1}), lambda text: engine.connect(text)):
        with pytest.raises((ValueError, TypeError, ferrywire.Error)) as caught:
            call("a\x1b[2J\n\u2028b:1")
        assert str(caught.value).isprintable()


def test_the_dtype_that_a_peer_claims_is_escaped(pair):
    pair.far.register(b"", name="kv#0=;;\x1b[2J\nforged", writable=False)
    pair.far.register(bytearray(4), name="kv#0/1:1x4")
    local = pair.near.register_pages(bytearray(4))
    with pytest.raises(ValueError, match="forged") as caught:
        pair.peer.write_pages(local, 0, pair.peer.pages("kv"), 0)
    assert str(caught.value).isprintable()
