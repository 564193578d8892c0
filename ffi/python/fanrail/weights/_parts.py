"""The caller's tensors, as parts of a model's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fanrail import _slices
from fanrail._errors import InvalidArgumentError
from fanrail._slices import Cuts, Selection
from fanrail._values import is_tensor
from fanrail.weights import _dtensor, _manifest, _tensors
from fanrail.weights._fingerprint import Fingerprint
from fanrail.weights._manifest import Catalog, Index, Piece, TensorInfo
from fanrail.weights._memory import Memory
from fanrail.weights._offer import IndexText
from fanrail.weights._watch import Watch


class Slot(NamedTuple):
    """A selection that is packed in one piece of memory. Tied tensors share a slot."""

    names: list[str]
    info: TensorInfo
    selection: Selection

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(_slices.shape_of(self.selection)) * self.info.element_bytes


class StateDict:
    """Named tensors at one moment."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.by_name = dict(tensors)
        self.names, self.values = list(self.by_name), list(self.by_name.values())
        #: The values, with each `DTensor` replaced by its local tensor.
        self.plain, self._splits = _dtensor.unwrap(self.values)
        #: All that have a version counter. A `DTensor`'s is not that of its local tensor.
        self.counted = self.plain if self.plain is self.values else self.plain + self.values

    def matcher(self) -> Callable[[StateDict], bool]:
        """Tells whether another has the same names, for memory that is laid out as ours is now."""
        outline, fingerprint = (self.names, self._splits), Fingerprint(self.plain)
        return lambda it: (it.names, it._splits) == outline and fingerprint.matches(it.plain)

    def part(self, at: int, cuts: Cuts | None) -> tuple[TensorInfo, Selection]:
        """The whole of which a tensor is a part, and which part."""
        name, value = self.names[at], self.values[at]
        info = _tensors.inspect(name, self.plain[at])
        is_dtensor = value is not self.plain[at]
        part = tuple(value.shape) if is_dtensor else info.shape
        shape = _slices.whole_shape(name, part, cuts) if cuts else part
        selection = _slices.select(name, shape, cuts)
        if cuts and (expected := _slices.shape_of(selection)) != part:
            raise InvalidArgumentError(
                f"{name!r} has the shape {part}, but its part of {shape} has {expected}"
            )
        if is_dtensor:
            selection = _dtensor.part_of(name, value, info.shape, selection)
        return info if shape == info.shape else dataclasses.replace(info, shape=shape), selection


def index_of(catalog: Catalog, slots: Sequence[Slot], memory: Memory) -> IndexText:
    pieces: dict[str, list[Piece]] = {}
    for number, (names, info, selection) in enumerate(slots):
        held = _manifest.pieces_of(selection, info.element_bytes, *memory.places[number])
        for name in names:
            pieces.setdefault(name, []).extend(held)
    return IndexText.of(Index(catalog, pieces, memory.sizes))


class Exposure:
    """Which of a state dict's PyTorch tensors a NIC reads or writes in the caller's own memory."""

    def __init__(self, state: StateDict, slots: Sequence[Slot], memory: Memory) -> None:
        positions = {name: at for at, name in enumerate(state.names)}
        #: By slot, their positions in `StateDict.counted`. Tied tensors may each have a counter.
        self._of_slot: dict[int, list[int]] = {}
        for number in memory.in_place:
            ours = [positions[it] for it in slots[number].names]
            if is_tensor(state.plain[ours[0]]):
                wrapped = [it for it in ours if state.values[it] is not state.plain[it]]
                self._of_slot[number] = ours + [len(positions) + it for it in wrapped]
        self._positions = self.positions(self._of_slot)
        self._storages = memory.storages
        self._addresses = _tensors.addresses_of(self._storages)

    def positions(self, slots: Iterable[int]) -> list[int]:
        return sorted({at for it in slots for at in self._of_slot.get(it, ())})

    def watch(self, state: StateDict) -> Watch | None:
        if not self._positions:
            return None
        tensors = state.counted
        if len(self._positions) < len(tensors):
            tensors = list(map(tensors.__getitem__, self._positions))
        return Watch(tensors, self._storages, self._addresses)
