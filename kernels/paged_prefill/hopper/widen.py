"""The warps that turn the tiles of an 8-bit cache into the queries' type, so that the main loop is the same."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from paged_prefill.core.precision import widened
from paged_prefill.hopper.buffers import BLOCK_ROWS, SLAB
from paged_prefill.hopper.dispatch import receive
from paged_prefill.hopper.ring import Ring
from paged_prefill.hopper.rotate import ROTATING_WARPS, rotate_tile
from paged_prefill.hopper.scalars import hidden_zero
from paged_prefill.plan.tables import Work


@gluon.constexpr_function
def _layout(staged_slab: int, warps: int) -> gl.DistributedLinearLayout:
    """Eight channels a lane. Half a warp reads two rows, which the swizzle must keep in different banks."""
    rows = [4, 1, 2] if staged_slab > SLAB.value else [1, 2, 4]
    beyond_warp = [[rows[2], 0], [8, 0], [16, 0]]
    lanes, split = [[0, 8], [0, 16], [0, 32], [rows[0], 0], [rows[1], 0]], warps.bit_length() - 1
    registers = [[0, 1], [0, 2], [0, 4], *beyond_warp[split:]]
    return gl.DistributedLinearLayout(registers, lanes, beyond_warp[:split], [], [BLOCK_ROWS.value, SLAB.value])


@gluon.jit
def _widen_part(staging: Ring, ring: Ring, turn: gl.tensor, PART: gl.constexpr, SIDE: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = _layout(SIDE.loaded_slab, gl.num_warps())
    BLOCKS: gl.constexpr = SIDE.rows // BLOCK_ROWS
    SPREAD: gl.constexpr = SIDE.loaded_slab // SLAB
    for index in range(BLOCKS * SIDE.widths[PART] // SIDE.loaded_slab + hidden_zero(turn)):
        block, slab = index & (BLOCKS - 1), index // BLOCKS
        scales = None
        if len(staging.parts) > len(SIDE.parts):
            blocks = staging.parts[len(SIDE.parts)]._reinterpret(shape=[SIDE.staged * BLOCKS, BLOCK_ROWS])
            scales = blocks.index(staging.stage(turn) * BLOCKS + block).load(gl.SliceLayout(1, LAYOUT))[:, None]
        source = staging.block(turn, PART, block, slab, BLOCK_ROWS, SIDE.loaded_slab)
        stored: gl.tuple = ()
        for half in gl.static_range(SPREAD):
            stored += (source.slice(half * SLAB, SLAB, 1).load(LAYOUT),)
        for half in gl.static_range(SPREAD):
            destination = ring.block(turn, PART, block, slab * SPREAD + half, BLOCK_ROWS, SLAB)
            destination.store(widened(stored[half], scales, destination.dtype))


@gluon.jit
def widen_cache(
    staging: Ring, ring: Ring, jobs: Ring, rope_turns: gl.tensor, work: Work, SIDE: gl.constexpr, M: gl.constexpr,
    T: gl.constexpr,
) -> None:  # fmt: skip
    job_turn, first_turn = 0, 0
    job = receive(jobs, job_turn, T)
    while job.rows > 0:
        for turn in range(first_turn, first_turn + job.steps):
            filled = ring.reserve(turn)
            staging.wait(turn)
            for part in gl.static_range(len(SIDE.parts)):
                _widen_part(staging, ring, turn, part, SIDE)
            if rope_turns is not None:
                for warp in gl.static_range(0, ROTATING_WARPS, gl.num_warps()):
                    rotate_tile(ring, turn, job, first_turn + job.steps - 1 - turn, rope_turns, work, warp, M, T)
            fence_async_shared()
            mbarrier.arrive(filled)
            staging.release(turn)
        job_turn, first_turn = job_turn + 1, first_turn + job.steps
        job = receive(jobs, job_turn, T)
