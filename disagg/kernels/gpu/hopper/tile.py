"""A warp group's half of a tile: its GEMMs and its online softmax. A row is one query head of one token."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from disagg.kernels.gpu.hopper.ring import count_steps, signal_stage, wait_for_stage

HALF_ROWS = gl.constexpr(64)


@gluon.jit
def attend(
    ring: gl.tuple, queries: gl.tuple, span: gl.tuple, results: gl.tuple, log2_scale: gl.tensor,
    GROUP_SIZE: gl.constexpr, HALF: gl.constexpr,
) -> None:  # fmt: skip
    """`queries` has a buffer, a pointer, and a token's and a head's stride for each part of Q.

    A partial result is a row's unnormalized output, max score and softmax denominator. If `resumes`, the softmax goes
    on from there. If `is_final`, the result goes to `out`, and otherwise to `partial`.
    """
    buffers, filled, emptied = ring
    length, first_position, begin, end = span
    out, out_stride, partial, num_heads, resumes, is_final = results
    KEYS: gl.constexpr = buffers[0].shape[1]
    DIM: gl.constexpr = buffers[0].shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    BY_SCORES: gl.constexpr = gl.SliceLayout(1, SCORES)
    BY_OUT: gl.constexpr = gl.SliceLayout(1, OUT)
    for part in gl.static_range(len(queries)):
        _load_query(queries[part], length, GROUP_SIZE, HALF)
    fence_async_shared()
    tl.debug_barrier()

    token, head = _rows(GROUP_SIZE, HALF, BY_OUT)
    column = gl.arange(0, DIM, gl.SliceLayout(0, OUT))[None, :]
    state, has_state = partial + (token * num_heads + head) * (DIM + 4), (token < length) & resumes
    acc = gl.load(state[:, None] + column, has_state[:, None], 0.0)
    max_score = gl.convert_layout(gl.load(state + DIM, has_state, -1e30), BY_SCORES)
    weight_sum = gl.convert_layout(gl.load(state + DIM + 1, has_state, 0.0), BY_SCORES)

    last_visible = (gl.minimum(first_position + _rows(GROUP_SIZE, HALF, BY_SCORES)[0], end - 1) - begin)[:, None]
    key = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :]
    stage = wait_for_stage(filled, 0)
    scores = warpgroup_mma_wait(0, deps=[_start_scores(queries, buffers, stage, HALF, SCORES)])
    signal_stage(emptied, stage)
    scores = gl.where(key <= last_visible, scores, float("-inf"))
    exps, max_score, weight_sum, rescale = _softmax(scores, log2_scale, max_score, weight_sum)
    acc *= gl.convert_layout(rescale, BY_OUT)[:, None]
    pairs = _pack(exps, buffers[0])
    stage = wait_for_stage(filled, 1)

    # All rows see the keys of the first loop, so it needs no causal mask.
    first_step, stop = 1, gl.maximum((gl.minimum(first_position, end) - begin) // KEYS, 1)
    for MASKED in gl.static_range(2):
        for step in range(first_step, stop):
            scores = _start_scores(queries, buffers, stage, HALF, SCORES)
            next_acc = _start_output(pairs, buffers[0].index(stage), acc)
            scores = warpgroup_mma_wait(1, deps=[scores])
            if MASKED:
                scores = gl.where(key <= last_visible - step * KEYS, scores, float("-inf"))
            exps, max_score, weight_sum, rescale = _softmax(scores, log2_scale, max_score, weight_sum)
            next_stage = wait_for_stage(filled, step + 1)  # being a branch, it keeps the softmax before the next wait
            acc = warpgroup_mma_wait(0, deps=[next_acc])
            signal_stage(emptied, stage)
            acc *= gl.convert_layout(rescale, BY_OUT)[:, None]
            pairs, stage = _pack(exps, buffers[0]), next_stage
        first_step, stop = stop, count_steps(begin, end, KEYS)
    acc = warpgroup_mma_wait(0, deps=[_start_output(pairs, buffers[0].index(stage), acc)])

    weight_sum = gl.convert_layout(weight_sum, BY_OUT)
    if is_final:
        pointers = (out + token * out_stride + head * DIM)[:, None] + column
        gl.store(pointers, acc * (1 / weight_sum)[:, None], (token < length)[:, None])
    else:
        gl.store(state[:, None] + column, acc, (token < length)[:, None])
        gl.store(state + DIM, gl.convert_layout(max_score, BY_OUT), token < length)
        gl.store(state + DIM + 1, weight_sum, token < length)


@gluon.jit
def _rows(GROUP_SIZE: gl.constexpr, HALF: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """Each row's token in the tile, and its head in the group."""
    row = HALF * HALF_ROWS + gl.arange(0, HALF_ROWS, LAYOUT)
    return row // GROUP_SIZE, row % GROUP_SIZE


@gluon.jit
def _load_query(query: gl.tuple, length: gl.tensor, GROUP_SIZE: gl.constexpr, HALF: gl.constexpr) -> None:
    buffer, pointer, token_stride, head_stride = query
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    token, head = _rows(GROUP_SIZE, HALF, gl.SliceLayout(1, LAYOUT))
    column = gl.arange(0, buffer.shape[2], gl.SliceLayout(0, LAYOUT))[None, :]
    pointers = (pointer + token * token_stride + head * head_stride)[:, None] + column
    buffer.index(HALF).store(gl.load(pointers, (token < length)[:, None], 0.0))


@gluon.jit
def _start_scores(
    queries: gl.tuple, buffers: gl.tuple, stage: gl.tensor, HALF: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    KEYS: gl.constexpr = buffers[0].shape[1]
    scores = gl.zeros([HALF_ROWS, KEYS], gl.float32, LAYOUT)
    for part in gl.static_range(len(queries)):
        keys = buffers[1 + part].index(stage).permute((1, 0))
        scores = warpgroup_mma(queries[part][0].index(HALF), keys, scores, use_acc=part > 0, is_async=True)
    return scores


@gluon.jit
def _softmax(scores: gl.tensor, log2_scale: gl.tensor, max_score: gl.tensor, weight_sum: gl.tensor) -> gl.tuple:
    new_max = gl.maximum(max_score, gl.max(scores, 1) * log2_scale)
    exps = gl.exp2(scores * log2_scale - new_max[:, None])
    rescale = gl.exp2(max_score - new_max)
    return exps, new_max, weight_sum * rescale + gl.sum(exps, 1), rescale


@gluon.jit
def _pack(exps: gl.tensor, values: gl.tensor) -> gl.tensor:
    """Rounds to V's dtype, with a pair in every other int32. A loop that carried 16-bit numbers would repack them."""
    ASM: gl.constexpr = f"cvt.rn.{'bf16x2' if values.dtype.is_bf16() else 'f16x2'}.f32 $0, $3, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(ASM, "=r,=r,r,r", [exps], gl.int32, True, 2)


@gluon.jit
def _start_output(pairs: gl.tensor, values: gl.tensor, acc: gl.tensor) -> gl.tensor:
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], values.dtype, True, 2)
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
    return warpgroup_mma(weights, values, acc, is_async=True)
