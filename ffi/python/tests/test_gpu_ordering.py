"""Transfers that follow CUDA streams, and streams that follow transfers.

Each scenario runs in a shared process, so that a stream which is never released fails the test
instead of hanging the run. See test_gpu.py for how to run these.
"""

import ctypes
import importlib
import threading
import time
import weakref

import numpy as np
import pytest
from support import Remote, Server, eventually, gpu_process, pattern

import fanrail
from fanrail import Pages

pytestmark = pytest.mark.gpu

LAYERS, PAGES, PAGE_BYTES = 4, 128, 1024
#: About a quarter of a second.
SLEEP_CYCLES = 500_000_000
PATHS = pytest.mark.parametrize("path", ["direct", "packed", "staged"])


class Pair:
    """Two engines in one process. `sender` writes `source` to `sink`, which is the receiver's."""

    def __init__(self, is_saturated=False):
        self.torch = torch = importlib.import_module("torch")
        self.is_saturated = is_saturated
        self.expected = pattern(LAYERS, PAGES, PAGE_BYTES, seed=1)
        self.content = torch.from_numpy(self.expected).cuda()
        self.source, self.sink, self.seen = (torch.zeros_like(self.content) for _ in range(3))
        self.stream, self.model_stream = torch.cuda.Stream(), torch.cuda.Stream()
        self.matrix = torch.ones(8192, 8192, dtype=torch.bfloat16, device="cuda")
        self.product = torch.empty_like(self.matrix)

        settings = {"provider": "efa", "gpus": [0], "staged": True, "deadline": 10}
        self.sender, self.receiver = fanrail.Engine(**settings), fanrail.Engine(**settings)
        self.local, self.published = (
            self.sender.register(self.source),
            self.receiver.register(self.sink),
        )
        self.published.publish("kv", "write")
        self.to_receiver = self.sender.connect(self.receiver.address)
        self.to_sender = self.receiver.connect(self.sender.address)
        self.remote = self.to_receiver.region("kv")

        # CUDA loads a kernel at its first launch, and that may wait for a held stream.
        with torch.cuda.stream(self.stream):
            torch.cuda._sleep(1)
            self.copy(self.sink, self.seen)
            self.copy(self.sink[1], self.seen[1])
        self.multiply(1)
        torch.cuda.synchronize()

    def copy(self, src, dst):
        """By a kernel, as a model would."""
        self.torch.add(src, 0, out=dst)

    def multiply(self, times):
        with self.torch.cuda.stream(self.model_stream):
            for _ in range(times):
                self.torch.mm(self.matrix, self.matrix, out=self.product)

    def reset(self, is_filled):
        self.torch.cuda.synchronize()
        for tensor in self.source, self.sink, self.seen:
            tensor.zero_()
        if is_filled:
            self.source.copy_(self.content)
        self.torch.cuda.synchronize()
        if self.is_saturated:
            self.multiply(300)

    def write(self, path, **options):
        stride = PAGES * PAGE_BYTES
        layout = Pages(PAGE_BYTES, range(PAGES), range(PAGES), layers=(LAYERS, stride, stride))
        return self.to_receiver.write(self.local, self.remote, layout, path=path, **options)

    def is_right(self, tensor):
        return np.array_equal(tensor.cpu().numpy(), self.expected)

    def follow_a_slow_kernel(self, path, condition):
        self.reset(is_filled=False)
        with self.torch.cuda.stream(self.stream):
            self.torch.cuda._sleep(SLEEP_CYCLES)
            self.copy(self.content, self.source)
        event = self.stream.record_event()
        options = {
            "event": {"after_event": event},
            "raw event": {"after_event": event.cuda_event},
            "stream": {"after_stream": self.stream},
            "raw stream": {"after_stream": self.stream.cuda_stream},
        }
        transfer = self.write(path, **options[condition])
        assert not event.query(), "the source was ready too soon to show anything"
        assert transfer.wait().path == path
        assert self.is_right(self.sink)

    def drop_the_event_and_the_transfer(self):
        self.reset(is_filled=False)
        with self.torch.cuda.stream(self.stream):
            self.torch.cuda._sleep(SLEEP_CYCLES)
            self.copy(self.content, self.source)
        event = Handle(self.stream.record_event())
        alive = weakref.ref(event)
        with self.to_sender.ticket(deadline=10) as ticket:
            self.write("direct", after_event=event, ticket=ticket.id)
            del event
            time.sleep(0.05)
            assert alive() is not None
            ticket.wait()
        assert self.is_right(self.sink)

    def follow_a_graph(self, path):
        counter, graph = fanrail.Counter("cuda:0"), self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            for layer in range(LAYERS):
                self.torch.cuda._sleep(SLEEP_CYCLES // 20)
                self.copy(self.content[layer], self.source[layer])
                counter.advance(self.torch.cuda.current_stream())
        for replay in range(2):
            self.reset(is_filled=False)
            assert counter.value == replay * LAYERS
            transfer = self.write(path, layer_by_layer=(counter, counter.value, 1))
            assert transfer.wait_timeout(0.05) is None
            with self.torch.cuda.stream(self.stream):
                graph.replay()
            assert transfer.wait().path == path
            assert self.is_right(self.sink)

    def hold(self, handle):
        """Queues a copy of the sink behind the handle, and shows that it waits."""
        handle.hold_stream(self.stream)
        with self.torch.cuda.stream(self.stream):
            self.copy(self.sink, self.seen)
        time.sleep(0.1)
        assert not self.stream.query()

    def release_by_arrival(self, path):
        self.reset(is_filled=True)
        with self.to_sender.ticket(deadline=10) as ticket:
            self.hold(ticket)
            transfer = self.write(path, ticket=ticket.id)
            eventually(self.stream.query)
            assert (ticket.wait().path, transfer.wait().path) == (path, path)
        assert self.is_right(self.seen)

    def release_by_a_transfer(self, path):
        self.reset(is_filled=True)
        counter = fanrail.Counter("host")
        with self.write(path, layer_by_layer=(counter, 0, LAYERS)) as transfer:
            self.hold(transfer)
            counter.advance_now()
            eventually(self.stream.query)
        assert transfer.wait().path == path
        assert self.is_right(self.seen)

    def release_by_revoking(self):
        self.reset(is_filled=True)
        with self.to_sender.ticket() as ticket:
            self.hold(ticket)
            ticket.revoke()
            eventually(self.stream.query)
            with pytest.raises(fanrail.RevokedError):
                ticket.wait()

    def free_memory_during(self, action):
        """The free waits for the held stream, and the driver blocks launches until it returns."""
        driver = ctypes.CDLL("libcuda.so.1")
        threading.Timer(0.2, action).start()
        assert driver.cuMemFree_v2(self.spare) == 0

    def allocate_spare(self):
        self.reset(is_filled=True)
        driver, self.spare = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
        assert driver.cuMemAlloc_v2(ctypes.byref(self.spare), ctypes.c_size_t(64 << 20)) == 0

    def block_our_kernels(self):
        self.allocate_spare()
        counter = fanrail.Counter("host")
        with self.to_sender.ticket(deadline=10) as ticket:
            self.hold(ticket)
            self.write("packed", ticket=ticket.id, layer_by_layer=(counter, 0, LAYERS))
            self.free_memory_during(counter.advance_now)
            with pytest.raises(fanrail.CudaError, match="released early"):
                ticket.wait()

    def flush_during_a_free(self):
        """Nothing is written, because soft-efa's own copies to a GPU would wait for the free."""
        self.allocate_spare()
        with self.to_sender.ticket(deadline=10) as ticket:
            self.hold(ticket)
            self.free_memory_during(ticket.revoke)
            with pytest.raises(fanrail.RevokedError):
                ticket.wait()

    def hold_too_many(self):
        self.reset(is_filled=True)
        with self.to_sender.ticket() as ticket:
            for _ in range(7):
                ticket.hold_stream(self.torch.cuda.Stream())
            with pytest.raises(fanrail.LimitExceededError, match="MAX_CONNECTIONS"):
                ticket.hold_stream(self.torch.cuda.Stream())

    def hold_for(self, address):
        self.reset(is_filled=True)
        self.ticket = self.receiver.connect(address).ticket(deadline=20)
        self.hold(self.ticket)

    def release_by_loss(self):
        eventually(self.stream.query)
        with pytest.raises(ConnectionError):
            self.ticket.wait()


class Handle:
    """An event that can be watched by a weak reference."""

    def __init__(self, event):
        self.event, self.cuda_event = event, event.cuda_event


@pytest.fixture(scope="module", params=["default", "one connection, saturated"])
def run(request):
    """Runs a scenario of `Pair`, and says whether it ran. With one connection it may be refused."""
    is_tight = request.param != "default"
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": "1" if is_tight else "8"}
    with gpu_process(Pair, is_tight, **env) as pair:

        def run(scenario, *arguments):
            try:
                getattr(pair, scenario)(*arguments)
            except fanrail.UnavailableError as refusal:
                reasons = "CUDA_DEVICE_MAX_CONNECTIONS", "no path can carry"
                if not (is_tight and any(it in str(refusal) for it in reasons)):
                    raise
                return False
            return True

        yield run


@pytest.mark.parametrize(
    ("path", "condition"),
    [
        ("direct", "event"),
        ("direct", "raw stream"),
        ("packed", "event"),
        ("packed", "stream"),
        ("staged", "raw event"),
        ("staged", "stream"),
    ],
)
def test_only_finished_data_leaves(run, path, condition):
    run("follow_a_slow_kernel", path, condition)


def test_an_event_outlives_a_dropped_transfer(run):
    run("drop_the_event_and_the_transfer")


@PATHS
def test_layers_follow_a_replayed_graph(run, path):
    run("follow_a_graph", path)


@PATHS
def test_arrival_releases_a_stream(run, path):
    run("release_by_arrival", path)


def test_arrival_releases_a_stream_on_a_flushed_gpu():
    with gpu_process(Pair, FANRAIL_FLUSH="on") as pair:
        pair.release_by_arrival("direct")
        pair.release_by_arrival("packed")
        pair.flush_during_a_free()


def test_the_end_of_a_transfer_releases_a_stream(run):
    run("release_by_a_transfer", "packed")


def test_revoking_releases_a_stream(run):
    run("release_by_revoking")


def test_a_stream_that_blocks_our_kernels_is_released_and_its_ticket_fails(run):
    run("block_our_kernels")


def test_holds_leave_a_queue_for_our_kernels(run):
    run("hold_too_many")


def test_a_killed_peer_releases_a_stream(run):
    with Remote(Server, provider="efa", gpus=[]) as peer:
        if run("hold_for", peer.address()):
            peer.kill()
            assert run("release_by_loss")
