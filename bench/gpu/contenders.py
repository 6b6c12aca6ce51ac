"""Each library's way to offer a pool and to write into one. What is prepared is not timed."""

import importlib
from collections.abc import Callable
from typing import Any

import ferrywire

from .layouts import Ids, Layout
from .pools import GpuPool, HostPool

Move = Callable[[], object]


class Ferrywire:
    name = "ferrywire"

    def __init__(self) -> None:
        self.engine = ferrywire.Engine()

    def offer(self, layout: Layout, pool: GpuPool | HostPool) -> Any:
        """Gives what the other side's `prepare` needs."""
        if layout.layers == 1:
            self.engine.register(pool.arrays[0], name=layout.name)
        else:
            self.engine.register_pages(pool.arrays, name=layout.name)
        return self.engine.address

    def prepare(self, layout: Layout, pool: GpuPool, offer: Any) -> Move:
        peer, (sources, destinations) = self.engine.connect(offer), layout.ids
        if layout.layers > 1:
            cache, theirs = (
                self.engine.register_pages(pool.arrays, shared=False),
                peer.pages(layout.name),
            )
            return lambda: peer.write_pages(cache, sources, theirs, destinations).wait()
        local, remote = self.engine.register(pool.arrays[0], shared=False), peer.region(layout.name)
        here, there = sources * layout.size, destinations * layout.size
        return lambda: peer.write(local, here, remote, there, layout.size).wait()


class Nixl:
    name = "NIXL"

    def __init__(self, module: str, role: str) -> None:
        api = importlib.import_module(module)
        # The owner needs a thread to accept the connection. The writer is faster without one.
        config = api.nixl_agent_config(enable_prog_thread=role == "owner", backends=[])
        self.agent = api.nixl_agent(role, config)
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})

    def offer(self, layout: Layout, pool: GpuPool | HostPool) -> Any:
        self.agent.register_memory(
            [(at, layout.layer_bytes, 0, "") for at in pool.addresses], "VRAM"
        )
        return self.agent.get_agent_metadata(), pool.addresses

    def prepare(self, layout: Layout, pool: GpuPool, offer: Any) -> Move:
        def describe(addresses: list[int], ids: Ids) -> Any:
            starts = (at + int(slot) * layout.size for at in addresses for slot in ids)
            return self.agent.get_xfer_descs([(at, layout.size, 0) for at in starts], "VRAM")

        self.offer(layout, pool)
        (metadata, addresses), (sources, destinations) = offer, layout.ids
        here, there = describe(pool.addresses, sources), describe(addresses, destinations)
        handle = self.agent.initialize_xfer(
            "WRITE", here, there, self.agent.add_remote_agent(metadata)
        )

        def move() -> None:
            state = self.agent.transfer(handle)
            while state == "PROC":
                state = self.agent.check_xfer_state(handle)
            if state != "DONE":
                raise RuntimeError(f"NIXL's transfer ended in state {state}")

        return move
