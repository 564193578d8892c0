"""Weights in GPU memory. See test_gpu.py for how to run these.

Each test runs in host memory too, where it needs only PyTorch. Every process makes the same model
from a seed.
"""

import contextlib
import json
import sys
import threading
import types
from unittest import mock

import pytest
from support import EXPANDABLE, PATIENCE_S, Remote, gpu_process

import fanrail
from fanrail import Shard, Slice, weights

torch = pytest.importorskip("torch", reason="the tests of tensors need PyTorch")

#: Two are read where they are. The small ones are so many that a GPU's are copied.
SHAPES = {"embed": (2050, 1024), "qkv": (768, 2048)} | {f"norm{at}": (6, 4) for at in range(20)}

#: A kernel that spins for this many cycles outlasts the start of any transfer.
BUSY_CYCLES = 500_000_000


def model(step, device):
    generator = torch.Generator().manual_seed(step)
    whole = {name: torch.rand(it, generator=generator) for name, it in SHAPES.items()}
    return {name: it.to(device, torch.bfloat16) for name, it in whole.items()}


def assert_same(tensors, expected):
    torch.testing.assert_close(dict(tensors), dict(expected), rtol=0, atol=0)


@pytest.fixture(
    params=[
        pytest.param(("cpu", {}), id="host"),
        pytest.param(("cuda:0", {"FANRAIL_LOCAL": "on"}), id="local", marks=pytest.mark.gpu),
        pytest.param(("cuda:0", {"FANRAIL_LOCAL": "off"}), id="network", marks=pytest.mark.gpu),
        pytest.param(
            ("cuda:0", {"FANRAIL_LOCAL": "off", "PYTORCH_CUDA_ALLOC_CONF": EXPANDABLE}),
            id="expandable",
            marks=pytest.mark.gpu,
        ),
    ]
)
def start(request):
    """Starts an instance of a class in a process, which ends with the test."""
    device, env = request.param
    with contextlib.ExitStack() as stack:

        def start(cls, *arguments):
            if device == "cpu":
                return stack.enter_context(Remote(cls, device, *arguments))
            return stack.enter_context(gpu_process(cls, device, *arguments, **env))

        yield start


class Node:
    def __init__(self, device):
        self.device, self.engine = device, fanrail.Engine()
        self.publisher, self.replica = weights.Publisher(self.engine, "model"), None
        self.tensors = model(0, device)

    @contextlib.contextmanager
    def behind_a_slow_kernel(self):
        """On a GPU, the block's work is left waiting on a stream that is not the current one."""
        if self.device == "cpu":
            yield
            return
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(BUSY_CYCLES)
            yield

    def train(self, step):
        self.values = model(step, self.device)
        with self.behind_a_slow_kernel():
            for name, tensor in self.tensors.items():
                tensor.copy_(self.values[name])

    def publish(self, step, snapshot=False):
        self.publisher.withdraw()
        self.train(step)
        self.publisher.publish(step, self.tensors, snapshot=snapshot)
        if snapshot:
            for tensor in self.tensors.values():
                tensor.zero_()
        return self.engine.address

    def follow(self, source, step, in_place):
        """Work that was queued before the pull must see the old values, and must not land later."""
        old = {name: it.clone() for name, it in self.tensors.items()}
        seen = {name: torch.zeros_like(it) for name, it in old.items()}
        self.replica = self.replica or weights.Replica(
            self.engine, source, "model", into=self.tensors, in_place=in_place, device=self.device
        )
        with self.behind_a_slow_kernel():
            for name, tensor in self.tensors.items():
                seen[name].copy_(tensor)
                tensor.fill_(7)
        self.replica.pull(step)
        assert_same(self.tensors, model(step, self.device))
        assert_same(seen, old)

    def sleep_and_wake(self):
        """With expandable segments, the same addresses get other pages, as after vLLM's sleep."""
        self.publisher.withdraw()
        self.values = None
        storages = {it.untyped_storage(): it.nbytes for it in self.tensors.values()}
        for storage in storages:
            storage.resize_(0)
        if self.device != "cpu":
            torch.cuda.empty_cache()
        for storage, size in storages.items():
            storage.resize_(size)
        for tensor in self.tensors.values():
            tensor.zero_()

    def publish_transposed(self, step):
        self.tensors = {k: it.t().contiguous().t() for k, it in model(step, self.device).items()}
        self.publisher.publish(step, self.tensors)
        return self.engine.address

    def pull_slices(self, source, step):
        whole = model(step, self.device)
        shards = {
            "embed": [Slice(0, 1, 2049), Shard(1, 2, 3)],
            "qkv": Shard(0, 1, 2, parts=(512, 128, 128)),
            "norm3": Slice(-1, 1, 2),
        }
        expected = whole | {
            "embed": whole["embed"][1:2049].tensor_split(3, 1)[2],
            "qkv": torch.cat([it.chunk(2)[1] for it in whole["qkv"].split((512, 128, 128))]),
            "norm3": whole["norm3"][:, 1:2],
        }

        def pull(**options):
            return weights.pull(self.engine, source, "model", shards=shards, **options).tensors

        assert_same(pull(device=torch.device(self.device).type), expected)
        assert_same(pull(), {name: it.cpu() for name, it in expected.items()})
        for buffer in "host", self.device:
            transposed = {name: it.new_zeros(it.shape[::-1]).t() for name, it in expected.items()}
            assert_same(pull(into=transposed, device=buffer), expected)

    def scale(self, name):
        self.tensors[name].mul_(2)

    def fail_to_pull(self, source):
        with pytest.raises(fanrail.StaleRegionError):
            weights.pull(self.engine, source, "model", into=self.tensors, device=self.device)
        assert_same(self.tensors, model(0, self.device))


@pytest.mark.parametrize("snapshot", [False, True], ids=["live-in_place", "snapshot-buffered"])
def test_updates_wait_for_every_stream_and_outlast_a_sleep(start, snapshot):
    trainer, replica = start(Node), start(Node)
    for step in range(1, 5):
        replica.follow(trainer.publish(step, snapshot), step, in_place=not snapshot)
        if step > 1:
            trainer.sleep_and_wake()
            replica.sleep_and_wake()


def test_slices_and_transposed_tensors_arrive_and_changed_ones_do_not(start):
    trainer, replica = start(Node), start(Node)
    replica.pull_slices(source := trainer.publish(1), 1)
    trainer.scale("embed")
    replica.fail_to_pull(source)
    replica.pull_slices(trainer.publish_transposed(2), 2)


class Rank:
    """One of two ranks of FSDP2. They never talk to each other, so their group is a fake."""

    def __init__(self, device, rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.testing._internal.distributed.fake_pg import FakeStore

        self.device, self.rank, self.engine = device, rank, fanrail.Engine()
        torch.distributed.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
        mesh = init_device_mesh(torch.device(device).type, (2,))
        self.net = fully_shard(torch.nn.ParameterDict(model(1, device)), mesh=mesh)
        self.twin = fully_shard(torch.nn.ParameterDict(model(0, device)), mesh=mesh)
        self.publisher = weights.Publisher(self.engine, "model", rank=rank, ranks=2)

    def publish(self, step):
        self.publisher.publish(step, self.net.state_dict())
        return self.engine.address

    def step(self):
        """Makes every value 0."""
        for parameter in self.net.parameters():
            parameter.grad = parameter.detach().clone()
        torch.optim.SGD(self.net.parameters(), lr=1).step()

    def check(self, sources, scale):
        whole = {name: it * scale for name, it in model(1, self.device).items()}
        columns = dict.fromkeys(whole, Shard(1, self.rank, 2))
        pulled = weights.pull(self.engine, sources, "model", shards=columns, device=self.device)
        assert_same(pulled.tensors, {name: it.chunk(2, 1)[self.rank] for name, it in whole.items()})
        into = self.twin.state_dict()
        weights.pull(self.engine, sources, "model", into=into, in_place=not scale)
        rows = {name: it.chunk(2)[self.rank] for name, it in whole.items()}
        assert_same({name: it.to_local() for name, it in into.items()}, rows)


def test_the_dtensors_of_fsdp2_are_published_and_filled_as_they_are(start):
    ranks = [start(Rank, it) for it in range(2)]
    sources = [it.publish(1) for it in ranks]
    ranks[0].check(sources, 1)
    for rank in ranks:
        rank.step()
    with pytest.raises(fanrail.NotFoundError):
        ranks[0].check(sources, 1)
    ranks[1].check([it.publish(2) for it in ranks], 0)


def cast(name, tensor):
    """As a loader of a second rank of two, in a server that runs FP8."""
    part = tensor.t().chunk(2)[1] if name == "qkv" else tensor.chunk(2)[1]
    return part.to(torch.float8_e4m3fn)


class Model:
    """Takes the place of the class that knows vLLM, so that a worker runs without it."""

    quantizes_while_loading = True
    must_be_equal = list

    def __init__(self, module, _config):
        self.module = module

    def trace(self, catalog, device, _strict):
        from fanrail.weights.vllm._needs import Needs

        def load(tensors):
            for name, tensor in tensors:
                torch.empty_like(self.module.fp8[name], device="meta").copy_(cast(name, tensor))

        return Needs(catalog, load, device)

    def load(self, tensors):
        for name, tensor in tensors:
            self.module.fp8[name].copy_(cast(name, tensor))
            self.module.has_cast.set()


class Server:
    def __init__(self, device, buffer):
        alone = mock.Mock(return_value=types.SimpleNamespace(world_size=1))
        groups = dict.fromkeys(["get_tp_group", "get_pp_group", "get_pcp_group"], alone)
        sys.modules["vllm"] = mock.Mock()
        sys.modules["vllm.distributed"] = mock.Mock(**groups)
        sys.modules["fanrail.weights.vllm._hooks"] = mock.Mock()
        sys.modules["fanrail.weights.vllm._model"] = mock.Mock(Model=Model)
        from fanrail.weights.vllm import _options, _staging, _worker

        self.device, self.arrival = device, _staging.Arrival
        self.fp8 = {name: cast(name, it).contiguous() for name, it in model(0, device).items()}
        self.has_cast = threading.Event()
        self.worker = _worker.Worker(self, None, torch.device(device))
        self.options = _options.Options(buffer="host" if device == "cpu" else buffer)

    def check(self, step):
        expected = {name: cast(name, it).float() for name, it in model(step, self.device).items()}
        assert_same({name: it.float() for name, it in self.fp8.items()}, expected)

    def pull(self, source, step):
        """The pull stands still once the first tensor is whole, until that tensor has been cast."""
        on_block, was_under_way = self.arrival._on_block, []

        def hold(arrival, block):
            on_block(arrival, block)
            if not (arrival._lacking[0] or was_under_way):
                was_under_way.append(self.has_cast.wait(PATIENCE_S))

        self.has_cast.clear()
        self.worker.configure(options := self.options.updated({"sources": str(source)}))
        with mock.patch.object(self.arrival, "_on_block", hold):
            self.worker.pull(options)
        assert was_under_way == [True]
        self.check(step)

    def read(self, folder, step, options):
        self.worker.configure(self.options.updated(options))
        self.worker.read(str(folder), "first", "server")
        self.check(step)
        return self.worker._link and self.worker._link[0].listening_on

    def load_safetensors(self, folder, step):
        whole, shards = model(step, self.device), {"qkv": Shard(1, 1, 2)}
        loaded = fanrail.load_safetensors(folder, self.device, shards=shards).tensors
        assert_same(loaded, whole | {"qkv": whole["qkv"].chunk(2, 1)[1]})


@pytest.mark.parametrize("buffer", ["host", "gpu"])
def test_a_server_casts_tensors_while_others_travel_and_starts_from_a_folder(
    start, buffer, tmp_path
):
    save_file = pytest.importorskip("safetensors.torch", reason="it writes the folder").save_file
    trainer, first, second = start(Node), start(Server, buffer), start(Server, buffer)
    for step in 1, 2:
        first.pull(trainer.publish(step), step)

    whole = model(3, "cpu")
    files = {name: f"{len(name) % 2}.safetensors" for name in whole}
    for file in set(files.values()):
        save_file({name: it for name, it in whole.items() if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    second.load_safetensors(tmp_path, 3)
    second.read(tmp_path, 3, {})
    first.pull(second.read(tmp_path, 3, {"listen": "127.0.0.1:0"}), 3)
