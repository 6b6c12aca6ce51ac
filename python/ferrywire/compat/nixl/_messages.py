"""The messages of the metadata exchange, in pieces that fit notifications.

A piece starts with its message's kind if it is the last, and with `+` if more follow.
"""

from ... import Peer

LOAD = b"L"  # Metadata, sent unasked or in answer to a fetch.
FETCH = b"F"
INVALIDATE = b"I"  # The sender's identity, a space and its name.
DONE = b"D"
REFUSED = b"R"  # Why.
_MORE = b"+"

LONGEST = 64 << 20
_MOST_UNFINISHED = 128 << 20
_PIECE = 512 << 10

Message = tuple[bytes, bytes]  # Its kind and its body.


def send(peer: Peer, kind: bytes, body: bytes) -> None:
    """Queue the pieces, which keep their order."""
    for start in range(0, len(body) or 1, _PIECE):
        end = start + _PIECE
        peer.notify((_MORE if end < len(body) else kind) + body[start:end])


class Assembly:
    """The messages that have come in part. It is true while there are any."""

    def __init__(self) -> None:
        self._bodies: dict[Peer, bytearray] = {}

    def __bool__(self) -> bool:
        return bool(self._bodies)

    def add(self, peer: Peer, piece: bytes) -> Message | None:
        """The message that this piece ends. Past a limit, the peer's pieces are dropped."""
        body = self._bodies.pop(peer, bytearray())
        if peer.closed:
            return None  # Its earlier pieces may have been dropped.
        kind = piece[:1]
        body += piece[1:]
        if len(body) > LONGEST:
            raise ValueError(f"its message is longer than {LONGEST >> 20} MiB")
        if kind != _MORE:
            return kind, bytes(body)
        if len(body) + sum(map(len, self._bodies.values())) > _MOST_UNFINISHED:
            raise ValueError(f"{_MOST_UNFINISHED >> 20} MiB of unfinished messages are held")
        self._bodies[peer] = body
        return None

    def drop_departed(self) -> None:
        self._bodies = {peer: body for peer, body in self._bodies.items() if not peer.closed}
