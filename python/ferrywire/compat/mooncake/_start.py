"""The engine that Mooncake's arguments and variables ask for."""

import errno
import glob
import random
import socket

from ... import Engine, Error, _native
from ..._native import variable
from .. import _common
from .._common import join_address

_RDMA_DEVICES = "/sys/class/infiniband/*"


def settings(protocol: str, device_name: str) -> _common.Fallbacks:
    _common.warn_of_unread("MC_")
    if protocol == "tcp":
        return {"transports": ("tcp", "protocol")}
    fallbacks = _native.library_settings("mooncake")
    if "transports" not in fallbacks:
        fallbacks |= _native.mooncake_devices(device_name or "")
    return fallbacks


def follows_default_streams(protocol: str) -> bool:
    """Mooncake's NVLink and TCP transports copy behind those streams, and its RDMA one does not."""
    return (
        protocol in ("tcp", "nvlink", "nvlink_intra")
        or any(map(variable, ("MC_FORCE_TCP", "MC_FORCE_MNNVL", "MC_INTRANODE_NVLINK")))
        or not glob.glob(_RDMA_DEVICES)
    )


def _ports(given: int | None) -> list[int]:
    if given and variable("MC_LEGACY_RPC_PORT_BINDING"):
        return [given]
    first = variable("MC_MIN_RPC_PORT") or 15000
    last = variable("MC_MAX_RPC_PORT") or max(first, 17000)
    if first > last:
        raise ValueError(f"MC_MIN_RPC_PORT and MC_MAX_RPC_PORT give no ports: {first} to {last}")
    # Ranks that seed `random` alike must not all try the same ports.
    start = random.SystemRandom().randint(first, last)
    return [*range(start, last + 1), *range(first, start)]


def listen(local_hostname: str, fallbacks: _common.Fallbacks) -> Engine:
    host, given_port = _native.split_address(local_hostname)
    if variable("MC_USE_IPV6") and ":" not in host:
        host = str(socket.getaddrinfo(host, None, socket.AF_INET6)[0][4][0])
    ports = _ports(given_port)
    try:
        return _bind(host, ports, fallbacks)
    except Error as error:
        if error.errno != errno.EADDRNOTAVAIL:
            raise
    # The address is translated to one of this host's, and nothing tells to which.
    advertise = {"advertise": (host, "local_hostname")}
    return _bind("::" if ":" in host else "0.0.0.0", ports, fallbacks | advertise)


def _bind(host: str, ports: list[int], fallbacks: _common.Fallbacks) -> Engine:
    for port in ports:
        try:
            return _native.start_engine({"listen": join_address(host, port)}, fallbacks)
        except Error as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise Error(f"every port from {min(ports)} to {max(ports)} of {host} is in use")
