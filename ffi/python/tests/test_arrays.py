"""What can be registered, and for how long it is kept."""

import array
import ctypes
import gc
import mmap
import weakref

import numpy as np
import pytest
from support import pattern

import fanrail
from fanrail import InvalidArgumentError
from fanrail.weights import Publisher, Replica


class DLPackOnly:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldDLPackOnly(DLPackOnly):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class CudaInterfaceOnly:
    """The engine asks CUDA where an address is, so this passes as host memory."""

    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = array.__array_interface__


PROTOCOLS = [memoryview, DLPackOnly, OldDLPackOnly, CudaInterfaceOnly]
cube = np.arange(120, dtype=np.float32).reshape(4, 5, 6)


@pytest.mark.parametrize("wrap", PROTOCOLS)
@pytest.mark.parametrize(
    "view",
    [cube, cube.transpose(2, 0, 1), cube[1:3], cube[:, None], cube[2, 3, 1:2], cube[0, 0, 0, ...]],
    ids=["whole", "permuted", "slice", "unit axis", "one element", "no dimensions"],
)
def test_a_dense_array_is_registered_in_place(loop_engine, wrap, view):
    with loop_engine.register(wrap(view)) as region:
        assert (region.address, region.size) == (view.ctypes.data, view.nbytes)
        assert (region.device, region.gpu_registration) == ("host", None)
        assert region.copy_out(0, region.size) == view.ravel(order="K").tobytes()


@pytest.mark.parametrize("wrap", PROTOCOLS)
@pytest.mark.parametrize(
    ("view", "why"),
    [
        (cube[:, :, ::2], "not contiguous"),
        (cube[:, 1:], "not contiguous"),
        (cube[::-1], "not contiguous"),
        (np.lib.stride_tricks.as_strided(cube, (3, 4), (0, 4)), "not contiguous"),
        (cube[:, :0], "empty"),
    ],
)
def test_an_array_with_gaps_or_no_bytes_is_refused(loop_engine, wrap, view, why):
    with pytest.raises(InvalidArgumentError, match=why):
        loop_engine.register(wrap(view))


@pytest.mark.parametrize(
    "memory",
    [
        bytearray(64),
        array.array("d", range(8)),
        mmap.mmap(-1, 64),
        (ctypes.c_int16 * 32)(),
        np.zeros(8, "datetime64[ns]"),
        np.zeros(8, [("Order", "i4"), ("Offset", "f4")]),
    ],
    ids=lambda memory: type(memory).__name__,
)
def test_other_buffers_are_registered_in_place(loop_engine, memory):
    with loop_engine.register(memory) as region:
        region.copy_in(60, b"tail")
    data = memory.tobytes() if isinstance(memory, np.ndarray) else bytes(memory)
    assert (region.size, data[60:]) == (64, b"tail")


def test_what_is_not_plain_memory_is_refused(loop_engine):
    for memory in np.array([None]), np.zeros(2, [("when", "M8[s]"), ("what", "O")]):
        with pytest.raises(InvalidArgumentError, match=r"objects|plain data"):
            loop_engine.register(memory)
    for memory in "text", [1, 2], None, 4096:
        with pytest.raises(TypeError):
            loop_engine.register(memory)


def test_a_masked_array_is_refused_wherever_it_enters(loop_engine, myself):
    masked = np.ma.array([1, 2], mask=[False, True])
    for call in [
        lambda: loop_engine.register(masked),
        lambda: loop_engine.alloc("host", 16).copy_in(0, masked),
        lambda: myself.send(masked),
        lambda: fanrail.Indices(masked),
        lambda: Publisher(loop_engine, "masked").publish(1, {"w": masked}),
    ]:
        with pytest.raises(InvalidArgumentError, match="masked"):
            call()
    assert loop_engine.register(masked.data).size == 16


@pytest.mark.parametrize("wrap", [memoryview, DLPackOnly, CudaInterfaceOnly])
def test_a_read_only_array_is_registered_as_read_only(loop_engine, myself, wrap):
    source = np.frombuffer(b"constant", np.uint8)
    with loop_engine.register(wrap(source)) as region, loop_engine.alloc("host", 8) as copy:
        with pytest.raises(fanrail.RefusedError, match="read-only"):
            region.publish("constant", "write")
        with pytest.raises(fanrail.RefusedError, match="read-only"):
            region.copy_in(0, b"x")
        region.publish("constant", "read")
        myself.read(copy, myself.region("constant"), fanrail.Layout.range(0, 0, 8)).wait()
        assert copy.copy_out(0, 8) == b"constant"


@pytest.mark.parametrize("wrap", PROTOCOLS)
@pytest.mark.parametrize("ending", ["close", "drop", "with"])
def test_an_array_lives_as_long_as_its_region(loop_engine, wrap, ending):
    memory = pattern(1 << 20, seed=1)
    alive, region = weakref.ref(memory), loop_engine.register(wrap(memory))
    del memory
    gc.collect()
    assert region.copy_out(0, 1 << 20) == pattern(1 << 20, seed=1).tobytes()
    assert alive() is not None

    if ending == "close":
        region.close()
    elif ending == "drop":
        del region
    else:
        with region:
            pass
    assert alive() is None


def test_a_registered_buffer_cannot_be_resized(loop_engine):
    memory = bytearray(64)
    with loop_engine.register(memory), pytest.raises(BufferError):
        memory.extend(bytes(1 << 20))
    memory.extend(bytes(1 << 20))


@pytest.mark.parametrize("is_published", [False, True], ids=["registered", "published"])
def test_the_memory_under_an_array_cannot_be_freed(loop_engine, is_published):
    def use(array):
        if not is_published:
            return loop_engine.register(array)
        publisher = Publisher(loop_engine, "kept")
        publisher.publish(1, {"w": array})
        return publisher

    whole, mapping = np.zeros(64), mmap.mmap(-1, 64)
    with use(whole[8:]), pytest.raises(ValueError, match="cannot resize"):
        whole.resize(1 << 20, refcheck=False)
    with use(np.ndarray(64, np.uint8, mapping)[8:]), pytest.raises(BufferError):
        mapping.close()
    whole.resize(1 << 20, refcheck=False)
    mapping.close()


def test_the_memory_under_a_replicas_array_cannot_be_freed(loop_engine):
    mapping = mmap.mmap(-1, 64)
    with Publisher(loop_engine, "kept") as publisher:
        publisher.publish(1, {"w": np.ones(64, np.uint8)})
        into = {"w": np.ndarray(64, np.uint8, mapping)}
        with Replica(loop_engine, loop_engine.address, "kept", into=into) as replica:
            replica.pull()
            with pytest.raises(BufferError):
                mapping.close()
    assert mapping[:] == b"\1" * 64
    mapping.close()


def test_a_raw_address_keeps_its_owner(loop_engine):
    memory = pattern(100, seed=1)
    alive = weakref.ref(memory)
    region = loop_engine.register(memory.ctypes.data + 1, 99, owner=memory, read_only=True)
    del memory
    assert region.copy_out(0, 99) == alive()[1:].tobytes()
    with pytest.raises(fanrail.RefusedError):
        region.copy_in(0, b"x")
    region.close()
    assert alive() is None
    with pytest.raises(fanrail.StaleRegionError):
        region.copy_out(0, 1)


@pytest.mark.parametrize(("address", "size"), [(0, 8), (8, 8), (-1, 8), (2**63, 2**63), (4096, 0)])
def test_a_raw_address_that_is_not_memory_is_refused(loop_engine, address, size):
    with pytest.raises((InvalidArgumentError, fanrail.OutOfRangeError)):
        loop_engine.register(address, size)


def test_copies_stay_inside_the_region(loop_engine):
    with loop_engine.alloc("host", 16) as region:
        for offset, size in (1, 16), (0, 2**62), (2**64 - 1, 2), (-1, 1):
            with pytest.raises(fanrail.OutOfRangeError):
                region.copy_out(offset, size)
        with pytest.raises(fanrail.OutOfRangeError):
            region.copy_in(15, b"ab")
        with pytest.raises(InvalidArgumentError, match="C-contiguous"):
            region.copy_in(0, np.ones((2, 2), np.uint8).T)
        assert region.copy_out(0, 16) == bytes(16)
