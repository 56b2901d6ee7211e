"""Cuts a batch into rounds and chunks that bound the scratch, and launches their kernels."""

import functools

import torch

from paged_prefill.launch import Launcher, processors_of
from paged_prefill.sparse.call import Call, Shape, chip_of
from paged_prefill.sparse.hopper import bands, stacked
from paged_prefill.sparse.hopper.blocks import describe_blocks
from paged_prefill.sparse.hopper.parts import Parts
from paged_prefill.sparse.inversion import invert
from paged_prefill.sparse.tables import (
    MOST_BAND_SLOTS,
    MOST_BINS,
    MOST_TOPK,
    Round,
    Stacking,
    choose_stacking,
    make_tables,
    size_tables,
)
from paged_prefill.tiling import WARPGROUP_ROWS

PART_BYTES = 256 << 20
"""For the sums of a chunk's parts. Its queries, a sixteenth of that at top 16, then stay in L2."""
ROUND_SLOTS = 1 << 19
"""The most picks that are inverted at once."""
MOST_KV_HEADS = ROUND_SLOTS // MOST_BAND_SLOTS


@functools.cache
def _prepare(shape: Shape) -> tuple[Stacking, Launcher, Launcher]:
    stacking = choose_stacking(shape, processors_of(shape.device), overlaps=True)
    return (
        stacking,
        Launcher(stacked.attend_stacked, stacking, shape, **stacked.LAUNCH_OPTIONS),
        Launcher(bands.attend_bands, stacking, shape, **bands.LAUNCH_OPTIONS),
    )


def obstacle(shape: Shape, pages: int) -> str | None:
    """What this path needs and the call lacks."""
    if chip_of(shape.device) != 90:
        return "an sm_90 GPU (H100 or H200)"
    if shape.group > WARPGROUP_ROWS:
        return f"at most {WARPGROUP_ROWS} heads of q for each KV head"
    if shape.topk > MOST_TOPK:
        return f"at most {MOST_TOPK} picks in topk_idx"
    if not 0 < pages * shape.kv_heads <= MOST_BINS or shape.kv_heads > MOST_KV_HEADS:
        return f"a kv_cache with at most {MOST_KV_HEADS} KV heads, and 1 to {MOST_BINS} pages times KV heads"
    return None


def _limits(shape: Shape, stacking: Stacking) -> tuple[int, int]:
    """The most pairs of a token and a KV head in a chunk, and the most bands in a round."""
    most_rows = PART_BYTES // (shape.topk * shape.group * shape.head_size * shape.dtype.itemsize)
    # A round is as long as one KV head's parts allow, since each block then has the most tokens.
    return most_rows, min(most_rows, ROUND_SLOTS // (shape.kv_heads * stacking.slots)) // stacking.band_tokens


def most_round_bytes(tokens: int, shape: Shape) -> int:
    stacking = _prepare(shape)[0]
    most_rows, most_bands = _limits(shape, stacking)
    round_tokens = min(-(-tokens // stacking.band_tokens), most_bands) * stacking.band_tokens
    _, sizes = size_tables(0, round_tokens, 1, MOST_BINS // shape.kv_heads, shape, stacking)
    row_bytes = shape.head_size * shape.dtype.itemsize + torch.int64.itemsize
    return min(most_rows, round_tokens * shape.kv_heads) * shape.topk * shape.group * row_bytes + 4 * sum(sizes)


def _run_round(call: Call, round: Round, sizes: list[int], parts: Parts, kernels: tuple) -> None:
    stacking, leave_parts, write_output = kernels
    tables = make_tables(sizes, call.shape.device)
    boxes = None if call.shape.quantised else describe_blocks(call.cache[0])
    invert(call, round, tables, stacking)
    for first_head in range(0, call.shape.kv_heads, round.chunk_heads):
        arguments = boxes, *call.cache, *call.query, call.scale, first_head, *round, tables, parts
        leave_parts(stacking.workers, *arguments)
        write_output(stacking.workers, *arguments, *call.output)


def attend_by_block(call: Call) -> None:
    shape, kernels = call.shape, _prepare(call.shape)
    stacking = kernels[0]
    most_rows, most_bands = _limits(shape, stacking)
    all_bands = -(-call.tokens // stacking.band_tokens)
    rounds = -(-all_bands // most_bands)
    round_tokens = -(-all_bands // rounds) * stacking.band_tokens
    fitting = range(1, min(most_rows // round_tokens, shape.kv_heads) + 1)
    chunk_heads = max(heads for heads in fitting if shape.kv_heads % heads == 0)
    rows = chunk_heads * round_tokens * shape.topk * shape.group
    parts = Parts(
        torch.empty(rows * shape.head_size, dtype=shape.dtype, device=shape.device),
        torch.empty(rows, dtype=torch.int64, device=shape.device),
    )
    for first in range(0, call.tokens, round_tokens):
        tokens = min(round_tokens, call.tokens - first)
        _run_round(call, *size_tables(first, tokens, chunk_heads, call.pages, shape, stacking), parts, kernels)
