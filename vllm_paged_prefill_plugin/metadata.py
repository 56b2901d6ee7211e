"""What a builder hands to its layers each step."""

from dataclasses import dataclass

import torch
from vllm.v1.attention.backend import AttentionMetadata

from paged_prefill import PagedAttention, SkipSoftmax
from vllm_paged_prefill_plugin.context_parallel import ContextParallel


@dataclass  # Neither frozen nor slotted: vLLM's wrappers subclass it and attach attributes.
class PagedPrefillMetadata(AttentionMetadata):
    attention_by_layer: dict[str, PagedAttention | ContextParallel]
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    causal: bool | torch.Tensor
    spans: torch.Tensor | None
    prefix_lens: torch.Tensor
    skip_softmax: SkipSoftmax | None
