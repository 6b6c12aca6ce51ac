"""An agent's configuration, and the engine that UCX's variables ask for."""

from collections.abc import Sequence

from ... import Engine, _native
from ..._native import variable
from .. import _common
from ._types import DEFAULT_COMM_PORT, nixl_thread_sync_t

# NIXL gives an agent no address. These are where its callers keep the one that peers can reach.
_HOST_VARIABLES = ("VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_HOST_IP", "SGLANG_HOST_IP")
_SAME_HOST_TLS = {
    "sm",
    "shm",
    "mm",
    "posix",
    "sysv",
    "cma",
    "knem",
    "xpmem",
    "cuda_ipc",
    "rocm_ipc",
}
_LOCAL_TLS = {"self", "cuda", "cuda_copy", "gdr_copy", "rocm", "rocm_copy"}
_NO = {"n", "no", "0", "off", "false", "disable"}


class nixl_agent_config:
    """NIXL's options. Only the listener's and `backends` matter here."""

    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: Sequence[str] = ("UCX",),
        sync_mode: nixl_thread_sync_t | None = None,
    ) -> None:
        if not isinstance(sync_mode, nixl_thread_sync_t | None):
            raise TypeError(f"sync_mode must be a nixl_thread_sync_t, not {sync_mode!r}")
        self.enable_pthread = enable_prog_thread
        self.enable_listen = enable_listen_thread
        self.port = listen_port
        self.capture_telemetry = capture_telemetry
        self.num_threads = num_threads
        self.backends = list(backends)
        self.sync_mode = sync_mode


def is_telemetry_off() -> bool:
    return (variable("NIXL_TELEMETRY_ENABLE") or "").lower() in _NO


def start_engine(token: str | None) -> Engine:
    _common.apply_log_level("NIXL_LOG_LEVEL")
    devices, interfaces = _native.library_devices("nixl")
    fallbacks = _native.library_settings("nixl") | devices
    fallbacks["timeout"] = _common.silence_seconds(), None
    if not variable("FERRYWIRE_LISTEN"):
        fallbacks["listen"] = _common.join_address(_host(interfaces), 0), None
    if transports := _transports():
        fallbacks["transports"] = transports, "UCX_TLS"
    elif interfaces and not devices:
        fallbacks["transports"] = "shm,tcp", "UCX_NET_DEVICES"
    return _native.start_engine({"token": token}, fallbacks)


def _host(interfaces: list[str]) -> str:
    addresses = _native.host_addresses()
    if interfaces:
        for wanted in interfaces:
            if named := [address for name, address in addresses if name == wanted]:
                return named[0]
        raise ValueError(f"UCX_NET_DEVICES: {', '.join(interfaces)} is down or has no address")
    # A variable may hold a wildcard, or an address that is translated to this host's.
    own = [address for _, address in addresses]
    given = ((variable(name) or "").strip("[]") for name in _HOST_VARIABLES)
    hosts = ("127.0.0.1" if host == "localhost" else host for host in given)
    return next((host for host in hosts if host in own), own[0] if own else "127.0.0.1")


def _transports() -> str | None:
    """`UCX_TLS` narrows the automatic choice only where it leaves RDMA out."""
    names = set(variable("UCX_TLS") or ()) - _LOCAL_TLS
    if names and names <= _SAME_HOST_TLS | {"tcp"}:
        chosen = {"shm": names & _SAME_HOST_TLS, "tcp": "tcp" in names}
        return ",".join(transport for transport, is_chosen in chosen.items() if is_chosen)
    return None
