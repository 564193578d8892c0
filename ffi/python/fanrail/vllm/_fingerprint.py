"""A digest of all that decides a prompt's KV. It ends the key of the prompt's blocks.

Decode loads blocks only for a request with the same digest. One HTTP request can have several
prompts, which all get the same key, and a client can send one prompt's key with another.
"""

from __future__ import annotations

import hashlib
import marshal

from vllm.config import VllmConfig
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys
from vllm.v1.request import Request

# Several times as fast as `array`. Later versions depend on which objects are shared.
_PLAIN_MARSHAL = 2


def fingerprint(config: VllmConfig, request: Request, count: int) -> str:
    """Covers so many first tokens, and what vLLM's prefix cache adds to them: the LoRA adapter, the
    cache salt, the prompt's embeddings, and each image, sound or video with its place."""
    extra, _ = generate_block_hash_extra_keys(request, 0, count, 0)
    facts = (
        count,
        [key for key in extra or () if key[0] != "mm"],
        [_media(config, it) for it in request.mm_features if it.mm_position.offset < count],
        request.prompt_is_token_ids and request.prompt_is_token_ids[:count],
        None if request.prompt_embeds is None else request.prompt_embeds.dtype,
    )
    # A slice would take two more passes over a long prompt, on the scheduler's thread.
    ids = request._all_token_ids
    tokens = marshal.dumps(ids if len(ids) == count else ids[:count], _PLAIN_MARSHAL)
    return hashlib.sha256(ascii(facts).encode() + tokens).hexdigest()[:32]


def _media(config: VllmConfig, item: MultiModalFeatureSpec) -> tuple[object, ...]:
    content, media = item.identifier, config.model_config.multimodal_config
    has_caches = (
        not media or media.mm_processor_cache_gb or config.cache_config.enable_prefix_caching
    )
    if not has_caches and item.data is not None:
        # vLLM then hashes nothing, and the identifier is a serial number of this server's.
        content = MultiModalHasher.hash_kwargs("sha256", **item.data.get_data())
    place = item.mm_position
    mask = None if place.is_embed is None else place.is_embed.tolist()
    return item.modality, content, place.offset, place.length, mask
