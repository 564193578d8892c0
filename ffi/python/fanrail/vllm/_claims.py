"""The loading side of the scheduler: which requests get their blocks from another server."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from fanrail.vllm._blocks import BlockTables
from fanrail.vllm._geometry import Span
from fanrail.vllm._orders import Abort, Claim, Load, Order, Release, Stalled
from fanrail.vllm._protocol import Handover
from fanrail.vllm._rank import log


@dataclass
class _Claimed:
    handover: Handover
    #: A load of fewer tokens is not worth its cost.
    min_tokens: int
    #: The workers that have yet to say whether the sender still holds the key.
    unanswered: int


class Claims:
    def __init__(self, tables: BlockTables, workers: int, orders: list[Order]) -> None:
        self._tables, self._workers, self._orders = tables, workers, orders
        self._claimed: dict[str, _Claimed] = {}
        self._loading: dict[str, tuple[Span, ...]] = {}
        # Requests by key and back. Of several samples of one prompt, only one loads it.
        self._keys: dict[str, str] = {}
        self._taken: set[str] = set()

    @property
    def is_queued(self) -> bool:
        """Whether claims wait behind loads."""
        return bool(self._claimed and self._loading)

    def report_stall(self) -> None:
        """Tells each server that has been claimed from, once."""
        senders = {it.handover.ranks: it.handover for it in self._claimed.values()}
        self._orders.extend(map(Stalled, senders.values()))

    def claim(self, name: str, handover: Handover, min_tokens: int, is_optional: bool) -> None:
        """An optional load starts only if the sender says that it has the blocks. Otherwise
        vLLM would take an expired key for a failure of the request."""
        if handover.key not in self._taken:
            self._taken.add(handover.key)
            self._keys[name] = handover.key
            self._claimed[name] = _Claimed(handover, min_tokens, self._workers * is_optional)
            self._orders.append(Claim(handover, name, wants_answer=is_optional))

    def reject(self, handover: Handover) -> None:
        if handover.key not in self._taken:
            self._orders.append(Release(handover))

    def hear(self, answers: Iterable[tuple[str, bool]]) -> None:
        for name, is_held in answers:
            if name in self._claimed and is_held:
                self._claimed[name].unanswered -= 1
            elif name in self._claimed:
                log.info("%r is computed here: its last turn's blocks are no longer held", name)
                self._release(name)

    def withhold(self, partial: Iterable[tuple[str, int]]) -> None:
        """Workers report these no later than the load's end, which is when vLLM caches blocks."""
        for name, group in partial:
            if name in self._loading:
                self._tables.withhold_first(name, group, self._loading[name][group])

    def tokens_to_load(self, name: str, computed: int) -> int | None:
        """None until that is known."""
        if (claimed := self._claimed.get(name)) is None:
            return 0
        if (tokens := claimed.handover.tokens - computed) < max(1, claimed.min_tokens):
            return 0
        return None if claimed.unanswered else tokens

    def admit(self, name: str, is_loading: bool) -> None:
        """The request has blocks: at first, after its load, or again after a preemption."""
        self._loading.pop(name, None)
        if not is_loading:
            self._release(name)
            return
        handover = self._claimed.pop(name).handover
        self._loading[name] = self._tables.missing(name, handover.tokens)
        # An ask counts as a claim, so a claim of the same step would only delay it.
        with contextlib.suppress(ValueError):
            self._orders.remove(Claim(handover, name))
        self._orders.append(Load(handover, name, self._loading[name]))

    def finish(self, name: str) -> None:
        self._taken.discard(self._keys.pop(name, ""))
        self._release(name)
        if self._loading.pop(name, None) is not None:
            self._orders.append(Abort(name))

    def _release(self, name: str) -> None:
        if claimed := self._claimed.pop(name, None):
            self._orders.append(Release(claimed.handover))
