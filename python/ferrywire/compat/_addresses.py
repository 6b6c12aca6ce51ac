"""Regions known by address, for Mooncake and NIXL. A region's name tells peers where it lies."""

import itertools
import os
import threading
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from .. import Engine, Region, _native


class Range(NamedTuple):
    """Memory to register."""

    key: Hashable  # What the caller will release it by.
    address: int
    length: int
    tensor: Any = None  # Held until then, if the caller gave the memory as one.


class _Registration(NamedTuple):
    key: Hashable
    address: int
    serial: int
    region: Region
    journal_entry: Region | None


class Registry:
    """This process's regions. Equal and overlapping ranges are separate registrations.

    Peers learn of them from `listing` or, with `journal` on, by asking the engine for new names.
    """

    def __init__(self, engine: Engine, *, journal: bool = False) -> None:
        self.space = _native.LocalSpace(engine)
        self._engine = engine
        self._keeps_journal = journal
        self._lock = threading.Lock()
        self._by_key: dict[Hashable, list[_Registration]] = {}
        # No name recurs, even in a restarted process, so an old one never reaches new memory.
        self._serials = itertools.count(int.from_bytes(os.urandom(7), "little"))
        # Each name in quotes behind a comma, oldest first. An engine with a journal needs none.
        self._listing = bytearray()

    def add(self, ranges: Iterable[Range]) -> None:
        """Register every range, or none."""
        added: list[_Registration] = []
        # Peers rely on names appearing in the order of their serials.
        with self._lock:
            try:
                for one in ranges:
                    added.append(self._register(one))
            except BaseException:
                for registration in added:
                    _close(registration)
                raise
            for registration in added:
                self._enter(registration)

    def _register(self, one: Range) -> _Registration:
        serial = next(self._serials)
        name = _native.region_name(one.address, serial, one.length)
        if one.tensor is None:
            region = _native.register_address(self._engine, name, one.address, one.length)
        else:
            region = _native.register_object(self._engine, name, one.tensor)
        entry = None
        try:
            if self._keeps_journal:
                entry = _native.register_name(self._engine, _native.journal_entry(serial, name))
        except BaseException:
            region.close()
            raise
        return _Registration(one.key, one.address, serial, region, entry)

    def _enter(self, registration: _Registration) -> None:
        key, address, serial, region, _ = registration
        self.space.insert(address, serial, region)
        self._by_key.setdefault(key, []).append(registration)
        if not self._keeps_journal:
            self._listing += _item(region)

    def remove(self, key: Hashable) -> bool:
        """Close the latest registration with this key, and tell whether there was one."""
        with self._lock:
            same = self._by_key.get(key)
            if not same:
                return False
            registration = same.pop()
            if not same:
                del self._by_key[key]
            _, address, serial, region, _ = registration
            self.space.remove(address, serial, region.nbytes)
            if (start := self._listing.rfind(item := _item(region))) >= 0:
                del self._listing[start : start + len(item)]
        try:
            _close(registration)
        except BaseException:
            # The caller must be able to try again before it frees the memory.
            with self._lock:
                self._by_key.setdefault(key, []).append(registration)
            raise
        return True

    def name_of(self, key: Hashable) -> str | None:
        """The region's name of the latest registration with this key."""
        with self._lock:
            same = self._by_key.get(key)
            return same[-1].region.name if same else None

    def names(self) -> list[str]:
        with self._lock:
            return [one.region.name for same in self._by_key.values() for one in same]

    def listing(self, before: bytes, after: bytes) -> bytes:
        """The regions' names, oldest first, as the items of a JSON array between two texts."""
        with self._lock, memoryview(self._listing) as items, items[1:] as rest:
            return b"".join((before, rest, after))


def oldest_address(names: Iterable[str]) -> int | None:
    """Where the first that was registered of these regions lies."""
    fields = (name.split("/") for name in names)
    found = min(((int(serial, 16), int(at, 16)) for at, serial, *_ in fields), default=None)
    return None if found is None else found[1]


def _item(region: Region) -> bytes:
    return f',"{region.name}"'.encode()


def _close(registration: _Registration) -> None:
    if registration.journal_entry is not None:
        registration.journal_entry.close()
    registration.region.close()
