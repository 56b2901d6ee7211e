"""Checks the arguments of `plan` and `run` against what their instance was made for."""

import math
from typing import NamedTuple

import torch

from paged_prefill.cache import KVCache
from paged_prefill.checks import check_indices, check_vector, check_view
from paged_prefill.geometry import Geometry, Limits
from paged_prefill.mask import PATTERNS, BitPattern, ItemPattern, Mask

FLOAT32 = (torch.float32,)


class Checks(NamedTuple):
    geometry: Geometry
    limits: Limits
    mask: Mask
    device: torch.device

    def batch(self, cu_seqlens_q: torch.Tensor, seq_lens: torch.Tensor, block_table: torch.Tensor) -> int:
        """Returns the number of requests."""
        check_indices("cu_seqlens_q", cu_seqlens_q, 1, torch.int32, self.device)
        check_indices("seq_lens", seq_lens, 1, torch.int32, self.device)
        check_indices("block_table", block_table, 2, torch.int32, self.device)
        requests = seq_lens.shape[0]
        if requests > self.limits.requests:
            raise ValueError(f"the batch has {requests} requests, but limits.requests is {self.limits.requests}")
        if cu_seqlens_q.shape[0] != requests + 1 or block_table.shape[0] != requests:
            raise ValueError(
                f"seq_lens has {requests} requests, so cu_seqlens_q needs {requests + 1} entries and block_table "
                f"{requests} rows, not {cu_seqlens_q.shape[0]} and {block_table.shape[0]}"
            )
        if self.geometry.page_size is None and block_table.shape[1] != 1:
            raise ValueError(f"without pages, block_table must have one column, not {block_table.shape[1]}")
        return requests

    def rules(
        self, requests: int, causal: bool | torch.Tensor, spans: torch.Tensor | None, prefix_lens: torch.Tensor | None
    ) -> None:
        if isinstance(causal, torch.Tensor):
            check_vector("causal", causal, requests, (torch.bool,), self.device)
        elif not isinstance(causal, bool):
            raise ValueError(f"causal must be a bool or a tensor of them, not {causal!r}")
        if spans is not None:
            if not self.mask.spans:
                raise ValueError("spans needs mask.spans")
            check_indices("spans", spans, 3, torch.int32, self.device)
            if spans.shape[::2] != (requests, 2) or not spans.is_contiguous():
                raise ValueError(f"spans must be contiguous, of shape [{requests}, n, 2], not {list(spans.shape)}")
        if (prefix_lens is not None) != self.mask.open_prefix:
            raise ValueError("prefix_lens and mask.open_prefix each need the other")
        if prefix_lens is not None:
            check_vector("prefix_lens", prefix_lens, requests, (torch.int32,), self.device)

    def pattern(self, requests: int, pattern: BitPattern | ItemPattern | None) -> None:
        if not isinstance(pattern, expected := PATTERNS[self.mask.pattern]):
            raise ValueError(
                f"with mask.pattern {self.mask.pattern!r}, pattern must be {expected.__name__}, "
                f"not {type(pattern).__name__}"
            )
        if isinstance(pattern, BitPattern):
            check_indices("pattern.bits", pattern.bits, 1, torch.uint8, self.device)
            check_vector("pattern.starts", pattern.starts, requests, (torch.int64,), self.device)
            if (pattern.bits.data_ptr() | pattern.bits.shape[0]) % 4:
                raise ValueError("pattern.bits must have an address and a length that are multiples of 4")
        elif pattern:
            check_vector("pattern.prefix_lens", pattern.prefix_lens, requests, (torch.int32,), self.device)
            check_indices("pattern.places", pattern.places, 2, torch.int32, self.device)
            if pattern.places.shape[0] != requests:
                raise ValueError(f"pattern.places must have {requests} rows, not {pattern.places.shape[0]}")

    def tensors(
        self, query: torch.Tensor, cache: KVCache, output: torch.Tensor, lse: torch.Tensor | None,
        output_scale: torch.Tensor | None,
    ) -> None:  # fmt: skip
        geometry, device = self.geometry, self.device
        output_dtype = geometry.dtype
        if output_scale is not None:
            check_vector("output_scale", output_scale, 1, FLOAT32, device)
            output_dtype = torch.float8_e4m3fn
        if output.dtype != output_dtype and torch.float8_e4m3fn in (output.dtype, output_dtype):
            raise ValueError("output_scale and an output in torch.float8_e4m3fn each need the other")
        check_view("query", query, (geometry.query_heads, geometry.head_size), geometry.dtype, device)
        check_view("output", output, (geometry.query_heads, geometry.value_size), output_dtype, device)
        sizes = geometry.head_size, geometry.value_size
        cache.check(geometry.kv_heads, geometry.page_size, sizes, geometry.cache_dtype, device)
        tokens = query.shape[0]
        if tokens > self.limits.tokens:
            raise ValueError(f"query has {tokens} tokens, but limits.tokens is {self.limits.tokens}")
        if output.shape[0] != tokens:
            raise ValueError(f"output has {output.shape[0]} tokens, but query has {tokens}")
        if lse is not None:
            check_indices("lse", lse, 2, torch.float32, device)
            if lse.shape != query.shape[:2] or not lse.is_contiguous():
                raise ValueError(f"lse must be contiguous, of shape {list(query.shape[:2])}, not {list(lse.shape)}")

    def scoring(
        self, scale: float, soft_cap: float | None, slopes: torch.Tensor | None, sinks: torch.Tensor | None
    ) -> None:
        if not 0 < scale < math.inf:
            raise ValueError(f"scale must be positive and finite, not {scale}")
        if soft_cap is not None and not 0 < soft_cap < math.inf:
            raise ValueError(f"soft_cap must be positive and finite, or None, not {soft_cap}")
        if slopes is not None:
            check_vector("alibi_slopes", slopes, self.geometry.query_heads, FLOAT32, self.device)
            if self.mask.shard:
                raise ValueError("alibi_slopes cannot be combined with mask.shard")
        if sinks is not None:
            check_vector("sinks", sinks, self.geometry.query_heads, (torch.float32, self.geometry.dtype), self.device)
