"""How many bytes one rank of a model takes."""

from math import ceil

from disagg.checkpoint.spec import ModelSpec
from disagg.settings import EngineSettings
from topology.inventory import GIB

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}
CUDA_CONTEXT_AND_GRAPHS = GIB
STAGING = GIB
CPU_PROCESS = GIB // 2


def parameters(spec: ModelSpec, tp: int = 1, expert_ranks: int = 1) -> int:
    """On the fullest rank. Norms and biases are too small to count."""
    heads, hidden = spec.heads // tp, spec.hidden
    if latent := spec.latent:
        query = hidden * heads * spec.head_dim
        if latent.query_rank:
            query = latent.query_rank * (hidden + heads * spec.head_dim)
        compressed = hidden * (latent.kv_rank + latent.rope_dim)
        expanded = latent.kv_rank * heads * (latent.plain_dim + latent.value_dim)
        attention = query + compressed + expanded + heads * latent.value_dim * hidden
    else:
        attention = 2 * hidden * spec.head_dim * (heads + ceil(spec.kv_heads / tp))

    def mlp(width: int) -> int:
        return 3 * hidden * ceil(width / tp)

    total = spec.layers * (attention + mlp(spec.mlp_width))
    if experts := spec.experts:
        routed = ceil(experts.count / expert_ranks) * mlp(experts.width) + experts.count * hidden
        total += len(experts.layers) * (routed + mlp(experts.shared_width) - mlp(spec.mlp_width))
    return total + (1 if spec.tied_embeddings else 2) * ceil(spec.vocab / tp) * hidden


def weight_bytes(spec: ModelSpec, settings: EngineSettings) -> int:
    return parameters(spec, settings.tp, settings.dp if settings.expert_parallel else 1) * ITEM_BYTES[settings.dtype]


def block_bytes(spec: ModelSpec, settings: EngineSettings) -> int:
    vectors, width = spec.kv_row
    token = spec.layers * ceil(spec.kv_heads / settings.tp) * vectors * width * ITEM_BYTES[settings.kv_cache_dtype]
    return token * settings.block_size


def overhead_bytes(spec: ModelSpec, settings: EngineSettings) -> int:
    """An estimate of everything but weights and KV. Activations peak in the MLP."""
    width = spec.mlp_width
    if experts := spec.experts:
        width = max(width, experts.top_k * experts.width + experts.shared_width)
    token = (2 * spec.hidden + 3 * ceil(width / settings.tp)) * ITEM_BYTES[settings.dtype]
    process = CUDA_CONTEXT_AND_GRAPHS + STAGING if settings.device == "cuda" else CPU_PROCESS
    return process + token * settings.max_num_batched_tokens
