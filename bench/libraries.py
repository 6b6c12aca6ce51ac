#!/usr/bin/env python3
"""Measures ferrywire over libfabric and UCX beside each library's own benchmark, at 1 MiB.

    bench/libraries.py [--ferrywire PATH] [--rounds N] [--only TEXT]

Needs `fi_pingpong` and `ucx_perftest` (Debian: libfabric-bin, ucx-utils). Both sides repeat one
buffer over loopback or shared memory, in alternate rounds; the best round of each counts, and the
library's benchmark also gets the best of several settings. ferrywire verifies its bytes.
"""

import argparse
import json
import os
import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from comparison.isolation import isolate

SIZE = 1 << 20
ITERATIONS = "1000"
Environment = dict[str, str]


def output(command: list[str], settings: Environment) -> str:
    environment = os.environ | settings
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=60, check=True
    )
    return done.stdout


def is_listening(port: int) -> bool:
    with open("/proc/net/tcp") as table:
        return any(f":{port:04X} 00000000:0000 0A" in row for row in table)


def last_row(server: list[str], client: list[str], settings: Environment) -> list[str]:
    """Runs both commands with PORT replaced, and splits the client's last line."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server, client = ([word.replace("PORT", str(port)) for word in c] for c in (server, client))
    with subprocess.Popen(server, env=os.environ | settings, stdout=subprocess.DEVNULL) as process:
        try:
            while not is_listening(port) and process.poll() is None:
                time.sleep(0.01)
            printed = output(client, settings)
            process.wait(10)
        finally:
            process.kill()
    return printed.strip().splitlines()[-1].split()


def fi_pingpong(settings: Environment) -> float:
    provider = settings["FI_PROVIDER"]
    command = ["fi_pingpong", "-p", provider, "-e", "rdm", "-m", "tagged"]
    command += ["-S", str(SIZE), "-I", ITERATIONS, *(["-d", "lo"] if provider == "tcp" else [])]
    row = last_row([*command, "-B", "PORT"], [*command, "-P", "PORT", "127.0.0.1"], settings)
    return SIZE / float(row[-2]) / 1e3


def ucx_perftest(test: str, settings: Environment) -> float:
    server = ["ucx_perftest", "-p", "PORT"]
    client = [*server, "127.0.0.1", "-t", test, "-s", str(SIZE), "-n", ITERATIONS, "-w", "100"]
    return SIZE / float(last_row(server, [*client, "-f"], settings)[3]) / 1e3


@dataclass
class Pairing:
    name: str
    transport: str
    settings: Environment
    work: list[str]
    theirs: Callable[[Environment], float]
    tunings: list[Environment]

    def ours(self, ferrywire: str) -> float:
        command = [ferrywire, "bench", "--transport", self.transport, *self.work, "--json"]
        command += ["--size", "1M", "--batch", "1", "--pool", "0", "--seconds", "0.3"]
        (result,) = json.loads(output(command, self.settings))["results"]
        if not result["verified"]:
            raise SystemExit(f"{self.name}: ferrywire moved the wrong bytes")
        return float(result["gb_per_s"])


def pairings() -> list[Pairing]:
    ping_pong = ["--op", "send", "--ping-pong"]
    stream = ["--op", "write", "--depth", "16"]
    eager = {"FI_OFI_RXM_EAGER_LIMIT": str(SIZE)}
    tunings: dict[str, list[Environment]] = {"tcp": [{}, eager], "shm": [{}]}
    found = [
        Pairing(f"{p} fi_pingpong", "libfabric", {"FI_PROVIDER": p}, ping_pong, fi_pingpong, t)
        for p, t in tunings.items()
    ]
    put = {"UCX_RNDV_SCHEME": "put_zcopy", "UCX_TCP_TX_SEG_SIZE": "64K"}
    segments = {"UCX_TCP_TX_SEG_SIZE": "255K", "UCX_TCP_RX_SEG_SIZE": "255K"}
    eagerly = segments | {"UCX_RNDV_THRESH": "inf"}
    get = {"UCX_RNDV_SCHEME": "get_zcopy"}
    for transports, tuned in [("tcp", [put, segments, eagerly]), ("sm", [get])]:
        settings = {"UCX_TLS": transports, "UCX_NET_DEVICES": "lo"}
        for test, work in [("tag_lat", ping_pong), ("tag_bw", stream)]:
            name, theirs = f"{transports} ucx_perftest {test}", partial(ucx_perftest, test)
            found.append(Pairing(name, "ucx", settings, work, theirs, [{}, *tuned]))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ferrywire", default="target/release/ferrywire")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="keep the rows whose names contain this")
    arguments = parser.parse_args()
    if not isolate():
        parser.exit(1, "the libraries' benchmarks listen everywhere, and `unshare -n` fails\n")
    print(f"{'GB/s':26} {'library':>9} {'ferrywire':>9} {'ratio':>6}")
    for pairing in (p for p in pairings() if arguments.only in p.name):
        theirs, ours = 0.0, 0.0
        for _ in range(arguments.rounds):
            theirs = max(theirs, *(pairing.theirs(pairing.settings | t) for t in pairing.tunings))
            ours = max(ours, pairing.ours(arguments.ferrywire))
        print(f"{pairing.name:26} {theirs:9.2f} {ours:9.2f} {ours / theirs:6.2f}", flush=True)


if __name__ == "__main__":
    main()
