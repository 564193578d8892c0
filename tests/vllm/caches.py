"""vLLM's own configuration and cache tensors, without a server."""

import dataclasses

import torch
from servers import MODEL
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.kv_cache_utils import get_kv_cache_config_from_groups
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheGroupSpec, UniformTypeKVCacheSpecs

HEADS, NAMES = 3, [f"model.layers.{n}.attn" for n in range(4)]
TRANSFER = {
    "kv_connector": "FanrailConnector",
    "kv_connector_module_path": "fanrail.vllm",
    "kv_role": "kv_both",
}


def attention(heads, kind=FullAttentionSpec, block_size=32, head_size=8, **fields):
    shape = {"num_kv_heads": heads, "head_size": head_size, "dtype": torch.float16}
    return kind(block_size=block_size, **shape, **fields)


def configure(**arguments):
    arguments = {"dtype": "float16", "max_model_len": 512, "enforce_eager": True, **arguments}
    transfer = KVTransferConfig(**TRANSFER)
    return EngineArgs(str(MODEL), kv_transfer_config=transfer, **arguments).create_engine_config()


def plan(config, specs, layout="LBHNC"):
    """Layers take the specs in turn."""
    by_name = {name: specs[at % len(specs)] for at, name in enumerate(NAMES)}
    spec = specs[0] if len(specs) == 1 else UniformTypeKVCacheSpecs.from_specs(by_name)
    config.cache_config.kv_cache_layout = layout
    memory = 6 * sum(it.page_size_bytes for it in by_name.values())
    cache = get_kv_cache_config_from_groups(config, [KVCacheGroupSpec(NAMES, spec)], memory)
    return dataclasses.replace(cache, kv_cache_layout=layout)
