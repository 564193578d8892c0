"""Moves a plan's blocks, from whichever sources have them.

Each source has a few blocks under way, so a fast one gives more. Replicas that pull by the same
plan at the same time take different blocks from the publishers, and the rest from each other.
"""

from __future__ import annotations

import collections
import functools
import itertools
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fanrail._errors import (
    Error,
    NotFoundError,
    RefusedError,
    StaleRegionError,
    TimedOutError,
)
from fanrail._fanrail import Layout, Pending, Queue, Region, RemoteRegion, Transfer
from fanrail._types import ReadyEvent, TransferEvent
from fanrail.weights import _manifest, _plan
from fanrail.weights._manifest import ARRIVED, BLOCKS, CLAIMED
from fanrail.weights._plan import Block, Cell, Part, Plan
from fanrail.weights._sources import Choice, Source, Sources, View, request_status

#: Blocks under way from one source, which is enough for eight workers, and from all of them.
_DEPTH, _WINDOW = 16, 32

#: How long the blocks that another replica has claimed are left to it, while nothing else moves.
_PATIENCE_S = 0.5

#: The errors that are one source's, so that another may do better.
OF_A_SOURCE = ConnectionError, NotFoundError, StaleRegionError, TimedOutError


class Routes:
    """A plan, and the layouts that bring its blocks from each source to our memory."""

    def __init__(self, plan: Plan, places: Mapping[int, tuple[int, int]]) -> None:
        self.plan, self._places = plan, places
        self._parts: dict[str, dict[int, list[Part] | None]] = {}

    def parts(self, number: int, view: View) -> list[Part] | None:
        known = self._parts.setdefault(view.header.digest, {})
        if number not in known:
            cells = self.plan.blocks[number].cells
            known[number] = _plan.parts_of(cells, self.plan.slots, self._places, view.index)
        return known[number]

    def keep_only(self, digests: Mapping[str, object]) -> None:
        self._parts = {it: parts for it, parts in self._parts.items() if it in digests}


def read(view: View, regions: Sequence[Region], parts: Sequence[Part]) -> Iterator[Transfer]:
    """One transfer can join only one device of ours with one of theirs."""
    groups: dict[object, list[tuple[Region, RemoteRegion, Layout]]] = {}
    for ours, theirs, layout in parts:
        local, remote = regions[ours], view.regions[theirs]
        groups.setdefault((local.device, remote.device), []).append((local, remote, layout))
    for first, *rest in groups.values():
        yield view.peer.read(*first, and_=rest, priority="bulk")


def stop(transfers: Sequence[Transfer]) -> None:
    """Once it returns, they write nothing more. Ctrl-C does not cut it short."""
    for transfer in transfers:
        transfer.cancel()
    for transfer in transfers:
        transfer.__exit__(Error, None, None)


@dataclass(eq=False, slots=True)
class _Lane:
    """One source's share of the work. A block is `running`, `landed`, `checking`, and then done."""

    source: Source
    view: View
    is_watched: bool
    todo: collections.deque[int] = field(default_factory=collections.deque)
    #: The number of each block's transfers that have not ended.
    running: dict[int, int] = field(default_factory=dict)
    landed: list[int] = field(default_factory=list)
    checking: list[int] = field(default_factory=list)
    #: The bytes of its blocks as last read, if it is pulling by our plan.
    blocks: bytes = b""

    is_polling: bool = False
    polled_at: float = 0.0
    has_failed: bool = False


class Hooks(NamedTuple):
    #: Hears of each block before it is read.
    on_start: Callable[[Block], object]
    #: Hears of bytes that land, or are lost again.
    on_bytes: Callable[[int], object]
    #: Hears of each block that is known to be the version's.
    on_block: Callable[[Block], object] | None


class Fetch:
    def __init__(
        self,
        sources: Sources,
        choice: Choice,
        routes: Routes,
        regions: Sequence[Region],
        status: bytearray | None,
        hooks: Hooks,
    ) -> None:
        """`status` is ours, if we serve the blocks on."""
        self._sources, self._choice, self._routes = sources, choice, routes
        self._regions, self._status = regions, status
        self._on_start, self._on_bytes, self._on_block = hooks
        self._blocks = routes.plan.blocks
        self._left = set(range(len(self._blocks)))
        self._free = set(self._left)
        self._lanes: dict[Source, _Lane] = {}
        self._queue, self._tokens = Queue(), itertools.count()
        self._transfers: dict[int, tuple[Transfer, _Lane, Callable[[], None], int | None]] = {}
        self._requests: dict[int, tuple[Pending[bytes], _Lane]] = {}
        self._running = 0
        self._began = self._moved_at = time.monotonic()
        self._heeds_claims = True
        others = sum(not it.is_self for it in sources.all)
        self._depth = _DEPTH // max(others, 1)
        self._is_shuffled = status is not None and others > len(choice.base)
        #: The first failure of a source.
        self.error: Exception | None = None

    def run(self) -> list[Cell]:
        """Returns the cells that no source could give. Nothing is written once it has ended."""
        try:
            while self._left and self._step():
                pass
        finally:
            stop([it[0] for it in self._transfers.values()])
        self._on_bytes(
            -sum(
                self._blocks[it].size
                for lane in self._lanes.values()
                for it in (*lane.landed, *lane.checking)
            )
        )
        for number in self._left:
            self._mark(number, 0)
        return [cell for number in sorted(self._left) for cell in self._blocks[number].cells]

    def _step(self) -> bool:
        now = time.monotonic()
        # Looking again after a fiftieth of the time so far costs little, and delays as little.
        tick = min(max((now - self._began) / 50, 0.002), 0.1)
        self._admit(now, tick)
        lanes = [it for it in self._lanes.values() if not it.has_failed]
        # Those with least under way come first, or the first few would fill the window.
        random_order = random.sample(lanes, len(lanes))
        # Among replicas that swap blocks, a second block from a source only delays the first.
        fewest = 1 if any(it.blocks for it in lanes) else 2
        for depth in range(1, max(self._depth, fewest) + 1):
            for lane in random_order:
                if lane.todo and len(lane.running) < depth and self._running < _WINDOW:
                    self._guard(lane, self._start_next, lane)
        for lane in lanes:
            if not (lane.is_polling or lane.has_failed) and self._is_due(lane, now, tick):
                self._guard(lane, self._poll, lane)

        if len(self._free) < len(self._left):
            self._moved_at = now
        elif not any(it.todo for it in lanes if not it.has_failed) and not self._may_yet_move(now):
            return False
        if self.error is not None and self._is_hopeless():
            return False
        event = self._queue.wait_timeout(tick)
        while event is not None:
            if isinstance(event, ReadyEvent):
                request, lane = self._requests.pop(event.token)
                self._guard(lane, self._hear_reply, lane, request)
            else:
                assert isinstance(event, TransferEvent)
                self._end(event)
            event = self._queue.poll()
        return True

    def _may_yet_move(self, now: float) -> bool:
        """Nothing is under way. Other replicas get some time to deliver what they have claimed."""
        lanes = [it for it in self._lanes.values() if not it.has_failed]
        is_patient = now - self._moved_at < _PATIENCE_S
        if is_patient and not all(it.view.is_complete for it in lanes):
            return True
        if self._heeds_claims:
            self._heeds_claims = False
            self._refill()
            return True
        return False

    def _is_hopeless(self) -> bool:
        """Whether a block has lost its last holder, and there is no other source to hope for."""
        if len(self._sources.all) > len(self._choice.base):
            return False
        alive = {it.view.header.digest for it in self._lanes.values() if not it.has_failed}
        return any(alive.isdisjoint(self._blocks[it].holders) for it in self._free)

    def _admit(self, now: float, tick: float) -> None:
        for source in self._sources.all:
            if source in self._lanes or source.is_busy:
                continue
            view = source.view
            if view is not None and self._choice.admits(view):
                self._lanes[source] = lane = _Lane(source, view, is_watched=view.header.is_watched)
                if view.is_complete:
                    lane.polled_at = now  # Its header is as good as a first status.
                self._offer_work(lane)
            elif source.is_due(now, 2 * tick):
                source.ask()

    def _offer_work(self, lane: _Lane) -> None:
        if lane.view.is_complete:
            every = range(len(self._blocks))
            numbers = list(self._routes.plan.blocks_of.get(lane.view.header.digest, every))
        else:
            numbers = [at for at, it in enumerate(lane.blocks) if it & ARRIVED]
        if self._is_shuffled:
            random.shuffle(numbers)
        lane.todo = collections.deque(numbers)

    def _refill(self) -> None:
        for lane in self._lanes.values():
            self._offer_work(lane)

    def _guard(self, lane: _Lane, call: Callable[..., None], *arguments: object) -> None:
        if not lane.has_failed:
            try:
                call(*arguments)
            except OF_A_SOURCE as error:
                self._fail(lane, error)

    def _fail(self, lane: _Lane, error: Exception) -> None:
        """What the source has given since its last check may not be the version's."""
        if lane.has_failed:
            return
        lane.has_failed, self.error = True, self.error or error
        lane.source.view, lane.source.error = None, error
        for transfer, owner, *_ in self._transfers.values():
            if owner is lane:
                transfer.cancel()
        lost = lane.landed + lane.checking
        lane.landed, lane.checking = [], []
        self._on_bytes(-sum(self._blocks[it].size for it in lost))
        for number in [it for it, count in lane.running.items() if count == 0]:
            del lane.running[number]
            self._running -= 1
            lost.append(number)
        self._give_back(lost)

    def _give_back(self, numbers: list[int]) -> None:
        for number in numbers:
            self._free.add(number)
            self._mark(number, 0)
        self._refill()

    def _mark(self, number: int, bits: int) -> None:
        if self._status is not None:
            self._status[BLOCKS + number] = bits

    def _track(
        self, transfer: Transfer, lane: _Lane, then: Callable[[], None], number: int | None = None
    ) -> None:
        token = next(self._tokens)
        self._transfers[token] = transfer, lane, then, number
        transfer.notify(self._queue, token)

    def _end(self, event: TransferEvent) -> None:
        _, lane, then, number = self._transfers.pop(event.token)
        if isinstance(event.result, OF_A_SOURCE):
            self._fail(lane, event.result)
        elif isinstance(event.result, Exception) and not lane.has_failed:
            raise event.result
        if number is None:
            return self._guard(lane, then)
        lane.running[number] -= 1
        if lane.running[number] == 0:
            del lane.running[number]
            self._running -= 1
            if lane.has_failed:
                return self._give_back([number])
            lane.landed.append(number)
            self._on_bytes(self._blocks[number].size)

    def _is_left_to_others(self, number: int) -> bool:
        return self._heeds_claims and any(
            it.blocks and it.blocks[number] and not (it.has_failed or it.view.is_complete)
            for it in self._lanes.values()
        )

    def _start_next(self, lane: _Lane) -> None:
        while lane.todo:
            number = lane.todo.popleft()
            if number not in self._free:
                continue
            if lane.view.is_complete and self._is_left_to_others(number):
                continue
            if (parts := self._routes.parts(number, lane.view)) is None:
                continue
            self._on_start(self._blocks[number])
            self._free.remove(number)
            self._running += 1
            lane.running[number] = 0
            if lane.view.is_complete:
                self._mark(number, CLAIMED)
            for transfer in read(lane.view, self._regions, parts):
                lane.running[number] += 1
                self._track(transfer, lane, lambda: None, number)
            return

    def _is_due(self, lane: _Lane, now: float, tick: float) -> bool:
        since = now - lane.polled_at
        if lane.checking:
            return True
        if lane.landed:
            is_awaited = self._status is not None or self._on_block is not None
            return not lane.running or since > (tick if is_awaited else 1)
        return not lane.view.is_complete and since > tick

    def _poll(self, lane: _Lane) -> None:
        """Gets the source's status. A source that watches its tensors is asked to look first."""
        lane.checking, lane.landed = lane.checking + lane.landed, []
        lane.is_polling, view = True, lane.view
        if lane.checking and lane.is_watched:
            token = next(self._tokens)
            request = request_status(view.peer, view.header, _manifest.AFTER_READING)
            self._requests[token] = request, lane
            return request.notify(self._queue, token)
        region, memory = lane.source.scratch(view.status.size)
        transfer = view.peer.read(region, view.status, Layout.range(0, 0, view.status.size))
        self._track(transfer, lane, functools.partial(self._hear, lane, memory))

    def _hear_reply(self, lane: _Lane, request: Pending[bytes]) -> None:
        try:
            status = request.wait()
        except RefusedError:
            name = lane.view.header.version.name
            raise StaleRegionError(f"{lane.source} has withdrawn version {name!r}") from None
        self._hear(lane, status.ljust(BLOCKS, b"\0"), has_looked=True)

    def _hear(self, lane: _Lane, status: bytes | bytearray, has_looked: bool = False) -> None:
        view = lane.view
        lane.is_polling, lane.polled_at = False, time.monotonic()
        lane.is_watched = bool(status[_manifest.IS_WATCHED])
        if has_looked or not lane.is_watched:
            done, lane.checking = lane.checking, []
            for number in done:
                self._left.remove(number)
                self._mark(number, ARRIVED)
                if self._on_block is not None:
                    self._on_block(self._blocks[number])
        if view.is_complete:
            return
        if status[_manifest.IS_COMPLETE]:
            view.is_complete = True
            self._offer_work(lane)
        elif view.header.plan == self._routes.plan.digest:
            blocks = bytes(status[BLOCKS : view.status.size]).ljust(len(self._blocks), b"\0")
            before, lane.blocks = lane.blocks, blocks[: len(self._blocks)]
            news = int.from_bytes(lane.blocks, "little") & ~int.from_bytes(before, "little")
            changes = news.to_bytes(len(self._blocks), "little")
            at = -1
            while (at := changes.find(ARRIVED, at + 1)) >= 0:
                lane.todo.append(at)
            # If all readers took its blocks in one order, it alone would have to send each to all.
            todo = self._free.intersection(lane.todo)
            lane.todo = collections.deque(random.sample(list(todo), len(todo)))
