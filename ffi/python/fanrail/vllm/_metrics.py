"""The workers' observations, as vLLM's log line and its Prometheus metrics."""

from __future__ import annotations

from collections.abc import Callable
from statistics import fmean
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

_SECONDS = [0.0001 * 2**n for n in range(20)]
# The names are those of vLLM's NIXL connector, so that its dashboards carry over.
_HISTOGRAMS = {
    "xfer_time_seconds": ("Time of each transfer between two ranks", _SECONDS),
    "post_time_seconds": ("Time that prefill took to submit each transfer", _SECONDS),
    "bytes_transferred": ("Bytes of each transfer", [4**n for n in range(5, 18)]),
    "num_descriptors": ("Pieces of each transfer that prefill sent", [4**n for n in range(1, 13)]),
}
_PATHS = "direct", "packed", "staged", "local"
_COUNTERS = {
    "num_failed_transfers": "Loads and sends that failed, without aborted ones",
    "num_failed_notifications": "Claims and releases that could not be sent to prefill",
    "num_kv_expired_reqs": "Prompts whose blocks were freed before decode took them",
    "num_notifications_after_expiry": "Requests from decode for blocks that were no longer held",
    **{f"num_{it}_transfers": f"Transfers that took the {it} path" for it in _PATHS},
}


class Stats(KVConnectorStats):
    """`data` has a list of observations for each metric that has any."""

    data: dict[str, list[float]]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> Stats:
        for name, values in other.data.items():
            self.data.setdefault(name, []).extend(values)
        return self

    def reduce(self) -> dict[str, float]:
        summary: dict[str, float] = {it: len(self.data[it]) for it in _COUNTERS if it in self.data}
        means = {it: fmean(self.data[it]) for it in _HISTOGRAMS if it in self.data}
        return summary | {f"mean_{name}": round(mean, 6) for name, mean in means.items()}


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._record: dict[tuple[int, str], Callable[[float], None]] = {}
        for name, (text, buckets) in _HISTOGRAMS.items():
            self._add(name, self._histogram_cls, "observe", documentation=text, buckets=buckets)
        for name, text in _COUNTERS.items():
            self._add(name, self._counter_cls, "inc", documentation=text)

    def _add(self, name: str, kind: Any, method: str, **keywords: Any) -> None:
        metric = kind(name=f"vllm:fanrail_{name}", labelnames=self._labelnames, **keywords)
        for engine, labels in self.per_engine_labelvalues.items():
            self._record[engine, name] = getattr(metric.labels(*labels), method)

    def observe(self, transfer_stats_data: dict[str, list[float]], engine_idx: int = 0) -> None:
        for name, values in transfer_stats_data.items():
            for value in values:
                self._record[engine_idx, name](value)
