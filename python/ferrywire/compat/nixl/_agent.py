"""`nixl_agent`, which as in NIXL passes its calls on to the `nixlAgent` in its `agent`."""

from collections.abc import Sequence
from typing import Any

from .. import _common
from . import _bindings, _plugins, _serialised
from ._config import nixl_agent_config
from ._descriptors import MEMORY_TYPES, List, make_list, memory_type
from ._errors import UnknownName, nixlInvalidParamError, nixlNotFoundError
from ._handles import nixl_prepped_dlist_handle, nixl_xfer_handle
from ._lists import nixlRegDList, nixlXferDList
from ._remotes import text
from ._types import (
    DEFAULT_COMM_PORT,
    NIXL_READ,
    NIXL_SUCCESS,
    NIXL_THREAD_SYNC_NONE,
    NIXL_THREAD_SYNC_STRICT,
    NIXL_WRITE,
    nixl_xfer_op_t,
    nixlAgentConfig,
    nixlXferTelemetry,
)

_OPERATIONS = {"READ": NIXL_READ, "WRITE": NIXL_WRITE}


def _operation(name: str) -> nixl_xfer_op_t:
    if name not in _OPERATIONS:
        raise UnknownName(f'operation takes "READ" or "WRITE", not {name!r}')
    return _OPERATIONS[name]


def _lower_config(config: nixl_agent_config) -> nixlAgentConfig:
    default = NIXL_THREAD_SYNC_STRICT if config.enable_listen else NIXL_THREAD_SYNC_NONE
    return nixlAgentConfig(
        useProgThread=config.enable_pthread,
        useListenThread=config.enable_listen,
        listenPort=config.port,
        syncMode=default if config.sync_mode is None else config.sync_mode,
        captureTelemetry=config.capture_telemetry,
    )


def _list_or_none(kind: type[List], descs: Any, mem_type: str | None) -> List | None:
    try:
        return make_list(kind, descs, mem_type)
    except UnknownName:
        raise
    except nixlInvalidParamError as error:
        _common.log.error("NIXL drop-in: no descriptor list was made: %s", error)
        return None


@_common.not_offered("""
    estimate_xfer_cost get_remote_descs prep_mem_view release_mem_view
""")
class nixl_agent:
    """NIXL's agent. Any number of threads may call it.

    Its metadata holds the secret that admits a peer, unless `FERRYWIRE_TOKEN` is set.
    """

    def __init__(
        self,
        agent_name: str,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        config = nixl_conf or nixl_agent_config()
        self.agent = _bindings.nixlAgent(agent_name, _lower_config(config))
        self.name = agent_name
        self.notifs: dict[str, list[bytes]] = {}
        self.nixl_mems = dict(MEMORY_TYPES)
        self.nixl_ops = dict(_OPERATIONS)
        self.plugin_list = self.agent.getAvailPlugins()
        self.backends: dict[str, int] = {}
        self.backend_mems: dict[str, list[str]] = {}
        self.backend_options: dict[str, dict[str, str]] = {}
        for backend in self.plugin_list if instantiate_all and not nixl_conf else config.backends:
            try:
                self.create_backend(backend)
            except nixlNotFoundError as error:
                _common.log.warning("NIXL drop-in: a back end is skipped: %s", error)

    def get_plugin_list(self) -> list[str]:
        return self.plugin_list

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return self.agent.getPluginParams(backend)[1] if backend in self.plugin_list else []

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        return self.agent.getPluginParams(backend)[0] if backend in self.plugin_list else {}

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.backend_mems.get(backend, [])

    def get_backend_params(self, backend: str) -> dict[str, str]:
        return self.backend_options.get(backend, {})

    def create_backend(self, backend: str, initParams: dict[str, str] | None = None) -> None:
        """Its parameters are accepted, and tune nothing."""
        handle = self.backends[backend] = self.agent.createBackend(backend, initParams or {})
        defaults, self.backend_mems[backend] = self.agent.getBackendParams(handle)
        self.backend_options[backend] = defaults | (initParams or {})

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        return _plugins.name_of(self.agent.queryXferBackend(handle))

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList | None:
        """As in NIXL, what describes no memory is logged and gives `None`."""
        return _list_or_none(nixlRegDList, descs, mem_type)

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList | None:
        """As in NIXL, what describes no memory is logged and gives `None`."""
        return _list_or_none(nixlXferDList, descs, mem_type)

    def get_serialized_descs(self, descs: nixlRegDList | nixlXferDList) -> bytes:
        """Bytes for `deserialize_descs`. They are no pickle."""
        return _serialised.serialise(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> nixlRegDList | nixlXferDList:
        return _serialised.deserialise(serialized_descs)

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixlRegDList:
        """Register all the ranges or none.

        Tensors are held until they are deregistered. Other memory must stay valid for as long.
        """
        descs = make_list(nixlRegDList, reg_list, mem_type)
        self.agent.registerMem(descs)
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        """Once this returns, no peer's byte lands through those registrations."""
        self.agent.deregisterMem(make_list(nixlRegDList, dereg_list, "DRAM"))

    def query_memory(
        self, reg_list: Any, backend: str, mem_type: str | None = None
    ) -> list[dict[str, str] | None]:
        """For each `(0, 0, 0, path)`, `None` or the file's size, mode and time."""
        if backend not in self.backends:
            raise nixlInvalidParamError(f"the back end {backend!r} has not been created")
        descs = make_list(nixlRegDList, reg_list, mem_type)
        return self.agent.queryMem(descs, self.backends[backend])

    def get_agent_metadata(self) -> bytes:
        """What a peer needs to reach this agent and the memory registered so far."""
        return self.agent.getLocalMD()

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[str] = ()
    ) -> bytes:
        """Metadata of these registrations. Parts add up; a peer's first needs `inc_conn_info`."""
        return self.agent.getLocalPartialMD(descs, inc_conn_info)

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Add the agent, or its newer regions, and give its name. It is dialled in the background.

        Another agent of that name is refused until the first is removed or has failed a transfer.
        """
        return self.agent.loadRemoteMD(metadata)

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        """Have the agent that listens there add this one, in the background."""
        self.agent.sendLocalMD(ip_addr, port)

    def send_partial_agent_metadata(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Sequence[str] = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        self.agent.sendLocalPartialMD(descs, inc_conn_info, (), ip_addr, port)

    def fetch_remote_metadata(
        self,
        remote_agent: str | bytes,
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        """Add the agent that listens there, in the background. Poll `check_remote_metadata`."""
        self.agent.fetchRemoteMD(remote_agent, ip_addr, port)

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        """Have the agent that listens there remove this one, in the background."""
        self.agent.invalidateLocalMD(ip_addr, port)

    def make_connection(self, remote_agent: str | bytes, backends: Sequence[str] = ()) -> None:
        """Dial the agent in the background, unless it is connected."""
        self.agent.makeConnection(remote_agent)

    def remove_remote_agent(self, agent: str | bytes) -> None:
        """End the transfers with the agent. Notifications from `send_notif` still go to it."""
        self.agent.invalidateRemoteMD(agent)

    def check_remote_metadata(self, agent: str | bytes, descs: nixlXferDList | None = None) -> bool:
        """Whether the agent is added and has registered `descs`.

        It is false from when a transfer fails for want of the agent until that answers again.
        """
        return self.agent.checkRemoteMD(agent, descs) is NIXL_SUCCESS

    def prep_xfer_dlist(
        self,
        agent_name: str | bytes,
        xfer_list: Any,
        mem_type: str | None = None,
        backends: Sequence[str] = (),
    ) -> nixl_prepped_dlist_handle:
        """Number a list's blocks. N x 5 rows are `(address, length, device, stride, count)`."""
        if getattr(xfer_list, "shape", ())[1:] == (5,) and not hasattr(xfer_list, "data_ptr"):
            return self.agent.prepXferDlist(agent_name, memory_type(mem_type), xfer_list)
        return self.agent.prepXferDlist(agent_name, make_list(nixlXferDList, xfer_list, mem_type))

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        """A request for blocks of two prepared lists. `notif_msg` follows the data."""
        return self.agent.makeXferReq(
            _operation(operation),
            local_xfer_side,
            local_indices,
            remote_xfer_side,
            remote_indices,
            notif_msg,
        )

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: str | bytes,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        """A request for every block of two lists. `notif_msg` follows the data."""
        return self.agent.createXferReq(
            _operation(operation), local_descs, remote_descs, remote_agent, notif_msg
        )

    def transfer(self, handle: nixl_xfer_handle, notif_msg: bytes | str = b"") -> str:
        """Start the request, and give `"PROC"` or `"DONE"`. A failure raises."""
        return handle._post(notif_msg)

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        """`"PROC"`, or `"DONE"` once the bytes are in the destination. A failure raises."""
        return handle._state()

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        return self.agent.getXferTelemetry(handle)

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        """End the transfer, so that its memory may be reused, or raise if it has not ended."""
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    def send_notif(
        self, remote_agent_name: str | bytes, notif_msg: bytes | str, backend: str | None = None
    ) -> None:
        self.agent.genNotif(remote_agent_name, notif_msg)

    def get_new_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        """Take the notifications that have arrived, by sender. A sender need not be added."""
        return self.agent.getNotifs({})

    def update_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        """Add the new notifications to `notifs`, and give that."""
        for sender, messages in self.get_new_notifs().items():
            self.notifs.setdefault(sender, []).extend(messages)
        return self.notifs

    def check_remote_xfer_done(
        self,
        remote_agent_name: str | bytes,
        lookup_tag: bytes,
        backends: Sequence[str] = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        """Take the first notification from that agent that has the tag, if there is one."""
        messages = self.update_notifs().get(text(remote_agent_name), [])
        for message in messages:
            if message.startswith(lookup_tag) if tag_is_prefix else lookup_tag in message:
                messages.remove(message)
                return True
        return False
