"""Requests and notifications between agents that behave."""

import socket
import urllib.request

import agents
import numpy as np
import pytest
from agents import PAGE, Node, pair, span
from support import Remote, gpu_process, pattern


def random_pieces(rng, size):
    """Offsets and lengths: pages, runs of pages, or any ranges. Some repeat a destination."""
    page = int(rng.choice([1, 48, 256, 4096]))
    count, pages = rng.integers(1, 200), size // page - 4
    lengths = page * rng.integers(1, rng.choice([2, 4]), count)
    src, dst = (page * rng.integers(0, pages, count) for _ in range(2))
    if rng.random() < 0.3:
        lengths, src = rng.integers(0, 3 * page + 1, count), src + rng.integers(0, page, count)
    return list(zip(src.tolist(), dst.tolist(), lengths.tolist(), strict=True))


@pytest.mark.fabric
@pytest.mark.parametrize("operation", ["WRITE", "READ"])
def test_any_lists_between_several_registrations_move_their_bytes_alone(operation):
    first, second, rng = Node(), Node(), np.random.default_rng(19)
    sources = [pattern(1 << 18, seed=it) for it in range(3)]
    targets = [np.zeros(1 << 18, np.uint8) for _ in sources]
    ours, theirs = (sources, targets) if operation == "WRITE" else (targets, sources)
    first.register(*ours), second.register(*theirs)
    first.meet(second.card())
    for _ in range(40):
        rows = [(at, *it) for at in range(3) for it in random_pieces(rng, 1 << 18)]
        rows = [rows[it] for it in rng.permutation(len(rows))]
        expected = [it.copy() for it in targets]
        for at, src, dst, size in rows:
            expected[at][dst : dst + size] = sources[at][src : src + size]
        lists = [
            [span(sources[at], src, size) for at, src, _, size in rows],
            [span(targets[at], dst, size) for at, _, dst, size in rows],
        ]
        first.move(operation, *(lists if operation == "WRITE" else lists[::-1]))
        assert all(map(np.array_equal, targets, expected))


def prepare_pages(node, page):
    """Each side's list of all its pages, as vLLM prepares them."""
    handles = []
    for agent, (start, size, _) in ("", span(node.pool)), (node.far_name, node.far_span):
        rows = [(start + it, page, 0) for it in range(0, size, page)]
        handles.append(node.nixl.prep_xfer_dlist(agent or "NIXL_INIT_AGENT", rows, "DRAM"))
    return handles


@pytest.mark.fabric
def test_a_prepared_request_is_posted_again_with_new_bytes_and_a_new_notification():
    first, second = pair()
    (ours, theirs), src, dst = prepare_pages(first, PAGE), [5, 6, 7, 1, 9], [2, 3, 4, 8, 0]
    request = first.nixl.make_prepped_xfer("WRITE", ours, src, theirs, dst, b"first")
    for seed, text, heard in (2, b"", b"first"), (3, b"second", b"second"):
        first.pool[:] = pattern(first.pool.size, seed=seed)
        first.nixl.transfer(request, text)
        first.wait(request)
        assert second.hear(1) == [(first.name, heard)]
        expected = np.zeros((64, PAGE), np.uint8)
        expected[dst] = first.pool.reshape(64, PAGE)[src]
        assert np.array_equal(second.pool, expected.ravel())


@pytest.mark.efa
def test_small_descriptors_are_packed():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        where = f"127.0.0.1:{probe.getsockname()[1]}"
    first, second = pair(4 << 20, metrics=where)
    (ours, theirs), order = prepare_pages(first, 256), np.random.default_rng(1).permutation(16384)
    request = first.nixl.make_prepped_xfer("READ", ours, order.tolist(), theirs, list(range(16384)))
    second.pool[:] = pattern(4 << 20, seed=2)
    first.nixl.transfer(request)
    first.wait(request)
    assert np.array_equal(first.pool.reshape(-1, 256)[order].ravel(), second.pool)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    lines = opener.open(f"http://{where}/metrics").read().decode().splitlines()
    assert any('path="packed"' in it and it.endswith(f" {4 << 20}") for it in lines)


class Watcher(Node):
    def hear_then_look(self):
        while not (news := self.nixl.get_new_notifs()):
            pass
        return self.pool[::-997].copy(), news


@pytest.mark.fabric
def test_a_notification_follows_its_bytes_though_the_writer_never_checks():
    size, writer = 8 << 20, Node(8 << 20)
    with Remote(Watcher, size) as watcher:
        writer.meet(watcher.card())
        for step in range(1, 6):
            writer.pool[:] = step
            writer.post("WRITE", notification=b"%d" % step)
            sample, news = watcher.hear_then_look()
            assert (sample == step).all() and news == {writer.name: [b"%d" % step]}


@pytest.mark.fabric
def test_an_agent_transfers_to_itself_and_notifies_itself():
    node, target = Node(seed=1), np.zeros(64 * PAGE, np.uint8)
    node.register(target)
    node.move("WRITE", theirs=[span(target)], notification=b"moved", agent=node.name)
    node.nixl.send_notif(node.name, b"alone")
    assert np.array_equal(target, node.pool)
    assert node.hear(2) == [(node.name, b"moved"), (node.name, b"alone")]


def test_notifications_keep_their_order_and_their_bytes_from_before_the_connection():
    first, second = pair()
    texts = [b"", b"\0\xff\n", bytes(1 << 20), *(b"%d" % it for it in range(2000))]
    for text in texts:
        first.nixl.send_notif(second.name, text)
    assert second.hear(len(texts)) == [(first.name, it) for it in texts]


@pytest.mark.fabric
@pytest.mark.parametrize("leave", ["remove", "destroy"])
def test_a_notification_arrives_though_its_sender_leaves_at_once(leave):
    listener = Node()
    for step in range(5):
        sender = Node()
        sender.meet(listener.card())
        if step % 2:
            sender.move("WRITE", notification=b"bye")
        else:
            sender.nixl.send_notif(listener.name, b"bye")
        if leave == "remove":
            sender.nixl.remove_remote_agent(listener.name)
        else:
            sender.posted = sender.nixl = None
        assert listener.hear(1) == [(sender.name, b"bye")]


def test_a_notification_that_is_too_long_is_refused_before_a_byte_moves(capfd):
    first, second = pair()
    with pytest.raises(agents.nixlInvalidParamError):
        first.post("WRITE", notification=bytes(4 << 20))
    first.move("WRITE", [span(first.pool, 0, 1)], [span(second.pool, 0, 1)])
    assert not second.pool[1:].any()
    assert "a notification of 4194304 bytes is over the limit" in capfd.readouterr().err


def test_unread_notifications_are_bounded_and_none_that_was_taken_is_lost():
    (first, second), sent = pair(), 0
    first.nixl.make_connection(second.name)
    with pytest.raises(agents.nixlBackendError):
        while sent < 100:
            first.nixl.send_notif(second.name, bytes(1 << 20))
            sent += 1
    assert len(second.hear(sent)) == sent == 15


def test_memory_comes_and_goes_by_partial_metadata():
    first, second, late = Node(seed=1), Node(), np.zeros(64 * PAGE, np.uint8)
    nothing = agents.nixlRegDList(agents.DRAM_SEG)
    first.nixl.add_remote_agent(second.nixl.get_partial_agent_metadata(nothing, True))
    registration, first.far_name = second.register(late), second.name
    first.nixl.add_remote_agent(second.nixl.get_partial_agent_metadata(registration))
    first.move("WRITE", theirs=[span(late)])
    assert np.array_equal(late, first.pool)

    second.nixl.deregister_memory(registration)
    late[:] = 0
    second.register(late)
    with pytest.raises(agents.nixlNotFoundError):
        first.move("WRITE", theirs=[span(late)])
    assert not late.any()
    first.nixl.remove_remote_agent(second.name)
    first.meet(second.card())
    first.move("WRITE", theirs=[span(late)])
    assert np.array_equal(late, first.pool)


@pytest.mark.fabric
@pytest.mark.parametrize("is_one_list", [False, True])
def test_memory_that_is_registered_twice_lasts_until_it_is_deregistered_twice(is_one_list):
    first, second, twice = Node(seed=1), Node(), np.zeros(64 * PAGE, np.uint8)
    lists = [[twice, twice]] if is_one_list else [[twice], [twice]]
    registrations = [second.register(*it) for it in lists]
    first.meet(second.card())
    for registration in registrations:
        first.move("WRITE", theirs=[span(twice)])
        assert np.array_equal(twice, first.pool)
        second.nixl.deregister_memory(registration)
        twice[:] = 0
    with pytest.raises(agents.nixlNotFoundError):
        first.move("WRITE", theirs=[span(twice)])
    assert not twice.any()


def test_empty_tensors_are_registered_and_moved_with_the_others():
    first, second, nothing = Node(seed=1), Node(), (0, 0, 0)
    for node in first, second:
        empty = node.nixl.register_memory([(*nothing, ""), (*nothing, "")], "DRAM")
    first.meet(second.card())
    first.move("WRITE", [nothing, span(first.pool)], [nothing, span(second.pool)])
    assert np.array_equal(first.pool, second.pool)
    first.move("READ", [nothing], [nothing], b"nothing")
    assert second.hear(1) == [(first.name, b"nothing")]
    second.nixl.deregister_memory(empty)


def test_lists_that_outlive_their_memory_are_refused(capfd):
    first, second = pair()
    ours, theirs = prepare_pages(first, PAGE)
    request = first.nixl.make_prepped_xfer("WRITE", ours, [0], theirs, [0])
    first.deregister()
    with pytest.raises(agents.nixlNotFoundError):
        first.nixl.make_prepped_xfer("WRITE", ours, [0], theirs, [0])
    with pytest.raises(agents.nixlNotFoundError):
        first.nixl.transfer(request)
        first.wait(request)
    assert "memory that we have deregistered" in capfd.readouterr().err
    assert not second.pool.any()


@pytest.mark.fabric
def test_a_read_only_mapping_can_be_read(tmp_path):
    first, second = pair()
    pattern(64 * PAGE, seed=5).tofile(tmp_path / "weights")
    mapped = np.memmap(tmp_path / "weights", mode="r")
    second.register(mapped)
    first.meet(second.card())
    first.move("READ", theirs=[span(mapped)])
    assert np.array_equal(first.pool, mapped)


class OnGpu(Node):
    def __init__(self, seed):
        import torch

        super().__init__()
        self.tensor = torch.from_numpy(pattern(4096, 512, seed=seed)).cuda()
        self.nixl.register_memory(self.tensor)

    def card(self):
        return self.name, self.nixl.get_agent_metadata(), self.tensor.data_ptr()

    def move_rows(self, operation, order):
        ours = [(self.tensor.data_ptr() + 512 * it, 512, 0) for it in order]
        theirs = [(self.far_span + 512 * it, 512, 0) for it in range(len(order))]
        lists = [self.nixl.get_xfer_descs(it, "VRAM") for it in (ours, theirs)]
        request = self.nixl.initialize_xfer(operation, *lists, self.far_name, b"moved")
        self.nixl.transfer(request)
        self.wait(request)

    def contents(self):
        return self.tensor.cpu().numpy()


@pytest.mark.fabric
def test_scattered_rows_move_between_gpus():
    rng = np.random.default_rng(3)
    with gpu_process(OnGpu, 1) as first, gpu_process(OnGpu, 2) as second:
        first.meet(second.card())
        for operation in "WRITE", "READ":
            order = rng.permutation(4096).tolist()
            first.move_rows(operation, order)
            assert second.hear(1)[0][1] == b"moved"
            assert np.array_equal(first.contents()[order], second.contents())
