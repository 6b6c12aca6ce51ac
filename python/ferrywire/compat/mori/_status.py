"""A transfer's status. MORI-IO reports failures here, and never by raising."""

import enum
import time
from collections.abc import Sequence

from ... import Closed, Error, NotFound, Timeout
from ..._native import Request

_SWEEP_SECONDS = 0.05  # While one transfer is waited for, how soon another's failure is seen.


class StatusCode(enum.IntEnum):
    SUCCESS = 0
    INIT = 1
    IN_PROGRESS = 2
    ERR_INVALID_ARGS = 11
    ERR_NOT_FOUND = 12
    ERR_RDMA_OP = 13
    ERR_BAD_STATE = 14
    ERR_GPU_OP = 15


class TransferStatus:
    """Once it has succeeded or failed, the transfer no longer touches local memory."""

    __slots__ = ("_code", "_message", "_transfer")

    def __init__(self, transfer: Request | None = None) -> None:
        self._transfer = transfer
        self._code = StatusCode.INIT if transfer is None else StatusCode.IN_PROGRESS
        self._message = ""

    def Code(self) -> StatusCode:
        transfer = self._transfer
        return self.WaitFor() if transfer is not None and transfer.done() else self._code

    def Message(self) -> str:
        self.Code()
        return self._message

    def Init(self) -> bool:
        return self.Code() is StatusCode.INIT

    def InProgress(self) -> bool:
        return self.Code() is StatusCode.IN_PROGRESS

    def Succeeded(self) -> bool:
        return self.Code() is StatusCode.SUCCESS

    def Failed(self) -> bool:
        return self.Code() > StatusCode.IN_PROGRESS

    def Wait(self) -> None:
        self.WaitFor()

    def WaitFor(self, timeout_ms: float = -1) -> StatusCode:
        """Wait, for ever if `timeout_ms` is negative, and give the code."""
        transfer = self._transfer
        if transfer is not None:
            try:
                transfer.wait(None if timeout_ms < 0 else timeout_ms / 1000)
                self.Update(StatusCode.SUCCESS, "")
            except Timeout:
                return self._code
            except (Error, ValueError) as error:
                self.Update(code_of(error), str(error))
            self._transfer = None
        return self._code

    def Update(self, code: StatusCode, message: str) -> None:
        """Set both, unless it has failed already."""
        if self._code <= StatusCode.IN_PROGRESS:
            self._message = message
            self._code = StatusCode(code)

    def SetCode(self, code: StatusCode) -> None:
        self._code = StatusCode(code)

    def SetMessage(self, message: str) -> None:
        self._message = message


def code_of(error: Exception) -> StatusCode:
    if isinstance(error, ValueError):
        return StatusCode.ERR_INVALID_ARGS
    if isinstance(error, NotFound | Closed):
        return StatusCode.ERR_NOT_FOUND
    return StatusCode.ERR_RDMA_OP


def ended(code: StatusCode, message: str = "") -> TransferStatus:
    status = TransferStatus()
    status.Update(code, message)
    return status


def wait_all(statuses: Sequence[TransferStatus], timeout_ms: float) -> StatusCode:
    deadline = time.monotonic() + (timeout_ms / 1000 if timeout_ms >= 0 else float("inf"))
    while True:
        if failed := next((status for status in statuses if status.Failed()), None):
            return failed.Code()
        # Use the codes just read, or a failure since then would pass for a success.
        statuses = [status for status in statuses if status._code is not StatusCode.SUCCESS]
        if not statuses:
            return StatusCode.SUCCESS
        now = time.monotonic()
        if now >= deadline:
            return StatusCode.IN_PROGRESS
        pause = min(deadline, now + _SWEEP_SECONDS)
        for status in statuses:
            left = max(pause - time.monotonic(), 0)
            if status._transfer is None and status._code in (
                StatusCode.INIT,
                StatusCode.IN_PROGRESS,
            ):
                time.sleep(left)  # Only another thread's `Update` can end it.
            if status.WaitFor(left * 1000) is not StatusCode.SUCCESS:
                break
