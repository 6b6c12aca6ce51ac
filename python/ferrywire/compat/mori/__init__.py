"""A drop-in for `mori.io`. It needs neither ROCm nor PyTorch."""

from ._engine import IOEngine, IOEngineSession, set_log_level
from ._faults import FenceResult, PeerFailureEvent, PeerFailureReason
from ._status import StatusCode, TransferStatus
from ._types import (
    BackendType,
    EngineDesc,
    FabricBackendConfig,
    IOEngineConfig,
    MemoryDesc,
    MemoryLocationType,
    PollCqMode,
    RdmaBackendConfig,
    XgmiBackendConfig,
)

__all__ = [
    "BackendType",
    "EngineDesc",
    "FabricBackendConfig",
    "FenceResult",
    "IOEngine",
    "IOEngineConfig",
    "IOEngineSession",
    "MemoryDesc",
    "MemoryLocationType",
    "PeerFailureEvent",
    "PeerFailureReason",
    "PollCqMode",
    "RdmaBackendConfig",
    "StatusCode",
    "TransferStatus",
    "XgmiBackendConfig",
    "set_log_level",
]
