"""`nixl_agent` on a ferrywire engine."""

import threading
from collections.abc import Sequence
from typing import Any

from ... import Error, NotFound, _native
from ..._native import Link, Runs
from .. import _common
from .._addresses import Range, Registry
from . import _metadata
from ._bindings import (
    _translate,
    nixlInvalidParamError,
    nixlNotAllowedError,
    nixlNotFoundError,
    nixlRegDList,
    nixlXferDList,
    nixlXferTelemetry,
)
from ._config import nixl_agent_config, start_engine
from ._descriptors import make_list, memory_type
from ._handles import Remote, nixl_prepped_dlist_handle, nixl_xfer_handle

_PLUGINS = ("UCX", "LIBFABRIC")  # Both mean the automatic choice of transport.
_IS_READ = {"READ": True, "WRITE": False}


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name


def _is_read(operation: str) -> bool:
    if operation not in _IS_READ:
        raise nixlInvalidParamError(f'operation takes "READ" or "WRITE", not {operation!r}')
    return _IS_READ[operation]


@_common.not_offered("""
    deserialize_descs estimate_xfer_cost fetch_remote_metadata get_partial_agent_metadata
    get_remote_descs get_serialized_descs invalidate_local_metadata prep_mem_view query_memory
    release_mem_view send_local_metadata send_partial_agent_metadata
""")
class nixl_agent:
    """NIXL's agent, for host and GPU memory. Any number of threads may call it.

    Its metadata holds the secret that admits a peer, unless `FERRYWIRE_TOKEN` is set.
    """

    def __init__(
        self,
        agent_name: str,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        self.name = agent_name
        self.notifs: dict[str, list[bytes]] = {}
        self.backends: dict[str, int] = {}
        token = _common.fresh_token()
        identity = _native.random_token()
        try:
            self._engine = start_engine(token)
            proof = _native.register_name(self._engine, f"agent/{identity}").name
        except (Error, ValueError) as error:
            raise _translate(error) from None
        self._info = _metadata.AgentInfo(agent_name, identity, self._engine.address, token, proof)
        self._registry = Registry(self._engine)
        self._remotes: dict[str, Remote] = {}
        self._remotes_lock = threading.Lock()
        _common.flush_at_end(self, self._registry.space, self._remotes)
        for backend in (nixl_conf or nixl_agent_config()).backends:
            if backend in _PLUGINS:
                self.create_backend(backend)
            else:
                _common.log.warning("the NIXL drop-in has no %s backend", backend)

    def get_plugin_list(self) -> list[str]:
        return list(_PLUGINS)

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return ["DRAM_SEG", "VRAM_SEG"] if backend in _PLUGINS else []

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.get_plugin_mem_types(backend) if backend in self.backends else []

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        """Empty: a backend's parameters tune UCX, which is not there."""
        return {}

    get_backend_params = get_plugin_params

    def create_backend(self, backend: str, initParams: dict[str, str] | None = None) -> None:
        if backend not in _PLUGINS:
            raise nixlNotFoundError(f"the drop-in has {' and '.join(_PLUGINS)}, not {backend!r}")
        self.backends[backend] = _PLUGINS.index(backend) + 1

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        return next(iter(self.backends), _PLUGINS[0])

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList:
        return make_list(nixlRegDList, descs, mem_type)

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList:
        return make_list(nixlXferDList, descs, mem_type)

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixlRegDList:
        """Register all the ranges or none.

        Tensors are held until they are deregistered. Other memory must stay valid for as long.
        """
        descs = self.get_reg_descs(reg_list, mem_type)
        try:
            self._registry.add(
                Range((at, length), at, length, descs._tensor(at, length))
                for at, length, *_ in descs
            )
        except (Error, ValueError) as error:
            raise _translate(error) from None
        descs._let_tensors_go()
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        """Once this returns, no peer's byte lands through those registrations."""
        try:
            keys = [(at, length) for at, length, *_ in dereg_list]
            absent = [key[0] for key in keys if not self._registry.remove(key)]
        except Error as error:
            raise _translate(error) from None
        if absent:
            raise nixlNotFoundError(f"no such range is registered at {absent[0]:#x}")

    def get_agent_metadata(self) -> bytes:
        """What a peer needs to reach this agent and the memory registered so far."""
        return _metadata.pack(self._info, self._registry)

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Add the agent, or its newer regions, and give its name. It is dialled in the background.

        Another agent of that name is refused until the first is removed or has failed a transfer.
        """
        info, listing = _metadata.unpack(metadata)
        if info.name == self.name:
            raise nixlInvalidParamError(f"{self.name!r} is this agent's own name")
        self._add(info, listing)
        return info.name.encode()

    def _add(self, info: _metadata.AgentInfo, listing: _metadata.Listing) -> Remote:
        try:
            with self._remotes_lock:
                remote = self._remotes.get(info.name)
                if remote is not None and remote.identity != info.identity:
                    if not remote.link.lost:
                        raise nixlNotAllowedError(
                            f"another agent called {info.name!r} has been added; if this one "
                            "replaces it, call remove_remote_agent first"
                        )
                    self._remotes.pop(info.name).remove()
                    remote = None
                if remote is None:
                    remote = Remote(info.name, info.identity, self._link(info))
                    self._remotes[info.name] = remote
                remote.link.load(*listing)
                remote.link.contact()
        except (Error, ValueError) as error:
            raise _translate(error) from None
        return remote

    def _link(self, info: _metadata.AgentInfo) -> Link:
        return Link(
            self._registry.space,
            info.address,
            limit=_common.silence_seconds(),
            dial_limit=_common.dial_seconds(),
            token=info.token,
            label=self.name,
            identity_region=info.proof,
        )

    def _remote(self, name: str | bytes) -> Remote:
        name = _text(name)
        if name == self.name:
            return self._add(*_metadata.unpack(self.get_agent_metadata()))
        remote = self._remotes.get(name)
        if remote is None:
            raise nixlNotFoundError(f"agent {name!r} has not been added")
        return remote

    def make_connection(self, remote_agent: str | bytes, backends: Sequence[str] = ()) -> None:
        """Dial the agent in the background, unless it is connected."""
        remote = self._remote(remote_agent)
        try:
            remote.link.contact()
        except Error as error:
            raise remote.explain(error) from None

    def remove_remote_agent(self, agent: str | bytes) -> None:
        """End the transfers with the agent. Notifications from `send_notif` still go to it."""
        with self._remotes_lock:
            remote = self._remotes.pop(_text(agent), None)
        if remote is not None:
            remote.remove()

    def check_remote_metadata(self, agent: str | bytes, descs: nixlXferDList | None = None) -> bool:
        """Whether the agent is added and has registered `descs`.

        It is false from when a transfer fails for want of the agent until that answers again.
        """
        try:
            link = self._remote(agent).link
            link.contact()
            if descs is not None:
                link.check(Runs(descs._rows))
        except NotFound:
            return False
        return not link.lost

    def prep_xfer_dlist(
        self,
        agent_name: str | bytes,
        xfer_list: Any,
        mem_type: str | None = None,
        backends: Sequence[str] = (),
    ) -> nixl_prepped_dlist_handle:
        """Number a list's blocks. N x 5 rows are `(address, length, device, stride, count)`."""
        if getattr(xfer_list, "shape", ())[1:] == (5,) and not hasattr(xfer_list, "data_ptr"):
            memory_type(mem_type)
            rows = xfer_list
        else:
            rows = self.get_xfer_descs(xfer_list, mem_type)._rows
        is_local = _text(agent_name) in ("", "NIXL_INIT_AGENT")
        remote = None if is_local else self._remote(agent_name)
        try:
            runs = Runs(rows)
            (remote.link if remote else self._registry.space).check(runs)
        except (Error, ValueError) as error:
            raise _translate(error) from None
        return nixl_prepped_dlist_handle(runs, remote)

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
        here = local_xfer_side._runs
        there = remote_xfer_side._runs
        remote = remote_xfer_side._remote
        if here is None or there is None or remote is None or local_xfer_side._remote is not None:
            raise nixlInvalidParamError("it takes a local and then a remote list, neither released")
        try:
            prepared = remote.link.prepare(here, local_indices, there, remote_indices)
        except (Error, ValueError) as error:
            raise remote.explain(error) from None
        return nixl_xfer_handle(prepared, remote, _is_read(operation), notif_msg)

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
        remote = self._remote(remote_agent)
        try:
            here = Runs(local_descs._rows)
            there = Runs(remote_descs._rows)
            prepared = remote.link.prepare(here, None, there, None)
        except (Error, ValueError) as error:
            raise remote.explain(error) from None
        return nixl_xfer_handle(prepared, remote, _is_read(operation), notif_msg)

    def transfer(self, handle: nixl_xfer_handle, notif_msg: bytes | str = b"") -> str:
        """Start the request, and give `"PROC"` or `"DONE"`. A failure raises."""
        return handle._post(notif_msg)

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        """`"PROC"`, or `"DONE"` once the bytes are in the destination. A failure raises."""
        return handle._state()

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        return handle._telemetry()

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        """End the transfer, so that its memory may be reused, or raise if it has not ended."""
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    def send_notif(
        self, remote_agent_name: str | bytes, notif_msg: bytes | str, backend: str | None = None
    ) -> None:
        remote = self._remote(remote_agent_name)
        try:
            remote.link.notify(notif_msg.encode() if isinstance(notif_msg, str) else notif_msg)
        except (Error, ValueError) as error:
            raise remote.explain(error) from None

    def get_new_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        """Take the notifications that have arrived, by sender. A sender need not be added."""
        notifs: dict[str, list[bytes]] = {}
        for sender, data in _native.take_notifications(self._engine):
            notifs.setdefault(sender, []).append(data)
        return notifs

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
        messages = self.update_notifs().get(_text(remote_agent_name), [])
        for message in messages:
            if message.startswith(lookup_tag) if tag_is_prefix else lookup_tag in message:
                messages.remove(message)
                return True
        return False
