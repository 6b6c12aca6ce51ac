"""What a trainer tells a server's workers, through the server's HTTP port.

Anyone who reaches that port can send one. It holds no secret, and is signed so that a worker dials,
and so proves its token to, only an address that a holder of the token has named.
"""

import hashlib
import hmac
import ipaddress
import json
from typing import NamedTuple


class Invitation(NamedTuple):
    address: str  # The trainer's engine.
    bucket: str  # Its tensors, whose versions are the parts of the model in turn.
    manifest: str  # Its region that lists the model's parameters.
    timeout: float

    def to_info(self, token: str) -> dict[str, str]:
        text = json.dumps(self)
        return {"invitation": text, "signature": _sign(text, token)}

    @classmethod
    def from_info(cls, text: object, signature: object, token: str) -> "Invitation":
        if not isinstance(text, str) or not isinstance(signature, str):
            raise TypeError("the init_info is not from a ferrywire trainer")
        if not (signature.isascii() and hmac.compare_digest(signature, _sign(text, token))):
            raise ValueError(
                "the init_info was changed, or the trainer's FERRYWIRE_TOKEN is not this server's"
            )
        # With no token anyone can sign.
        try:
            address, bucket, manifest, timeout = json.loads(text)
            invitation = cls(str(address), str(bucket), str(manifest), float(timeout))
        except (ValueError, TypeError, OverflowError, RecursionError):
            raise ValueError("the init_info is malformed") from None
        if not token and not _is_loopback(invitation.address):
            raise ValueError(
                f"the trainer at {invitation.address!r} is not on loopback; "
                "give it and this server the same FERRYWIRE_TOKEN"
            )
        return invitation


def _sign(text: str, token: str) -> str:
    message = b"ferrywire vllm weights " + text.encode(errors="replace")
    return hmac.new(token.encode(), message, hashlib.sha256).hexdigest()


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.rpartition(":")[0].strip("[]")).is_loopback
    except ValueError:
        return False
