"""The serving of one version at a time, by a publisher or by a replica."""

from __future__ import annotations

import contextlib
import functools
import logging
import secrets
import threading
import weakref
from dataclasses import dataclass, field

from fanrail._errors import ClosedError, Error
from fanrail._fanrail import Engine, Queue, Region
from fanrail._types import Message
from fanrail.weights import _manifest, _threads
from fanrail.weights._manifest import BLOCKS, Header, Version
from fanrail.weights._memory import Memory
from fanrail.weights._watch import Watch

_log = logging.getLogger("fanrail.weights")

#: How long the thread that answers requests may outlast its version.
_LINGER_S = 0.1


@dataclass(frozen=True, slots=True)
class IndexText:
    text: bytes
    digest: str

    @staticmethod
    def of(index: _manifest.Index) -> IndexText:
        text = _manifest.encode_index(index)
        return IndexText(text, _manifest.digest(text))


@dataclass(slots=True)
class _Open:
    version: Version
    memory: Memory
    status: bytearray
    requests: Queue = field(default_factory=Queue)
    regions: list[Region] = field(default_factory=list)
    watch: Watch | None = None


class Offer:
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine, self._model = engine, model
        self.lock = threading.RLock()
        #: Every name of ours starts with it, so a replica can tell itself among its sources.
        self.prefix = secrets.token_hex(12)
        #: The index can outlast a version. This has its name and its region.
        self._index: tuple[str, Region] | None = None
        self._open: _Open | None = None

    def open(
        self,
        version: Version,
        index: IndexText,
        memory: Memory,
        *,
        rank: int = 0,
        ranks: int = 0,
        watch: Watch | None = None,
        plan: tuple[str, int] | None = None,
    ) -> bytearray:
        """Publishes a version after a withdrawal, and returns its status.

        With the digest and the number of blocks of a `plan`, the version is still arriving.
        """
        digest, blocks = plan or ("", 0)
        index_name = f"{self.prefix}/{index.digest}"
        status_name, status = f"{self.prefix}/{secrets.token_hex(8)}", bytearray(BLOCKS + blocks)
        with self.lock:
            self._open = opened = _Open(version, memory, status)
            memory.on_resize = functools.partial(_withdraw_before_resize, weakref.ref(self))
            try:
                if self._index is None or self._index[0] != index_name:
                    self._close_index()
                    self._index = index_name, self._engine.register(index.text)
                    self._index[1].publish(index_name, "read")
                self._engine.watch_requests(status_name, opened.requests)
                header = Header(
                    version,
                    rank,
                    ranks,
                    watch is not None,
                    index.digest,
                    digest,
                    index_name,
                    status_name,
                    memory.publish(),
                )
                if plan is None:
                    _mark_complete(status, watch)
                last = _manifest.header_name(self._model), _manifest.encode_header(header)
                for name, data in (status_name, status), last:
                    opened.regions.append(self._engine.register(data))
                    opened.regions[-1].publish(name, "read")
                # Readers begin meanwhile. Their requests wait in the queue.
                self._start(opened, watch)
            except BaseException:
                self.close()
                raise
        return status

    def complete(self, watch: Watch | None) -> None:
        """Says that every piece is there. From now on, a change that `watch` sees withdraws it."""
        assert self._open is not None
        self._start(self._open, watch)
        _mark_complete(self._open.status, watch)

    def _start(self, opened: _Open, watch: Watch | None) -> None:
        if watch is not None:
            # Dropping a publisher closes it, so neither the hook nor the thread may keep it.
            offer, requests = weakref.ref(self), opened.requests
            watch.start(lambda: _withdraw_before_step(offer))
            opened.watch = watch
            _threads.start(lambda: _answer_until_withdrawn(offer, requests))

    def status(self, requests: Queue, asked: set[bytes]) -> bytes | None:
        """The status of the version that has this queue, or `None` once that version is gone.

        `asked` has what the waiting requests say.
        """
        with self.lock:
            opened = self._open
            if opened is None or opened.requests is not requests or opened.watch is None:
                return None
            is_checked = _manifest.AFTER_READING in asked or (asked and not opened.watch.is_fresh)
            if is_checked and opened.watch.has_changed():
                self.retract(logging.WARNING, "its tensors have changed")
                return None
            return bytes(opened.status[:BLOCKS])

    def retract(self, level: int, why: str) -> None:
        with self.lock:
            if self._open is not None:
                name = self._open.version.name
                _log.log(level, "withdrawing version %r of %r: %s", name, self._model, why)
                self.withdraw()

    def is_serving(self, memory: Memory) -> bool:
        return self._open is not None and self._open.memory is memory

    def withdraw(self) -> None:
        with self.lock:
            if (opened := self._open) is not None:
                if opened.watch is not None:
                    opened.watch.stop()
                opened.memory.release(opened.regions)
                self._open = None

    def close(self) -> None:
        with self.lock:
            self.withdraw()
            self._close_index()

    def _close_index(self) -> None:
        if self._index is not None:
            self._index[1].close()
            self._index = None


def _mark_complete(status: bytearray, watch: Watch | None) -> None:
    status[_manifest.IS_WATCHED] = watch is not None
    status[_manifest.IS_COMPLETE] = True


def _withdraw_before_step(reference: weakref.ref[Offer]) -> None:
    if (offer := reference()) is not None:
        offer.retract(logging.INFO, "an optimizer is about to change its tensors")


def _withdraw_before_resize(reference: weakref.ref[Offer], memory: Memory) -> None:
    if (offer := reference()) is not None:
        with offer.lock:
            if offer.is_serving(memory):
                offer.retract(logging.INFO, "a tensor's storage is about to be freed or resized")


def _answer_until_withdrawn(reference: weakref.ref[Offer], requests: Queue) -> None:
    """One look at the tensors answers all the requests that came before it."""
    status: bytes | None = b""
    with contextlib.suppress(ClosedError):
        while status is not None:
            first = requests.wait_timeout(_LINGER_S)
            waiting = [] if first is None else [first, *iter(requests.poll, None)]
            messages, offer = [it for it in waiting if isinstance(it, Message)], reference()
            status = (
                None if offer is None else offer.status(requests, {it.bytes for it in messages})
            )
            del offer
            for request in messages:
                with contextlib.suppress(Error):  # The reader may have gone.
                    if status is None:
                        request.refuse("the version has been withdrawn")
                    else:
                        request.reply(status)
