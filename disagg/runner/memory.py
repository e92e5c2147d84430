"""How many KV blocks a rank has room for."""

import math

import torch

from disagg.cache.groups import CacheGroups
from disagg.layers.quant.packed import PackedLinear
from disagg.models.base import Decoder
from disagg.runner.model_runner import EVERY_SAMPLING_FEATURE, ModelRunner, release_cached_memory
from disagg.scheduler.chunking import SATURATING_TOKENS
from disagg.settings import EngineSettings
from kv_transfer.layout import ITEM_BYTES
from topology.errors import Refused

# Two things that torch's allocator does not count:
CUDA_CONTEXT_BYTES = 512 << 20
STAGING_AND_GRAPH_BYTES = 1536 << 20  # these are allocated after the KV cache


def count_blocks(
    model: Decoder, groups: CacheGroups, settings: EngineSettings, device: torch.device, outside_bytes: int = 0
) -> int:
    """`outside_bytes` are those of the weights that torch's allocator does not hold."""
    budget = settings.kv_cache_bytes
    if not budget:
        peak_bytes = _run_largest_step(model, groups, settings, device) + outside_bytes
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        # A rank takes its share of the GPU, or what is free if that is less. The free memory already excludes NCCL's
        # buffers, which the profiling step allocated, and whatever other processes hold.
        share = int(total_bytes * settings.memory_fraction) - CUDA_CONTEXT_BYTES
        available = free_bytes + torch.cuda.memory_reserved() + outside_bytes
        budget = min(share, available) - peak_bytes - STAGING_AND_GRAPH_BYTES - _expanded_bytes(model)
        budget -= model.config.image_working_bytes(settings)
    num_blocks = groups.blocks_within(budget)
    if num_blocks < 1:
        raise Refused(
            f"{max(budget, 0) >> 20} MiB is left for KV, which is less than one block. Raise --gpu-memory-utilization, "
            "the KV cache memory or the TP size, lower --max-num-batched-tokens, or end other programs on the GPU."
        )
    return num_blocks


def _expanded_bytes(model: Decoder) -> int:
    """A large GEMM dequantizes a whole weight matrix, and CUDA graphs keep room for that in their own pool."""
    sizes = (math.prod(module.weight.shape) for module in model.modules() if isinstance(module, PackedLinear))
    return max(sizes, default=0) * ITEM_BYTES[model.context.dtype]


def _run_largest_step(model: Decoder, groups: CacheGroups, settings: EngineSettings, device: torch.device) -> int:
    """Profiles the largest possible step. Returns torch's peak memory, weights included."""
    num_sequences = min(settings.max_num_seqs, settings.max_num_batched_tokens)
    num_tokens = min(
        settings.max_num_batched_tokens,
        SATURATING_TOKENS + settings.max_model_len + num_sequences,  # the scheduler adds no prompt beyond this
        num_sequences * settings.max_model_len,
    )
    release_cached_memory()
    torch.cuda.reset_peak_memory_stats()
    # Force the experts' all-gather, which needs the most memory. Dispatch would send identical tokens to few ranks.
    ep = model.context.ep
    min_dispatch_tokens, ep.min_dispatch_tokens = ep.min_dispatch_tokens, None
    runner = ModelRunner(model, groups, 0, settings, device)
    runner.dummy_run(num_tokens, num_sequences, EVERY_SAMPLING_FEATURE)
    runner.dummy_drafts()
    del runner
    ep.min_dispatch_tokens = min_dispatch_tokens
    release_cached_memory()
    return torch.cuda.max_memory_reserved()
