"""A drop-in for `nixl._api`, with the names that callers take from `nixl._bindings`."""

from . import _bindings as nixlBind
from ._agent import nixl_agent
from ._bindings import (
    DEFAULT_COMM_PORT,
    nixl_thread_sync_t,
    nixlBackendError,
    nixlCancelledError,
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotAllowedError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlNotSupportedError,
    nixlRegDList,
    nixlRemoteDisconnectError,
    nixlRepostActiveError,
    nixlXferDList,
    nixlXferTelemetry,
)
from ._config import nixl_agent_config
from ._handles import nixl_prepped_dlist_handle, nixl_xfer_handle

nixl_backend_handle = int

__all__ = [
    "DEFAULT_COMM_PORT",
    "nixlBackendError",
    "nixlBind",
    "nixlCancelledError",
    "nixlInvalidParamError",
    "nixlMismatchError",
    "nixlNoTelemetryError",
    "nixlNotAllowedError",
    "nixlNotFoundError",
    "nixlNotPostedError",
    "nixlNotSupportedError",
    "nixlRegDList",
    "nixlRemoteDisconnectError",
    "nixlRepostActiveError",
    "nixlXferDList",
    "nixlXferTelemetry",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]
