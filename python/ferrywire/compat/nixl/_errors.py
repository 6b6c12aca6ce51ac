"""NIXL's exceptions."""

from ... import _errors


class nixlBackendError(_errors.Error):
    """The transport failed for a reason that has no class of its own."""


class nixlCancelledError(_errors.Cancelled):
    """The transfer was cancelled."""


class nixlInvalidParamError(_errors.Error, ValueError):
    """The request is wrong in itself."""


class nixlMismatchError(_errors.Error):
    """The metadata is not that of a ferrywire agent."""


class nixlNotFoundError(_errors.NotFound):
    """The agent, backend or memory is not known."""


class nixlNotPostedError(_errors.Error):
    """The handle has not been given to `transfer`."""


class nixlNotSupportedError(_errors.Unsupported):
    """The drop-in does not offer this."""


class nixlRemoteDisconnectError(_errors.PeerLost):
    """The other agent is gone or out of reach."""


class nixlRepostActiveError(_errors.Error):
    """The handle's transfer is still running."""


class nixlNotAllowedError(_errors.AccessDenied):
    """The tokens differ, the memory is read-only, or the name is another agent's."""


class nixlNoTelemetryError(_errors.Error):
    """`NIXL_TELEMETRY_ENABLE` has turned telemetry off."""


class nixlUnknownError(_errors.Error):
    """Never raised here."""


class UnknownName(nixlInvalidParamError, KeyError):
    """An operation or a memory type that there is not. NIXL raises `KeyError` for those."""

    __str__ = Exception.__str__


def translate(error: Exception) -> Exception:
    """NIXL's exception for one of ferrywire's."""
    if type(error).__module__ == __name__:
        return error
    kinds: list[tuple[type[Exception], type[Exception]]] = [
        (ValueError, nixlInvalidParamError),
        (_errors.PeerLost, nixlRemoteDisconnectError),
        (_errors.Cancelled, nixlCancelledError),
        (_errors.NotFound, nixlNotFoundError),
        (_errors.Closed, nixlNotFoundError),
        (_errors.AccessDenied, nixlNotAllowedError),
        (_errors.Unsupported, nixlNotSupportedError),
    ]
    matches = (theirs for ours, theirs in kinds if isinstance(error, ours))
    return next(matches, nixlBackendError)(str(error))
