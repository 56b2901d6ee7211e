"""The warps that fill shared memory: one for queries, and one or two for keys and values."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier
from triton.language.extra.cuda import gdc_wait

from paged_prefill.core.jobs import Job
from paged_prefill.core.views import HeadsView, locate_rows, locate_slots
from paged_prefill.core.visibility import KeyTile, key_tile, locate_keys
from paged_prefill.hopper.boxes import Stream, find_runs, load_runs
from paged_prefill.hopper.buffers import BLOCK_ROWS, Rings
from paged_prefill.hopper.dispatch import receive
from paged_prefill.hopper.gather import ONE_A_LANE, ROWS_AT_ONCE, gather_rows, prefetch_rows
from paged_prefill.hopper.registers import ROWS
from paged_prefill.hopper.ring import Ring
from paged_prefill.hopper.scalars import hidden_zero
from paged_prefill.hopper.sifting import values_declined
from paged_prefill.plan.tables import NARROW, WIDE, Work

ENOUGH_BYTES_IN_FLIGHT = gl.constexpr(64 << 10)
LOOKAHEAD = gl.constexpr(2)
"""The next job is claimed when this many of the current one's tiles are left to load."""


@gluon.jit
def _find_rows(offsets: gl.tensor, job: Job, tile: KeyTile, FULL: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """For each block of rows: their slots, or -1 where they are not live."""
    blocks: gl.tuple = ()
    for block in gl.static_range(T.keys // BLOCK_ROWS):
        slots, live = locate_keys(offsets, job, tile, block * BLOCK_ROWS + gl.arange(0, BLOCK_ROWS, ONE_A_LANE), T)
        blocks += (slots if FULL else gl.where(live, slots, -1),)
    return blocks


@gluon.jit
def _gather_tile(
    stream: Stream, turn: gl.tensor, job: Job, blocks: gl.tuple, FULL: gl.constexpr, SIDE: gl.constexpr, T: gl.constexpr
) -> None:
    for block in range(len(blocks) + hidden_zero(turn)):
        addresses = locate_slots(stream.view, blocks[0].to(gl.uint32), job.kv_head, T.page_size).to(gl.int64)
        addresses = addresses if FULL else gl.where(blocks[0] < 0, 0, addresses)
        for first in gl.static_range(0, BLOCK_ROWS, ROWS_AT_ONCE):
            gather_rows(stream.ring, turn, block * BLOCK_ROWS + first, addresses, first, SIDE, FULL)
        blocks = blocks[1:] + blocks[:1]
    filled = stream.ring.filled.index(stream.ring.stage(turn))
    async_copy.mbarrier_arrive(filled)
    mbarrier.arrive(filled)


@gluon.jit
def _load_tile(
    streams: gl.tuple, turn: gl.tensor, spares: gl.tuple, job: Job, step: gl.tensor, work: Work,
    FIRST: gl.constexpr, SIDES: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    """Only the FIRST tile that a job loads can end early, unless it has an open prefix."""
    MAY_END_EARLY: gl.constexpr = FIRST or T.open_prefix
    GATHERS_EDGE: gl.constexpr = MAY_END_EARLY and streams[0].view is not None
    offsets, tile = work.offsets, key_tile(job, step, work.key_tiles, T)
    runs = find_runs(offsets, job, tile, MAY_END_EARLY, T)
    slots, live = locate_keys(offsets, job, tile, gl.arange(0, T.keys, ONE_A_LANE), T)
    FULL: gl.constexpr = not (MAY_END_EARLY or T.windowed)
    blocks = _find_rows(offsets, job, tile, FULL, T)
    for side in gl.static_range(len(streams)):
        streams[side].ring.reserve(turn, spares[side])
    if FIRST and turn == 0:
        gdc_wait()  # Up to here the kernel reads only the plan, and overlaps the one that writes the cache.
    for side in gl.static_range(len(streams)):
        if streams[side].scales is not None:
            ring = streams[side].ring
            sources = locate_slots(streams[side].scales, slots.to(gl.uint32), job.kv_head, T.page_size)
            async_copy.async_load(ring.buffer(turn, len(ring.parts) - 1), sources, live)
            async_copy.mbarrier_arrive(ring.filled.index(ring.stage(turn)))
    if streams[0].boxes is None or (GATHERS_EDGE and runs.live_end & (T.run - 1) != 0):
        for side in gl.static_range(len(streams)):
            _gather_tile(streams[side], turn, job, blocks, FULL, SIDES[side], T)
    else:
        load_runs(streams, turn, job, runs, not MAY_END_EARLY, SIDES, T)


@gluon.jit
def _load_wanted_values(
    streams: gl.tuple, rings: Rings, first_turn: gl.tensor, spares: gl.tuple, job: Job, work: Work,
    SIDES: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    """All of a job's tiles but the first, bar those that skip-softmax drops."""
    for turn in range(first_turn + 1, first_turn + job.steps):
        step = first_turn + job.steps - 1 - turn
        runs = find_runs(work.offsets, job, key_tile(job, step, work.key_tiles, T), T.open_prefix, T)
        filled = rings.value.reserve(turn, spares[0])
        if values_declined(rings, turn, first_turn, job.rows <= T.narrow_rows):
            mbarrier.arrive(filled)
        else:
            load_runs(streams, turn, job, runs, not T.open_prefix, SIDES, T)


@gluon.jit
def load_cache(
    streams: gl.tuple, rings: Rings, wanted: gl.shared_memory_descriptor, work: Work, SIDES: gl.constexpr,
    M: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    """Load each job's tiles of keys, or values, or both, last first. One loader says when the next job is `wanted`."""
    # When every block streams, deep rings only lengthen memory's queues and make tiles arrive out of order.
    narrow_jobs = gl.load(work.queues.items + NARROW) * T.kv_heads
    all_stream = (gl.load(work.queues.workers + WIDE) == 0) & (2 * narrow_jobs >= T.workers)
    spares: gl.tuple = ()
    for side in gl.static_range(len(streams)):
        # A step ends only once the next keys are in, so one loader for both needs a third buffer.
        enough = 3 if len(streams) > 1 else max(2, ENOUGH_BYTES_IN_FLIGHT // SIDES[side].loaded_bytes)
        enough += M.rotates_in_place and wanted is not None
        spares += (gl.where(all_stream, gl.maximum(streams[side].ring.filled.shape[0] - enough, 0), 0),)
    jobs, job_turn, turn = rings.jobs, 0, 0
    job = receive(jobs, job_turn, T)
    while job.rows > 0:
        if wanted is not None:
            mbarrier.arrive(wanted, pred=job.steps <= LOOKAHEAD)
        _load_tile(streams, turn, spares, job, job.steps - 1, work, True, SIDES, T)
        turn += job.steps
        if M.awaits_votes and wanted is None:
            _load_wanted_values(streams, rings, turn - job.steps, spares, job, work, SIDES, T)
        else:
            for step in range(job.steps - 2, -1, -1):
                if wanted is not None:
                    mbarrier.arrive(wanted, pred=step == LOOKAHEAD - 1)
                _load_tile(streams, turn - 1 - step, spares, job, step, work, False, SIDES, T)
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
                    gather_rows(ring, turn, start, addresses, start, SIDE)
            async_copy.mbarrier_arrive(filled, increment_count=False)
            turn += 1
        job_turn += 1
        job = receive(jobs, job_turn, T)
