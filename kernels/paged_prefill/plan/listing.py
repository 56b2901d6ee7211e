"""With a pattern, a pass after the second: gives rows their patterns, and lists each row tile's key tiles."""

import triton
import triton.language as tl

from paged_prefill.core.patterns import CLEAR_BITS, MOST_CLEAR, WORD, low_bits, pattern_word
from paged_prefill.launch import entry_point
from paged_prefill.plan.schedule import shortened, unpack
from paged_prefill.plan.sight import Sight, load_sight, visible_range
from paged_prefill.plan.tables import Plan
from paged_prefill.tiling import Tiling

KEYS_AT_ONCE = tl.constexpr(1 << 17)
"""Summed over a tile's tokens."""


@triton.constexpr_function
def _tokens_in_tile(tiling: Tiling) -> int:
    tokens = tiling.rows // tiling.group + (2 if tiling.rows % tiling.group else 0)
    return min(triton.next_power_of_2(tokens), tiling.rows)


@triton.jit
def _patterns_of(
    source: tl.tuple, request: tl.tensor, sight: Sight, positions: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    if T.pattern == "bits":
        bits, starts, _, _ = source
        first_bit = 8 * (bits.to(tl.int64) + tl.load(starts + request))
        patterns = first_bit + (positions - sight.first_position).to(tl.int64) * sight.length
    else:
        prefix_lens, places, stride, width = source
        prefix = tl.minimum(tl.maximum(tl.load(prefix_lens + request), 0), sight.length)
        past = positions - prefix
        place = tl.load(places + request.to(tl.int64) * stride + past, (past >= 0) & (past < width), 0)
        patterns = prefix.to(tl.int64) << WORD | tl.maximum(positions + 1 - tl.maximum(place, 0), prefix)
    return patterns


@triton.jit
def _list_tiles(
    entries: tl.tensor, patterns: tl.tensor, starts: tl.tensor, ends: tl.tensor, first_tile: tl.tensor,
    steps: tl.tensor, T: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns how many entries it wrote: at least one, as a job has at least one step."""
    TILES: tl.constexpr = min(KEYS_AT_ONCE // (_tokens_in_tile(T) * T.keys), 64)
    patterns, starts, ends = patterns[None, :, None], starts[None, :, None], ends[None, :, None]
    within, words = tl.arange(0, TILES), WORD * tl.arange(0, T.keys // WORD)[None, None, :]
    count, last_masked = steps * 0, steps * 0 - 1
    for start in range(first_tile, first_tile + steps, TILES):
        keys = (start + within)[:, None, None] * T.keys + words
        seen = pattern_word(patterns, keys, ends, T) & low_bits(ends - keys) & ~low_bits(starts - keys)
        listed = tl.max(tl.max((seen != 0).to(tl.int32), 2), 1) > 0
        masked = tl.max(tl.max((seen != -1).to(tl.int32), 2), 1) > 0
        places = count + tl.cumsum(listed.to(tl.int32)) - 1
        masked_places = tl.where(listed & masked, places, last_masked)
        masked_before = tl.max(tl.where(within[None, :] <= within[:, None], masked_places[None, :], last_masked), 1)
        clear = tl.minimum(places - masked_before, MOST_CLEAR)
        tl.store(entries + places, (start + within) << CLEAR_BITS | clear, listed)
        count, last_masked = tl.max(places) + 1, tl.max(masked_places)
    tl.store(entries, first_tile << CLEAR_BITS, count == 0)
    return tl.maximum(count, 1)


@entry_point(triton.jit, "first", "second")
def list_key_tiles(
    first: tl.tensor, second: tl.tensor, stride: tl.int64, width: tl.int32, entries_per_tile: tl.int32, plan: Plan,
    M: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    """`first` and `second` are the fields of the pattern. `stride` and `width` describe the rows of the second."""
    source = first, second, stride, width
    for tile in range(tl.program_id(0), tl.load(plan.counts.tiles), tl.num_programs(0)):
        request, first_row = tl.load(plan.tiles.request + tile), tl.load(plan.tiles.first_row + tile)
        sight = load_sight(plan.requests, request, plan.counts.tiles, 0, T)
        last_position = sight.first_position + (first_row + tl.load(plan.tiles.rows + tile) - 1) // T.group
        rows = tl.arange(0, T.rows)
        positions = tl.minimum(sight.first_position + (first_row + rows) // T.group, last_position)
        tl.store(plan.work.rows.pattern + tile * T.rows + rows, _patterns_of(source, request, sight, positions, T))

        tokens = first_row // T.group + tl.arange(0, _tokens_in_tile(T))
        positions = tl.minimum(sight.first_position + tokens, last_position)
        starts, ends = visible_range(sight, positions, M)
        order, first_tile = tl.load(plan.tiles.order + tile), tl.load(plan.tiles.first_key + tile) // T.keys
        first_entry, patterns = tile * entries_per_tile, _patterns_of(source, request, sight, positions, T)
        steps = _list_tiles(plan.work.key_tiles + first_entry, patterns, starts, ends, first_tile, unpack(order)[1], T)
        tl.debug_barrier()  # Every thread has read what one of them now replaces.
        tl.store(plan.tiles.order + tile, shortened(order, steps))
        tl.store(plan.tiles.first_key + tile, first_entry)
