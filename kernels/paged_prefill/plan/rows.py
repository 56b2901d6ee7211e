"""The last pass: tells every row of every tile its query, what it sees and where its partial results go."""

import triton
import triton.language as tl

from paged_prefill.launch import entry_point
from paged_prefill.plan.sight import load_sight, visible_range
from paged_prefill.plan.tables import SHARED_LEVELS, Plan, Rows


@triton.jit
def _find_in_stack(plan: Plan, membership: tl.tensor, rows: tl.tensor, exists: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Where a request's `rows` lie in one of its stacks, and into how many pieces their tiles are split."""
    first_tile = tl.load(plan.requests.stack_tile + tl.load(plan.requests.stack + membership))
    places = first_tile * T.rows + tl.load(plan.requests.row_in_stack + membership) + rows
    return places, tl.load(plan.tiles.pieces + places // T.rows, exists, 0)


@triton.jit
def _store_rows(
    table: Rows, places: tl.tensor, query_rows: tl.tensor, starts: tl.tensor, ends: tl.tensor, positions: tl.tensor,
    wanted: tl.tensor, T: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(table.query_row + places, query_rows, wanted)
    tl.store(table.visible_end + places, ends, wanted)
    tl.store(table.position + places, positions, wanted)
    if T.windowed:
        tl.store(table.visible_start + places, starts, wanted)


@triton.jit
def _describe_own_tile(
    plan: Plan, tile: tl.tensor, within: tl.tensor, count: tl.tensor, two_way: tl.tensor, two_way_count: tl.tensor,
    shifts: tl.tensor, shifted: tl.tensor, M: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    """Fill in the tile's rows, here and in each stack that they belong to."""
    table, exists = plan.work.rows, within < count
    request, pieces = tl.load(plan.tiles.request + tile), tl.load(plan.tiles.pieces + tile)
    rows = tl.load(plan.tiles.first_row + tile) + within
    query_rows = tl.load(plan.requests.first_row + request) + rows
    sight = load_sight(plan.requests, request, two_way, two_way_count, T)
    positions = sight.first_position + rows // T.group
    starts, ends = visible_range(sight, positions, M)
    positions += tl.load(shifts + request, shifted != 0, 0)
    _store_rows(table, tile * T.rows + within, query_rows, starts, ends, positions, exists, T)

    levels = tl.load(plan.requests.levels + request)
    if (pieces > 1) | (levels > 0):
        parts = tl.where(exists, pieces, 0)
        for level in range(levels):
            parts += _find_in_stack(plan, request * SHARED_LEVELS + level, rows, exists, T)[1]
        # A row's partial results lie side by side, so the merge needs no list of them.
        slots = tl.atomic_add(plan.counts.slots, tl.sum(parts), sem="relaxed") + tl.cumsum(parts) - parts
        merges = tl.atomic_add(plan.counts.merges, count, sem="relaxed") + within
        tl.atomic_max(plan.counts.most_parts, tl.max(parts), sem="relaxed")
        tl.store(plan.merges.query_row + merges, query_rows, exists)
        tl.store(plan.merges.first_slot + merges, slots, exists)
        tl.store(plan.merges.parts + merges, parts, exists)
        tl.store(table.slot + tile * T.rows + within, slots, exists)
        slots += pieces
        for level in range(levels):
            places, stack_pieces = _find_in_stack(plan, request * SHARED_LEVELS + level, rows, exists, T)
            _store_rows(table, places, query_rows, 0, ends, positions, exists, T)
            tl.store(table.slot + places, slots, exists)
            slots += stack_pieces


@entry_point(triton.jit, "two_way", "shifts")
def describe_rows(
    two_way: tl.tensor, two_way_count: tl.int32, shifts: tl.tensor, shifted: tl.int32, plan: Plan, M: tl.constexpr,
    T: tl.constexpr,
) -> None:  # fmt: skip
    within = tl.arange(0, T.rows)
    for tile in range(tl.program_id(0), tl.load(plan.counts.tiles), tl.num_programs(0)):
        count = tl.load(plan.tiles.rows + tile)
        _store_rows(plan.work.rows, tile * T.rows + within, -1, 0, 0, 0, within >= count, T)
        if tl.load(plan.tiles.stacked + tile) == 0:
            _describe_own_tile(plan, tile, within, count, two_way, two_way_count, shifts, shifted, M, T)
