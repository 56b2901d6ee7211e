"""Turns FlashInfer's index arrays into the planner's, and checks their values with one synchronisation."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from paged_prefill.checks import check_indices
from paged_prefill.geometry import Limits
from paged_prefill.launch import Launcher, entry_point

PAGES_AT_ONCE = tl.constexpr(1024)
FIRST_TABLE_ENTRIES = 1 << 16

Arrays = dict[str, Tensor]
"""Index arrays, by the name of their argument."""


class Batch(NamedTuple):
    cu_seqlens_q: Tensor
    seq_lens: Tensor
    block_table: Tensor
    rows: int
    longest: int
    extent: int
    """How many pages the cache must have, or without pages how many rows."""

    def limits(self) -> Limits:
        return Limits(max(self.seq_lens.shape[0], 1), max(self.rows, 1), max(self.longest, 1))


def on_device(device: torch.device, non_blocking: bool, **arrays: Tensor) -> Arrays:
    for name, array in arrays.items():
        check_indices(name, array, 1, torch.int32, array.device if array.is_cpu else device)
    return {name: array.to(device, non_blocking=non_blocking) for name, array in arrays.items()}


def restatements(device: torch.device, **arrays: Tensor | None) -> Arrays:
    """Those given of the optional arguments that only repeat what the others say."""
    return {name: array.to(device, torch.int32).flatten() for name, array in arrays.items() if array is not None}


def to_host(arrays: Arrays) -> dict[str, np.ndarray]:
    joined = torch.cat(list(arrays.values())).cpu().numpy().astype(np.int64)
    bounds = pairwise(accumulate((array.shape[0] for array in arrays.values()), initial=0))
    return {name: joined[start:end] for name, (start, end) in zip(arrays, bounds, strict=True)}


def check_entries(name: str, array: Tensor, entries: int) -> None:
    if array.shape[0] != entries:
        raise ValueError(f"{name} must have {entries} entries for this batch, not {array.shape[0]}")


def check_each(name: str, expectation: str, wrong: np.ndarray) -> None:
    if wrong.any():
        raise ValueError(f"{name} must {expectation}, which fails at request {wrong.argmax()}")


def counts_of(name: str, indptr: np.ndarray) -> np.ndarray:
    if indptr[0] < 0:
        raise ValueError(f"{name} must not be negative, but starts at {indptr[0]}")
    counts = indptr[1:] - indptr[:-1]
    check_each(name, "never decrease", counts < 0)
    return counts


def _count_requests(qo_indptr: Tensor) -> int:
    if not qo_indptr.shape[0]:
        raise ValueError("qo_indptr must have one entry more than there are requests, but is empty")
    return qo_indptr.shape[0] - 1


def _query_lengths(qo_indptr: np.ndarray) -> np.ndarray:
    if qo_indptr[0]:
        raise ValueError(f"qo_indptr must start at 0, not at {qo_indptr[0]}")
    return counts_of("qo_indptr", qo_indptr)


def _check_restatements(host: dict[str, np.ndarray], **implied: np.ndarray) -> None:
    for name, values in implied.items():
        if name in host and not np.array_equal(host[name], values):
            raise ValueError(f"{name} must be {values}, as the other arguments imply, not {host[name]}")


def ragged_batch(arrays: Arrays, restated: Arrays) -> Batch:
    qo_indptr, kv_indptr = arrays.values()
    check_entries("kv_indptr", kv_indptr, _count_requests(qo_indptr) + 1)
    host = to_host(arrays | restated)
    rows, keys = host["qo_indptr"], host["kv_indptr"]
    lengths = counts_of("kv_indptr", keys)
    _check_restatements(
        host, seq_lens=lengths, seq_lens_q=_query_lengths(rows),
        v_indptr=keys, o_indptr=rows, kv_indptr_cpu=keys, qo_indptr_cpu=rows,
    )  # fmt: skip
    longest = int(lengths.max(initial=0))
    return Batch(qo_indptr, kv_indptr.diff(), kv_indptr[:-1, None], int(rows[-1]), longest, int(keys[-1]))


@entry_point(triton.jit, "indptr", "indices", "last_page_lens", "table", "summary")
def _tabulate(
    indptr: tl.tensor, indices: tl.tensor, last_page_lens: tl.tensor, listed: tl.int32, page_size: tl.int32,
    table: tl.tensor, width: tl.int32, summary: tl.tensor, requests: tl.int32,
) -> None:  # fmt: skip
    """`summary` is [3, requests]: lengths, lowest pages and highest pages. Any `indptr` keeps it within bounds."""
    request = tl.program_id(0)
    first = tl.minimum(tl.maximum(tl.load(indptr + request), 0), listed)
    count = tl.minimum(tl.maximum(tl.load(indptr + request + 1), first), listed) - first
    lowest, highest = tl.zeros([PAGES_AT_ONCE], tl.int32), tl.full([PAGES_AT_ONCE], -1, tl.int32)
    for start in range(0, count, PAGES_AT_ONCE):
        columns = start + tl.arange(0, PAGES_AT_ONCE)
        pages = tl.load(indices + first + columns, columns < count, 0)
        tl.store(table + request.to(tl.int64) * width + columns, pages, columns < tl.minimum(count, width))
        lowest, highest = tl.minimum(lowest, pages), tl.maximum(highest, pages)
    length = (count - 1) * page_size + tl.load(last_page_lens + request)
    tl.store(summary + request, tl.where(count > 0, length, 0))
    tl.store(summary + requests + request, tl.min(lowest))
    tl.store(summary + 2 * requests + request, tl.max(highest))


class PageTable:
    """Only the planner reads the table, so a batch that is refused leaves the last plan whole."""

    def __init__(self, device: torch.device) -> None:
        self._entries = torch.empty(FIRST_TABLE_ENTRIES, dtype=torch.int32, device=device)
        self._tabulate = Launcher(_tabulate)

    def batch(self, arrays: Arrays, restated: Arrays, page_size: int) -> Batch:
        qo_indptr, indptr, indices, last_page_lens = arrays.values()
        requests, listed = _count_requests(qo_indptr), indices.shape[0]
        check_entries("paged_kv_indptr", indptr, requests + 1)
        check_entries("paged_kv_last_page_len", last_page_lens, requests)
        summary = indptr.new_empty(3 * requests)

        def fill() -> Tensor:
            width = self._entries.shape[0] // max(requests, 1)
            if requests:
                sources = indptr, indices, last_page_lens, listed, page_size
                self._tabulate(requests, *sources, self._entries, width, summary, requests)
            return self._entries.as_strided((requests, width), (width, 1))

        table = fill()
        host = to_host({"rows": qo_indptr, "pages": indptr, "last": last_page_lens, "summary": summary} | restated)
        pages, last, (_, lowest, highest) = host["pages"], host["last"], host["summary"].reshape(3, requests)
        counts = counts_of("paged_kv_indptr", pages)
        if pages[-1] > listed:
            raise ValueError(f"paged_kv_indices must have the {pages[-1]} entries of paged_kv_indptr, not {listed}")
        check_each("paged_kv_indices", "hold no negative page", lowest < 0)
        overfull_or_empty = (last > page_size) | (last < np.minimum(counts, 1))
        check_each("paged_kv_last_page_len", f"be from 1 to page_size ({page_size})", overfull_or_empty)
        lengths = np.where(counts, (counts - 1) * page_size + last, 0)
        _check_restatements(host, seq_lens=lengths, seq_lens_q=_query_lengths(host["rows"]))

        widest = int(counts.max(initial=0))
        if widest > table.shape[1]:
            self._entries = self._entries.new_empty(triton.next_power_of_2(requests * widest))
            table = fill()
        sizes = int(host["rows"][-1]), int(lengths.max(initial=0)), int(highest.max(initial=-1)) + 1
        return Batch(qo_indptr, summary[:requests], table, *sizes)
