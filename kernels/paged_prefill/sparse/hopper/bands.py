"""The kernel that writes the output. For each band it joins the tokens' parts, then attends to the shared blocks.

The first is bound by memory and the second by arithmetic, and workers soon drift apart, so both go on at once.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from paged_prefill.core.softmax import NOTHING_SEEN, decay, exact_scale, normaliser, raise_top, weigh
from paged_prefill.core.views import HeadsView, locate_heads
from paged_prefill.hopper.registers import ROWS, WARPGROUPS, accumulator_layout, rows_like, scale_rows, sector_layout
from paged_prefill.hopper.ring import Ring
from paged_prefill.launch import entry_point
from paged_prefill.sparse import pages
from paged_prefill.sparse.hopper.blocks import load_blocks, make_block_ring, make_staging
from paged_prefill.sparse.hopper.parts import Parts, load_part, prefetch_parts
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
from paged_prefill.sparse.pages import KEYS, VALUES, Cache, common_scale, view_cache
from paged_prefill.sparse.tables import Round, Tables, count_bands, load_pair

LAUNCH_OPTIONS = {"num_warps": 4, "maxnreg": 168, "launch_pdl": True}
STAGES = gl.constexpr(4)
"""More would take the L1 cache that the loads of parts need while they are in flight."""
JOINED_AT_ONCE = gl.constexpr(2)
"""Parts of a token. As many more are on their way to L2."""


@gluon.jit
def _load_shared(
    ring: Ring, boxes: tma.tensor_descriptor, cache: Cache, span: gl.tuple, tables: Tables, K: gl.constexpr,
    S: gl.constexpr,
) -> None:  # fmt: skip
    staging, turn = make_staging(cache, S), 0
    for band in range(span[0], span[1], K.workers):
        blocks = gl.load(tables.band_counts + 2 * band)
        load_blocks(ring, staging, turn, boxes, cache, tables.shared_blocks + 2 * band * K.slots, blocks, S)
        turn += 2 * blocks


@gluon.jit
def _locate_rows(band: gl.tensor, rows: gl.tensor, round: Round, K: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Each row's token in the round, and whether there is one."""
    tokens = band % count_bands(round, K) * K.band_tokens + rows // S.group
    return tokens, (rows < K.band_tokens * S.group) & (tokens < round.tokens)


@gluon.jit
def _find_parts(
    band: gl.tensor, end: gl.tensor, rows: gl.tensor, first_head: gl.tensor, round: Round, tables: Tables,
    K: gl.constexpr, S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Each row's first part and its count of them, and the band's pair of counts."""
    kv_head = band // count_bands(round, K)
    tokens, exists = _locate_rows(band, rows, round, K, S)
    counts = gl.load(tables.part_counts + kv_head * round.tokens + tokens, exists & (band < end), 0)
    return ((kv_head - first_head) * round.tokens + tokens) * S.topk, counts, load_pair(tables.band_counts, band, end)


@gluon.jit
def _join_parts(
    parts: Parts, first_part: gl.tensor, members: gl.tensor, counts: gl.tensor, most: gl.tensor, S: gl.constexpr
) -> gl.tuple:
    sums = gl.zeros([ROWS, S.head_size], gl.float32, accumulator_layout(S.head_size))
    top, total = gl.full_like(counts, NOTHING_SEEN, dtype=gl.float32), gl.full_like(counts, 0, dtype=gl.float32)
    for first in range(0, most, JOINED_AT_ONCE):
        coming = first + JOINED_AT_ONCE
        prefetch_parts(parts, first_part + coming, members, gl.minimum(counts - coming, JOINED_AT_ONCE), S)
        loaded: gl.tuple = ()
        new_top = top
        for part in gl.static_range(JOINED_AT_ONCE):
            loaded += (load_part(parts, first_part + first + part, members, first + part < counts, S),)
        for part in gl.static_range(JOINED_AT_ONCE):
            new_top = gl.maximum(new_top, loaded[part][1])
        sums, total, top = scale_rows(sums, decay(top, new_top)), total * decay(top, new_top), new_top
        for part in gl.static_range(JOINED_AT_ONCE):
            weight = loaded[part][2] * decay(loaded[part][1], top)
            sums, total = sums + scale_rows(loaded[part][0].to(gl.float32), weight), total + weight
    return sums, top, total


@gluon.jit
def _load_mask(
    tables: Tables, record: gl.tensor, exists: gl.tensor, rows: gl.tensor, K: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    """Whether a shared block needs a mask, and the keys that each row sees."""
    places = tables.shared_keys + record * K.band_tokens + rows // S.group
    return gl.load(tables.shared_masked + record, exists, 0), gl.load(
        places, exists & (rows < K.band_tokens * S.group), 0
    )


@gluon.jit
def _attend_shared(
    state: gl.tuple, query: gl.shared_memory_descriptor, ring: Ring, baton: gl.shared_memory_descriptor,
    turn: gl.tensor, scale: gl.tensor, mask: gl.tuple, WARPGROUP: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The query stays in shared memory. Kept in registers, ptxas 12.9 overwrites it with the weights."""
    sums, top, total = state
    take_baton(baton, turn >> 1, WARPGROUP)
    scores = warpgroup_mma_wait(0, deps=[start_scores(query, ring, turn)])
    pass_baton(baton, WARPGROUP)
    ring.release(turn)
    if mask[0] != 0:
        scores = hide_keys(scores, mask[1])
    new_top = raise_top(scores, top, scale)
    weights, factor = weigh(scores, new_top, exact_scale(new_top, scale)), decay(top, new_top)
    total = total * factor + gl.sum(weights, 1)
    products = start_sums(weights, scale_rows(sums, factor), ring, turn + 1, True)
    sums, _ = warpgroup_mma_wait(0, deps=products)
    ring.release(turn + 1)
    return sums, new_top, total


@gluon.jit
def _take_bands(
    ring: Ring, baton: gl.shared_memory_descriptor, queries: HeadsView, output: HeadsView, scales: gl.tuple,
    parts: Parts, span: gl.tuple, first_head: gl.tensor, round: Round, tables: Tables, WARPGROUP: gl.constexpr,
    K: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = ring.parts[0].dtype
    STORED: gl.constexpr = sector_layout(S.head_size)
    buffer = gl.allocate_shared_memory(DTYPE, [ROWS, S.head_size], SWIZZLED)
    rows = WARPGROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    turn, found = 0, _find_parts(span[0], span[1], rows, first_head, round, tables, K, S)
    prefetch_parts(parts, found[0], rows % S.group, gl.minimum(found[1], JOINED_AT_ONCE), S)
    for band in range(span[0], span[1], K.workers):
        kv_head = band // count_bands(round, K)
        first_part, counts, (blocks, most_parts) = found
        found = _find_parts(band + K.workers, span[1], rows, first_head, round, tables, K, S)
        tokens, exists = _locate_rows(band, rows, round, K, S)
        copied = WARPGROUP * ROWS + copied_rows(S)
        copied_tokens, copied_exists = _locate_rows(band, copied, round, K, S)
        gl.barrier()
        heads = kv_head * S.group + copied % S.group
        start_query(buffer, queries, round.first_token + copied_tokens, heads, copied_exists, S)
        mask = _load_mask(tables, band * K.slots, True, rows, K, S)
        state = _join_parts(parts, first_part, rows % S.group, counts, most_parts, S)
        prefetch_parts(parts, found[0], rows % S.group, gl.minimum(found[1], JOINED_AT_ONCE), S)
        await_query()
        fence_async_shared()
        gl.barrier()
        for block in range(blocks):
            next_mask = _load_mask(tables, band * K.slots + block + 1, block + 1 < blocks, rows, K, S)
            state = _attend_shared(state, buffer, ring, baton, turn, scales[KEYS], mask, WARPGROUP)
            turn, mask = turn + 2, next_mask
        result = gl.convert_layout(scale_rows(state[0], normaliser(state[2]) * scales[VALUES]).to(DTYPE), STORED)
        destinations = locate_heads(output, round.first_token + tokens, kv_head * S.group + rows % S.group)
        channels = gl.arange(0, S.head_size, gl.SliceLayout(0, STORED))[None, :]
        gl.store(rows_like(destinations, STORED) + channels, result, rows_like(exists, STORED))


@entry_point(gluon.jit, *pages.UNALIGNED)
def attend_bands(
    boxes: tma.tensor_descriptor, kv_cache: gl.tensor, cache_page: gl.int64, cache_head: gl.int64,
    k_scale: gl.tensor, k_head: gl.int64, k_slot: gl.int64, v_scale: gl.tensor, v_head: gl.int64, v_slot: gl.int64,
    q: gl.tensor, q_token: gl.int64, q_head: gl.int64, scale: gl.tensor, first_head: gl.int32,
    first_token: gl.int32, tokens: gl.int32, chunk_heads: gl.int32, chunk_tiles: gl.int32, bin_stride: gl.int32,
    tables: Tables, parts: Parts, output: gl.tensor, output_token: gl.int64, output_head: gl.int64,
    K: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    ring, baton = make_block_ring(q.dtype.element_ty, STAGES, WARPGROUPS, S), make_baton(WARPGROUPS)
    cache = view_cache(kv_cache, cache_page, cache_head, k_scale, k_head, k_slot, v_scale, v_head, v_slot)
    queries, outputs = HeadsView(q, tokens, q_token, q_head), HeadsView(output, tokens, output_token, output_head)
    round = Round(first_token, tokens, chunk_heads, chunk_tiles, bin_stride)
    bands = count_bands(round, K)
    span = first_head * bands + gl.program_id(0), (first_head + chunk_heads) * bands
    gdc_wait()
    gdc_launch_dependents()
    scales = scale * common_scale(cache, KEYS, S), gl.to_tensor(common_scale(cache, VALUES, S))
    gl.warp_specialize(
        (
            (_take_bands, (ring, baton, queries, outputs, scales, parts, span, first_head, round, tables, 0, K, S)),
            (_take_bands, (ring, baton, queries, outputs, scales, parts, span, first_head, round, tables, 1, K, S)),
            (_load_shared, (ring, boxes, cache, span, tables, K, S)),
        ),
        (4, 4),
        (224, 56),
    )
