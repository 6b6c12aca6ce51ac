"""The agents that one agent has added, and what it tells them of itself."""

import threading

from ... import Error
from ..._native import Link
from .. import _common
from .._addresses import Registry
from . import _metadata
from ._errors import nixlInvalidParamError, nixlNotAllowedError, nixlNotFoundError, translate
from ._handles import Remote
from ._lists import nixlRegDList
from ._metadata import AgentInfo, Listing


def text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name


class Remotes:
    """Any number of threads may call it."""

    def __init__(self, info: AgentInfo, registry: Registry) -> None:
        self.info = info
        self._registry = registry
        self._by_name: dict[str, Remote] = {}
        self._lock = threading.Lock()

    def own_metadata(self) -> bytes:
        return _metadata.pack(self.info, self._registry)

    def own_part(self, descs: nixlRegDList, with_address: bool) -> bytes:
        names = []
        for at, length, *_ in descs:
            name = self._registry.name_of((at, length))
            if name is None:
                raise nixlNotFoundError(f"no such range is registered at {at:#x}")
            names.append(name)
        info = self.info if with_address or not names else AgentInfo(*self.info[:2])
        return _metadata.pack_part(info, names)

    def load(self, metadata: bytes) -> str:
        """Add the agent or more of its regions, and give its name."""
        info, listing = _metadata.unpack(metadata)
        if info.name == self.info.name:
            raise nixlInvalidParamError(f"{info.name!r} is this agent's own name")
        return self._add(info, listing).name

    def _add(self, info: AgentInfo, listing: Listing) -> Remote:
        try:
            with self._lock:
                remote = self._by_name.get(info.name)
                if remote is None or remote.identity != info.identity:
                    remote = self._by_name[info.name] = self._in_place_of(remote, info)
                remote.has_gaps |= listing.is_partial
                remote.link.load(listing.metadata, listing.start, listing.end, remote.has_gaps)
                remote.link.contact()
        except (Error, ValueError) as error:
            raise translate(error) from None
        return remote

    def _in_place_of(self, old: Remote | None, info: AgentInfo) -> Remote:
        if info.address is None:
            raise nixlNotFoundError(
                f"agent {info.name!r} has not been added, so its metadata needs inc_conn_info=True"
            )
        if old is not None and not old.link.lost:
            raise nixlNotAllowedError(
                f"another agent called {info.name!r} has been added; if this one replaces it, "
                "call remove_remote_agent first"
            )
        link = Link(
            self._registry.space,
            info.address,
            limit=_common.silence_seconds(),
            dial_limit=_common.dial_seconds(),
            token=info.token,
            label=self.info.name,
            identity_region=info.proof,
        )
        if old is not None:
            old.remove()
        return Remote(info.name, info.identity, link)

    def get(self, name: str | bytes) -> Remote:
        name = text(name)
        if name == self.info.name:
            return self._add(*_metadata.unpack(self.own_metadata()))
        remote = self._by_name.get(name)
        if remote is None:
            raise nixlNotFoundError(f"agent {name!r} has not been added")
        return remote

    def remove(self, name: str | bytes, identity: str | None = None) -> None:
        """With an `identity`, another agent of that name stays."""
        with self._lock:
            remote = self._by_name.get(text(name))
            if remote is None or identity not in (None, remote.identity):
                return
            del self._by_name[remote.name]
        remote.remove()
