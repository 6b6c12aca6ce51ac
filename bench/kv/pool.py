"""Each side's pool of blocks: choosing some, filling them and checking them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .workloads import KIB, MIB, Workload

PAGE = 4096
POOL_BYTES = 512 * MIB

Array = NDArray[Any]


def aligned_pool() -> Array:
    raw = np.zeros(POOL_BYTES + 2 * MIB, np.uint8)
    return raw[-raw.ctypes.data % (2 * MIB) :][:POOL_BYTES]


def pattern(offsets: Array, salt: int) -> Array:
    """The sender's 64-bit words at these byte offsets: all distinct, none zero."""
    return (offsets.astype(np.uint64) + np.uint64(2 * salt + 1)) * np.uint64(0x9E3779B97F4A7C15)


def fill(pool: Array, salt: int, sender: bool) -> None:
    for start in range(0, POOL_BYTES, MIB):
        words = pool[start : start + MIB].view(np.uint64)
        words[:] = pattern(np.arange(start, start + MIB, 8), salt) if sender else 0


def verify(pool: Array, salt: int, source: Array, destination: Array, size: int) -> bool:
    """Check that every byte arrived and nothing else changed; leave the pool zeroed."""
    piece = min(size, 256 * KIB)
    within, step = np.arange(0, size, piece), 256 * KIB // piece
    firsts = pattern((source.reshape(-1, 1) + within).reshape(-1, 1), salt)
    ramp = pattern(np.arange(0, piece, 8), salt) - pattern(np.zeros(1), salt)
    rows = (destination.reshape(-1, 1) + within).ravel() // piece
    table = pool.view(np.uint64).reshape(-1, piece // 8)
    for at in range(0, len(rows), step):
        if not np.array_equal(table[rows[at : at + step]], firsts[at : at + step] + ramp):
            return False
        table[rows[at : at + step]] = 0
    return not table.max()


def draw(rng: np.random.Generator, work: Workload) -> Array:
    """Offsets for one round, a row per request: shuffled, distinct and never adjacent."""
    stride = max(work.size, PAGE)
    slots = POOL_BYTES // stride // 2
    chosen = rng.permutation(slots)[: work.requests * work.blocks] * 2 + rng.integers(2)
    return (chosen * stride).reshape(work.requests, work.blocks)
