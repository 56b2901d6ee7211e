"""Turns FlashInfer's index arrays into the planner's, on the device.

In graph mode nobody has checked their values. Whatever they are, the result is a batch that the planner can take.
"""

import functools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from paged_prefill.flashinfer.arrays import PAGE_LIST
from paged_prefill.flashinfer.sizes import HIGHEST_PAGES
from paged_prefill.geometry import MOST_REQUESTS
from paged_prefill.launch import Launcher, entry_point

BLOCK = tl.constexpr(1024)
ANY_ROW = torch.iinfo(torch.int32).max
ARRAYS = ("qo_indptr", "indptr", "indices", "last_page_lens")
REPORTED = ("qo_indptr", "paged_kv_indptr", "paged_kv_last_page_len", HIGHEST_PAGES)


class Batch(NamedTuple):
    """The positional arguments of `PagedAttention.plan`."""

    cu_seqlens_q: Tensor
    seq_lens: Tensor
    block_table: Tensor


@triton.jit
def _clamp(value: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, lowest), highest)


@triton.jit
def _store_if_wanted(array: tl.tensor, places: tl.tensor, values: tl.tensor, exists: tl.tensor = None) -> None:
    if array is not None:
        tl.store(array + places, values, exists)


@triton.jit
def _share_of(indptr: tl.tensor, request: tl.tensor, listed: tl.tensor) -> tl.tuple:
    first = _clamp(tl.load(indptr + request), 0, listed)
    return first, _clamp(tl.load(indptr + request + 1), first, listed) - first


@entry_point(triton.jit, *ARRAYS)
def _report(
    qo_indptr: tl.tensor, indptr: tl.tensor, indices: tl.tensor, last_page_lens: tl.tensor, listed: tl.int32,
    requests: tl.int32, report: tl.tensor, stride: tl.int32,
) -> None:  # fmt: skip
    """Fills the rows that `REPORTED` names. Pages compare as unsigned, so a negative one is the highest."""
    request = tl.program_id(0)
    tl.store(report + request, tl.load(qo_indptr + request))
    tl.store(report + stride + request, tl.load(indptr + request))
    if request < requests:
        first, count = _share_of(indptr, request, listed)
        highest = tl.zeros([BLOCK], tl.uint32)
        for start in range(0, count, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            pages = tl.load(indices + first + columns, columns < count, 0)
            highest = tl.maximum(highest, pages.to(tl.uint32, bitcast=True))
        tl.store(report + 2 * stride + request, tl.load(last_page_lens + request))
        tl.store(report + 3 * stride + request, tl.max(highest).to(tl.int32, bitcast=True))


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


@entry_point(triton.jit, *ARRAYS, *(f"{name}_copy" for name in ARRAYS))
def _tabulate(
    qo_indptr: tl.tensor, indptr: tl.tensor, indices: tl.tensor, last_page_lens: tl.tensor, listed: tl.int32,
    page_size: tl.int32, cu_seqlens: tl.tensor, seq_lens: tl.tensor, table: tl.tensor, width: tl.int32,
    requests: tl.int32, most_rows: tl.int32, longest: tl.int32,
    qo_indptr_copy: tl.tensor, indptr_copy: tl.tensor, indices_copy: tl.tensor, last_page_lens_copy: tl.tensor,
) -> None:  # fmt: skip
    """One program for each request, and one more. Without `indices`, `indptr` counts rows."""
    request = tl.program_id(0)
    _store_if_wanted(qo_indptr_copy, request, tl.load(qo_indptr + request))
    _store_if_wanted(indptr_copy, request, tl.load(indptr + request))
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
                _store_if_wanted(indices_copy, first + columns, pages, columns < count)
            last = tl.load(last_page_lens + request)
            _store_if_wanted(last_page_lens_copy, request, last)
            length = (count - 1) * page_size + _clamp(last, 0, page_size)
        tl.store(seq_lens + request, _clamp(length, 0, longest))


class Tabulator:
    """Launches those kernels for one wrapper, on `Arrays.tensors`. It fills graph mode's `buffers` on the way."""

    def __init__(self, device: torch.device, buffers: Collection[Tensor]) -> None:
        copies = [*buffers, *[None] * (len(ARRAYS) - len(buffers))]
        self._report, self._tabulate = Launcher(_report), Launcher(_tabulate, *copies)
        self._device = device
        self._batch: Batch | None = None

    @functools.cached_property
    def _inbox(self) -> tuple[Tensor, np.ndarray]:
        """The kernel writes straight to the host, which is quicker than a copy."""
        inbox = torch.empty(len(REPORTED), MOST_REQUESTS + 1, dtype=torch.int32, pin_memory=self._device.type == "cuda")
        return inbox, inbox.numpy()

    def report(self, arrays: dict[str, Tensor], requests: int) -> dict[str, np.ndarray]:
        """What the checks need of a paged batch, good until the next report. It synchronises."""
        inbox, rows = self._inbox
        self._report(requests + 1, arrays["qo_indptr"], *_page_arguments(arrays), requests, inbox, rows.shape[1])
        if self._device.type == "cuda":
            torch.accelerator.current_stream().synchronize()
        return {name: rows[row, : requests + name.endswith("indptr")] for row, name in enumerate(REPORTED)}

    def batch(
        self, arrays: dict[str, Tensor], requests: int, page_size: int | None, longest: int, most_rows: int
    ) -> Batch:
        """Requests are cut at `longest` keys. Only the planner reads the result, so the next batch may overwrite it."""
        qo_indptr, batch = arrays["qo_indptr"], self._batch
        keys = _page_arguments(arrays) if page_size else (arrays["kv_indptr"], None, None, ANY_ROW)
        width = -(-longest // page_size) if page_size and longest else 1
        if batch is None or batch.block_table.shape != (requests, width):
            new = qo_indptr.new_empty
            batch = self._batch = Batch(new(requests + 1), new(requests), new(requests, width))
        self._tabulate(requests + 1, qo_indptr, *keys, page_size or 0, *batch, width, requests, most_rows, longest)
        return batch


def _page_arguments(arrays: dict[str, Tensor]) -> tuple:
    indices = arrays[PAGE_LIST]
    return arrays["paged_kv_indptr"], indices, arrays["paged_kv_last_page_len"], indices.shape[0]
