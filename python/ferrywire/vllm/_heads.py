"""Which prefill rank gives each decode rank which of its KV heads."""

from typing import NamedTuple


class Share(NamedTuple):
    """What one prefill rank sends to one decode rank. Each range counts its own rank's heads."""

    prefill_rank: int
    decode_rank: int
    prefill_heads: range
    decode_heads: range


def heads_of(rank: int, ranks: int, heads: int) -> range:
    """With more ranks than heads, neighbouring ranks hold the same one."""
    first = rank * heads // ranks
    return range(first, first + max(1, heads // ranks))


def shares(heads: int, prefill_ranks: int, decode_ranks: int) -> list[Share]:
    """Cover each decode rank's heads once.

    A prefill rank that nobody needs gets an empty share, by which it learns to free its pages.
    """
    copies = max(1, prefill_ranks // heads)
    found = []
    for prefill in range(prefill_ranks):
        held = heads_of(prefill, prefill_ranks, heads)
        own = []
        for decode in range(prefill % copies, decode_ranks, copies):
            wanted = heads_of(decode, decode_ranks, heads)
            start, stop = max(held.start, wanted.start), min(held.stop, wanted.stop)
            if start < stop:
                within = (range(start - it.start, stop - it.start) for it in (held, wanted))
                own.append(Share(prefill, decode, *within))
        found += own or [Share(prefill, prefill % decode_ranks, range(0), range(0))]
    return found
