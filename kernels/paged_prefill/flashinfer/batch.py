"""Turns FlashInfer's index arrays into the planner's, on the device.

In graph mode nobody has checked their values. Whatever they are, the result is a batch that the planner can take.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paged_prefill.geometry import Limits
from paged_prefill.launch import Launcher, entry_point

BLOCK = tl.constexpr(1024)


class Batch(NamedTuple):
    """The positional arguments of `PagedAttention.plan`."""

    cu_seqlens_q: Tensor
    seq_lens: Tensor
    block_table: Tensor


@triton.jit
def _clamp(value: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, lowest), highest)


@triton.jit
def _share_of(indptr: tl.tensor, request: tl.tensor, listed: tl.tensor) -> tl.tuple:
    first = _clamp(tl.load(indptr + request), 0, listed)
    return first, _clamp(tl.load(indptr + request + 1), first, listed) - first


@entry_point(triton.jit, "indptr", "indices")
def _find_highest_pages(indptr: tl.tensor, indices: tl.tensor, listed: tl.int32, highest: tl.tensor) -> None:
    """Pages compare as unsigned, so a request with a negative one reports that."""
    request = tl.program_id(0)
    first, count = _share_of(indptr, request, listed)
    found = tl.zeros([BLOCK], tl.uint32)
    for start in range(0, count, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        found = tl.maximum(found, tl.load(indices + first + columns, columns < count, 0).to(tl.uint32, bitcast=True))
    tl.store(highest + request, tl.max(found).to(tl.int32, bitcast=True))


@triton.jit
def _restate_rows(qo_indptr: tl.tensor, cu_seqlens: tl.tensor, requests: tl.tensor, most_rows: tl.tensor) -> None:
    """Requests whose rows overlapped would overflow the plan's tables."""
    total = tl.zeros([], tl.int64)
    tl.store(cu_seqlens, 0)
    for start in range(0, requests, BLOCK):
        ours = start + tl.arange(0, BLOCK)
        starts = tl.load(qo_indptr + ours, ours < requests, 0).to(tl.int64)
        rows = tl.maximum(tl.load(qo_indptr + ours + 1, ours < requests, 0) - starts, 0)
        tl.store(cu_seqlens + ours + 1, tl.minimum(total + tl.cumsum(rows), most_rows), ours < requests)
        total += tl.sum(rows)


@entry_point(triton.jit, "qo_indptr", "indptr", "indices", "last_page_lens")
def _tabulate(
    qo_indptr: tl.tensor, indptr: tl.tensor, indices: tl.tensor, last_page_lens: tl.tensor, listed: tl.int32,
    page_size: tl.int32, cu_seqlens: tl.tensor, seq_lens: tl.tensor, table: tl.tensor, width: tl.int32,
    requests: tl.int32, most_rows: tl.int32, longest: tl.int32,
) -> None:  # fmt: skip
    """One program for each request, and one more. Without `indices`, `indptr` counts rows."""
    request = tl.program_id(0)
    if request == requests:
        _restate_rows(qo_indptr, cu_seqlens, requests, most_rows)
    else:
        first, count = _share_of(indptr, request, listed)
        if indices is None:
            tl.store(table + request, first)
            length = count
        else:
            count = tl.minimum(count, width)
            for start in range(0, count, BLOCK):
                columns = start + tl.arange(0, BLOCK)
                pages = tl.load(indices + first + columns, columns < count)
                tl.store(table + request.to(tl.int64) * width + columns, pages, columns < count)
            length = (count - 1) * page_size + _clamp(tl.load(last_page_lens + request), 0, page_size)
        tl.store(seq_lens + request, _clamp(length, 0, longest))


class Tabulator:
    """Launches those kernels, on `Arrays.tensors`."""

    def __init__(self) -> None:
        self._find_highest_pages, self._tabulate = Launcher(_find_highest_pages), Launcher(_tabulate)

    def highest_pages(self, arrays: dict[str, Tensor], requests: int) -> Tensor:
        indices = arrays["paged_kv_indices"]
        highest = indices.new_empty(requests)
        if requests:
            self._find_highest_pages(requests, arrays["paged_kv_indptr"], indices, indices.shape[0], highest)
        return highest

    def batch(
        self, arrays: dict[str, Tensor], requests: int, page_size: int | None, longest: int, limits: Limits
    ) -> Batch:
        """Requests are cut at `longest` keys. An instance serves either pages or rows."""
        qo_indptr = arrays["qo_indptr"]
        keys: tuple
        if page_size:
            indices, width = arrays["paged_kv_indices"], max(-(-longest // page_size), 1)
            keys = arrays["paged_kv_indptr"], indices, arrays["paged_kv_last_page_len"], indices.shape[0], page_size
        else:
            keys, width = (arrays["kv_indptr"], None, None, torch.iinfo(torch.int32).max, 0), 1
        new = qo_indptr.new_empty
        batch = Batch(new(requests + 1), new(requests), new(requests, width))
        self._tabulate(requests + 1, qo_indptr, *keys, *batch, width, requests, limits.tokens, longest)
        return batch
