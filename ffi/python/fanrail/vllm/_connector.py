"""vLLM's connector interface. vLLM makes one instance in the scheduler and one in each worker."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from fanrail import Engine
from fanrail.vllm._blocks import BlockTables
from fanrail.vllm._cache import describe, grid_of, state_groups
from fanrail.vllm._fingerprint import fingerprint
from fanrail.vllm._metrics import PromMetrics, Stats
from fanrail.vllm._options import Options
from fanrail.vllm._orders import Offer, Order
from fanrail.vllm._prompts import Prompts
from fanrail.vllm._rank import Rank, log
from fanrail.vllm._scheduler import Scheduler
from fanrail.vllm._sleep import follow_sleep
from fanrail.vllm._steps import Steps
from fanrail.vllm._support import refuse_unsupported, tag_of
from fanrail.vllm._worker import Worker, drain

_COMPLETE = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED


@dataclass
class Orders(KVConnectorMetadata):
    orders: list[Order]


@dataclass
class Reports(KVConnectorWorkerMetadata):
    """As in `Rank`, from any number of workers."""

    freed: list[str]
    answers: list[tuple[str, bool]]
    partial: list[tuple[str, int]]

    def aggregate(self, other: Reports) -> Reports:
        return Reports(*map(operator.add, vars(self).values(), vars(other).values()))


@dataclass
class Contact(KVConnectorHandshakeMetadata):
    address: str


class FanrailConnector(KVConnectorBase_V1, SupportsHMA):
    """One server holds a request's blocks, and writes them when another asks, under a ticket."""

    _cache_hit_source = CacheHitSource.P2P
    _scheduler: Scheduler

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = Options.parse(vllm_config.kv_transfer_config.kv_connector_extra_config)
        refuse_unsupported(vllm_config, kv_cache_config, self._options)
        # A worker whose cache is a copy of another's, by prefill context parallelism, has neither.
        self._worker: Worker | None = None
        self._steps: Steps | None = None
        self._is_last_stage = True
        self._unsent: list[str] = []
        self._cleanup = contextlib.ExitStack()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """With heads outermost, a rank's share of a page is one piece."""
        model = vllm_config.model_config
        return None if model is None or model.use_mla else "LBHNC"

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats({name: list(values) for name, values in (data or {}).items()})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: Any,
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> PromMetrics:
        return PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # The scheduler's calls.

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """Cached attention blocks need not be loaded just because their state was evicted."""
        return True

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        config, cache = self._vllm_config, self._kv_cache_config
        states = state_groups(cache)
        is_replayed = any(it.kv_cache_spec.prefix_replay_tokens for it in cache.kv_cache_groups)
        prompts = Prompts(
            functools.partial(fingerprint, config),
            config.num_prefill_lookahead_tokens,
            has_state=bool(states) or is_replayed,
        )
        self._scheduler = Scheduler(
            BlockTables(kv_cache_manager, states),
            prompts,
            self._options,
            config.kv_transfer_config.kv_role,
            grid_of(config),
            config.parallel_config.world_size,
        )

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        contacts = [metadata[it] for it in sorted(metadata)]
        if not all(isinstance(it, Contact) for it in contacts):
            raise ValueError(
                "FanrailConnector cannot share a MultiConnector with another connector between "
                f"prefill and decode, and one gave a {type(contacts[0]).__name__}"
            )
        self._scheduler.addresses = tuple(it.address for it in contacts)

    def on_new_request(self, request: Request) -> None:
        self._scheduler.arrive(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.claims.tokens_to_load(request.request_id, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """A load fills whole blocks of every group, so vLLM must not zero them meanwhile."""
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.claims.admit(request.request_id, num_external_tokens > 0)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        return Orders(self._scheduler.step(scheduler_output.num_scheduled_tokens))

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if reports := connector_output.kv_connector_worker_meta:
            self._scheduler.offers.free(reports.freed)
            self._scheduler.claims.hear(reports.answers)
            self._scheduler.claims.withhold(reports.partial)

    def request_finished(
        self, request: Request, block_ids: object
    ) -> tuple[bool, dict[str, Any] | None]:
        """Offered blocks are pinned, so the request itself can go."""
        return False, self._scheduler.finish(request, request.status in _COMPLETE)

    request_finished_all_groups = request_finished

    def has_pending_push_work(self) -> bool:
        return self._scheduler.is_busy

    # A worker's calls.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, options, grid = self._vllm_config, self._options, grid_of(self._vllm_config)
        stage, column, copy = _place()
        if copy and grid.shards == 1:
            return
        self._is_last_stage = stage == grid.stages - 1
        geometry = describe(
            config, self._kv_cache_config, kv_caches, stage * grid.width + column + copy
        )
        storage = next(iter(kv_caches.values())).untyped_storage()
        gpus = [storage.device.index] if storage.device.type == "cuda" else []
        tag = tag_of(config, options)
        # The address travels in HTTP bodies, so it cannot be the credential.
        engine = Engine(**options.engine, tag=tag, gpus=gpus, require_secret=True)
        register = functools.partial(
            engine.register, storage.data_ptr(), storage.nbytes(), owner=storage
        )
        unclaimed = int(options.max_unclaimed_fraction * self._kv_cache_config.num_blocks)
        rank = Rank(engine, register(), geometry)
        worker = self._worker = Worker(rank, options.lease_s, options.timeout_s, unclaimed)
        self._cleanup.callback(worker.close)
        stream = functools.partial(torch.cuda.current_stream, *gpus) if gpus else None
        self._steps = Steps(worker, stream)
        if config.model_config.enable_sleep_mode:
            wake = functools.partial(worker.wake, register)
            backend = config.model_config.sleep_mode_backend
            self._cleanup.callback(follow_sleep(backend, worker.sleep, wake))
        forms = "; ".join(sorted({it.form for it in geometry.stacks}))
        log.info("fanrail on %s: %s, with layers of %s", engine.info().fabric, tag, forms)

    def get_handshake_metadata(self) -> Contact | None:
        return Contact(str(self._worker.rank.engine.address)) if self._worker else None

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        # While a transfer runs, an idle vLLM makes a thousand empty steps a second.
        if not connector_metadata.orders:
            return
        if self._steps:
            self._steps.begin(connector_metadata.orders)
            # vLLM calls the hooks of each layer only while metadata is bound.
            if self._steps.has_waves:
                super().bind_connector_metadata(connector_metadata)
        else:
            self._unsent += [it.key for it in connector_metadata.orders if isinstance(it, Offer)]

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        """Loads have started already. vLLM calls this only after the step's forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all its layers have arrived."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any
    ) -> None:
        if self._steps and self._steps.has_offers:
            self._steps.finish_layer(layer_name)

    def wait_for_save(self) -> None:
        # vLLM also calls this while an exception leaves the forward pass, with layers uncomputed.
        if self._steps and self._steps.has_offers and sys.exc_info()[0] is None:
            self._steps.end()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        if not self._is_last_stage:
            # With speculative decoding, vLLM's V1 runner makes that call only on the last stage.
            self.wait_for_save()
        if not (self._worker and self._worker.rank.loaded):
            return KVConnectorTransferResults()
        loaded = dict(drain(self._worker.rank.loaded))
        return KVConnectorTransferResults(
            finished_recving=set(loaded),
            failed_recving={request for request, is_filled in loaded.items() if not is_filled},
        )

    def build_connector_worker_meta(self) -> Reports | None:
        if self._worker:
            rank = self._worker.rank
            if not (rank.freed or rank.answers or rank.partial):
                return None
            return Reports([*drain(rank.freed)], [*drain(rank.answers)], [*drain(rank.partial)])
        unsent, self._unsent = self._unsent, []
        return Reports(unsent, [], []) if unsent else None

    def get_kv_connector_stats(self) -> Stats | None:
        if not (self._worker and self._worker.rank.samples):
            return None
        stats = Stats()
        for name, value in drain(self._worker.rank.samples):
            stats.data.setdefault(name, []).append(value)
        return stats

    def shutdown(self) -> None:
        self._worker = self._steps = None
        self._cleanup.close()


def _place() -> tuple[int, int, int]:
    """This worker's rank in pipeline, tensor and prefill context parallelism."""
    stage, column, copy = get_pp_group(), get_tp_group(), get_pcp_group()
    return stage.rank_in_group, column.rank_in_group, copy.rank_in_group
