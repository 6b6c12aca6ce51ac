"""The back ends that callers may name. Their parameters are accepted, and tune nothing."""

from typing import NamedTuple

from ._errors import nixlNotFoundError


class Plugin(NamedTuple):
    memory_types: tuple[str, ...]
    parameters: dict[str, str]


_NETWORK = Plugin(("DRAM_SEG", "VRAM_SEG"), {})  # The automatic choice of transport.
_GPU_STORAGE = Plugin(("DRAM_SEG", "VRAM_SEG", "FILE_SEG"), {})
_POSIX_PARAMETERS = {
    "use_aio": "false",
    "use_uring": "false",
    "use_posix_aio": "false",
    "kernel_queue_size": "256",
    "ios_pool_size": "65536",
}
PLUGINS = {
    "UCX": _NETWORK,
    "LIBFABRIC": _NETWORK,
    "POSIX": Plugin(("DRAM_SEG", "FILE_SEG"), _POSIX_PARAMETERS),
    "GDS": _GPU_STORAGE,
    "GDS_MT": _GPU_STORAGE,
}
_OBJECT_STORES = ("OBJ", "AZURE_BLOB", "INFINIA")
_NAMES = dict(enumerate(PLUGINS, 1))


def handle_of(name: str) -> int:
    """A back end's handle, which is the same in every agent."""
    if name in _OBJECT_STORES:
        raise nixlNotFoundError(f"ferrywire's drop-in does not offer object stores, such as {name}")
    if name not in PLUGINS:
        raise nixlNotFoundError(f"the drop-in has {', '.join(PLUGINS)}, not {name!r}")
    return list(PLUGINS).index(name) + 1


def name_of(handle: int) -> str:
    if handle not in _NAMES:
        raise nixlNotFoundError(f"no back end has the handle {handle!r}")
    return _NAMES[handle]
