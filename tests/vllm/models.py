"""Tiny models with random weights, one for each kind of cache. Every page matters to them."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

WINDOW, WORDS = 64, 4096
#: What a server of each family needs on a CPU.
FLAGS = {
    "gemma3": [],
    "gemma4": [],
    "llama4": [],
    # vLLM's kernel for the CPU takes nothing else.
    "qwen3_next": ["--dtype", "bfloat16"],
    # vLLM's kernel for the CPU cannot keep a state from the middle of a step.
    "nemotron_h": ["--max-num-batched-tokens", "64"],
    "deepseek": ["--max-num-batched-tokens", "512"],
}
SHAPE = {
    "vocab_size": WORDS,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.1,
    "max_position_embeddings": 8192,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}


def llama(**fields):
    return transformers.LlamaConfig(**SHAPE | {"num_hidden_layers": 4} | fields)


def gemma3():
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    return transformers.Gemma3TextConfig(
        **SHAPE,
        num_hidden_layers=len(kinds),
        layer_types=kinds,
        sliding_window=WINDOW,
        query_pre_attn_scalar=32,
        tie_word_embeddings=False,
    )


def gemma4():
    """Its two kinds of layer differ in their heads, and the last two share earlier caches."""
    kinds = ["sliding_attention", "full_attention"] * 3
    return transformers.Gemma4TextConfig(
        **SHAPE | {"num_key_value_heads": 4},
        num_hidden_layers=len(kinds),
        layer_types=kinds,
        sliding_window=WINDOW,
        attention_k_eq_v=True,
        global_head_dim=64,
        num_global_key_value_heads=2,
        num_kv_shared_layers=2,
        hidden_size_per_layer_input=0,
        tie_word_embeddings=False,
    )


def llama4():
    return transformers.Llama4TextConfig(
        **SHAPE,
        num_hidden_layers=4,
        intermediate_size_mlp=128,
        attention_chunk_size=WINDOW,
        num_local_experts=2,
        interleave_moe_layer_step=8,
    )


def qwen3_next():
    return transformers.Qwen3NextConfig(
        **SHAPE | {"head_dim": 128},  # With smaller ones, a block must be longer than a window.
        num_hidden_layers=4,
        layer_types=["linear_attention", "full_attention"] * 2,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
        num_experts=2,  # With a choice of experts, rounding would change one now and then.
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=64,
    )


def nemotron_h():
    return transformers.NemotronHConfig(
        **SHAPE,
        hybrid_override_pattern="M*M-M*",
        mamba_num_heads=8,
        mamba_head_dim=32,
        n_groups=2,
        ssm_state_size=16,
        chunk_size=32,
    )


def deepseek():
    return transformers.DeepseekV2Config(
        **{name: it for name, it in SHAPE.items() if name != "head_dim"}
        | {"num_key_value_heads": 4},
        num_hidden_layers=2,
        first_k_dense_replace=2,
        q_lora_rank=None,
        # As in DeepSeek's own. With plain RoPE, vLLM's answers on a CPU vary with the ranks.
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 2.0,
            "original_max_position_embeddings": 4096,
        },
    )


def save(config, folder, seed=0):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4)  # Otherwise a state forgets all but its last few tokens.
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{it}": it for it in range(WORDS)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def save_with_eagle(folder):
    """Saves a model of one layer and its EAGLE head. Returns the model and the flags for both.

    The head repeats the model's layer, so its guesses are accepted only if it has the right KV.
    """
    config = llama(num_hidden_layers=1)
    file = save(config, folder / "model") / "model.safetensors"
    weights = load_file(file)
    # The head has no norm before its layer, so the model's must change nothing.
    embeddings = weights["model.embed_tokens.weight"]
    embeddings.copy_(torch.randn_like(embeddings).sign())
    save_file(weights, file)
    head = {
        name.removeprefix("model."): it
        for name, it in weights.items()
        if ".layers." in name and "input_layernorm" not in name
    }
    head["fc.weight"] = torch.eye(config.hidden_size, 2 * config.hidden_size)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder / "eagle")
    save_file(head, folder / "eagle/model.safetensors")
    return file.parent, speculation("eagle", model=str(folder / "eagle"))


def save_with_mtp(folder):
    """Saves Qwen3-Next with an MTP layer. Returns the model and its flags."""
    config = qwen3_next()
    config.num_nextn_predict_layers, size = 1, config.hidden_size
    weights = load_file(file := save(config, folder) / "model.safetensors")
    for name, it in list(weights.items()):
        if name.startswith(last := "model.layers.3."):
            weights[name.replace(last, "mtp.layers.0.")] = it.clone()
    for norm in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
        weights[f"mtp.{norm}.weight"] = torch.zeros(size)
    save_file(weights | {"mtp.fc.weight": 0.1 * torch.randn(size, 2 * size)}, file)
    return folder, speculation("mtp")


def speculation(method, **terms):
    terms |= {"method": method, "num_speculative_tokens": 3}
    return ["--speculative-config", json.dumps(terms)]


def save_adapter(config, folder):
    """A LoRA adapter that changes each layer's values."""
    torch.manual_seed(1)
    size = config.num_key_value_heads * config.head_dim
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{half}.weight": 0.2
        * torch.randn(shape)
        for layer in range(config.num_hidden_layers)
        for half, shape in [("A", (8, config.hidden_size)), ("B", (size, 8))]
    }
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    terms = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(terms))
    return folder
