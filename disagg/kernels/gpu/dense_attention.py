"""cuDNN's attention, for prompts that start in this step.

cuDNN takes tens of milliseconds to plan each new length. So lengths are rounded up to buckets that are planned at
start; being causal, the attention of real tokens never sees the rows that follow them.
"""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from disagg.kernels.interface import Queries, QueryShape, Span
from kv_transfer.cache import KVTensor

SHORTEST = 513  # below this, paged attention is about as fast


def prepare_dense(shape: QueryShape, cache: KVTensor, scale: float, most_tokens: int) -> range:
    parts, kv_heads = cache.values.shape[:2]
    lengths = range(SHORTEST, most_tokens + 1)
    if not lengths or parts != 2:
        return range(0)
    qkv = cache.values.new_zeros(_bucket(most_tokens), shape.heads + 2 * kv_heads, shape.dim, dtype=shape.dtype)
    q, k, v = qkv.split([shape.heads, kv_heads, kv_heads], 1)
    views = [_padded(x, Span(0, most_tokens, 0, 0)) for x in (q, k, v)]
    call = torch.backends.cuda.SDPAParams(*views, None, 0, True, True)  # type: ignore[call-arg, arg-type]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        if not torch.backends.cuda.can_use_cudnn_attention(call):
            return range(0)
    for length in {_bucket(length) for length in lengths}:
        attend_dense(q, k, v, Span(0, length, 0, 0), scale)
    return lengths


def spare_rows(queries: Queries) -> int:
    return max((_bucket(span.length) - span.length for span in queries.dense), default=0)


def attend_dense(q: Tensor, k: Tensor, v: Tensor, span: Span, scale: float) -> Tensor:
    views = [_padded(x, span) for x in (q, k, v)]
    out: Tensor = torch.ops.aten._scaled_dot_product_cudnn_attention(*views, None, False, is_causal=True, scale=scale)[
        0
    ]
    return out[0].transpose(0, 1)[: span.length]


def _bucket(length: int) -> int:
    step = 64 if length <= 1024 else 128 if length <= 2048 else 256 if length <= 4096 else 512
    return -(-length // step) * step


def _padded(x: Tensor, span: Span) -> Tensor:
    """[1, heads, bucket, dim], which may run on into the next sequence's rows or the spare ones."""
    length, (_, heads, dim), stride = _bucket(span.length), x.shape, x.stride(0)
    at = int(x.storage_offset()) + span.row * stride
    return x.as_strided((1, heads, length, dim), (length * stride, dim, stride, 1), at)
