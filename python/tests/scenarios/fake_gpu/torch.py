"""As much of PyTorch as ferrywire and its GPU checks use, on the stand-in driver."""

import contextlib
import copy
import sys
import threading
from types import SimpleNamespace

import stand_in

strided, uint8, float8_e4m3fn = "torch.strided", "torch.uint8", "torch.float8_e4m3fn"
_current_streams = {}
_kernels = []


class device:
    def __init__(self, text):
        self._text, self.type = text, text.partition(":")[0]

    def __str__(self):
        return self._text


class Tensor:
    """A row of bytes."""

    layout, dtype, is_meta = strided, uint8, False

    def __init__(self, address, nbytes, gpu, owner=None):
        self.address, self.nbytes, self.gpu, self._owner = address, nbytes, gpu, owner
        self.device = device(f"cuda:{gpu}")

    def is_neg(self):
        return False

    def untyped_storage(self):
        return None

    def detach(self):
        return self

    def view(self, dtype):
        view = copy.copy(self)
        view.dtype = dtype
        return view

    def fill_(self, byte):
        stream = _C._cuda_getCurrentRawStream(self.gpu)
        stand_in.queue_fill(stream, self.address, byte, self.nbytes, self.gpu)()

    def cpu(self):
        return SimpleNamespace(numpy=lambda: stand_in.read(self.address, self.nbytes))

    def __dlpack__(self, stream=None):
        if self.dtype == float8_e4m3fn:
            raise RuntimeError("float8 types are not supported by dlpack")
        assert stream == -1, "the export would make a stream wait"
        return stand_in.to_capsule(self.address, self.nbytes, self.gpu)


def empty(nbytes, dtype=uint8, device="cuda"):
    gpu = int(device.partition(":")[2] or 0)
    return Tensor(stand_in.allocate(nbytes, gpu), nbytes, gpu).view(dtype)


def from_dlpack(array):
    capsule = array.__dlpack__(stream=0 if stand_in.IS_AMD else 1)
    address, nbytes, (kind, gpu) = stand_in.from_capsule(capsule)
    assert (kind, gpu) == array.__dlpack_device__() and kind == stand_in.DLPACK_DEVICE
    return Tensor(address, nbytes, gpu, capsule)


class _Stream:
    """Of a release from before `__cuda_stream__`."""

    def __init__(self, gpu=0, handle=None):
        self.gpu = gpu
        self.cuda_stream = stand_in.create_stream(gpu) if handle is None else handle

    def query(self):
        return not any(kernel.is_alive() for kernel in _kernels)


@contextlib.contextmanager
def _use_stream(stream):
    _current_streams[stream.gpu] = stream.cuda_stream
    yield
    del _current_streams[stream.gpu]


def _sleep(cycles):
    release = stand_in.queue_fill(_C._cuda_getCurrentRawStream(0), stand_in.allocate(1), 0, 1)
    _kernels.append(threading.Timer(cycles / 1e9, release))
    _kernels[-1].start()


_C = SimpleNamespace(_cuda_getCurrentRawStream=lambda gpu: _current_streams.get(gpu, 0))
cuda = sys.modules["torch.cuda"] = SimpleNamespace(
    Stream=_Stream,
    _sleep=_sleep,
    current_device=lambda: 0,
    default_stream=lambda: _Stream(handle=0),
    device_of=contextlib.nullcontext,
    is_available=lambda: True,
    is_initialized=lambda: True,
    stream=_use_stream,
    synchronize=lambda: [kernel.join() for kernel in _kernels],
)
