"""The warps that fill shared memory: one each for queries, keys and values."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier
from triton.language.extra.cuda import gdc_wait

from paged_prefill.core.jobs import Job
from paged_prefill.core.views import CacheView, HeadsView, locate_rows, locate_slots
from paged_prefill.core.visibility import KeyTile, key_tile, locate_keys
from paged_prefill.hopper.boxes import UNROLLED_RUNS, load_boxes
from paged_prefill.hopper.dispatch import receive
from paged_prefill.hopper.gather import ONE_A_LANE, ROWS_AT_ONCE, gather_rows, prefetch_rows
from paged_prefill.hopper.registers import ROWS
from paged_prefill.hopper.ring import Ring
from paged_prefill.plan.tables import WIDE, Work

ENOUGH_BYTES_IN_FLIGHT = gl.constexpr(64 << 10)
LOOKAHEAD = gl.constexpr(2)
"""The next job is claimed when this many of the current one's tiles are left to load."""


@gluon.jit
def _gather_tile(
    cache: CacheView, scales: CacheView, ring: Ring, turn: gl.tensor, spare: gl.tensor, job: Job, tile: KeyTile,
    offsets: gl.tensor, SIDE: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    slots, live = locate_keys(offsets, job, tile, gl.arange(0, T.keys, ONE_A_LANE), T)
    slots = slots.to(gl.uint32)
    addresses = gl.where(live, locate_slots(cache, slots, job.kv_head, T.page_size).to(gl.int64), 0)
    filled = ring.reserve(turn, spare)
    if turn == 0:
        gdc_wait()
    if scales is not None:
        sources = locate_slots(scales, slots, job.kv_head, T.page_size)
        async_copy.async_load(ring.buffer(turn, len(SIDE.parts)), sources, live)
    for first in gl.static_range(0, T.keys, ROWS_AT_ONCE):
        gather_rows(ring, turn, addresses, first, SIDE)
    async_copy.mbarrier_arrive(filled, increment_count=False)


@gluon.jit
def load_cache(
    cache: gl.base_value, scales: CacheView, ring: Ring, jobs: Ring, wanted: gl.shared_memory_descriptor, work: Work,
    SIDE: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    """Load each job's key or value tiles, last first. One of the two loaders says when the next job is `wanted`."""
    # When every block streams, deep rings only lengthen memory's queues and make tiles arrive out of order.
    ENOUGH: gl.constexpr = max(2, ENOUGH_BYTES_IN_FLIGHT // SIDE.loaded_bytes)
    spare = gl.where(gl.load(work.queues.workers + WIDE) == 0, max(ring.filled.shape[0] - ENOUGH, 0), 0)
    job_turn, turn = 0, 0
    job = receive(jobs, job_turn, T)
    while job.rows > 0:
        if not SIDE.gathered and T.keys // T.run <= UNROLLED_RUNS and T.x_loader == 0:
            if wanted is not None:
                mbarrier.arrive(wanted, pred=job.steps <= LOOKAHEAD)
            load_boxes(cache, ring, turn, spare, job, key_tile(job, job.steps - 1, T), work.offsets, True, SIDE, T)
            turn += job.steps
            for step in range(job.steps - 2, -1, -1):
                if wanted is not None:
                    mbarrier.arrive(wanted, pred=step == LOOKAHEAD - 1)
                load_boxes(cache, ring, turn - 1 - step, spare, job, key_tile(job, step, T), work.offsets, False, SIDE, T)
        else:
            for step in range(job.steps - 1, -1, -1):
                if wanted is not None:
                    mbarrier.arrive(wanted, pred=step == gl.minimum(job.steps, LOOKAHEAD) - 1)
                if SIDE.gathered:
                    _gather_tile(cache, scales, ring, turn, spare, job, key_tile(job, step, T), work.offsets, SIDE, T)
                else:
                    load_boxes(cache, ring, turn, spare, job, key_tile(job, step, T), work.offsets, True, SIDE, T)
                turn += 1
        job_turn += 1
        job = receive(jobs, job_turn, T)


@gluon.jit
def load_queries(queries: HeadsView, ring: Ring, jobs: Ring, work: Work, SIDE: gl.constexpr, T: gl.constexpr) -> None:
    """Gather each job's rows, a warpgroup's share a turn. They need not be neighbours, so TMA cannot do it."""
    job_turn, turn = 0, 0
    job = receive(jobs, job_turn, T)
    while job.rows > 0:
        for first in range(job.first_row, job.first_row + job.rows, ROWS):
            query_rows = gl.load(work.rows.query_row + first + gl.arange(0, ROWS, ONE_A_LANE))
            sources, exists = locate_rows(queries, query_rows, job.kv_head, T.group)
            addresses = gl.where(exists, sources.to(gl.int64), 0)
            prefetch_rows(addresses, 2 * T.head_size)
            filled = ring.reserve(turn)
            gdc_wait()
            for start in gl.static_range(0, ROWS, ROWS_AT_ONCE):
                if first + start < job.first_row + job.rows:
                    gather_rows(ring, turn, addresses, start, SIDE)
            async_copy.mbarrier_arrive(filled, increment_count=False)
            turn += 1
        job_turn += 1
        job = receive(jobs, job_turn, T)
