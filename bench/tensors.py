"""GPT-2's state dict between two network namespaces, in clear, beside one flat region.

Run it with the package and PyTorch installed, as root or under `unshare -rn`:
python bench/tensors.py
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import statistics
import time
import zlib
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
from comparison.hosts import Host, two_hosts

import ferrywire

MANY = 100_000
WIDTH = 768
LAYER = {
    "ln_1": (WIDTH,),
    "attn.c_attn": (WIDTH, 3 * WIDTH),
    "attn.c_proj": (WIDTH, WIDTH),
    "ln_2": (WIDTH,),
    "mlp.c_fc": (WIDTH, 4 * WIDTH),
    "mlp.c_proj": (4 * WIDTH, WIDTH),
}
MODULES = {f"h.{n}.{name}": shape for n in range(12) for name, shape in LAYER.items()}
MODULES["ln_f"] = (WIDTH,)
SHAPES: dict[str, tuple[int, ...]] = {"wte.weight": (50257, WIDTH), "wpe.weight": (1024, WIDTH)}
SHAPES |= {f"{name}.weight": shape for name, shape in MODULES.items()}
SHAPES |= {f"{name}.bias": shape[-1:] for name, shape in MODULES.items()}
ELEMENTS = sum(map(math.prod, SHAPES.values()))


class Rank(NamedTuple):
    """A process, which holds one of `ranks` parts along `axis` of every tensor."""

    is_flat: bool = False
    axis: int = 0
    rank: int = 0
    ranks: int = 1

    def parts(self, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor, ferrywire.Shard]]:
        """What it should hold. The bits of each element depend on its place in the whole."""
        bits = torch.int32 if dtype.itemsize == 4 else torch.int16
        for seed, (name, shape) in enumerate(
            ({"": (ELEMENTS,)} if self.is_flat else SHAPES).items()
        ):
            size, start = shape[self.axis], [0] * len(shape)
            first, end = (size * it // self.ranks for it in (self.rank, self.rank + 1))
            start[self.axis] = first
            whole = torch.arange(seed + 1, seed + 1 + math.prod(shape), dtype=torch.int32)
            part = whole.view(shape).narrow(self.axis, first, end - first).to(bits, copy=True)
            yield name, part.contiguous().view(dtype), ferrywire.Shard(shape, start)


CASES = {
    "one flat region": ([Rank(is_flat=True)], [Rank(is_flat=True)]),
    "the state dict": ([Rank()], [Rank()]),
    "rows on 2 to columns on 4": (
        [Rank(axis=0, rank=rank, ranks=2) for rank in range(2)],
        [Rank(axis=-1, rank=rank, ranks=4) for rank in range(4)],
    ),
}


def open_engine(host: Host) -> ferrywire.Engine:
    host.enter()
    torch.set_num_threads(1)
    listen = f"{host.address}:0"
    return ferrywire.Engine(listen=listen, transports=["tcp"], token="benchmark", encrypt=False)


def register(engine: ferrywire.Engine, rank: Rank, dtype: torch.dtype) -> tuple[Any, list[Any]]:
    parts = list(rank.parts(dtype))
    tensors = {name: part for name, part, _ in parts}
    memory = [part.view(torch.uint8).numpy() for part in tensors.values()]
    if rank.is_flat:
        return engine.register(tensors[""], name="weights"), memory
    shards = {name: shard for name, _, shard in parts}
    tensors["lm_head.weight"], shards["lm_head.weight"] = (
        tensors["wte.weight"],
        shards["wte.weight"],
    )
    return engine.register_tensors(tensors, name="weights", shards=shards), memory


def serve(pipe: Connection, host: Host, rank: Rank, dtype: torch.dtype) -> None:
    with open_engine(host) as engine:
        register(engine, rank, dtype)
        pipe.send(engine.address)
        pipe.recv()


def receive(pipe: Connection, host: Host, rank: Rank, dtype: torch.dtype) -> None:
    with open_engine(host) as engine:
        local, memory = register(engine, rank, dtype)
        expected = [zlib.crc32(part) for part in memory]
        peers = [engine.connect(address) for address in pipe.recv()]
        look_up = ferrywire.Peer.region if rank.is_flat else ferrywire.Peer.tensors
        sources: list[tuple[ferrywire.Peer, Any]] = [(it, look_up(it, "weights")) for it in peers]
        while True:
            for part in memory:
                part.fill(0)
            pipe.send("ready")
            pipe.recv()
            transfers = [
                peer.read(local, 0, remote, 0, local.nbytes)
                if rank.is_flat
                else peer.read_tensors(local, remote)
                for peer, remote in sources
            ]
            for transfer in transfers:
                transfer.wait()
            pipe.send(time.monotonic())
            pipe.recv()
            assert [zlib.crc32(part) for part in memory] == expected


def start(target: Callable[..., None], *arguments: object) -> Connection:
    pipe, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("fork")
    context.Process(target=target, args=(theirs, *arguments), daemon=True).start()
    theirs.close()
    return pipe


def tell(pipes: list[Connection], message: object) -> list[Any]:
    for pipe in pipes:
        pipe.send(message)
    return [pipe.recv() for pipe in pipes]


def measure_transfers(dtype: torch.dtype, rounds: int) -> None:
    with two_hosts() as (near, far):
        servers, receivers = {}, {}
        for case, (sources, destinations) in CASES.items():
            servers[case] = [start(serve, near, rank, dtype) for rank in sources]
            receivers[case] = [start(receive, far, rank, dtype) for rank in destinations]
            tell(receivers[case], [pipe.recv() for pipe in servers[case]])
        times: dict[str, list[float]] = {case: [] for case in CASES}
        for _ in range(rounds + 1):
            for case, pipes in receivers.items():
                started = time.monotonic()
                times[case].append(max(tell(pipes, "read")) - started)
                tell(pipes, "check")
        for process in multiprocessing.active_children():
            process.kill()
    medians = {case: statistics.median(seconds[1:]) for case, seconds in times.items()}
    for case, seconds in medians.items():
        rate, ratio = ELEMENTS * dtype.itemsize / seconds, medians["one flat region"] / seconds
        print(f"{case}: {seconds * 1e3:.0f} ms, {rate / 1e9:.2f} GB/s, {ratio:.2f} of flat")


def timed(label: str, call: Callable[[], Any]) -> Any:
    started = time.perf_counter()
    result = call()
    print(f"{MANY} tensors, {label}: {time.perf_counter() - started:.3f} s")
    return result


def measure_planning() -> None:
    """Each tensor is an allocation of its own, and the reader holds half of its columns."""
    wholes = {f"layers.{n}.weight": np.full((8, 8), n) for n in range(MANY)}
    halves = {name: np.zeros((8, 4), int) for name in wholes}
    shards = dict.fromkeys(wholes, ferrywire.Shard((8, 8), (0, 4)))
    with ferrywire.Engine(transports=["tcp"]) as near, ferrywire.Engine(transports=["tcp"]) as far:
        timed("registering", lambda: far.register_tensors(wholes, name="weights"))
        local = near.register_tensors(halves, shards=shards, shared=False)
        peer = near.connect(far.address)
        remote = timed("looking up", lambda: peer.tensors("weights"))
        for label in ("planning and submitting", "submitting again"):
            timed("moving", timed(label, lambda: peer.read_tensors(local, remote)).wait)
        assert all((half == n).all() for n, half in enumerate(halves.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    measure_transfers(getattr(torch, options.dtype), options.rounds)
    measure_planning()
