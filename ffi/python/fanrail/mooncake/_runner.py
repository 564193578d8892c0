"""Runs the transfers that Mooncake's calls ask for, and keeps the batches that have an id."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fanrail._errors import ClosedError, Error, InvalidArgumentError
from fanrail._fanrail import Batch, RawEngine
from fanrail.mooncake import _scatter, _values
from fanrail.mooncake._scatter import ScatterTransferTicket
from fanrail.mooncake._status import logger, result, status
from fanrail.mooncake._values import TransferNotify

if TYPE_CHECKING:
    from fanrail._stubs.arguments import _Column, _Rows


def _report_unfinished(batches: dict[int, tuple[str, Batch]]) -> None:
    """Runs when an engine is dropped. It does not wait, since the batches' memory may be gone."""
    for batch_id, (peer, batch) in list(batches.items()):
        if not batch.has_ended:
            logger.error(
                "batch %d with %.80r was still running when its engine went", batch_id, peer
            )


class Runner:
    def __init__(self) -> None:
        self.opened: RawEngine | None = None
        self._batches: dict[int, tuple[str, Batch]] = {}
        self._batch_ids = itertools.count(1)
        # At exit, the engine itself finishes or reports its writes.
        weakref.finalize(self, _report_unfinished, self._batches).atexit = False

    @property
    def engine(self) -> RawEngine:
        if self.opened is None:
            raise ClosedError("the engine has not been initialized")
        return self.opened

    def run(
        self,
        peer: str,
        is_read: bool,
        ours: _Column,
        theirs: _Column,
        lengths: _Column,
        notify: TransferNotify | None = None,
    ) -> int:
        notification = None if notify is None else _values.texts(notify)

        def run() -> None:
            batch = self.engine.submit(peer, is_read, ours, theirs, lengths)
            batch.wait()
            if notification:
                self.engine.notify(batch, notification)

        return status("read from" if is_read else "write to", peer, run)

    def run_after_stream(
        self,
        peer: str,
        is_read: bool,
        stream: int,
        ours: _Column,
        theirs: _Column,
        lengths: _Column,
    ) -> None:
        """Mooncake holds the stream and ends the process if the transfer fails. Waiting here gives
        the same order, and lets the caller hear of a failure before it uses the bytes."""
        try:
            self.engine.submit(peer, is_read, ours, theirs, lengths, stream).wait()
        except Error as error:
            doing = "read from" if is_read else "write to"
            raise RuntimeError(f"cannot {doing} {peer!r:.80}: {error}") from error

    def run_pages(
        self, peer: str, is_read: bool, ours: _Column, theirs: _Column, fields: _Rows
    ) -> int:
        def run() -> None:
            self.engine.submit_pages(peer, is_read, ours, theirs, fields).wait()

        return status("read from" if is_read else "write to", peer, run)

    def start(
        self, peer: str, is_read: bool, ours: _Column, theirs: _Column, lengths: _Column
    ) -> int:
        def start() -> int:
            batch_id = next(self._batch_ids)
            self._batches[batch_id] = (
                peer,
                self.engine.submit(peer, is_read, ours, theirs, lengths),
            )
            return batch_id

        return result("start a batch with", peer, start, 0)

    def run_scatter(
        self,
        peer: str,
        is_read: bool,
        ours: _scatter.Ranges,
        theirs: _scatter.Ranges,
        lengths: Sequence[Sequence[int]],
        wait: bool,
    ) -> ScatterTransferTicket:
        def start() -> Batch:
            local = _scatter.addresses("local", ours, lengths)
            remote = _scatter.addresses("remote", theirs, lengths)
            batch = self.engine.submit(peer, is_read, local, remote, [*itertools.chain(*lengths)])
            if wait:
                batch.wait()
            return batch

        doing = "read from" if is_read else "write to"
        return ScatterTransferTicket(peer, result(doing, peer, start, None))

    def is_running(self, batch_id: int) -> bool:
        known = self._batches.get(batch_id)
        return known is not None and not known[1].has_ended

    def finish(self, batch_ids: Sequence[int]) -> int:
        batches = {it: self._batches.pop(it, None) for it in dict.fromkeys(batch_ids)}
        try:
            statuses = [self._finish(*it) for it in batches.items()]
        except BaseException:
            for _, batch in filter(None, batches.values()):
                batch.stop()
            raise
        return next(filter(None, statuses), 0)

    @staticmethod
    def _finish(batch_id: int, known: tuple[str, Batch] | None) -> int:
        def refuse() -> None:
            raise InvalidArgumentError("it never started, or its outcome has been taken")

        if known is None:
            return status("find batch", batch_id, refuse)
        return status("finish a batch with", known[0], known[1].wait)
