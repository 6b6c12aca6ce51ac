"""Memory that was given no name is reached only by a peer that is told the name it got."""

import re

import numpy as np
import pytest

import ferrywire


def test_unnamed_memory_is_not_listed_but_its_name_works(pair):
    things = [
        pair.far.register(bytearray(8)),
        pair.far.allocate(8),
        pair.far.register_pages([np.zeros((4, 8))] * 2),
    ]
    assert len({thing.name for thing in things}) == 3
    assert all(re.fullmatch("unnamed-[0-9a-f]{32}", thing.name) for thing in things)
    assert [pair.peer.region(thing.name).nbytes for thing in things[:2]] == [8, 8]
    assert pair.peer.pages(things[2].name).count == 4
    assert ferrywire._native.region_names(pair.peer) == ["target"]


def test_errors_do_not_give_a_secret_name_away(pair):
    with pytest.raises(ValueError, match=pair.local.name[:14]) as caught:
        pair.peer.write(pair.local, 1 << 20, pair.remote, 0, 8)
    assert pair.local.name[:15] not in str(caught.value)
