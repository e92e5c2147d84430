"""How many KV blocks a rank can have."""

import torch

from disagg.engine.runner import ModelRunner, release_cached_memory
from disagg.engine.scheduler import SATURATING_TOKENS
from disagg.models.transformer import Transformer
from disagg.settings import EngineSettings
from kv_transfer.cache import KVTensor
from kv_transfer.layout import KVLayout
from topology.errors import Refused

# What torch's allocator does not see: the CUDA context, kernels, graphs, NCCL's buffers and the staging ring.
OUTSIDE_TORCH = 2 << 30


def count_blocks(model: Transformer, layout: KVLayout, settings: EngineSettings, device: torch.device) -> int:
    """Block 0, which is for padding, comes on top."""
    budget = settings.kv_cache_bytes or _left_after_a_full_step(model, layout, settings, device)
    blocks = budget // (layout.token_bytes * settings.block_size)
    if blocks < 1:
        raise Refused(
            f"{max(budget, 0) >> 20} MiB is left for KV, which is less than one block. Raise --gpu-memory-utilization, "
            "the KV cache memory or the TP size, or lower --max-num-batched-tokens."
        )
    return blocks


def _left_after_a_full_step(
    model: Transformer, layout: KVLayout, settings: EngineSettings, device: torch.device
) -> int:
    release_cached_memory()
    torch.cuda.reset_peak_memory_stats()
    sequences = min(settings.max_num_seqs, settings.max_num_batched_tokens)
    longest = settings.max_model_len
    tokens = min(settings.max_num_batched_tokens, SATURATING_TOKENS + longest + sequences, sequences * longest)
    ModelRunner(model, KVTensor.allocate(layout, settings.block_size, device), settings).rehearse(tokens, sequences)
    release_cached_memory()
    allowed = int(torch.cuda.mem_get_info()[1] * settings.memory_fraction)
    return allowed - torch.cuda.max_memory_reserved() - OUTSIDE_TORCH
