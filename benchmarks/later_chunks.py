"""Times one layer's attention for a prefill chunk after a long context, beside cuDNN: python -m benchmarks.later_chunks

The blocks are scattered over the cache. cuDNN gets the context as one contiguous tensor, at a length it has planned.
MLA's rate counts the GEMM that expands its latents.
"""

import time
from functools import partial

import torch

from disagg.kernels import gpu
from disagg.kernels.interface import AttentionMetadata, QuerySpan
from disagg.kernels.specs import AttentionOptions
from kv_transfer.tensor import KVTensor

CONTEXT, CHUNKS, BLOCK_SIZE = 80_000, (128, 512, 2048), 16
GQA_SHAPES = {"Llama-3.1-8B": (32, 8, 128), "Qwen3.5-9B": (16, 4, 256)}  # heads, KV heads and their size
MLA_HEADS, RANK, NOPE_DIM, ROPE_DIM = 16, 512, 128, 64  # DeepSeek-V3 at TP 8
SECONDS = 0.2


def noise(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def chunk_metadata(length):
    span, nothing = QuerySpan(0, length, CONTEXT, 0), torch.empty(0, 4, dtype=torch.int32, device="cuda")
    blocks = torch.randperm((CONTEXT + length) // BLOCK_SIZE, dtype=torch.int32, device="cuda")
    return AttentionMetadata([span], *[nothing] * 4, [span], nothing, blocks, BLOCK_SIZE)


def teraflops(function, flops):
    """The calls run back to back for long enough that the GPU reaches its power limit."""
    function()
    torch.cuda.synchronize()
    count, began = 0, time.perf_counter()
    while time.perf_counter() - began < SECONDS:
        for _ in range(8):
            function()
        torch.cuda.synchronize()
        count += 8
    return round(count * flops / (time.perf_counter() - began) / 1e12)


def grouped_query(name, num_heads, num_kv_heads, dim, length):
    kv, metadata = noise(2, num_kv_heads, CONTEXT + length, dim), chunk_metadata(length)
    qkv = noise(length, num_heads + 2 * num_kv_heads, dim).split([num_heads, num_kv_heads, num_kv_heads], 1)
    per_key, rates = 4 * num_heads * dim * length, {}
    for label, dtype in (("bfloat16", torch.bfloat16), ("fp8", torch.float8_e4m3fn)):
        ours = partial(gpu.attention, qkv, KVTensor.quantize(kv, dtype), metadata, AttentionOptions(dim**-0.5, dim))
        rates[label] = teraflops(ours, per_key * (CONTEXT + length / 2))
    inputs = (qkv[0].transpose(0, 1)[None], *kv[:, None, :, :CONTEXT].contiguous(), None, False)
    rates["cuDNN"] = teraflops(partial(torch.ops.aten._scaled_dot_product_cudnn_attention, *inputs), per_key * CONTEXT)
    print(f"{name}, a chunk of {length}, TFLOP/s: {rates}", flush=True)


def latent(length):
    cache, metadata = KVTensor(noise(1, 1, CONTEXT + length, RANK + ROPE_DIM), None), chunk_metadata(length)
    q = noise(length, MLA_HEADS, NOPE_DIM + ROPE_DIM).split([NOPE_DIM, ROPE_DIM], 2)
    own, kv_up = noise(length, 1, RANK + ROPE_DIM), noise(MLA_HEADS * 2 * NOPE_DIM, RANK) * RANK**-0.5
    ours = partial(gpu.expanded_attention, q, own, kv_up, cache, metadata, metadata.spans[0], 0.07)
    per_key = 2 * MLA_HEADS * (2 * NOPE_DIM + ROPE_DIM) * length + 2 * kv_up.numel()
    print(f"MLA, a chunk of {length}, TFLOP/s: {teraflops(ours, per_key * (CONTEXT + length / 2))}", flush=True)


def main():
    for length in CHUNKS:
        for name, shape in GQA_SHAPES.items():
            grouped_query(name, *shape, length)
        latent(length)


if __name__ == "__main__":
    main()
