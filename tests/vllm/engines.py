"""vLLM's scheduler, cache manager and cache tensors with real connectors, but no model."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import os
import pickle
import tempfile
import time
import types
import uuid
from unittest import mock

import models
import numpy as np
import torch
from caches import JUNK
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils as utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from fanrail.vllm import _connector

#: About a tenth of a second.
LAYER_CYCLES = 200_000_000

utils.init_none_hash(sha256)


@dataclasses.dataclass(frozen=True)
class Side:
    tp: int = 1
    pp: int = 1
    dcp: int = 1
    pcp: int = 1
    interleave: int = 1
    block: int = 16
    kernel_block: int | None = None
    layout: str = "LBHNC"
    caches_prefixes: bool = True
    is_hybrid: bool = True
    role: str = "kv_both"
    max_tokens: int = 512
    step_tokens: int = 64
    blocks: int = 160
    device: str = "cpu"
    #: Each step is worked out on the host, and then copied in by slow kernels, layer by layer.
    is_late: bool = False
    has_graph: bool = False


@functools.cache
def _plain_config():
    arguments = {"dtype": "float16", "enforce_eager": True, "skip_tokenizer_init": True}
    with tempfile.TemporaryDirectory() as folder:
        models.llama(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
        return EngineArgs(folder, max_num_seqs=8, **arguments).create_engine_config()


def configure(side, **extra):
    config = copy.deepcopy(_plain_config())
    extra = {"provider": os.environ.get("FANRAIL_PROVIDER", "tcp"), "pin": False, **extra}
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="FanrailConnector", kv_role=side.role, kv_connector_extra_config=extra
    )
    vars(config.parallel_config).update(
        tensor_parallel_size=side.tp,
        pipeline_parallel_size=side.pp,
        decode_context_parallel_size=side.dcp,
        prefill_context_parallel_size=side.pcp,
        cp_kv_cache_interleave_size=side.interleave,
        world_size=side.tp * side.pp * side.pcp,
    )
    vars(config.cache_config).update(
        block_size=side.block,
        kv_cache_layout=side.layout,
        enable_prefix_caching=side.caches_prefixes,
        mamba_cache_mode="align" if side.caches_prefixes else "none",
        num_gpu_blocks=side.blocks,
        num_gpu_blocks_override=side.blocks,
    )
    vars(config.scheduler_config).update(
        max_num_batched_tokens=side.step_tokens,
        max_num_scheduled_tokens=side.step_tokens,
        disable_hybrid_kv_cache_manager=not side.is_hybrid,
        async_scheduling=False,
    )
    config.model_config.max_model_len = side.max_tokens
    return config


def plan(config, side, layers):
    """Each stage's cache configuration, and the scheduler's."""
    names = [f"model.layers.{at}.attn" for at in range(len(layers))]
    specs = {name: it.spec(side) for name, it in zip(names, layers, strict=True)}
    stages = [{str(it): specs[it] for it in some} for some in np.array_split(names, side.pp)]
    caches = utils.get_kv_cache_configs(config, stages, [1 << 40] * side.pp)
    if len(groups := caches[0].kv_cache_groups) == 1:
        config.cache_config.block_size = groups[0].kv_cache_spec.block_size  # As the engine does.
    for cache in caches:
        cache.kv_cache_layout = side.layout
    config.compilation_config.static_forward_context = {
        name: it.module() for name, it in zip(names, layers, strict=True)
    }
    return caches, utils.generate_scheduler_kv_cache_config(caches)


class Worker:
    def __init__(self, config, side, cache, place):
        self.side, self.cache, (self.stage, self.tp, self.pcp) = side, cache, place
        self.shard, self.hooked_layers = self.tp + self.pcp, 0
        kernel_blocks = [
            side.kernel_block if hasattr(it.kv_cache_spec, "head_size") else None
            for it in cache.kv_cache_groups
        ]
        self.tensors = allocate_kv_cache(
            cache, side.device, KVCacheLayout[side.layout], kernel_blocks
        )
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        with mock.patch.object(_connector, "_place", lambda: place):
            self.connector.register_kv_caches(self.tensors)

    def spoil(self):
        next(iter(self.tensors.values())).untyped_storage().fill_(JUNK)

    def run(self, layers, batch):
        """`batch` has each request's block tables, its tokens so far, and its first new one."""
        if not self.side.is_late:
            self.compute(layers, batch, self.tensors, self.finish_layer)
        elif batch:
            self.run_late(layers, batch)

    def finish_layer(self, *arguments):
        if self.connector.has_connector_metadata():
            self.hooked_layers += 1
            self.connector.save_kv_layer(*arguments)

    def run_late(self, layers, batch):
        """On a GPU, this returns long before the first layer has its numbers."""
        storage = next(iter(self.tensors.values())).untyped_storage()
        whole = torch.empty(0, dtype=torch.uint8, device=self.side.device).set_(storage)
        host, stages = whole.cpu().clone(), []
        views = {
            name: host.view(it.dtype).as_strided(it.shape, it.stride(), it.storage_offset())
            for name, it in self.tensors.items()
        }
        self.compute(
            layers,
            batch,
            views,
            lambda name, *_: stages.append((name, host.to(whole.device, copy=True))),
        )

        def launch(tell):
            for name, numbers in stages:
                if whole.is_cuda:
                    torch.cuda._sleep(LAYER_CYCLES)
                whole.copy_(numbers)
                tell(name, None, None)

        if self.side.has_graph:
            with torch.cuda.graph(
                graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"
            ):
                launch(lambda *_: None)
            graph.replay()
            self.last_graph = graph, stages
        else:
            launch(self.finish_layer)

    def compute(self, layers, batch, tensors, tell):
        groups = list(enumerate(self.cache.kv_cache_groups))
        for at, layer in enumerate(layers):
            name = f"model.layers.{at}.attn"
            for number, group in [it for it in groups if name in it[1].layer_names]:
                spec = getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(name)
                pages = tensors[name].view(torch.uint8).numpy()
                for tables, tokens, start in batch:
                    seeds = np.cumsum(tokens) + 11 * at
                    layer.run(
                        self, spec or group.kv_cache_spec, pages, tables[number], seeds, start
                    )
                tell(name, None, None)

    def output(self, batch):
        self.connector.wait_for_save()
        results = self.connector.get_transfer_results(set())
        self.connector.clear_connector_metadata()
        return ModelRunnerOutput(
            req_ids=list(batch),
            req_id_to_index={name: at for at, name in enumerate(batch)},
            kv_connector_output=KVConnectorOutput(
                **vars(results),
                kv_connector_stats=self.connector.get_kv_connector_stats(),
                kv_connector_worker_meta=self.connector.build_connector_worker_meta(),
            ),
        )


class Engine(contextlib.AbstractContextManager):
    """Every token that it samples is 5. Its layers fail a step that would read a wrong byte."""

    def __init__(self, layers, side=None, adjust=lambda config: None, **extra):
        self.layers, self.side = layers, (side := side or Side())
        adjust(config := configure(side, **extra))
        caches, cache = plan(config, side, layers)
        block, hash_block = utils.resolve_kv_cache_block_sizes(cache, config)
        self.hasher = utils.get_request_block_hasher(hash_block, sha256)
        grammars = StructuredOutputManager(config)
        self.scheduler = Scheduler(config, cache, grammars, block, hash_block_size=hash_block)
        places = itertools.product(range(side.pp), range(side.tp), range(side.pcp))
        self.workers = [Worker(config, side, caches[it[0]], it) for it in places]
        contacts = {
            (it.stage, it.shard): it.connector.get_handshake_metadata() for it in self.workers
        }
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {place: it for place, it in contacts.items() if it}
        )
        self.aggregator = KVOutputAggregator(len(self.workers))
        self.names, self.requests = itertools.count(), {}
        self.bytes = self.pieces = 0
        self.spoil()

    def __exit__(self, *_):
        for worker in self.workers:
            worker.connector.shutdown()

    def spoil(self):
        assert self.scheduler.reset_prefix_cache()
        for worker in self.workers:
            worker.spoil()

    def add(self, tokens, params=None, max_tokens=1, **fields):
        """The result has the `params` of the answer, and the tokens that were `computed` here."""
        sampling = SamplingParams(
            max_tokens=max_tokens, extra_args={"kv_transfer_params": params}, **fields
        )
        request = Request(
            f"r{next(self.names)}", list(tokens), sampling, None, block_hasher=self.hasher
        )
        self.scheduler.add_request(request)
        result = types.SimpleNamespace(request=request, params=None, computed=0, end=None)
        self.requests[request.request_id] = result
        return result

    def schedule(self):
        step = self.scheduler.schedule()
        for worker in self.workers:
            metadata = pickle.loads(pickle.dumps(step.kv_connector_metadata))
            worker.connector.bind_connector_metadata(metadata)
        return step

    def step(self):
        step, batch = self.schedule(), []
        for name, count in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            tables = self.scheduler.kv_cache_manager.get_block_ids(name)
            end = request.num_computed_tokens
            batch.append((tables, request.all_token_ids[:end], end - count))
            self.requests[name].computed += count
        for worker in self.workers:
            worker.run(self.layers, batch)
        self.finish(step)

    def finish(self, step):
        output = self.aggregator.aggregate(
            [it.output(step.num_scheduled_tokens) for it in self.workers]
        )
        output.sampled_token_ids = [
            [] if self.scheduler.requests[it].is_prefill_chunk else [5] for it in output.req_ids
        ]
        if stats := output.kv_connector_output.kv_connector_stats:
            self.bytes += sum(stats.data.get("bytes_transferred", ()))
            self.pieces += sum(stats.data.get("num_descriptors", ()))
        for outputs in self.scheduler.update_from_output(step, output).values():
            for it in outputs.outputs:
                result = self.requests[it.request_id]
                result.params, result.end = it.kv_transfer_params, it.finish_reason


@contextlib.contextmanager
def pair(layers, prefill, decode, **extra):
    with Engine(layers, prefill, **extra) as first, Engine(layers, decode, **extra) as second:
        yield first, second


def run(*engines, until=None):
    """By default, until each is idle and has all its blocks back."""
    deadline = time.monotonic() + 60
    while not until() if until else any(it.scheduler.has_requests() for it in engines):
        assert time.monotonic() < deadline, "the engines never got there"
        for engine in engines:
            engine.step()
        time.sleep(0.001)
    assert until or all(it.scheduler.get_kv_cache_usage() == 0 for it in engines)


def answer(engine, *others, tokens, params, **fields):
    result = engine.add(tokens, params, **fields)
    run(engine, *others, until=lambda: result.end is not None)
    return result


def hand_over(prefill, decode, tokens, max_tokens=3):
    """Returns decode's result."""
    params = answer(prefill, tokens=tokens, params={"do_remote_decode": True}).params
    result = answer(decode, prefill, tokens=tokens, params=params, max_tokens=max_tokens)
    run(prefill, decode)
    return result


def hand_over_early(prefill, decode, tokens):
    """Both are called at once, and decode has its blocks before prefill's first step."""
    known = answer(prefill, tokens=[1, 2], params={"do_remote_decode": True}).params
    answer(decode, prefill, tokens=[1, 2], params=known)
    shared = {"transfer_id": str(uuid.uuid4())}
    result = decode.add(tokens, known | shared, max_tokens=3)
    decode.step()
    prefill.add(tokens, {"do_remote_decode": True, **shared})
    run(prefill, decode)
    return result


def check(prefill, decode, length, seed=0, how=hand_over):
    """Decode computes only the last token of a new prompt, and then two of its own."""
    tokens = np.random.default_rng([length, seed]).integers(10, 200, length).tolist()
    result = how(prefill, decode, tokens)
    assert (str(result.end), result.computed) == ("length", 3)
    return tokens
