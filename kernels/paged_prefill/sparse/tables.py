"""The inverted selection of one round of tokens, and how a batch is cut into rounds and chunks.

A *band* is neighbouring tokens whose heads fill two warpgroups. A block that enough of them picked is *shared*, and
the band attends to it together. Every other pick leaves a *part*: a partial result. A *tile* is the tokens, up to a
warpgroup's rows, that get their parts from one block together. A *chunk* is the KV heads whose parts exist at once.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from paged_prefill.sparse.call import Shape
from paged_prefill.tiling import WARPGROUP_ROWS, WARPGROUPS

MOST_TOPK = 64
MOST_BINS = 1 << 22
MOST_BAND_TOKENS, MOST_BAND_SLOTS = 32, 512
"""Each of a band's picks is compared with all those of one token, in registers."""
BIN_CELLS = 4
SPREAD_CELLS = 1 << 19
"""Atomics on one line of L2 take turns, so bins are moved apart for as long as they all fit in this."""


@dataclass(frozen=True)
class Stacking:
    """What follows from a `Shape` for the inversion and the Hopper kernels."""

    slots: int
    """`topk`, padded to a power of two."""
    tile_tokens: int
    band_tokens: int
    quorum: int
    """A block is shared if this many of a band's tokens picked it."""
    workers: int
    overlaps: bool
    """Whether a kernel may start before the last has ended."""


def choose_stacking(shape: Shape, workers: int, overlaps: bool) -> Stacking:
    slots = 1 << (shape.topk - 1).bit_length()
    band_tokens = min(WARPGROUPS * WARPGROUP_ROWS // shape.group, MOST_BAND_TOKENS, MOST_BAND_SLOTS // slots)
    return Stacking(slots, WARPGROUP_ROWS // shape.group, band_tokens, -(-band_tokens // 2), workers, overlaps)


class Round(NamedTuple):
    first_token: Any
    tokens: Any
    chunk_heads: Any
    chunk_tiles: Any
    """The room for tiles that each chunk has, and for blocks."""
    bin_stride: Any


class Tables(NamedTuple):
    """All int32, and zero at first. A code is a page and a count of its keys, as `make_code` packs them."""

    bins: Any
    """[KV head, page, cell]: how many parts it gives, how many of those see only some keys, and the most such keys.
    The last two cells then become its first tile and its number among the chunk's blocks."""
    totals: Any
    """[chunk, 2]: tiles and blocks."""
    part_counts: Any
    """[KV head, token]"""
    part_codes: Any
    """[KV head, token, part]"""
    part_ranks: Any
    """[KV head, token, part]: its place among its bin's parts."""
    band_counts: Any
    """[KV head, band, 2]: shared blocks, and the most parts of a token."""
    shared_blocks: Any
    """[KV head, band, shared block, 2]: its code and its KV head."""
    shared_masked: Any
    """[KV head, band, shared block]: whether a token does not see all of it."""
    shared_keys: Any
    """[KV head, band, shared block, token]: the keys that each sees."""
    blocks: Any
    """[chunk, block, 2]: its code and its KV head."""
    tiles: Any
    """[chunk, tile, 2]: `block * KV heads + KV head`, and whether a token does not see all of the block."""
    entries: Any
    """[chunk, tile, token]: codes that have `token * slots + part` in place of a page."""
    shares: Any
    """[chunk, worker, 2]: its first tile and the end of its tiles."""


def size_tables(
    first_token: int, tokens: int, chunk_heads: int, pages: int, shape: Shape, stacking: Stacking
) -> tuple[Round, list[int]]:
    bins, chunks = shape.kv_heads * pages, shape.kv_heads // chunk_heads
    bin_stride = min(max(SPREAD_CELLS // max(bins, 1) // BIN_CELLS, 1), 8) * BIN_CELLS
    parts = chunk_heads * tokens * shape.topk
    chunk_tiles = min(parts, parts // stacking.tile_tokens + chunk_heads * pages)
    rows, bands = shape.kv_heads * tokens, shape.kv_heads * -(-tokens // stacking.band_tokens)
    sizes = Tables(
        bins=bins * bin_stride,
        totals=chunks * 2,
        part_counts=rows,
        part_codes=rows * stacking.slots,
        part_ranks=rows * stacking.slots,
        band_counts=bands * 2,
        shared_blocks=bands * stacking.slots * 2,
        shared_masked=bands * stacking.slots,
        shared_keys=bands * stacking.slots * stacking.band_tokens,
        blocks=chunks * chunk_tiles * 2,
        tiles=chunks * chunk_tiles * 2,
        entries=chunks * chunk_tiles * stacking.tile_tokens,
        shares=chunks * stacking.workers * 2,
    )
    return Round(first_token, tokens, chunk_heads, chunk_tiles, bin_stride), [-(-size // 4) * 4 for size in sizes]


def make_tables(sizes: list[int], device: torch.device) -> Tables:
    return Tables(*torch.zeros(sum(sizes), dtype=torch.int32, device=device).split_with_sizes(sizes))


@triton.jit
def load_pair(pairs: tl.tensor, index: tl.tensor, end: tl.tensor, otherwise: tl.tensor = 0) -> tl.tuple:
    """From `end` on, it is `otherwise` and 0."""
    return tl.load(pairs + 2 * index, index < end, otherwise), tl.load(pairs + 2 * index + 1, index < end, 0)


@triton.jit
def count_bands(round: Round, K: tl.constexpr) -> tl.tensor:
    return (round.tokens + K.band_tokens - 1) // K.band_tokens
