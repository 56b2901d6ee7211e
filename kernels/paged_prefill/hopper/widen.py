"""The warps that turn the tiles of an 8-bit cache into the queries' type, so that the main loop is the same."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from paged_prefill.core.precision import widened
from paged_prefill.hopper.dispatch import receive
from paged_prefill.hopper.memory import SLAB
from paged_prefill.hopper.ring import Ring

ROWS = gl.constexpr(32)
"""Widened at once, within the 40 registers of these warps."""


@gluon.constexpr_function
def _layout(staged_slab: int) -> gl.DistributedLinearLayout:
    """Eight channels a lane. Half a warp reads two rows, which the swizzle must keep in different banks."""
    rows = [4, 1, 2] if staged_slab > SLAB.value else [1, 2, 4]
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], [16, 0]]
    lanes = [[0, 8], [0, 16], [0, 32], [rows[0], 0], [rows[1], 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[rows[2], 0]], [], [ROWS.value, SLAB.value])


@gluon.jit
def _block(
    ring: Ring, PART: gl.constexpr, turn: gl.tensor, block: gl.tensor, slab: gl.tensor, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    """ROWS rows of one slab of a buffer."""
    buffers = ring.parts[PART]
    BLOCKS: gl.constexpr = buffers.shape[1] // ROWS
    SLABS: gl.constexpr = buffers.shape[2] // WIDTH
    blocks = buffers._reinterpret(shape=[buffers.shape[0] * SLABS * BLOCKS, ROWS, WIDTH])
    return blocks.index((ring.stage(turn) * SLABS + slab) * BLOCKS + block)


@gluon.jit
def _widen_part(staging: Ring, ring: Ring, turn: gl.tensor, PART: gl.constexpr, SIDE: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = _layout(SIDE.loaded_slab)
    BLOCKS: gl.constexpr = SIDE.rows // ROWS
    SPREAD: gl.constexpr = SIDE.loaded_slab // SLAB
    for index in range(BLOCKS * SIDE.widths[PART] // SIDE.loaded_slab + (turn >> 31)):  # Adds 0, to stop unrolling.
        block, slab = index & (BLOCKS - 1), index // BLOCKS
        scales = None
        if len(staging.parts) > len(SIDE.parts):
            all_scales = staging.parts[len(SIDE.parts)]._reinterpret(shape=[SIDE.staged * BLOCKS, ROWS])
            scales = all_scales.index(staging.stage(turn) * BLOCKS + block).load(gl.SliceLayout(1, LAYOUT))[:, None]
        source = _block(staging, PART, turn, block, slab, SIDE.loaded_slab)
        stored: gl.tuple = ()
        for half in gl.static_range(SPREAD):
            stored += (source.slice(half * SLAB, SLAB, 1).load(LAYOUT),)
        for half in gl.static_range(SPREAD):
            destination = _block(ring, PART, turn, block, slab * SPREAD + half, SLAB)
            destination.store(widened(stored[half], scales, destination.dtype))


@gluon.jit
def widen_cache(staging: Ring, ring: Ring, jobs: Ring, SIDE: gl.constexpr, T: gl.constexpr) -> None:
    job_turn, first_turn = 0, 0
    job = receive(jobs, job_turn, T)
    while job.rows > 0:
        for turn in range(first_turn, first_turn + job.steps):
            filled = ring.reserve(turn)
            staging.wait(turn)
            for part in gl.static_range(len(SIDE.parts)):
                _widen_part(staging, ring, turn, part, SIDE)
            fence_async_shared()
            mbarrier.arrive(filled)
            staging.release(turn)
        job_turn, first_turn = job_turn + 1, first_turn + job.steps
        job = receive(jobs, job_turn, T)
