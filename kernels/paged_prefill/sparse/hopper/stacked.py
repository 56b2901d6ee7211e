"""The kernel that leaves the parts. A worker takes its share of the tiles, which come block by block.

Four warps load blocks. Three warpgroups take the tiles in turn, and each gathers its own query rows a tile ahead.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from paged_prefill.core.softmax import NOTHING_SEEN, exact_scale, raise_top, weigh
from paged_prefill.core.views import HeadsView
from paged_prefill.hopper.registers import ROWS, accumulator_layout
from paged_prefill.hopper.ring import Ring
from paged_prefill.launch import entry_point
from paged_prefill.sparse import pages
from paged_prefill.sparse.hopper.blocks import load_blocks, make_block_ring, make_staging
from paged_prefill.sparse.hopper.parts import Parts, store_part
from paged_prefill.sparse.hopper.queries import await_query, copied_rows, start_query
from paged_prefill.sparse.hopper.step import (
    SCORES,
    SWIZZLED,
    hide_keys,
    make_baton,
    pass_baton,
    start_scores,
    start_sums,
    take_baton,
)
from paged_prefill.sparse.pages import KEYS, Cache, common_scale, view_cache
from paged_prefill.sparse.picks import keys_of, page_of
from paged_prefill.sparse.tables import Round, Tables, load_pair

WARPGROUPS = gl.constexpr(3)
STAGES = gl.constexpr(5)
"""An fp8 cache gives one up for its staging."""
LAUNCH_OPTIONS = {"num_warps": 4, "maxnreg": 128, "launch_pdl": True}


class Share(NamedTuple):
    """A worker's tiles and blocks, counted through all chunks."""

    first_tile: gl.tensor
    end_tile: gl.tensor
    first_block: gl.tensor
    """Counted within the chunk, as tiles name it."""
    blocks: gl.tensor


@gluon.jit
def _load_share(
    ring: Ring, boxes: tma.tensor_descriptor, cache: Cache, records: gl.tensor, blocks: gl.tensor, S: gl.constexpr
) -> None:
    load_blocks(ring, make_staging(cache, S), 0, boxes, cache, records, blocks, S)


@gluon.jit
def _load_entries(
    tables: Tables, tile: gl.tensor, share: Share, rows: gl.tensor, K: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    tokens = rows // S.group
    return gl.load(
        tables.entries + tile * K.tile_tokens + tokens, (tile < share.end_tile) & (tokens < K.tile_tokens), 0
    )


@gluon.jit
def _start_tile(
    buffer: gl.shared_memory_descriptor, queries: HeadsView, entries: gl.tensor, place: gl.tensor, round: Round,
    K: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    tokens = round.first_token + page_of(entries).to(gl.uint32) // K.slots
    heads = place % S.kv_heads * S.group + copied_rows(S) % S.group
    start_query(buffer, queries, tokens, heads, entries > 0, S)


@gluon.jit
def _pass_by(ring: Ring, first_turn: gl.tensor, end_turn: gl.tensor) -> None:
    for turn in range(first_turn, end_turn):
        ring.wait(turn)
        ring.release(turn)


@gluon.jit
def _take_tiles(
    ring: Ring, baton: gl.shared_memory_descriptor, queries: HeadsView, scale: gl.tensor, parts: Parts, share: Share,
    first_head: gl.tensor, round: Round, tables: Tables, WARPGROUP: gl.constexpr, K: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    buffer = gl.allocate_shared_memory(ring.parts[0].dtype, [ROWS, S.head_size], SWIZZLED)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    first, end = share.first_tile + WARPGROUP, share.end_tile
    past_blocks = (share.first_block + share.blocks) * S.kv_heads
    current = load_pair(tables.tiles, first, end, past_blocks)
    following = load_pair(tables.tiles, first + WARPGROUPS, end, past_blocks)
    next_entries = _load_entries(tables, first + WARPGROUPS, share, copied_rows(S), K, S)
    _start_tile(buffer, queries, _load_entries(tables, first, share, copied_rows(S), K, S), current[0], round, K, S)
    turn, lap = 2 * (current[0] // S.kv_heads - share.first_block), 0
    _pass_by(ring, 0, turn)
    for tile in range(first, end, WARPGROUPS):
        await_query()
        query = buffer.load(gl.DotOperandLayout(0, SCORES, 2))
        take_baton(baton, lap, WARPGROUP)
        product = start_scores(query, ring, turn)
        gl.barrier()
        _start_tile(buffer, queries, next_entries, following[0], round, K, S)
        entries = _load_entries(tables, tile, share, rows, K, S)
        later = load_pair(tables.tiles, tile + 2 * WARPGROUPS, end, past_blocks)
        next_entries = _load_entries(tables, tile + 2 * WARPGROUPS, share, copied_rows(S), K, S)
        next_turn = 2 * (following[0] // S.kv_heads - share.first_block)
        scores, _ = warpgroup_mma_wait(0, deps=[product, query])
        pass_baton(baton, WARPGROUP)
        if next_turn > turn:
            ring.release(turn)
        if current[1] != 0:
            scores = hide_keys(scores, keys_of(entries))
        top = raise_top(scores, NOTHING_SEEN, scale)
        weights = weigh(scores, top, exact_scale(top, scale))
        blank = gl.zeros([ROWS, S.head_size], gl.float32, accumulator_layout(S.head_size))
        total = gl.sum(weights, 1)
        products = start_sums(weights, blank, ring, turn + 1, False)
        sums, _ = warpgroup_mma_wait(0, deps=products)
        if next_turn > turn:
            ring.release(turn + 1)
        slot = page_of(entries).to(gl.uint32)
        row = (current[0] % S.kv_heads - first_head) * round.tokens + (slot // K.slots).to(gl.int32)
        part = row * S.topk + (slot % K.slots).to(gl.int32)
        store_part(parts, part, rows % S.group, entries > 0, sums, top, total, S)
        _pass_by(ring, turn + 2, next_turn)
        current, following, turn, lap = following, later, next_turn, lap + 1


@entry_point(gluon.jit, *pages.UNALIGNED)
def attend_stacked(
    boxes: tma.tensor_descriptor, kv_cache: gl.tensor, cache_page: gl.int64, cache_head: gl.int64,
    k_scale: gl.tensor, k_head: gl.int64, k_slot: gl.int64, v_scale: gl.tensor, v_head: gl.int64, v_slot: gl.int64,
    q: gl.tensor, q_token: gl.int64, q_head: gl.int64, scale: gl.tensor, first_head: gl.int32,
    first_token: gl.int32, tokens: gl.int32, chunk_heads: gl.int32, chunk_tiles: gl.int32, bin_stride: gl.int32,
    tables: Tables, parts: Parts, K: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    ring, baton = make_block_ring(q.dtype.element_ty, STAGES - S.quantised, WARPGROUPS, S), make_baton(WARPGROUPS)
    cache = view_cache(kv_cache, cache_page, cache_head, k_scale, k_head, k_slot, v_scale, v_head, v_slot)
    queries = HeadsView(q, tokens, q_token, q_head)
    round, chunk = Round(first_token, tokens, chunk_heads, chunk_tiles, bin_stride), first_head // chunk_heads
    gdc_wait()
    gdc_launch_dependents()
    scale *= common_scale(cache, KEYS, S)
    bounds, origin = tables.shares + 2 * (chunk * K.workers + gl.program_id(0)), chunk * chunk_tiles
    first, end = origin + gl.load(bounds), origin + gl.load(bounds + 1)
    first_block = gl.load(tables.tiles + 2 * first, first < end, 0) // S.kv_heads
    end_block = gl.load(tables.tiles + 2 * (end - 1), first < end, -S.kv_heads) // S.kv_heads + 1
    share = Share(first, end, first_block, end_block - first_block)
    gl.warp_specialize(
        (
            (_take_tiles, (ring, baton, queries, scale, parts, share, first_head, round, tables, 0, K, S)),
            (_take_tiles, (ring, baton, queries, scale, parts, share, first_head, round, tables, 1, K, S)),
            (_take_tiles, (ring, baton, queries, scale, parts, share, first_head, round, tables, 2, K, S)),
            (_load_share, (ring, boxes, cache, tables.blocks + 2 * (origin + first_block), share.blocks, S)),
        ),
        (4, 4, 4),
        (152, 152, 56),
    )
