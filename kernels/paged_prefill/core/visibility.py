"""Which keys a step of a job takes, and which of them each row sees."""

from typing import NamedTuple

import triton
import triton.language as tl

from paged_prefill.core.jobs import Job
from paged_prefill.core.patterns import CLEAR_BITS, MOST_CLEAR
from paged_prefill.plan.tables import Rows


class KeyTile(NamedTuple):
    """Keys outside `live_start` to `live_end` may hold anything, and must not be read."""

    first_key: tl.tensor
    live_start: tl.tensor
    live_end: tl.tensor
    clear_start: tl.tensor
    masked: tl.tensor
    """Whether any row misses any of its keys."""
    in_prefix: tl.tensor


@triton.jit
def key_tile(job: Job, step: tl.tensor, key_tiles: tl.tensor, T: tl.constexpr) -> KeyTile:
    first_key = job.first_key + step * T.keys
    live_end, clear_end, live_start, clear_start, lead_end, gap = job.reach
    in_prefix = False
    if T.open_prefix:
        in_prefix = first_key < lead_end
        first_key += tl.where(in_prefix, 0, gap)
        live_start, clear_start = tl.where(in_prefix, 0, live_start), tl.where(in_prefix, 0, clear_start)
        live_end = tl.where(in_prefix, lead_end, live_end)
        clear_end = tl.minimum(clear_end, live_end)
    masked = first_key + T.keys > clear_end
    if T.windowed:
        masked |= first_key < clear_start
    if T.pattern is not None:
        entry = tl.load(key_tiles + job.first_key + step)
        first_key, masked = (entry >> CLEAR_BITS) * T.keys, entry & MOST_CLEAR == 0
    return KeyTile(first_key, live_start, live_end, clear_start, masked, in_prefix)


@triton.jit
def clear_steps_before(job: Job, step: tl.tensor, key_tiles: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """How many steps in a row, going back from the one before `step`, need no mask."""
    if T.pattern is not None:
        steps = tl.minimum(tl.load(key_tiles + job.first_key + step - 1, step > 0, 0) & MOST_CLEAR, step)
    else:
        tile, steps = key_tile(job, step - 1, key_tiles, T), step
        if T.windowed:
            steps = tl.minimum((tile.first_key - tile.clear_start) // T.keys + 1, step)
        steps = tl.where(tile.masked, 0, steps)
    return steps


@triton.jit
def locate_keys(offsets: tl.tensor, job: Job, tile: KeyTile, columns: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """The cache slots of the tile's `columns`, and which of them are live."""
    keys = tile.first_key + columns
    live = keys < tile.live_end
    if T.windowed:
        live &= keys >= tile.live_start
    first_offset = job.first_offset + tile.first_key // T.run
    return tl.load(offsets + first_offset + columns // T.run, live, 0) + columns % T.run, live


@triton.jit
def load_rows(table: Rows, places: tl.tensor, job: Job, T: tl.constexpr) -> Rows:
    ends = tl.load(table.visible_end + places)
    return Rows(
        tl.load(table.query_row + places),
        tl.load(table.visible_start + places) if T.windowed else ends * 0,
        ends,
        tl.load(table.position + places),
        tl.load(table.slot + places, job.piece >= 0),
        tl.load(table.pattern + places) if T.pattern is not None else ends * 0,
    )


@triton.jit
def visible_keys(rows: Rows, tile: KeyTile, T: tl.constexpr) -> tl.tuple:
    """Columns of the start and the end of the keys that each row sees in this tile's part of the request."""
    starts, ends = rows.visible_start[:, None], rows.visible_end[:, None]
    if T.open_prefix:
        starts, ends = tl.where(tile.in_prefix, 0, starts), tl.minimum(ends, tile.live_end)
    return starts, ends
