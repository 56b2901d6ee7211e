"""Loads a key tile with TMA, a box for each run. `descriptors` says how a box leaves out keys that are not live."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from paged_prefill.core.jobs import Job
from paged_prefill.core.visibility import KeyTile
from paged_prefill.hopper.ring import Ring
from paged_prefill.hopper.scalars import hidden_zero

UNROLLED_RUNS = gl.constexpr(2)
"""Unrolling 8 runs costs up to 12%."""


class Stream(NamedTuple):
    """Keys or values on their way from the cache into a ring."""

    boxes: tma.tensor_descriptor
    """None if every tile is gathered."""
    view: Any
    """Like `scales`, a `CacheView` or None."""
    scales: Any
    ring: Ring


class Runs(NamedTuple):
    offsets: gl.tensor
    live_start: gl.tensor
    """Like `live_end`, counted from the start of the tile."""
    live_end: gl.tensor
    first_slots: gl.tuple


@gluon.jit
def _within_run(rows: gl.tensor, T: gl.constexpr) -> gl.tensor:
    return gl.minimum(gl.maximum(rows, 0), T.run)


@gluon.jit
def find_runs(offsets: gl.tensor, job: Job, tile: KeyTile, MAY_END_EARLY: gl.constexpr, T: gl.constexpr) -> Runs:
    """Starts to load the first offsets, which can go on while the buffers are still in use."""
    RUNS: gl.constexpr = T.keys // T.run
    offsets += job.first_offset + (tile.first_key.to(gl.uint32) // T.run).to(gl.int32)
    live_end = gl.minimum(tile.live_end - tile.first_key, T.keys) if MAY_END_EARLY else T.keys
    slots: gl.tuple = ()
    for run in gl.static_range(RUNS if RUNS <= UNROLLED_RUNS else 1):
        slots += (gl.load(offsets + run, run * T.run < live_end, 0),)
    return Runs(offsets, tile.live_start - tile.first_key, live_end, slots)


@gluon.jit
def _load_boxes(
    stream: Stream, turn: gl.tensor, run: gl.tensor, place: gl.tuple, SIDE: gl.constexpr, T: gl.constexpr
) -> None:
    RUNS: gl.constexpr = T.keys // T.run
    SLAB: gl.constexpr = SIDE.loaded_slab
    ring, stage = stream.ring, stream.ring.stage(turn)
    for part in gl.static_range(len(SIDE.parts)):
        boxes = ring.parts[part]._reinterpret(
            shape=[ring.filled.shape[0] * (SIDE.widths[part] // SLAB) * RUNS, 1, 1, 1, T.run, SLAB],
            layout=stream.boxes.layout,
        )
        for slab in gl.static_range(SIDE.widths[part] // SLAB):
            box = boxes.index((stage * (SIDE.widths[part] // SLAB) + slab) * RUNS + run)
            corner = place + (SIDE.starts[part] + slab * SLAB,)  # noqa: RUF005
            tma.async_load(stream.boxes, corner, ring.filled.index(stage), box)


@gluon.jit
def _load_run(
    streams: gl.tuple, turn: gl.tensor, kv_head: gl.tensor, runs: Runs, run: gl.tensor, slot: gl.tensor,
    FULL: gl.constexpr, SIDES: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    expired = _within_run(runs.live_start - run * T.run, T) if T.windowed else 0
    unused = expired if FULL else _within_run(expired + _within_run((run + 1) * T.run - runs.live_end, T), T)
    slot = slot.to(gl.uint32)
    place = (slot // T.page_size).to(gl.int32), kv_head, (slot % T.page_size).to(gl.int32) + expired, -unused
    for side in gl.static_range(len(streams)):
        _load_boxes(streams[side], turn, run, place, SIDES[side], T)


@gluon.jit
def load_runs(
    streams: gl.tuple, turn: gl.tensor, job: Job, runs: Runs, FULL: gl.constexpr, SIDES: gl.constexpr, T: gl.constexpr
) -> None:
    RUNS: gl.constexpr = T.keys // T.run
    for side in gl.static_range(len(streams)):
        mbarrier.expect(streams[side].ring.filled.index(streams[side].ring.stage(turn)), SIDES[side].loaded_bytes)
    if RUNS <= UNROLLED_RUNS:
        for run in gl.static_range(RUNS):
            _load_run(streams, turn, job.kv_head, runs, run, runs.first_slots[run], FULL, SIDES, T)
    else:
        slot = runs.first_slots[0]
        for run in range(RUNS + hidden_zero(job.steps)):
            if FULL:
                next_slot = gl.load(runs.offsets + ((run + 1) & (RUNS - 1)))
            else:
                next_slot = gl.load(runs.offsets + run + 1, (run + 1) * T.run < runs.live_end, 0)
            _load_run(streams, turn, job.kv_head, runs, run, slot, FULL, SIDES, T)
            slot = next_slot
