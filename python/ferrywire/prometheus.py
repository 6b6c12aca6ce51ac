"""The counters of every engine in this process, drop-ins included, for `prometheus_client`.

import ferrywire.prometheus, prometheus_client
prometheus_client.REGISTRY.register(ferrywire.prometheus.Collector())
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import prometheus_client.registry
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from ._native import all_stats

__all__ = ["Collector"]

_COUNTERS = {
    "bytes_written": "Bytes written into peers.",
    "bytes_read": "Bytes read from peers.",
    "bytes_served": "Bytes that this process's CPU moved for peers.",
    "transfers": "Transfers that succeeded.",
    "failures": "Transfers that failed.",
    "notifications_sent": "Notifications sent.",
    "notifications_received": "Notifications received.",
    "failovers": "Times that work moved to another rail.",
}


class Collector(prometheus_client.registry.Collector):
    """Reads the counters when it is scraped, so transfers pay nothing for it."""

    def collect(self) -> Iterator[Metric]:
        engines: list[dict[str, Any]] = all_stats()
        for name, meaning in _COUNTERS.items():
            counter = CounterMetricFamily(f"ferrywire_{name}", meaning, labels=["engine"])
            for engine in engines:
                counter.add_metric([engine["address"]], engine[name])
            yield counter
        running = GaugeMetricFamily("ferrywire_in_flight", "Running transfers.", labels=["engine"])
        peers = GaugeMetricFamily(
            "ferrywire_peers", "Open connections.", labels=["engine", "transport"]
        )
        down = GaugeMetricFamily("ferrywire_rails_down", "Rails that are down.", labels=["engine"])
        flows = GaugeMetricFamily(
            "ferrywire_flows", "Sockets that are up.", labels=["engine", "encrypted"]
        )
        for engine in engines:
            address = engine["address"]
            running.add_metric([address], engine["in_flight"])
            for transport, count in Counter(peer["transport"] for peer in engine["peers"]).items():
                peers.add_metric([address, transport], count)
            rails = [rail for peer in engine["peers"] for rail in peer["rails"]]
            down.add_metric([address], sum(not rail["up"] for rail in rails))
            sockets = Counter(r["encrypted"] for r in rails if r["up"] and r["transport"] == "tcp")
            flows.add_metric([address, "true"], sockets[True])
            flows.add_metric([address, "false"], sockets[False])
        yield from (running, peers, down, flows)
        yield from _times(engines)


# The statistics of peers or rails, by their labels. Two connections may lead to one address.
_Groups = dict[tuple[str, ...], list[dict[str, Any]]]


def _times(engines: list[dict[str, Any]]) -> Iterator[Metric]:
    peers: _Groups = defaultdict(list)
    rails: _Groups = defaultdict(list)
    for engine in engines:
        for peer in engine["peers"]:
            peers[engine["address"], peer["address"]].append(peer)
            for rail in peer["rails"]:
                rails[engine["address"], peer["address"], rail["name"]].append(rail)
    by_peer, by_rail = ["engine", "peer"], ["engine", "peer", "rail"]
    yield _histogram("transfer", "From a transfer's submission to its end.", by_peer, peers)
    yield _histogram("rail_latency", "From sending on a rail to the answer.", by_rail, rails)
    yield _oldest("oldest_transfer", "The age of the oldest running transfer.", by_peer, peers)
    yield _oldest("rail_oldest_transfer", "The same, of those on a rail.", by_rail, rails)


def _histogram(name: str, meaning: str, labels: list[str], groups: _Groups) -> Metric:
    metric = HistogramMetricFamily(f"ferrywire_{name}_seconds", meaning, labels=labels)
    for values, group in groups.items():
        latencies = [stats["latency"] for stats in group]
        buckets: Counter[str] = Counter()
        for latency in latencies:
            # Every second bound is enough, and halves the series.
            buckets.update({str(bound): count for bound, count in latency["buckets"][::2]})
            buckets["+Inf"] += latency["count"]
        metric.add_metric(values, list(buckets.items()), sum(it["sum"] for it in latencies))
    return metric


def _oldest(name: str, meaning: str, labels: list[str], groups: _Groups) -> Metric:
    metric = GaugeMetricFamily(f"ferrywire_{name}_seconds", meaning, labels=labels)
    for values, group in groups.items():
        metric.add_metric(values, max(stats["oldest"] for stats in group))
    return metric
