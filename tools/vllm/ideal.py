"""A connector that costs nothing, to show what HTTP, vLLM's own steps and the wire take.

It sends no message and moves no byte. A load ends when the wire would have carried its tokens.
"""

import time
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorTransferResults,
    SupportsHMA,
)

TOKEN_S = 1e-6


@dataclass
class Loads(KVConnectorMetadata):
    tokens: dict[str, int]


class IdealConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: object, role: object, kv_cache_config: object) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._admitted: dict[str, int] = {}
        self._ends: dict[str, float] = {}

    def get_num_new_matched_tokens(self, request: Any, computed: int) -> tuple[int, bool]:
        if request.kv_transfer_params.get("do_remote_prefill"):
            return request.num_prompt_tokens - 1 - computed, True
        return 0, False

    def update_state_after_alloc(self, request: Any, blocks: object, tokens: int) -> None:
        if tokens:
            self._admitted[request.request_id] = tokens

    def build_connector_meta(self, step: object) -> Loads:
        admitted, self._admitted = self._admitted, {}
        return Loads(admitted)

    def request_finished_all_groups(self, *_: object) -> tuple[bool, dict[str, bool]]:
        return False, {"do_remote_prefill": True}

    def bind_connector_metadata(self, loads: Loads) -> None:
        for request, tokens in loads.tokens.items():
            self._ends[request] = time.monotonic() + tokens * TOKEN_S

    def get_transfer_results(self, finished: object) -> KVConnectorTransferResults:
        ended = {request for request, end in self._ends.items() if end <= time.monotonic()}
        for request in ended:
            del self._ends[request]
        return KVConnectorTransferResults(finished_recving=ended)

    def start_load_kv(self, *_: object, **__: object) -> None:
        """vLLM demands these four methods, and this connector needs none of them."""

    wait_for_layer_load = save_kv_layer = wait_for_save = start_load_kv
