"""Checks real NCCL's all-reduce through the installed ferrywire plugin, on one GPU.

Two ranks share the GPU. Each has its own NCCL_HOSTID, so NCCL takes them for two hosts and sends
everything through the plugin. It prints one JSON line, whose `status` is passed, failed or skipped.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

RANKS = 2
# The automatic choice is shared memory or, on a host with GPUDirect, the NIC.
TRANSPORTS = ("auto", "tcp")
SIZES = (8, 128, 4 << 10, 16 << 10, (16 << 10) + 8, 256 << 10, 1 << 20, 16 << 20)
SMALL = 16 << 10
RESULT = "nccl_check: "


class Failed(Exception):
    pass


def reduce_every_size(rank: int, group: Any, device: str) -> None:
    import torch
    import torch.distributed as dist

    weight = RANKS * (RANKS + 1) // 2
    for size in SIZES:
        # Small sizes go round NCCL's eight slots more than once.
        for turn in range(20 if size <= SMALL else 2):
            # Whole numbers, so the sums are exact. Each turn differs, so stale data shows.
            values = ((torch.arange(size // 4, device=device) + turn + 1) % 1021).float()
            tensor = values * (rank + 1)
            dist.all_reduce(tensor, group=group)
            # This waits inside the driver, which hangs a plugin that needs the driver too.
            if size <= SMALL and tensor[0].item() != (turn + 1) * weight:
                raise Failed(f"the first sum of {size} bytes is {tensor[0].item()}")
            wrong = (tensor != values * weight).sum().item()
            if wrong:
                raise Failed(f"{wrong} sums of {size} bytes are wrong")


def run_rank(rank: int, store: str) -> int:
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(0)
    dist.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    has_ll128 = torch.version.hip is None and torch.cuda.get_device_capability(0) >= (7, 0)
    for protocol in ["", "Simple", "LL", *(["LL128"] if has_ll128 else [])]:
        print(f"{RESULT}running protocol {protocol or 'of its own choice'}", flush=True)
        if protocol:
            # NCCL reads it for each new communicator.
            os.environ["NCCL_PROTO"] = protocol
        try:
            reduce_every_size(rank, dist.new_group(), "cuda:0")
        except Failed as failure:
            print(
                f"{RESULT}under protocol {protocol or 'of its own choice'}, {failure}", flush=True
            )
            # An orderly exit would wait for the other rank.
            os._exit(1)
    dist.destroy_process_group()
    return 0


def why_skip() -> str | None:
    try:
        import torch
        import torch.distributed as dist
    except ImportError as error:
        return f"PyTorch cannot be imported: {error}"
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU"
    if not (dist.is_available() and dist.is_nccl_available()):
        return "this PyTorch has no NCCL"
    return None


def find_plugin() -> str:
    import torch

    part = "nccl_plugin" if torch.version.hip is None else "rccl_plugin"
    command = [sys.executable, "-m", "ferrywire", "paths", part]
    found = subprocess.run(command, check=False, capture_output=True, text=True)
    if found.returncode != 0:
        raise Failed(f"the ferrywire wheel has no plugin: {found.stderr.strip()}")
    return found.stdout.strip()


def environment(rank: int, plugin: str, transport: str) -> dict[str, str]:
    unwanted = ("NCCL_PROTO", "NCCL_DEBUG_FILE", "NCCL_COMM_ID", "FERRYWIRE_LOG")
    return {name: value for name, value in os.environ.items() if name not in unwanted} | {
        "NCCL_HOSTID": f"ferrywire-check-{rank}",
        "NCCL_NET_PLUGIN": plugin,
        "NCCL_NET": "ferrywire",
        "NCCL_SOCKET_IFNAME": "=lo",
        "NCCL_MNNVL_ENABLE": "0",
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT,NET",
        "FERRYWIRE_TRANSPORTS": transport,
    }


def last_words(log: str) -> str:
    """A rank's latest warnings and notes, or else how its output ends."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    telling = [line for line in lines if re.search(f"{RESULT}|NCCL WARN|Error", line)]
    return " | ".join((telling or lines)[-4:])[-1000:]


def run_job(plugin: str, transport: str, deadline: float) -> list[str]:
    """Gives each rank's output, if all succeed in time."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"rank{rank}.log") for rank in range(RANKS)]
        ranks: list[subprocess.Popen[bytes]] = []
        try:
            for rank, log in enumerate(logs):
                command = [sys.executable, __file__, f"--rank={rank}", f"--store={folder}/store"]
                with log.open("wb") as output:
                    env = environment(rank, plugin, transport)
                    ranks.append(subprocess.Popen(command, env=env, stdout=output, stderr=output))
            while True:
                codes = [process.poll() for process in ranks]
                if any(codes) or None not in codes or time.monotonic() > deadline:
                    break
                time.sleep(0.1)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
        texts = [log.read_text(errors="replace") for log in logs]
    for rank, code in enumerate(codes):
        if code:
            raise Failed(
                f"over {transport}, rank {rank} ended with {code}: {last_words(texts[rank])}"
            )
    if None in codes:
        rank = codes.index(None)
        raise Failed(f"over {transport}, rank {rank} ran out of time: {last_words(texts[rank])}")
    return texts


def paths_taken(log: str) -> set[str]:
    """The transports and protocols of the plugin's connections."""
    paths = set(re.findall(r"NET/ferrywire: sending to \S+ over (.+)", log))
    if "Using network ferrywire" not in log or not paths:
        raise Failed(f"NCCL did not send through the plugin: {last_words(log)}")
    return paths


def check(limit: float) -> dict[str, object]:
    deadline = time.monotonic() + limit
    if reason := why_skip():
        return {"status": "skipped", "reason": reason}
    try:
        plugin = find_plugin()
        logs = [log for name in TRANSPORTS for log in run_job(plugin, name, deadline)]
        paths = sorted({path for log in logs for path in paths_taken(log)})
    except Failed as failure:
        return {"status": "failed", "reason": str(failure)}
    version = re.search(r"[NR]CCL version\W+(\S+)", logs[0])
    return {
        "status": "passed",
        "reason": f"every sum from {SIZES[0]} to {SIZES[-1]} bytes is right",
        "nccl": version and version[1],
        "paths": paths,
        "gpu_direct": any("/GDRDMA" in log for log in logs),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeout", type=float, default=150, help="seconds in all (default 150)")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank is not None:
        return run_rank(arguments.rank, arguments.store)
    result = check(arguments.timeout)
    print(json.dumps({"check": "nccl", **result}))
    return int(result["status"] == "failed")


if __name__ == "__main__":
    sys.exit(main())
