"""ferrywire over libfabric and UCX, beside each library's own benchmark.

Both sides repeat one 1 MiB buffer, and both use the system's copy of the library.
"""

from collections.abc import Iterator
from functools import partial

from .cells import Cell
from .contenders import libfabric, ucx
from .lab import Lab
from .native import MIB, Contenders, Match

TARGET = 0.9
ONE_BUFFER = "--size 1M --batch 1 --pool 0"
PING_PONG = f"{ONE_BUFFER} --op send --ping-pong"
STREAM = f"{ONE_BUFFER} --op write --depth 16"

SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "255K", "UCX_TCP_RX_SEG_SIZE": "255K"}
# The settings that each library's benchmark tries. It keeps its best.
Tunings = dict[str, list[dict[str, str]]]
LIBFABRIC_TUNINGS: Tunings = {"tcp": [{}, {"FI_OFI_RXM_EAGER_LIMIT": str(MIB)}], "shm": [{}]}
UCX_TUNINGS: Tunings = {
    "tcp": [
        {},
        {"UCX_RNDV_SCHEME": "put_zcopy", "UCX_TCP_TX_SEG_SIZE": "64K"},
        SEGMENTS,
        SEGMENTS | {"UCX_RNDV_THRESH": "inf"},
    ],
    "sm": [{}, {"UCX_RNDV_SCHEME": "get_zcopy"}],
}


def iterations(lab: Lab) -> int:
    return max(10, int(2000 * lab.seconds))


def over_libfabric(lab: Lab) -> Iterator[Cell]:
    for provider, tunings in LIBFABRIC_TUNINGS.items():
        variables = {"FI_PROVIDER": provider}
        flags = f"-p {provider} -e rdm -m tagged" + (" -d lo" if provider == "tcp" else "")
        rivals: Contenders = {
            " ".join(["fi_pingpong", *tuning.values()]): partial(
                libfabric, flags, MIB, iterations(lab), variables | tuning
            )
            for tuning in tunings
        }
        ours = f"--transport libfabric {PING_PONG}"
        match = Match(lab, f"{provider}, 1 MiB, ping-pong", "GB/s", ours, rivals, variables)
        yield match.against("fi_pingpong", TARGET)


def over_ucx(lab: Lab) -> Iterator[Cell]:
    for transports, tunings in UCX_TUNINGS.items():
        variables = {"UCX_TLS": transports, "UCX_NET_DEVICES": "lo"}
        for test, name, flags in (
            ("tag_lat", "ping-pong", PING_PONG),
            ("tag_bw", "stream", STREAM),
        ):
            rivals: Contenders = {
                " ".join(["ucx_perftest", *tuning.values()]): partial(
                    ucx, "ucx_perftest", test, MIB, iterations(lab), variables | tuning
                )
                for tuning in tunings
            }
            ours = f"--transport ucx {flags}"
            match = Match(lab, f"{transports}, 1 MiB, {name}", "GB/s", ours, rivals, variables)
            yield match.against("ucx_perftest", TARGET)
