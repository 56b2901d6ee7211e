"""Checks the values of a batch's index arrays, as far as the host has seen them."""

from typing import NamedTuple

import numpy as np

from paged_prefill.flashinfer.arrays import OFFSETS, PAGE_LIST, Arrays, check_each, counts_of, largest
from paged_prefill.geometry import LONGEST_CONTEXT, MOST_REQUESTS, MOST_TOKENS, Geometry

HIGHEST_PAGES = "highest pages"
"""Among the values, it stands for a list of pages that is on the device."""
PER_REQUEST = ("paged_kv_last_page_len", "prefix_len_ptr", *OFFSETS)


class Sizes(NamedTuple):
    """In graph mode the host may not know them. They are then None, or 0."""

    queries: np.ndarray | None
    lengths: np.ndarray | None
    rows: int
    longest: int
    extent: int
    """How many pages the cache must have, or without pages how many rows."""


def count_requests(arrays: Arrays) -> int:
    requests = arrays.tensors["qo_indptr"].shape[0] - 1
    if not 0 <= requests <= MOST_REQUESTS:
        raise ValueError(f"qo_indptr must have from 1 to {MOST_REQUESTS + 1} entries, not {requests + 1}")
    arrays.check_entries(requests + 1, "kv_indptr", "paged_kv_indptr")
    arrays.check_entries(requests, *PER_REQUEST)
    return requests


def measure(arrays: Arrays, page_size: int | None) -> Sizes:
    values, queries, rows = arrays.values, None, 0
    if (qo_indptr := values.get("qo_indptr")) is not None:
        queries, rows = counts_of("qo_indptr", qo_indptr), qo_indptr.item(-1)
        if qo_indptr.item(0) or rows > MOST_TOKENS:
            raise ValueError(f"qo_indptr must go from 0 to at most {MOST_TOKENS}, not from {qo_indptr[0]} to {rows}")
    lengths, extent = _measure_pages(arrays, page_size) if page_size else _measure_rows(values.get("kv_indptr"))
    longest = 0 if lengths is None else largest(lengths)
    if longest > LONGEST_CONTEXT:
        raise ValueError(
            f"{'paged_' * bool(page_size)}kv_indptr must give a request at most {LONGEST_CONTEXT} keys, not {longest}"
        )
    kv_indptr = values.get("kv_indptr")
    _check_restatements(
        values, seq_lens=lengths, seq_lens_q=queries, v_indptr=kv_indptr, kv_indptr_cpu=kv_indptr,
        o_indptr=qo_indptr, qo_indptr_cpu=qo_indptr,
    )  # fmt: skip
    return Sizes(queries, lengths, rows, longest, extent)


def check_extent(geometry: Geometry, needed: int, extent: int) -> None:
    if needed > extent:
        if geometry.page_size:
            raise ValueError(f"paged_kv_indices has page {needed - 1}, but paged_kv_cache has {extent} pages")
        raise ValueError(f"kv_indptr ends at {needed}, but k and v have {extent} tokens")


def _measure_rows(indptr: np.ndarray | None) -> tuple[np.ndarray | None, int]:
    return (None, 0) if indptr is None else (counts_of("kv_indptr", indptr), indptr.item(-1))


def _measure_pages(arrays: Arrays, page_size: int) -> tuple[np.ndarray | None, int]:
    values, counts, extent = arrays.values, None, 0
    if (indptr := values.get("paged_kv_indptr")) is not None:
        counts, first, end = counts_of("paged_kv_indptr", indptr), indptr.item(0), indptr.item(-1)
        if end > (listed := arrays.tensors[PAGE_LIST].shape[0]):
            raise ValueError(f"{PAGE_LIST} must have the {end} entries of paged_kv_indptr, not {listed}")
        pages = values[PAGE_LIST][first:end] if PAGE_LIST in values else values.get(HIGHEST_PAGES)
        if pages is not None and end > first:
            extent = largest(pages.view(np.uint32)) + 1  # One pass finds a negative page too.
            if extent > 1 << 31:
                raise ValueError(f"{PAGE_LIST} must hold no negative page, but has {pages.min()}")
    if (last := values.get("paged_kv_last_page_len")) is None:
        return None, extent
    overfull_or_empty = (last > page_size) | (last < (0 if counts is None else np.sign(counts)))
    check_each("paged_kv_last_page_len", f"be from 1 to page_size ({page_size})", overfull_or_empty)
    if counts is None:
        return None, extent
    return np.maximum(counts.astype(np.int64) * page_size + (last - page_size), 0), extent


def _check_restatements(values: dict[str, np.ndarray], **implied: np.ndarray | None) -> None:
    for name, expected in implied.items():
        if name in values and expected is not None and not np.array_equal(values[name], expected):
            raise ValueError(f"{name} must be {expected}, as the other arguments imply, not {values[name]}")
