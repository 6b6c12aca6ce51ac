"""The connector's figures, in vLLM's log and among its Prometheus metrics."""

import statistics
from typing import Any

from prometheus_client import Counter, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)


class Stats(KVConnectorStats):  # type: ignore[misc]
    """Its data are `Measurements`."""

    def reset(self) -> None:
        self.data: dict[str, list[float]] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        for name, values in other.data.items():
            self.data.setdefault(name, []).extend(values)
        return self

    def reduce(self) -> dict[str, float]:
        seconds, sizes = self.data.get("seconds", []), self.data.get("bytes", [])
        return {
            "Transfers": len(seconds),
            "Mean time (ms)": round(1e3 * statistics.fmean(seconds or [0]), 3),
            "Longest time (ms)": round(1e3 * max(seconds, default=0), 3),
            "Sent (MiB)": round(sum(sizes) / 2**20, 3),
            "Failed loads": len(self.data.get("failed_loads", [])),
            "Expired holds": len(self.data.get("expired_holds", [])),
        }


class Metrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(
        self,
        config: Any,
        types: dict[type, Any],
        labels: list[str],
        engines: dict[int, list[object]],
    ) -> None:
        super().__init__(config, types, labels, engines)
        histogram, counter = types[Histogram], types[Counter]

        def named(name: str, text: str) -> dict[str, Any]:
            return {"name": f"vllm:ferrywire_{name}", "documentation": text, "labelnames": labels}

        self._histograms = {
            "seconds": histogram(
                **named("transfer_seconds", "From the start of a request's write to its end."),
                buckets=[1e-4 * 2**power for power in range(18)],
            ),
            "bytes": histogram(
                **named("transfer_bytes", "What one rank wrote to another for a request."),
                buckets=[4**power for power in range(6, 18)],
            ),
        }
        self._counters = {
            "failed_loads": counter(**named("failed_loads", "Loads that were computed instead.")),
            "expired_holds": counter(**named("expired_holds", "Requests that nobody asked for.")),
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        labels = self.per_engine_labelvalues[engine_idx]
        for name, histogram in self._histograms.items():
            for value in transfer_stats_data.get(name, []):
                histogram.labels(*labels).observe(value)
        for name, counter in self._counters.items():
            counter.labels(*labels).inc(len(transfer_stats_data.get(name, [])))
