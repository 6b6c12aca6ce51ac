"""`tcp` between two hosts: capped flows and the cost of encryption, beside iperf3 and NIXL."""

import itertools
import json
import os
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from .cells import Cell, Figure, MeasureError, Race, Readings
from .contenders import client_output, figures
from .front_ends import KvPeers
from .hosts import Host, two_hosts
from .lab import FERRYWIRE, Lab

LINK_MEGABITS = 8000
FLOWS_TO_FILL = 16
CONGESTION_CONTROL = Path("/proc/sys/net/ipv4/tcp_congestion_control")
# A new one for each run, as the last run's connections linger.
SERVER_PORTS = itertools.count(7000)

Hosts = tuple[Host, Host]


def network(lab: Lab) -> Iterator[Cell]:
    try:
        with two_hosts() as hosts:
            # Pacing, as BBR's, costs a sender much of its core, so Linux's own default is shown
            # too. The host's comes last, and stays for the other rows.
            default = CONGESTION_CONTROL.read_text().strip()
            for name in [default] if default == "cubic" else ["cubic", default]:
                yield from encrypted_bulk(lab, hosts, name)
            yield encrypted_latency(lab, hosts)
            hosts[0].cap(LINK_MEGABITS, LINK_MEGABITS // FLOWS_TO_FILL)
            yield from capped_flows(lab, hosts)
    except MeasureError as error:
        yield Cell("Two hosts", "GB/s", error, "iperf3", error)
    runs = KvPeers(lab, "write", "two-hosts", ["4096x4K"])
    ours, theirs = (runs.figure(name, "two-hosts", "4096x4K") for name in ("ferrywire", "nixl"))
    yield Cell("Encrypted, 4,096 x 4 KiB", "GB/s", ours, "NIXL in clear", theirs, 3)


def capped_flows(lab: Lab, hosts: Hosts) -> Iterator[Cell]:
    # The time that ferrywire takes to add its flows is measured too.
    seconds = max(1, round(6 * lab.seconds))
    contenders = {
        "ferrywire": partial(ferrywire, hosts, "--size 1M --batch 64", seconds, encrypts=True),
        "iperf3": partial(iperf3, hosts, FLOWS_TO_FILL, seconds),
    }
    race = Race(lab.repeats, dict(contenders))
    work, ours = "Each flow capped at a sixteenth of the link", race.median("ferrywire", "GB/s")
    yield Cell(work, "GB/s", ours, "the link", LINK_MEGABITS / 8000, 0.8)
    yield Cell(work, "GB/s", ours, f"iperf3, {FLOWS_TO_FILL} flows", race.median("iperf3", "GB/s"))


def both_ways(lab: Lab, hosts: Hosts, flags: str) -> dict[str, Callable[[], Readings]]:
    run = partial(ferrywire, hosts, flags, 2 * lab.seconds)
    return {"encrypted": partial(run, encrypts=True), "clear": partial(run, encrypts=False)}


def encrypted_bulk(lab: Lab, hosts: Hosts, congestion_control: str) -> Iterator[Cell]:
    for host in hosts:
        host.use_congestion_control(congestion_control)
    plain = partial(iperf3, hosts, 1, max(1, round(2 * lab.seconds)))
    race = Race(lab.repeats, {**both_ways(lab, hosts, "--size 1M"), "iperf3": plain})
    work, ours = f"Encrypted, 1 MiB blocks, {congestion_control}", race.median("encrypted", "GB/s")
    clear = race.median("clear", "GB/s")
    bound = in_series(clear, race.median("encrypted", "cipher GB/s"))
    yield Cell(work, "GB/s", ours, "plain tcp and the cipher", bound, 0.8)
    yield Cell(work, "GB/s", ours, "plain tcp", clear)
    yield Cell(work, "GB/s", ours, "iperf3 in clear", race.median("iperf3", "GB/s"))


def encrypted_latency(lab: Lab, hosts: Hosts) -> Cell:
    race = Race(lab.repeats, both_ways(lab, hosts, "--size 8"))
    ours, clear = race.median("encrypted", "us"), race.median("clear", "us")
    return Cell("Encrypted, one 8 B write", "us", ours, "plain tcp", clear, 1 / 1.15)


def in_series(first: Figure, second: Figure) -> Figure:
    """The rate of one core that does both to every byte."""
    if isinstance(first, MeasureError):
        return first
    return second if isinstance(second, MeasureError) else 1 / (1 / first + 1 / second)


def on_two_cores(host: Host) -> list[str]:
    """Each end then has one, which is what the cipher's speed is measured on."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    return [*host.prefix, "taskset", "--cpu-list", ",".join(map(str, cores))]


def ferrywire(hosts: Hosts, flags: str, seconds: float, encrypts: bool) -> Readings:
    (near, far), port = hosts, next(SERVER_PORTS)
    bench, address = [str(FERRYWIRE), "bench", "--transport", "tcp"], f"{far.address}:{port}"
    work = ["--connect", address, "--json", "--seconds", str(seconds), *flags.split()]
    variables = {"FERRYWIRE_TOKEN": secrets.token_hex(), "FERRYWIRE_ENCRYPT": str(int(encrypts))}
    server = [*on_two_cores(far), *bench, "--listen", address]
    client = [*on_two_cores(near), *bench, *work]
    (row,) = json.loads(client_output(server, client, port, variables))["results"]
    if row["encrypted"] != encrypts:
        raise MeasureError("it was encrypted" if row["encrypted"] else "it was not encrypted")
    cipher = {"cipher GB/s": row["cipher_gb_per_s"]} if encrypts else {}
    return figures(row, "") | {"flows": row["flows"]} | cipher


def iperf3(hosts: Hosts, flows: int, seconds: int) -> Readings:
    """It sends one buffer again and again, and checks nothing."""
    (near, far), port = hosts, next(SERVER_PORTS)
    program = ["iperf3", "--port", str(port)]
    work = f"--client {far.address} --parallel {flows} --time {seconds} --length 1M --json"
    server = [*on_two_cores(far), *program, "--server", "--one-off"]
    output = client_output(server, [*on_two_cores(near), *program, *work.split()], port)
    report = json.loads(output)
    if "error" in report:
        raise MeasureError(f"iperf3: {report['error']}")
    return {"GB/s": report["end"]["sum_received"]["bits_per_second"] / 8e9}
