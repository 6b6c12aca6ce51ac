"""The engines, each behind the same few calls."""

import os
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from .pool import PAGE, POOL_BYTES, Array, aligned_pool

LIMIT_SECONDS = 60  # A round that takes this long is wedged.

Offsets = int | Array  # A one-block request is a plain int.


class Nixl:
    module = "nixl_cu12._api"
    step: Callable[[], None] | None = None  # What it does between two polls.

    def __init__(self, role: str, options: dict[str, str]) -> None:
        os.environ.update(NIXL_LOG_LEVEL="ERROR", UCX_NET_DEVICES=options["interface"])
        api = import_module(self.module)
        self.threaded = options.get("thread") in (role, "both")
        config = api.nixl_agent_config(enable_prog_thread=self.threaded, backends=[])
        self.agent = api.nixl_agent(role, config)
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
        self.pool = aligned_pool()
        self.base = self.pool.ctypes.data
        self.agent.register_memory([(self.base, POOL_BYTES, 0, "")], "DRAM")
        self.card = self.agent.get_agent_metadata(), self.base

    def connect(self, card: Any) -> None:
        self.peer, self.peer_base = self.agent.add_remote_agent(card[0]), card[1]

    def prepare(self, op: str, size: int) -> None:
        """Describe every block of both pools once, as a connector does at handshake."""
        self.op, self.stride = op.upper(), max(size, PAGE)
        run = [size, 0, self.stride, POOL_BYTES // self.stride]
        self.here, self.there = (
            self.agent.prep_xfer_dlist(agent, np.array([[base, *run]], np.uint64), "DRAM")
            for agent, base in (("", self.base), (self.peer, self.peer_base))
        )

    def indices(self, offsets: Offsets) -> list[int] | Array:
        blocks = offsets // self.stride
        return [blocks] if isinstance(blocks, int) else blocks.astype(np.int32)

    def move(self, local: Offsets, remote: Offsets) -> object:
        handle = self.agent.make_prepped_xfer(
            self.op, self.here, self.indices(local), self.there, self.indices(remote)
        )
        state = self.agent.transfer(handle)
        while state == "PROC":
            if self.step:
                self.step()
            state = self.agent.check_xfer_state(handle)
        if state != "DONE":
            raise RuntimeError(f"transfer ended in state {state}")
        return handle

    def progress_until(self, link: Connection) -> None:
        """Poll as a server does, or else flat out unless NIXL's progress thread does that."""
        while self.step and not link.poll():
            self.agent.get_new_notifs()
            self.step()
        while not (self.threaded or link.poll()):
            for _ in range(2000):
                self.agent.get_new_notifs()


class Mooncake:
    module = "mooncake.engine"

    def __init__(self, role: str, options: dict[str, str]) -> None:
        os.environ.update(MC_LOG_LEVEL="ERROR", MC_FORCE_TCP="1", MC_TCP_ENABLE_CONNECTION_POOL="1")
        os.environ.update(MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER="65535")
        self.engine = import_module(self.module).TransferEngine()
        self.check(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        self.pool = aligned_pool()
        self.base = self.pool.ctypes.data
        self.check(self.engine.register_memory(self.base, POOL_BYTES))
        self.card = f"127.0.0.1:{self.engine.get_rpc_port()}", self.base
        os.nice(int(options.get("nice", 0)))  # This thread only: it spins while I/O threads work.

    def check(self, status: int) -> None:
        if status != 0:
            raise RuntimeError(f"call returned {status}")

    def connect(self, card: Any) -> None:
        self.peer, self.peer_base = card

    def prepare(self, op: str, size: int) -> None:
        self.single, self.size = getattr(self.engine, f"transfer_sync_{op}"), size
        self.batch = getattr(self.engine, f"batch_transfer_sync_{op}")
        # As in vLLM, arrays go as they are where the engine has a call for them.
        self.arrays = getattr(self.engine, f"batch_transfer_sync_{op}_arrays", None)

    def move(self, local: Offsets, remote: Offsets) -> object:
        here, there = local + self.base, remote + self.peer_base
        if isinstance(here, int) or isinstance(there, int):
            status = self.single(self.peer, here, there, self.size)
        elif self.arrays:
            lengths = np.full(len(here), self.size, np.uint64)
            status = self.arrays(self.peer, here.view(np.uint64), there.view(np.uint64), lengths)
        else:
            status = self.batch(self.peer, here.tolist(), there.tolist(), [self.size] * len(here))
        self.check(status)
        return status


class NixlDropIn(Nixl):
    module = "ferrywire.compat.nixl"


class MooncakeDropIn(Mooncake):
    module = "ferrywire.compat.mooncake"


class Ferrywire:
    def __init__(self, role: str, options: dict[str, str]) -> None:
        self.transport, module = options["transport"], import_module("ferrywire")
        self.engine = module.Engine(listen=f"{options['address']}:0", transports=[self.transport])
        if options.get("memory") == "allocated":
            self.region = self.engine.allocate(POOL_BYTES, name="pool")
            self.pool = np.frombuffer(self.region, dtype=np.uint8)
        else:
            self.pool = aligned_pool()
            self.region = self.engine.register(self.pool, name="pool")
        self.card = self.engine.address

    def connect(self, card: Any) -> None:
        self.peer = self.engine.connect(card)
        if self.peer.transport != self.transport:
            raise RuntimeError(f"asked for {self.transport}, got {self.peer.transport}")
        if os.environ.get("FERRYWIRE_ENCRYPT") == "1" and not self.peer.stats()["encrypted"]:
            raise RuntimeError("the connection is not encrypted")
        self.remote = self.peer.region("pool")

    def prepare(self, op: str, size: int) -> None:
        self.submit, self.size = getattr(self.peer, op), size

    def move(self, local: Offsets, remote: Offsets) -> object:
        transfer = self.submit(self.region, local, self.remote, remote, self.size)
        transfer.wait(timeout=LIMIT_SECONDS)
        return transfer


Adapter = Nixl | Mooncake | Ferrywire
ADAPTERS: dict[str, type[Adapter]] = {
    "nixl": Nixl,
    "mooncake": Mooncake,
    "ferrywire": Ferrywire,
    "ferrywire-nixl": NixlDropIn,
    "ferrywire-mooncake": MooncakeDropIn,
}
