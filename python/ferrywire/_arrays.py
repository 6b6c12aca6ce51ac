"""What the buffer protocol and DLPack do not tell of NumPy's and PyTorch's arrays."""

from __future__ import annotations

import sys

from ._pinning import Hold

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
        source = array.detach() if array.device.type == "cpu" else _DeviceTensor(array.detach())
        return source, str(array.dtype).removeprefix("torch."), hold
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


class _DeviceTensor:
    """PyTorch exports a tensor only while its GPU is the current one."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        with sys.modules["torch"].cuda.device_of(self._tensor):
            return self._tensor.__dlpack__(**options)
