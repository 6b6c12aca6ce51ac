"""An agent's metadata: a JSON object whose `regions` are the names of its registrations.

Callers pass it on again after each new registration, so that list is never walked in Python.
Partial metadata has `some_regions` instead, so that the first release does not take it for whole.
"""

import json
import re
from typing import NamedTuple

from .._addresses import Registry
from ._errors import nixlMismatchError

_REGIONS = re.compile(rb'"(some_)?regions":\s*\[')


class AgentInfo(NamedTuple):
    """All but the regions. Partial metadata may have only the first two fields."""

    name: str
    identity: str  # Tells this agent from any other of its name.
    address: str | None = None
    token: str | None = None
    proof: str | None = None  # The name of an empty region that only this agent has.


class Listing(NamedTuple):
    """Where the regions' names lie in metadata. They are too many to copy."""

    metadata: bytes
    start: int
    end: int
    is_partial: bool


def pack(info: AgentInfo, registry: Registry) -> bytes:
    fields = json.dumps({"ferrywire": 1, **info._asdict()}).encode()
    return registry.listing(fields.removesuffix(b"}") + b', "regions": [', b"]}")


def pack_part(info: AgentInfo, names: list[str]) -> bytes:
    return json.dumps({"ferrywire": 1, **info._asdict(), "some_regions": names}).encode()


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
        required = [fields[key] for key in ("name", "identity", "address", "token")]
        info = AgentInfo._make([*required, fields.get("proof")])
        if None in info[:2] or not all(isinstance(field, str | None) for field in info):
            raise ValueError
    except (ValueError, KeyError, TypeError, RecursionError):
        raise nixlMismatchError(
            "the metadata is not from ferrywire's drop-in, which both ends must use"
        ) from None
    return info, Listing(metadata, start, end, opening[1] is not None)
