"""Joins the results of attention over two sets of keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paged_prefill.checks import check_device
from paged_prefill.core.precision import narrowed
from paged_prefill.core.softmax import NOTHING_SEEN, combine, normaliser
from paged_prefill.core.views import channels_of

ROWS = tl.constexpr(16)


@triton.jit
def _load_state(v: tl.tensor, s: tl.tensor, rows: tl.tensor, exists: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """A finished result is a partial one whose top is its LSE and whose total is 1, or 0 if it saw no key."""
    channels, in_head = channels_of(SIZE)
    lse = tl.load(s + rows, exists, -float("inf"))
    seen = lse != -float("inf")
    sums = tl.load(v + rows * SIZE + channels, seen & in_head, 0.0).to(tl.float32)
    return sums, tl.where(seen, lse, NOTHING_SEEN), seen.to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _merge_state(
    v_a: tl.tensor, s_a: tl.tensor, v_b: tl.tensor, s_b: tl.tensor, v: tl.tensor, s: tl.tensor, count: tl.int64,
    SIZE: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    exists = rows < count
    channels, in_head = channels_of(SIZE)
    sums, top, total = combine(_load_state(v_a, s_a, rows, exists, SIZE), _load_state(v_b, s_b, rows, exists, SIZE))
    tl.store(v + rows * SIZE + channels, narrowed(sums * normaliser(total), v.dtype.element_ty), exists & in_head)
    tl.store(s + rows, top + tl.log2(total), exists)


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """The output `[rows, heads, head size]` and the LSE `[rows, heads]` over both sets. Every LSE is in base 2."""
    check_device(v_a.device)
    if v_a.dim() != 3 or v_a.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise ValueError(f"v_a must have 3 axes of float16, bfloat16 or float32, not {list(v_a.shape)} {v_a.dtype}")
    if v_b.dtype != v_a.dtype:
        raise ValueError(f"v_b must be {v_a.dtype} like v_a, not {v_b.dtype}")
    for name, tensor, shape in ("s_a", s_a, v_a.shape[:2]), ("v_b", v_b, v_a.shape), ("s_b", s_b, v_a.shape[:2]):
        if tensor.shape != shape or tensor.device != v_a.device:
            raise ValueError(
                f"{name} must be {list(shape)} on {v_a.device}, not {list(tensor.shape)} on {tensor.device}"
            )
    v, s = v_a.new_empty(v_a.shape), v_a.new_empty(s_a.shape, dtype=torch.float32)
    states = (tensor.contiguous() for tensor in (v_a, s_a.float(), v_b, s_b.float()))
    _merge_state[(triton.cdiv(s.numel(), ROWS.value),)](*states, v, s, s.numel(), v.shape[2])
    return v, s
