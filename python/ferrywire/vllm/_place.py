"""What both halves of a worker know of it."""

from dataclasses import dataclass, field
from typing import Any

from .. import Engine, Pages
from ._reports import Reports

CACHE_NAME = "vllm kv"


@dataclass
class Place:
    engine: Engine
    pages: Pages
    instance: str
    rank: int
    ranks: int
    heads: int  # The whole model's KV heads.
    head_axis: int | None  # None if pages move only whole.
    timeout: float
    stream: Any  # Behind the GPU's work on the pages that are held.
    reports: Reports = field(default_factory=Reports)
