"""The second pass, one program a request: decides which prefixes to share, and cuts the spans into row tiles."""

import triton
import triton.language as tl

from paged_prefill.core.jobs import reach_fields
from paged_prefill.launch import entry_point
from paged_prefill.plan.prefixes import ENDLESS, depths_shared_with, shareable_depth
from paged_prefill.plan.schedule import sort_key
from paged_prefill.plan.sight import Sight, held, load_sight, visible_range
from paged_prefill.plan.tables import NARROW, SEARCHED_REQUESTS, SHARED_LEVELS, WIDE, Plan, Reach

BLOCK = tl.constexpr(256)
MERGED_ROWS_PER_STEP = tl.constexpr(32)
"""Writing and merging the partial results of this many rows costs about as much as a step of the main loop."""


@triton.jit
def _reach_of_rows(
    sight: Sight, first_row: tl.tensor, last_row: tl.tensor, first_key: tl.tensor, M: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """What a request's rows see from `first_key` on: the key where their steps begin, how many they are, the reach."""
    live_start, clear_end = visible_range(sight, sight.first_position + first_row // T.group, M)
    clear_start, live_end = visible_range(sight, sight.first_position + last_row // T.group, M)
    origin = tl.maximum(live_start // T.keys * T.keys, first_key)
    steps = tl.where(live_end > live_start, tl.cdiv(tl.maximum(live_end - origin, 0), T.keys), 0)
    lead_end, gap = steps * 0, steps * 0
    if M.open_prefix:
        lead_end = tl.minimum(held(sight.prefix, M), live_end)
        lead_steps = tl.cdiv(tl.maximum(lead_end - first_key, 0), T.keys)
        gap = origin - first_key - lead_steps * T.keys
        origin, steps = first_key, steps + lead_steps
    return origin, tl.maximum(steps, 1), Reach(live_end, clear_end, live_start, clear_start, lead_end, gap)


@triton.jit
def _cut_into_tiles(
    plan: Plan, request: tl.tensor, stacked: tl.constexpr, rows: tl.tensor, first_key: tl.tensor, end_key: tl.tensor,
    sight: Sight, M: tl.constexpr, T: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """File a span, and return its first tile. Stacked rows see all keys to `end_key`; others go by `sight`."""
    count = tl.cdiv(rows, T.rows)
    first = tl.atomic_add(plan.counts.tiles, count, sem="relaxed")
    # A short last tile stays in the queue of the others, so that they read their keys at the same time.
    queue = tl.where(rows <= T.narrow_rows, NARROW, WIDE)
    for start in range(0, count, BLOCK):
        within = start + tl.arange(0, BLOCK)
        tile, exists = first + within, within < count
        first_row = within * T.rows
        end_row = tl.minimum(first_row + T.rows, rows)
        if stacked:
            origin, steps, reach = first_key, (end_key - first_key) // T.keys, Reach(end_key, end_key, 0, 0, 0, 0)
        else:
            origin, steps, reach = _reach_of_rows(sight, first_row, end_row - 1, first_key, M, T)
        tl.store(plan.tiles.request + tile, request, exists)
        tl.store(plan.tiles.stacked + tile, stacked, exists)
        tl.store(plan.tiles.first_row + tile, first_row, exists)
        tl.store(plan.tiles.rows + tile, end_row - first_row, exists)
        tl.store(plan.tiles.first_key + tile, origin, exists)
        for field in tl.static_range(reach_fields(T)):
            tl.store(plan.tiles.reach[field] + tile, reach[field], exists)
        tl.store(plan.tiles.order + tile, sort_key(queue, steps, 2 * request + stacked, within), exists)
    return first


@triton.jit
def _pays(
    level: tl.tensor, steps: tl.tensor, members: tl.tensor, rows: tl.tensor, left: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    """Whether to stack `members`, who have `left` steps to go, over their next `steps` steps."""
    stacked_rows = tl.sum(tl.where(members, rows, 0))
    tiles_together = tl.cdiv(stacked_rows, T.rows)
    tiles_apart = tl.sum(tl.where(members, tl.cdiv(rows, T.rows), 0))
    overhead = 2 * tiles_together + stacked_rows // MERGED_ROWS_PER_STEP
    # Levels are few, so each must cover twice as large a part of what is left as the one before it.
    worth_a_level = tl.sum(tl.where(members, steps - (left << level >> SHARED_LEVELS), 0)) >= 0
    return ((tiles_apart - tiles_together) * steps > overhead) & worth_a_level


@triton.jit
def _join_stacks(
    plan: Plan, request: tl.tensor, requests: tl.tensor, stacked_slots: tl.tensor, reads: tl.tensor,
    M: tl.constexpr, T: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Walk down the request's branch of the prefix tree. Returns the levels joined and the depth that they cover.

    Each choice depends only on the node and its ancestors, so all members make it alike without talking.
    """
    others = tl.arange(0, SEARCHED_REQUESTS)
    rows = tl.load(plan.requests.rows + others, others < requests, 0)
    first_positions = tl.load(plan.requests.first_position + others, others < requests, 0)
    limits = shareable_depth(rows, first_positions, tl.load(plan.requests.prefix + others, others < requests, 0), M, T)
    branches = tl.load(plan.chains.branch + others, others < requests, 0)
    rows = tl.where(branches >= 0, rows, 0)
    # A member needs a slot of scratch a row for each level, and one for its own keys.
    eligible = (rows > 0) & (2 * tl.cumsum(rows) <= stacked_slots)
    most_levels = tl.minimum(stacked_slots // tl.maximum(tl.sum(tl.where(eligible, rows, 0)), 1) - 1, SHARED_LEVELS)
    shared = depths_shared_with(plan.chains, request, others, eligible)

    level, start = request * 0, request * 0
    takes_part = tl.sum((eligible & (others == request)).to(tl.int32)) > 0
    depth = tl.min(tl.where(takes_part & (shared > 0), shared, ENDLESS))
    while (depth != ENDLESS) & (level < most_levels):
        members = shared >= depth
        # A request branches off at one node only, so a node can be filed in the name of the first to do so.
        stack = tl.min(tl.where(members & (branches == depth), others, ENDLESS))
        passed = depth + (depth - start) // 4
        if _pays(level, depth - start, members, rows, limits - start, T) & (stack != ENDLESS):
            membership = request * SHARED_LEVELS + level
            tl.store(plan.requests.stack + membership, stack)
            tl.store(plan.requests.row_in_stack + membership, tl.sum(tl.where(members & (others < request), rows, 0)))
            if stack == request:
                first_key, end_key = start * T.keys, depth * T.keys
                stacked_rows = tl.sum(tl.where(members, rows, 0))
                tile = _cut_into_tiles(plan, request, 1, stacked_rows, first_key, end_key, None, M, T)
                tl.store(plan.requests.stack_tile + request, tile)
                spared = (tl.sum(members.to(tl.int64)) - 1) * (end_key - first_key)
                tl.atomic_add(reads + 1, spared, sem="relaxed")
            level, start, passed = level + 1, depth, depth
        depth = tl.min(tl.where(shared > passed, shared, ENDLESS))
    return level, start


@entry_point(triton.jit, "two_way")
def file_spans(
    requests: tl.int32, two_way: tl.tensor, two_way_count: tl.int32, stacked_slots: tl.int32, reads: tl.tensor,
    plan: Plan, M: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    if request < requests:
        levels, depth = request * 0, request * 0
        if (stacked_slots > 0) & (request < SEARCHED_REQUESTS):
            levels, depth = _join_stacks(plan, request, requests, stacked_slots, reads, M, T)
        tl.store(plan.requests.levels + request, levels)
        rows, sight = (
            tl.load(plan.requests.rows + request),
            load_sight(plan.requests, request, two_way, two_way_count, T),
        )
        _cut_into_tiles(plan, request, 0, rows, depth * T.keys, None, sight, M, T)
        tl.atomic_add(reads, tl.where(rows > 0, held(sight.length, M), 0).to(tl.int64), sem="relaxed")
