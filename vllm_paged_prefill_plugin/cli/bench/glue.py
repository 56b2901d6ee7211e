"""The steps that follow a peer's attention: one launch each, so that no rival is held back by its glue."""

import triton
import triton.language as tl
from torch import Tensor

ROWS_PER_PROGRAM = 8
ELEMENTS_PER_PROGRAM = 2048
E4M3_MAX = tl.constexpr(448.0)


def merge(output: Tensor, first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor) -> None:
    """Combine FA3's results over two sets of keys: contiguous [tokens, heads, head size], with [heads, tokens] LSE."""
    tokens, heads, head_size = output.shape
    grid = (triton.cdiv(tokens * heads, ROWS_PER_PROGRAM),)
    _merge[grid](output, first, first_lse, second, second_lse, tokens, heads, head_size, ROWS_PER_PROGRAM)


@triton.jit(do_not_specialize=["tokens", "heads"])
def _merge(
    output: tl.tensor, first: tl.tensor, first_lse: tl.tensor, second: tl.tensor, second_lse: tl.tensor,
    tokens: tl.tensor, heads: tl.tensor, HEAD_SIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    live = rows < tokens * heads
    lse_offsets = rows % heads * tokens + rows // heads
    share = tl.sigmoid(tl.load(first_lse + lse_offsets, live) - tl.load(second_lse + lse_offsets, live))
    offsets = rows * HEAD_SIZE + tl.arange(0, HEAD_SIZE)
    merged = share * tl.load(first + offsets, live) + (1 - share) * tl.load(second + offsets, live)
    tl.store(output + offsets, merged, live)


def quantise(output: Tensor, source: Tensor, scale: Tensor) -> None:
    """`output = source / scale` in e4m3, saturating. Both are contiguous."""
    grid = (triton.cdiv(source.numel(), ELEMENTS_PER_PROGRAM),)
    _quantise[grid](output, source, scale, source.numel(), ELEMENTS_PER_PROGRAM)


@triton.jit
def _quantise(output: tl.tensor, source: tl.tensor, scale: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    scaled = tl.load(source + offsets, offsets < count).to(tl.float32) * (1 / tl.load(scale))
    tl.store(output + offsets, tl.clamp(scaled, -E4M3_MAX, E4M3_MAX), offsets < count)
