"""A target and an initiator, each in a process of its own, that run rounds when told to."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
from comparison.hosts import INTERFACE, Host

from .adapters import ADAPTERS, LIMIT_SECONDS, Adapter, Nixl
from .pool import draw, fill, verify
from .workloads import WORKLOADS, Workload

PR_SET_PDEATHSIG = 1
TOKEN = "nothing else is on this link"
STEPS_BETWEEN_REQUESTS = 10
OFFSETS = np.random.default_rng(1)  # Each initiator draws the same ones.


class Job(NamedTuple):
    engine: str
    tuning: str
    op: str
    hosts: tuple[Host, ...]  # The target's and the initiator's, unless they share this one.


def set_pace(adapter: Adapter, work: Workload) -> None:
    if isinstance(adapter, Nixl):
        adapter.step = work.step


def serve(adapter: Adapter, job: Job, salt: int, link: Connection) -> None:
    fill(adapter.pool, salt, sender=job.op == "read")
    link.send(adapter.card)
    while True:
        if isinstance(adapter, Nixl):
            adapter.progress_until(link)
        if isinstance(message := link.recv(), Workload):
            set_pace(adapter, message)
            link.send(None)
        else:
            link.send(verify(adapter.pool, salt, *message))


def run_round(adapter: Adapter, job: Job, salt: int, link: Connection, work: Workload) -> list[int]:
    """Time and verify one round of requests. Give each one's nanoseconds."""
    local, remote = draw(OFFSETS, work), draw(OFFSETS, work)
    sides = [side if work.blocks > 1 else side.ravel().tolist() for side in (local, remote)]
    times = []
    for here, there in zip(*sides, strict=True):
        # A server's requests come between its steps, so the engines' threads have gone quiet.
        if work.step:
            for _ in range(STEPS_BETWEEN_REQUESTS):
                work.step()
        start = time.perf_counter_ns()
        handle = adapter.move(here, there)
        times.append(time.perf_counter_ns() - start)
        del handle  # Releasing a finished request is not timed.
    if job.op == "write":
        link.send((local, remote, work.size))
        intact = link.recv()
    else:
        intact = verify(adapter.pool, salt, remote, local, work.size)
    if not intact:
        raise RuntimeError("wrong bytes at the receiver")
    return times


def drive(adapter: Adapter, job: Job, salt: int, link: Connection, parent: Connection) -> None:
    """Run a round of each workload that the parent names."""
    fill(adapter.pool, salt, sender=job.op == "write")
    adapter.connect(link.recv())
    prepared = None
    while True:
        if (work := WORKLOADS[parent.recv()]) != prepared:
            adapter.prepare(job.op, work.size)
            set_pace(adapter, work)
            link.send(work)
            link.recv()
            run_round(adapter, job, salt, link, prepared := work)  # A warm-up.
        parent.send(run_round(adapter, job, salt, link, work))


def child(role: str, job: Job, salt: int, link: Connection, parent: Connection) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # It may be stopped or wedged then.
    os.dup2(2, 1)  # Engine logs stay out of the table.
    options = dict(setting.split("=") for setting in job.tuning.split())
    os.environ.update({key: value for key, value in options.items() if key.isupper()})
    options |= {"interface": "lo", "address": "127.0.0.1"}
    try:
        if job.hosts:
            host = job.hosts[role == "initiator"]
            host.enter()
            os.environ["FERRYWIRE_TOKEN"] = TOKEN
            options |= {"interface": INTERFACE, "address": host.address}
        adapter = ADAPTERS[job.engine](role, options)
        if role == "target":
            serve(adapter, job, salt, link)
        else:
            drive(adapter, job, salt, link, parent)
    except EOFError:
        pass  # The other process is gone; the parent reports why.
    except Exception as error:  # noqa: BLE001
        kind = "missing" if isinstance(error, ImportError) else "failed"
        parent.send(f"{kind}: {role}: {type(error).__name__}: {error}")
    os._exit(0)  # Skips destructors, which can block after a failure.


class Pair:
    """A target and an initiator. They are stopped between their turns, as some engines spin."""

    def __init__(self, job: Job) -> None:
        context, salt = multiprocessing.get_context("spawn"), int.from_bytes(os.urandom(4))
        self.line, theirs = context.Pipe()
        self.processes = []
        for role, link in zip(("target", "initiator"), context.Pipe(), strict=True):
            process = context.Process(target=child, args=(role, job, salt, link, theirs))
            process.daemon = True
            process.start()
            self.processes.append(process)
            link.close()
        theirs.close()

    def signal(self, number: int) -> None:
        for process in self.processes:
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    def take_turn(self, workload: str) -> list[int] | str:
        """One round's nanoseconds, or what went wrong."""
        self.signal(signal.SIGCONT)
        try:
            with contextlib.suppress(ConnectionError):  # It may have said why before it ended.
                self.line.send(workload)
            if not self.line.poll(LIMIT_SECONDS):
                return f"wedged: {LIMIT_SECONDS} s"
            outcome: list[int] | str = self.line.recv()
            return outcome
        except (EOFError, ConnectionError):
            return "crashed: a process died"
        finally:
            self.signal(signal.SIGSTOP)

    def end(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()
