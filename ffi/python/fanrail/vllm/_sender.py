"""A sending rank: holds offered blocks, and writes them to the ranks that ask."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from fanrail import Error, Message, Peer, RevokedError, UnknownTicketError
from fanrail.vllm._links import Link, is_alive
from fanrail.vllm._orders import Expect, MakeRoom, Offer, Retract, SenderOrder
from fanrail.vllm._protocol import GONE, HELD, QUEUE_S, Note
from fanrail.vllm._rank import Rank, log
from fanrail.vllm._stall import REPEAT_S
from fanrail.vllm._unclaimed import Unclaimed

#: For a wave of layers, the options that make a write wait until they have been computed.
Gate: TypeAlias = Callable[[int], dict[str, Any]]


@dataclass
class _Lease:
    """What a rank knows of one key. When both servers are called at once, notes can come first."""

    #: The blocks and their gate, or None if there will be none.
    offer: asyncio.Future[tuple[Offer, Gate] | None]
    is_expected: bool = False
    timer: asyncio.TimerHandle | None = None
    claimants: set[Peer] = field(default_factory=set)
    #: The receiver's ranks that have yet to ask or release, known once one has spoken.
    awaited: set[int] | None = None
    writes: int = 0
    is_open: bool = True

    @property
    def offered(self) -> Offer | None:
        return outcome[0] if self.offer.done() and (outcome := self.offer.result()) else None


class Sender:
    def __init__(self, rank: Rank, lease_s: float, max_unclaimed_blocks: int) -> None:
        self._rank, self._lease_s = rank, lease_s
        self._leases: dict[str, _Lease] = {}
        self._unclaimed = Unclaimed(max_unclaimed_blocks)
        #: Until when each peer's latest report of a stall counts.
        self._stalled: dict[Peer, float] = {}
        #: The latest keys that made room. An ask for one is declined without waiting for a prompt.
        self._given_up: deque[str] = deque(maxlen=256)

    def obey(self, order: SenderOrder, gate: Gate) -> None:
        match order:
            case Expect(key):
                lease = self._lease(key)
                lease.is_expected = True
                _stop_timer(lease)
            case Offer():
                self._hold(order, gate)
            case Retract(key) if key in self._leases:
                self._close(key)
            case MakeRoom(held):
                self._make_room(held)

    def _make_room(self, held: tuple[str, ...]) -> None:
        """Gives up one prompt that a stalled server has claimed. Every rank picks the same one."""
        if not all(key in self._leases and self._leases[key].is_open for key in held):
            return  # Some blocks are about to be free.
        now = time.monotonic()
        for key in held:
            if any(self._stalled.get(it, 0) > now for it in self._leases[key].claimants):
                self._expire(key, "this cache and decode's are full, and wait for each other")
                self._given_up.append(key)
                return

    def _lease(self, key: str) -> _Lease:
        if key not in self._leases:
            self._leases[key] = _Lease(asyncio.get_running_loop().create_future())
        return self._leases[key]

    def _hold(self, offer: Offer, gate: Gate) -> None:
        lease = self._lease(offer.key)
        lease.offer.set_result((offer, gate))
        if lease.claimants:
            self._expire_in(offer.key, max(offer.lease_s, QUEUE_S))
        else:
            self._expire_in(offer.key, offer.lease_s)
            if lease.is_open:
                self._unclaimed.add(offer.key, [it for span in offer.spans for it in span.blocks])
        self._settle(offer.key)
        limit = self._unclaimed.max_blocks
        for oldest in self._unclaimed.pop_excess():
            self._expire(oldest, f"later prompts hold over {limit} unclaimed blocks")

    def hear(self, link: Link, note: Note, message: Message) -> None:
        if note.verb == "stalled":
            self._stalled[link.peer] = time.monotonic() + 2 * REPEAT_S
            return
        lease = self._admit(link, note)
        if message.is_request:
            message.reply(HELD if lease else GONE)
        if lease is None:
            if note.verb == "ask" or message.is_request:
                self._rank.count("num_notifications_after_expiry")
            if note.verb == "ask":
                log.warning("%r asks for blocks that have expired or been taken", link.peer.name)
                _decline(link.peer, note)
            return
        self._unclaimed.discard(note.key)
        if note.verb == "claim":
            # Only the first claim extends the lease, so repeating it cannot hold blocks longer.
            if lease.offered and not lease.claimants:
                self._expire_in(note.key, max(self._lease_s, QUEUE_S))
            lease.claimants.add(link.peer)
            return
        assert lease.awaited
        lease.awaited.remove(link.theirs.rank)
        lease.is_open = bool(lease.awaited)
        if lease.offered:
            # The ranks of one server all hear of a request in the same step.
            self._expire_in(note.key, self._lease_s)
        if note.verb == "ask":
            lease.claimants.add(link.peer)
            lease.writes += 1
            self._rank.spawn(self._serve(link, note, lease))
        self._settle(note.key)

    def _admit(self, link: Link, note: Note) -> _Lease | None:
        """The lease that a note is about, if that rank may still speak of it."""
        if note.is_early and note.key not in self._leases and note.key not in self._given_up:
            self._lease(note.key)
            self._expire_in(note.key, self._lease_s)
        lease = self._leases.get(note.key)
        if not (lease and lease.is_open) or (lease.offered or note).tokens != note.tokens:
            return None
        if lease.awaited is None:
            lease.awaited = set(link.ours.grid.counterparts(link.ours.rank, link.theirs.grid))
        return lease if link.theirs.rank in lease.awaited else None

    def check_peers(self) -> None:
        """Lets go of what lost peers had claimed."""
        self._stalled = {peer: until for peer, until in self._stalled.items() if is_alive(peer)}
        for key, lease in list(self._leases.items()):
            if not all(map(is_alive, lease.claimants)):
                self._expire(key, "the server that claimed them is lost")

    def close(self) -> None:
        for key in list(self._leases):
            self._close(key)

    async def _serve(self, link: Link, ask: Note, lease: _Lease) -> None:
        try:
            if (offered := await lease.offer) is None:
                log.warning("%r asks for a prompt that failed or never came", link.peer.name)
                _decline(link.peer, ask)
            else:
                await self._write(link, ask, *offered)
        except (RevokedError, UnknownTicketError):
            pass  # The receiver has given up, and says why if it was not an abort.
        except (Error, LookupError, TypeError, ValueError) as error:
            name = lease.offered and lease.offered.request
            log.warning("sending %r to %r failed: %s", name, link.peer.name, error)
            self._rank.count("num_failed_transfers")
            _decline(link.peer, ask)
        finally:
            lease.writes -= 1
            if self._leases.get(ask.key) is lease:
                self._settle(ask.key)

    async def _write(self, link: Link, ask: Note, offer: Offer, gate: Gate) -> None:
        if ask.tokens != offer.tokens:
            raise ValueError(f"it asks for {ask.tokens!r} tokens, and we hold {offer.tokens}")
        ours, theirs = self._rank.region, await link.region()
        start = time.perf_counter()
        writes = link.plan(is_sending=True, in_waves=ask.is_early).writes(offer.spans, ask.spans)
        if not writes:
            raise ValueError("it asks for nothing that this rank has")
        async with contextlib.AsyncExitStack() as running:
            transfers = []
            for wave, (first, *rest), _ in writes:
                more = [(ours, theirs, it) for it in rest]
                terms = {"ticket": ask.ticket, "deadline": ask.timeout, **gate(wave)}
                transfer = link.peer.write(ours, theirs, first, and_=more, **terms)
                transfers.append(await running.enter_async_context(transfer))
            posting = time.perf_counter() - start
            self._rank.observe(*[await it for it in transfers])
        pieces = sum(it.pieces for it in writes)
        self._rank.samples.extend([("post_time_seconds", posting), ("num_descriptors", pieces)])

    def _expire_in(self, key: str, seconds: float) -> None:
        _stop_timer(lease := self._leases[key])
        why = f"no server took them in {seconds:g} s"
        lease.timer = asyncio.get_running_loop().call_later(seconds, self._expire, key, why)

    def _expire(self, key: str, why: str) -> None:
        lease = self._leases[key]
        if lease.offered and lease.is_open:
            log.warning("freeing the blocks of %r: %s", lease.offered.request, why)
            self._rank.count("num_kv_expired_reqs")
        if lease.is_expected and not lease.offer.done():
            lease.is_open = False  # The offer will find it closed, and be freed at once.
        else:
            self._close(key)

    def _close(self, key: str) -> None:
        lease = self._leases[key]
        lease.is_open = False
        self._unclaimed.discard(key)
        if lease.offered:
            self._settle(key)
        else:
            lease.offer.set_result(None)
            _stop_timer(self._leases.pop(key))

    def _settle(self, key: str) -> None:
        """The scheduler must not reuse the blocks while a NIC reads them."""
        lease = self._leases[key]
        if lease.offered and not lease.is_open and lease.writes == 0:
            _stop_timer(self._leases.pop(key))
            self._rank.freed.append(key)


def _stop_timer(lease: _Lease) -> None:
    if lease.timer:
        lease.timer.cancel()


def _decline(peer: Peer, ask: Note) -> None:
    # If this cannot be said, the ticket ends with the peer or at its deadline.
    with contextlib.suppress(Error):
        peer.decline(ask.ticket)
