"""Measures the error of fp8 layouts for MLA's latent cache, against a 16-bit cache. It runs on the CPU.

python -m benchmarks.latent_fp8 [MODEL]

The first table is the error of the attention output on synthetic latents. The second is the logprob error of a real GQA
model, in which a token's values stand in for the latent, and its keys for the RoPE part.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

from kv_transfer.tensor import FP8_MAX, KVTensor

FP8 = torch.float8_e4m3fn
RANK, ROTATED, HEADS, KEYS, QUERIES = 512, 64, 16, 2048, 64
TEXT_TOKENS, PASSAGES = 512, 6


def one_scale(vectors, rotated_dim):
    return KVTensor.quantize(vectors, FP8).dequantize(torch.float32)


def ours(vectors, rotated_dim):
    return KVTensor.quantize(vectors, FP8, rotated_dim).dequantize(torch.float32)


def in_groups(size, powers_of_two):
    def stored(vectors, rotated_dim):
        groups = vectors[..., :-rotated_dim].unflatten(-1, (-1, size))
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / FP8_MAX
        scales = scales.log2().ceil().exp2() if powers_of_two else scales
        rest = ((groups / scales).to(FP8).float() * scales).flatten(-2)
        return torch.cat([rest, vectors[..., -rotated_dim:].bfloat16().float()], -1)

    return stored


LAYOUTS = {
    "all in fp8": one_scale,
    "ours": ours,
    "by 64, powers of 2": in_groups(64, powers_of_two=True),  # DeepSeek-V4's
    "by 64, float32": in_groups(64, powers_of_two=False),
}
# The magnitudes of 8 outlier channels in the latent and 8 in the RoPE part, relative to the other channels.
MAGNITUDES = [(1, 1), (30, 1), (1000, 1), (1, 30), (30, 30), (30, 1000)]


def attention_errors(latent_outliers, rotated_outliers):
    """The attention output's relative error for each layout, with each channel normalized by its magnitude."""
    torch.manual_seed(0)
    sizes = torch.ones(RANK + ROTATED)
    sizes[:RANK:64], sizes[-8:] = latent_outliers, rotated_outliers
    latents = torch.randn(KEYS, RANK + ROTATED) * sizes
    # As in trained keys, the RoPE outliers are low-frequency and nearly constant, so softmax cancels most of them.
    latents[:, -8:] = rotated_outliers + torch.randn(KEYS, 8) * min(rotated_outliers, 1 + rotated_outliers / 100)
    latents = latents.bfloat16().float()
    # Each part gives the scores a standard deviation of about 2.
    queries = torch.randn(HEADS * QUERIES, RANK + ROTATED) / latents.std(0)
    queries[:, :RANK] *= 2 * RANK**-0.5
    queries[:, RANK:] *= 2 * ROTATED**-0.5

    def attend(cached):
        return (queries @ cached.T).softmax(1) @ cached[:, :RANK] / sizes[:RANK]

    exact = attend(latents)
    return [(attend(stored(latents, ROTATED)) - exact).norm() / exact.norm() for stored in LAYOUTS.values()]


@torch.inference_mode()
def logprob_errors(name):
    """For each layout: the mean error of the true next token's logprob, and the mean KL divergence."""
    stored = None

    def attend(module, q, k, v, mask, scaling, **_):
        """q, k and v are [1, heads, tokens, dim]."""
        vectors = torch.cat([v, k], 1).transpose(1, 2).flatten(2).bfloat16().float()
        vectors = stored(vectors, vectors.shape[2] // 2) if stored else vectors
        v, k = vectors.unflatten(2, (-1, k.shape[3])).transpose(1, 2).chunk(2, 1)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
        return heads.transpose(1, 2), None

    transformers.AttentionInterface.register("stored", attend)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="stored")
    text = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    errors = {layout: [] for layout in LAYOUTS}
    for passage in tokens.split(TEXT_TOKENS, 1)[:PASSAGES]:
        stored = None
        exact = model(passage[:, :-1]).logits[0].log_softmax(1)
        for layout in LAYOUTS:
            stored = LAYOUTS[layout]
            loss = exact - model(passage[:, :-1]).logits[0].log_softmax(1)
            errors[layout].append((loss.gather(1, passage[:, 1:].T).abs().mean(), (exact.exp() * loss).sum(1).mean()))
    return [torch.tensor(each).mean(0) for each in errors.values()]


def main():
    def print_row(title, cells):
        print(f"{title:<34}" + "".join(f"{cell:>20}" for cell in cells), flush=True)

    print_row("largest latent / rotated channels", LAYOUTS)
    for magnitudes in MAGNITUDES:
        print_row("{} / {}".format(*magnitudes), [f"{error:.1%}" for error in attention_errors(*magnitudes)])
    errors = logprob_errors(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
    print_row("logprob error", [f"{error:.4f}" for error, _ in errors])
    print_row("KL divergence", [f"{divergence:.5f}" for _, divergence in errors])


if __name__ == "__main__":
    main()
