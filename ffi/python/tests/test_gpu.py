"""GPU memory between two processes, over an EFA device or soft-efa.

Run these with soft-efa in LD_PRELOAD where there is no device, and a libfabric with CUDA support in
FANRAIL_LIBFABRIC. Neither library is imported here, so that each process starts CUDA afresh.
"""

import importlib
import math

import numpy as np
import pytest
from support import EXPANDABLE, Remote, gpu_process, has_gpu, is_installed, pattern

import fanrail
from fanrail import Layout, Pages

pytestmark = pytest.mark.gpu

MIB = 1 << 20
PAGE_BYTES = 8 << 10
GUARD = 0xEE


class CudaInterfaceOnly:
    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


class Side:
    """Registers views of a GPU allocation, and keeps the rest of it as a guard."""

    def __init__(self, library):
        self.lib, self.is_torch = importlib.import_module(library), library == "torch"
        self.engine = fanrail.Engine(provider="efa")
        self.region = None

    def address(self):
        return self.engine.address

    def connect(self, address):
        self.peer = self.engine.connect(address)

    def lend(self, form, start, size, seed):
        """Bytes `start` to `start + size` of a new allocation hold a pattern, or zeros."""
        if self.region is not None:
            self.region.close()
        self.region = self.whole = None
        content = np.full(start + size + 4096, GUARD, np.uint8)
        content[start : start + size] = pattern(size, seed=seed) if seed else 0
        self.bounds = start, start + size
        if self.is_torch:
            self.whole = self.lib.from_numpy(content).cuda()
            self.lib.cuda.synchronize()
            address = self.whole.data_ptr()
        else:
            self.whole = self.lib.asarray(content)
            self.lib.cuda.Device().synchronize()
            address = self.whole.data.ptr
        self.region = self.engine.register(self.shape(form, self.whole[start : start + size]))
        self.region.publish("kv", "read_write")
        assert (self.region.address, self.region.size) == (address + start, size)
        return self.region.device, self.region.gpu_registration

    def shape(self, form, view):
        if form == "bytes":
            return view
        if form == "interface":
            return CudaInterfaceOnly(view)
        if form == "permuted":
            return view.reshape(2, -1, 64).swapaxes(0, 1)
        if form == "parameter":
            return self.lib.nn.Parameter(view.view(self.lib.bfloat16))
        return view.view(getattr(self.lib, form))

    def segments_are_expandable(self):
        return any(it["is_expandable"] for it in self.lib.cuda.memory_snapshot())

    def grant(self):
        self.ticket = self.peer.ticket()
        return self.ticket.id

    def arrival(self):
        return self.ticket.wait().bytes

    def move(self, operation, src, dst, ticket):
        """Whole pages as listed, and then the bytes after the last one."""
        remote, paged = self.peer.region("kv"), len(src) * PAGE_BYTES
        tail = self.region, remote, Layout.range(paged, paged, self.region.size - paged)
        pages, start = Pages(PAGE_BYTES, src, dst), getattr(self.peer, operation)
        return (
            start(self.region, remote, pages, and_=[tail], ticket=ticket, path="direct")
            .wait()
            .bytes
        )

    def wrong_bytes(self, seed, src, dst):
        """Reads back through the array's own library."""
        actual = self.whole.cpu().numpy() if self.is_torch else self.whole.get()
        start, end = self.bounds
        expected, source = np.full_like(actual, GUARD), pattern(end - start, seed=seed)
        expected[start:end] = source
        paged = len(src) * PAGE_BYTES
        pages = expected[start : start + paged].reshape(-1, PAGE_BYTES)
        pages[dst] = source[:paged].reshape(-1, PAGE_BYTES)[src]
        return int(np.count_nonzero(actual != expected))

    def index_by_gpu_array(self):
        Pages(1, self.whole[:1], [0])

    def round_trip_own_memory(self):
        with self.engine.alloc("cuda:0", MIB) as region:
            region.copy_in(5, b"on the GPU")
            return region.copy_out(4, 11)


@pytest.fixture(scope="module")
def sides(request):
    library, allocator = request.param
    if not (is_installed(library) and has_gpu()):
        pytest.skip(f"the tests of {library}'s GPU memory need it, and a GPU")
    env = {"PYTORCH_CUDA_ALLOC_CONF": allocator}
    with (
        Remote(Side, library, env=env, patience=120) as initiator,
        Remote(Side, library, env=env, patience=120) as owner,
    ):
        owner.connect(initiator.address())
        initiator.connect(owner.address())
        yield initiator, owner, allocator


def hand_over(sides, form, start, size):
    initiator, owner, _ = sides
    rng = np.random.default_rng(size)
    src, dst = (rng.permutation(math.ceil(size / PAGE_BYTES) - 1) for _ in range(2))
    for seed, operation, source, sink in (
        (1, "write", initiator, owner),
        (2, "read", owner, initiator),
    ):
        for device, method in source.lend(form, start, size, seed), sink.lend(form, start, size, 0):
            assert device == "cuda:0"
            assert method in ("dma_buf", "address")
        assert initiator.move(operation, src, dst, owner.grant()) == size
        assert owner.arrival() == size
        assert sink.wrong_bytes(seed, src, dst) == 0


TORCH = pytest.mark.parametrize(
    "sides", [("torch", ""), ("torch", EXPANDABLE)], ids=["default", "expandable"], indirect=True
)
CUPY = pytest.mark.parametrize("sides", [("cupy", "")], ids=["cupy"], indirect=True)


# An expandable segment grows by mappings of 20 MiB.
@TORCH
@pytest.mark.parametrize(
    ("form", "start", "size"),
    [
        pytest.param("bfloat16", 0, 96 * MIB, id="several segments"),
        pytest.param("bytes", 19 * MIB + 1237, 24 * MIB + 3, id="unaligned slice"),
        pytest.param("bytes", 3, 20_001, id="small"),
        pytest.param("float8_e4m3fn", 512, 2 * MIB, id="fp8"),
        pytest.param("parameter", 0, 2 * MIB, id="parameter"),
        pytest.param("permuted", 0, 2 * MIB, id="permuted"),
        pytest.param("interface", 64, 2 * MIB, id="array interface"),
    ],
)
def test_tensors_move_between_processes(sides, form, start, size):
    hand_over(sides, form, start, size)
    initiator, _, allocator = sides
    assert initiator.segments_are_expandable() == (allocator == EXPANDABLE)


@CUPY
@pytest.mark.parametrize(
    ("form", "start", "size"),
    [
        ("float16", 0, 32 * MIB),
        ("bytes", 1237, 3 * MIB + 5),
        ("permuted", 0, 2 * MIB),
        ("interface", 64, 2 * MIB),
    ],
)
def test_cupy_arrays_move_between_processes(sides, form, start, size):
    hand_over(sides, form, start, size)


@CUPY
def test_indices_on_a_gpu_are_refused_and_the_engine_can_allocate_there(sides):
    initiator, _, _ = sides
    initiator.lend("bytes", 0, MIB, 1)
    with pytest.raises(fanrail.InvalidArgumentError, match="on a GPU"):
        initiator.index_by_gpu_array()
    assert initiator.round_trip_own_memory() == b"\0on the GPU"


@pytest.mark.parametrize(
    ("env", "method"),
    [
        ({}, "dma_buf"),
        ({"SOFT_EFA_DMABUF": "0", "FI_HMEM_CUDA_USE_DMABUF": "0"}, "address"),
        ({"FANRAIL_GPU_REGISTRATION": "address", "FI_HMEM_CUDA_USE_DMABUF": "0"}, "address"),
    ],
    ids=["default", "no dma-buf", "forced"],
)
def test_each_way_of_registering_moves_bytes(env, method):
    with gpu_process(Side, "torch", **env) as ours, gpu_process(Side, "torch", **env) as theirs:
        ours.connect(theirs.address())
        theirs.connect(ours.address())
        assert ours.lend("bytes", 0, MIB, 1) == ("cuda:0", method)
        hand_over((ours, theirs, ""), "bytes", 3, 2 * MIB)


def test_memory_that_registers_in_no_way_is_refused():
    with gpu_process(Side, "torch", SOFT_EFA_DMABUF="0", SOFT_EFA_PEERMEM="0") as side:
        with pytest.raises(fanrail.Error, match=r"dma-buf.*FANRAIL_STAGED=1"):
            side.lend("bytes", 0, MIB, 1)
