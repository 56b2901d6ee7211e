"""Three small kernels that turn each token's blocks into each block's tokens: a counting sort by page.

Atomics decide a part's place in a tile, which changes from run to run. Its value does not depend on that place.
"""

import functools

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from paged_prefill.launch import Launcher, entry_point
from paged_prefill.sparse import picks
from paged_prefill.sparse.call import Call, Shape
from paged_prefill.sparse.picks import BLOCK, Picks, all_slots, keys_of, make_code, page_of, resolve
from paged_prefill.sparse.tables import Round, Stacking, Tables, count_bands

AT_ONCE = tl.constexpr(256)
LOAD_COST = tl.constexpr(1)
"""What loading a block adds to a worker's share, in tiles."""


@triton.jit
def _follow_last_kernel(K: tl.constexpr) -> None:
    if K.overlaps:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _share_blocks(
    blocks: tl.tensor, codes: tl.tensor, members: tl.tensor, band: tl.tensor, kv_head: tl.tensor, tables: Tables,
    K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """File the band's shared blocks, and return the codes that are left. Only one token's picks are candidates."""
    is_leader = members == tl.max(tl.where(codes > 0, members, 0))
    their_blocks = tl.sum(tl.where(is_leader, blocks, 0), 0, keep_dims=True)
    their_codes = tl.sum(tl.where(is_leader, codes, 0), 0, keep_dims=True)
    their_pages = tl.where(their_codes > 0, page_of(their_codes), -1)
    # [token, candidate, pick]
    same = (blocks[:, None, :] == their_blocks[:, :, None]) & (page_of(codes)[:, None, :] == their_pages[:, :, None])
    keys = tl.sum(tl.where(same, keys_of(codes)[:, None, :], 0), 2)
    shared = tl.sum((keys > 0).to(tl.int32), 0, keep_dims=True) >= K.quorum
    places = band * K.slots + tl.cumsum(shared.to(tl.int32), 1) - 1
    in_band = members < K.band_tokens
    tl.store(tables.band_counts + 2 * band, tl.sum(shared.to(tl.int32)))
    tl.store(tables.shared_blocks + 2 * places, make_code(their_pages, tl.max(keys, 0, keep_dims=True)), shared)
    tl.store(tables.shared_blocks + 2 * places + 1, kv_head, shared)
    tl.store(tables.shared_masked + places, tl.max((in_band & (keys < BLOCK)).to(tl.int32), 0, keep_dims=True), shared)
    tl.store(tables.shared_keys + places * K.band_tokens + members, keys, shared & in_band)
    return tl.where(tl.max((same & shared[:, :, None]).to(tl.int32), 1) > 0, 0, codes)


@entry_point(triton.jit, *picks.UNALIGNED)
def count_parts(
    topk_idx: tl.tensor, topk_head: tl.int64, topk_token: tl.int64, topk_slot: tl.int64,
    block_table: tl.tensor, table_stride: tl.int64, table_width: tl.int32, page_count: tl.int32,
    cu_seqlens_q: tl.tensor, requests: tl.int32, seq_lens: tl.tensor, prefix_lens: tl.tensor,
    first_token: tl.int32, tokens: tl.int32, chunk_heads: tl.int32, chunk_tiles: tl.int32, bin_stride: tl.int32,
    tables: Tables, K: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each band."""
    _follow_last_kernel(K)
    band, bands = tl.program_id(0), count_bands(Round(first_token, tokens, chunk_heads, chunk_tiles, bin_stride), K)
    kv_head, members = band // bands, tl.arange(0, triton.next_power_of_2(K.band_tokens))[:, None]
    token = band % bands * K.band_tokens + members
    exists = (members < K.band_tokens) & (token < tokens)
    lists = Picks(
        topk_idx, topk_head, topk_token, topk_slot, block_table, table_stride, table_width, page_count,
        cu_seqlens_q, requests, seq_lens, prefix_lens,
    )  # fmt: skip
    blocks, codes = resolve(lists, first_token + token, exists, kv_head, all_slots(S.topk), S.topk)
    codes = _share_blocks(blocks, codes, members, band, kv_head, tables, K)

    is_part, row = codes > 0, kv_head * tokens + token
    bins = tables.bins + (kv_head * page_count + page_of(codes)).to(tl.int64) * bin_stride
    ranks = tl.atomic_add(bins, 1, is_part, "relaxed")
    is_short = is_part & (keys_of(codes) < BLOCK)
    tl.atomic_add(bins + 1, 1, is_short, "relaxed")
    tl.atomic_max(bins + 2, keys_of(codes), is_short, "relaxed")
    counts = tl.sum(is_part.to(tl.int32), 1, keep_dims=True)
    places = row * K.slots + tl.cumsum(is_part.to(tl.int32), 1) - 1
    tl.store(tables.part_counts + row, counts, exists)
    tl.store(tables.band_counts + 2 * band + 1, tl.max(counts))
    tl.store(tables.part_codes + places, codes, is_part)
    tl.store(tables.part_ranks + places, ranks, is_part)


@entry_point(triton.jit)
def list_blocks(
    page_count: tl.int32, chunk_heads: tl.int32, chunk_tiles: tl.int32, bin_stride: tl.int32, tables: Tables,
    K: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """Give each page that has parts a place among its chunk's blocks, and room for its tiles."""
    _follow_last_kernel(K)
    kv_head, pages = tl.program_id(0) % S.kv_heads, tl.program_id(0) // S.kv_heads * AT_ONCE + tl.arange(0, AT_ONCE)
    chunk, exists = kv_head // chunk_heads, pages < page_count
    bins = tables.bins + (kv_head * page_count + pages).to(tl.int64) * bin_stride
    parts, short_parts, most_keys = tl.load(bins, exists, 0), tl.load(bins + 1, exists, 0), tl.load(bins + 2, exists, 0)
    # Both counts go in one addition, so that blocks and tiles come in the same order.
    needs = tl.cdiv(parts, K.tile_tokens).to(tl.int64) + ((parts > 0).to(tl.int64) << 32)
    totals = tables.totals.to(tl.pointer_type(tl.int64)) + chunk
    places = tl.atomic_add(totals, tl.sum(needs), sem="relaxed") + tl.cumsum(needs, 0) - needs
    block = (places >> 32).to(tl.int32)
    record = tables.blocks + 2 * (chunk * chunk_tiles + block)
    tl.store(record, make_code(pages, tl.where(short_parts < parts, BLOCK, most_keys)), parts > 0)
    tl.store(record + 1, kv_head, parts > 0)
    tl.store(bins + 1, places.to(tl.int32), parts > 0)
    tl.store(bins + 2, block, parts > 0)


@entry_point(triton.jit)
def fill_tiles(
    page_count: tl.int32, tokens: tl.int32, chunk_heads: tl.int32, chunk_tiles: tl.int32, bin_stride: tl.int32,
    tables: Tables, K: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """Put each part in its tile, and cut the chunk's tiles into a share of equal cost for each worker."""
    _follow_last_kernel(K)
    kv_head, part = tl.program_id(0) % S.kv_heads, tl.program_id(0) // S.kv_heads * AT_ONCE + tl.arange(0, AT_ONCE)
    chunk, place, exists = kv_head // chunk_heads, kv_head * tokens * K.slots + part, part < tokens * K.slots
    codes, ranks = tl.load(tables.part_codes + place, exists, 0), tl.load(tables.part_ranks + place, exists, 0)
    all_tiles, all_blocks = tl.load(tables.totals + 2 * chunk), tl.load(tables.totals + 2 * chunk + 1)
    bins, exists = tables.bins + (kv_head * page_count + page_of(codes)).to(tl.int64) * bin_stride, codes > 0
    tile, block = tl.load(bins + 1, exists, 0) + ranks // K.tile_tokens, tl.load(bins + 2, exists, 0)
    record, leads = chunk * chunk_tiles + tile, exists & (ranks % K.tile_tokens == 0)
    tl.store(tables.entries + record * K.tile_tokens + ranks % K.tile_tokens, make_code(part, keys_of(codes)), exists)
    tl.store(tables.tiles + 2 * record, block * S.kv_heads + kv_head, leads)
    tl.store(tables.tiles + 2 * record + 1, 1, exists & (keys_of(codes) < BLOCK))

    share = tl.maximum(tl.cdiv(all_tiles + LOAD_COST * all_blocks, K.workers), LOAD_COST + 1)
    cost_before, step = tile + LOAD_COST * block, tl.where(ranks == 0, LOAD_COST + 1, 1)
    shares = tables.shares + 2 * (chunk * K.workers + cost_before // share)
    opens_share = leads & (tile > 0) & (cost_before % share < step)
    tl.store(shares, tile, opens_share)
    tl.store(shares - 1, tile, opens_share)
    tl.store(shares + 1, all_tiles, leads & (tile == all_tiles - 1))


@functools.cache
def _launchers(shape: Shape, stacking: Stacking) -> tuple[Launcher, Launcher, Launcher]:
    options = {"launch_pdl": True} if stacking.overlaps else {}
    warps = min(max((1 << (stacking.band_tokens - 1).bit_length()) * stacking.slots**2 // 1024, 1), 16)
    return (
        Launcher(count_parts, stacking, shape, num_warps=warps, **options),
        Launcher(list_blocks, stacking, shape, **options),
        Launcher(fill_tiles, stacking, shape, **options),
    )


def invert(call: Call, round: Round, tables: Tables, stacking: Stacking) -> None:
    kv_heads, at_once = call.shape.kv_heads, AT_ONCE.value
    count, place, fill = _launchers(call.shape, stacking)
    count(kv_heads * -(-round.tokens // stacking.band_tokens), *call.picks, *round, tables)
    place(kv_heads * -(-call.pages // at_once), call.pages, *round[2:], tables)
    fill(kv_heads * -(-round.tokens * stacking.slots // at_once), call.pages, *round[1:], tables)
