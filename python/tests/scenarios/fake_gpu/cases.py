"""Cases that each need a process of their own with a stand-in driver: `cases.py NAME`."""

import contextlib
import faulthandler
import gc
import multiprocessing
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import stand_in
import torch
from stand_in import Interface

import ferrywire
from ferrywire.compat import mooncake, mori, nixl

SIZE = 4096
MAPPING = 2 << 20
# Long enough for a transfer that ignores its stream to end.
OVERTAKING_SECONDS = 0.1
PER_THREAD = 2


class Pair:
    """A connection to an engine with a region and a cache in host memory."""

    def __init__(self):
        self.near, self.far = ferrywire.Engine(), ferrywire.Engine()
        self.target = np.zeros(SIZE, np.uint8)
        self.owned = self.far.register(self.target, name="target")
        self.far.register_pages(self.target, name="cache")
        self.peer = self.near.connect(self.far.address)
        self.remote = self.peer.region("target")

    def write(self, local, **options):
        return self.peer.write(local, 0, self.remote, 0, SIZE, **options)

    def assert_follows(self, stream, address, start, gpu=0):
        """The write that `start` makes carries what the stream's pending work stores."""
        byte = int(self.target[0]) + 1
        release = stand_in.queue_fill(stream, address, byte, SIZE, gpu)
        transfer = start()
        with pytest.raises(ferrywire.Timeout):
            transfer.wait(OVERTAKING_SECONDS)
        release()
        transfer.wait()
        assert (self.target == byte).all()


@contextlib.contextmanager
def slow_fill(stream, address, byte, gpu=0):
    """A Python thread ends it, so a call that waits for it with the GIL never returns."""
    timer = threading.Timer(
        OVERTAKING_SECONDS, stand_in.queue_fill(stream, address, byte, SIZE, gpu)
    )
    timer.start()
    yield
    timer.join()


def a_tensor_follows_the_current_stream_of_its_gpu():
    pair, tensor, side = Pair(), torch.empty(SIZE, device="cuda:1"), torch.cuda.Stream(1)
    pair.near.register(tensor, name="source")
    [local] = pair.near.regions()
    cache, theirs = pair.near.register_pages(tensor, shared=False), pair.peer.pages("cache")
    for start in (
        lambda: pair.write(local),
        lambda: pair.peer.write_pages(cache, range(SIZE), theirs, range(SIZE)),
    ):
        pair.assert_follows(0, tensor.address, start, gpu=1)
        with torch.cuda.stream(side):
            pair.assert_follows(side.cuda_stream, tensor.address, start, gpu=1)


def reads_and_messages_follow_the_stream():
    pair, tensor, side = Pair(), torch.empty(SIZE), stand_in.create_stream()
    peer, [back] = pair.peer, pair.far.peers()
    local, cache = (
        it(tensor, shared=False) for it in (pair.near.register, pair.near.register_pages)
    )
    pair.target[:] = 9
    back.send(1, pair.target)
    for start in (
        lambda: peer.read(local, 0, pair.remote, 0, SIZE, stream=side),
        lambda: peer.read_pages(cache, range(SIZE), peer.pages("cache"), range(SIZE), stream=side),
        lambda: peer.receive(1, local, stream=side),
    ):
        with slow_fill(side, tensor.address, 1):
            start().wait()
        assert (tensor.cpu().numpy() == 9).all()
    with slow_fill(side, tensor.address, 2):
        peer.send(2, local, stream=side)
    back.receive(2, pair.owned).wait()
    assert (pair.target == 2).all()


def a_cache_on_two_gpus_follows_both_streams():
    pair, target = Pair(), np.zeros((2, SIZE), np.uint8)
    layers = [torch.empty(SIZE, device=f"cuda:{gpu}") for gpu in (0, 1)]
    pair.far.register_pages(list(target), name="two")
    cache, side = pair.near.register_pages(layers, shared=False), torch.cuda.Stream(1)
    with torch.cuda.stream(side), slow_fill(side.cuda_stream, layers[1].address, 5, gpu=1):
        pair.peer.write_pages(cache, range(SIZE), pair.peer.pages("two"), range(SIZE)).wait()
    assert (target[1] == 5).all()


def a_stream_may_be_named_or_refused():
    pair, tensor, side = Pair(), torch.empty(SIZE), torch.cuda.Stream()
    local, handle = pair.near.register(tensor, shared=False), side.cuda_stream
    for stream in (side, handle, SimpleNamespace(__cuda_stream__=lambda: (0, handle))):
        pair.assert_follows(handle, tensor.address, lambda it=stream: pair.write(local, stream=it))
    release = stand_in.queue_fill(0, tensor.address, 99, SIZE)
    pair.write(local, stream=False).wait()
    release()
    assert (pair.target == 3).all()
    for wrong, error in ((True, TypeError), ("0", TypeError), (-1, ValueError)):
        with pytest.raises(error, match="stream"):
            pair.write(local, stream=wrong)


def other_arrays_follow_their_own_streams():
    pair, address, side = Pair(), stand_in.allocate(SIZE), stand_in.create_stream()
    array = Interface(address, SIZE)
    local = pair.near.register(array, shared=False)
    pair.assert_follows(0, address, lambda: pair.write(local))
    array.__cuda_array_interface__["stream"] = side
    pair.assert_follows(side, address, lambda: pair.write(local))
    local.close()
    array = weakref.ref(array)
    gc.collect()
    assert array() is None

    class Foreign:
        def __dlpack__(self, *, stream=-1, **options):
            self.stream = stream
            return stand_in.to_capsule(address, SIZE)

    class CupyArray(Foreign):
        pass

    class CupyStream:
        ptr = side

    sys.modules["cupy"] = SimpleNamespace(ndarray=CupyArray)
    sys.modules["cupy.cuda"] = SimpleNamespace(
        Stream=CupyStream, get_current_stream=lambda gpu: CupyStream()
    )
    for array, followed, asked in ((Foreign(), 0, None), (CupyArray(), side, -1)):
        region = pair.near.register(array, shared=False)
        assert array.stream == asked
        pair.assert_follows(followed, address, lambda it=region: pair.write(it))
        pair.assert_follows(side, address, lambda it=region: pair.write(it, stream=CupyStream()))


def allocated_memory_is_viewed_and_ordered():
    pair, side = Pair(), torch.cuda.Stream(1)
    torch.cuda.current_device = lambda: 2
    for device, gpu in (("cuda", 2), (0, 0), (torch.device("cuda:2"), 2), ("cuda:1", 1)):
        region = pair.near.allocate(SIZE, device=device, shared=False)
        view = torch.from_dlpack(region)
        assert (view.gpu, view.nbytes, view.cpu().numpy().any()) == (gpu, SIZE, False)
    interface = region.__cuda_array_interface__
    assert (interface["data"], interface["shape"]) == ((view.address, False), (SIZE,))
    with pytest.raises(BufferError, match="GPU"):
        memoryview(region)
    with pytest.raises(BufferError):
        region.__dlpack__(dl_device=(1, 0))
    with pytest.raises(ferrywire.Error, match="no GPU 3"):
        pair.near.allocate(SIZE, device=3)
    with torch.cuda.stream(side):
        pair.assert_follows(side.cuda_stream, view.address, lambda: pair.write(region), gpu=1)
        torch.cuda.is_initialized = lambda: False
        pair.assert_follows(0, view.address, lambda: pair.write(region), gpu=1)
    region.close()
    region = None
    assert (view.cpu().numpy() == 2).all()


def allocated_memory_follows_each_framework():
    pair, side = Pair(), stand_in.create_stream()
    region = pair.near.allocate(SIZE, device=0, shared=False)
    address, stream = torch.from_dlpack(region).address, SimpleNamespace(ptr=side)
    sys.modules["cupy.cuda"] = SimpleNamespace(get_current_stream=lambda gpu: stream)
    pair.assert_follows(0, address, lambda: pair.write(region))
    with slow_fill(side, address, 7):
        pair.write(region).wait()
    assert (pair.target == 7).all()


def fp8_keeps_its_dtype():
    pair, tensor = Pair(), torch.empty(SIZE, dtype=torch.float8_e4m3fn)
    cache = pair.near.register_pages(tensor, shared=False)
    with pytest.raises(ValueError, match="float8_e4m3fn"):
        pair.peer.write_pages(cache, [0], pair.peer.pages("cache"), [0])


def other_threads_run_while_the_gpu_is_busy():
    pair, tensor = Pair(), torch.empty(SIZE)
    local, [back] = pair.near.register(tensor, shared=False), pair.far.peers()
    back.send(1, b"early").wait()
    for call in (
        lambda: pair.peer.send(2, local, 0, 8, stream=False).wait(),
        lambda: pair.peer.receive(1, local, stream=False).wait(),
        lambda: pair.peer.write(local, 0, pair.remote, 0, 8, notify=b"", stream=False).wait(),
        lambda: local.load(0),
        lambda: pair.near.allocate(SIZE, device=0, shared=False),
    ):
        stand_in.library.test_gpu_spin(True)
        timer = threading.Timer(OVERTAKING_SECONDS, stand_in.library.test_gpu_spin, [False])
        timer.start()
        call()
        timer.join()


class DropIns:
    """Each drop-in, with the same memory registered. A write gives whether it succeeded."""

    def __init__(self, name, address, nbytes, protocol="rdma"):
        self.address = address
        self.mooncake = mooncake.TransferEngine()
        assert self.mooncake.initialize("127.0.0.1", "P2PHANDSHAKE", protocol, "") == 0
        assert self.mooncake.register_memory(address, nbytes) == 0
        self.nixl = nixl.nixl_agent(name)
        self.nixl.register_memory([(address, nbytes, 0, "")], "VRAM")
        self.mori = mori.IOEngine(name, mori.IOEngineConfig("127.0.0.1"))
        self.mori.create_backend(mori.BackendType.RDMA)
        self.memory = self.mori.register_memory(address, nbytes, 0, mori.MemoryLocationType.GPU)

    def by_mooncake(self, other):
        session = f"127.0.0.1:{other.mooncake.get_rpc_port()}"
        return self.mooncake.transfer_sync_write(session, self.address, other.address, SIZE) == 0

    def by_nixl(self, other):
        descs = [self.nixl.get_xfer_descs([(it.address, SIZE, 0)], "VRAM") for it in (self, other)]
        name = self.nixl.add_remote_agent(other.nixl.get_agent_metadata())
        handle = self.nixl.initialize_xfer("WRITE", *descs, name)
        try:
            state = self.nixl.transfer(handle)
            while state == "PROC":
                state = self.nixl.check_xfer_state(handle)
        except nixl.nixlInvalidParamError:
            return False
        return True

    def by_mori(self, other):
        self.mori.register_remote_engine(other.mori.get_engine_desc())
        status = self.mori.write(self.memory, 0, other.memory, 0, SIZE, 1)
        return status.WaitFor() is mori.StatusCode.SUCCESS


def drop_ins_follow_the_streams_that_their_originals_do():
    source, far = stand_in.allocate(SIZE), DropIns("far", stand_in.allocate(SIZE), SIZE)
    has_nic, has_none = __file__, "/no/such/folder/*"
    cases = [("nvlink", has_nic, PER_THREAD), ("tcp", has_nic, 0), ("rdma", has_none, 0)]
    for byte, (protocol, mooncake._start._RDMA_DEVICES, stream) in enumerate(cases, 1):
        # Its first transfer is queued until another thread has dialled.
        near = DropIns(protocol, source, SIZE, protocol)
        with slow_fill(stream, source, byte):
            assert near.by_mooncake(far)
        assert (stand_in.read(far.address, SIZE) == byte).all()
    mooncake._start._RDMA_DEVICES = has_nic
    near = DropIns("near", source, SIZE)
    releases = [stand_in.queue_fill(stream, source, 9, SIZE) for stream in (0, PER_THREAD)]
    assert near.by_mooncake(far) and near.by_nixl(far) and near.by_mori(far)
    for release in releases:
        release()


def mooncake_batches_and_stream_calls_follow_their_streams():
    source, far = stand_in.allocate(SIZE), DropIns("far", stand_in.allocate(SIZE), SIZE)
    near = DropIns("near", source, SIZE, "tcp")
    engine, session = near.mooncake, f"127.0.0.1:{far.mooncake.get_rpc_port()}"
    assert near.by_mooncake(far)
    release = stand_in.queue_fill(PER_THREAD, source, 1, SIZE)
    batch = engine.transfer_submit_write(session, source, far.address, SIZE)
    time.sleep(OVERTAKING_SECONDS)
    assert engine.transfer_check_status(batch) == 0
    release()
    assert engine.get_batch_transfer_status([batch]) == 0
    assert (stand_in.read(far.address, SIZE) == 1).all()

    stream = stand_in.create_stream()
    with slow_fill(stream, source, 2):
        engine.transfer_write_on_cuda(session, source, far.address, SIZE, stream)
    assert (stand_in.read(far.address, SIZE) == 2).all()

    # A default stream's handle names no GPU, and this thread has not selected the buffer's.
    mooncake._start._RDMA_DEVICES = __file__
    other = stand_in.allocate(SIZE, gpu=1)
    over_rdma = DropIns("over RDMA", other, SIZE)
    assert over_rdma.by_mooncake(far)
    stand_in.select(0)
    with slow_fill(0, other, 3, gpu=1):
        over_rdma.mooncake.transfer_write_on_cuda(session, other, far.address, SIZE)
    assert (stand_in.read(far.address, SIZE) == 3).all()

    assert engine.write_bytes_to_buffer(source, b"x", 1) < 0
    assert ("hip:0" if stand_in.IS_AMD else "cuda:0") in engine.get_local_topology()


def remapped_memory_fails_in_each_front_ends_own_way():
    source, far = stand_in.allocate_virtual(MAPPING), DropIns("far", stand_in.allocate(SIZE), SIZE)
    connected, fresh = DropIns("connected", source, MAPPING), DropIns("fresh", source, MAPPING)
    pair = Pair()
    local = pair.near.register(Interface(source, MAPPING), shared=False)
    writes = (DropIns.by_mooncake, DropIns.by_nixl, DropIns.by_mori)
    assert all(write(connected, far) for write in writes)
    stand_in.remap(source, MAPPING)
    assert not any(write(near, far) for write in writes for near in (connected, fresh))
    with pytest.raises(ValueError, match="cannot be used"):
        pair.write(local).wait()


def own_then_deregister(link):
    own = DropIns("owner", stand_in.allocate(MAPPING), MAPPING)
    link.send((own.mori.get_engine_desc(), own.memory))
    link.recv()
    own.mori.deregister_memory(own.memory)
    link.send(None)
    link.recv()


def mori_unmaps_what_its_owner_deregisters():
    link, far_end = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    context.Process(target=own_then_deregister, args=(far_end,), daemon=True).start()
    near, (desc, memory) = DropIns("near", stand_in.allocate(SIZE), SIZE), link.recv()
    near.mori.register_remote_engine(desc)
    session = near.mori.create_session(near.memory, memory)
    assert session.write(0, 0, SIZE, 1).WaitFor() is mori.StatusCode.SUCCESS
    assert stand_in.library.test_gpu_count(stand_in.OPEN_IMPORTS) == 1
    link.send(None)
    link.recv()
    while stand_in.library.test_gpu_count(stand_in.OPEN_IMPORTS):
        time.sleep(0.002)


def strided(address, shape, strides=None, stream=None):
    array = Interface(address, 0, stream)
    array.__cuda_array_interface__ |= {"shape": shape, "strides": strides}
    return array


def shards_move_between_gpus_and_hosts_by_every_route():
    for transport in ("shm", "tcp"):
        near, far = (ferrywire.Engine(transports=[transport]) for _ in range(2))
        peer, matrix = near.connect(far.address), np.arange(SIZE).astype(np.uint8).reshape(-1, 16)
        matrix += np.arange(len(matrix), dtype=np.uint8)[:, None]
        host = near.register_tensors({"w": matrix}, shared=False)
        pool = far.allocate(SIZE, device=0, name="pool").__cuda_array_interface__["data"][0]
        for address in (stand_in.allocate(SIZE), pool):
            # Column-major there, and five columns of it here.
            owned = far.register_tensors({"w": strided(address, (256, 16), (1, 256))}, name="w")
            here, shards = stand_in.allocate(SIZE), {"w": ferrywire.Shard((256, 16), (0, 3))}
            local = near.register_tensors(
                {"w": strided(here, (256, 5))}, shared=False, shards=shards
            )
            remote, expected = peer.tensors("w"), matrix.copy()
            peer.write_tensors(host, remote).wait()
            peer.read_tensors(local, remote).wait()
            assert (stand_in.read(here, 256 * 5).reshape(256, 5) == matrix[:, 3:8]).all()
            stand_in.write(here, 1, SIZE)
            expected[:, 3:8] = 1
            peer.write_tensors(local, remote).wait()
            assert (stand_in.read(address, SIZE).reshape(16, 256).T == expected).all()
            owned.close()


def updates_and_tensors_follow_the_stream():
    pair, address, side = Pair(), stand_in.allocate(SIZE), stand_in.create_stream()
    pair.far.register_tensors({"w": pair.target}, name="weights")
    local = pair.near.register_tensors({"w": Interface(address, SIZE, side)}, shared=False)
    remote = pair.peer.tensors("weights")
    pair.assert_follows(side, address, lambda: pair.peer.write_tensors(local, remote))
    with slow_fill(side, address, 7):
        with local.update():
            write = pair.peer.write_tensors(local, remote, stream=False)
        assert write.wait() == 1 and (pair.target == 7).all()

    # A write that has its turn, and is held up, fails when an update stops waiting for it.
    release = stand_in.queue_fill(side, address, 8, SIZE)
    write = pair.peer.write_tensors(local, remote)
    with local.update(timeout=0):
        release()
    with pytest.raises(ferrywire.Closed, match="could not wait"):
        write.wait()


if __name__ == "__main__":
    faulthandler.dump_traceback_later(60, exit=True)
    globals()[sys.argv[1]]()
