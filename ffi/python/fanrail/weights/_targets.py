"""A replica's own tensors: new ones, or the caller's, which are filled wholly or not at all."""

from __future__ import annotations

import bisect
import functools
import pathlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fanrail import _slices, _values
from fanrail._errors import InvalidArgumentError, NotFoundError
from fanrail._fanrail import Engine
from fanrail._slices import Cuts
from fanrail.weights import _dtensor, _tensors, _threads
from fanrail.weights._manifest import Catalog, Library
from fanrail.weights._memory import Memory
from fanrail.weights._parts import Exposure, Slot, StateDict
from fanrail.weights._plan import Block
from fanrail.weights._watch import Watch


@dataclass(frozen=True, slots=True)
class Request:
    """The keywords of `Replica`."""

    names: list[str] | None
    shards: Mapping[str, Cuts]
    device: str
    library: Library | None
    in_place: bool


def _read_only_ranges() -> list[tuple[int, int]]:
    lines = pathlib.Path("/proc/self/maps").read_bytes().splitlines()
    rows = (line.split(maxsplit=2)[:2] for line in lines)
    ends = (span.split(b"-") for span, rights in rows if b"w" not in rights)
    return [(int(start, 16), int(end, 16)) for start, end in ends]


def _extent(tensor: Any) -> tuple[int, int, bool]:
    """Its lowest address, the end of its highest, and whether two elements may share an address."""
    start = _tensors.address(tensor)
    if _tensors.is_packed(tensor):
        return start, start + tensor.nbytes, False
    axes = [it for it in zip(_tensors.strides(tensor), tensor.shape, strict=True) if it[1] > 1]
    start += sum(stride * (length - 1) for stride, length in axes if stride < 0)
    reach, may_repeat = tensor.dtype.itemsize, False
    for stride, length in sorted((abs(stride), length) for stride, length in axes):
        reach, may_repeat = reach + stride * (length - 1), may_repeat or stride < reach
    return start, start + reach, may_repeat


def _overlapping(tensors: Sequence[Any]) -> Iterator[list[int]]:
    """Groups of tensors that may share memory, with each other or with themselves."""
    group: list[int] = []
    end, is_suspect = 0, False
    for (start, stop, may_repeat), number in sorted(
        (_extent(it), at) for at, it in enumerate(tensors)
    ):
        if start >= end:
            if is_suspect:
                yield group
            group, is_suspect = [], False
        is_suspect = may_repeat or bool(group)
        group.append(number)
        end = max(end, stop)
    if is_suspect:
        yield group


class Targets:
    def __init__(
        self, engine: Engine, catalog: Catalog, request: Request, into: Mapping[str, Any] | None
    ) -> None:
        self._engine, self.catalog, self._request = engine, catalog, request
        default = catalog.tensors if into is None else into
        self.names = list(dict.fromkeys(default if request.names is None else request.names))
        for name in (*self.names, *request.shards):
            if name not in catalog.tensors:
                raise NotFoundError(f"has no tensor {name!r}")
        self._state = None if into is None else self._state_of(into)
        #: The position of each slot's tensor among the names.
        self._positions: list[int] = []
        slots: dict[Hashable, Slot] = {}
        for at, name in enumerate(self.names):
            info, place = catalog.tensors[name], None
            selection = _slices.select(name, info.shape, request.shards.get(name))
            if self._state is not None:
                selection = self._check(self._state, at, selection)
                place = _tensors.identity(self._state.plain[at])
            if all(selection):
                key = catalog.ties.get(name, name), selection, place
                if (slot := slots.get(key)) is None:
                    slots[key] = slot = Slot([], info, selection)
                    self._positions.append(at)
                slot.names.append(name)
        self.slots = list(slots.values())
        self._overlaps: list[list[int]] = []
        #: The positions of the tensors that each block of a plan is written into.
        self._written_by: weakref.WeakKeyDictionary[Block, list[int]] = weakref.WeakKeyDictionary()
        self._matches: Callable[[StateDict], bool] | None = None

    def _state_of(self, into: Mapping[str, Any]) -> StateDict:
        if list(into) == self.names:
            return StateDict(into)
        for name in self.names:
            if name not in into:
                raise InvalidArgumentError(f"`into` has no tensor {name!r}")
        return StateDict({name: into[name] for name in self.names})

    def suits(self, into: Mapping[str, Any] | None) -> bool:
        """Whether the tensors are laid out as at the last pull. If so, the next one fills them."""
        if self._matches is None:
            return False
        if into is None or self._request.names is None:
            state = StateDict(self.tensors() if into is None else into)
        else:
            state = self._state_of(into)
        if not self._matches(state) or self.memory.is_resized:
            return False
        self._state = state
        return True

    def tensors(self) -> dict[str, Any]:
        assert self._state is not None
        return self._state.by_name.copy()

    @functools.cached_property
    def _read_only(self) -> list[tuple[int, int]]:
        return _read_only_ranges()

    def _is_writable(self, tensor: Any) -> bool:
        if not _values.is_tensor(tensor):
            return bool(tensor.flags.writeable)
        # PyTorch knows nothing of read-only memory, which only a borrowed storage can have.
        if tensor.is_cuda or tensor.untyped_storage().resizable():
            return True
        at = bisect.bisect(self._read_only, (tensor.data_ptr() + 1,)) - 1
        return at < 0 or self._read_only[at][1] <= tensor.data_ptr()

    def _check(self, state: StateDict, at: int, selection: _slices.Selection) -> _slices.Selection:
        """Refuses a target that cannot take the selection. A `DTensor` takes its own part of it."""
        name, value, tensor = self.names[at], state.values[at], state.plain[at]
        coming, ours = self.catalog.tensors[name], _tensors.inspect(name, tensor)
        shape = _slices.shape_of(selection)
        if (shape, coming.dtype, coming.element_bytes) != (
            tuple(value.shape),
            ours.dtype,
            ours.element_bytes,
        ):
            raise InvalidArgumentError(
                f"{name!r} comes as {coming.dtype} {shape}; "
                f"ours is {ours.dtype} {tuple(value.shape)}"
            )
        if not self._is_writable(tensor):
            raise InvalidArgumentError(f"{name!r} is read-only")
        if ours.size and not _tensors.is_packed(tensor):
            axes = zip(_tensors.strides(tensor), ours.shape, strict=True)
            if any(stride == 0 and length > 1 for stride, length in axes):
                raise InvalidArgumentError(f"{name!r} is expanded, so its elements share memory")
            if self._request.in_place:
                _values.check(tensor, repr(name))
                raise InvalidArgumentError(
                    f"{name!r} is not contiguous, so it cannot be read in place"
                )
        if _dtensor.is_dtensor(value):
            return _dtensor.part_of(name, value, ours.shape, selection)
        return selection

    def _allocate(self) -> StateDict:
        request = self._request
        made: dict[str, Any] = {}

        def allocate(name: str) -> Any:
            info = self.catalog.tensors[name]
            library = "torch" if request.device != "host" else request.library or info.library
            shape = _slices.shape_of(_slices.select(name, info.shape, request.shards.get(name)))
            return _tensors.allocate(
                library, request.device, shape, _tensors.element_type(library, name, info)
            )

        for slot in self.slots:
            made |= dict.fromkeys(slot.names, allocate(slot.names[0]))
        return StateDict({it: made[it] if it in made else allocate(it) for it in self.names})

    @functools.cached_property
    def memory(self) -> Memory:
        is_new, request = self._state is None, self._request
        self._state = self._state or self._allocate()
        self._matches = self._state.matcher()
        tensors = [self._state.plain[it] for it in self._positions]
        self._overlaps = [] if is_new else list(_overlapping(tensors))
        shared = {number for group in self._overlaps for number in group}
        return Memory(
            self._engine,
            tensors,
            copied=shared if request.in_place else range(len(tensors)),
            device=None if request.in_place else request.device,
        )

    @functools.cached_property
    def _exposure(self) -> Exposure:
        assert self._state is not None
        return Exposure(self._state, self.slots, self.memory)

    def begin(self, block: Block) -> None:
        assert self._state is not None
        if (positions := self._written_by.get(block)) is None:
            positions = self._exposure.positions(it.slot for it in block.cells)
            self._written_by[block] = positions
        _tensors.note_change(list(map(self._state.counted.__getitem__, positions)))

    def finish(self) -> None:
        assert self._state is not None and self._matches is not None
        if self.memory.copies:
            if not self._matches(self._state):
                # PyTorch would crash in copying to a tensor that was freed during the pull.
                for name, tensor in zip(self.names, self._state.plain, strict=True):
                    _values.check(tensor, repr(name), will_resolve=True)
            # On a thread, so that Ctrl-C cannot leave half of them copied.
            _threads.each(self._commit, [self._state])

    def _commit(self, state: StateDict | None) -> None:
        assert state is not None
        copies, devices = self.memory.copies, self.memory.devices
        pairs = {at: (state.plain[self._positions[at]], it) for at, it in copies.items()}
        _tensors.synchronize(devices)
        # Targets that share memory go first, since only their new values tell whether they agree.
        shared = {at: pairs.pop(at) for group in self._overlaps for at in group}
        before = [(target, _tensors.clone(target)) for target, _ in shared.values()]
        try:
            _tensors.copy(shared.values())
            for group in self._overlaps:
                if not all(_tensors.have_same_bits(*shared[it]) for it in group):
                    names = ", ".join(repr(self.slots[it].names[0]) for it in group[:4])
                    raise InvalidArgumentError(
                        f"in `into`, {names} share memory, but their published values differ"
                    )
        except BaseException:
            _tensors.copy(before)
            raise
        else:
            _tensors.copy(pairs.values())
        finally:
            _tensors.synchronize(devices)
        if state.values is not state.plain:
            _tensors.note_change(list(filter(_dtensor.is_dtensor, state.values)))

    def watch(self) -> Watch | None:
        assert self._state is not None
        return self._exposure.watch(self._state)
