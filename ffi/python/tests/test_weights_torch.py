"""What `fanrail.weights` does for PyTorch alone."""

import io

import pytest
from support import gpu_process

import fanrail
from fanrail import StaleRegionError, _fanrail
from fanrail.weights import Publisher, Replica, Shard, _plan, pull

torch = pytest.importorskip("torch", reason="the tests of tensors need PyTorch")


@pytest.fixture
def publisher(loop_engine):
    with Publisher(loop_engine, "m") as publisher:
        yield publisher


def test_pulled_tensors_are_saved_and_trained_as_any_others(publisher, loop_engine, myself):
    model = {"proj": torch.ones(800, 8, dtype=torch.bfloat16), "scale": torch.ones(8)}
    publisher.publish(1, model)
    pulled, file = pull(loop_engine, myself, "m").tensors, io.BytesIO()
    assert [it.untyped_storage().nbytes() for it in pulled.values()] == [12800, 32]
    torch.save(pulled, file)
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), model)
    scale = pulled["scale"].requires_grad_()
    loss = (scale * scale).sum()
    pulled["proj"].zero_()
    loss.backward()
    assert scale.grad.tolist() == [2] * 8


CHANGES = {
    "step": lambda it: torch.optim.SGD([it], lr=1).step(),
    "fused step": lambda it: torch.optim.AdamW([it], fused=True).step(),
    "view": lambda it: it.detach()[1:].zero_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_mid_pull_fails_it_unless_a_snapshot_is_published(
    publisher, loop_engine, myself, change
):
    weight, into = torch.nn.Parameter(torch.ones(4)), {"w": torch.zeros(4)}
    weight.grad = torch.ones(4)

    def progress(done, _):
        if not done:
            CHANGES[change](weight)

    publisher.publish(1, {"w": weight.detach()})
    with pytest.raises(StaleRegionError, match="withdrawn, or changed"):
        pull(loop_engine, myself, "m", into=into, progress=progress)
    assert not into["w"].any()
    published = weight.tolist()
    publisher.publish(2, {"w": weight.detach()}, snapshot=True)
    assert pull(loop_engine, myself, "m", into=into, progress=progress).version == "2"
    assert into["w"].tolist() == published


def reallocate(tensor):
    tensor.untyped_storage().resize_(1 << 20)
    tensor += 1
    return tensor


@pytest.mark.parametrize(
    "change",
    [
        lambda it: it.t_(),
        lambda it: it.resize_(2, 2),
        lambda it: it.view(torch.float64),
        lambda it: it.conj(),
        torch._neg_view,
        lambda it: setattr(it, "data", it * 2) or it,
        reallocate,
    ],
)
def test_the_same_memory_is_laid_out_anew_if_it_means_other_values(
    publisher, loop_engine, myself, change
):
    tensor = torch.randn(3, 3, dtype=torch.complex64)
    for step in range(4):
        publisher.publish(step, {"w": tensor})
        pulled = pull(loop_engine, myself, "m").tensors["w"]
        torch.testing.assert_close(pulled, tensor, rtol=0, atol=0, equal_nan=True)
        publisher.withdraw()
        tensor = change(tensor)


@pytest.mark.parametrize("last", [0, 1, 40])
def test_the_native_comparison_sees_a_change_in_any_tensor_of_a_long_list(last):
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("the native comparison needs a PyTorch with DLPack's C interface")
    others = [torch.nn.Parameter(torch.ones([2] * (at % 3))) for at in range(last)]
    memory = torch.randn(4, 4, dtype=torch.complex64)
    layouts = _fanrail.TensorLayouts([*others, memory[:3, :3]])
    assert layouts.surely_match([it.detach() for it in others] + [memory[:3, :3]])
    assert not layouts.surely_match(others)
    for changed in [
        memory[1:, :3],
        memory[:2, :3],
        memory[:3, :3].t(),
        memory[:3, :3, None],
        memory[:3, :3].conj(),
        torch._neg_view(memory[:3, :3]),
        memory.view(torch.float64)[:3, :3],
        torch.from_numpy(memory.numpy())[:3, :3],
        memory[:3, :3].to("meta"),
        memory[:3, :3].to_sparse(),
        None,
    ]:
        assert not layouts.surely_match([*others, changed])


def test_tied_tensors_are_each_watched(publisher, loop_engine, myself):
    embedding = torch.ones(4)
    head = embedding.data  # It has a version counter of its own.
    publisher.publish(1, {"embedding": embedding, "head": head})
    head += 1
    with pytest.raises(StaleRegionError):
        pull(loop_engine, myself, "m")


def test_autograd_hears_of_each_tensor_before_a_pull_writes_to_it(
    publisher, loop_engine, myself, monkeypatch
):
    monkeypatch.setattr(_plan, "BLOCK_BYTES", 64)
    into = {f"w{at}": torch.zeros(1 + at % 50) for at in range(100)}
    publisher.publish(1, {name: it + 1 for name, it in into.items()})

    def progress(*_):
        assert all(it._version for it in into.values() if it.any())

    pull(loop_engine, myself, "m", into=into, in_place=True, progress=progress)
    assert all(it._version and it.all() for it in into.values())


@pytest.mark.parametrize("device", ["cpu", " Host", torch.device("cpu")], ids=repr)
def test_a_step_and_a_device_may_be_given_as_pytorch_has_them(
    publisher, loop_engine, myself, device
):
    publisher.publish(torch.tensor(5), {"w": torch.ones(2)})
    assert pull(loop_engine, myself, "m", version=5, device=device).tensors["w"].tolist() == [1, 1]


def test_the_step_of_another_model_withdraws_nothing(publisher, loop_engine, myself):
    publisher.publish(1, {"w": torch.ones(4)})
    other = torch.nn.Parameter(torch.ones(4))
    other.grad = torch.ones(4)
    CHANGES["step"](other)
    assert pull(loop_engine, myself, "m").version == "1"


def test_a_replica_whose_tensors_have_changed_serves_them_no_more(publisher, loop_engine, engine):
    publisher.publish(1, {"w": torch.ones(4)})
    with Replica(engine, loop_engine.address, "m", in_place=True, serve=True) as replica:
        tensor = replica.pull().tensors["w"]
        assert pull(loop_engine, engine.address, "m").tensors["w"].tolist() == [1] * 4
        tensor += 1
        with pytest.raises(StaleRegionError):
            pull(loop_engine, engine.address, "m")


class OnGpu:
    """A rank of a trainer, or a replica."""

    def __init__(self, rank=0):
        self.engine, self.rank = fanrail.Engine(), rank
        self.publisher = Publisher(self.engine, "m", rank=rank, ranks=2)
        self.tensors, self.replica = None, None

    @staticmethod
    def model(step):
        torch.manual_seed(step)
        shapes = {"big": (1024, 2048)} | {f"small{at}": (4, 6) for at in range(40)}
        return {name: torch.rand(it).to("cuda:0", torch.bfloat16) for name, it in shapes.items()}

    def publish(self, step, snapshot):
        self.publisher.withdraw()
        mine = {name: it.chunk(2)[self.rank].clone() for name, it in self.model(step).items()}
        self.tensors = self.tensors or mine
        torch._foreach_copy_(list(self.tensors.values()), list(mine.values()))
        shards = dict.fromkeys(mine, Shard(0, self.rank, 2))
        self.publisher.publish(step, self.tensors, shards=shards, snapshot=snapshot)
        return self.engine.address

    def follow(self, sources, step, in_place):
        whole = self.model(step)
        shards = dict.fromkeys(whole, Shard(1, 1, 2))
        self.replica = self.replica or Replica(
            self.engine, sources, "m", shards=shards, device="cuda:0", in_place=in_place, serve=True
        )
        pulled = self.replica.pull(step).tensors
        torch.testing.assert_close(pulled, {name: it.chunk(2, 1)[1] for name, it in whole.items()})
        return self.engine.address


@pytest.mark.gpu
def test_shards_go_from_gpus_through_a_replica_to_another():
    with (
        gpu_process(OnGpu, 0) as first,
        gpu_process(OnGpu, 1) as second,
        gpu_process(OnGpu) as near,
        gpu_process(OnGpu) as far,
    ):
        for step in range(3):
            sources = [first.publish(step, snapshot=False), second.publish(step, snapshot=True)]
            assert far.follow([near.follow(sources, step, True)], step, False)
