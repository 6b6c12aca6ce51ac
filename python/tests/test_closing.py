"""What a close does with the transfers that are still running."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from support import eventually, pattern, run_python

import ferrywire

SIZE = 32 << 20


def write_unobserved(peer, local):
    if isinstance(local, ferrywire.Pages):
        peer.write_pages(local, [0, 1], peer.pages("kv"), [0, 1])
    else:
        peer.write(local, 0, peer.region("flat"), 0, SIZE)


@pytest.mark.parametrize("block", ["engine", "peer", "region", "pages"])
def test_a_clean_block_delivers_what_it_started(engine, caplog, block):
    source, target = pattern(SIZE).reshape(2, 2, -1), np.zeros((2, 2, SIZE // 4), np.uint8)
    engine.register(target, name="flat")
    engine.register_pages(list(target), name="kv")
    with ferrywire.Engine(transports="tcp") as near:
        peer = near.connect(engine.address)
        local = near.register_pages(list(source)) if block == "pages" else near.register(source)
        with {"engine": near, "peer": peer}.get(block, local):
            write_unobserved(peer, local)
        assert np.array_equal(target, source)
    assert "transfer" not in caplog.text


@pytest.mark.parametrize("ending", ["", "sys.exit()"])
def test_a_normal_exit_delivers_what_is_running(engine, ending):
    target = bytearray(SIZE)
    engine.register(target, name="flat")
    code = f"""
        engine = ferrywire.Engine()
        peer = engine.connect(sys.argv[1])
        local = engine.register(bytearray(b"w") * {SIZE})
        peer.write(local, 0, peer.region("flat"), 0, {SIZE}, notify=b"done")
        {ending}
    """
    assert run_python(code, engine.address).stderr == ""
    assert target.count(b"w") == SIZE and engine.notification(0).data == b"done"


@pytest.fixture
def stuck(server):
    """An engine, its peer and its region, with a write that cannot end."""
    engine = ferrywire.Engine(timeout=1000)
    peer, local = engine.connect(server.address), engine.register(bytearray(SIZE))
    remote = peer.region("pool")
    server.freeze()
    peer.write(local, 0, remote, 0, SIZE)
    yield {"engine": engine, "peer": peer, "region": local}
    engine.close()


@pytest.mark.parametrize("block", ["engine", "peer", "region"])
def test_a_block_that_raises_does_not_wait_but_warns(stuck, caplog, block):
    with pytest.raises(KeyError), stuck[block]:
        raise KeyError
    eventually(lambda: "1 running transfer" in caplog.text)


def test_a_region_does_not_wait_for_the_transfers_of_others(stuck):
    with stuck["engine"].allocate(8):
        pass
    assert stuck["engine"].stats()["in_flight"] == 1


def test_ctrl_c_ends_the_wait_and_the_block_still_closes(stuck):
    def interrupt_once_asleep():
        path = f"/proc/self/task/{os.getpid()}/status"
        with_block.wait()
        eventually(lambda: "State:\tS" in Path(path).read_text())
        signal.raise_signal(signal.SIGINT)

    with_block = threading.Event()
    threading.Thread(target=interrupt_once_asleep).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), stuck["engine"]:
            with_block.set()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert stuck["region"].closed


def test_a_block_gives_up_on_a_peer_that_never_reads(engine, caplog):
    with ferrywire.Engine(timeout=1) as near:
        peer = near.connect(engine.address)
        for _ in range(20):
            peer.notify(bytes(1 << 20))
    eventually(lambda: "running transfer" in caplog.text or "lost peer" in caplog.text)
