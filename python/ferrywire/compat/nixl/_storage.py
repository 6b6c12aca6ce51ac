"""NIXL's `FILE` type, on the engine's files. Every storage back end means the same."""

import collections
import fcntl
import os
import threading
import time
from typing import Any, NamedTuple

from ... import Error, Transfer
from ..._native import FileJob, FileSpace, LocalSpace, Runs
from ._errors import (
    nixlBackendError,
    nixlInvalidParamError,
    nixlNotFoundError,
    nixlNotSupportedError,
    translate,
)
from ._lists import FILE_SEG, nixlRegDList

_ACCESS = {b"ro": os.O_RDONLY, b"rw": os.O_RDWR}
_FLAGS = {
    b"direct": os.O_DIRECT,
    b"sync": os.O_SYNC,
    b"noatime": os.O_NOATIME,
    b"create": os.O_CREAT,
}


def _path_and_flags(note: bytes) -> tuple[bytes, int] | None:
    """What `b"rw,direct:/path"` asks for. Any other note goes with a descriptor."""
    modes, _, path = note.partition(b":")
    access, *names = modes.split(b",")
    if not path or access not in _ACCESS or not _FLAGS.keys() >= set(names):
        return None
    return path, _ACCESS[access] | sum(_FLAGS[name] for name in set(names))


def query(descs: nixlRegDList) -> list[dict[str, str] | None]:
    """For each path, `None` or its size, mode and time."""
    if descs.getType() != FILE_SEG:
        raise nixlNotSupportedError(f"only files can be queried, not {descs.getType().name}")
    return [_status(path) for *_, path in descs]


def _status(path: bytes) -> dict[str, str] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return {
        "size": str(found.st_size),
        "mode": str(found.st_mode),
        "mtime": str(int(found.st_mtime)),
    }


class FileRequest:
    """A store or a load, with what a request handle asks of one."""

    def __init__(self, job: FileJob, read: bool) -> None:
        self.nbytes = job.nbytes
        self.blocks = job.blocks
        self._started = time.monotonic()
        self._transfer: Transfer[None] = job.start(read)
        self.done = self._transfer.done
        self.cancel = self._transfer.cancel

    def wait(self, timeout: float | None = None) -> float:
        self._transfer.wait(timeout)
        idle = FileJob.since_end(self._transfer)
        return time.monotonic() - idle - self._started


class PreparedFiles:
    def __init__(self, job: FileJob) -> None:
        self._job = job

    def start(self, read: bool, notification: bytes | None) -> FileRequest:
        if notification:
            raise nixlBackendError("a transfer with a file takes no notification")
        return FileRequest(self._job, read)


class _File(NamedTuple):
    identity: (
        tuple[int, int, int] | None
    )  # A descriptor's device, inode and flags. None for a path.
    ranges: collections.Counter[tuple[int, int]]  # How often each is registered.


class Files:
    """An agent's files, by descriptor or by the number that was given with a path."""

    def __init__(self, memory: LocalSpace) -> None:
        self._space = FileSpace(memory)
        self._lock = threading.Lock()
        self._files: dict[int, _File] = {}

    def register(self, descs: nixlRegDList) -> None:
        """Register every range, or none."""
        added: list[tuple[int, int, int]] = []
        try:
            for offset, length, number, note in descs:
                self._register(offset, length, number, note)
                added.append((offset, length, number))
        except BaseException as error:
            for row in added:
                self._remove(*row)
            if isinstance(error, Error | ValueError | OSError):
                raise translate(error) from None
            raise

    def _register(self, offset: int, length: int, number: int, note: bytes) -> None:
        """It opens outside the lock, as one slow disk must not hold up the others."""
        if min(offset, length, number) < 0 or max(offset + length, number) >= 1 << 63:
            raise nixlInvalidParamError(f"no file has {(offset, length, number)}")
        if (asked := _path_and_flags(note)) is None:
            status = os.fstat(number)
            identity = status.st_dev, status.st_ino, fcntl.fcntl(number, fcntl.F_GETFL)
            self._add((offset, length), number, number, f"descriptor {number}", identity)
            return
        path, flags = asked
        fd = os.open(path, flags, 0o644)
        try:
            # Errors name the region, and a name has at most 255 bytes.
            name = path[-255:].decode(errors="ignore") or "file"
            self._add((offset, length), number, fd, name, None)
        finally:
            os.close(fd)

    def _add(
        self,
        span: tuple[int, int],
        number: int,
        fd: int,
        name: str,
        identity: tuple[int, int, int] | None,
    ) -> None:
        with self._lock:
            known = self._files.get(number)
            if known is not None and None in (known.identity, identity):
                raise nixlBackendError(f"the number {number} stands for another file already")
            # The caller may have closed a descriptor, and got its number for another file.
            if known is None or known.identity != identity:
                self._space.open(number, fd, name)
            ranges = known.ranges if known else collections.Counter()
            ranges[span] += 1
            self._files[number] = _File(identity, ranges)
            self._space.add_range(number, *span)

    def deregister(self, descs: nixlRegDList) -> None:
        """A file is closed with its last range. Nothing is written to it after that."""
        absent = [row[:3] for row in descs if not self._remove(*row[:3])]
        if absent:
            raise nixlNotFoundError(f"no such range of a file is registered: {absent[0]}")

    def _remove(self, offset: int, length: int, number: int) -> bool:
        with self._lock:
            known = self._files.get(number)
            if known is None or (offset, length) not in known.ranges:
                return False
            ranges = known.ranges
            ranges[offset, length] -= 1
            if not ranges[offset, length]:
                del ranges[offset, length]
                if length or not any(other == 0 for _, other in ranges):
                    self._space.remove_range(number, offset, length)
            if ranges:
                return True
            del self._files[number]
            removed = self._space.remove(number)
        removed.close()
        return True

    def check(self, runs: Runs) -> None:
        self._space.check(runs)

    def prepare(self, memory: Runs, indices: Any, files: Runs, file_indices: Any) -> PreparedFiles:
        return PreparedFiles(self._space.prepare(memory, indices, files, file_indices))


class Storage:
    """Stands where a remote agent would, as NIXL's files are the remote side of their own agent."""

    def __init__(self, name: str, memory: LocalSpace) -> None:
        self.name = name
        self.link = Files(memory)

    def of(self, agent: str) -> "Storage":
        if agent != self.name:
            raise nixlNotFoundError(
                f"files are the remote side of their own agent, {self.name!r}, not of {agent!r}"
            )
        return self

    def explain(self, error: Exception) -> Exception:
        return translate(error)
