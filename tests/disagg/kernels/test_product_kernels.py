"""Products with quantized weights, routing and experts: the Triton kernels against the torch ones."""

import math
import sys

import pytest
import torch

from disagg.kernels import gpu, reference
from disagg.kernels.epilogue import Epilogue
from disagg.kernels.gpu import fp8
from disagg.kernels.gpu.device import IS_HOPPER
from disagg.kernels.gpu.gated_gemm import gated_gemm
from disagg.kernels.specs import SILU, Activation, LoraWeights, PackedWeight, Routing, packed_shape
from tests.disagg.kernels.test_kernels import CUDA, DEVICE, DTYPE, assert_close, noise, seeded  # noqa: F401

FORMATS = {
    "fp8 by row": ("fp8", dict(group_size=0)),
    "fp8 by block": ("fp8", dict(block_rows=128, group_size=128)),
    "fp8 by small block": ("fp8", dict(block_rows=16, group_size=16)),
    "int4": ("int4", dict(group_size=128)),
    "int4 with zeros": ("int4", dict(group_size=128, has_zeros=True)),
    "int4 in small groups": ("int4", dict(group_size=48)),
    "int4 in scattered groups": ("int4", dict(has_zeros=True, is_scattered=True)),
    "mxfp4": ("mxfp4", {}),
}


def random_weight(kind, shape, block_rows=1, group_size=32, has_zeros=False, is_scattered=False):
    *count, rows, columns = shape
    values = torch.randint(256, (*count, *packed_shape(kind, rows, columns)), dtype=torch.uint8)
    if kind == "fp8":
        values = (4 * torch.randn(shape)).to(torch.float8_e4m3fn).view(torch.uint8)
    groups = (*count, -(-rows // block_rows), -(-columns // (group_size or columns)))
    if kind == "mxfp4":
        groups = (*count, rows, 4 * values.shape[-3])
    scales = torch.randint(119, 123, groups, dtype=torch.uint8) if kind == "mxfp4" else (0.5 + torch.rand(groups)) / 40
    zeros = torch.randint(16, groups, dtype=torch.uint8) if has_zeros else None
    group_index = torch.randint(groups[-1], (*count, columns), dtype=torch.int32) if is_scattered else None
    tensors = (each if each is None else each.to(DEVICE) for each in (values, scales, zeros, group_index))
    return PackedWeight(kind, shape, block_rows, group_size, *tensors)


def packed(name, *shape):
    kind, options = FORMATS[name]
    return random_weight(kind, shape, **options)


def tolerance(weight):
    """Activations in fp8 have 3 bits of mantissa."""
    return 0.07 if fp8.takes_fp8(weight, DTYPE) else 0.01


def check_linear_layers(weight, rows):
    plain = reference.expand(weight, torch.float32).float()
    x, residual, bias = noise(rows, plain.shape[1]), noise(rows, len(plain)), noise(len(plain))
    exact = x.float() @ plain.T
    assert_close(gpu.gated_linear(x, weight, SILU), reference.activate(exact, SILU), tolerance(weight))
    gpu.add_linear(summed := residual.clone(), x, weight, 0.5, True)
    assert_close(summed, residual.float() + 0.5 * exact, tolerance(weight))
    result = gpu.linear(x, weight, bias, spare_rows=5)
    assert_close(result, exact + bias, tolerance(weight))
    assert not result.as_strided((rows + 5, len(plain)), result.stride())[rows:].any()


@pytest.mark.parametrize("name", FORMATS)
def test_products_with_packed_weights(name):
    weight = packed(name, 40, 160)
    assert torch.equal(gpu.expand(weight, torch.float32), reference.expand(weight, torch.float32))
    check_linear_layers(weight, 3)
    x, matrices = noise(3, 96), (packed(name, 2, 80, 96), packed(name, 2, 96, 40))
    choices = (torch.tensor([[1], [0], [1]], device=DEVICE), torch.ones(3, 1, device=DEVICE), SILU)
    assert_close(gpu.experts(x, *matrices, *choices), reference.experts(x.float(), *matrices, *choices))


@pytest.mark.parametrize(("rows", "depth"), [(2, 2208), (130, 64)])
def test_packed_products_in_parts_and_in_several_tiles(rows, depth):
    check_linear_layers(packed("int4 with zeros", 16, depth), rows)


def test_a_very_long_product_expands_its_weights():
    weight, x = packed("int4", 16, 32), noise(2100, 32)
    assert_close(gpu.linear(x, weight), reference.linear(x.float(), weight))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8 by row", "fp8 by block", "int4", "mxfp4"])
def test_products_of_every_size(name):
    weight = packed(name, 1024, 2048)
    matrices = packed(name, 8, 512, 256), packed(name, 8, 256, 256)
    for rows in (1, 100, 2101):
        check_linear_layers(weight, rows)
        weights, chosen = torch.rand(rows, 8, device=DEVICE).topk(2)
        x, rest = noise(rows, 256), (*matrices, chosen, weights, SILU)
        assert_close(gpu.experts(x, *rest), reference.experts(x.float(), *rest), 1.5 * tolerance(weight))


@pytest.mark.parametrize(("tokens", "activation"), [(1, SILU), (70, SILU), (5, Activation("swiglu_oai", 1.0))])
def test_experts_of_which_this_rank_has_some(tokens, activation):
    x, gate_up, down = noise(tokens, 72), noise(3, 80, 72, scale=0.1), noise(3, 72, 40, scale=0.1)
    weights, chosen = torch.rand(tokens, 5, device=DEVICE).topk(4)
    biases = None if activation is SILU else (noise(3, 80).float(), noise(3, 72).float())
    rest = (chosen, weights, activation, biases, (1, 5))
    assert_close(
        gpu.experts(x, gate_up, down, *rest), reference.experts(x.float(), gate_up.float(), down.float(), *rest)
    )


def check_few_tokens(matrices, tokens, top_k, shard=None, tolerance=0.01):
    """With biases, which a folded GEMM must add only once, and with each kind of epilogue."""
    count, hidden, width = matrices[1].shape
    x, residual, shared = (noise(tokens, hidden) for _ in range(3))
    weights, chosen = torch.rand(tokens, shard[1] if shard else count, device=DEVICE).topk(top_k)
    rest = (chosen.int(), weights, SILU, (noise(count, 2 * width).float(), noise(count, hidden).float()), shard)
    plain = [each.float() if isinstance(each, torch.Tensor) else each for each in matrices]
    routed = reference.experts(x.float(), *plain, *rest)
    keep = tokens == 1
    result = gpu.experts(x, *matrices, *rest, Epilogue(out := residual.clone(), keep, 0.5, lambda: shared))
    assert result is out
    assert_close(result, keep * residual.float() + 0.5 * (routed + shared), tolerance)


@pytest.mark.parametrize(
    ("name", "tokens", "hidden", "width"),
    [
        ("mxfp4", 1, 2144, 32),
        ("fp8 by block", 2, 32, 1152),
        ("int4 in scattered groups", 1, 1120, 16),
        (None, 2, 1024, 8),
    ],
)
def test_few_tokens_fold_the_experts_gemms(name, tokens, hidden, width):
    """Two or four folds, of a depth that they divide unevenly or evenly."""
    shapes = (4, 2 * width, hidden), (4, hidden, width)
    check_few_tokens([packed(name, *shape) if name else noise(*shape, scale=0.1) for shape in shapes], tokens, 1)


def test_an_expert_with_more_pairs_than_a_folded_tile_holds():
    x, gate_up, down = noise(7, 1024), noise(2, 16, 1024, scale=0.05), noise(2, 1024, 8)
    chosen = torch.tensor([1, 1, 0, 1, 1, 1, 1], device=DEVICE)[:, None]
    rest = (chosen, torch.ones(7, 1, device=DEVICE), SILU, None, (0, 64))
    assert_close(
        gpu.experts(x, gate_up, down, *rest), reference.experts(x.float(), gate_up.float(), down.float(), *rest)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "hidden", "width", "top_k"),
    [("mxfp4", 2880, 2880, 4), ("mxfp4", 4096, 512, 6), ("fp8 by block", 4096, 1536, 2), ("int4", 2048, 768, 2)],
)
def test_few_tokens_in_published_shapes(name, hidden, width, top_k):
    matrices = packed(name, 8, 2 * width, hidden), packed(name, 8, hidden, width)
    check_few_tokens(matrices, 1, top_k)
    check_few_tokens(matrices, 3, top_k, shard=(4, 24))


def test_a_narrow_dense_matrix_is_split():
    check_linear_layers(noise(32, 4160, scale=0.02), 3)


@pytest.mark.skipif(CUDA and not IS_HOPPER, reason="it needs TMA")
@pytest.mark.parametrize("in_fp8", [False, True])
def test_the_persistent_gated_gemm_with_partial_tiles(monkeypatch, in_fp8):
    monkeypatch.setattr(sys.modules[gated_gemm.__module__], "num_processors", lambda _: 3)
    x, weight, rows = noise(130, 144), noise(2 * 144, 144, scale=0.1), noise(131, 144)
    inputs, after = x, rows[130].clone()
    if in_fp8:
        inputs, weight = fp8.quantize(x), packed("fp8 by row", 2 * 144, 144)
        x = inputs.values.float() * inputs.scales.T
    gated_gemm(inputs, weight, SILU, rows[:130])
    assert_close(rows[:130], reference.gated_linear(x.float(), reference.expand(weight, torch.float32).float(), SILU))
    assert torch.equal(rows[130], after)


@pytest.mark.gpu
def test_dense_products_of_every_size():
    weight = noise(2 * 14336, 1024, scale=0.03)
    for rows in (1, 40, 100, 2101):
        check_linear_layers(weight, rows)


def test_experts_with_very_uneven_loads():
    chosen = torch.tensor([5] * 33 + [0, 7] + [2] * 16, device=DEVICE)[torch.randperm(51), None]
    x, gate_up, down = noise(51, 16), noise(9, 32, 16), noise(9, 16, 16)
    rest = (chosen, torch.ones(51, 1, device=DEVICE), SILU)
    assert_close(
        gpu.experts(x, gate_up, down, *rest), reference.experts(x.float(), gate_up.float(), down.float(), *rest)
    )


@pytest.mark.parametrize(("tokens", "size"), [(3, 600), (40, 72), (500, 328), (520, 72)])
def test_a_router_keeps_more_than_16_bits_of_its_weights(tokens, size):
    x, weight, bias = noise(tokens, size), torch.randn(70, size, device=DEVICE), torch.randn(70, device=DEVICE)
    assert_close(gpu.float32_linear(x, weight, bias).sum(0), x.double() @ weight.double().T + bias, 2e-5)


@pytest.mark.parametrize(
    "routing",
    [
        Routing(3, "softmax", True, 1.0, 1, 1),
        Routing(5, "softmax", False, 1.5, 6, 2),
        Routing(4, "sigmoid", True, 2.5, 3, 2),
        Routing(6, "sqrtsoftplus", True, 1.5, 1, 1),
    ],
)
def test_routing(routing):
    logits = torch.randn(3, 9, 30, device=DEVICE)
    bias = torch.randn(30, device=DEVICE) / 4 if routing.scoring != "softmax" else None
    (ids, weights), (expected_ids, expected_weights) = (each.route(logits, bias, routing) for each in (gpu, reference))
    assert ids.tolist() == expected_ids.tolist()
    torch.testing.assert_close(weights, expected_weights)
    ids, _ = gpu.route(logits[:, :1] * math.nan, bias, routing)
    assert 0 <= ids.min() <= ids.max() < 30


@pytest.mark.parametrize(
    ("rows", "depth", "rank", "segments"),
    [
        (1, 40, 16, ((0, 24, 0),)),
        (70, 1100, 16, ((0, 136, 0), (136, 144, 1), (144, 152, 0), (152, 168, 2))),
        (5, 130, 128, ((0, 3, 0), (3, 140, 1))),
    ],
)
def test_each_row_gets_its_own_adapter_and_a_nan_stays_in_its_row(rows, depth, rank, segments):
    num_parts, width = 1 + max(part for *_, part in segments), segments[-1][1]
    a, b = noise(4, num_parts * rank, depth) * depth**-0.5, noise(4, width, rank) * rank**-0.5
    x, out = noise(rows, depth), noise(rows, width)
    slots = torch.tensor([4, 0, 2, 2, 1] * 13 + [0] * 5, dtype=torch.int32, device=DEVICE)[:rows]
    x[1:3] = math.nan
    expected = out.float().clone()
    reference.add_lora(expected, x.float(), LoraWeights.of(a.float(), b.float(), segments), slots, 0.5)
    gpu.add_lora(out, x, LoraWeights.of(a, b, segments), slots, 0.5)
    assert out.isnan().any(1).nonzero().flatten().tolist() == [2][: rows - 1]
    assert_close(out.nan_to_num(), expected.nan_to_num())
