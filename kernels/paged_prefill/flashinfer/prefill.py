"""The entry points, under the name of FlashInfer's module."""

from paged_prefill.flashinfer.cascade import merge_state
from paged_prefill.flashinfer.page import block_sparse_indices_to_vector_sparse_offsets
from paged_prefill.flashinfer.paged import BatchPrefillWithPagedKVCacheWrapper
from paged_prefill.flashinfer.ragged import BatchPrefillWithRaggedKVCacheWrapper
from paged_prefill.flashinfer.single import single_prefill_with_kv_cache, single_prefill_with_kv_cache_return_lse

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "block_sparse_indices_to_vector_sparse_offsets",
    "merge_state",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
]
