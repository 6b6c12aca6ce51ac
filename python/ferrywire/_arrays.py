"""What the buffer protocol and DLPack do not tell of NumPy's and PyTorch's arrays."""

from __future__ import annotations

import sys

from ._pinning import Hold, is_instance

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def prepare(array: Any) -> tuple[Any, str | None, Hold]:
    """Give the object whose memory to export, its dtype if the export hides it, and a hold."""
    numpy = sys.modules.get("numpy")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        if array.layout != torch.strided or array.is_meta or array.is_neg():
            raise ValueError("only a dense tensor whose memory holds its values can be registered")
        hold = Hold(array)
        source, dtype = array.detach(), str(array.dtype).removeprefix("torch.")
        if dtype.startswith(("float8", "float4")):
            # Some releases refuse to export these.
            source = source.view(torch.uint8)
        return (source if array.device.type == "cpu" else _DeviceTensor(source)), dtype, hold
    if is_instance(array, "cupy", "ndarray"):
        return _Unsynchronised(array), None, Hold(array)
    if numpy is not None and isinstance(array, numpy.ndarray):
        if array.dtype.hasobject:
            raise TypeError(f"an array of {array.dtype} holds pointers, and cannot be shared")
        hold = Hold(array)
        # The buffer protocol has no format for dates, bfloat16 or fp8.
        return numpy.asarray(array).view(f"V{array.itemsize}"), _dtype_name(array.dtype), hold
    return array, None, Hold(array)


def _dtype_name(dtype: Any) -> str:
    if dtype.names is not None:
        return str(dtype)
    return str(dtype.name) if dtype.isnative else f"byte-swapped {dtype.name}"


class _Unsynchronised:
    """Exports without touching a stream, as each transfer follows the framework's current one."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options | {"stream": -1})


class _DeviceTensor(_Unsynchronised):
    """PyTorch exports a tensor only while its GPU is the current one."""

    def __dlpack__(self, **options: Any) -> Any:
        with sys.modules["torch"].cuda.device_of(self._array):
            return super().__dlpack__(**options)
