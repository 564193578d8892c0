"""Finds out what each source offers, and which version is there whole."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from fanrail._errors import (
    Error,
    InvalidArgumentError,
    NotFoundError,
    RefusedError,
    StaleRegionError,
)
from fanrail._fanrail import Address, Engine, Layout, Peer, Pending, Region, RemoteRegion
from fanrail.weights import _manifest, _threads
from fanrail.weights._manifest import BLOCKS, Catalog, Header, Index, TensorInfo, Version

Target = Peer | Address | str

#: How long a version waits for the sources that have not answered, which can still join later.
_STRAGGLER_S = 0.5

_RECONNECT_S = 0.5

#: The errors that waiting may cure, unlike a refusal or a bad address.
_PASSING = NotFoundError, ConnectionError

#: The digests and texts of the last small indexes. They spare a repeated `pull` a round trip.
_recent: collections.deque[tuple[str, bytes]] = collections.deque(maxlen=16)
_RECENT_BYTES = 256 << 10


@dataclass(slots=True)
class View:
    """What one source offered when we asked."""

    peer: Peer
    header: Header
    index: Index
    status: RemoteRegion
    regions: list[RemoteRegion]
    #: As last read from the status.
    is_complete: bool


def request_status(peer: Peer, header: Header, when: bytes) -> Pending[bytes]:
    """The source looks at its tensors first. If they have changed, it withdraws and refuses."""
    return peer.request_on(header.status, when, deadline=_manifest.ANSWER_S)


class Source:
    """One address. It is asked on a thread, so that a dead one holds up no other."""

    def __init__(self, fleet: Sources, target: Target) -> None:
        self._fleet, self._target = weakref.proxy(fleet), target
        self._engine, self._model = fleet.engine, fleet.model
        self._peer = target if isinstance(target, Peer) else None
        self._remotes: dict[str, RemoteRegion] = {}
        self._scratch: tuple[Region, bytearray] | None = None
        self._is_awaited = False
        self.view: View | None = None
        self.error: Exception | None = None
        self.is_busy = self.is_self = False
        #: When it was last asked, and when it was asked for the answer that we have.
        self.asked_at = self.answered_for = 0.0

    def __str__(self) -> str:
        """An address can hold a key, so it is named only once it is a peer, or by its port."""
        if self._peer is not None:
            return f"peer {self._peer.name!r}"
        is_port = isinstance(self._target, str) and not self._target.strip().startswith("fanrail")
        return repr(self._target) if is_port else "a source"

    def scratch(self, size: int) -> tuple[Region, bytearray]:
        """Memory for small reads. It is the asking thread's while the source is busy."""
        if self._scratch is None or len(self._scratch[1]) < size:
            memory = bytearray(max(size, 16 << 10))
            self._scratch = self._engine.register(memory), memory
        return self._scratch

    def close(self) -> None:
        if self._scratch is not None and not self.is_busy:
            self._scratch[0].close()
            self._scratch = None

    @property
    def is_out_of_reach(self) -> bool:
        return isinstance(self.error, ConnectionError)

    def is_due(self, now: float, interval: float) -> bool:
        """Whether to ask again. We hear of a withdrawal, so a whole version needs no asking."""
        view = self.view
        if view and view.is_complete and not view.status.is_stale and view.peer.state == "up":
            return False
        return now - self.asked_at > (_RECONNECT_S if self.is_out_of_reach else interval)

    def ask(self, *, is_awaited: bool = False) -> None:
        """`is_awaited`: it has only just answered, so any other version of its is brand new."""
        if not (self.is_busy or self.is_self):
            self._is_awaited = is_awaited and isinstance(self.error, NotFoundError | None)
            self.is_busy, self.asked_at, changed = True, time.monotonic(), self._fleet.changed
            self.view = None
            _threads.start(lambda: self._ask(changed))

    def _ask(self, changed: threading.Event) -> None:
        try:
            known = self._peer
            try:
                self.view = self._look()
            except ConnectionError:
                if known is None or known is self._target:
                    raise
                self._peer = None  # Another process may listen there by now.
                self.view = self._look()
            self.error = None
        except Exception as error:  # noqa: BLE001 (raised by the pull, if it needs this source)
            self.error = error.with_traceback(None) if isinstance(error, Error) else error
        finally:
            self.answered_for, self.is_busy = self.asked_at, False
            changed.set()

    def _read(self, peer: Peer, remote: RemoteRegion, size: int) -> bytes:
        _manifest.check_size(size)
        region, memory = self.scratch(size)
        peer.read(region, remote, Layout.range(0, 0, size)).wait()
        return bytes(memory[:size])

    def _look(self) -> View | None:
        if self._peer is None:
            assert not isinstance(self._target, Peer)
            self._peer, self._remotes = self._engine.connect(self._target), {}
        peer, fleet = self._peer, self._fleet
        try:
            remote = peer.region(_manifest.header_name(self._model))
            header = _manifest.decode_header(self._read(peer, remote, remote.size))
            if header.status.startswith(fleet.own_prefix):
                self.is_self = True
                return None
            names = [header.index, header.status]
            names += header.regions if fleet.will_read else []
            known = self._remotes
            remotes = {it: known[it] for it in names if it in known and not known[it].is_stale}
            lookups = {it: peer.start_region(it) for it in names if it not in remotes}
            # It follows the lookups in the same round trip.
            check = self._start_check(peer, header, header.is_watched)
            remotes |= {name: lookup.wait() for name, lookup in lookups.items()}
            self._remotes, status = remotes, remotes[header.status]
            index = self._index(peer, header, remotes[header.index])
            regions = [remotes[it] for it in names[2:]]
            sizes = [it.size for it in regions] if fleet.will_read else index.region_sizes
            if sizes != index.region_sizes or not BLOCKS <= status.size <= _manifest.MANIFEST_BYTES:
                raise InvalidArgumentError(f"the manifest of {self} misstates its regions' sizes")
            is_complete = header.ranks > 0
            if not is_complete:
                flags = self._read(peer, status, BLOCKS)
                is_complete = bool(flags[_manifest.IS_COMPLETE])
                check = check or self._start_check(peer, header, bool(flags[_manifest.IS_WATCHED]))
            if check is not None:
                with contextlib.suppress(RefusedError):  # The pull then finds the regions stale.
                    check.wait()
        except (NotFoundError, StaleRegionError):
            raise NotFoundError(f"{self} is publishing no weights {self._model!r}") from None
        return View(peer, header, index, status, regions, is_complete)

    def _start_check(self, peer: Peer, header: Header, is_watched: bool) -> Pending[bytes] | None:
        is_needed = is_watched and self._fleet.will_read and not self._is_awaited
        return request_status(peer, header, _manifest.BEFORE_READING) if is_needed else None

    def _index(self, peer: Peer, header: Header, remote: RemoteRegion) -> Index:
        indexes: dict[str, Index] = self._fleet.indexes
        if (index := indexes.get(header.digest)) is None:
            text = next((it for name, it in tuple(_recent) if name == header.digest), None)
            if text is None:
                text = self._read(peer, remote, remote.size)
                if _manifest.digest(text) != header.digest:
                    raise InvalidArgumentError(f"the manifest of {self} does not match its digest")
                if len(text) <= _RECENT_BYTES:
                    _recent.append((header.digest, text))
            with self._fleet.decoding:
                index = indexes.get(header.digest) or _manifest.decode_index(text)
                indexes[header.digest] = index
        return index


@dataclass(frozen=True, slots=True)
class Choice:
    """A version that can be pulled, and the sources from which to plan that."""

    version: Version
    base: list[View]
    #: Publishers that agree on a version each have their own stamp. Replicas carry one of those.
    stamps: frozenset[int]

    @property
    def is_from_publishers(self) -> bool:
        return self.base[0].header.ranks > 0

    @property
    def indexes(self) -> dict[str, Index]:
        return {it.header.digest: it.index for it in self.base}

    def admits(self, view: View) -> bool:
        theirs = view.header.version
        if theirs[:2] != self.version[:2]:
            return False
        return self.is_from_publishers if view.header.ranks else theirs.stamp in self.stamps

    def catalog(self) -> Catalog:
        """Every rank's tensors. A replica lists them all, even those that it does not hold."""
        indexes = list(self.indexes.values())
        if len(indexes) == 1 or not self.is_from_publishers:
            return indexes[0].catalog
        tensors: dict[str, TensorInfo] = {}
        for view in self.base:
            for name, info in view.index.catalog.tensors.items():
                if (first := tensors.setdefault(name, info)) is not info and (
                    (first.shape, first.dtype, first.element_bytes)
                    != (info.shape, info.dtype, info.element_bytes)
                ):
                    raise InvalidArgumentError(
                        f"rank {view.header.rank} publishes {name!r} as {info.dtype} {info.shape}, "
                        f"and another as {first.dtype} {first.shape}"
                    )
        claimed = {name: first for it in indexes for name, first in it.catalog.ties.items()}
        ties = {
            name: first
            for name, first in claimed.items()
            if all(it.catalog.ties.get(name) == first for it in indexes if name in it.pieces)
        }
        return Catalog(tensors, ties)


def choices(views: Iterable[View]) -> list[Choice]:
    """The versions that every rank has, and then those of replicas. The newest come first."""
    groups: dict[tuple[str, int, int, int], list[View]] = collections.defaultdict(list)
    for view in views:
        version, ranks = view.header.version, view.header.ranks
        if view.is_complete:
            groups[version.name, version.repeat, ranks, 0 if ranks else version.stamp].append(view)
    found = []
    for (_, _, ranks, _), group in groups.items():
        if len({it.header.rank for it in group}) >= ranks:
            group.sort(key=lambda it: (it.header.rank, it.header.digest))
            firsts = [it.header.version for it in group if it.header.rank == 0]
            found.append(Choice(max(firsts), group, frozenset(it.stamp for it in firsts)))
    return sorted(found, key=lambda it: (it.is_from_publishers, it.version.stamp), reverse=True)


class Sources:
    """All the addresses that a replica was given."""

    def __init__(
        self, engine: Engine, model: str, *, will_read: bool = True, own_prefix: str = "/"
    ) -> None:
        self.engine, self.model = engine, model
        self.will_read, self.own_prefix = will_read, own_prefix
        self.changed, self.decoding = threading.Event(), threading.Lock()
        #: By digest, for as long as a source has it.
        self.indexes: dict[str, Index] = {}
        self.all: list[Source] = []

    def use(self, targets: Target | Sequence[Target]) -> None:
        """Replaces the addresses."""
        each = [targets] if isinstance(targets, Target) else list(dict.fromkeys(targets))
        if not each:
            raise InvalidArgumentError("the list of sources is empty")
        for target in each:
            if not isinstance(target, Target):
                raise TypeError(f"a source is a peer or an address, not {type(target).__name__}")
        self.close()
        self.all = [Source(self, it) for it in each]

    @property
    def views(self) -> list[View]:
        return [view for it in self.all if (view := it.view) is not None]

    def forget_unused(self) -> None:
        """Sources that are between two versions will probably want their indexes again."""
        if len(self.indexes) > len(self.all):
            used = {it.header.digest for it in self.views}
            for digest in list(self.indexes):
                if digest not in used:
                    del self.indexes[digest]

    def await_choices(self, is_wanted: Callable[[Choice], bool], wait: float) -> Iterator[Choice]:
        """Each wanted choice as it appears, until all have answered and `wait` seconds are over."""
        began, tried = time.monotonic(), set()
        while True:
            self.changed.clear()
            now = time.monotonic()
            tick = min(max((now - began) / 20, 0.002), 0.05)
            for source in self.all:
                if source.asked_at < began or (now - began < wait and source.is_due(now, tick)):
                    source.ask(is_awaited=source.asked_at >= began)
            silent = [it for it in self.all if it.answered_for < began and not it.is_self]
            # A silent source may have a newer version, unless it was out of reach the last time.
            if now - began > _STRAGGLER_S or all(it.is_out_of_reach for it in silent):
                for choice in filter(is_wanted, choices(self.views)):
                    key = choice.version, *choice.indexes
                    if key not in tried:
                        tried.add(key)
                        yield choice
            is_futile = all(
                it.error and not isinstance(it.error, _PASSING) for it in self.all if not it.is_self
            )
            is_busy = any(it.is_busy and not it.is_out_of_reach for it in self.all)
            if not silent and (is_futile or (now - began >= wait and not is_busy)):
                return
            self.changed.wait(tick)

    def explain(self, version: str | None) -> Exception:
        """Why there is no such version."""
        others = [it for it in self.all if not it.is_self]
        errors = [it.error for it in others if it.view is None and it.error is not None]
        if errors and len(errors) == len(others):
            if lasting := [it for it in errors if not isinstance(it, _PASSING)]:
                return lasting[0]
            if not any(isinstance(it, NotFoundError) for it in errors):
                return errors[0]
        notes, ranks = [], collections.defaultdict(set)
        for source in others:
            if (view := source.view) is None:
                notes.append(str(source.error or f"{source} has not answered"))
                continue
            header = view.header
            ranks[header.version.name, header.version.repeat, header.ranks].add(header.rank)
            verb = "publishing" if view.is_complete else "still pulling"
            note = f"{source} is {verb} version {header.version.name!r} of {self.model!r}"
            note += f" as rank {header.rank}" * (header.ranks > 1)
            note += f" for time {header.version.repeat + 1}" * (
                header.ranks > 1 and header.version.repeat > 0
            )
            notes.append(note + f", not {version!r}" * (version not in (None, header.version.name)))
        for (name, _, count), present in ranks.items():
            if len(present) < count and version in (None, name):
                first = next(it for it in range(count) if it not in present)
                notes.insert(0, f"rank {first} of {count} does not have version {name!r}")
        more = f"; and {len(notes) - 8} more" * (len(notes) > 8)
        return NotFoundError("; ".join(notes[:8]) + more or "the only source is this replica")

    def close(self) -> None:
        for source in self.all:
            source.close()
