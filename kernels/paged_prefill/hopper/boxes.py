"""Loads a key tile with TMA, a box for each run. `descriptors` says how a box leaves out keys that are not live."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import gdc_wait

from paged_prefill.core.jobs import Job
from paged_prefill.core.visibility import KeyTile
from paged_prefill.hopper.registers import column_parts
from paged_prefill.hopper.ring import Ring

UNROLLED_RUNS = gl.constexpr(2)
"""Unrolling 8 runs costs up to 12%."""


@gluon.jit
def _within_run(rows: gl.tensor, T: gl.constexpr) -> gl.tensor:
    return gl.minimum(gl.maximum(rows, 0), T.run)


@gluon.jit
def keys_in_boxes(tile: KeyTile, T: gl.constexpr) -> gl.tensor:
    """The key that `load_boxes` leaves in each column, as an unsigned number. Zero fill is at no live key."""
    fixed, of_lane = column_parts(T.keys)
    run_start = fixed & -T.run
    shift = _within_run(run_start + T.run - (tile.live_end - tile.first_key), T)
    in_run = (of_lane - shift + (fixed - run_start)).to(gl.uint32)
    return gl.maximum(in_run, in_run + (tile.first_key + run_start).to(gl.uint32))


@gluon.jit
def _load_run(
    cache: tma.tensor_descriptor, ring: Ring, turn: gl.tensor, filled: gl.shared_memory_descriptor, kv_head: gl.tensor,
    run: gl.tensor, slot: gl.tensor, live: gl.tuple, SIDE: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    RUNS: gl.constexpr = T.keys // T.run
    SLAB: gl.constexpr = SIDE.loaded_slab
    expired = _within_run(live[0] - run * T.run, T) if T.windowed else 0
    unused = _within_run(expired + _within_run((run + 1) * T.run - live[1], T), T)
    slot = slot.to(gl.uint32)
    page, row = (slot // T.page_size).to(gl.int32), (slot % T.page_size).to(gl.int32) + expired
    for part in gl.static_range(len(SIDE.parts)):
        boxes = ring.parts[part]._reinterpret(
            shape=[ring.filled.shape[0] * (SIDE.widths[part] // SLAB) * RUNS, 1, 1, 1, T.run, SLAB], layout=cache.layout
        )
        for slab in gl.static_range(SIDE.widths[part] // SLAB):
            box = boxes.index((ring.stage(turn) * (SIDE.widths[part] // SLAB) + slab) * RUNS + run)
            tma.async_load(cache, [page, kv_head, row, -unused, SIDE.starts[part] + slab * SLAB], filled, box)


@gluon.jit
def _load_offset(offsets: gl.tensor, run: gl.tensor, live: gl.tuple, T: gl.constexpr) -> gl.tensor:
    return gl.load(offsets + run, run * T.run < gl.minimum(live[1], T.keys), 0)


@gluon.jit
def load_boxes(
    cache: tma.tensor_descriptor, ring: Ring, turn: gl.tensor, spare: gl.tensor, job: Job, tile: KeyTile,
    offsets: gl.tensor, FIRST: gl.constexpr, SIDE: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    """Only the FIRST tile that a job loads can end early, unless it has an open prefix."""
    RUNS: gl.constexpr = T.keys // T.run
    live = tile.live_start - tile.first_key, tile.live_end - tile.first_key if FIRST or T.open_prefix else T.keys
    offsets += job.first_offset + (tile.first_key.to(gl.uint32) // T.run).to(gl.int32)
    slots: gl.tuple = ()
    for run in gl.static_range(RUNS if RUNS <= UNROLLED_RUNS else 1):
        slots += (_load_offset(offsets, run, live, T),)
    filled = ring.reserve(turn, spare)
    if FIRST and (T.x_loader != 2 or turn == 0):
        gdc_wait()  # Up to here the kernel reads only the plan, and overlaps the one that writes the cache.
    mbarrier.expect(filled, SIDE.loaded_bytes)
    if RUNS <= UNROLLED_RUNS:
        for run in gl.static_range(RUNS):
            _load_run(cache, ring, turn, filled, job.kv_head, run, slots[run], live, SIDE, T)
    else:
        slot = slots[0]
        for run in range(RUNS + (job.steps >> 31)):  # Adds 0, which the compiler does not know and so cannot unroll.
            next_slot = _load_offset(offsets, run + 1, live, T)
            _load_run(cache, ring, turn, filled, job.kv_head, run, slot, live, SIDE, T)
            slot = next_slot
