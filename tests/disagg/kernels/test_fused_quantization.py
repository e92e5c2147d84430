"""The norm and the gated activation also quantize for the next GEMM. That must equal quantizing as a separate step."""

import math

import pytest
import torch

from disagg.kernels import gpu, reference
from disagg.kernels.gpu import fp8
from disagg.kernels.gpu.rows import GemmEpilogue, NormOutput, RawOutput, finish_rows
from disagg.kernels.specs import SILU, Fp8Tokens, FusedNorm
from tests.disagg.kernels.test_kernels import CUDA, DEVICE, DTYPE, assert_close, noise, seeded  # noqa: F401
from tests.disagg.kernels.test_product_kernels import packed

pytestmark = pytest.mark.skipif(CUDA and not fp8.HAS_FP8, reason="this GPU has no fp8")
FP8_ERROR = 0.04 if CUDA else 0.2  # the interpreter does not round to fp8 as hardware does
EPS = 1e-6


@pytest.fixture
def with_fp8(monkeypatch):
    monkeypatch.setattr(fp8, "HAS_FP8", True)


def empty_fp8(rows, size, groups):
    values = torch.ones(rows, size, device=DEVICE).to(torch.float8_e4m3fn)
    return Fp8Tokens(values, torch.empty(groups, rows, device=DEVICE))


def dequantized(tokens):
    values, scales = tokens
    return (values.float().view(len(values), len(scales), -1) * scales.T[..., None]).flatten(1)


def assert_same(got, expected):
    assert torch.equal(got.values.view(torch.uint8), expected.values.view(torch.uint8))
    assert torch.equal(got.scales, expected.scales)


@pytest.mark.parametrize("groups", [1, 3])
def test_sum_residual_norm_and_quantization_in_one_pass(groups):
    parts, residual, gain = torch.randn(3, 5, 384, device=DEVICE), noise(5, 384), noise(384)
    residual[:, 200] *= 100
    summed = 0.5 * parts.sum(0) + residual
    normed, quantized = torch.empty_like(residual), empty_fp8(8, 384, groups)
    finish_rows(RawOutput(parts), GemmEpilogue(residual, residual, 0.5), NormOutput(normed, gain, EPS), quantized)
    assert_close(residual, summed)
    assert_close(normed, reference.rms_norm(summed, gain.float(), EPS))
    assert_close(dequantized(quantized)[:5], normed, FP8_ERROR)
    assert not dequantized(quantized)[5:].any()
    torch.testing.assert_close(448 * quantized.scales.T[:5], normed.float().view(5, groups, -1).abs().amax(2))


@pytest.mark.parametrize("groups", [1, 18])
def test_scales_activation_and_quantization_in_one_pass(groups):
    raw = RawOutput(noise(1, 3, 2 * 2304), torch.rand(3, device=DEVICE) + 1, torch.rand(2 * 2304, device=DEVICE))
    unused, quantized = torch.zeros_like(raw.parts[0, :, :2304]), empty_fp8(3, 2304, groups)
    finish_rows(raw, GemmEpilogue(unused, activation=SILU), quantized=quantized, writes_out=False)
    expected = reference.activate(raw.parts[0] * raw.token_scales[:, None] * raw.row_scales, SILU)
    assert_close(dequantized(quantized), expected, FP8_ERROR)
    assert not unused.any()


def test_a_gemm_reads_the_norms_copy_only_if_it_is_whole_and_wanted(with_fp8):
    x, gain, weight = noise(20, 64), noise(64), packed("fp8 by row", 16, 64)
    plain, normed = gpu.rms_norm(x, gain, EPS), gpu.rms_norm(x, gain, EPS, weight)
    assert torch.equal(normed, plain)
    assert fp8.gemm_input(normed, weight) is normed.fp8_copy
    assert_same(normed.fp8_copy, fp8.quantize(plain))
    assert_same(fp8.gemm_input(normed.flip(0), weight), fp8.quantize(plain.flip(0)))
    assert fp8.gemm_input(normed, packed("int4", 16, 64)) is normed
    assert type(gpu.rms_norm(x[:16], gain, EPS, weight)) is torch.Tensor


def test_a_gpu_without_fp8_keeps_16_bit_activations(monkeypatch):
    monkeypatch.setattr(fp8, "HAS_FP8", False)
    assert type(gpu.rms_norm(noise(20, 64), noise(64), EPS, packed("fp8 by row", 16, 64))) is torch.Tensor


def check_mlp(name, tokens, hidden, width):
    """A norm, the MLP and the next norm, with and without the fusions. One token is NaN."""
    gate_up, down = packed(name, 2 * width, hidden), packed(name, hidden, width)
    x, gain = noise(tokens, hidden), noise(hidden) * hidden**-0.5
    x[1, 5] = math.nan
    gated = gpu.gated_linear(gpu.rms_norm(x, gain, EPS, gate_up), gate_up, SILU, down)
    fused = gpu.add_linear(x.clone(), gated, down, 0.5, True, FusedNorm(gain, EPS, gate_up))
    activations = gpu.gated_linear(gpu.rms_norm(x, gain, EPS), gate_up, SILU)
    apart = gpu.rms_norm(gpu.add_linear(x.clone(), activations, down, 0.5, True), gain, EPS)
    exact = reference.gated_linear(reference.rms_norm(x.float(), gain.float(), EPS), gate_up, SILU)
    exact = reference.add_linear(x.float(), exact, down, 0.5, True, FusedNorm(gain.float(), EPS))

    assert fused.isnan().any(1).nonzero().flatten().tolist() == [1]
    assert_close(fused.nan_to_num(), apart.nan_to_num(), 1e-3)
    assert_close(fused.nan_to_num(), exact.nan_to_num(), 2 * FP8_ERROR)
    if tokens > fp8.MAX_UNQUANTIZED_TOKENS:
        assert_close(dequantized(fused.fp8_copy)[2:tokens], fused[2:], FP8_ERROR)
    return gated


def test_an_mlp_with_split_k(with_fp8):
    assert isinstance(check_mlp("fp8 by row", 17, 2048, 16), Fp8Tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8 by row", "fp8 by block"])
def test_an_mlp_at_a_real_models_widths(name):
    for tokens in (3, 100, 250, 515, 1280):
        check_mlp(name, tokens, 4096, 7168)
        x, weight = noise(tokens, 4096), packed(name, 1024, 4096)
        assert_close(gpu.linear(x, weight), reference.linear(x.float(), weight), FP8_ERROR)
