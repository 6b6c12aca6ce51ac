"""Writes into a second process's GPU memory, on the HIP library given, and prints what worked."""

import ctypes
import multiprocessing
import os
import sys
from ctypes import byref, c_size_t, c_void_p

import numpy as np

import ferrywire
from ferrywire.compat import mooncake, mori, nixl

SIZE = 1 << 20
ROCM, ANY_DIRECTION = 10, 4


class Buffer:
    def __init__(self, data):
        self.hip, pointer = ctypes.CDLL(sys.argv[1]), c_void_p()
        assert self.hip.hipMalloc(byref(pointer), c_size_t(SIZE)) == 0
        self.address = pointer.value
        assert self.hip.hipMemcpy(pointer, data, c_size_t(SIZE), ANY_DIRECTION) == 0

    def take(self):
        """The contents, which are then wiped."""
        copy, size = ctypes.create_string_buffer(SIZE), c_size_t(SIZE)
        assert self.hip.hipMemcpy(copy, c_void_p(self.address), size, ANY_DIRECTION) == 0
        assert self.hip.hipMemcpy(c_void_p(self.address), bytes(SIZE), size, ANY_DIRECTION) == 0
        return copy.raw


class Interface:
    def __init__(self, address):
        fields = {"data": (address, False), "shape": (4, SIZE // 8), "typestr": "<f2", "version": 3}
        self.__cuda_array_interface__ = fields


class Tensor:
    """NumPy's capsule for an array that it never reads, with the device type changed."""

    def __init__(self, address):
        self.__array_interface__ = Interface(address).__cuda_array_interface__

    def __dlpack__(self):
        capsule, contents = np.asarray(self).__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        contents.restype, contents.argtypes = c_void_p, [ctypes.py_object, ctypes.c_char_p]
        ctypes.c_int.from_address(contents(capsule, b"dltensor") + 8).value = ROCM
        return capsule


class FrontEnds:
    def __init__(self, name, data):
        self.buffer = Buffer(data)
        address = self.buffer.address
        self.engine = ferrywire.Engine()
        self.regions = [
            self.engine.register(Tensor(address), name="dlpack"),
            self.engine.register(Interface(address), name="interface"),
        ]
        self.mooncake = mooncake.TransferEngine()
        assert self.mooncake.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0
        assert self.mooncake.register_memory(address, SIZE) == 0
        self.nixl = nixl.nixl_agent(name)
        self.descs = self.nixl.register_memory([(address, SIZE, 0, "")], "VRAM").trim()
        self.mori = mori.IOEngine(name, mori.IOEngineConfig("127.0.0.1"))
        self.mori.create_backend(mori.BackendType.RDMA)
        self.memory = self.mori.register_memory(address, SIZE, 0, mori.MemoryLocationType.GPU)


def serve(link):
    own = FrontEnds("target", bytes(SIZE))
    link.send((own.engine.address, own.mooncake.get_rpc_port(), own.buffer.address))
    link.send((own.nixl.get_agent_metadata(), own.descs, own.mori.get_engine_desc(), own.memory))
    while link.recv():
        link.send(own.buffer.take())


def main():
    host = np.zeros(SIZE, np.uint8)
    try:
        ferrywire.Engine().register(Tensor(host.ctypes.data))
    except ferrywire.Unsupported:
        print("refused")

    link, far_end = multiprocessing.Pipe()
    target = multiprocessing.get_context("spawn").Process(target=serve, args=(far_end,))
    target.start()
    far_end.close()
    data = os.urandom(SIZE)
    own = FrontEnds("initiator", data)
    (address, port, base), (metadata, descs, engine_desc, memory) = link.recv(), link.recv()

    def report(route):
        link.send(True)
        print(route if link.recv() == data else "wrong")

    peer = own.engine.connect(address)
    for region in own.regions:
        peer.write(region, 0, peer.region(region.name), 0, region.nbytes).wait()
        report(region.name)
    assert (
        own.mooncake.transfer_sync_write(f"127.0.0.1:{port}", own.buffer.address, base, SIZE) == 0
    )
    report("mooncake")
    handle = own.nixl.initialize_xfer(
        "WRITE", own.descs, descs, own.nixl.add_remote_agent(metadata)
    )
    state = own.nixl.transfer(handle)
    while state == "PROC":
        state = own.nixl.check_xfer_state(handle)
    report("nixl")
    own.mori.register_remote_engine(engine_desc)
    own.mori.write(own.memory, 0, memory, 0, SIZE, 1).Wait()
    report("mori")
    link.send(False)
    target.join()


if __name__ == "__main__":
    main()
