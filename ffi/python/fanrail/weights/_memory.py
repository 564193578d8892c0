"""Puts any number of tensors into few regions."""

from __future__ import annotations

import collections
import mmap
import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from fanrail._errors import StaleRegionError
from fanrail._fanrail import Engine, Region
from fanrail._keep import keep
from fanrail._values import is_tensor
from fanrail.weights import _resizes, _tensors, _threads
from fanrail.weights._manifest import Library

#: A region costs about as much to register, look up and close as this much does to copy.
_SMALL_BYTES = 1 << 20

#: Past the first count of regions the small ones are copied, and past the second the smallest.
_FEW_REGIONS, _MOST_REGIONS = 16, 8192

#: Neighbours stop merging here, far below a NIC's limit, so that large models register in parallel.
_MERGED_BYTES = 1 << 30

#: Registering this much takes far longer than starting a thread for it.
_THREAD_BYTES = 256 << 20

#: Where copies start in their buffer. It suits every element type.
_ALIGNMENT = 64


@dataclass(slots=True)
class _Span:
    """The memory of one region."""

    address: int
    size: int
    device: str
    #: The tensors that are read or written where they are, by number.
    members: list[int]
    #: What keeps the memory allocated.
    owners: list[Any]
    #: Whether its registration may outlast a version. A NIC keeps the pages that it registered,
    #: and nothing tells us if the caller's host memory gets other pages.
    is_kept: bool
    region: Region | None = None
    is_published: bool = False


def _merge(tensors: Sequence[Any], numbers: Sequence[int]) -> list[_Span]:
    """Host tensors merge if no whole page lies between them, and a GPU's within one storage."""
    rows = []
    for number in numbers:
        tensor = tensors[number]
        device, owner = _tensors.device_of(tensor), _tensors.owner(tensor)
        storage = 0 if device == "host" else owner.data_ptr()
        rows.append((device, storage, _tensors.address(tensor), number, owner))
    spans: list[_Span] = []
    group, end = None, 0
    for device, storage, start, number, owner in sorted(rows):
        is_near = device != "host" or start // mmap.PAGESIZE <= (end - 1) // mmap.PAGESIZE + 1
        if not (group == (device, storage) and is_near and spans[-1].size < _MERGED_BYTES):
            spans.append(_Span(start, 0, device, [], [], device != "host"))
            group, end = (device, storage), start
        end = max(end, start + tensors[number].nbytes)
        spans[-1].size = end - spans[-1].address
        spans[-1].members.append(number)
        spans[-1].owners.append(owner)
    return spans


class Memory:
    """The regions of some tensors, none of which is empty.

    A tensor is used where it is if it can be. Otherwise a buffer has a packed copy of it.
    """

    def __init__(
        self,
        engine: Engine,
        tensors: Sequence[Any],
        *,
        copied: Collection[int] = (),
        device: str | None = None,
        read_only: bool = False,
    ) -> None:
        """The tensors whose numbers are in `copied` always get a copy, on `device` or beside
        themselves.
        """
        self._engine, self._read_only = engine, read_only
        usable = [
            at for at, it in enumerate(tensors) if at not in copied and _tensors.is_packed(it)
        ]
        spans = _merge(tensors, usable)
        largest = sorted(spans, key=lambda it: -it.size)[:_MOST_REGIONS]
        if len(spans) > _FEW_REGIONS:
            spans = [it for it in largest if it.size >= _SMALL_BYTES]
        self._spans = spans
        #: Each tensor's region and offset.
        self.places = {
            number: (region, _tensors.address(tensors[number]) - span.address)
            for region, span in enumerate(spans)
            for number in span.members
        }
        self.in_place = sorted(self.places)
        #: Those of the PyTorch tensors that are used where they are.
        self.storages = [
            owner
            for span in spans
            for number, owner in zip(span.members, span.owners, strict=True)
            if owner is not tensors[number]
        ]
        for span in spans:
            span.owners += [keep(tensors[it]) for it in span.members]
        # A tensor is checked before its copy is copied back. A NumPy array cannot be checked.
        self._kept = [keep(it) for it in tensors if not is_tensor(it)]
        #: Whether one of the storages has been resized. These regions are then of no more use.
        self.is_resized = False
        #: Called before that happens.
        self.on_resize: Callable[[Memory], None] = lambda _: None
        self._identities = set(map(_resizes.identity, self.storages))
        self.copies: dict[int, Any] = {}

        groups: dict[tuple[Library, str], list[int]] = collections.defaultdict(list)
        for number, tensor in enumerate(tensors):
            if number not in self.places:
                where = (device if number in copied else None) or _tensors.device_of(tensor)
                groups[_tensors.library_of(tensor) if where == "host" else "torch", where].append(
                    number
                )
        for (library, where), numbers in groups.items():
            self._add_buffer(library, where, {it: tensors[it] for it in numbers})
        self.devices = {it.device for it in spans} | set(map(_tensors.device_of, tensors))
        if self.storages:
            _resizes.listen(self)

    def _add_buffer(self, library: Library, device: str, tensors: dict[int, Any]) -> None:
        size = 0
        for number, tensor in tensors.items():
            self.places[number] = len(self._spans), size
            size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        buffer = _tensors.allocate(library, device, (size,))
        for number, tensor in tensors.items():
            dtype, at = tensor.dtype, self.places[number][1]
            if library != _tensors.library_of(tensor):
                dtype = _tensors.element_type(library, "a target", _tensors.inspect("", tensor))
            self.copies[number] = buffer[at : at + tensor.nbytes].view(dtype).reshape(tensor.shape)
        self._spans.append(_Span(_tensors.address(buffer), size, device, [], [buffer], True))

    @property
    def sizes(self) -> list[int]:
        return [it.size for it in self._spans]

    def before_resize(self, storage: int) -> None:
        """Takes the caller's memory from the NICs, and lets it be freed. Any thread may call it."""
        if storage in self._identities:
            self.is_resized = True
            self.on_resize(self)
            spans = [it for it in self._spans if it.members]
            _threads.each(Region.close, filter(None, [it.region for it in spans]))
            for span in spans:
                span.owners = []
            self._identities = set()

    def check(self) -> None:
        if self.is_resized:
            raise StaleRegionError("the storage of one of our tensors was freed or resized in use")

    def register(self) -> list[Region]:
        """Registers what is not registered, and what the GPU's driver says has been remapped."""
        self.check()
        for span in self._spans:
            if span.region is not None and span.device != "host":
                try:
                    span.region.copy_out(0, 1)
                except StaleRegionError:
                    span.region.close()
                    span.region = None
        # Host memory goes on every worker that can share the load, and all of it on the same ones.
        infos = self._engine.info().workers
        hosts = [at for at, it in enumerate(infos) if it.gpu is None] or range(len(infos))

        def register(span: _Span) -> None:
            span.region = self._engine.register(
                span.address,
                span.size,
                workers=hosts if span.device == "host" else None,
                read_only=self._read_only,
                owner=span.owners,
            )

        spans = [it for it in self._spans if it.region is None]
        threads = 1 + max(len(spans) // _FEW_REGIONS, sum(it.size for it in spans) // _THREAD_BYTES)
        _threads.each(register, spans, threads=min(threads, 16))
        self.check()  # A resize meanwhile may have missed the new regions.
        return [it.region for it in self._spans if it.region is not None]

    def publish(self) -> list[str]:
        """The regions' names, which are new for each version."""
        names = []
        for span, region in zip(self._spans, self.register(), strict=True):
            names.append(secrets.token_hex(12))
            region.publish(names[-1], "read")
            span.is_published = True
        return names

    def release(self, also: Sequence[Region] = (), *, everything: bool = False) -> None:
        """Withdraws every region, and closes those that may not outlast a version.

        The regions in `also` are closed in the same round trip.
        """
        calls: list[Callable[[], None]] = [it.close for it in also]
        for span in self._spans:
            if span.region is not None and (everything or not span.is_kept):
                calls.append(span.region.close)
                span.region = None
            elif span.region is not None and span.is_published:
                calls.append(span.region.withdraw)
            span.is_published = False
        _threads.each(lambda call: call(), calls)
