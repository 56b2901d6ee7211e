"""The third and fourth passes: split the tiles that would finish late, and queue all items longest first.

Workers claim jobs as they come free, so the schedule need only be roughly right. Times count steps of the main loop.
Every program reads all tiles and places a few, which takes the place of a sort.
"""

import triton
import triton.language as tl

from paged_prefill.core.jobs import reach_fields
from paged_prefill.launch import entry_point
from paged_prefill.plan.tables import NARROW, WIDE, Plan
from paged_prefill.tiling import MOST_SPLITS

PLACED = tl.constexpr(8)
BLOCK = tl.constexpr(256)
MOST_PIECES = tl.constexpr(MOST_SPLITS)

# The cost model, in steps of a wide item. It was measured on an H100, where such a step takes 1.4 us.
ITEM_TENTHS = tl.constexpr(6)
ITEM_COST = tl.constexpr(ITEM_TENTHS.value / 10)
PIECE_COST = tl.constexpr(1.5)
"""Like ITEM_COST, with a partial result to write and merge."""
MERGE_COST = tl.constexpr(2.5)
"""What it adds to the step that there is anything to merge at all."""
NARROW_COST = tl.constexpr(0.75)
"""A narrow step, while memory keeps up."""
SATURATED_COST = tl.constexpr(1.1)
"""A narrow step when all workers share the memory (1.9), over how much that slows a wide step (1.7)."""
SATURATING_SHARE = tl.constexpr(0.5)
"""This share of the workers can use all the memory's bandwidth."""
SLACK = tl.constexpr(1.04)
TAIL_WAVES = tl.constexpr(3)


# A sort key holds, from the top: queue, steps (inverted), span, and tile in the span.
STEP_BITS, SPAN_BITS, TILE_BITS = tl.constexpr(20), tl.constexpr(17), tl.constexpr(24)
RANK_SHIFT = tl.constexpr(SPAN_BITS.value + TILE_BITS.value)
LONGEST_STEPS = tl.constexpr((1 << STEP_BITS.value) - 1)


@triton.jit
def sort_key(queue: tl.tensor, steps: tl.tensor, span: tl.tensor, tile_in_span: tl.tensor) -> tl.tensor:
    rank = (queue << STEP_BITS | (steps ^ LONGEST_STEPS)).to(tl.int64)
    return rank << RANK_SHIFT | span.to(tl.int64) << TILE_BITS | tile_in_span


@triton.jit
def unpack(order: tl.tensor) -> tl.tuple:
    """The queue and the steps in a sort key."""
    return (order >> RANK_SHIFT >> STEP_BITS).to(tl.int32), ~(order >> RANK_SHIFT).to(tl.int32) & LONGEST_STEPS


@triton.jit
def shortened(order: tl.tensor, steps: tl.tensor) -> tl.tensor:
    return order + ((unpack(order)[1] - steps).to(tl.int64) << RANK_SHIFT)


@triton.jit
def _load_tiles(plan: Plan, tiles: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Sort keys, queues and steps. Tiles that do not exist sort last and are in neither queue."""
    order = tl.load(plan.tiles.order + tiles, tiles < count, 0x7FFFFFFFFFFFFFFF)
    queue, steps = unpack(order)
    return order, queue, steps


@triton.jit
def _by_queue(queue: tl.tensor, pair: tl.tuple) -> tl.tensor:
    return tl.where(queue == WIDE, pair[0], pair[1])


@triton.jit
def _share_workers(plan: Plan, count: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """For each queue: the workers that let both end together, and how long each of them is busy."""
    wide, narrow = tl.zeros([BLOCK], tl.int64), tl.zeros([BLOCK], tl.int64)
    for start in range(0, count, BLOCK):
        _, queue, steps = _load_tiles(plan, start + tl.arange(0, BLOCK), count)
        # Summed as integers, so that the order of the tiles cannot change the result.
        tenths = 10 * steps + ITEM_TENTHS
        wide += tl.where(queue == WIDE, tenths, 0)
        narrow += tl.where(queue == NARROW, tenths, 0)
    wide_work = tl.sum(wide).to(tl.float32) * (T.kv_heads / 10)
    narrow_work = tl.sum(narrow).to(tl.float32) * (T.kv_heads / 10)
    share = wide_work / tl.maximum(wide_work + narrow_work * NARROW_COST, 1.0)
    share = tl.where(wide_work > 0, tl.maximum(share, 1 - SATURATING_SHARE), 0.0)
    wide_workers = (share * T.workers + 0.5).to(tl.int32)
    workers = tl.maximum(wide_workers, 1), tl.maximum(T.workers - wide_workers, 1)
    # Wide items need not hurry to end before memory has delivered the narrow ones.
    wide_busy = tl.maximum(wide_work / workers[0], narrow_work * (SATURATED_COST / T.workers))
    return wide_workers, workers, (wide_busy, narrow_work / workers[1])


@triton.jit
def _finishing_time(
    steps: tl.tensor, rank: tl.tensor, work: tl.tensor, longest: tl.tensor, workers: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    """When a tile would end, if it is the last of the `rank` longest, which take `work` steps in all."""
    waves = tl.cdiv(rank * T.kv_heads, workers)
    empty_part_of_wave = waves - rank * T.kv_heads / workers
    even_share = (work + rank * ITEM_COST) * T.kv_heads / workers
    # It goes to the worker that is free first, which is the earlier the more the jobs before it differ.
    head_start = (longest - steps) / 2
    return tl.maximum(waves * (steps + ITEM_COST), even_share + empty_part_of_wave * (steps - head_start))


@entry_point(triton.jit)
def find_overruns(plan: Plan, T: tl.constexpr) -> None:
    """Flag the tiles that, left whole, would keep a worker busy after the others have finished."""
    count = tl.load(plan.counts.tiles)
    if tl.program_id(0) * PLACED < count:
        _, workers, busy = _share_workers(plan, count, T)
        for first in range(tl.program_id(0) * PLACED, count, tl.num_programs(0) * PLACED):
            tiles = first + tl.arange(0, PLACED)
            order, queue, steps = _load_tiles(plan, tiles, count)
            ahead, their_work = tl.zeros([PLACED, BLOCK], tl.int32), tl.zeros([PLACED, BLOCK], tl.int32)
            longest = tl.zeros([PLACED, BLOCK], tl.int32)
            for start in range(0, count, BLOCK):
                theirs = _load_tiles(plan, start + tl.arange(0, BLOCK)[None, :], count)
                steps_ahead = tl.where((theirs[0] <= order[:, None]) & (theirs[1] == queue[:, None]), theirs[2], 0)
                ahead, their_work = ahead + (steps_ahead > 0).to(tl.int32), their_work + steps_ahead
                longest = tl.maximum(longest, steps_ahead)
            end = _finishing_time(
                steps,
                tl.sum(ahead, 1),
                tl.sum(their_work.to(tl.int64), 1),
                tl.max(longest, 1),
                _by_queue(queue, workers),
                T,
            )
            late = end > _by_queue(queue, busy) * SLACK
            tl.store(plan.tiles.overruns + tiles, (late | (T.forced_splits > 0)).to(tl.int32), tiles < count)


@triton.jit
def _count_pieces(steps: tl.tensor, longest: tl.tensor, cuts: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Into how many pieces a tile goes when the longest goes into `cuts`."""
    if T.forced_splits:
        pieces = tl.minimum(steps, cuts)
    else:
        pieces = tl.minimum(steps, (steps * ((cuts << 24) // longest) + (1 << 24) - 1) >> 24)
    return pieces


@triton.jit
def _load_overruns(plan: Plan, tiles: tl.tensor, count: tl.tensor, QUEUE: tl.constexpr) -> tl.tensor:
    """The steps of the queue's flagged tiles, and 0 for all others."""
    _, queue, steps = _load_tiles(plan, tiles, count)
    return tl.where((queue == QUEUE) & (tl.load(plan.tiles.overruns + tiles, tiles < count, 0) != 0), steps, 0)


@triton.jit
def _choose_cuts(
    plan: Plan, count: tl.tensor, workers: tl.tensor, busy: tl.tensor, split_jobs: tl.tensor,
    QUEUE: tl.constexpr, T: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Try every number of pieces for the queue's longest flagged tile. Returns its steps and the best number."""
    longest, work = count * 0 + 1, count * 0
    for start in range(0, count, BLOCK):
        steps = _load_overruns(plan, start + tl.arange(0, BLOCK), count, QUEUE)
        longest, work = tl.maximum(longest, tl.max(steps)), work + tl.sum(steps)
    best = count * 0 + 1
    if longest > 1:
        cuts = 1 + tl.arange(0, MOST_PIECES)
        jobs, partial_jobs = tl.zeros([MOST_PIECES], tl.int32), tl.zeros([MOST_PIECES], tl.int32)
        for start in range(0, count, BLOCK):
            steps = _load_overruns(plan, start + tl.arange(0, BLOCK), count, QUEUE)
            pieces = _count_pieces(steps[None, :], longest, cuts[:, None], T)
            jobs += tl.sum(pieces, 1) * T.kv_heads
            partial_jobs += tl.sum(tl.where(pieces > 1, pieces, 0), 1) * T.kv_heads
        if T.forced_splits:
            time = tl.abs(cuts - T.forced_splits).to(tl.float32)
        else:
            waves = tl.cdiv(jobs, workers)
            time = (waves - 1) * (work.to(tl.float32) * T.kv_heads / jobs) + tl.cdiv(longest, cuts)
            # Pieces much shorter than the whole queue would only add overhead.
            time = tl.maximum(time, busy / 16) + tl.where(cuts > 1, waves * PIECE_COST + MERGE_COST, waves * ITEM_COST)
        time = tl.where(partial_jobs <= split_jobs, time, float("inf"))
        best = tl.min(tl.where(time == tl.min(time), cuts, MOST_PIECES))
    return longest, best


@triton.jit
def _load_pieces(plan: Plan, tiles: tl.tensor, count: tl.tensor, splits: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """Queues, steps, pieces, and sort keys that go by the length of a piece."""
    order, queue, steps = _load_tiles(plan, tiles, count)
    longest, cuts = _by_queue(queue, (splits[0][0], splits[1][0])), _by_queue(queue, (splits[0][1], splits[1][1]))
    overruns = tl.load(plan.tiles.overruns + tiles, tiles < count, 0) != 0
    pieces = tl.where(overruns, _count_pieces(steps, longest, cuts, T), 1)
    return queue, steps, tl.where(tiles < count, pieces, 0), shortened(order, tl.cdiv(steps, pieces))


@triton.jit
def _place_pieces(
    plan: Plan, order: tl.tensor, pieces: tl.tensor, count: tl.tensor, splits: tl.tuple, T: tl.constexpr
) -> tl.tensor:
    """The item number of each tile's each piece.

    Tiles of a span that are cut alike go piece by piece, so that those which read the same keys run together.
    """
    ahead, alike = tl.zeros([PLACED, BLOCK], tl.int32), tl.zeros([PLACED, BLOCK], tl.int32)
    group = (order >> TILE_BITS) * MOST_PIECES + pieces
    for start in range(0, count, BLOCK):
        _, _, their_pieces, their_order = _load_pieces(plan, start + tl.arange(0, BLOCK)[None, :], count, splits, T)
        their_group = (their_order >> TILE_BITS) * MOST_PIECES + their_pieces
        alike += (their_group == group).to(tl.int32)
        earlier_alike = (their_group == group) & (their_order < order)
        ahead += tl.where(their_group < group, their_pieces, earlier_alike.to(tl.int32))
    return tl.sum(ahead, 1)[:, None] + tl.sum(alike, 1)[:, None] * tl.arange(0, MOST_PIECES)[None, :]


@triton.jit
def _write_items(
    plan: Plan, tiles: tl.tensor, item: tl.tensor, steps: tl.tensor, pieces: tl.tensor,
    offsets_per_request: tl.tensor, T: tl.constexpr,
) -> None:  # fmt: skip
    """`item` has a row for each tile and a column for each piece. `tiles`, `steps` and `pieces` are columns."""
    exists, piece = pieces > 0, tl.arange(0, MOST_PIECES)[None, :]
    request, origin = tl.load(plan.tiles.request + tiles, exists, 0), tl.load(plan.tiles.first_key + tiles, exists, 0)
    first_step, end_step = steps * piece // tl.maximum(pieces, 1), steps * (piece + 1) // tl.maximum(pieces, 1)
    partial = (pieces > 1) | (tl.load(plan.requests.levels + request, exists, 0) > 0)
    items, wanted = plan.work.items, piece < pieces
    tl.store(items.first_row + item, tiles * T.rows, wanted)
    tl.store(items.rows + item, tl.load(plan.tiles.rows + tiles, exists, 0), wanted)
    tl.store(items.first_offset + item, request * offsets_per_request, wanted)
    tl.store(items.first_key + item, origin + first_step * (1 if T.pattern is not None else T.keys), wanted)
    tl.store(items.steps + item, end_step - first_step, wanted)
    for field in tl.static_range(reach_fields(T)):
        tl.store(items.reach[field] + item, tl.load(plan.tiles.reach[field] + tiles, exists, 0), wanted)
    tl.store(items.piece + item, tl.where(partial, piece, -1), wanted)


@triton.jit
def _describe_queues(
    plan: Plan, count: tl.tensor, splits: tl.tuple, wide_workers: tl.tensor, wide_busy: tl.tensor, T: tl.constexpr
) -> None:
    wide, narrow, longest = count * 0, count * 0, count * 0
    for start in range(0, count, BLOCK):
        queue, steps, pieces, _ = _load_pieces(plan, start + tl.arange(0, BLOCK), count, splits, T)
        wide += tl.sum(tl.where(queue == WIDE, pieces, 0))
        narrow += tl.sum(tl.where(queue == NARROW, pieces, 0))
        longest = tl.maximum(longest, tl.max(tl.where(queue == WIDE, steps, 0)))
    # One head at a time keeps its keys in L2. Only the last few waves need all their jobs in order of length.
    together = (longest * T.kv_heads * TAIL_WAVES / tl.maximum(wide_busy, 1.0)).to(tl.int32) + 1
    lone_heads = tl.where(splits[0][1] > 1, 0, tl.maximum(T.kv_heads - together, 0))
    queues, queue = plan.work.queues, tl.arange(0, 2)
    tl.store(queues.first_item + queue, _by_queue(queue, (0, wide)))
    tl.store(queues.items + queue, _by_queue(queue, (wide, narrow)))
    tl.store(queues.workers + queue, _by_queue(queue, (wide_workers, T.workers - wide_workers)))
    tl.store(queues.lone_heads + queue, _by_queue(queue, (lone_heads, 0)))


@entry_point(triton.jit)
def queue_items(offsets_per_request: tl.int32, split_jobs: tl.int32, plan: Plan, T: tl.constexpr) -> None:
    count = tl.load(plan.counts.tiles)
    describes = tl.program_id(0) == tl.num_programs(0) - 1
    if describes | (tl.program_id(0) * PLACED < count):
        wide_workers, workers, busy = _share_workers(plan, count, T)
        splits = (
            _choose_cuts(plan, count, workers[0], busy[0], split_jobs, WIDE, T),
            _choose_cuts(plan, count, workers[1], busy[1], split_jobs, NARROW, T),
        )
        if describes:
            _describe_queues(plan, count, splits, wide_workers, busy[0], T)
        for first in range(tl.program_id(0) * PLACED, count, tl.num_programs(0) * PLACED):
            tiles = first + tl.arange(0, PLACED)[:, None]
            _, steps, pieces, order = _load_pieces(plan, tiles, count, splits, T)
            tl.store(plan.tiles.pieces + tiles, pieces, tiles < count)
            items = _place_pieces(plan, order, pieces, count, splits, T)
            _write_items(plan, tiles, items, steps, pieces, offsets_per_request, T)
