"""Checks that PyTorch's tensors move only after a slow kernel on its current stream."""

import sys
from typing import Any, Literal

import torch

import ferrywire

from .report import Row

NBYTES = 4 << 20
# About half a second.
CYCLES = 1_000_000_000


def check(
    name: str, peer: ferrywire.Peer, local: ferrywire.Region, source: Any, target: Any
) -> Row:
    remote = peer.region("target")

    def write(byte: int, on: Any, stream: Literal[False] | None, cycles: int) -> tuple[bool, bool]:
        """Whether the new bytes arrived, and whether the call returned while the kernel ran."""
        with torch.cuda.stream(on):
            torch.cuda._sleep(cycles)
            source.fill_(byte)
            transfer = peer.write(local, 0, remote, 0, NBYTES, stream=stream)
        returned_early = not on.query()
        transfer.wait()
        torch.cuda.synchronize()
        return bool((target.cpu().numpy() == byte).all()), returned_early

    side = torch.cuda.Stream()
    # A kernel's first launch loads it, which may wait for the whole GPU.
    write(1, side, None, 1)
    for byte, stream in enumerate((side, torch.cuda.default_stream()), 2):
        is_fresh, returned_early = write(byte, stream, None, CYCLES)
        if not is_fresh:
            return Row(name, "failed", "a transfer overtook the kernel before it")
        if not returned_early:
            return Row(name, "failed", "the call waited for the kernel")
    is_fresh, _ = write(4, side, False, CYCLES)
    control = "is late too, so this shows little" if is_fresh else "overtakes the kernel"
    return Row(name, "passed", f"with stream=False it {control}")


def main() -> None:
    step = sys.argv[1]
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU")
    source, target = (torch.empty(NBYTES, dtype=torch.uint8, device="cuda") for _ in range(2))
    with ferrywire.Engine() as near, ferrywire.Engine() as far:
        far.register(target, name="target")
        peer = near.connect(far.address)
        with near.register(source.view(torch.float8_e4m3fn)) as local:
            check(f"{step}: order of an fp8 tensor", peer, local, source, target).emit()
        with near.allocate(NBYTES, device="cuda") as local:
            view = torch.from_dlpack(local)
            check(f"{step}: order of allocated memory", peer, local, view, target).emit()


if __name__ == "__main__":
    main()
