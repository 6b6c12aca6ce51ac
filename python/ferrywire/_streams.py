"""The streams of GPU frameworks, as the driver's handles. No framework is imported here."""

from __future__ import annotations

import operator
import sys
from _weakref import ref

from ._pinning import is_instance

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    # Gives the current stream on the GPU with a given number.
    CurrentStream = Callable[[int], int]

_DEFAULT = 0


def handle_of(stream: Any) -> int:
    """The handle for a `stream=` argument."""
    if hasattr(stream, "__cuda_stream__"):
        # An early draft of the protocol had an attribute in place of the method.
        described = stream.__cuda_stream__
        version, handle = described() if callable(described) else described
        if version != 0:
            raise TypeError(f"version {version} of __cuda_stream__ is not supported")
    elif is_instance(stream, "torch.cuda", "Stream"):
        handle = stream.cuda_stream
    elif is_instance(stream, "torch", "Stream") and stream.device.type == "cuda":
        # What `torch.accelerator` gives.
        fields = {it: getattr(stream, it) for it in ("stream_id", "device_index", "device_type")}
        handle = sys.modules["torch"].cuda.Stream(**fields).cuda_stream
    elif any(is_instance(stream, "cupy.cuda", it) for it in ("Stream", "ExternalStream")):
        handle = stream.ptr
    elif hasattr(stream, "__index__") and stream is not True:
        handle = stream
    else:
        kind = type(stream).__name__
        raise TypeError(f"stream is a GPU stream, its handle, or False for no order, not {kind}")
    handle = operator.index(handle)
    if not 0 <= handle < 1 << 64:
        raise ValueError(f"{handle} is no stream's handle; for no order, pass stream=False")
    return handle


def of_array(array: object, hold: object) -> CurrentStream:
    """How to find the stream that works on `array`, for as long as `hold` keeps that alive."""
    if is_instance(array, "torch", "Tensor"):
        return _of_torch
    if is_instance(array, "cupy", "ndarray"):
        return _of_cupy
    # A closed region keeps this function, and must let go of the array.
    weak_hold: Any = ref(hold)

    def of_interface(gpu: int) -> int:
        interface = getattr(getattr(weak_hold(), "array", None), "__cuda_array_interface__", {})
        return interface.get("stream") or _DEFAULT

    return of_interface


def of_any_framework(gpu: int) -> int | tuple[int, int]:
    """For allocated memory, which every framework in use may view."""
    has_cupy = "cupy.cuda" in sys.modules
    if is_torch_on_gpu():
        return (_of_torch(gpu), _of_cupy(gpu)) if has_cupy else _of_torch(gpu)
    return _of_cupy(gpu) if has_cupy else _DEFAULT


def is_torch_on_gpu() -> bool:
    """Asking PyTorch for a stream or a device before this holds would start its driver."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda is not None and bool(cuda.is_initialized())


def _of_torch(gpu: int) -> int:
    torch = sys.modules["torch"]
    try:
        # It has this name on ROCm too, and makes no `Stream` object.
        return int(torch._C._cuda_getCurrentRawStream(gpu))
    except AttributeError:
        return int(torch.cuda.current_stream(gpu).cuda_stream)


def _of_cupy(gpu: int) -> int:
    return int(sys.modules["cupy.cuda"].get_current_stream(gpu).ptr)
