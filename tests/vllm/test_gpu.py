"""Two real servers on one GPU, with torch.compile and CUDA graphs."""

from typing import NamedTuple

import models
import pytest
import torch
from servers import (
    BFLOAT16_TOLERANCE,
    FORCED_WORDS,
    Server,
    alone,
    check_early_hand_over,
    check_hand_over,
    native,
    prefill_params,
    running,
    tokens,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
FLAGS = (
    "--no-enforce-eager --cudagraph-capture-sizes 1 4 64 --dtype bfloat16 --enable-sleep-mode "
    f"--kv-cache-memory-bytes {1 << 30} --gdn-prefill-backend triton "
    "--kernel-config.enable_jit_warmup false"
).split()
#: A step has 128 tokens. These prompts end in a full graph, in piecewise graphs, and in no graph.
LENGTHS = 129, 130, 260, 300, 230
BOTH_ORDERS = pytest.mark.parametrize("how", [check_hand_over, check_early_hand_over])


class Case(NamedTuple):
    model: str
    flags: str = ""
    decode_flags: str = ""
    runner: int = 2


CASES = {
    "gemma3": Case("gemma3"),
    "unequal_blocks": Case("gemma3", "--attention-backend TRITON_ATTN", "--block-size 16", 1),
    "nemotron_h": Case("nemotron_h"),
    "qwen3_next": Case("qwen3_next"),
    "deepseek": Case("deepseek"),
    "eagle": Case("eagle"),
    "mtp": Case("mtp"),
}


class Pair(NamedTuple):
    model: str
    prefill: Server
    decode: Server

    def check(self, how, text, fields=FORCED_WORDS, **more):
        expected = alone(self.prefill, text, **fields)._replace(tolerance=BFLOAT16_TOLERANCE)
        how(self.prefill, self.decode, text, expected, **fields, **more)


@pytest.fixture(scope="module", params=CASES)
def pair(request, tmp_path_factory):
    case, folder = CASES[request.param], tmp_path_factory.mktemp(request.param)
    if save := getattr(models, f"save_with_{case.model}", None):
        model, flags = save(folder)
    else:
        model, flags = models.save(getattr(models, case.model)(), folder), []
    flags = *FLAGS, *flags, *case.flags.split()
    options = {"model": model, "env": {"VLLM_USE_V2_MODEL_RUNNER": str(case.runner - 1)}}
    starting = [
        native(f"gpu-{request.param}-{name}", "kv_both", *flags, *more, **options)
        for name, more in [("prefill", []), ("decode", case.decode_flags.split())]
    ]
    with running(*starting) as servers:
        for server in servers:
            server.probe("watch_gpu")
        yield Pair(case.model, *servers)


@BOTH_ORDERS
def test_answers(pair, how):
    for length in LENGTHS:
        before = pair.decode.probe("graphs_replayed")
        pair.check(how, tokens(length))
        assert pair.decode.probe("graphs_replayed") > before


def test_prefill_hands_over_what_a_graph_computed(pair):
    before = pair.prefill.probe("graphs_replayed")
    params = prefill_params(pair.prefill, text := tokens(40))
    assert pair.prefill.probe("graphs_replayed") > before
    pair.decode.complete(text, params)
    pair.check(check_early_hand_over, text)


def test_the_check_fails_if_prefill_sends_junk(pair):
    def spoiling(prefill, text, **fields):
        params = prefill_params(prefill, text, **fields)
        prefill.probe("spoil")
        return params

    with pytest.raises(AssertionError, match="wrong answer"):
        pair.check(check_hand_over, tokens(200), first_half=spoiling)


def test_the_check_fails_if_writes_do_not_wait_for_kernels(pair):
    pair.prefill.probe("send_next_early_prompt_too_soon")
    with pytest.raises(AssertionError, match="wrong answer"):
        pair.check(check_early_hand_over, tokens(300))


def test_the_check_fails_if_states_have_each_others_heads(pair):
    if pair.model not in ("qwen3_next", "nemotron_h", "mtp"):
        pytest.skip("it has no state")
    pair.prefill.probe("reverse_heads_of_next_states")
    with pytest.raises(AssertionError, match="wrong answer"):
        pair.check(check_hand_over, tokens(200))


@BOTH_ORDERS
def test_the_draft_has_its_kv(pair, how):
    if pair.model != "eagle":
        pytest.skip("it has no draft whose guesses are right")
    before = pair.decode.metric(name := "spec_decode_num_accepted_tokens_total")
    pair.check(how, tokens(200), {"max_tokens": 9})
    assert pair.decode.metric(name) - before >= 3


@BOTH_ORDERS
def test_answers_after_both_servers_have_slept(pair, how):
    pair.check(how, tokens(200))
    for server in pair.prefill, pair.decode:
        server.post("sleep?level=1")
        server.post("wake_up")
    pair.check(how, tokens(201))
