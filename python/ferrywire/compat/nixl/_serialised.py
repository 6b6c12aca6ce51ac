"""Descriptor lists as bytes. NIXL pickles them, which lets a peer run code in the reader.

A header is followed by three 64-bit numbers a row, and in a registration list then by each note
behind its length. Numbers are little-endian.
"""

import io
import struct

from ._errors import nixlInvalidParamError, nixlMismatchError
from ._lists import nixl_mem_t, nixlRegDList, nixlXferDList

_MAGIC = b"FWDESCS1"
_HEADER = struct.Struct("<8s?BQ")  # The magic, whether it has notes, the memory type, the rows.
_ROW = struct.Struct("<3Q")
_LENGTH = struct.Struct("<I")


def serialise(descs: nixlRegDList | nixlXferDList) -> bytes:
    if not isinstance(descs, nixlRegDList | nixlXferDList):
        raise nixlInvalidParamError(f"expected a descriptor list, not a {type(descs).__name__}")
    has_notes = isinstance(descs, nixlRegDList)
    parts = [_HEADER.pack(_MAGIC, has_notes, descs.getType(), descs.descCount())]
    rows = descs._rows if isinstance(descs._rows, list) else descs._rows.tolist()
    try:
        # Callers give -1 for the host's device.
        parts += (_ROW.pack(row[0], row[1], int(row[2]) % 2**64) for row in rows)
        if has_notes:
            parts += (_LENGTH.pack(len(note)) + note for *_, note in descs)
    except (struct.error, IndexError, TypeError) as error:
        raise nixlInvalidParamError(f"a descriptor is malformed: {error}") from None
    return b"".join(parts)


def deserialise(data: bytes) -> nixlRegDList | nixlXferDList:
    stream = io.BytesIO(data)

    def take(count: int) -> bytes:
        if count > len(data) or len(taken := stream.read(count)) < count:
            raise ValueError
        return taken

    try:
        magic, has_notes, memory, count = _HEADER.unpack(take(_HEADER.size))
        if magic != _MAGIC:
            raise ValueError
        rows = list(_ROW.iter_unpack(take(count * _ROW.size)))
        if has_notes:
            rows = [(*row, take(*_LENGTH.unpack(take(_LENGTH.size)))) for row in rows]
        if stream.read(1):
            raise ValueError
        return (nixlRegDList if has_notes else nixlXferDList)(nixl_mem_t(memory), rows)
    except ValueError:
        raise nixlMismatchError(
            "these bytes are not from get_serialized_descs of ferrywire's drop-in, which both "
            "ends must use; it unpickles nothing"
        ) from None
