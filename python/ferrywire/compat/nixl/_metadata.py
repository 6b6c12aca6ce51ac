"""An agent's metadata: a JSON object whose `regions` are the names of its registrations.

Callers pass it on again after each new registration, so that list is never walked in Python.
"""

import json
import re
from typing import NamedTuple

from .._addresses import Registry
from ._bindings import nixlMismatchError

_REGIONS = re.compile(rb'"regions":\s*\[')


class AgentInfo(NamedTuple):
    """All but the regions."""

    name: str
    identity: str  # Tells this agent from any other of its name.
    address: str
    token: str | None
    proof: str | None  # The name of an empty region that only this agent has.


class Listing(NamedTuple):
    """Where the regions' names lie in metadata. They are too many to copy."""

    metadata: bytes
    start: int
    end: int


def pack(info: AgentInfo, registry: Registry) -> bytes:
    fields = json.dumps({"ferrywire": 1, **info._asdict()}).encode()
    return registry.listing(fields.removesuffix(b"}") + b', "regions": [', b"]}")


def unpack(metadata: bytes | str) -> tuple[AgentInfo, Listing]:
    try:
        if not isinstance(metadata, bytes):
            metadata = (
                metadata.encode() if isinstance(metadata, str) else bytes(memoryview(metadata))
            )
        opening = _REGIONS.search(metadata)
        if opening is None:
            raise ValueError
        start = opening.end()
        end = metadata.index(b"]", start)
        fields = json.loads(metadata[:start] + metadata[end:])
        required = [fields[key] for key in ("name", "identity", "address")]
        if not all(isinstance(field, str) for field in required):
            raise ValueError
        name, identity, address = required
        info = AgentInfo(name, identity, address, fields["token"], fields.get("proof"))
    except (ValueError, KeyError, TypeError):
        raise nixlMismatchError(
            "the metadata is not from ferrywire's drop-in, which both ends must use"
        ) from None
    return info, Listing(metadata, start, end)
