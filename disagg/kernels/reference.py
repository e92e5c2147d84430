"""The kernels in plain torch: the CPU implementation, and the reference for testing the Triton kernels."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.epilogue import NO_EPILOGUE, Epilogue
from disagg.kernels.interface import (
    AnyWeight,
    AttentionMetadata,
    DenseRule,
    QKNorms,
    QueryShape,
    QuerySpan,
    Rope,
    SamplingOptions,
)
from disagg.kernels.reference_delta_net import gated_delta_rule as gated_delta_rule
from disagg.kernels.reference_sparse import compress as compress
from disagg.kernels.reference_sparse import norm_and_rotate as norm_and_rotate
from disagg.kernels.reference_sparse import pick_entries as pick_entries
from disagg.kernels.reference_sparse import rotate as rotate
from disagg.kernels.reference_sparse import sparse_attention as sparse_attention
from disagg.kernels.reference_sparse import store as store
from disagg.kernels.specs import (
    QKV,
    SWIGLU_OAI_ALPHA,
    Activation,
    AttentionOptions,
    Fp8Tokens,
    FusedNorm,
    LoraWeights,
    PackedWeight,
    Routing,
    StreamMixing,
)
from kv_transfer.tensor import KVTensor

FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def rms_norm(x: Tensor, weight: Tensor, eps: float, next_weight: AnyWeight | None = None) -> Tensor:
    return F.rms_norm(x.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)


def expand(weight: AnyWeight, dtype: torch.dtype) -> Tensor:
    if not isinstance(weight, PackedWeight):
        return weight
    num_rows, num_columns = weight.shape

    def for_each_weight(by_group: Tensor) -> Tensor:
        by_row = by_group.repeat_interleave(weight.block_rows, 0)[:num_rows]
        if weight.group_index is not None:
            return by_row[:, weight.group_index]
        return by_row.repeat_interleave(weight.group_size, 1)[:, :num_columns] if weight.group_size else by_row

    scales = weight.scales.float()
    if weight.kind == "fp8":
        values = weight.values.view(torch.float8_e4m3fn).float()
    else:
        by_row = weight.values.transpose(1, 2).flatten(0, 1)[:num_rows]
        nibbles = torch.stack([by_row & 15, by_row >> 4], 3).view(-1, 4, 4, 2, 4)
        nibbles = nibbles.permute(0, 2, 4, 1, 3).reshape(num_rows, -1)[:, :num_columns]
        if weight.kind == "mxfp4":
            values, scales = scales.new_tensor(FP4_VALUES)[nibbles.int()], (scales - 127).exp2()
        else:
            values = nibbles.float().sub_(8 if weight.zeros is None else for_each_weight(weight.zeros))
    return values.mul_(for_each_weight(scales)).to(dtype)


def linear(x: Tensor, weight: AnyWeight, bias: Tensor | None = None, spare_rows: int = 0) -> Tensor:
    return F.linear(x, expand(weight, x.dtype), bias)


def float32_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x.float(), weight, bias)[None]


def add_linear(
    residual: Tensor,
    x: Tensor | Fp8Tokens,
    weight: AnyWeight,
    scale: float,
    keep_residual: bool,
    norm: FusedNorm | None = None,
) -> Tensor:
    assert isinstance(x, Tensor)
    residual.addmm_(x, expand(weight, x.dtype).T, beta=int(keep_residual), alpha=scale)
    return rms_norm(residual, *norm) if norm else residual


def add_lora(out: Tensor, x: Tensor, weights: LoraWeights, slots: Tensor, scale: float) -> None:
    for slot in set(slots.tolist()) - {0}:
        (rows,) = (slots == slot).nonzero(as_tuple=True)
        b = weights.b[slot - 1]
        parts = F.linear(x[rows], weights.a[slot - 1]).split(b.shape[1], 1)
        update = torch.cat([F.linear(parts[part], b[start:end]) for start, end, part in weights.segments], 1)
        out.index_add_(0, rows, update, alpha=scale)


def gated_linear(x: Tensor, gate_up: AnyWeight, activation: Activation, next_weight: AnyWeight | None = None) -> Tensor:
    return activate(linear(x, gate_up), activation)


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    if activation.limit:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    if activation.kind == "swiglu_oai":
        return gate * (SWIGLU_OAI_ALPHA * gate).sigmoid() * (up + 1)
    gate = F.gelu(gate, approximate="tanh") if activation.kind == "gelu" else F.silu(gate)
    return gate.mul_(up)


def rope_and_cache(qkv: QKV, norms: QKNorms | None, rope: Rope | None, cache: KVTensor, slots: Tensor) -> None:
    q, k, v = qkv
    q_norm, k_norm, eps = norms or (None, None, 0.0)
    for heads, norm in ((q, q_norm), (k, k_norm)):
        if heads is not None and norm is not None:
            heads[:] = rms_norm(heads, norm, eps)
        if heads is not None and rope:
            _rotate(heads, *rope, at_end=len(cache.values) == 1)
    if k is not None:
        parts = torch.stack([k] if v is None else [k, v])
        cache.write(slots, KVTensor(parts.transpose(1, 2), None))


def _rotate(heads: Tensor, positions: Tensor, cos_sin: Tensor, at_end: bool) -> None:
    size = cos_sin.shape[1]
    cos, sin = cos_sin[positions, None].chunk(2, -1)
    first, second = (heads[..., -size:] if at_end else heads[..., :size]).chunk(2, -1)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin


def attention(
    qkv: QKV, cache: KVTensor, metadata: AttentionMetadata, options: AttentionOptions, sinks: Tensor | None = None
) -> Tensor:
    q = qkv[0]
    out = q.new_zeros(*q.shape[:2], options.value_dim)
    # One sequence at a time, so that its KV stays in the CPU's cache and its result is batch-invariant.
    for span, blocks in zip(metadata.spans, metadata.blocks, strict=True):
        first_key = max(metadata.first_key, span.position - options.window + 1 if options.window else 0)
        first_block, skipped = divmod(first_key, metadata.block_size)
        num_keys = span.position + span.length - first_key
        kv = cache.read_blocks(blocks[first_block:], metadata.block_size).dequantize(q.dtype)
        lookahead = metadata.lookahead if options.looks_ahead and span.length > 1 else None
        ahead = None if lookahead is None else lookahead[span.rows]
        heads = _attend(q[span.rows], kv[:, :, skipped : skipped + num_keys], options, sinks, ahead)
        out[span.rows] = heads[..., : options.value_dim]
    return out


def expanded_attention(
    q: tuple[Tensor, Tensor],
    latents: Tensor,
    kv_up: Tensor,
    cache: KVTensor,
    metadata: AttentionMetadata,
    span: QuerySpan,
    scale: float,
) -> Tensor:
    _, num_heads, nope_dim = q[0].shape
    rank = kv_up.shape[1]
    num_keys = span.position + span.length
    blocks = metadata.blocks[metadata.spans.index(span)]
    cached = cache.read_blocks(blocks, metadata.block_size).dequantize(kv_up.dtype)[0, 0, :num_keys]
    heads = (cached[:, :rank] @ kv_up.T).view(num_keys, num_heads, -1).transpose(0, 1)
    keys = torch.cat([heads[..., :nope_dim], cached[:, rank:].expand(num_heads, -1, -1)], 2)
    mask = cached.new_ones(span.length, num_keys, dtype=torch.bool).tril(span.position)
    queries = torch.cat(q, 2)[span.rows].transpose(0, 1)
    return F.scaled_dot_product_attention(queries, keys, heads[..., nope_dim:], mask, scale=scale).transpose(0, 1)


def _attend(q: Tensor, kv: Tensor, options: AttentionOptions, sinks: Tensor | None, ahead: Tensor | None) -> Tensor:
    """q is [tokens, heads, dim], and kv is [parts, kv_heads, keys, dim]. The last query goes with the last key."""
    num_tokens, num_heads, dim = q.shape
    _, num_kv_heads, num_keys, _ = kv.shape
    if num_tokens == 1 and sinks is None:
        # Treat a KV head's query heads as its tokens, so that the KV is read only once.
        queries = q.view(1, num_kv_heads, -1, dim)
        return F.scaled_dot_product_attention(queries, kv[:1], kv[-1:], scale=options.scale).reshape(1, num_heads, dim)
    mask = None
    if num_keys > num_tokens or options.window or sinks is not None or ahead is not None:
        mask = q.new_ones(num_tokens, num_keys, dtype=torch.bool).tril(num_keys - num_tokens)
        if ahead is not None:
            keys = torch.arange(num_keys, device=q.device)
            mask = keys <= (keys[-num_tokens:] + ahead)[:, None]
        if options.window:
            mask = mask.triu(num_keys - num_tokens - options.window + 1)
        if sinks is not None:  # model the sink as an extra zero key and value, with its logit in the mask
            kv = F.pad(kv, (0, 0, 0, 1))
            scores = torch.where(mask, 0.0, -math.inf).expand(num_heads, -1, -1)
            mask = torch.cat([scores, sinks[:, None, None].expand(-1, num_tokens, 1)], 2).to(q.dtype)[None]
    queries = q.transpose(0, 1)[None]
    return F.scaled_dot_product_attention(
        queries, kv[:1], kv[-1:], mask, is_causal=mask is None, scale=options.scale, enable_gqa=True
    )[0].transpose(0, 1)


def add_leads(positions: Tensor, table_offsets: Tensor, leads: Tensor, max_blocks: int, is_real: Tensor | None) -> None:
    positions.add_(leads[table_offsets // max_blocks] * (1 if is_real is None else is_real))


def find_slots(
    out: Tensor, positions: Tensor, table_offsets: Tensor, block_table: Tensor, block_size: int, is_real: Tensor | None
) -> None:
    positions = positions.clamp(min=0)
    slots = block_table[table_offsets + positions // block_size] * block_size + positions % block_size
    out.copy_(slots if is_real is None else slots * is_real)


def max_decode_parts(shape: QueryShape, cache: KVTensor) -> int:
    return 1


def target_splits(shape: QueryShape, cache: KVTensor, decode: bool) -> int:
    return 1


def tile_tokens(shape: QueryShape, cache: KVTensor, decode: bool = False) -> int:
    return 1 << 30  # no limit: the CPU does not tile spans


def prepare_dense(shape: QueryShape, cache: KVTensor, scale: float, max_tokens: int) -> DenseRule:
    return DenseRule()


def spare_rows(metadata: AttentionMetadata) -> int:
    return 0


def collapse_streams(
    streams: Tensor, logits: Tensor, scale: Tensor, base: Tensor, mixing: StreamMixing, norm: tuple[Tensor, float]
) -> tuple[Tensor, Tensor, Tensor]:
    n = streams.shape[1]
    sizes = [n, n, n * n]
    logits = logits.sum(0) * (streams.float().square().mean((1, 2)) + mixing.norm_eps).rsqrt()[:, None]
    parts = zip(logits.split(sizes, 1), scale, base.split(sizes), strict=True)
    before, after, between = (part * factor + bias for part, factor, bias in parts)
    transfer = between.view(-1, n, n).softmax(2) + mixing.eps
    for iteration in range(mixing.sinkhorn_iterations):
        if iteration:  # in the first iteration, the softmax has normalized the rows
            transfer /= transfer.sum(2, keepdim=True) + mixing.eps
        transfer /= transfer.sum(1, keepdim=True) + mixing.eps
    collapsed = ((before.sigmoid() + mixing.eps)[..., None] * streams).sum(1)
    return rms_norm(collapsed, *norm).to(streams.dtype), 2 * after.sigmoid(), transfer


def expand_streams(streams: Tensor, output: Tensor, gates: Tensor, transfer: Tensor) -> Tensor:
    return (transfer.mT @ streams.float() + gates[..., None] * output[:, None]).to(streams.dtype)


def route(logits: Tensor, choice_bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    logits = logits.sum(0)
    if routing.scoring == "sqrtsoftplus":
        scores = F.softplus(logits).sqrt()
    else:
        scores = logits.sigmoid() if routing.scoring == "sigmoid" else logits.softmax(-1)
    choice_scores = scores if choice_bias is None else scores + choice_bias
    if routing.top_groups < routing.num_groups:
        # A group's score is its best expert's in DeepSeek-V2, and the sum of its best two in V3.
        grouped = choice_scores.view(len(scores), routing.num_groups, -1)
        group_scores = grouped.topk(2 if routing.scoring == "sigmoid" else 1).values.sum(-1)
        best_groups = group_scores.topk(routing.top_groups).indices
        mask = torch.full_like(group_scores, -math.inf).scatter_(1, best_groups, 0)
        choice_scores = (grouped + mask[..., None]).flatten(1)
    expert_ids = choice_scores.topk(routing.top_k).indices
    weights = scores.gather(1, expert_ids)
    if routing.normalize:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    return expert_ids, weights * routing.scale


def experts(
    x: Tensor,
    gate_up: AnyWeight,
    down: AnyWeight,
    expert_ids: Tensor,
    weights: Tensor,
    activation: Activation,
    biases: tuple[Tensor, Tensor] | None = None,
    shard: tuple[int, int] | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    expert_ids = expert_ids - shard[0] if shard else expert_ids
    out = torch.zeros_like(x)
    for expert in expert_ids.unique().tolist():
        if 0 <= expert < len(down):
            rows, choices = torch.where(expert_ids == expert)
            gate_up_bias, down_bias = (biases[0][expert], biases[1][expert]) if biases else (None, None)
            activations = activate(linear(x[rows], gate_up[expert], gate_up_bias), activation)
            result = linear(activations, down[expert], down_bias)
            out.index_add_(0, rows, result.mul_(weights[rows, choices, None]))
    return epilogue.apply(out)


def start_on_side_stream(compute: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
    return lambda: compute(x)


def penalize(logits: Tensor, penalties: Tensor, in_prompt: Tensor, output_counts: Tensor) -> None:
    rows, request_indices = penalties[:, :2].long().T
    repetition, frequency, presence = penalties[:, 2:].T[..., None]
    counts = output_counts[request_indices]
    in_output = counts > 0
    scores = logits[rows]
    repeated = torch.where(scores > 0, scores / repetition, scores * repetition)
    scores = torch.where(in_output | in_prompt[request_indices], repeated, scores)
    logits[rows] = scores - frequency * counts - presence * in_output


def mask_logits(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    bits = masks[..., None] >> torch.arange(8, dtype=torch.uint8, device=masks.device) & 1
    logits[rows] = logits[rows].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)


def sample(logits: Tensor, options: Tensor, truncates: bool) -> Tensor:
    scores = logits.float()
    if truncates:
        lowest_kept = [
            _lowest_kept(row, SamplingOptions(*each)) for row, each in zip(scores, options.tolist(), strict=True)
        ]
        scores = scores.masked_fill(scores < scores.new_tensor(lowest_kept)[:, None], -math.inf)
    random_rows = options[:, 0].nonzero()[:, 0]
    if len(random_rows):
        temperature, first_key, second_key = options[random_rows, :3].T[..., None]
        token_ids = torch.arange(logits.shape[1], device=logits.device)
        bits = _hash(_hash(token_ids ^ first_key.long()) ^ second_key.long())
        uniform = ((bits >> 9) + 0.5) / (1 << 23)
        gumbel = -(-uniform.log()).log()
        scores = scores.index_put((random_rows,), scores[random_rows] + temperature * gumbel)
    return scores.argmax(1).int().masked_fill(~logits.amax(1).isfinite(), -1)


def _lowest_kept(logits: Tensor, options: SamplingOptions) -> float:
    if not options.truncates:
        return -math.inf
    ranked = logits.topk(min(int(options.top_k) or len(logits), len(logits))).values
    weights = ((ranked - ranked[0]) / options.temperature).exp()  # relative to the best token's probability
    kept = weights >= options.min_p
    if options.top_p < 1:
        mass = (weights * kept).cumsum(0)
        kept[1:] &= mass[:-1] < options.top_p * mass[-1]
    return float(ranked[max(int(kept.sum()), 1) - 1])


def _hash(x: Tensor) -> Tensor:
    """A 32-bit hash, the same as the Triton kernel's."""
    for multiplier in (0x2C1B3C6D, 0x297A2D39):
        x = ((x ^ (x >> 15)) * multiplier) & 0xFFFFFFFF
    return x ^ (x >> 15)
