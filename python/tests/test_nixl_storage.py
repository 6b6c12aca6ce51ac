"""NIXL's `FILE` type on the drop-in."""

import os
from pathlib import Path

import numpy as np
import pytest
from support import eventually, pattern

from ferrywire.compat import nixl

PAGE = 4096


@pytest.fixture
def agent():
    agent = nixl.nixl_agent("me", nixl.nixl_agent_config(backends=["POSIX"]))
    agent.pool = np.concatenate([pattern(4 * PAGE), np.zeros(4 * PAGE, np.uint8)])
    agent.pages = [(agent.pool.ctypes.data + page * PAGE, PAGE, 0) for page in range(8)]
    agent.register_memory([(*page, "") for page in agent.pages], "DRAM")
    return agent


def finish(agent, handle):
    agent.transfer(handle)
    eventually(lambda: agent.check_xfer_state(handle) == "DONE")


def request(agent, operation, memory, files, notification=b""):
    here, there = agent.get_xfer_descs(memory, "DRAM"), agent.get_xfer_descs(files, "FILE")
    return agent.initialize_xfer(operation, here, there, "me", notification)


def descriptors(folder):
    """How many are open on files in the folder."""
    return sum(link.resolve().parent == folder for link in Path("/proc/self/fd").iterdir())


def test_prepared_lists_store_and_load_by_descriptor(agent, tmp_path):
    with open(tmp_path / "kv", "w+b") as file:
        slots = [(slot * PAGE, PAGE, file.fileno()) for slot in range(4)]
        registered = agent.register_memory([(*slot, "") for slot in slots], "FILE")
        assert descriptors(tmp_path) == 2
        memory = agent.prep_xfer_dlist("", agent.pages, "DRAM")
        files = agent.prep_xfer_dlist("me", slots, "FILE")
        store = agent.make_prepped_xfer("WRITE", memory, [0, 1, 2, 3], files, [3, 2, 1, 0])
        finish(agent, store)
        assert file.read() == agent.pool[: 4 * PAGE].reshape(4, PAGE)[::-1].tobytes()
        finish(agent, agent.make_prepped_xfer("READ", memory, [7, 6, 5, 4], files, [0, 1, 2, 3]))
        assert (agent.pool[4 * PAGE :] == agent.pool[: 4 * PAGE]).all()
        assert agent.query_xfer_backend(store) == "POSIX"
        assert agent.get_xfer_telemetry(store).totalBytes == 4 * PAGE

        agent.deregister_memory(registered)
        assert descriptors(tmp_path) == 1
        with pytest.raises(nixl.nixlNotFoundError):
            agent.transfer(store)


@pytest.mark.parametrize("backend", ["POSIX", "GDS", "GDS_MT"])
def test_paths_are_opened_queried_and_closed(agent, tmp_path, backend):
    agent.create_backend(backend)
    paths = [tmp_path / "a:b", tmp_path / "c"]
    rows = [(0, 2 * PAGE, 900 + n, f"rw,create,direct:{path}") for n, path in enumerate(paths)]
    registered = agent.register_memory(rows, "FILE")
    # Each block spans two registrations of memory.
    memory = [(agent.pages[page][0], 2 * PAGE, 0) for page in (0, 2)]
    finish(agent, request(agent, "WRITE", memory, registered.trim()))
    agent.deregister_memory(registered)
    assert b"".join(path.read_bytes() for path in paths) == agent.pool[: 4 * PAGE].tobytes()
    assert descriptors(tmp_path) == 0

    asked = [(0, 0, 0, str(path)) for path in (paths[0], tmp_path / "none")]
    found, missing = agent.query_memory(asked, backend, "FILE")
    assert (found["size"], found.keys(), missing) == ("8192", {"size", "mode", "mtime"}, None)


def test_a_descriptor_that_is_used_again_reaches_its_new_file(agent, tmp_path):
    for name in ("old", "new"):
        with open(tmp_path / name, "wb") as file:
            fd = os.dup2(file.fileno(), 700)
        agent.register_memory([(0, 0, fd, name)], "FILE")
        os.close(fd)
    finish(agent, request(agent, "WRITE", agent.pages[:1], [(PAGE, PAGE, fd)]))
    assert [(tmp_path / name).stat().st_size for name in ("old", "new")] == [0, 2 * PAGE]


def test_mistakes_raise_what_nixl_raises(agent, tmp_path):
    path = tmp_path / "kv"
    path.write_bytes(bytes(PAGE + 1))
    for second in [(2, f"ro:{tmp_path}/none"), (1, f"ro:{path}")]:
        with pytest.raises(nixl.nixlBackendError):
            agent.register_memory([(0, PAGE, 1, f"ro:{path}"), (0, PAGE, *second)], "FILE")
        assert descriptors(tmp_path) == 0

    agent.register_memory([(0, 2 * PAGE, 1, f"ro:{path}")], "FILE")
    page = agent.pages[:1]
    with pytest.raises(nixl.nixlNotFoundError, match="not registered"):
        request(agent, "READ", page, [(PAGE + 1, PAGE, 1)])
    with pytest.raises(nixl.nixlBackendError, match="too short"):
        finish(agent, request(agent, "READ", page, [(PAGE, PAGE, 1)]))
    with pytest.raises(nixl.nixlBackendError, match="no notification"):
        finish(agent, request(agent, "READ", page, [(0, PAGE, 1)], b"done"))
    with pytest.raises(nixl.nixlInvalidParamError, match="read-only"):
        finish(agent, request(agent, "WRITE", page, [(0, PAGE, 1)]))
    with pytest.raises(nixl.nixlNotFoundError, match="their own agent"):
        agent.prep_xfer_dlist("", [(0, PAGE, 1)], "FILE")
