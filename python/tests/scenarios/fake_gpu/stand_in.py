"""The application's side of the stand-in driver that `TEST_GPU_LIBRARY` names."""

import ctypes
import os
from ctypes import byref, c_size_t, c_void_p

import numpy as np

IS_AMD = "hip" in os.path.basename(os.environ["TEST_GPU_LIBRARY"])
DLPACK_DEVICE = 10 if IS_AMD else 2
OPEN_IMPORTS, ANY_DIRECTION = 3, 4

library = ctypes.CDLL(os.environ["TEST_GPU_LIBRARY"])
for hook in ("create_stream", "queue_write", "allocate_virtual"):
    getattr(library, f"test_gpu_{hook}").restype = c_void_p


def select(gpu):
    if IS_AMD:
        assert library.hipSetDevice(gpu) == 0
    else:
        context = c_void_p()
        assert library.cuInit(0) == library.cuDevicePrimaryCtxRetain(byref(context), gpu) == 0
        assert library.cuCtxSetCurrent(context) == 0


def allocate(nbytes, gpu=0):
    select(gpu)
    address, call = c_void_p(), library.hipMalloc if IS_AMD else library.cuMemAlloc_v2
    assert call(byref(address), c_size_t(nbytes)) == 0
    write(address.value, 0, nbytes)
    return address.value


def allocate_virtual(nbytes):
    return library.test_gpu_allocate_virtual(0, c_size_t(nbytes), c_size_t(1))


def remap(address, nbytes):
    library.test_gpu_remap(0, c_void_p(address), c_size_t(nbytes))


def _copy(to, source, nbytes):
    select(0)
    call = library.hipMemcpy if IS_AMD else library.cuMemcpy
    assert call(c_void_p(to), c_void_p(source), c_size_t(nbytes), ANY_DIRECTION) == 0


def write(address, byte, nbytes):
    data = np.full(nbytes, byte, np.uint8)
    _copy(address, data.ctypes.data, nbytes)


def read(address, nbytes):
    data = np.empty(nbytes, np.uint8)
    _copy(data.ctypes.data, address, nbytes)
    return data


def create_stream(gpu=0):
    return library.test_gpu_create_stream(gpu)


def queue_fill(stream, address, byte, nbytes, gpu=0):
    """Holds the stream up until the result is called."""
    data, size = bytes([byte]) * nbytes, c_size_t(nbytes)
    held = library.test_gpu_queue_write(gpu, c_void_p(stream), c_void_p(address), data, size)
    return lambda: library.test_gpu_release_write(c_void_p(held))


class Interface:
    """An array of no framework."""

    def __init__(self, address, nbytes, stream=None):
        fields = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
        self.__cuda_array_interface__ = fields | {"stream": stream}


def _tensor_in(capsule):
    contents = ctypes.pythonapi.PyCapsule_GetPointer
    contents.restype, contents.argtypes = c_void_p, [ctypes.py_object, ctypes.c_char_p]
    return contents(capsule, b"dltensor")


def to_capsule(address, nbytes, gpu=0):
    """NumPy's capsule for an array that it never reads, with the device changed."""
    array = Interface(address, nbytes)
    array.__array_interface__ = array.__cuda_array_interface__
    capsule = np.asarray(array).__dlpack__()
    (ctypes.c_int * 2).from_address(_tensor_in(capsule) + 8)[:] = DLPACK_DEVICE, gpu
    return capsule


def from_capsule(capsule):
    """The address, the length and the device of a row of bytes."""
    tensor = _tensor_in(capsule)
    nbytes = ctypes.c_int64.from_address(c_void_p.from_address(tensor + 24).value).value
    device = tuple((ctypes.c_int * 2).from_address(tensor + 8))
    return c_void_p.from_address(tensor).value, nbytes, device
