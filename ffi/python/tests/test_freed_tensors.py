"""Host tensors whose memory the application frees while fanrail uses it."""

import os
import pathlib

import pytest

from fanrail import InvalidArgumentError, Layout, NotFoundError, StaleRegionError, _keep
from fanrail.weights import Publisher, Replica, Shard, pull

torch = pytest.importorskip("torch", reason="the tests of tensors need PyTorch")

#: glibc unmaps a block of this size when it is freed, so a later access crashes.
SHAPE = 4096, 2304

#: Short rows are copied by the publisher's CPU.
NARROW = {"w": Shard(1, 0, 64)}


def free(tensor):
    tensor.untyped_storage().resize_(0)


def free_and_allocate(tensor):
    """As FSDP does. The address is usually the old one, and no version counter rises."""
    free(tensor)
    tensor.untyped_storage().resize_(tensor.nbytes)


FREES = {
    "free": free,
    "free and allocate": free_and_allocate,
    "free natively": lambda it: torch._C.StorageBase.resize_(it.untyped_storage(), 0),
    "grow": lambda it: it.data.resize_(it.numel() + 1),
    "share": lambda it: it.share_memory_(),
}


def is_mapped(address):
    lines = pathlib.Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines)
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


def at_first_progress(call):
    calls = [call]
    return lambda *_: calls and calls.pop()()


@pytest.fixture
def publisher(loop_engine):
    with Publisher(loop_engine, "m") as publisher:
        yield publisher


@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("how", FREES)
def test_a_pull_of_a_freed_tensor_fails(publisher, loop_engine, myself, how, when):
    tensor = torch.ones(SHAPE)
    publisher.publish(1, {"w": tensor})
    progress = at_first_progress(lambda: FREES[how](tensor))
    if when == "before":
        progress()
    # A storage's `resize_` withdraws the version at once. The others are seen when a replica asks.
    is_withdrawn = when == "before" and how in ("free", "free and allocate")
    with pytest.raises(NotFoundError if is_withdrawn else StaleRegionError):
        pull(loop_engine, myself, "m", shards=NARROW, progress=progress)


def test_a_pull_gets_the_published_values_of_a_parameter_whose_data_is_replaced(
    publisher, loop_engine, myself
):
    weight = torch.nn.Parameter(torch.ones(SHAPE))
    publisher.publish(1, {"w": weight})
    progress = at_first_progress(lambda: setattr(weight, "data", torch.zeros(1)))
    assert pull(loop_engine, myself, "m", shards=NARROW, progress=progress).tensors["w"].all()


@pytest.mark.parametrize("is_withdrawn", [False, True])
def test_freeing_gives_the_memory_back_and_the_next_version_is_guarded_too(
    publisher, loop_engine, myself, is_withdrawn
):
    tensor = torch.empty(SHAPE)
    for step in 1, 2:
        publisher.publish(step, {"w": tensor.fill_(step)})
        assert (pull(loop_engine, myself, "m", shards=NARROW).tensors["w"] == step).all()
        if is_withdrawn:
            publisher.withdraw()
        address = tensor.data_ptr()
        free(tensor)
        assert not is_mapped(address)
        tensor.untyped_storage().resize_(tensor.nbytes)


def test_freeing_another_tensor_or_in_a_child_withdraws_nothing(publisher, loop_engine, myself):
    tensor = torch.ones(4)
    publisher.publish(1, {"w": tensor})
    free(torch.ones(4))
    if (child := os.fork()) == 0:
        try:
            free(tensor)
        finally:
            os._exit(tensor.untyped_storage().nbytes())
    assert os.waitpid(child, 0)[1] == 0
    assert pull(loop_engine, myself, "m").tensors["w"].all()


@pytest.mark.parametrize("serve", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_pull_into_a_freed_tensor_fails(publisher, loop_engine, engine, in_place, serve):
    publisher.publish(1, {"w": torch.ones(SHAPE)})
    into = {"w": torch.zeros(SHAPE)}
    options = {"into": into, "in_place": in_place, "serve": serve}
    with Replica(engine, loop_engine.address, "m", **options) as replica:
        with pytest.raises(StaleRegionError if in_place else InvalidArgumentError, match="freed"):
            replica.pull(progress=at_first_progress(lambda: free(into["w"])))
        into["w"].untyped_storage().resize_(into["w"].nbytes)
        assert replica.pull().tensors["w"] is into["w"] and into["w"].all()


@pytest.mark.parametrize("how", FREES)
def test_a_region_keeps_the_memory_that_it_registered(loop_engine, myself, how):
    tensor = torch.ones(SHAPE)
    with loop_engine.register(tensor) as region, loop_engine.alloc("host", 4) as local:
        region.publish(how, "read")
        FREES[how](tensor)
        myself.read(local, myself.region(how), Layout.range(0, 0, 4)).wait()
        assert local.copy_out(0, 4) == torch.ones(1).numpy().tobytes()
        address = region.address
    assert not is_mapped(address)


@pytest.mark.parametrize("kind", ["shared", "in a PyTorch that cannot share an allocation"])
def test_memory_that_cannot_be_kept_cannot_be_resized(loop_engine, monkeypatch, kind):
    tensor = torch.ones(4)
    if kind == "shared":
        tensor.share_memory_()
    else:
        monkeypatch.setattr(_keep, "_sharer", lambda: None)
    with loop_engine.register(tensor), pytest.raises(RuntimeError, match="not resizable"):
        free(tensor)
    assert tensor.is_shared() == (kind == "shared")
