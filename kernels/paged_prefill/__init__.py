"""Paged attention that plans a step once on the device and reads the KV cache in place."""

from paged_prefill.attention import PagedAttention
from paged_prefill.cache import KVCache
from paged_prefill.geometry import HEAD_SIZES, Geometry, Limits
from paged_prefill.mask import Mask, Shard
from paged_prefill.tiling import Tuning
from paged_prefill.write import write_cache

__all__ = ["HEAD_SIZES", "Geometry", "KVCache", "Limits", "Mask", "PagedAttention", "Shard", "Tuning", "write_cache"]
