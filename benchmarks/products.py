"""Times one layer's GEMMs on one GPU, in each weight format: python -m benchmarks.products [FORMAT...]

Dense layers have Llama-3.1-8B's shapes, and experts Qwen3-30B-A3B's. Each GEMM is timed inside a CUDA graph, cycling
through several copies of its weights so that none stays in the L2 cache.
"""

import sys
from math import ceil

import torch

from disagg.kernels import gpu
from disagg.kernels.specs import SILU, PackedWeight, packed_shape

# name -> (kind, rows per scale, columns per scale)
FORMATS = {
    "bfloat16": None,
    "fp8": ("fp8", 1, 0),
    "fp8-block": ("fp8", 128, 128),
    "int4": ("int4", 1, 128),
    "mxfp4": ("mxfp4", 1, 32),
}
DENSE = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
EXPERTS = (128, 8, 2048, 768)  # number of experts, top_k, hidden size, intermediate size
COPIES_BYTES = 200 << 20


def random_weight(name, *shape):
    if not FORMATS[name]:
        return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(0, 0.02)
    kind, block_rows, group_size = FORMATS[name]
    *count, rows, columns = shape
    values = torch.randint(256, (*count, *packed_shape(kind, rows, columns)), device="cuda", dtype=torch.uint8)
    if kind == "fp8":
        values &= 0xBF  # below 2, and so never NaN
    groups = 4 * values.shape[-3] if kind == "mxfp4" else ceil(columns / (group_size or columns))
    scales = torch.empty(*count, ceil(rows / block_rows), groups, device="cuda").uniform_(0.02, 0.04)
    scales = {"fp8": scales, "int4": (scales / 8).bfloat16(), "mxfp4": (scales + 120).byte()}[kind]
    return PackedWeight(kind, shape, block_rows, group_size, values, scales)


def copies(name, *shape):
    first = random_weight(name, *shape)
    size = (first.values if FORMATS[name] else first).nbytes
    return [first] + [random_weight(name, *shape) for _ in range(COPIES_BYTES // size)]


def microseconds(call, arguments):
    """The mean time of one call, measured in a CUDA graph that cycles through `arguments`."""
    call(arguments[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for each in arguments * 2:
            call(each)
        graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    for _ in range(3):
        graph.replay()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / (6 * len(arguments))


def dense_gemm(layer, tokens):
    """Returns a function that runs this layer's GEMM on a given weight."""
    rows, columns = DENSE[layer]
    x, residual = (torch.randn(tokens, size, device="cuda", dtype=torch.bfloat16) for size in (columns, rows))
    if layer == "qkv":
        return lambda weight: gpu.linear(x, weight)
    if layer == "gate_up":
        return lambda weight: gpu.gated_linear(x, weight, SILU)
    return lambda weight: gpu.add_linear(residual, x, weight, 1.0, True)


def random_experts(name, shape=EXPERTS):
    count, _, hidden, width = shape
    return random_weight(name, count, 2 * width, hidden), random_weight(name, count, hidden, width)


def experts_gemm(matrices, tokens, shape=EXPERTS):
    """Returns a function that runs the experts for a given routing, and several random routings."""
    count, top_k, hidden, _ = shape
    x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
    best = [torch.rand(tokens, count, device="cuda").topk(top_k) for _ in range(ceil(8 / tokens))]
    choices = [(each.indices.int(), each.values) for each in best]
    return lambda chosen: gpu.experts(x, *matrices, *chosen, SILU), choices


def main(*names):
    print("microseconds")
    for name in names or FORMATS:
        weights = {layer: copies(name, *shape) for layer, shape in DENSE.items()}
        matrices = random_experts(name)
        for tokens in (1, 16, 128, 1024, 2048, 8192):
            times = {layer: microseconds(dense_gemm(layer, tokens), weights[layer]) for layer in DENSE}
            times["all four"] = sum(times.values())
            times["experts"] = microseconds(*experts_gemm(matrices, tokens))
            print(f"{name}, {tokens} tokens:", ", ".join(f"{key} {value:.1f}" for key, value in times.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
