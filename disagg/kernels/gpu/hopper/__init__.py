"""Prefill attention for Hopper, in Gluon, which is Triton with explicit layouts and warp specialization.

Triton's compiler runs a tile's GEMMs and its softmax in turn, so the tensor cores idle for much of the time. These
kernels overlap them as the FlashAttention-3 paper describes. One warp group loads K and V into a ring in shared memory
(loaders.py). Two others attend to them, each for half of the tile's rows (tile.py). launch.py divides the work.
"""

import logging
from functools import cache

import torch
from torch import Tensor

from disagg.kernels.gpu.device import IS_HOPPER
from kv_transfer.tensor import KVTensor

try:
    from disagg.kernels.gpu.hopper.launch import TILE_ROWS, SpanAttention, attend_to_splits
except (ImportError, AttributeError):  # Gluon is experimental, so a later Triton may have changed it
    HAS_GLUON = False
else:
    HAS_GLUON = True

__all__ = ["SpanAttention", "attend_to_splits", "can_read", "suits"]

log = logging.getLogger(__name__)
HEAD_SIZES = (64, 128, 256)
BLOCK_MULTIPLE = 16  # a loader's run of keys must lie within one block


def suits(q: Tensor, group_size: int) -> bool:
    """Whether these kernels can take q [tokens, heads, dim], where `group_size` heads share a KV head."""
    dim = q.shape[2]
    fits = IS_HOPPER and HAS_GLUON and dim in HEAD_SIZES and q.itemsize == 2 and group_size <= TILE_ROWS
    return fits and (not q.is_cuda or _is_right(dim, group_size, q.dtype, q.device))


def can_read(q: Tensor, cache: KVTensor, block_size: int) -> bool:
    """Whether they also read this paged cache."""
    parts, num_kv_heads = cache.values.shape[:2]
    dtype = cache.values.dtype if cache.scales is None else torch.bfloat16
    return parts == 2 and dtype == q.dtype and block_size % BLOCK_MULTIPLE == 0 and suits(q, q.shape[1] // num_kv_heads)


@cache
def _is_right(dim: int, group_size: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Compares one chunk with torch. The first call is in the warm-up, before any CUDA graph is captured."""
    num_tokens, num_keys = 8, 20_000  # in each part of the keys, the loader goes round its ring
    generator = torch.Generator(device).manual_seed(0)
    q = torch.randn(num_tokens, group_size, dim, generator=generator, dtype=dtype, device=device)
    kv = torch.randn(2, 1, num_keys, dim, generator=generator, dtype=dtype, device=device)
    positions, out = torch.arange(num_keys, dtype=torch.int32, device=device), torch.empty_like(q)
    is_visible = positions <= positions[-num_tokens:, None]
    scores = q.transpose(0, 1).float() @ kv[0].float().mT * dim**-0.5
    expected = (scores.masked_fill(~is_visible, -torch.inf).softmax(-1) @ kv[1].float()).transpose(0, 1)
    try:
        attention = SpanAttention([q], out, 1, num_keys, dim**-0.5)
        attention.read_cache(KVTensor(kv, None), positions, BLOCK_MULTIPLE, num_keys - num_tokens)
        problem = "" if (out - expected).norm() < 0.02 * expected.norm() else "its result is wrong"
    except Exception as error:
        problem = repr(error)
    if problem:
        log.warning("Prefill uses slower attention kernels, as Hopper's failed its check: %s", problem)
    return not problem
