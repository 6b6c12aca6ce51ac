"""The engine as a guest in someone else's process: the GIL, signals, exit and fork."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support import COMMAND, ROOT, eventually, program, run, run_python

import ferrywire

TRIES = 50_000


def lets_others_run(call):
    """Whether another thread runs during `call`. Only releasing the GIL can let it."""
    ticks, finished = [], threading.Event()

    def tick():
        while not finished.wait(0.0001):
            ticks.append(None)

    ticker, interval = threading.Thread(target=tick), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    ticker.start()
    try:
        ticks.clear()
        # Back to back: a short call has the GIL again before the ticker that it woke can run.
        for _ in range(TRIES):
            call()
            if ticks:
                return True
        return False
    finally:
        finished.set()
        ticker.join()
        sys.setswitchinterval(interval)


def test_every_call_that_can_block_releases_the_gil(engine, server):
    peer = engine.connect(server.address)
    local, remote = engine.allocate(8 << 20), peer.region("pool")
    regions = [engine.register(bytearray(8)) for _ in range(TRIES)]
    calls = {
        "connect": lambda: engine.connect(server.address),
        "register": lambda: engine.register(bytearray(8)),
        "allocate": lambda: engine.allocate(1 << 20),
        "region": lambda: peer.region("pool"),
        "close": lambda: regions.pop().close(),
        "wait": lambda: peer.write(local, 0, remote, 0, 8).wait(),
        "a large submit": lambda: peer.write(local, 0, remote, 0, 8 << 20),
    }
    assert not lets_others_run(lambda: sum(range(1000)))
    assert [name for name, call in calls.items() if not lets_others_run(call)] == []


@pytest.mark.parametrize(
    "call",
    [
        "transfer.wait()",
        "engine.notification()",
        "peer.region('other')",
        "peer.pages('other')",
        "engine.connect(sys.argv[2])",
        "asyncio.run(engine.next_notification())",
    ],
)
def test_ctrl_c_interrupts_a_blocked_call_and_the_engine_goes_on(start, server, call):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        child = start(
            f"""
            import asyncio, signal
            signal.signal(signal.SIGINT, signal.default_int_handler)
            engine = ferrywire.Engine(timeout=1000)
            peer = engine.connect(sys.argv[1])
            local, remote = engine.allocate(8), peer.region("pool")
            input("connected\\n")
            transfer = peer.write(local, 0, remote, 0, 8)
            try:
                print("calling")
                {call}
            except KeyboardInterrupt:
                input("interrupted\\n")
            transfer.wait()
            print("usable")
            """,
            server.address,
            f"127.0.0.1:{mute.getsockname()[1]}",
        )
        assert child.line() == "connected"
        server.freeze()
        assert child.ask() == "calling"
        # Nothing between that line and the call puts the main thread to sleep.
        eventually(lambda: "State:\tS" in Path(f"/proc/{child.pid}/status").read_text())
        child.send_signal(signal.SIGINT)
        assert child.line() == "interrupted"
        server.thaw()
        assert child.ask() == "usable"


def test_signal_handlers_and_the_mask_are_left_alone():
    run(
        sys.executable,
        "-c",
        """if True:
        import threading
        def signals():
            names = "SigBlk", "SigIgn", "SigCgt"
            return [line for line in open("/proc/self/status") if line.startswith(names)]
        threading.Thread().start()  # The C library takes a signal of its own with the first thread.
        before = signals()
        import ferrywire
        engine = ferrywire.Engine()
        engine.connect(engine.address).notify(b"").wait()
        assert signals() == before
        """,
    )


ENDINGS = {
    "falling off the end": "",
    "sys.exit": "sys.exit(0)",
    "the engine first": "del engine; del local, peer, transfer",
    "closing twice": "[thing.close() for thing in (engine, peer, local) * 2]",
    "a cycle": "cycle = [engine, peer, local, transfer]; cycle.append(cycle)",
    "an exit hook": "import atexit; atexit.register(lambda: engine.allocate(8).close())",
    "waiting daemon threads": """
import threading
for call in (transfer.wait, engine.notification, lambda: peer.region("other")):
    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    while "State:\\tS" not in open(f"/proc/self/task/{thread.native_id}/status").read():
        time.sleep(0.001)
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_exit_with_a_transfer_to_a_frozen_peer_says_only_that(server, ending):
    code = f"""
import signal
engine = ferrywire.Engine(timeout=1000)
peer = engine.connect(sys.argv[1])
local, remote = engine.register(bytearray(32 << 20)), peer.region("pool")
os.kill(int(sys.argv[2]), signal.SIGSTOP)
transfer = peer.write(local, 0, remote, 0, local.nbytes)
{ENDINGS[ending]}
"""
    (line,) = run_python(code, server.address, str(server.pid)).stderr.splitlines()
    assert "1 running transfer" in line


def test_exit_while_a_peer_writes_to_a_bare_address_is_clean(engine, start):
    child = start("""
        import mmap, ctypes
        from ferrywire.compat.mooncake import TransferEngine
        memory, mooncake = mmap.mmap(-1, 32 << 20), TransferEngine()
        mooncake.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "")
        mooncake.register_memory(ctypes.addressof(ctypes.c_char.from_buffer(memory)), 32 << 20)
        print(mooncake.get_rpc_port())
        while not memory[-1]:
            time.sleep(0.001)
    """)
    peer = engine.connect(f"127.0.0.1:{child.line()}")
    local = engine.register(bytearray(b"x" * (32 << 20)))
    remote = peer.region(ferrywire._native.region_names(peer)[0])
    with pytest.raises((ferrywire.PeerLost, ferrywire.Closed)):
        while True:
            peer.write(local, 0, remote, 0, 32 << 20).wait()
    assert child.wait() == 0


FORKS = """
    near, far = (ferrywire.Engine(transports=sys.argv[1]) for _ in range(2))
    source, target = bytearray(os.urandom(1 << 20)), far.allocate(1 << 20, name="target")
    peer = near.connect(far.address)
    local, remote = near.register(source), peer.region("target")
    for _ in range(4):
        transfer = peer.write(local, 0, remote, 0, len(source))
        if os.fork() == 0:
            for call in (
                lambda: peer.write(local, 0, remote, 0, 8),
                lambda: peer.region("target"),
                lambda: near.connect(far.address),
                lambda: near.register(bytearray(8)),
                lambda: far.notification(),
            ):
                try:
                    call()
                    sys.exit("an inherited handle worked")
                except ferrywire.Closed:
                    pass
            with ferrywire.Engine() as own:
                own.connect(own.address).notify(b"own").wait()
            sys.exit()
        assert os.wait()[1] == 0
        transfer.wait()
    peer.write(local, 0, remote, 0, len(source)).wait()
    assert memoryview(target) == source
    print(peer.transport)
    peer.write(local, 0, remote, 0, len(source))  # Exit finds it running.
"""


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_forked_child_gets_errors_and_harms_nothing(transport):
    assert run_python(FORKS, transport).stdout == f"{transport}\n"


@pytest.mark.skipif(not shutil.which("qemu-system-x86_64"), reason="needs the RDMA virtual machine")
def test_fork_and_exit_are_harmless_on_soft_roce():
    done = run(ROOT / "tools/rdma-vm", sys.executable, "-c", program(FORKS), "rc")
    assert done.stdout.split() == ["rc"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_workers_reach_their_parent(tmp_path, method):
    script = tmp_path / "workers.py"
    script.write_text(
        program("""
        import multiprocessing

        def work(address, number):
            engine = ferrywire.Engine()
            peer = engine.connect(address)
            local = engine.register(bytearray([number + 1]))
            peer.write(local, 0, peer.region("results"), number, 1).wait()

        if __name__ == "__main__":
            engine, results = ferrywire.Engine(), bytearray(4)
            engine.register(results, name="results")
            with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                pool.starmap(work, [(engine.address, number) for number in range(4)])
            print(list(results))
        """)
    )
    assert run(sys.executable, script, method).stdout == "[1, 2, 3, 4]\n"


def test_threads_share_one_connection(pair):
    def work(first):
        for at in range(first * 4096, 1 << 20, 8 * 4096):
            pair.peer.write(pair.local, at, pair.remote, at, 4096).wait()

    threads = [threading.Thread(target=work, args=(first,)) for first in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (pair.target == pair.source).all()


def test_a_finaliser_may_call_the_engine(engine):
    class Caller(bytearray):
        def __del__(self):
            engine.allocate(8, name="from a finaliser")

    engine.register(Caller(8)).close()
    assert engine.connect(engine.address).region("from a finaliser").nbytes == 8


def test_nothing_optional_is_linked_or_imported():
    optional = ("cuda", "hip", "verbs", "mlx5", "fabric", "ucp", "python")
    package = os.path.dirname(ferrywire.__file__)
    for file in (ferrywire._native.__file__, f"{package}/prefix/bin/ferrywire"):
        needed = [
            line for line in run("readelf", "-d", file).stdout.splitlines() if "NEEDED" in line
        ]
        assert needed and not [line for line in needed for name in optional if name in line]
    run_python("""
        engine = ferrywire.Engine(transports="tcp")
        engine.register(bytearray(8))
        engine.connect(engine.address).notify(b"").wait()
        assert not {"numpy", "torch", "asyncio", "logging"} & set(sys.modules)
        assert not [line for line in open("/proc/self/maps") if "verbs" in line or "cuda" in line]
    """)


def test_ranks_find_each_other():
    code = program("""
        with ferrywire.Job() as job:
            mine = bytearray(1)
            job.engine.register(mine, name="mine")
            assert job.all_gather(b"x" * job.rank) == [b"", b"x", b"xx"]
            peer = job.peer((job.rank + 1) % job.size)
            local = job.engine.register(bytearray([job.rank]))
            peer.write(local, 0, peer.region("mine"), 0, 1, notify=b"").wait()
            print(job.rank, job.rank_of(job.engine.notification().peer), mine[0])
    """)
    output = run(COMMAND, "run", "-n", "3", "--", sys.executable, "-c", code).stdout
    assert sorted(output.splitlines()) == ["0 2 2", "1 0 0", "2 1 1"]


def test_a_barrier_names_the_rank_that_died():
    code = program("""
        job = ferrywire.Job()
        job.barrier() if job.rank == 0 else os._exit(0)
    """)
    command = [COMMAND, "run", "-n", "2", "--", sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "PeerLost" in done.stderr and "rank 1" in done.stderr
