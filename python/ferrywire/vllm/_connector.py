"""The calls that vLLM makes, passed on to a `Scheduler` or a `Worker`."""

import json
import os
from dataclasses import dataclass
from typing import Any

import torch
import vllm
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
)
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_ip, join_host_port
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from .. import Engine
from ._layers import as_cache
from ._metrics import Metrics, Stats
from ._orders import Card, Hold, Load
from ._scheduler import Scheduler
from ._worker import Worker

DEFAULT_TIMEOUT = 60


@dataclass
class Orders(KVConnectorMetadata):  # type: ignore[misc]
    holds: list[Hold]
    loads: list[Load]


@dataclass
class Introduction(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    card: Card


class FerrywireConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """A decode server leases a request's pages to the prefill server, which writes them."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _check_supported(vllm_config)
        self._config, self._transfer = vllm_config, vllm_config.kv_transfer_config
        # The scheduler reads this next. vLLM's default fails the request instead.
        self._transfer.kv_load_failure_policy = "recompute"
        self._timeout = _seconds(self._transfer.get_from_extra_config("timeout", DEFAULT_TIMEOUT))
        self._token = os.environ.get("FERRYWIRE_TOKEN", "").strip()
        self._stream: Any = None
        self._scheduler: Scheduler
        self._worker: Worker | None = None
        self._introduction: Introduction | None = None

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        # With heads first, unequal ranks exchange one run for each page. MLA has one head.
        model = vllm_config.model_config
        return None if model is None or model.use_mla else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return KVCacheAccess.IN_PROCESS if current_platform.is_cpu() else KVCacheAccess.REGISTERS

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data=data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler.

    def set_xfer_handshake_metadata(self, metadata: dict[int, Introduction]) -> None:
        cards = [metadata[rank].card for rank in sorted(metadata)]
        block_size = self._kv_cache_config.kv_cache_groups[0].block_size
        self._scheduler = Scheduler(cards, block_size, self._token, self._transfer.is_kv_consumer)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        tokens = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return tokens, tokens > 0

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        # vLLM zeroes the new pages of any other group, which would race with the write.
        return (0,)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.pages_allocated(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return Orders(*self._scheduler.take_orders())

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        endings = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        may_hold = request.status in endings and self._transfer.is_kv_producer
        params = self._scheduler.request_finished(request, block_ids, may_hold)
        return params is not None, params

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        model = self._config.model_config
        rank = get_tensor_model_parallel_rank(), self._config.parallel_config.tensor_parallel_size
        heads = 1 if model.use_mla else model.get_total_num_kv_heads()
        cache, facts = as_cache(kv_caches, self._kv_cache_config.num_blocks, heads, rank)
        if cache.layers[0].is_cuda:
            self._stream = torch.cuda.Stream(cache.layers[0].device)
        is_dialled = self._transfer.is_kv_producer and "FERRYWIRE_LISTEN" not in os.environ
        listen = join_host_port(get_ip(), 0) if is_dialled and self._token else None
        self.shutdown()
        self._worker = Worker(
            Engine(listen=listen, notifications=True),
            cache,
            rank,
            loads=self._transfer.is_kv_consumer,
            timeout=self._timeout,
            stream=self._stream,
        )
        self._introduction = Introduction(Card(self._worker.rank, self._model_facts() | facts))

    def _model_facts(self) -> dict[str, str]:
        model = self._config.model_config
        backends = sorted(it.get_name() for it in get_current_attn_backends(self._config))
        facts = {
            "vLLM release": vllm.__version__,
            "model": model.model,
            "revision": model.revision,
            "quantization": model.quantization,
            "count of KV heads": model.get_total_num_kv_heads(),
            "position encoding": _rope_of(model),
            "dtype": model.dtype,
            "KV cache dtype": self._config.cache_config.cache_dtype,
            "block size": self._kv_cache_config.kv_cache_groups[0].block_size,
            "attention back end": ", ".join(backends),
        }
        return {name: str(value) for name, value in facts.items()}

    def get_handshake_metadata(self) -> Introduction | None:
        return self._introduction

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker is not None and connector_metadata.holds:
            # Before this step's forward pass is queued, which the writes need not wait for.
            if self._stream is not None:
                self._stream.wait_stream(torch.cuda.current_stream())
            self._worker.hold(connector_metadata.holds)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker is not None:
            self._worker.load(self._get_connector_metadata().loads)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        if self._worker is None:
            return KVConnectorTransferResults()
        results = self._worker.take_results(finished_req_ids)
        return KVConnectorTransferResults(results.freed, results.loaded, results.failed)

    def get_kv_connector_stats(self) -> Stats | None:
        data = self._worker and self._worker.take_measurements()
        return Stats(data=data) if data else None

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def shutdown(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all of its layers have come."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Every layer goes in one transfer, after the request has finished."""

    def wait_for_save(self) -> None:
        """The scheduler keeps the pages until they have been sent."""


def _check_supported(config: Any) -> None:
    parallel, model = config.parallel_config, config.model_config
    lacks = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "models with recurrent state": model.is_hybrid or model.is_attention_free,
    }
    for what, is_used in lacks.items():
        if is_used:
            raise ValueError(f"FerrywireConnector does not support {what}")


def _rope_of(model: Any) -> str:
    """Keys are cached after their rotation, which `--hf-overrides` can change."""
    parameters = getattr(model.hf_text_config, "rope_parameters", None)
    return json.dumps(parameters, sort_keys=True, default=str)


def _seconds(value: Any) -> float:
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = 0
    if not 0 < seconds < float("inf"):
        raise ValueError(f"FerrywireConnector's timeout takes seconds, more than 0, not {value!r}")
    return seconds
