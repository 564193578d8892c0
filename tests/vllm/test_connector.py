"""The connector under vLLM's scheduler: what it refuses, when blocks leave, and sleep."""

import contextlib
import dataclasses
import subprocess
import sys
from unittest import mock

import caches
import pytest
import torch
from caches import Paged, mla, window
from vllm.device_allocator.sleep_mode_backend import SleepModeBackend, SleepModeBackendFactory
from vllm.v1.kv_cache_interface import CrossAttentionSpec

import fanrail
from engines import Engine, Side, answer, check, hand_over, hand_over_early, pair, run

HYBRID = [caches.gated_delta_net(), window(24), Paged()] * 2
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


@pytest.mark.parametrize("variables", [{}, {"FANRAIL_OPEN_LISTENER": "1"}])
def test_it_does_not_start_without_a_secret(monkeypatch, variables):
    monkeypatch.delenv("FANRAIL_SECRET")
    for name, value in {"FANRAIL_REQUIRE_SECRET": "0", **variables}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(fanrail.InvalidArgumentError, match="openssl rand"):
        Engine([Paged()])


def setting(part, **values):
    return {"adjust": lambda config: vars(getattr(config, part)).update(values)}


@pytest.mark.parametrize(
    ("layers", "side", "more", "words"),
    [
        (
            [Paged(kind=CrossAttentionSpec), Paged()],
            Side(max_tokens=64),
            {},
            "layers with a CrossAttentionSpec",
        ),
        ([Paged()], Side(), setting("kv_transfer_config", kv_buffer_device="xpu"), "device=xpu"),
        (HYBRID, Side(), setting("cache_config", use_replayssm=True), "use_replayssm"),
        ([mla()], Side(pcp=2), {}, "prefill context parallelism, except on a kv_producer"),
        ([mla()], Side(tp=2, pcp=2, dcp=2, role="kv_producer"), {}, "both kinds of context"),
        ([Paged(8)], Side(tp=2, dcp=2), {}, "several KV heads on a rank"),
        ([Paged()], Side(role="kv_producer"), {"bidirectional_kv_xfer": True}, "use kv_both"),
    ],
)
def test_what_is_not_supported_is_refused_at_start_up(layers, side, more, words):
    with pytest.raises(ValueError, match=f"FanrailConnector does not support .*{words}"):
        Engine(layers, side, **more)


@pytest.mark.parametrize("how", [hand_over, hand_over_early])
@pytest.mark.parametrize(
    "side",
    [
        pytest.param(Side(), id="cpu"),
        pytest.param(Side(device="cuda:0"), id="gpu", marks=NEEDS_GPU),
        pytest.param(Side(device="cuda:0", has_graph=True), id="gpu graph", marks=NEEDS_GPU),
    ],
)
def test_blocks_leave_only_when_the_kernels_that_fill_them_have_run(side, how):
    side = dataclasses.replace(side, is_late=True)
    with pair(HYBRID, side, dataclasses.replace(side, has_graph=False)) as engines:
        check(*engines, 60, how=how)


@pytest.mark.parametrize(("how", "steps"), [(hand_over, 0), (hand_over_early, 1)])
def test_layers_call_the_connector_only_in_a_step_that_sends_them_early(how, steps):
    with pair(HYBRID, Side(), Side()) as engines:
        check(*engines, 200, how=how)
        assert [it.workers[0].hooked_layers for it in engines] == [steps * len(HYBRID), 0]


def test_a_request_that_gets_blocks_at_once_sends_no_claim():
    with pair([Paged()], Side(), Side()) as (prefill, decode):
        params = answer(prefill, tokens=range(40), params={"do_remote_decode": True}).params
        decode.add(range(40), params)
        step = decode.schedule()
        assert [type(it).__name__ for it in step.kv_connector_metadata.orders] == ["Load"]
        decode.finish(step)
        run(prefill, decode)


def test_a_layer_that_shares_anothers_cache_is_not_sent_again():
    with pair([Paged()], Side(), Side()) as (prefill, decode):
        worker = decode.workers[0]
        worker.connector.shutdown()
        [layer] = worker.tensors.values()
        with mock.patch("fanrail.vllm._connector._place", lambda: (0, 0, 0)):
            worker.connector.register_kv_caches({**worker.tensors, "model.layers.1.attn": layer})
        check(prefill, decode, 33)
        assert decode.bytes == 2 * layer[0].nbytes


class Sleeper(SleepModeBackend):
    """Notes whether the NICs have the cache, whenever vLLM would map or unmap memory."""

    def __init__(self, rank):
        self.rank, self.was_registered = rank, []

    def suspend(self, *_):
        self.was_registered.append(False)
        with contextlib.suppress(fanrail.StaleRegionError):
            self.rank.region.copy_in(0, b"x")
            self.was_registered[-1] = True

    discard = resume = suspend


SleepModeBackendFactory.register_backend("sleeper", __name__, "Sleeper")


@pytest.mark.parametrize("sleeper", [0, 1], ids=["prefill", "decode"])
def test_the_nics_do_not_have_the_cache_while_vllm_sleeps(sleeper):
    sleepy = setting("model_config", enable_sleep_mode=True, sleep_mode_backend="sleeper")
    with Engine(HYBRID) as other, Engine(HYBRID, **sleepy) as ours:
        engines = [other, ours] if sleeper else [ours, other]
        backend = Sleeper(ours.workers[0].connector._worker.rank)
        check(*engines, 70)
        backend.suspend(1)
        backend.resume(["weights"])
        backend.resume(["kv_cache"])
        check(*engines, 71)
        backend.discard(("kv_cache",))
        backend.resume()
        check(*engines, 72)
        backend.discard(("weights",))
    assert backend.was_registered == [False] * 5 + [True]


def test_a_vllm_that_does_not_use_the_connector_does_not_load_it():
    program = """if True:
        import sys
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
        from vllm.plugins import load_general_plugins
        load_general_plugins()
        assert "fanrail.vllm" not in sys.modules
        assert KVConnectorFactory.get_connector_class_by_name("FanrailConnector")
    """
    subprocess.run([sys.executable, "-c", program], check=True)
