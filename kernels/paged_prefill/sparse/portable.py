"""Attention in plain Triton, a token at a time. With few tokens, their picks are split among programs and merged."""

import functools
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from paged_prefill.core.precision import narrowed, product, weight_dtype, widened
from paged_prefill.core.softmax import NOTHING_SEEN, decay, exact_scale, normaliser, raise_top, weigh
from paged_prefill.core.views import HeadsView, locate_heads
from paged_prefill.launch import Launcher, entry_point, processors_of
from paged_prefill.sparse import pages, picks
from paged_prefill.sparse.call import Call, Shape, chip_of
from paged_prefill.sparse.pages import KEYS, VALUES, Cache, common_scale, locate_keys, locate_scales, view_cache
from paged_prefill.sparse.picks import BLOCK, Picks, all_slots, keys_of, page_of, resolve

MOST_ROWS = 64
SPLITS = (1, 2, 4, 8, 16, 32)
FULL_WAVES = 0.85
"""A last wave that is nearly empty takes about as long as a full one. Waves less full than this take smaller tiles."""


@dataclass(frozen=True)
class Tiles:
    keys: int
    """The width of the sub-tiles into which a block is cut."""
    programs: int
    """That a multiprocessor runs at once."""
    options: tuple[tuple[str, int], ...]
    overlaps: bool = False
    """Whether a kernel may start before the last has ended."""
    smallest_keys: int | None = None
    """A width at which several more programs fit."""


_ONE_WAVE = ("num_warps", 1), ("num_stages", 1), ("matrix_instr_nonkdim", 16)
TILES = {
    "gfx942": Tiles(32, 8, (*_ONE_WAVE, ("kpack", 2))),
    "gfx950": Tiles(64, 8, _ONE_WAVE),
    90: Tiles(128, 1, (("num_warps", 4), ("num_stages", 3), ("launch_pdl", True)), overlaps=True, smallest_keys=64),
}
OTHER_TILES = Tiles(64, 2, (("num_warps", 4), ("num_stages", 2)))


@triton.jit
def _load_rows(
    cache: Cache, SIDE: tl.constexpr, page: tl.tensor, kv_head: tl.tensor, rows: tl.tensor, live: tl.tensor,
    DTYPE: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    channels = SIDE * S.head_size + tl.arange(0, S.head_size)[None, :]
    stored, scales = tl.load(locate_keys(cache, page, kv_head, rows, S) + channels, live, 0.0), None
    if S.scales == "token":
        scales = tl.load(locate_scales(cache.scales[SIDE], page, kv_head, rows), live, 0.0)
    return widened(stored, scales, DTYPE)


@triton.jit
def _step(
    state: tl.tuple, query: tl.tensor, scale: tl.tensor, cache: Cache, kv_head: tl.tensor, code: tl.tensor,
    step: tl.tensor, T: tl.constexpr, S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    WEIGHTS: tl.constexpr = weight_dtype(query.dtype, cache.base.dtype.element_ty, S.scales == "token")
    sums, top, total = state
    page, rows = page_of(code), tl.cast(step * T.keys, tl.int32) % BLOCK + tl.arange(0, T.keys)
    live = rows < keys_of(code)
    keys = _load_rows(cache, KEYS, page, kv_head, rows[:, None], live[:, None], query.dtype, S)
    values = _load_rows(cache, VALUES, page, kv_head, rows[:, None], live[:, None], WEIGHTS, S)
    scores = tl.where(live[None, :], product(query, keys.T), -float("inf"))
    new_top = raise_top(scores, top, scale)
    weights, factor = weigh(scores, new_top, exact_scale(new_top, scale)), decay(top, new_top)
    sums = product(narrowed(weights, WEIGHTS), values, sums * factor[:, None])
    return sums, new_top, total * factor + tl.sum(weights, 1)


@triton.jit
def _locate_split(
    scratch: tl.tensor, rows: tl.tensor, split: tl.tensor, splits: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """A row's sums, which its top and its total follow."""
    return scratch + (rows * splits + split) * (S.head_size + 8)


@entry_point(triton.jit, *picks.UNALIGNED, *pages.UNALIGNED)
def sparse_attention(
    topk_idx: tl.tensor, topk_head: tl.int64, topk_token: tl.int64, topk_slot: tl.int64,
    block_table: tl.tensor, table_stride: tl.int64, table_width: tl.int32, page_count: tl.int32,
    cu_seqlens_q: tl.tensor, requests: tl.int32, seq_lens: tl.tensor, prefix_lens: tl.tensor,
    kv_cache: tl.tensor, cache_page: tl.int64, cache_head: tl.int64,
    k_scale: tl.tensor, k_head: tl.int64, k_slot: tl.int64, v_scale: tl.tensor, v_head: tl.int64, v_slot: tl.int64,
    q: tl.tensor, q_token: tl.int64, q_head: tl.int64, output: tl.tensor, output_token: tl.int64, output_head: tl.int64,
    scale: tl.tensor, tokens: tl.int32, scratch: tl.tensor, splits: tl.int32, steps: tl.int32,
    ROWS: tl.constexpr, ONE_STEP: tl.constexpr, T: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes `steps` sub-tiles for up to ROWS heads of a token. Neighbours share a KV head, and so L2."""
    SUB_TILES: tl.constexpr = BLOCK // T.keys
    split, token = tl.program_id(0) % splits, tl.program_id(0) // splits % tokens
    part = tl.program_id(0) // splits // tokens
    kv_head = part // triton.cdiv(S.group, ROWS)
    members = part % triton.cdiv(S.group, ROWS) * ROWS + tl.arange(0, ROWS)
    heads, exists = kv_head * S.group + members, members < S.group
    channels = tl.arange(0, S.head_size)[None, :]
    if T.overlaps:
        gdc_wait()
        gdc_launch_dependents()
    source = locate_heads(HeadsView(q, tokens, q_token, q_head), token, heads)
    query = tl.load(source[:, None] + channels, exists[:, None], 0.0)
    cache = view_cache(kv_cache, cache_page, cache_head, k_scale, k_head, k_slot, v_scale, v_head, v_slot)
    scale, value_scale = tl.cast(scale, tl.float32) * common_scale(cache, KEYS, S), common_scale(cache, VALUES, S)
    lists = Picks(
        topk_idx, topk_head, topk_token, topk_slot, block_table, table_stride, table_width, page_count,
        cu_seqlens_q, requests, seq_lens, prefix_lens,
    )  # fmt: skip
    slots = tl.full([1, 1], split // SUB_TILES, tl.int32) if ONE_STEP else all_slots(S.topk)
    _, codes = resolve(lists, tl.full([1, 1], token, tl.int32), tl.full([1, 1], True, tl.int1), kv_head, slots, S.topk)

    total = tl.zeros([ROWS], tl.float32)
    state = tl.zeros([ROWS, S.head_size], tl.float32), total + NOTHING_SEEN, total
    if ONE_STEP:
        state = _step(state, query, scale, cache, kv_head, tl.sum(codes), split, T, S)
    else:
        end = tl.max(tl.where(codes > 0, slots * SUB_TILES + tl.cdiv(keys_of(codes), T.keys), 0))
        for step in range(split * steps, tl.minimum((split + 1) * steps, end)):
            code = tl.sum(tl.where(slots == step // SUB_TILES, codes, 0))
            state = _step(state, query, scale, cache, kv_head, code, step, T, S)
    sums, top, total = state

    if splits == 1:
        destination = locate_heads(HeadsView(output, tokens, output_token, output_head), token, heads)
        result = narrowed(sums * (normaliser(total) * value_scale)[:, None], query.dtype)
        tl.store(destination[:, None] + channels, result, exists[:, None])
    else:
        partial = _locate_split(scratch, token * (S.kv_heads * S.group) + heads, split, splits, S)
        tl.store(partial[:, None] + channels, sums * value_scale, exists[:, None])
        tl.store(partial + S.head_size, top, exists)
        tl.store(partial + S.head_size + 1, total, exists)


@entry_point(triton.jit)
def merge_splits(
    output: tl.tensor, output_token: tl.int64, output_head: tl.int64, scratch: tl.tensor,
    SPLITS: tl.constexpr, T: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A thread takes one channel of all splits, so that none waits for another."""
    row, channels = tl.program_id(0), tl.arange(0, S.head_size)
    token, head = row // (S.kv_heads * S.group), row % (S.kv_heads * S.group)
    destination = locate_heads(HeadsView(output, 0, output_token, output_head), token, head)
    if T.overlaps:
        gdc_wait()
        gdc_launch_dependents()
    loaded: tl.tuple = ()
    top, sums, total = NOTHING_SEEN, 0.0, 0.0
    for split in tl.static_range(SPLITS):
        partial = _locate_split(scratch, row, split, SPLITS, S)
        loaded += ((tl.load(partial + channels), tl.load(partial + S.head_size), tl.load(partial + S.head_size + 1)),)
    for split in tl.static_range(SPLITS):
        top = tl.maximum(top, loaded[split][1])
    for split in tl.static_range(SPLITS):
        share = decay(loaded[split][1], top)
        sums, total = sums + loaded[split][0] * share, total + loaded[split][2] * share
    tl.store(destination + channels, narrowed(sums * normaliser(total), output.dtype.element_ty))


@functools.cache
def _attention_launcher(shape: Shape, rows: int, one_step: bool, tiles: Tiles) -> Launcher:
    return Launcher(sparse_attention, rows, one_step, tiles, shape, **dict(tiles.options))


@functools.cache
def _merge_launcher(shape: Shape, splits: int, tiles: Tiles) -> Launcher:
    return Launcher(merge_splits, splits, tiles, shape, **dict(tiles.options, num_warps=shape.head_size // 32))


def most_split_bytes(shape: Shape) -> int:
    programs = TILES.get(chip_of(shape.device), OTHER_TILES).programs * processors_of(shape.device)
    return programs * min(shape.group, MOST_ROWS) * (shape.head_size + 8) * torch.float32.itemsize


@functools.lru_cache(maxsize=4096)
def _divide_work(programs: int, blocks: int, tiles: Tiles, processors: int) -> tuple[Tiles, int, int]:
    """The tiles, the splits, and the steps of each. Picks are split only as far as one wave holds them."""
    at_once = tiles.programs * processors
    if tiles.smallest_keys and at_once < programs < FULL_WAVES * at_once * -(-programs // at_once):
        tiles = replace(tiles, keys=tiles.smallest_keys)
    steps = blocks * BLOCK.value // tiles.keys
    splits = max(splits for splits in SPLITS if splits == 1 or (programs * splits <= at_once and splits <= steps))
    return tiles, splits, -(-steps // splits)


def attend_by_token(call: Call) -> None:
    shape = call.shape
    tiles = TILES.get(chip_of(shape.device), OTHER_TILES)
    rows = min(max(1 << (shape.group - 1).bit_length(), 16), MOST_ROWS)
    programs = call.tokens * shape.kv_heads * -(-shape.group // rows)
    tiles, splits, steps = _divide_work(programs, shape.topk, tiles, processors_of(shape.device))
    all_rows = call.tokens * shape.kv_heads * shape.group
    size = all_rows * splits * (shape.head_size + 8) if splits > 1 else 0
    scratch = torch.empty(size, dtype=torch.float32, device=shape.device)
    _attention_launcher(shape, rows, steps == 1, tiles)(
        programs * splits, *call.picks, *call.cache, *call.query, *call.output, call.scale, call.tokens, scratch,
        splits, steps,
    )  # fmt: skip
    if splits > 1:
        _merge_launcher(shape, splits, tiles)(all_rows, *call.output, scratch)
