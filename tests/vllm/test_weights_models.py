"""Our loader and our updates against vLLM's own loader, tensor by tensor, on two ranks."""

import contextlib
import dataclasses
import itertools
import json
import os
import pathlib
import threading
import time
import traceback
from unittest import mock

import pytest
import torch
from weights_support import on_ranks, save_model

import fanrail
from fanrail import weights

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
TP, PP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}

#: The kind of model, its sizes, the server's options, and the most that a rank may read of it.
CASES = {
    "copied KV heads, a tied head": (
        "llama",
        {"num_key_value_heads": 1, "tie_word_embeddings": True},
        TP,
        0.6,
    ),
    "biases": ("qwen2", {"num_key_value_heads": 2}, TP, 0.55),
    "fused in the checkpoint": ("phi3", {"num_key_value_heads": 2}, TP, 0.55),
    "fused and transposed": ("gpt2", {}, TP, 0.55),
    "interleaved heads": ("gpt_neox", {}, TP, 0.7),
    "split experts": ("qwen3_moe", EXPERTS | {"num_key_value_heads": 2}, TP, 0.55),
    "whole experts": (
        "qwen3_moe",
        EXPERTS | {"num_key_value_heads": 2},
        TP | {"enable_expert_parallel": True},
        0.55,
    ),
    "state spaces": ("mamba2", {"num_heads": 8, "head_dim": 32, "n_groups": 2}, TP, 0.55),
    "stages": ("llama", {}, PP, 0.55),
    "FP8": ("llama", {}, TP | {"quantization": "fp8_per_channel"}, 0.55),
}


@contextlib.contextmanager
def vllm_worker(folder, options):
    import vllm.v1.worker.cpu.shm  # noqa: F401 (it stands in for the calls that need a GPU)
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config

    arguments = EngineArgs(
        str(folder), skip_tokenizer_init=True, enforce_eager=True, max_model_len=128, **options
    )
    config, rank = arguments.create_engine_config(), torch.distributed.get_rank()
    os.environ["VLLM_DIST_IDENT"] = os.environ["MASTER_PORT"]
    # Otherwise a layer's weight is dropped once it has been repacked, and cannot be compared.
    repack = mock.patch("vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm")
    with set_current_vllm_config(config), repack:
        distributed.init_distributed_environment(2, rank, "env://", rank, "gloo")
        parallel = config.parallel_config
        sizes = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        distributed.initialize_model_parallel(*sizes)
        try:
            yield config
        finally:
            distributed.destroy_model_parallel()


def build(config, folder, load_format, **options):
    from vllm.model_executor.model_loader import get_model

    config.compilation_config.static_forward_context.clear()
    config.model_config.model = str(folder)
    load = dataclasses.replace(
        config.load_config, load_format=load_format, model_loader_extra_config=options
    )
    return get_model(vllm_config=config, load_config=load)


def updater(config, model, source, name):
    from vllm.config import WeightTransferConfig
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    backend, cpu = WeightTransferConfig(backend="fanrail"), torch.device("cpu")
    engine = WeightTransferEngineFactory.create_engine(backend, config, cpu, model)
    engine.parallel_config = mock.Mock(distributed_executor_backend="external_launcher")
    engine.init_transfer_engine({"sources": source, "model": name})
    return engine


def bits(model):
    return {
        name: (it.dtype, it.shape, it.flatten().contiguous().view(torch.uint8).numpy().tobytes())
        for name, it in model.state_dict().items()
    }


def assert_has(model, expected):
    ours = bits(model)
    different = [name for name in ours | expected if ours.get(name) != expected.get(name)]
    assert not different, different


@contextlib.contextmanager
def published_by_first_rank():
    with fanrail.Engine() as engine, weights.Publisher(engine, "local") as publisher:
        addresses = [None] * 2
        torch.distributed.all_gather_object(addresses, str(engine.address))

        def publish(tensors):
            publisher.publish(1, tensors)
            torch.distributed.barrier()

        yield publish, addresses[0]


def check_refusals(config, model, tensors, publish, source):
    """Each leaves the model as it was."""
    before, engine = bits(model), updater(config, model, source, "local")
    key = "model.layers.1.self_attn.k_proj.weight"
    without = {name: it for name, it in tensors.items() if name != key}
    for words, published in [
        ("nothing for the model's part of 'model.layers.1.self_attn.qkv_proj.weight'", without),
        (rf"cannot load '{key}' of shape \(3, 3\)", without | {key: torch.ones(3, 3)}),
        ("cannot load 'module.lm_head", {f"module.{name}": it for name, it in tensors.items()}),
    ]:
        publish(published)
        with pytest.raises(fanrail.InvalidArgumentError, match=words):
            engine.receive_weights({})
        assert_has(model, before)
    engine.shutdown()


def check_failed_pulls(config, model, tensors, publish, source):
    """Only the second rank loses its source, once it has begun to cast if it may."""
    before, engine = bits(model), updater(config, model, source, "local")
    method, has_cast = model.model.layers[0].mlp.down_proj.quant_method, threading.Event()
    real_read, real_cast = fanrail.Peer.read, method.process_weights_after_loading
    method.process_weights_after_loading = lambda it: (real_cast(it), has_cast.set())

    def fail(update, before_failing):
        numbers = itertools.count()

        def read(*arguments, **options):
            is_bulk = options.get("priority") == "bulk"
            time.sleep(0.002 * is_bulk)
            if is_bulk and next(numbers) == 380 and torch.distributed.get_rank() == 1:
                assert before_failing()
                raise fanrail.StaleRegionError("its source has gone")
            return real_read(*arguments, **options)

        publish(tensors)
        with (
            mock.patch.object(fanrail.Peer, "read", read),
            mock.patch("fanrail.weights._plan.BLOCK_BYTES", 1024),
            pytest.raises(Exception, match="was withdrawn"),
        ):
            engine.receive_weights(update)

    fail({"overlap": False}, lambda: not has_cast.is_set())
    assert_has(model, before)
    fail({}, lambda: has_cast.wait(60))
    with pytest.raises(RuntimeError, match="mixture of two versions"):
        model.compute_logits(torch.zeros(1, 128, dtype=torch.bfloat16))
    publish(tensors)
    engine.receive_weights({})
    engine.shutdown()
    assert model.compute_logits.__self__ is model and not model._forward_pre_hooks


def compare(root, source, case):
    *_, options, most = CASES[case]
    old, new = (root / case / it for it in ("old", "new"))
    with vllm_worker(old, options) as config:
        before, after = (bits(build(config, it, "auto")) for it in (old, new))
        assert before != after
        assert_has(build(config, old, "fanrail", sources=source, model=case), after)
        model = build(config, old, "fanrail", model=case)
        assert_has(model, before)
        engine, reads = updater(config, model, source, case), []
        wait = fanrail.Queue.wait_timeout
        poll = fanrail.Queue.poll

        def count(event):
            reads.append(event.result.bytes if isinstance(event, fanrail.TransferEvent) else 0)
            return event

        with (
            mock.patch.object(fanrail.Queue, "wait_timeout", lambda *it: count(wait(*it))),
            mock.patch.object(fanrail.Queue, "poll", lambda *it: count(poll(*it))),
            torch.inference_mode(case == "biases"),
        ):
            engine.receive_weights({})
        engine.shutdown()
        assert_has(model, after)
        if case == "FP8":
            assert torch.float8_e4m3fn in {it[0] for it in after.values()}
            tensors = fanrail.load_safetensors(old).tensors
            with published_by_first_rank() as (publish, address):
                for check in check_refusals, check_failed_pulls:
                    check(config, model, tensors, publish, address)
            assert_has(model, before)
        share = sum(reads) / sum(it.stat().st_size for it in new.glob("*.safetensors"))
        assert 0.4 < share < most, share


def compare_all(root, source, cases):
    failures = {}
    for case in cases:
        try:
            compare(root, source, case)
        except Exception:  # noqa: BLE001 (raised by the case's test)
            failures[case] = traceback.format_exc(-6)
    (root / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(failures))


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    """Starting the ranks is the slow part, so one pair runs every case."""
    root = tmp_path_factory.mktemp("models")
    chosen = [it for it in request.session.items if "failures" in it.fixturenames]
    cases = [it.callspec.params["case"] for it in chosen]
    with fanrail.Engine() as engine, contextlib.ExitStack() as stack:
        for case in cases:
            kind, sizes, *_ = CASES[case]
            save_model(root / case / "old", kind, 1, **sizes)
            tensors = save_model(root / case / "new", kind, 2, **sizes)
            stack.enter_context(weights.Publisher(engine, case)).publish(1, tensors)
        on_ranks(2, compare_all, root, str(engine.address), cases)
    return [json.loads(pathlib.Path(root, f"{it}.json").read_text()) for it in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_each_rank_reads_its_share_and_gets_what_vllms_loader_gives(failures, case):
    if found := [it[case] for it in failures if case in it]:
        pytest.fail(found[0], pytrace=False)
