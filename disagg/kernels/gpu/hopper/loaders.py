"""The warp group that fills the ring with keys `begin` to `end`. A thread takes 8 columns of a run of keys.

Masked keys have a weight of 0, but their V must still be finite. So it is zeroed, whatever the memory holds.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from disagg.kernels.gpu.hopper.ring import WARP_GROUP, count_steps, signal_stage, wait_for_stage

# Eight fp8 values ($4) times a pair of scales ($12), as bfloat16. Bit operations are several times faster than cvt,
# but leave the exponent's bias to the scale. prmt sign-extends bytes.
_DEQUANTIZE = gl.constexpr(
    "{ .reg .b32 a, b; mov.b64 {a, b}, $4;"
    "prmt.b32 $0, a, 0, 0x9180; prmt.b32 $1, a, 0, 0xB3A2; prmt.b32 $2, b, 0, 0x9180; prmt.b32 $3, b, 0, 0xB3A2;"
    + "".join(f"shl.b32 ${n}, ${n}, 4; and.b32 ${n}, ${n}, 0x87F087F0; mul.bf16x2 ${n}, ${n}, $12;" for n in range(4))
    + "}"
)
_OPERANDS = gl.constexpr(",".join(["=r"] * 4 + ["l"] * 8 + ["r"] * 8))


@gluon.jit
def load_contiguous(ring: gl.tuple, sources: gl.tuple, begin: gl.tensor, end: gl.tensor) -> None:
    """`sources` has a pointer and a key's stride for each of the ring's buffers: V, and then the parts of K."""
    buffers, filled, emptied = ring
    KEYS: gl.constexpr = buffers[0].shape[1]
    for step in range(count_steps(begin, end, KEYS) + 1):
        stage = wait_for_stage(emptied, step, 1)
        for part in gl.static_range(len(buffers)):
            run, key, word, lane = _indices(KEYS, buffers[part].shape[2])
            pointer, stride = sources[part]
            first = begin + (step - (part == 0)) * KEYS + run
            words = (pointer + first.to(gl.int64) * stride + key * stride)[:, :, None] + word * 8
            _copy(buffers[part].index(stage), words, lane, (first >= 0) & (key < end - first))
        async_copy.mbarrier_arrive(filled.index(stage), increment_count=False)


@gluon.jit
def load_paged(ring: gl.tuple, sources: gl.tuple, begin: gl.tensor, end: gl.tensor, BLOCK_SIZE: gl.constexpr) -> None:
    """`sources` has one KV head's V and K, each [slots, dim], and the sequence's block table."""
    buffers, filled, emptied = ring
    values, keys, block_table = sources
    KEYS: gl.constexpr = buffers[0].shape[1]
    DIM: gl.constexpr = buffers[0].shape[2]
    run, key, word, lane = _indices(KEYS, DIM)
    offsets = key[:, :, None] * DIM + word * 8
    num_steps = count_steps(begin, end, KEYS)
    slot = _slots(block_table, begin + run, end, BLOCK_SIZE)
    last_slot = gl.zeros_like(slot)  # Triton would not carry a mere alias of `slot` through the loop
    for step in range(num_steps + 1):
        first = begin + step * KEYS + run
        next_slot = _slots(block_table, first + KEYS, end, BLOCK_SIZE)
        stage = wait_for_stage(emptied, step, 1)
        value_words = (values + last_slot.to(gl.int64) * DIM)[:, :, None] + offsets
        if step < num_steps:
            _copy(buffers[1].index(stage), (keys + slot.to(gl.int64) * DIM)[:, :, None] + offsets, lane, None)
            _copy(buffers[0].index(stage), value_words, lane, None)
        else:
            _copy(buffers[0].index(stage), value_words, lane, key < end + KEYS - first)
        async_copy.mbarrier_arrive(filled.index(stage), increment_count=False)
        last_slot, slot = slot, next_slot


@gluon.jit
def load_fp8(ring: gl.tuple, sources: gl.tuple, begin: gl.tensor, end: gl.tensor, BLOCK_SIZE: gl.constexpr) -> None:
    """As `load_paged`, but V and K each come with their scales, [slots]. One loads while the other is converted."""
    buffers, filled, emptied = ring
    values, keys, block_table = sources
    KEYS: gl.constexpr = buffers[0].shape[1]
    run, key, word, lane = _indices(KEYS, buffers[0].shape[2])
    own_key = word % key.shape[1]
    slot = _slots(block_table, begin + run, end, BLOCK_SIZE)
    last_slot = gl.zeros_like(slot)
    key_bits, key_scale = _fetch(keys, slot, key, word, own_key)
    for step in range(count_steps(begin, end, KEYS) + 1):
        first = begin + step * KEYS + run
        next_slot = _slots(block_table, first + KEYS, end, BLOCK_SIZE)
        value_bits, value_scale = _fetch(values, last_slot, key, word, own_key)
        stage = wait_for_stage(emptied, step, 1)
        _dequantize(buffers[1].index(stage), key_bits, key_scale, key, lane)
        key_bits, key_scale = _fetch(keys, next_slot, key, word, own_key)
        value_scale = gl.where(own_key < (end + KEYS - first)[:, :, None], value_scale, 0.0)
        _dequantize(buffers[0].index(stage), value_bits, value_scale, key, lane)
        fence_async_shared()
        signal_stage(filled, stage)
        last_slot, slot = slot, next_slot


@gluon.jit
def _indices(KEYS: gl.constexpr, DIM: gl.constexpr) -> gl.tuple:
    """Indices into a tile seen as [runs, keys, words, 8]: each run's first key, and its keys, words and lanes."""
    WORDS: gl.constexpr = DIM // 8
    RUNS: gl.constexpr = WARP_GROUP // WORDS
    RUN: gl.constexpr = KEYS // RUNS
    BY_LANE: gl.constexpr = gl.BlockedLayout([1, RUN, 1, 8], [RUNS // 4, 1, WORDS, 1], [4, 1, 1, 1], [3, 2, 1, 0])
    BY_WORD: gl.constexpr = gl.SliceLayout(3, BY_LANE)
    BY_KEY: gl.constexpr = gl.SliceLayout(2, BY_WORD)
    return (
        RUN * gl.arange(0, RUNS, gl.SliceLayout(1, BY_KEY))[:, None],
        gl.arange(0, RUN, gl.SliceLayout(0, BY_KEY))[None, :],
        gl.arange(0, WORDS, gl.SliceLayout(0, gl.SliceLayout(1, BY_WORD)))[None, None, :],
        gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, BY_LANE))))[None, None, None, :],
    )


@gluon.jit
def _slots(block_table: gl.tensor, position: gl.tensor, end: gl.tensor, BLOCK_SIZE: gl.constexpr) -> gl.tensor:
    """Positions past the end are in the null block."""
    block = gl.load(block_table + position.to(gl.uint32) // BLOCK_SIZE, position < end, 0)
    return block * BLOCK_SIZE + (position.to(gl.uint32) % BLOCK_SIZE).to(gl.int32)


@gluon.jit
def _copy(tile: gl.tensor, words: gl.tensor, lane: gl.tensor, is_real: gl.tensor) -> None:
    """Starts to copy the words at pointers [runs, keys, words]. Keys that are not real, [runs, keys], become zeros."""
    pointers = words[:, :, :, None] + lane
    mask = None
    if is_real is not None:
        mask = gl.max_constancy(gl.broadcast(is_real[:, :, None, None], pointers)[0].reshape(tile.shape), [1, 8])
    flat = gl.max_contiguous(gl.multiple_of(pointers.reshape(tile.shape), [16, 16]), [1, 8])  # reshape forgets these
    async_copy.async_copy_global_to_shared(tile, flat, mask, cache_modifier=".cg")


@gluon.jit
def _fetch(source: gl.tuple, slot: gl.tensor, key: gl.tensor, word: gl.tensor, own_key: gl.tensor) -> gl.tuple:
    """A tile's fp8 words, and its scales. The threads that share a run each load only the scale of `own_key`."""
    bits, scales = source
    WORDS: gl.constexpr = word.shape[2]
    runs = bits.to(gl.pointer_type(gl.int64)) + slot.to(gl.int64) * WORDS
    words = gl.load(runs[:, :, None] + (key[:, :, None] * WORDS + word))
    return words, gl.load((scales + slot)[:, :, None] + own_key)


@gluon.jit
def _dequantize(tile: gl.tensor, words: gl.tensor, own_scale: gl.tensor, key: gl.tensor, lane: gl.tensor) -> None:
    pair = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,r", [own_scale * 2.0**120], gl.int32, True, 1)
    SHUFFLE_IN_RUN: gl.constexpr = f"shfl.sync.idx.b32 $0, $1, $2, {(32 - key.shape[1]) * 256 + 31}, -1;"
    scale = gl.inline_asm_elementwise(SHUFFLE_IN_RUN, "=r,r,r", [pair, key[:, :, None]], gl.int32, False, 1)
    operands = [gl.broadcast(words[:, :, :, None], lane)[0], scale[:, :, :, None]]
    tile.store(gl.inline_asm_elementwise(_DEQUANTIZE, _OPERANDS, operands, gl.bfloat16, True, 8).reshape(tile.shape))
