"""Nothing frees or moves memory while it is registered."""

import array
import copy
import ctypes
import mmap
import os
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest


@pytest.fixture(scope="module")
def torch():
    pytest.importorskip("torch.multiprocessing")
    return pytest.importorskip("torch")


def send_by(strategy):
    def send(tensor):
        import torch.multiprocessing

        torch.multiprocessing.set_sharing_strategy(strategy)
        try:
            pickle.loads(ForkingPickler.dumps(tensor))
        finally:
            torch.multiprocessing.set_sharing_strategy("file_descriptor")

    return send


MOVES = {
    "share_memory_": lambda tensor: tensor.share_memory_(),
    "share a view": lambda tensor: tensor[1:].share_memory_(),
    "share the storage": lambda tensor: tensor.untyped_storage().share_memory_(),
    "send": send_by("file_descriptor"),
    "resize a view": lambda tensor: tensor.detach().resize_(1 << 20),
    "resize the storage": lambda tensor: tensor.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_tensor_cannot_move_until_its_last_registration_closes(engine, torch, move):
    tensor = torch.arange(1024.0)
    address = tensor.data_ptr()
    for region in [engine.register(tensor[8:]), engine.register_pages(tensor)]:
        with pytest.raises(RuntimeError, match="registered|resiz"):
            MOVES[move](tensor)
        region.close()
    assert tensor.data_ptr() == address and tensor.equal(torch.arange(1024.0))
    MOVES[move](tensor)
    assert tensor.untyped_storage().data_ptr() != address


def test_a_tensor_cannot_move_under_a_view_from_numpy(engine, torch):
    tensor = torch.zeros(1024)
    for view in (tensor.numpy()[4:], memoryview(tensor.numpy())):
        with engine.register(view), pytest.raises(RuntimeError, match="registered"):
            tensor.share_memory_()
    tensor.share_memory_()


def test_close_does_not_let_a_tensor_move_under_numpy(engine, torch):
    tensor = torch.zeros(1024)
    with engine.register(tensor):
        view = tensor.numpy()
    with pytest.raises(RuntimeError, match="resiz"):
        tensor.untyped_storage().resize_(0)
    assert not view.any()


def test_a_shared_tensor_may_be_sent_but_not_shared_in_another_way(engine, torch):
    tensor = torch.zeros(1024).share_memory_()
    with engine.register(tensor):
        send_by("file_descriptor")(tensor)
        with pytest.raises(RuntimeError, match="registered"):
            send_by("file_system")(tensor)


@pytest.mark.parametrize("how", ["set_", "data", "swap_tensors", "past the guard"])
def test_the_memory_that_a_tensor_leaves_stays_alive(pair, torch, how):
    # Large enough to be unmapped when it is freed.
    tensor = torch.full([64 << 20], 7, dtype=torch.uint8)
    remote = pair.peer.region(pair.far.register(tensor).name)
    other = torch.zeros(1, dtype=torch.uint8)
    if how == "set_":
        tensor.set_(other)
    elif how == "data":
        tensor.data = other
    elif how == "swap_tensors":
        torch.utils.swap_tensors(tensor, other)
    else:
        torch.UntypedStorage._share_fd_cpu_(tensor.untyped_storage())
    del tensor, other
    pair.peer.read(pair.local, 0, remote, 63 << 20, 8).wait()
    assert pair.source[:8].tolist() == [7] * 8


def test_a_registered_tensor_can_be_copied_and_pickled(engine, torch):
    tensor = torch.arange(8.0)
    with engine.register(tensor):
        for twin in (copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor))):
            assert twin.share_memory_().equal(tensor)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_may_share_its_copy(engine, torch):
    tensor = torch.zeros(8)
    with engine.register(tensor):
        if (child := os.fork()) == 0:
            try:
                tensor.share_memory_()
            finally:
                os._exit(0 if tensor.is_shared() else 1)
        assert os.waitpid(child, 0)[1] == 0


OWNERS = {
    "bytearray": (lambda: bytearray(4096), lambda owner: owner.clear()),
    "array": (lambda: array.array("B", bytes(4096)), lambda owner: owner.extend(bytes(1 << 20))),
    "mmap resized": (lambda: mmap.mmap(-1, 4096), lambda owner: owner.resize(8192)),
    "mmap closed": (lambda: mmap.mmap(-1, 4096), lambda owner: owner.close()),
    "ctypes": (lambda: (ctypes.c_uint8 * 4096)(), lambda owner: ctypes.resize(owner, 1 << 20)),
    "NumPy": (lambda: np.zeros(4096, np.uint8), lambda owner: owner.resize(8192, refcheck=False)),
}
VIEWS = {
    "itself": lambda owner: owner,
    "memoryview": lambda owner: memoryview(owner)[8:],
    "frombuffer": lambda owner: np.frombuffer(owner, np.uint8)[8:],
    "ndarray": lambda owner: np.ndarray(4096, np.uint8, owner),
    "as_strided": lambda owner: np.lib.stride_tricks.as_strided(np.ndarray(4096, np.uint8, owner)),
    "ctypes": lambda owner: (ctypes.c_uint8 * 8 * 2).from_buffer(owner)[1],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", OWNERS)
def test_the_owner_of_a_view_stays_put_until_close(engine, kind, view):
    make, move = OWNERS[kind]
    owner = make()
    for region in [engine.register(VIEWS[view](owner)) for _ in range(2)]:
        with pytest.raises((BufferError, ValueError)):
            move(owner)
        region.close()
    move(owner)
