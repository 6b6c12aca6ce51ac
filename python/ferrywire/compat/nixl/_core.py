"""`nixlAgent` of `nixl._bindings` on a ferrywire engine. `nixl_agent` documents its calls."""

import atexit
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from ... import Closed, Error, NotFound, _native
from ..._native import Runs
from .. import _common
from .._addresses import Range, Registry
from . import _messages, _plugins, _storage
from ._config import is_telemetry_off, start_engine
from ._descriptors import check_offered, make_list
from ._errors import (
    nixlInvalidParamError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotSupportedError,
    translate,
)
from ._exchange import Exchange, check_addressed
from ._handles import Remote, nixl_prepped_dlist_handle, nixl_xfer_handle
from ._lists import DRAM_SEG, FILE_SEG, VRAM_SEG, nixl_mem_t, nixlRegDList, nixlXferDList
from ._metadata import AgentInfo
from ._remotes import Remotes, text
from ._types import (
    NIXL_ERR_NOT_FOUND,
    NIXL_IN_PROG,
    NIXL_READ,
    NIXL_SUCCESS,
    nixl_status_t,
    nixl_xfer_op_t,
    nixlAgentConfig,
    nixlXferTelemetry,
)

_STATUSES = {"DONE": NIXL_SUCCESS, "PROC": NIXL_IN_PROG}


def _check_memory(kind: nixl_mem_t) -> None:
    if kind not in (DRAM_SEG, VRAM_SEG):
        raise nixlNotSupportedError(f"the drop-in cannot use {check_offered(kind).name} here")


@_common.not_offered("estimateXferCost prepMemView releaseMemView")
class nixlAgent:
    """Its request and list handles are objects, where NIXL's are numbers."""

    def __init__(self, name: str, config: nixlAgentConfig) -> None:
        if not name:
            raise nixlInvalidParamError("an agent needs a name")
        token = _common.fresh_token()
        identity = _native.random_token()
        try:
            self._engine = start_engine(token)
            proof = _native.register_name(self._engine, f"agent/{identity}").name
        except (Error, ValueError) as error:
            raise translate(error) from None
        self._registry = Registry(self._engine)
        info = AgentInfo(name, identity, self._engine.address, token, proof)
        self._remotes = Remotes(info, self._registry)
        self._storage = _storage.Storage(name, self._registry.space)
        self._backends: list[int] = []
        self._has_telemetry = not is_telemetry_off()
        _common.flush_at_end(self, self._registry.space, self._remotes)

        self._exchange: Exchange | None = None
        self._exchange_lock = threading.Lock()
        if config.useListenThread:
            self._start_exchange(config.listenPort)

    def getAvailPlugins(self) -> list[str]:
        return list(_plugins.PLUGINS)

    def getPluginParams(self, type: str) -> tuple[dict[str, str], list[str]]:
        return self.getBackendParams(_plugins.handle_of(type))

    def getBackendParams(self, backend: int) -> tuple[dict[str, str], list[str]]:
        plugin = _plugins.PLUGINS[_plugins.name_of(backend)]
        return dict(plugin.parameters), list(plugin.memory_types)

    def createBackend(self, type: str, initParams: dict[str, str]) -> int:
        backend = _plugins.handle_of(type)
        if backend not in self._backends:
            self._backends.append(backend)
        return backend

    def queryXferBackend(self, reqh: nixl_xfer_handle) -> int:
        names = (
            ("POSIX", "GDS", "GDS_MT") if reqh._remote is self._storage else ("UCX", "LIBFABRIC")
        )
        able = [_plugins.handle_of(name) for name in names]
        return next((backend for backend in self._backends if backend in able), able[0])

    def queryMem(self, descs: nixlRegDList, backend: int) -> list[dict[str, str] | None]:
        name = _plugins.name_of(backend)
        if "FILE_SEG" not in _plugins.PLUGINS[name].memory_types:
            raise nixlNotSupportedError(f"the {name} back end has nothing to query")
        return _storage.query(descs)

    def _side(self, name: str | bytes, kind: nixl_mem_t) -> Remote | _storage.Storage:
        """The remote side of a list of this type."""
        if kind == FILE_SEG:
            return self._storage.of(text(name))
        _check_memory(kind)
        return self._remotes.get(name)

    def registerMem(self, descs: nixlRegDList, backends: Sequence[int] = ()) -> nixl_status_t:
        if descs.getType() == FILE_SEG:
            self._storage.link.register(descs)
            return NIXL_SUCCESS
        _check_memory(descs.getType())
        try:
            self._registry.add(
                Range((at, length), at, length, descs._tensor(at, length))
                for at, length, *_ in descs
            )
        except (Error, ValueError) as error:
            raise translate(error) from None
        descs._let_tensors_go()
        return NIXL_SUCCESS

    def deregisterMem(self, descs: nixlRegDList, backends: Sequence[int] = ()) -> nixl_status_t:
        if descs.getType() == FILE_SEG:
            self._storage.link.deregister(descs)
            return NIXL_SUCCESS
        _check_memory(descs.getType())
        try:
            keys = [(at, length) for at, length, *_ in descs]
            absent = [key[0] for key in keys if not self._registry.remove(key)]
        except Error as error:
            raise translate(error) from None
        if absent:
            raise nixlNotFoundError(f"no such range is registered at {absent[0]:#x}")
        return NIXL_SUCCESS

    def getLocalMD(self) -> bytes:
        return self._remotes.own_metadata()

    def getLocalPartialMD(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[int] = ()
    ) -> bytes:
        descs = make_list(nixlRegDList, descs, None)
        if descs.getType() not in (DRAM_SEG, VRAM_SEG):
            raise nixlNotSupportedError("metadata describes only host and GPU memory")
        return self._remotes.own_part(descs, inc_conn_info)

    def loadRemoteMD(self, metadata: bytes) -> bytes:
        return self._remotes.load(metadata).encode()

    def invalidateRemoteMD(self, name: str | bytes) -> nixl_status_t:
        self._remotes.remove(name)
        return NIXL_SUCCESS

    def checkRemoteMD(self, name: str | bytes, descs: nixlXferDList | None) -> nixl_status_t:
        try:
            link = self._remotes.get(name).link
            link.contact()
            if descs is not None:
                link.check(Runs(descs._rows))
        except (NotFound, Closed):
            return NIXL_ERR_NOT_FOUND
        return NIXL_ERR_NOT_FOUND if link.lost else NIXL_SUCCESS

    def makeConnection(self, name: str | bytes, backends: Sequence[int] = ()) -> nixl_status_t:
        remote = self._remotes.get(name)
        try:
            remote.link.contact()
        except Error as error:
            raise remote.explain(error) from None
        return NIXL_SUCCESS

    def _start_exchange(self, port: int | None) -> Exchange:
        with self._exchange_lock:
            if self._exchange is None:
                self._exchange = Exchange(self._remotes, port)
                # The finaliser's own exit hook may come after the one that closes the engines.
                atexit.register(weakref.finalize(self, self._exchange.close))
            return self._exchange

    def _request(self, host: str, port: int, kind: bytes, body: bytes = b"") -> None:
        check_addressed(host)
        self._start_exchange(None).request(host, port, kind, body)

    def sendLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        self._request(ip_addr, port, _messages.LOAD, self.getLocalMD())

    def sendLocalPartialMD(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Sequence[int] = (),
        ip_addr: str = "",
        port: int = 0,
        label: str = "",
    ) -> None:
        self._request(ip_addr, port, _messages.LOAD, self.getLocalPartialMD(descs, inc_conn_info))

    def fetchRemoteMD(
        self, remote_agent: str | bytes, ip_addr: str = "", port: int = 0, label: str = ""
    ) -> None:
        self._request(ip_addr, port, _messages.FETCH)

    def invalidateLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        info = self._remotes.info
        self._request(ip_addr, port, _messages.INVALIDATE, f"{info.identity} {info.name}".encode())

    def prepXferDlist(self, *arguments: Any) -> nixl_prepped_dlist_handle:
        """Takes `(name, descs)`, `(descs)` for the local side, or `(name, type, strided rows)`."""
        match arguments:
            case [nixlXferDList() as descs, *_]:
                return self._prepare_list("", descs.getType(), descs._rows)
            case [name, nixlXferDList() as descs, *_]:
                return self._prepare_list(name, descs.getType(), descs._rows)
            case [name, nixl_mem_t() as kind, rows, *_]:
                return self._prepare_list(name, kind, rows)
        raise nixlInvalidParamError("it takes an agent's name and a nixlXferDList")

    def _prepare_list(
        self, name: str | bytes, kind: nixl_mem_t, rows: Any
    ) -> nixl_prepped_dlist_handle:
        is_local = text(name) in ("", "NIXL_INIT_AGENT") and kind in (DRAM_SEG, VRAM_SEG)
        remote = None if is_local else self._side(name, kind)
        try:
            runs = Runs(rows)
            (remote.link if remote else self._registry.space).check(runs)
        except (Error, ValueError) as error:
            raise translate(error) from None
        return nixl_prepped_dlist_handle(runs, remote)

    def makeXferReq(
        self,
        operation: nixl_xfer_op_t,
        local_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: bytes | str = b"",
        backend: Sequence[int] = (),
        skip_desc_merg: bool = False,
    ) -> nixl_xfer_handle:
        here = local_side._runs
        there = remote_side._runs
        remote = remote_side._remote
        if here is None or there is None or remote is None or local_side._remote is not None:
            raise nixlInvalidParamError("it takes a local and then a remote list, neither released")
        try:
            prepared = remote.link.prepare(here, local_indices, there, remote_indices)
        except (Error, ValueError) as error:
            raise remote.explain(error) from None
        return nixl_xfer_handle(prepared, remote, _is_read(operation), notif_msg)

    def createXferReq(
        self,
        operation: nixl_xfer_op_t,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: str | bytes,
        notif_msg: bytes | str = b"",
        backend: Sequence[int] = (),
    ) -> nixl_xfer_handle:
        for descs in (local_descs, remote_descs):
            if not isinstance(descs, nixlXferDList):
                raise nixlInvalidParamError(f"expected a nixlXferDList, not {type(descs).__name__}")
        _check_memory(local_descs.getType())
        remote = self._side(remote_agent, remote_descs.getType())
        try:
            here = Runs(local_descs._rows)
            there = Runs(remote_descs._rows)
            prepared = remote.link.prepare(here, None, there, None)
        except (Error, ValueError) as error:
            raise remote.explain(error) from None
        count = local_descs.descCount()
        return nixl_xfer_handle(prepared, remote, _is_read(operation), notif_msg, count)

    def postXferReq(self, reqh: nixl_xfer_handle, notif_msg: bytes | str = b"") -> nixl_status_t:
        return _STATUSES[reqh._post(notif_msg)]

    def getXferStatus(self, reqh: nixl_xfer_handle) -> nixl_status_t:
        return _STATUSES[reqh._state()]

    def getXferTelemetry(self, reqh: nixl_xfer_handle) -> nixlXferTelemetry:
        if not self._has_telemetry:
            raise nixlNoTelemetryError("NIXL_TELEMETRY_ENABLE has turned telemetry off")
        return reqh._telemetry()

    def releaseXferReq(self, reqh: nixl_xfer_handle) -> nixl_status_t:
        reqh.release()
        return NIXL_SUCCESS

    def releasedDlistH(self, handle: nixl_prepped_dlist_handle) -> nixl_status_t:
        handle.release()
        return NIXL_SUCCESS

    def genNotif(
        self, remote_agent: str | bytes, msg: bytes | str, backends: Sequence[int] = ()
    ) -> nixl_status_t:
        remote = self._remotes.get(remote_agent)
        try:
            remote.link.notify(msg.encode() if isinstance(msg, str) else msg)
        except (Error, ValueError) as error:
            raise remote.explain(error) from None
        return NIXL_SUCCESS

    def getNotifs(
        self, notif_map: dict[str, list[bytes]], backends: Sequence[int] = ()
    ) -> dict[str, list[bytes]]:
        """A copy of the map, with the new notifications added."""
        notifs = {sender: list(old) for sender, old in notif_map.items()} if notif_map else {}
        for sender, data in _native.take_notifications(self._engine):
            notifs.setdefault(sender, []).append(data)
        return notifs


def _is_read(operation: nixl_xfer_op_t) -> bool:
    if not isinstance(operation, nixl_xfer_op_t):
        raise nixlInvalidParamError(f"operation takes NIXL_READ or NIXL_WRITE, not {operation!r}")
    return operation is NIXL_READ
