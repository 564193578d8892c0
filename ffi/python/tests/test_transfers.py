"""Moving bytes between two processes."""

import contextlib
import math
import pickle
import select
import threading
from pathlib import Path

import numpy as np
import pytest
from support import PAGE_BYTES, PAGES, PATIENCE_S, Remote, Server, eventually, pattern

import fanrail
from fanrail import Layout, Pages, PageSet

pytestmark = pytest.mark.fabric


def test_scattered_pages_are_written_and_nothing_else(link, server):
    src, dst = np.random.default_rng(0).permutation(PAGES).reshape(2, -1)
    report = link.peer.write(
        link.local, link.remote, Pages(PAGE_BYTES, src, dst), path="direct"
    ).wait()

    expected = np.zeros_like(link.pages)
    expected[dst] = link.pages[src]
    assert np.array_equal(server.pages(), expected)
    assert (report.bytes, report.path, report.emulated) == (32 * PAGE_BYTES, "direct", False)
    assert 0 < report.elapsed < PATIENCE_S


def test_a_report_is_like_one_that_its_class_has_made(link):
    report = link.peer.write(link.local, link.remote, Layout.range(0, 0, 8)).wait()
    made = fanrail.Report(8, report.elapsed, "direct", False)
    assert (report, hash(report), repr(report)) == (made, hash(made), repr(made))
    assert pickle.loads(pickle.dumps(report)) == made
    with pytest.raises(AttributeError):
        report.bytes = 0


def test_a_read_takes_half_pages_over_layers(link, server):
    server.fill(seed=2)
    half, layer = PAGE_BYTES // 2, 16 * PAGE_BYTES
    layout = Pages(
        half,
        [7, 2, 9],
        [0, 5, 1],
        strides=(PAGE_BYTES, half),
        offsets=(half, 0),
        layers=(4, layer, layer),
    )
    expected = link.pages.copy()
    link.peer.read(link.local, link.remote, layout, priority="bulk").wait()

    theirs = server.pages().reshape(4, 16, 2, half)
    expected.reshape(4, 32, half)[:, [0, 5, 1]] = theirs[:, [7, 2, 9], 1]
    assert np.array_equal(link.pages, expected)


def test_one_transfer_takes_several_regions(engine, link, server):
    other = engine.alloc("host", 100)
    other.copy_in(10, b"from the second region")
    rest = [(other, link.remote, Layout.segments([10, 19], [5000, 6000], [4, 6]))]
    transfer = link.peer.write(link.local, link.remote, Layout.range(1, 0, 3), and_=rest)

    assert transfer.wait().bytes == 13
    written = server.pages().tobytes()
    assert written[:4] == link.pages[0, 1:4].tobytes() + b"\0"
    assert (written[5000:5004], written[6000:6006]) == (b"from", b"second")


def test_a_ticket_reports_the_arrival_of_all_its_transfers(link, server):
    server.fill(seed=2)
    link.local.publish_ticketed("mine", "write")
    with pytest.raises(fanrail.RefusedError, match="ticket"):
        server.write("mine", [1], [2])

    with link.peer.ticket(transfers=2) as ticket:
        server.write("mine", [1], [2], ticket=ticket.id)
        assert ticket.wait_timeout(0.05) is None
        server.write("mine", [3], [4], ticket=ticket.id)
        assert ticket.wait().bytes == 2 * PAGE_BYTES
    assert np.array_equal(link.pages[[2, 4]], server.pages()[[1, 3]])


def test_a_ticket_holds_the_peer_to_its_direction_and_pages(link, server):
    server.fill(seed=2)
    link.local.publish("mine", "read_write")
    lent = [(link.local, PageSet(PAGE_BYTES, [2])), (link.local, PageSet.range(0, PAGE_BYTES))]
    for terms, pages, words in [
        ({"access": "read"}, [0, 2], "wrong direction"),
        ({"access": "write", "pages": lent}, [0, 3], "strayed"),
        ({"access": "write", "pages": lent}, [2], "unwritten"),
    ]:
        with link.peer.ticket(**terms) as ticket:
            with pytest.raises(fanrail.RefusedError, match="ticket"):
                server.write("mine", pages, pages, ticket=ticket.id)
            with pytest.raises(fanrail.RefusedError, match=words):
                ticket.wait()
    assert np.array_equal(link.pages, pattern(PAGES, PAGE_BYTES, seed=1))
    with link.peer.ticket(access="write", pages=lent) as ticket:
        server.write("mine", [5, 6], [0, 2], ticket=ticket.id)
        assert ticket.wait().bytes == 2 * PAGE_BYTES
    for terms in {"access": "write", "pages": []}, {"pages": lent}, {"access": "all"}:
        with pytest.raises(fanrail.InvalidArgumentError):
            link.peer.ticket(**terms)


def test_a_transfer_that_overtakes_its_grant_is_held_to_the_same_pages(engine):
    ours, theirs = pattern(PAGES, PAGE_BYTES, seed=1), np.zeros((PAGES, PAGE_BYTES), np.uint8)
    with fanrail.Engine() as owner:
        local, cache = engine.register(ours), owner.register(theirs)
        cache.publish_ticketed("kv", "write")
        peer, writer = engine.connect(owner.address), owner.connect(engine.address)
        remote = peer.region("kv")
        for page in range(PAGES - 1):
            # The id passes within the process, which is quicker than the grant's message.
            named = [(cache, PageSet(PAGE_BYTES, [page]))]
            stray, right = (Pages(PAGE_BYTES, [page], [to]) for to in (PAGES - 1, page))
            with writer.ticket(access="write", pages=named) as ticket:
                write = peer.write(local, remote, stray, ticket=ticket.id)
                with pytest.raises(fanrail.RefusedError):
                    write.wait()
                with pytest.raises(fanrail.RefusedError):
                    ticket.wait()
            with writer.ticket(access="write", pages=named) as ticket:
                peer.write(local, remote, right, ticket=ticket.id).wait()
                assert ticket.wait().bytes == PAGE_BYTES
    assert np.array_equal(theirs[:-1], ours[:-1])
    assert not theirs[-1].any()
    threads = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            threads.append((task / "comm").read_text().strip())
    assert "fanrail-check" in threads


def test_a_ticket_ends_by_revoking_declining_or_its_deadline(link, server):
    link.local.publish("mine", "write")
    with link.peer.ticket() as revoked:
        pass
    with pytest.raises(fanrail.RevokedError):
        revoked.poll()
    with pytest.raises((fanrail.RevokedError, fanrail.UnknownTicketError)):
        server.write("mine", [0], [0], ticket=revoked.id)
    assert np.array_equal(link.pages, pattern(PAGES, PAGE_BYTES, seed=1))

    declined = link.peer.ticket()
    link.peer.send(b"after the grant")
    server.receive()
    server.ask_peer("decline", declined.id)
    with pytest.raises(fanrail.RefusedError):
        declined.wait()
    with pytest.raises(TimeoutError):
        link.peer.ticket(deadline=0.05).wait()


def test_a_region_is_found_by_address_and_goes_stale_when_withdrawn(link, server):
    found = link.peer.region_at(server.ask_region("address") + 10, 20)
    assert (found.name, found.size, found.device) == ("kv", PAGES * PAGE_BYTES, "host")
    assert (found.address, found.access) == (link.remote.address, "read_write")
    assert not found.is_stale

    server.ask_region("withdraw")
    assert found.is_stale
    with pytest.raises(fanrail.StaleRegionError):
        link.peer.write(link.local, found, Layout.range(0, 0, 1))
    with pytest.raises(LookupError):
        link.peer.region("kv")

    server.ask_region("publish", "kv", "read")
    with pytest.raises(PermissionError):
        link.peer.write(link.local, link.peer.region("kv"), Layout.range(0, 0, 1))


def test_messages_go_both_ways_in_order(engine, link, server):
    for message in b"one", bytearray(), np.arange(3, dtype=np.uint8):
        link.peer.send(message)
    assert [server.receive() for _ in range(3)] == [
        b"one",
        b"",
        b"\0\1\2",
    ]

    assert link.peer.recv_timeout(0.01) is None
    server.ask_peer("send", b"to the peer")
    server.ask_peer("send", b"to the engine")
    assert link.peer.recv_timeout(math.inf) == fanrail.Message(link.peer, b"to the peer")
    assert engine.recv_timeout(PATIENCE_S) == fanrail.Message(link.peer, b"to the engine")


def test_a_queue_carries_every_kind_of_event(engine, link, server):
    queue = fanrail.Queue()
    assert select.select([queue], [], [], 0)[0] == []
    engine.watch_peers(queue)
    engine.watch_messages(queue)
    assert select.select([queue], [], [], 0)[0] == [queue]
    assert queue.poll() == fanrail.PeerEvent(link.peer, "up")
    assert queue.poll() is None

    transfer = link.peer.write(link.local, link.remote, Layout.range(0, 0, 9))
    transfer.notify(queue, 2**64 - 1)
    assert queue.wait_timeout(PATIENCE_S) == fanrail.TransferEvent(2**64 - 1, transfer.wait())

    link.peer.ticket().revoke().notify(queue, 8)
    event = queue.wait_timeout(PATIENCE_S)
    assert (type(event), event.token) == (fanrail.TicketEvent, 8)
    assert isinstance(event.result, fanrail.RevokedError)

    server.ask_peer("send", b"hello")
    assert queue.wait_timeout(PATIENCE_S) == fanrail.Message(link.peer, b"hello")


def test_every_form_of_an_address_gives_the_same_peer(engine, link, server):
    address = server.address()
    assert pickle.loads(pickle.dumps(address)) == fanrail.Address(str(address)) == link.peer.address
    peers = {engine.connect(it) for it in (address, str(address), server.listening_on())}
    assert peers == set(engine.peers()) == {link.peer}
    assert (link.peer.name, link.peer.state) == ("server", "up")

    link.peer.remove()
    assert (link.peer.state, engine.peers()) == ("gone", [])
    with pytest.raises(ConnectionError):
        link.peer.check()
    assert engine.connect(address).id != link.peer.id


def test_a_peer_needs_the_same_tag_and_secret():
    with Remote(Server, tag="llama", secret=b"\xff\0 secret") as server:
        with pytest.raises(fanrail.RefusedError, match=r"llama.*qwen|qwen.*llama"):
            fanrail.Engine(tag="qwen", secret=b"\xff\0 secret").connect(server.address())
        with pytest.raises(fanrail.RefusedError):
            fanrail.Engine(tag="llama", secret="other").connect(server.address())
        peer = fanrail.Engine(tag="llama", secret=b"\xff\0 secret").connect(server.address())
        assert peer.region("kv").name == "kv"


def test_a_killed_peer_fails_its_ticket_and_is_logged(server, caplog):
    with fanrail.Engine(peer_timeout=1) as engine:
        peer = engine.connect(server.address())
        ticket = peer.ticket()
        server.kill()
        with pytest.raises(fanrail.PeerLostError):
            ticket.wait()
        assert peer.state == "lost"
    eventually(lambda: any("server" in record.getMessage() for record in caplog.records))
    record = next(record for record in caplog.records if "server" in record.getMessage())
    assert (record.name, record.levelname) == ("fanrail", "WARNING")
    assert record.threadName == "fanrail-housekeeper"


def test_many_threads_share_one_peer(link, server):
    def write(first):
        for page in range(first, PAGES, 8):
            layout = Pages(PAGE_BYTES, [page], [page])
            link.peer.write(link.local, link.peer.region("kv"), layout).wait()

    threads = [threading.Thread(target=write, args=(first,)) for first in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert np.array_equal(server.pages(), link.pages)


def test_a_closed_engine_fails_every_call(engine, link):
    engine.close()
    engine.close()
    with pytest.raises(fanrail.ClosedError):
        engine.alloc("host", 1)
    with pytest.raises(fanrail.ClosedError):
        link.peer.write(link.local, link.remote, Layout.range(0, 0, 1))
    link.local.close()


def test_a_ticket_in_place_of_its_id_is_refused(link):
    with link.peer.ticket() as ticket, pytest.raises(TypeError, match="`id` of a Ticket"):
        link.peer.write(link.local, link.remote, Layout.range(0, 0, 1), ticket=ticket)
