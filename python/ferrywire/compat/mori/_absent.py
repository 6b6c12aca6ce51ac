"""What servers name of `mori.ops` and `mori.shmem`, for hosts where MORI is not installed.

vLLM takes an importable `mori` for all of it, and uses these names while it is being imported.
"""

from typing import Any, NoReturn

from ... import Unsupported

__all__ = [
    "EpDispatchCombineConfig",
    "EpDispatchCombineKernelType",
    "EpDispatchCombineOp",
    "shmem_torch_process_group_init",
]


def _refuse(name: str) -> NoReturn:
    raise Unsupported(f"ferrywire's drop-in offers only mori.io; install MORI for {name}")


class _Absent:
    def __init__(self, *_args: Any, **_options: Any) -> None:
        _refuse(type(self).__name__)


class EpDispatchCombineConfig(_Absent):
    """Not offered."""


class EpDispatchCombineKernelType(_Absent):
    """Not offered."""


class EpDispatchCombineOp(_Absent):
    """Not offered."""


def shmem_torch_process_group_init(*_args: Any, **_options: Any) -> NoReturn:
    """Not offered."""
    _refuse("mori.shmem")
