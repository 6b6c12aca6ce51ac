"""What a prefill server hands to a decode server, through the router, in `kv_transfer_params`.

HTTP clients can read and change it. It holds no secret, and is signed so that a decode server dials
only addresses that a holder of the token has named.
"""

import functools
import hashlib
import hmac
import ipaddress
import json
from array import array
from typing import Any, NamedTuple


class Refused(Exception):
    """The KV cache cannot be loaded, for the reason given."""


class Rank(NamedTuple):
    """A worker of the prefill server."""

    address: str
    instance: str  # Differs after a restart, though the address may not.


class Ticket(NamedTuple):
    number: int  # Of the request's pages, among those that its server has held.
    ranks: list[Rank]
    cache: dict[str, str]  # What both servers must agree on.

    def to_params(self, key: bytes) -> dict[str, Any]:
        # One string, as routers in other languages may change how numbers and lists are written.
        text = json.dumps(self)
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "ferrywire_ticket": text,
            "ferrywire_signature": _sign(text, key),
        }

    @classmethod
    def from_params(cls, params: dict[str, Any], key: bytes) -> "Ticket":
        text, signature = params.get("ferrywire_ticket"), params.get("ferrywire_signature")
        if not isinstance(text, str) or not isinstance(signature, str):
            raise Refused("its kv_transfer_params are not from a FerrywireConnector")
        if not (signature.isascii() and hmac.compare_digest(signature, _sign(text, key))):
            raise Refused(
                "its kv_transfer_params were changed, or the servers' FERRYWIRE_TOKEN differs"
            )
        # With no token anyone can sign.
        try:
            number, ranks, cache = json.loads(text)
            ranks = [Rank(str(address), str(instance)) for address, instance in ranks]
            ticket = cls(int(number), ranks, dict(cache))
        except (ValueError, TypeError, OverflowError, RecursionError):
            raise Refused("its kv_transfer_params are malformed") from None
        if not 0 < len(ranks) <= _MOST_RANKS:
            raise Refused(f"its kv_transfer_params name {len(ranks)} ranks")
        if not (key or all(_is_loopback(rank.address) for rank in ranks)):
            raise Refused("its prefill server is on another host, which needs FERRYWIRE_TOKEN")
        return ticket

    def check_cache(self, own: dict[str, str]) -> None:
        differences = [
            f"the {name} is {self.cache.get(name)!r} at the prefill server and {value!r} here"
            for name, value in own.items()
            if self.cache.get(name) != value
        ]
        if differences:
            raise Refused("; ".join(differences))


_MOST_RANKS = 1024


@functools.cache
def signing_key(token: str) -> bytes:
    """Slow to derive, as any client can test guesses of the token against a ticket."""
    if not token:
        return b""
    return hashlib.scrypt(token.encode(), salt=b"ferrywire vllm ticket", n=1 << 14, r=8, p=1)


def _sign(text: str, key: bytes) -> str:
    return hmac.new(key, text.encode(errors="replace"), hashlib.sha256).hexdigest()


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.rpartition(":")[0].strip("[]")).is_loopback
    except ValueError:
        return False


def fingerprint(request: Any, cache: dict[str, str]) -> str:
    """A hash of all that a prompt's KV depends on. Each server makes its own, to compare."""
    adapter = request.lora_request and request.lora_request.lora_name
    media = [(it.identifier, it.mm_position.offset) for it in request.mm_features]
    digest = hashlib.sha256(json.dumps([cache, adapter, media, request.cache_salt]).encode())
    digest.update(array("q", request.prompt_token_ids))
    return digest.hexdigest()
