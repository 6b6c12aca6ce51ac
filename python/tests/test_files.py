"""Files as regions."""

import asyncio
import errno
import os

import numpy as np
import pytest
from support import pattern

import ferrywire

PAGE = 4096


@pytest.mark.parametrize("direct", [False, True])
def test_pages_are_stored_and_loaded(engine, tmp_path, direct):
    source, back = pattern(4 * PAGE), np.zeros(4 * PAGE, np.uint8)
    memory, target = (engine.register(array, shared=False) for array in (source, back))
    path, options = tmp_path / "kv", {"create": True, "direct": direct, "sync": True}
    with engine.register_file(path, nbytes=1 << 40, **options) as file:
        assert (file.alignment > 1) == direct and path.stat().st_size == 0
        engine.store(memory, [0, 3 * PAGE], file, np.array([PAGE, 0]), PAGE).wait()
        assert path.read_bytes() == source[3 * PAGE :].tobytes() + source[:PAGE].tobytes()

        async def load():
            await engine.load(target, 0, file, PAGE, PAGE)

        asyncio.run(load())
    assert (back[:PAGE] == source[:PAGE]).all() and not back[PAGE:].any()
    assert path.stat().st_mode & 0o077 == 0


def test_a_peer_reads_and_writes_an_open_file_that_its_owner_has_closed_since(pair, tmp_path):
    path = tmp_path / "kv"
    path.write_bytes(b"0123456789")
    with path.open("r+b") as file:
        pair.far.register_file(file, name="kv")
    remote = pair.peer.region("kv")
    pair.peer.write(pair.local, 0, remote, 2, 3, notify=b"stored").wait()
    assert pair.far.notification().data == b"stored"
    assert path.read_bytes() == b"01" + pair.source[:3].tobytes() + b"56789"
    pair.peer.read(pair.local, 0, remote, 5, 5).wait()
    assert (pair.source[:5].tobytes(), remote.nbytes, remote.alignment) == (b"56789", 10, 1)


def test_bad_files_are_explained(engine, tmp_path):
    path = tmp_path / "kv"
    with pytest.raises(ferrywire.Error, match=r"cannot open .*kv") as missing:
        engine.register_file(os.fsencode(path))
    assert missing.value.errno == errno.ENOENT
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="neither a regular file"):
        engine.register_file(tmp_path / "pipe", writable=False)
    with pytest.raises(ValueError, match="are for a path"):
        engine.register_file(0, direct=True)
    with pytest.raises(ValueError, match="no file descriptor"):
        engine.register_file(-1)
    with pytest.raises(TypeError, match="not float"):
        engine.register_file(1.5)

    path.write_bytes(b"short")
    memory = engine.register(bytearray(8), shared=False)
    file = engine.register_file(str(path), nbytes=8, name="kv", writable=False)
    with pytest.raises(ValueError, match="read-only"):
        engine.store(memory, 0, file, 0, 4)
    with pytest.raises(ferrywire.Error, match="too short: it has 5 bytes"):
        engine.load(memory, 0, file, 0, 8).wait()
