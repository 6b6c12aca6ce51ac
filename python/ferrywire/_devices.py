"""The `device=` argument, in PyTorch's spelling. No framework is imported here."""

from __future__ import annotations

import operator
import sys

from ._pinning import is_instance
from ._streams import is_torch_on_gpu

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CHOICES = '"cpu", "cuda", "cuda:N", a torch.device or a GPU\'s number'


def gpu_of(device: Any) -> int | None:
    """The GPU's number, or `None` for host memory."""
    if isinstance(device, str) or is_instance(device, "torch", "device"):
        return _parse(str(device))
    if isinstance(device, bool) or not hasattr(device, "__index__"):
        raise TypeError(f"device is {_CHOICES}, not {type(device).__name__}")
    if not 0 <= (number := operator.index(device)) < 1 << 31:
        raise ValueError(f"device is {_CHOICES}, not {number}")
    return number


def _parse(text: str) -> int | None:
    if text in ("cpu", "cpu:0"):
        return None
    if text == "cuda":
        return _current()
    kind, _, number = text.partition(":")
    if kind != "cuda" or not number.isdecimal():
        raise ValueError(f'device is {_CHOICES}, not {text!r}; AMD GPUs are "cuda" too')
    return gpu_of(int(number))


def _current() -> int:
    if is_torch_on_gpu():
        return int(sys.modules["torch"].cuda.current_device())
    cupy = sys.modules.get("cupy.cuda")
    return 0 if cupy is None else int(cupy.get_device_id())
