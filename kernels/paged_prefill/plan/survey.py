"""The first pass, one program a request: its lengths, its vector-sparse offsets, and whose pages it repeats."""

import triton
import triton.language as tl

from paged_prefill import tiling
from paged_prefill.launch import entry_point
from paged_prefill.plan.prefixes import Batch, link_to_leaders, measure, pages_of
from paged_prefill.plan.sight import held, positions_ahead
from paged_prefill.plan.tables import SEARCHED_REQUESTS, Plan

BLOCK = tl.constexpr(2048)
UNPAGED = tl.constexpr(tiling.UNPAGED)
PER_REQUEST = tl.constexpr(2)
"""Stands for `causal` when each request has a flag of its own."""


@triton.jit
def write_offsets(offsets: tl.tensor, pages: tl.tensor, length: tl.tensor, T: tl.constexpr) -> None:
    for start in range(0, tl.cdiv(length, T.run), BLOCK):
        runs = start + tl.arange(0, BLOCK)
        keys = runs * T.run
        page = tl.load(pages + keys // T.page_size, keys < length)
        first_slot = page if T.page_size == UNPAGED else page * T.page_size
        tl.store(offsets + runs, first_slot + keys % T.page_size, keys < length)


@entry_point(triton.jit, "cu_seqlens", "seq_lens", "block_table", "causal_flags", "prefix_lens")
def survey(
    cu_seqlens: tl.tensor, seq_lens: tl.tensor, block_table: tl.tensor, table_stride: tl.int64,
    requests: tl.int32, longest: tl.int32, causal: tl.int32, causal_flags: tl.tensor, prefix_lens: tl.tensor,
    most_tokens: tl.int32, offsets_per_request: tl.int32, stacked_slots: tl.int32, plan: Plan,
    M: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    batch = Batch(cu_seqlens, seq_lens, block_table, table_stride, requests, longest, most_tokens, prefix_lens)
    request = tl.program_id(0)
    if request == 0:
        tl.store(plan.counts.tokens, tl.minimum(tl.load(cu_seqlens + requests), most_tokens))
        tl.store(plan.counts.tiles, 0)
        tl.store(plan.counts.merges, 0)
        tl.store(plan.counts.slots, 0)
        tl.store(plan.counts.most_parts, 0)
    if request < requests:
        first_token, tokens, length, prefix = measure(batch, request)
        is_causal = (causal == 1) | tl.load(causal_flags + request, causal == PER_REQUEST, False)
        tl.store(plan.requests.first_row + request, first_token * T.group)
        tl.store(plan.requests.rows + request, tokens * T.group)
        tl.store(plan.requests.first_position + request, length - tokens)
        tl.store(plan.requests.ahead + request, positions_ahead(is_causal, M))
        tl.store(plan.requests.prefix + request, prefix)
        offsets = plan.work.offsets + request * offsets_per_request
        write_offsets(offsets, pages_of(batch, request), held(length, M), T)
        if (stacked_slots > 0) & (request < SEARCHED_REQUESTS):
            link_to_leaders(plan.chains, batch, request, M, T)
