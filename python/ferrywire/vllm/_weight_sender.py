"""The trainer's half of the weight backend."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .. import Engine
from ._buckets import Manifest, Weights, pack
from ._invitation import Invitation


class WeightSender:
    def __init__(
        self,
        engine: Engine,
        token: str,
        clients: Sequence[Any],
        manifest: Manifest,
        *,
        device: torch.device,
        timeout: float,
    ) -> None:
        self._engine, self._token, self._clients = engine, token, clients
        self._manifest, self._timeout = manifest, timeout
        self._listed = engine.register(manifest.encode(), writable=False)
        self._bucket = torch.zeros(manifest.bucket_bytes, dtype=torch.uint8, device=device)
        self._open()

    def _open(self) -> None:
        self._tensors = self._engine.register_tensors({"bucket": self._bucket}, writable=False)
        self._broadcast = self._engine.broadcast(self._tensors)
        self._updates = 0
        names = self._tensors.name, self._listed.name
        self._info = Invitation(self._engine.address, *names, self._timeout).to_info(self._token)

    def invite(self) -> None:
        for client in self._clients:
            client.init_weight_transfer_engine(self._info)

    def send(self, weights: Weights, version: str | None) -> None:
        starts = [threading.Event() for _ in self._clients]
        with ThreadPoolExecutor(len(self._clients)) as pool:
            calls = [
                pool.submit(self._drive, client, started, version)
                for client, started in zip(self._clients, starts, strict=True)
            ]
            try:
                deadline = time.monotonic() + self._timeout
                for started in starts:
                    started.wait(deadline - time.monotonic())
                reasons = self._send_buckets(weights)
            except BaseException:
                # The workers would otherwise wait for the next bucket.
                self._broadcast.close()
                self._tensors.close()
                self._open()
                raise
        failures = []
        for place, (client, call) in enumerate(zip(self._clients, calls, strict=True)):
            if isinstance(error := call.exception(), Exception):
                error.add_note(f"at the server of client {getattr(client, 'base_url', place)}")
                failures.append(error)
        if failures:
            summary = f"{len(failures)} of {len(calls)} servers did not take the weights"
            raise ExceptionGroup("; ".join([summary, *reasons.values()]), failures)

    def _drive(self, client: Any, started: threading.Event, version: str | None) -> None:
        try:
            # It costs a worker nothing, unless that has failed or restarted.
            client.init_weight_transfer_engine(self._info)
            client.start_weight_update()
        finally:
            started.set()
        client.update_weights({})
        client.finish_weight_update(version)

    def _send_buckets(self, weights: Weights) -> dict[str, str]:
        """Tell why workers failed, which an HTTP status does not."""
        self._updates += 1
        fills, reasons = pack(self._manifest, weights, self._bucket), dict[str, str]()
        for place in range(self._manifest.buckets):
            with self._tensors.update(self._updates * self._manifest.buckets + place):
                next(fills)
            for address, error in self._broadcast.send(self._timeout).failed.items():
                reasons.setdefault(address, str(error))
        return reasons

    def close(self) -> None:
        self._broadcast.close()
        self._engine.close()
