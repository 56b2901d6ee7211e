"""The work of one layer: write its keys and values, then run the step's plan."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey, kFp8StaticTensorSym
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from paged_prefill import KVCache, write_cache
from paged_prefill.geometry import LARGEST_HEAD
from vllm_paged_prefill_plugin.context_parallel import show_temporaries
from vllm_paged_prefill_plugin.layers import ENCODERS, owner_of, views_of
from vllm_paged_prefill_plugin.memory import memory_of
from vllm_paged_prefill_plugin.metadata import PagedPrefillMetadata
from vllm_paged_prefill_plugin.refusals import refuse
from vllm_paged_prefill_plugin.settings import SECTION, Settings


class PagedPrefillImpl(AttentionImpl[PagedPrefillMetadata]):
    """Holds what changes a layer's scores. Which keys it sees is the builder's business."""

    supports_dcp = True
    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,  # The builder reads it from the layer.
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,  # vLLM binds the target's cache and skips the write.
        sinks: torch.Tensor | None = None,
        use_alibi_sqrt: bool = False,
        chunk_lookback: int = -1,  # vLLM refuses any other value, for every backend but TRITON_ATTN.
        **unknown: Any,
    ) -> None:
        self._config = get_current_vllm_config()
        if unknown:
            refuse(f"the attention options {', '.join(unknown)}", stock_backend=None)
        if alibi_slopes is not None and self.dcp_world_size > 1:
            refuse("ALiBi with decode context parallelism", stock_backend=None)
        if head_size == LARGEST_HEAD and Settings.from_config(self._config).skip_softmax:
            raise ValueError(f"{SECTION}.skip_softmax does not serve heads of size {LARGEST_HEAD}. Leave it unset.")

        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.soft_cap = logits_soft_cap or None  # Models pass 0 for none.
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.alibi_sqrt = use_alibi_sqrt and alibi_slopes is not None
        self.sinks = sinks  # The model's own parameter, so it follows every load of weights.
        self._is_encoder = attn_type in ENCODERS
        self.memory = memory_of(self._config)

    def fused_output_quant_supported(self, quant_key: QuantKey) -> bool:
        # Context-parallel ranks must be combined before their result is rounded.
        return quant_key == kFp8StaticTensorSym and self.dcp_world_size == 1

    def do_kv_cache_update(
        self,
        layer: Attention,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        write_cache(key, value, self._views(layer, kv_cache), slot_mapping)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: PagedPrefillMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_block_scale is not None:
            refuse("output that is quantised by blocks", stock_backend=None)
        if attn_metadata is None:  # vLLM is profiling memory, and there is no cache yet.
            self.memory.reserve(query.device)
            if self.dcp_world_size > 1 and not self._is_encoder:
                show_temporaries(query, output, self.dcp_world_size)
            return output.zero_()
        if query.dtype != layer.dtype:  # A few drafters quantise their queries whatever the backend asks for.
            query, scales = query.to(layer.dtype), layer._q_scale.view(-1, 1, 1)  # One, or one for each KV head.
            query.unflatten(1, (len(scales), -1)).mul_(scales)
        attn_metadata.attention_by_layer[layer.layer_name].run(
            query,
            KVCache.from_ragged(key, value) if self._is_encoder else self._views(layer, kv_cache),
            output,
            self.scale,
            soft_cap=self.soft_cap,
            alibi_slopes=self.alibi_slopes,
            alibi_sqrt=self.alibi_sqrt,
            sinks=self.sinks,
            output_scale=output_scale,
            skip_softmax=attn_metadata.skip_softmax,
        )
        return output

    def _views(self, layer: Attention, kv_cache: torch.Tensor) -> KVCache:
        """Splits a layer's cache once. The views live on the tensor, so they go when vLLM drops or replaces it."""
        views = vars(kv_cache)
        if layer.layer_name not in views:  # Detached, or they would keep the tensor alive.
            views[layer.layer_name] = views_of(kv_cache.detach(), owner_of(layer, self._config))
        return views[layer.layer_name]
