"""The few calls to CUDA's driver that the benchmarks make, on its first GPU."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

MIB = 1 << 20
# What PyTorch's expandable segments map at a time.
MAPPING_BYTES = 20 * MIB
CAPTURE_RELAXED = 2
DEFAULT_STREAM = c_void_p()
NO_FLAGS = c_uint64(0)
# CUmemAllocationProp: pinned, with no handle type, on device 0. The rest is zero.
ON_FIRST_GPU = (c_int * 8)(1, 0, 1, 0)
# CUmemAccessDesc: device 0 may read and write.
READ_WRITE = (c_int * 3)(1, 0, 3)


class Driver:
    """Each call returns once the GPU has done it. Use it on the thread that made it."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        context = c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self._call("cuCtxSetCurrent", context)
        # The stand-in driver refuses to wait in any other mode.
        self._call("cuThreadExchangeStreamCaptureMode", byref(c_int(CAPTURE_RELAXED)))

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            words = c_char_p()
            self._library.cuGetErrorString(status, byref(words))
            raise RuntimeError(f"{name} gave {status}: {(words.value or b'').decode()}")

    def _finish(self) -> None:
        self._call("cuStreamSynchronize", DEFAULT_STREAM)

    def name(self) -> str:
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), 0)
        return name.value.decode()

    def allocate(self, nbytes: int) -> int:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(nbytes))
        return address.value

    def allocate_pinned(self, nbytes: int) -> int:
        address = c_uint64()
        self._call("cuMemHostAlloc", byref(address), c_size_t(nbytes), 0)
        return address.value

    def allocate_virtual(self, nbytes: int) -> int:
        """Adjacent mappings, as PyTorch's `expandable_segments` makes them."""
        offsets, address = range(0, nbytes, MAPPING_BYTES), c_uint64()
        size, anywhere = c_size_t(len(offsets) * MAPPING_BYTES), c_uint64(0)
        self._call("cuMemAddressReserve", byref(address), size, c_size_t(0), anywhere, NO_FLAGS)
        for offset in offsets:
            self._map(address.value + offset)
        return address.value

    def remap(self, address: int) -> None:
        """Puts new memory in place of one mapping, as vLLM's sleeping and waking does."""
        self._call("cuMemUnmap", c_uint64(address), c_size_t(MAPPING_BYTES))
        self._map(address)

    def _map(self, address: int) -> None:
        handle, at, size = c_uint64(), c_uint64(address), c_size_t(MAPPING_BYTES)
        self._call("cuMemCreate", byref(handle), size, ON_FIRST_GPU, NO_FLAGS)
        self._call("cuMemMap", at, size, c_size_t(0), handle, NO_FLAGS)
        self._call("cuMemRelease", handle)
        self._call("cuMemSetAccess", at, size, READ_WRITE, c_size_t(1))

    def copy(self, to: int, source: int, nbytes: int) -> None:
        self._call("cuMemcpy", c_uint64(to), c_uint64(source), c_size_t(nbytes))
        # A copy within the GPU may still be running.
        self._finish()

    def fill(self, to: int, byte: int, nbytes: int) -> None:
        self._call("cuMemsetD8Async", c_uint64(to), c_ubyte(byte), c_size_t(nbytes), DEFAULT_STREAM)
        self._finish()

    def upload(self, to: int, data: Bytes) -> None:
        self.copy(to, data.ctypes.data, data.nbytes)

    def download(self, source: int, nbytes: int) -> Bytes:
        data = np.empty(nbytes, np.uint8)
        self.copy(data.ctypes.data, source, nbytes)
        return data


class DeviceArray:
    """GPU memory as ferrywire registers it."""

    def __init__(self, address: int, *shape: int) -> None:
        fields = {"version": 3, "data": (address, False), "shape": shape, "typestr": "|u1"}
        self.__cuda_array_interface__ = fields
