"""What the scheduler tells its workers, and what workers tell each other."""

import json
from typing import NamedTuple

from ._ticket import Rank, Ticket


class Card(NamedTuple):
    """A worker, as it introduces itself to its scheduler."""

    rank: Rank
    cache: dict[str, str]


class Hold(NamedTuple):
    """Keep a finished request's pages until a decode server has had them."""

    request_id: str
    number: int
    fingerprint: str
    pages: list[int]


class Load(NamedTuple):
    """Get a request's pages. With none, it only lets the prefill server free its own."""

    request_id: str
    ticket: Ticket
    fingerprint: str
    pages: dict[int, int]  # By their places in the prompt.


class Ask(NamedTuple):
    """From a decode rank: write these pages to my cache under this lease."""

    lease: str
    instance: str
    number: int
    fingerprint: str
    # The rank that it takes the receiver for, and its own, each with its server's count of them.
    prefill: tuple[int, int]
    decode: tuple[int, int]
    places: list[int]
    pages: list[int]

    def encode(self) -> bytes:
        return json.dumps({"ask": self}).encode()


class Denial(NamedTuple):
    """From a prefill rank: nothing will be written under this lease."""

    lease: str
    reason: str

    def encode(self) -> bytes:
        return json.dumps({"denial": self}).encode()


def decode(data: bytes) -> Ask | Denial:
    message = json.loads(data)
    return Ask(*message["ask"]) if "ask" in message else Denial(*message["denial"])
