"""The model's thread: passes on each step's orders, and tells writes when their layers are done."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fanrail import Counter, limits
from fanrail.vllm._orders import Offer, Order
from fanrail.vllm._worker import Worker


class Steps:
    """`stream` gives the model's CUDA stream, and is None on a CPU."""

    def __init__(self, worker: Worker, stream: Callable[[], Any] | None) -> None:
        self._worker, self._stream = worker, stream
        self._waves = worker.rank.geometry.waves
        self._counter = Counter(worker.rank.region.device)
        #: What the counter will be when the stream has caught up.
        self._count = 0
        self._offers: list[Offer] = []
        #: The layers that each wave of this step still waits for. The last waits for `end`.
        self._waiting: list[set[str]] = []
        #: Whether this step offers blocks. Most do not, and need no other call.
        self.has_offers = False

    @property
    def has_waves(self) -> bool:
        """Whether layers may leave before this step ends."""
        return bool(self._waiting)

    def begin(self, orders: Sequence[Order]) -> None:
        """Before the step's kernels, so that loads and early layers move while they run."""
        now = []
        for order in orders:
            if isinstance(order, Offer) and not order.is_early:
                self._offers.append(order)
            else:
                now.append(order)
        counter, start = self._counter, self._count
        if any(isinstance(it, Offer) for it in now):
            self._waiting = [*map(set, self._waves), {""}]
        self.has_offers = bool(self._offers or self._waiting)
        self._worker.submit(
            now, lambda wave: {"layer_by_layer": (counter, (start + wave) % 2**32, limits.PIECES)}
        )

    def finish_layer(self, name: str) -> None:
        """A layer inside a full CUDA graph never says so, and leaves with the last wave."""
        for layers in self._waiting:
            layers.discard(name)
        while self._waiting and not self._waiting[0]:
            self._release_wave()

    def end(self) -> None:
        """Every kernel of the step is on the stream by now, a draft model's too."""
        self.has_offers = False
        while self._waiting:
            self._release_wave()
        if self._offers:
            event = self._stream().record_event() if self._stream else None
            offers, self._offers = self._offers, []
            self._worker.submit(offers, lambda _: {"after_event": event})

    def _release_wave(self) -> None:
        del self._waiting[0]
        self._count += 1
        if self._stream:
            self._counter.advance(self._stream())
        else:
            self._counter.advance_now()
