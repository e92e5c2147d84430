"""The ring of K and V tiles in shared memory. Stage n has step n's K and step n - 1's V, which are used together."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

WARP_GROUP = gl.constexpr(128)  # threads


@gluon.jit
def shared_tiles(DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, DIM: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, DIM], LAYOUT)


@gluon.jit
def stage_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@gluon.jit
def wait_for_stage(barriers: gl.tensor, step: gl.tensor, LAPS_BEHIND: gl.constexpr = 0) -> gl.tensor:
    """Returns the step's stage. A loader waits for the lap before, in which the stage was last read."""
    step = gl.cast(step, gl.uint32)
    stage = (step % barriers.shape[0]).to(gl.int32)
    mbarrier.wait(barriers.index(stage), ((step // barriers.shape[0] + LAPS_BEHIND) % 2).to(gl.int32))
    return stage


@gluon.jit
def signal_stage(barriers: gl.tensor, stage: gl.tensor) -> None:
    tl.debug_barrier()  # one thread arrives for the whole warp group
    mbarrier.arrive(barriers.index(stage))


@gluon.jit
def count_steps(begin: gl.tensor, end: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    """An empty range of keys still takes one step, which is all masked."""
    return gl.maximum(gl.cdiv(end - begin, KEYS), 1)
