"""Compiles the Triton kernels for a GPU that is not here: python -m tests.compile_kernels CAPABILITY, such as 89

Prints one JSON object: the shared memory, in bytes, that each use of the kernels needs. It is a program of its own
because Triton decides at import whether to compile or to interpret.
"""

import json
import os
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch

CAPABILITY = int(sys.argv[1])
os.environ["TRITON_INTERPRET"] = "0"


def compile_instead_of_launching(compiled):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver
    from triton.runtime.jit import JITFunction

    target = GPUTarget("cuda", CAPABILITY, 32)
    absent_gpu = dict(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    driver.set_active(SimpleNamespace(**absent_gpu))
    torch._scaled_mm = lambda *args, **options: None  # cuBLAS
    run = JITFunction.run
    JITFunction.run = lambda kernel, *args, **options: compiled.append(run(kernel, *args, **options | {"warmup": True}))


def uses():
    """(name, function) pairs, with the widest shapes that the supported families have."""
    with patch.multiple(torch.cuda, is_available=lambda: True, get_device_capability=lambda: divmod(CAPABILITY, 10)):
        from disagg.kernels import gpu
    from disagg.kernels.epilogue import Epilogue
    from disagg.kernels.gpu.all_reduce import Inboxes, InboxLayout
    from disagg.kernels.gpu.dense_attention import dense_attention as later_chunk
    from disagg.kernels.interface import AttentionMetadata, QuerySpan, SharedAttention
    from disagg.kernels.specs import (
        GELU,
        SILU,
        Activation,
        AttentionOptions,
        DeltaNetShape,
        FusedNorm,
        LoraWeights,
        PackedWeight,
        PagedCache,
        Routing,
        RowPositions,
        StreamMixing,
        packed_shape,
    )
    from kv_transfer.layout import KVLayout
    from kv_transfer.messages import Frame
    from kv_transfer.staging import StagedFrame
    from kv_transfer.tensor import TORCH_DTYPES, KVTensor
    from kv_transfer.triton_codec import copy_frame

    def empty(*shape, dtype):
        return torch.empty(shape, dtype=TORCH_DTYPES[dtype])

    ints = torch.zeros(16, dtype=torch.int32)
    spans = ints[:4].view(1, 4)
    splits = (ints[:6].view(1, 6), spans)
    metadata = AttentionMetadata([], *splits, *splits, [], spans, ints, 16)

    def attention(dtype, kv_dtype, parts, kv_heads, dim, value_dim, window=0):
        layout = KVLayout(1, parts, kv_heads, dim, kv_dtype, 1, rotated_dim=dim - value_dim)
        cache, q = KVTensor.allocate(layout, 32, "cpu"), empty(16, 32, dim, dtype=dtype)
        sinks = torch.empty(32) if window else None
        decodes = replace(metadata, prefill_splits=ints[:0], prefill_merges=ints[:0])
        for batch in (metadata, decodes, replace(decodes, decode_tokens=4, first_key=1)):
            gpu.attention((q, None, None), cache[0], batch, AttentionOptions(0.1, value_dim, window), sinks)
        if parts == 2 and not window:
            shared = SharedAttention(splits[0], ints, splits[0], ints, spans, num_partials=4)
            options = AttentionOptions(0.1, value_dim)
            for batch in (metadata, decodes):
                gpu.attention((q, None, None), cache[0], replace(batch, shared=shared), options, sinks)

    def images(dtype, kv_dtype):
        """Gemma's attention within an image, and RoPE in Qwen's tower."""
        for dim, window in ((128, 0), (256, 1024)):
            cache = KVTensor.allocate(KVLayout(1, 2, 4, dim, kv_dtype, 1), 32, "cpu")[0]
            batch = replace(metadata, decode_splits=ints[:0], lookahead=ints)
            options = AttentionOptions(0.1, dim, window, looks_ahead=True)
            gpu.attention((empty(16, 8, dim, dtype=dtype), None, None), cache, batch, options)
        gpu.rotate(empty(16, 48, 72, dtype=dtype)[:, :32], (ints, torch.empty(16, 72)), interleaved=False)

    def lora(dtype, rank):
        a, b = empty(8, 3 * rank, 512, dtype=dtype), empty(8, 384, rank, dtype=dtype)
        weights = LoraWeights.of(a, b, ((0, 128, 0), (128, 256, 1), (256, 384, 2)))
        gpu.add_lora(empty(16, 384, dtype=dtype), empty(16, 512, dtype=dtype), weights, ints, 1.0)

    def dense_attention(dtype, kv_dtype, dim):
        cache = KVTensor.allocate(KVLayout(1, 2, 8, dim, kv_dtype, 1), 32, "cpu")[0]
        qkv = empty(16, 48, dim, dtype=dtype).split([32, 8, 8], 1)
        later_chunk(qkv, cache, metadata, QuerySpan(0, 16, 16, 0), 0.1)

    def expanded_attention(dtype, kv_dtype, nope_dim, value_dim):
        cache = KVTensor.allocate(KVLayout(1, 1, 1, 576, kv_dtype, 1, rotated_dim=64), 32, "cpu")[0]
        q = empty(16, 4, nope_dim + 64, dtype=dtype).split([nope_dim, 64], 2)
        latents, kv_up = empty(16, 1, 576, dtype=dtype), empty(4 * (nope_dim + value_dim), 512, dtype=dtype)
        gpu.expanded_attention(q, latents, kv_up, cache, metadata, QuerySpan(0, 16, 16, 0), 0.1)

    def paged(kv_dtype, dim, parts=1, ratio=1, window=0):
        layout = KVLayout(1, parts, 1, dim, kv_dtype, 1, rotated_dim=64 if dim >= 512 else 0)
        kv = KVTensor.allocate(layout, 32, "cpu")[0]
        return PagedCache(kv, ints, ints, 16, ratio, window)

    def indexed_attention(dtype, kv_dtype):
        for num_rows in (1, 256):
            rows = RowPositions(*[ints.new_zeros(num_rows)] * 2)
            q, weights = empty(num_rows, 64, 128, dtype=dtype), empty(num_rows, 64, dtype=dtype)
            picks = gpu.pick_entries(q, weights, paged(kv_dtype, 128), rows, 2048, 4096)
            q = empty(num_rows, 32, 576, dtype=dtype)
            for first_entry in (0, 1):
                entries = paged(kv_dtype, 576)._replace(first_entry=first_entry)
                gpu.sparse_attention(q, rows, None, entries, picks, AttentionOptions(0.1, 512))

    def compressed_attention(dtype, kv_dtype):
        rows, q, cos_sin = RowPositions(*[ints.repeat(16)] * 2), empty(256, 32, 512, dtype=dtype), torch.empty(16, 64)
        window, options = paged(kv_dtype, 512, window=128), AttentionOptions(0.1, 512)
        gpu.rotate(q[..., -64:], (ints, cos_sin), interleaved=True)
        gpu.store(q[:, 0], window)
        gpu.norm_and_rotate(q, None, 1e-6, (ints, cos_sin), None)
        gpu.norm_and_rotate(q[:, :1], q[0, 0], 1e-6, (ints, cos_sin), window)
        for ratio, groups, picks in ((4, 2, ints.new_zeros(256, 512)), (128, 1, None)):
            tail, entries = paged(dtype, 512, 2 * groups, window=groups * ratio), paged(kv_dtype, 512, ratio=ratio)
            gpu.compress(tail, entries, rows, torch.empty(ratio, groups * 512), (q[0, 0], 1e-6), cos_sin)
            gpu.sparse_attention(q, rows, window, entries, picks, options, torch.empty(32))

    def hyper_connections(dtype):
        streams, weights = empty(4, 4, 7168, dtype=dtype), (torch.empty(112, 4, 24), torch.empty(3), torch.empty(24))
        rest = (StreamMixing(1e-6, 1e-6, 20), (streams[0, 0], 1e-6))
        gpu.expand_streams(streams, *gpu.collapse_streams(streams, *weights, *rest))

    def delta_net(dtype):
        shape, weights = DeltaNetShape(128, 128, 2, 4), (torch.empty(2048, 1, 4), torch.empty(8), torch.empty(8))
        qkv, state = empty(64, 4, shape.channels, dtype=dtype), torch.empty(4, shape.state_rows, 128)
        gpu.gated_delta_rule(qkv, empty(64, 16, dtype=dtype), weights, shape, state, metadata)

    def cache_and_send(dtype, kv_dtype):
        layout = KVLayout(1, 2, 8, 128, kv_dtype, 1)
        cache, heads = KVTensor.allocate(layout, 32, "cpu"), empty(16, 8, 128, dtype=dtype)
        norms = (torch.empty(128), torch.empty(128), 1e-6)
        gpu.rope_and_cache((heads, heads, heads), None, (ints, torch.empty(16, 128)), cache[0], ints)
        gpu.rope_and_cache((heads, heads, heads), None, None, cache[0], ints)
        gpu.rope_and_cache((heads, None, None), norms, (ints, torch.empty(16, 32)), cache[0], ints)
        frame = Frame(0, 0, (0, 1), (0, 8), (0, 16), kv_dtype)
        slots = torch.empty(2, 1 << 20, dtype=torch.uint8)
        for slot, table, corrupt in [(slots[0], ints, None), (slots[0], ints, ints), (slots, ints.long(), ints)]:
            copy_frame(cache, 16, 0, StagedFrame(frame, layout, slot), table, corrupt)

    def cache_and_send_latents(dtype, kv_dtype):
        layout = KVLayout(1, 1, 1, 576, kv_dtype, 1, rotated_dim=64)
        cache, heads = KVTensor.allocate(layout, 32, "cpu"), empty(16, 1, 576, dtype=dtype)
        gpu.rope_and_cache((heads, heads, None), None, (ints, torch.empty(16, 64)), cache[0], ints)
        frame = Frame(0, 0, (0, 1), (0, 1), (0, 16), "fp8" if CAPABILITY >= 89 else kv_dtype)
        staged = StagedFrame(frame, layout, torch.empty(1 << 20).byte())
        for corrupt in (None, ints):
            copy_frame(cache, 16, 0, staged, ints, corrupt)

    def linear(dtype, width, activation):
        x = empty(4, 4096, dtype=dtype)
        gpu.linear(x, empty(width, 4096, dtype=dtype))
        gpu.gated_linear(x, empty(2 * width, 4096, dtype=dtype), activation)
        gpu.activate(x, activation)
        if CAPABILITY == 90:  # elsewhere these go to cuBLAS
            gpu.linear(empty(64, 4096, dtype=dtype), empty(width, 4096, dtype=dtype))
            gpu.gated_linear(empty(1024, 256, dtype=dtype), empty(2 * width, 256, dtype=dtype), activation)
        gpu.linear(x, empty(1280, 4096, dtype=dtype))

    def experts(dtype):
        x, matrices = empty(64, 256, dtype=dtype), (empty(2, 512, 256, dtype=dtype), empty(2, 256, 256, dtype=dtype))
        choices, biases = (torch.zeros(64, 1, dtype=torch.int64), torch.ones(64, 1)), (x[:4].view(2, 512), x[:2])
        gpu.experts(x, *matrices, *choices, SILU)
        gpu.experts(x, *matrices, *choices, Activation("swiglu_oai", 7.0), biases)

    def packed(kind, block_rows, group_size, scale_dtype, is_scattered=False):
        def weight(*shape):
            *count, rows, columns = shape
            scales = torch.empty(*count, rows // block_rows, columns // (group_size or columns), dtype=scale_dtype)
            values = torch.empty(*count, *packed_shape(kind, rows, columns), dtype=torch.uint8)
            extra = (scales.byte(), torch.empty(*count, columns, dtype=torch.int32)) if is_scattered else ()
            return PackedWeight(kind, shape, block_rows, group_size, values, scales, *extra)

        x = empty(256, 1024, dtype="bfloat16")
        gate_up, down = weight(32768, 1024), weight(1024, 16384)
        gpu.gated_linear(gpu.rms_norm(x, x[0], 1e-6, gate_up), gate_up, SILU, down)
        if CAPABILITY == 89:
            return
        gpu.expand(weight(256, 1024), x.dtype)
        gpu.linear(x[:4], weight(256, 1024))
        gpu.linear(x[:128], weight(256, 1024))
        gpu.add_linear(x[:64], empty(64, 16384, dtype="bfloat16"), down, 1.0, True, FusedNorm(x[0], 1e-6, gate_up))
        choices, epilogue = (ints.new_zeros(2, 1), torch.ones(2, 1)), Epilogue(empty(2, 2048, dtype="bfloat16"))
        gpu.experts(
            epilogue.residual, weight(2, 2048, 2048), weight(2, 2048, 1024), *choices, SILU, None, (2, 8), epilogue
        )
        for tokens in (1, 64, 256):
            choices = (ints.new_zeros(tokens, 1), torch.ones(tokens, 1))
            gpu.experts(x[:tokens], weight(2, 512, 1024), weight(2, 1024, 256), *choices, SILU)

    def all_reduce(dtype):
        x, inbox = empty(2, 8192, dtype=dtype), torch.zeros(16, dtype=torch.int32)
        Inboxes(InboxLayout(8, 2, 4096), 0, inbox, [inbox.data_ptr()] * 8).all_reduce(x, (x[0], 1e-6), two_shot=True)

    def route():
        for tokens in (4, 64, 1024):
            gpu.float32_linear(empty(tokens, 4096, dtype="bfloat16"), torch.empty(256, 4096))
        gpu.route(torch.empty(16, 4, 128), None, Routing(8, "softmax", True, 1.0, 1, 1))
        gpu.route(torch.empty(28, 4, 256), torch.empty(256), Routing(8, "sigmoid", True, 2.5, 8, 4))
        gpu.route(torch.empty(28, 4, 384), torch.empty(384), Routing(6, "sqrtsoftplus", True, 1.5, 1, 1))

    def norm_and_sample(dtype):
        x = empty(4, 4096, dtype=dtype)
        gpu.sample(gpu.rms_norm(x, x[0], 1e-6), torch.empty(4, 6), truncates=True)
        gpu.penalize(x.float(), torch.empty(4, 5), x.bool(), x.short())
        gpu.mask_logits(x.float(), ints.long(), x.byte())
        gpu.add_leads(ints, ints, ints, 16, ints.bool())
        gpu.find_slots(ints, ints, ints, ints, 16, ints.bool())

    half = "bfloat16"
    dtypes = [(half, half), (half, "float32"), ("float32", "float32")]
    if CAPABILITY >= 89:
        dtypes.append((half, "fp8"))
    for pair in dtypes:
        yield f"attention {pair}", lambda pair=pair: attention(*pair, 2, 8, 128, 128)
        yield f"latent attention {pair}", lambda pair=pair: attention(*pair, 1, 1, 576, 512)
    for pair in dtypes[-1:] if CAPABILITY == 89 else dtypes:  # they compile slowly
        yield f"indexed attention {pair}", lambda pair=pair: indexed_attention(*pair)
        yield f"compressed attention {pair}", lambda pair=pair: compressed_attention(*pair)
    if CAPABILITY == 90:
        yield "attention over fp8 in float16", lambda: attention("float16", "fp8", 2, 8, 128, 128)
        yield "indexed attention over fp8 in float16", lambda: indexed_attention("float16", "fp8")
    for dim in (128, 256):
        yield f"dense attention, heads of {dim}", lambda dim=dim: dense_attention(*dtypes[-1], dim)
    if CAPABILITY == 90:
        yield "dense attention over 16 bits", lambda: dense_attention(half, half, 128)
    yield "expanded attention", lambda: expanded_attention(*dtypes[-1], 128, 128)
    yield "expanded attention, wide heads", lambda: expanded_attention(*dtypes[-1], 192, 256)
    for dim in (64, 256, 512):
        yield f"window and sinks, heads of {dim}", lambda dim=dim: attention(half, half, 2, 4, dim, dim, window=128)
    yield "images", lambda: images(*dtypes[-1])
    yield "delta net", lambda: delta_net(half)
    yield "hyper-connections", lambda: hyper_connections(half)
    yield "cache and send", lambda: cache_and_send(*dtypes[-1])
    for pair in dtypes:
        yield f"cache and send latents {pair}", lambda pair=pair: cache_and_send_latents(*pair)
    yield "wide linear", lambda: linear(half, 4096, SILU)
    yield "narrow linear", lambda: linear(half, 2048, GELU)
    for pair in ((half, 16), (half, 64), (half, 256), ("float32", 16)):
        yield f"LoRA {pair}", lambda pair=pair: lora(*pair)
    yield "experts", lambda: experts(half)
    yield "routing", route
    yield "all-reduce", lambda: all_reduce(half)
    yield "fp8 weights", lambda: packed("fp8", 128, 128, torch.float32)
    if CAPABILITY != 89:
        yield "fp8 weights by row", lambda: packed("fp8", 1, 0, torch.float32)
    yield "int4 weights", lambda: packed("int4", 1, 128, torch.float16)
    yield "int4 weights in scattered groups", lambda: packed("int4", 1, 128, torch.float16, is_scattered=True)
    yield "mxfp4 weights", lambda: packed("mxfp4", 1, 32, torch.uint8)
    yield "norm and sample", lambda: norm_and_sample(half)


def main():
    compiled, needs = [], {}
    compile_instead_of_launching(compiled)
    for name, use in uses():
        compiled.clear()
        use()
        needs[name] = [kernel.metadata.shared for kernel in compiled]
    print(json.dumps(needs))


main()
