"""Paged attention that plans a step once on the device and reads the KV cache in place."""

from paged_prefill.attention import PagedAttention
from paged_prefill.cache import KVCache
from paged_prefill.geometry import HEAD_SIZES, Geometry, Limits
from paged_prefill.mask import BitPattern, ItemPattern, Mask, Shard
from paged_prefill.scoring import Rope, SkipSoftmax
from paged_prefill.sparse.attention import block_sparse_attention
from paged_prefill.tiling import Tuning
from paged_prefill.write import write_cache

__all__ = [
    "HEAD_SIZES",
    "BitPattern",
    "Geometry",
    "ItemPattern",
    "KVCache",
    "Limits",
    "Mask",
    "PagedAttention",
    "Rope",
    "Shard",
    "SkipSoftmax",
    "Tuning",
    "block_sparse_attention",
    "write_cache",
]
