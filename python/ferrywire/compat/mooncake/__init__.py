"""A drop-in for `mooncake.engine`.

Calls give 0 for success and a negative number for failure, whose cause goes to the `ferrywire`
logger. Mooncake's receiver has no call that fences a writer, so neither has this one.
"""

from ._engine import TransferEngine
from ._types import TransferNotify, TransferOpcode

Read, Write = TransferOpcode

# What Mooncake was built for. The engine finds these at run time.
SUPPORT_CUDA = SUPPORT_EFA = SUPPORT_HIP = SUPPORT_INTRA_NVLINK = True
SUPPORT_MNNVL = SUPPORT_MUSA = False

__all__ = [
    "SUPPORT_CUDA",
    "SUPPORT_EFA",
    "SUPPORT_HIP",
    "SUPPORT_INTRA_NVLINK",
    "SUPPORT_MNNVL",
    "SUPPORT_MUSA",
    "Read",
    "TransferEngine",
    "TransferNotify",
    "TransferOpcode",
    "Write",
]
