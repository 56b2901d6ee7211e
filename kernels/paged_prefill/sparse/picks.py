"""Decides which picks count, and finds their pages. Every path takes the rules from here."""

from typing import NamedTuple

import triton
import triton.language as tl

from paged_prefill.sparse import call

BLOCK = tl.constexpr(call.BLOCK)
UNALIGNED = "topk_idx", "block_table", "cu_seqlens_q", "seq_lens", "prefix_lens"
"""vLLM passes slices of these."""
COMPARED_AT_ONCE = tl.constexpr(16)


class Picks(NamedTuple):
    blocks: tl.tensor
    head_stride: tl.tensor
    token_stride: tl.tensor
    slot_stride: tl.tensor
    block_table: tl.tensor
    table_stride: tl.tensor
    table_width: tl.tensor
    pages: tl.tensor
    cu_seqlens_q: tl.tensor
    requests: tl.tensor
    seq_lens: tl.tensor
    prefix_lens: tl.tensor


@triton.jit
def make_code(page: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """A page and how many of its first keys are seen, in one int32. It is 0 if none is."""
    return tl.where(keys > 0, page * (2 * BLOCK) + keys, 0)


@triton.jit
def page_of(code: tl.tensor) -> tl.tensor:
    return code >> 8


@triton.jit
def keys_of(code: tl.tensor) -> tl.tensor:
    return code & (2 * BLOCK - 1)


@triton.jit
def _count_ended(picks: Picks, tokens: tl.tensor, first: tl.tensor, AT_ONCE: tl.constexpr) -> tl.tensor:
    requests = first + tl.arange(0, AT_ONCE)[None, :]
    ends = tl.load(picks.cu_seqlens_q + 1 + requests, requests < picks.requests, 0x7FFFFFFF)
    return tl.sum((ends <= tokens).to(tl.int32), 1, keep_dims=True)


@triton.jit
def _find_requests(picks: Picks, tokens: tl.tensor, AT_ONCE: tl.constexpr) -> tl.tensor:
    """Past the last request's tokens it is the number of requests."""
    ended = _count_ended(picks, tokens, 0, AT_ONCE)
    for first in range(AT_ONCE, picks.requests, AT_ONCE):
        ended += _count_ended(picks, tokens, first, AT_ONCE)
    return ended


@triton.jit
def all_slots(TOPK: tl.constexpr) -> tl.tensor:
    return tl.arange(0, triton.next_power_of_2(TOPK))[None, :]


@triton.jit
def resolve(
    picks: Picks, tokens: tl.tensor, wanted: tl.tensor, kv_head: tl.tensor, slots: tl.tensor, TOPK: tl.constexpr
) -> tl.tuple:
    """For a column of tokens and a row of slots in their lists, the block and the code of each pick.

    A decode step waits for this, so the loads come in two rounds, and none depends on another of its round.
    """
    lists = picks.blocks + kv_head * picks.head_stride + tokens * picks.token_stride
    blocks = tl.load(lists + slots * picks.slot_stride, wanted & (slots < TOPK), -1)
    request = _find_requests(picks, tokens, 128 if tokens.shape[0] == 1 and slots.shape[1] > 1 else 32)

    in_request = wanted & (request < picks.requests)
    in_table = in_request & (blocks >= 0) & (blocks < picks.table_width)
    pages = tl.load(picks.block_table + request * picks.table_stride + blocks, in_table, -1)
    offset = tokens - tl.load(picks.cu_seqlens_q + request, in_request, 0)
    position = tl.load(picks.prefix_lens + request, in_request, 0) + offset
    end = tl.minimum(position + 1, tl.load(picks.seq_lens + request, in_request, 0))

    counts = (offset >= 0) & (pages >= 0) & (pages < picks.pages) & (blocks < tl.cdiv(end, BLOCK))
    # vLLM's indexer fills only as many slots as the token has blocks, and leaves the others stale.
    counts &= slots * BLOCK <= position
    for first in range(0, TOPK, COMPARED_AT_ONCE):
        others = first + tl.arange(0, COMPARED_AT_ONCE)[None, :]
        earlier = tl.load(lists + others * picks.slot_stride, wanted & (others < TOPK), -1)
        repeats = (earlier[:, None, :] == blocks[:, :, None]) & (others[:, None, :] < slots[:, :, None])
        counts &= tl.max(repeats.to(tl.int32), 2) == 0
    return blocks, make_code(pages, tl.where(counts, tl.minimum(end - blocks * BLOCK, BLOCK), 0))
