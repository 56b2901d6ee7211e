"""FlashInfer's prefill API, served by `PagedAttention`."""

from paged_prefill.flashinfer import cascade, page, prefill
from paged_prefill.flashinfer.prefill import (
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
    block_sparse_indices_to_vector_sparse_offsets,
    merge_state,
    single_prefill_with_kv_cache,
    single_prefill_with_kv_cache_return_lse,
)

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "block_sparse_indices_to_vector_sparse_offsets",
    "cascade",
    "merge_state",
    "page",
    "prefill",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
]
