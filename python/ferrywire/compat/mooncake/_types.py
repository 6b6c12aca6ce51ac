"""Opcodes and notifications."""

import dataclasses
import enum
from typing import Self


class TransferOpcode(enum.IntEnum):
    Read = 0
    Write = 1


def is_read(opcode: TransferOpcode) -> bool:
    return TransferOpcode(opcode) is TransferOpcode.Read


@dataclasses.dataclass
class TransferNotify:
    """Two texts that reach the peer's `get_notifies` once the data has moved."""

    name: str = ""
    msg: str = ""

    def _pack(self) -> bytes:
        name = _encode(self.name)
        return len(name).to_bytes(4, "little") + name + _encode(self.msg)

    @classmethod
    def _unpack(cls, data: bytes) -> Self:
        end = 4 + int.from_bytes(data[:4], "little")
        return cls(*(part.decode(errors="surrogateescape") for part in (data[4:end], data[end:])))


def _encode(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
