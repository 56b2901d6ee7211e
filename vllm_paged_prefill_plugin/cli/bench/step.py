"""A case as the engine would schedule it: lengths, pages and who sees what, before any data exists."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from paged_prefill import Geometry, Mask, Shard, reference

from .cases import SPARSE_BLOCK, Case
from .results import H100, Peaks

CACHE_DTYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2, "int8": torch.int8}
ROWS_AT_ONCE = 512


def geometry_of(case: Case, page_size: int, dtype: torch.dtype = torch.bfloat16) -> Geometry:
    """Raises ValueError if the kernels or the engine cannot serve the case with such pages."""
    page_size = SPARSE_BLOCK if case.top_k else case.page_size or page_size
    paging = None if case.kind == "encoder" else page_size
    cache_dtype = CACHE_DTYPES[case.cache] if case.cache else dtype
    geometry = Geometry(*case.heads, paging, dtype, case.value_size or 0, cache_dtype)
    if case.chunk and case.chunk % page_size:
        raise ValueError(f"chunk ({case.chunk}) must be a multiple of the page size ({page_size})")
    return geometry


class Step:
    """The requests of `case` on shuffled pages. An encoder's keys lie in order, as if on pages of one token."""

    def __init__(self, case: Case, page_size: int, device: torch.device | str, dtype: torch.dtype) -> None:
        self.case, self.dtype = case, dtype
        self.device = torch.empty(0, device=device).device  # with its index
        self.geometry = geometry_of(case, page_size, dtype)
        self.page_size = self.geometry.page_size or 1
        self.query_heads, self.kv_heads, self.head_size = case.heads
        self.value_size = case.value_size or self.head_size
        self.cache_dtype = CACHE_DTYPES[case.cache] if case.cache else dtype
        self.output_dtype = torch.float8_e4m3fn if case.fp8_output else dtype
        self.mask = Mask(
            window=case.window,
            spans=bool(case.spans),
            window_limits_spans=case.window_limits_spans,
            open_prefix=case.open_prefix is not None,
            shard=Shard(*case.shard) if case.shard else None,
        )

        self.query_lens, self.kv_lens, table = np.array(case.query_lens), np.array(case.kv_lens), self._page_ids()
        if case.chunk:
            self.query_lens, self.kv_lens, table = map(np.array, zip(*self._chunks(table, case.chunk), strict=True))
        self.starts = np.concatenate([[0], self.query_lens.cumsum()])
        self.requests, self.tokens = len(self.kv_lens), int(self.starts[-1])
        self.max_query_len, self.max_kv_len = int(self.query_lens.max()), int(self.kv_lens.max())
        self.causal = np.full(self.requests, case.kind == "causal")
        self.causal[::2] |= case.kind == "per-request"

        self.visible_pairs, seen = self._survey(table.shape[1])
        self.pages = self._renumber(table, used=seen.sum(axis=2) > 0)
        self.distinct_keys = self._count_distinct(seen)

        self.cu_seqlens_q = self.to_device(self.starts)
        self.seq_lens = self.to_device(self.kv_lens)
        self.block_table = self.to_device(self.pages)
        self.spans = self.to_device(np.tile(case.spans, (self.requests, 1, 1))) if case.spans else None
        self.prefix_lens = self.to_device(np.full(self.requests, case.open_prefix)) if self.mask.open_prefix else None

    def to_device(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def causality(self, dtype: torch.dtype) -> bool | Tensor:
        """One answer for the batch, or a tensor of `dtype` if each request has its own."""
        return self.to_device(self.causal).to(dtype) if self.case.kind == "per-request" else bool(self.causal[0])

    def held(self, length: int) -> int:
        """How many of the first `length` keys are in this rank's cache."""
        return int(reference.held_keys(length, self.mask.shard, self.device).sum())

    def visibility(self, request: int, positions: Tensor) -> Tensor:
        """[rows, held keys]: what the request's queries at `positions` see."""
        length, causal = int(self.kv_lens[request]), bool(self.causal[request])
        visible = reference.visibility(
            positions, length, self.mask, causal, self.case.spans, self.case.open_prefix or 0
        )
        return visible[:, reference.held_keys(length, self.mask.shard, self.device)]

    def floor_us(self, peaks: Peaks = H100) -> float:
        """The time for one layer's 16-bit arithmetic, or to move each needed byte once if that is longer."""
        channels = self.head_size + self.value_size
        flops = 2.0 * self.visible_pairs * self.query_heads * channels
        scale_bytes = 2 * torch.float32.itemsize if self.case.scales == "token" else 0
        key_bytes = channels * self.cache_dtype.itemsize + scale_bytes
        row_bytes = self.head_size * self.dtype.itemsize + self.value_size * self.output_dtype.itemsize
        moved = self.distinct_keys * self.kv_heads * key_bytes + self.tokens * self.query_heads * row_bytes
        return max(flops / peaks.tflops, moved / peaks.terabytes_per_s) / 1e6

    def _page_ids(self) -> np.ndarray:
        """A table whose entries are equal just where requests share a page."""
        width = max(1, -(-self.held(max(self.case.kv_lens)) // self.page_size))
        table = np.arange(len(self.case.kv_lens) * width).reshape(-1, width)
        # In order of first member, so that a group copies from a row which earlier groups have already settled.
        for first, count, tokens in sorted(self.case.shared):
            table[first : first + count, : tokens // self.page_size] = table[first, : tokens // self.page_size]
        return table

    def _chunks(self, table: np.ndarray, chunk: int) -> Iterator[tuple[int, int, np.ndarray]]:
        """vLLM's virtual requests: the new tokens, keys and pages of each chunk that has a query."""
        for new, length, pages in zip(self.case.query_lens, self.case.kv_lens, table, strict=True):
            for start in range((length - new) // chunk * chunk, length, chunk):
                end = min(start + chunk, length)
                columns = np.arange(start, start + chunk, self.page_size) // self.page_size
                yield end - max(start, length - new), end - start, pages.take(columns, mode="clip")

    def _survey(self, width: int) -> tuple[int, np.ndarray]:
        """The number of visible pairs, and whether any query sees each key: [requests, pages, page size]."""
        shapes = np.stack([self.query_lens, self.kv_lens, self.causal], axis=1)
        pairs, seen = 0, np.zeros((self.requests, width * self.page_size), dtype=bool)
        for shape in np.unique(shapes, axis=0):
            alike = np.flatnonzero((shapes == shape).all(axis=1))
            new, length, _ = shape.tolist()
            for positions in torch.arange(length - new, length, device=self.device).split(ROWS_AT_ONCE):
                visible = self.visibility(alike[0], positions)
                pairs += len(alike) * int(visible.sum())
                seen[alike, : visible.shape[1]] |= visible.any(dim=0).cpu().numpy()
        return pairs, seen.reshape(self.requests, width, self.page_size)

    def _count_distinct(self, seen: np.ndarray) -> float:
        """How many slots of the cache a KV head must read."""
        slots = np.zeros((self.pages.max() + 1, self.page_size), dtype=bool)
        for pages, keys in zip(self.pages, seen, strict=True):
            slots[pages] |= keys
        return int(slots.sum())

    def _renumber(self, table: np.ndarray, used: np.ndarray) -> np.ndarray:
        """Number the used pages from 1. The others, expired ones too, become vLLM's null page, 0."""
        distinct, ranks = np.unique(table[used], return_inverse=True)
        if self.case.kind != "encoder":
            ranks = np.random.default_rng(0).permutation(len(distinct))[ranks]
        pages = np.zeros_like(table)
        pages[used] = 1 + ranks
        return pages
