"""The side that has the weights."""

from __future__ import annotations

import operator
import time
from collections.abc import Hashable, Mapping
from typing import Any

from fanrail import _slices
from fanrail._errors import InvalidArgumentError
from fanrail._fanrail import Engine
from fanrail._slices import Cuts
from fanrail.weights import _dtensor, _parts, _tensors
from fanrail.weights._manifest import Catalog, Version, name_of
from fanrail.weights._memory import Memory
from fanrail.weights._offer import Offer
from fanrail.weights._parts import Exposure, Slot, StateDict


class _Layout:
    """Where a state dict's bytes are read. It serves each version that is laid out alike."""

    def __init__(
        self, engine: Engine, state: StateDict, shards: Mapping[str, Cuts], snapshot: bool
    ) -> None:
        self.options = shards, snapshot
        if unknown := shards.keys() - state.names:
            raise InvalidArgumentError(f"`shards` names {min(unknown)!r}, which is not published")
        infos, self._positions = {}, []
        slots: dict[Hashable, Slot] = {}
        for at, name in enumerate(state.names):
            infos[name], selection = state.part(at, shards.get(name))
            if all(selection):
                key = _tensors.identity(state.plain[at]), infos[name].shape, selection
                if (slot := slots.get(key)) is None:
                    slots[key] = slot = Slot([], infos[name], selection)
                    self._positions.append(at)
                slot.names.append(name)
        tied = (sorted(it.names) for it in slots.values() if len(it.names) > 1)
        catalog = Catalog(infos, {name: first for first, *rest in tied for name in rest})
        tensors = [state.plain[it] for it in self._positions]
        copied = range(len(tensors) if snapshot else 0)
        self.memory = Memory(engine, tensors, copied=copied, read_only=True)
        self.index = _parts.index_of(catalog, list(slots.values()), self.memory)
        self.exposure = Exposure(state, list(slots.values()), self.memory)
        self._matches = state.matcher()

    def matches(self, state: StateDict) -> bool:
        return not self.memory.is_resized and self._matches(state)

    def fill(self, state: StateDict) -> None:
        memory = self.memory
        _tensors.synchronize(memory.devices)
        _tensors.copy((it, state.plain[self._positions[at]]) for at, it in memory.copies.items())
        _tensors.synchronize(memory.devices)


class Publisher:
    """Offers one version of a model at a time to the engine's peers, for reading only.

    A sharded model has a publisher on each of its `ranks`. They need no contact with each other,
    and readers see a version once all of them have published it.
    """

    def __init__(self, engine: Engine, model: str, *, rank: int = 0, ranks: int = 1) -> None:
        self._rank, self._ranks = operator.index(rank), operator.index(ranks)
        if not 0 <= rank < ranks:
            raise InvalidArgumentError(f"there is no rank {rank} of {ranks}")
        self._engine, self._offer = engine, Offer(engine, model)
        self._layout: _Layout | None = None
        self._last = Version("", -1, 0)

    def publish(
        self,
        version: str | int,
        tensors: Mapping[str, Any],
        *,
        shards: Mapping[str, Cuts] | None = None,
        snapshot: bool = False,
    ) -> None:
        """Replaces the present version, whose pulls then fail. If a tensor is refused, it stays.

        - `shards`: which part of its whole a tensor is. A `DTensor` says that itself.
        - `snapshot`: publishes a copy, so the tensors may change as soon as this returns.
          Otherwise they must not change until they are withdrawn.
        """
        state = StateDict(tensors)
        cuts = {name: _slices.as_tuple(it) for name, it in (shards or {}).items()}
        with self._offer.lock:
            old = layout = self._layout
            if layout and layout.options == (cuts, snapshot) and layout.matches(state):
                self._offer.withdraw()
                layout.fill(state)
            else:
                self._check_ranks(state)
                layout = _Layout(self._engine, state, cuts, snapshot)
                layout.fill(state)
                layout.memory.register()
                self._offer.withdraw()
                if old is not None:
                    old.memory.release(everything=True)
                self._layout = layout
            name, last = name_of(version), self._last
            repeat = last.repeat + 1 if name == last.name else 0
            self._last = Version(name, repeat, max(time.time_ns(), last.stamp + 1))
            self._offer.open(
                self._last,
                layout.index,
                layout.memory,
                rank=self._rank,
                ranks=self._ranks,
                watch=layout.exposure.watch(state),
            )

    def _check_ranks(self, state: StateDict) -> None:
        for name, value, plain in zip(state.names, state.values, state.plain, strict=True):
            if self._ranks == 1 and _dtensor.is_dtensor(value) and plain.shape != value.shape:
                raise InvalidArgumentError(
                    f"{name!r} is sharded, so its Publisher needs `rank` and `ranks`"
                )

    def withdraw(self) -> None:
        """Fails the pulls that have not finished. When it returns, the tensors may change."""
        self._offer.withdraw()

    def close(self) -> None:
        """Withdraws the version, and lets go of its tensors. It can publish again afterwards."""
        with self._offer.lock:
            self._offer.close()
            if self._layout is not None:
                self._layout.memory.release(everything=True)
            self._layout = None

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
