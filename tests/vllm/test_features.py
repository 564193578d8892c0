"""Real servers with tiny models, and the rest of what vLLM can do beside a hand-over."""

import shutil

import models
import pytest
from servers import (
    BFLOAT16_TOLERANCE,
    FORCED_WORDS,
    Answer,
    Server,
    alone,
    check_early_hand_over,
    check_hand_over,
    eventually,
    native,
    prefill_params,
    running,
    tokens,
)

TEXT = tokens(200)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """A model with windows, and a plain server of it."""
    model = models.save(models.gemma3(), tmp_path_factory.mktemp("gemma3"))
    with native("features-plain", "kv_both", model=model) as server:
        yield model, server


def test_pipeline_stages_on_prefill(gemma):
    model, plain = gemma
    with native("features-pp", "kv_producer", "--pipeline-parallel-size", "2", model=model) as two:
        expected = alone(plain.wait(), TEXT)
        two.wait().probe("warm_up")
        check_hand_over(two, plain, TEXT, expected)
        check_early_hand_over(two, plain, TEXT, expected)


def test_data_parallel_ranks_on_either_side(gemma):
    model, plain = gemma
    with native("features-dp", "kv_both", "--data-parallel-size", "2", model=model) as two:
        expected = alone(plain.wait(), TEXT)
        for rank in "01":
            two.wait().headers = {"X-data-parallel-rank": rank}
            check_hand_over(two, plain, TEXT, expected)
            check_hand_over(plain, two, TEXT, expected)
            eventually(
                lambda it=rank: two.metric("fanrail_xfer_time_seconds_count", engine=it) == 2, 20
            )


def test_inside_a_multi_connector_and_with_a_lora_adapter(tmp_path):
    model = models.save(models.llama(), tmp_path / "model")
    adapter = models.save_adapter(models.llama(), tmp_path / "adapter")

    def server(name):
        store = {"shared_storage_path": str(tmp_path / name)}
        connectors = [
            {"kv_connector": "FanrailConnector", "kv_role": "kv_both"},
            {
                "kv_connector": "ExampleConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": store,
            },
        ]
        transfer = {
            "kv_connector": "MultiConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"connectors": connectors},
        }
        flags = "--enable-lora", "--lora-modules", f"tuned={adapter}", "--dtype", "float16"
        return Server(f"features-multi-{name}", transfer, *flags, model=model)

    with running(server("prefill"), server("decode")) as (prefill, decode):
        # The other connector would serve a prompt that its server has seen, whatever the adapter.
        expected = prefill.answer(TEXT, model="tuned")._replace(tolerance=0.02)
        shutil.rmtree(tmp_path / "prefill")
        assert not prefill.answer(TEXT).matches(expected)
        shutil.rmtree(tmp_path / "prefill")
        check_hand_over(prefill, decode, TEXT, expected, model="tuned")
        eventually(lambda: decode.metric("fanrail_xfer_time_seconds_count") == 1, 20)


@pytest.mark.parametrize("method", ["draft_model", "eagle"])
def test_a_draft_models_layers_are_handed_over_too(tmp_path, method):
    """The draft repeats the model, so its guesses are accepted only if it has the right KV."""
    if method == "eagle":
        model, flags = models.save_with_eagle(tmp_path)
    else:
        model = models.save(models.llama(), tmp_path)
        flags = models.speculation(method, model=str(model))
    starting = [native(f"features-{method}-{it}", "kv_both", *flags, model=model) for it in "pd"]
    with running(*starting) as (prefill, decode):
        expected = alone(prefill, TEXT, max_tokens=21)
        accepted = prefill.metric(name := "spec_decode_num_accepted_tokens_total")
        assert accepted > 10
        check_hand_over(prefill, decode, TEXT, expected, max_tokens=21)
        assert decode.metric(name) == accepted
        check_early_hand_over(prefill, decode, TEXT, expected, max_tokens=21)
        assert decode.metric(name) == 2 * accepted


def test_an_mtp_draft_beside_a_state(tmp_path):
    """Speculation makes each state wider, and gives a request several of them."""
    model, flags = models.save_with_mtp(tmp_path)
    # With speculation, vLLM copies a cached state by a kernel that a CPU lacks.
    flags += [*models.FLAGS["qwen3_next"], "--no-enable-prefix-caching"]
    starting = [native(f"features-mtp-{it}", "kv_both", *flags, model=model) for it in "pd"]
    with running(*starting) as (prefill, decode):
        expected = alone(prefill, TEXT, **FORCED_WORDS)._replace(tolerance=BFLOAT16_TOLERANCE)
        for how in check_hand_over, check_early_hand_over:
            how(prefill, decode, TEXT, expected, **FORCED_WORDS)
        assert decode.metric("spec_decode_num_draft_tokens_total") > 0


def test_prefill_loads_the_last_turn_of_a_model_with_a_state(tmp_path):
    model = models.save(models.nemotron_h(), tmp_path)
    extra = {"bidirectional_kv_xfer": True, "decoder_kv_blocks_ttl": 5}
    flags = "--no-enable-prefix-caching", "--tensor-parallel-size"
    starting = [
        native(f"features-turns-{it}", "kv_both", *flags, it, model=model, extra=extra)
        for it in "12"
    ]
    with running(*starting) as (prefill, decode):
        for has_expired in False, True:
            fields = {"max_tokens": 20, "ignore_eos": True, "return_token_ids": True}
            turn = decode.complete(TEXT, prefill_params(prefill, TEXT), **fields)
            text = [*TEXT, *turn["choices"][0]["token_ids"], *tokens(10)]
            if has_expired:
                decode.forget()
            prefill.forget()
            before = prefill.prompt_tokens()
            params = prefill.complete(text, turn["kv_transfer_params"], max_tokens=1)
            answer = Answer.of(decode.complete(text, params["kv_transfer_params"]))
            counts = [a - b for a, b in zip(prefill.prompt_tokens(), before, strict=True)]
            assert counts == ([229, 0] if has_expired else [10, 219])
            assert answer.matches(alone(prefill, text))
