"""Finds which requests begin with the same pages. Depths count key tiles.

Each request first describes itself as a chain: the same pages as leader 0 up to depth 0, then as leader 1 up to
depth 1, and so on, ending with itself. Every link is verified page by page. Two requests then share as much as their
chains have in common, which gives a tree without sorting and without comparing every pair's pages.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from paged_prefill.plan.sight import seen_by_all
from paged_prefill.plan.tables import CHAIN_LINKS, SEARCHED_REQUESTS, Chains

ENDLESS = tl.constexpr(1 << 30)
PAGES_AT_ONCE = tl.constexpr(2048)
TALLEST_MEMBER = tl.constexpr(2)
"""In row tiles. A request with more rows fills its own tiles well enough."""


class Batch(NamedTuple):
    cu_seqlens: tl.tensor
    seq_lens: tl.tensor
    block_table: tl.tensor
    table_stride: tl.tensor
    requests: tl.tensor
    longest: tl.tensor
    most_tokens: tl.tensor
    prefix_lens: tl.tensor


@triton.jit
def measure(batch: Batch, request: tl.tensor) -> tl.tuple:
    """First token, new tokens, KV length and open prefix, cut to what the plan and the block table hold."""
    exists = request < batch.requests
    first = tl.minimum(tl.load(batch.cu_seqlens + request, exists, 0), batch.most_tokens)
    end = tl.minimum(tl.load(batch.cu_seqlens + request + 1, exists, 0), batch.most_tokens)
    length = tl.minimum(tl.maximum(tl.load(batch.seq_lens + request, exists, 0), 0), batch.longest)
    prefix = length * 0
    if batch.prefix_lens is not None:
        prefix = tl.minimum(tl.maximum(tl.load(batch.prefix_lens + request, exists, 0), 0), length)
    return first, tl.maximum(end - first, 0), length, prefix


@triton.jit
def shareable_depth(
    rows: tl.tensor, first_position: tl.tensor, prefix: tl.tensor, M: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    seen = seen_by_all(first_position, rows // T.group, prefix, M)
    return tl.where((rows > 0) & (rows < TALLEST_MEMBER * T.rows), seen // T.keys, 0)


@triton.jit
def pages_of(batch: Batch, request: tl.tensor) -> tl.tensor:
    return batch.block_table + request.to(tl.int64) * batch.table_stride


@triton.jit
def _common_depth(ours: tl.tensor, theirs: tl.tensor, start: tl.tensor, limit: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """How far from `start`, and at most to `limit`, two rows of the block table agree."""
    column, end = start * T.keys // T.page_size, tl.cdiv(limit * T.keys, T.page_size)
    while column < end:
        columns = column + tl.arange(0, PAGES_AT_ONCE)
        differ = tl.load(ours + columns, columns < end, 0) != tl.load(theirs + columns, columns < end, 0)
        end = tl.min(tl.where(differ, columns, end))
        column += PAGES_AT_ONCE
    return tl.minimum(end * T.page_size // T.keys, limit)


@triton.jit
def link_to_leaders(chains: Chains, batch: Batch, request: tl.tensor, M: tl.constexpr, T: tl.constexpr) -> None:
    others = tl.arange(0, SEARCHED_REQUESTS)
    _, tokens, length, prefix = measure(batch, others)
    limits = shareable_depth(tokens * T.group, length - tokens, prefix, M, T)
    own_limit = tl.sum(tl.where(others == request, limits, 0))
    pages = pages_of(batch, request)
    first_column = (T.keys - 1) // T.page_size
    peers = (limits > 0) & (own_limit > 0) & (others != request)
    own_page = tl.load(pages + first_column, own_limit > 0, 0)
    peers &= tl.load(pages_of(batch, others) + first_column, peers, 0) == own_page
    has_peer = tl.max(peers.to(tl.int32)) > 0
    candidates = peers & (others < request)
    link, depth = request * 0, request * 0
    searching = has_peer
    while searching:
        # A cached page follows the same pages wherever it appears, so the next tile's last page tells who to try.
        column = ((depth + 1) * T.keys - 1) // T.page_size
        candidates &= limits > depth
        candidates &= tl.load(pages_of(batch, others) + column, candidates, 0) == tl.load(pages + column)
        leader = tl.min(tl.where(candidates, others, request))
        limit = tl.minimum(own_limit, tl.sum(tl.where(candidates & (others == leader), limits, 0)))
        reached = _common_depth(pages, pages_of(batch, leader), depth, limit, T)
        searching = reached > depth
        if searching:
            tl.store(chains.leader + link * SEARCHED_REQUESTS + request, leader)
            tl.store(chains.depth + link * SEARCHED_REQUESTS + request, reached)
            candidates &= others != leader
            link, depth = link + 1, reached
            searching = (link < CHAIN_LINKS) & (depth < own_limit)
    tl.store(chains.leader + link * SEARCHED_REQUESTS + request, request)
    tl.store(chains.depth + link * SEARCHED_REQUESTS + request, ENDLESS)
    tl.store(chains.branch + request, tl.where(has_peer, depth, -1))


@triton.jit
def depths_shared_with(chains: Chains, request: tl.tensor, others: tl.tensor, eligible: tl.tensor) -> tl.tensor:
    """How deep `request` shares with each of `others`: 0 unless they are eligible, ENDLESS with itself."""
    shared = others * 0
    alike = eligible
    link, depth = request * 0, request * 0
    while depth != ENDLESS:
        leaders, depths = chains.leader + link, chains.depth + link
        depth = tl.load(depths + request)
        their_depths = tl.load(depths + others, alike, 0)
        alike &= tl.load(leaders + others, alike, 0) == tl.load(leaders + request)
        shared = tl.where(alike, tl.minimum(their_depths, depth), shared)
        alike &= their_depths == depth
        link += SEARCHED_REQUESTS
    return shared
