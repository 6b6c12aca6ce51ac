"""GPT-2's state dict from one host to several, over TCP in clear between network namespaces.

Run it as root, with the package, PyTorch and transformers installed:

    python bench/broadcast.py [gloo] [capped]

gloo: three receivers, beside torch.distributed. capped: one receiver and eight, on equal links.
"""

import contextlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from comparison.hosts import INTERFACE, NETWORK, Host, namespace
from transformers import GPT2Config, GPT2LMHeadModel

import ferrywire

ROUNDS = 5
LINK_MEGABITS = 2000
DIRECT = "read_tensors, each from the source"
GLOO = ["gloo, tensor by tensor", "gloo, all at once", "gloo, one flat tensor"]

with torch.device("meta"):
    MODEL = GPT2LMHeadModel(GPT2Config())
COUNT = sum(it.numel() for it in MODEL.parameters())
torch.set_num_threads(1)
# In round `n` the model's words are these plus `n`.
WORDS = torch.randint(1 << 30, (COUNT,), dtype=torch.int32)


@contextlib.contextmanager
def cluster(size: int, megabits: int | None) -> Iterator[list[Host]]:
    """Hosts on one switch. A cap holds for each direction of each link."""
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(namespace(""))
        switch.shell("ip link add switch type bridge; ip link set switch up")
        # A real switch costs the hosts no trip through a firewall.
        switch.shell("sysctl -qe net.bridge.bridge-nf-call-iptables=0")
        hosts = [stack.enter_context(namespace(f"{NETWORK}.{at + 1}")) for at in range(size)]
        for at, host in enumerate(hosts):
            switch.shell(
                f"ip link add port{at} type veth peer name {INTERFACE} netns {host.holder}; "
                f"ip link set port{at} mtu 9000 master switch up"
            )
            host.shell(
                f"ip link set lo up; ip address add {host.address}/24 dev {INTERFACE}; "
                f"ip link set {INTERFACE} mtu 9000 up; "
                f"until ip link show {INTERFACE} | grep -q 'state UP'; do sleep 0.05; done"
            )
            host.use_congestion_control("cubic")
            for end, link in [(switch, f"port{at}"), (host, INTERFACE)] if megabits else []:
                end.shell(f"tc qdisc add dev {link} root tbf rate {megabits}mbit burst 1m limit 8m")
        yield hosts


class Rank:
    """Rank 0 is the source."""

    def __init__(self, hosts: list[Host], rank: int, with_gloo: bool) -> None:
        hosts[rank].enter()
        self.rank, self.source = rank, f"{hosts[0].address}:7000"
        model = MODEL.to_empty(device="cpu")
        model.tie_weights()
        self.parameters = [it.detach().zero_() for it in model.parameters()]
        self.engine = ferrywire.Engine(
            listen=f"{hosts[rank].address}:7000", token="bench", transports=["tcp"], encrypt=False
        )
        self.weights = self.engine.register_tensors(model.state_dict(), name="weights")
        if with_gloo:
            self.flat = torch.zeros(COUNT)
            os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
            store = f"tcp://{hosts[0].address}:7001"
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=len(hosts))

    def join(self) -> None:
        if self.rank == 0:
            self.broadcast = self.engine.broadcast(self.weights)
        else:
            self.peer = self.engine.connect(self.source)
            self.remote = self.peer.tensors("weights")
            self.subscription = self.peer.subscribe("weights", self.weights, relay=True)

    def words(self, way: str) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        tensors = [self.flat] if way == GLOO[2] else self.parameters
        own = [it.view(-1).view(torch.int32) for it in tensors]
        return zip(own, WORDS.split([len(it) for it in own]), strict=True)

    def fill(self, way: str, turn: int) -> None:
        with self.weights.update(turn):
            for own, words in self.words(way):
                torch.add(words, turn, out=own)

    def check(self, way: str, turn: int) -> None:
        assert all(own.sub_(turn).equal(words) for own, words in self.words(way)), "wrong bytes"

    def move(self, way: str) -> None:
        if way == GLOO[0]:
            for tensor in self.parameters:
                dist.broadcast(tensor, 0)
        elif way == GLOO[1]:
            for work in [dist.broadcast(it, 0, async_op=True) for it in self.parameters]:
                work.wait()
        elif way == GLOO[2]:
            dist.broadcast(self.flat, 0)
        elif way == DIRECT:
            if self.rank:
                self.peer.read_tensors(self.weights, self.remote).wait()
        elif self.rank == 0:
            assert not self.broadcast.send().failed
        else:
            self.subscription.receive()


def obey(pipe: Connection, *place: Any) -> None:
    rank = Rank(*place)
    pipe.send(None)
    while True:
        method, *arguments = pipe.recv()
        pipe.send(getattr(rank, method)(*arguments))


@contextlib.contextmanager
def job(receivers: int, megabits: int | None) -> Iterator[Callable[[str, int], float]]:
    """Gives a function that times one round, until the last rank is done, and checks its bytes."""
    pipes: list[Connection] = []

    def call(ranks: list[Connection], *order: object) -> None:
        for pipe in ranks:
            pipe.send(order)
        for pipe in ranks:
            pipe.recv()

    def time_round(way: str, turn: int) -> float:
        call(pipes[:1], "fill", way, turn)
        start = time.perf_counter()
        call(pipes, "move", way)
        seconds = time.perf_counter() - start
        call(pipes[1:], "check", way, turn)
        return seconds

    with cluster(1 + receivers, megabits) as hosts, contextlib.ExitStack() as processes:
        for rank in range(len(hosts)):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(
                target=obey, args=(theirs, hosts, rank, not megabits), daemon=True
            )
            process.start()
            processes.callback(process.kill)
            theirs.close()
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()
        call(pipes, "join")
        yield time_round


def medians(rounds: dict[str, Callable[[int], float]]) -> dict[str, float]:
    """They take turns. The first round of each makes its connections, and does not count."""
    times: dict[str, list[float]] = {name: [] for name in rounds}
    for turn, name in enumerate(list(rounds) * (1 + ROUNDS), start=1):
        times[name].append(rounds[name](turn))
    for name, (first, *rest) in times.items():
        middle = statistics.median(rest)
        print(f"{name}: {middle:.3f} s ({min(rest):.3f} to {max(rest):.3f}; first {first:.3f})")
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def gloo() -> None:
    with job(3, None) as run:
        seconds = medians({way: partial(run, way) for way in ["ferrywire", DIRECT, *GLOO]})
    for way in [DIRECT, *GLOO]:
        print(f"three receivers: {seconds[way] / seconds['ferrywire']:.2f} times as fast as {way}")


def capped() -> None:
    with job(1, LINK_MEGABITS) as one, job(8, LINK_MEGABITS) as eight:
        seconds = medians({"one": partial(one, "ferrywire"), "eight": partial(eight, "ferrywire")})
    print(
        f"eight receivers take {seconds['eight'] / seconds['one']:.2f} times as long as one, "
        f"who gets {32e-6 * COUNT / seconds['one'] / LINK_MEGABITS:.2f} of its link"
    )


if __name__ == "__main__":
    sections = {section.__name__: section for section in (gloo, capped)}
    if unknown := set(sys.argv[1:]) - set(sections):
        sys.exit(f"there is no section {unknown.pop()!r}; choose from {', '.join(sections)}")
    print(f"{4 * COUNT / 1e6:.0f} MB in {len(MODEL.state_dict())} tensors")
    for name in sys.argv[1:] or sections:
        sections[name]()
