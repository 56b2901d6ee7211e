"""Reads vLLM's layers and configuration, and describes them to the library."""

from dataclasses import dataclass
from typing import Self

import torch
from vllm import envs
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, RSWAAttention
from vllm.v1.attention.backend import AttentionType
from vllm.v1.kv_cache_interface import get_kv_quant_mode

from paged_prefill import Geometry, KVCache, Limits, Mask, PagedAttention, Shard
from paged_prefill.geometry import FP8_DTYPES
from vllm_paged_prefill_plugin import BACKEND_NAME
from vllm_paged_prefill_plugin.refusals import refuse
from vllm_paged_prefill_plugin.settings import SECTION, Settings

STORED_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "fp8_per_token_head": torch.float8_e4m3fn,
    "int8_per_token_head": torch.int8,
}
"""What each of vLLM's 8-bit cache types holds."""
ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
"""These layers keep no cache: they attend to the step's own keys."""


@dataclass(frozen=True)
class Recipe:
    """The arguments of a `PagedAttention`. Layers of one group that have equal recipes share a plan."""

    geometry: Geometry
    limits: Limits
    mask: Mask
    kernel: str
    share_prefixes: bool
    batch_invariant: bool
    fp8_queries: bool

    @classmethod
    def of(cls, layer: Attention, page_size: int, config: VllmConfig) -> Self:
        settings, limits = Settings.from_config(config), _limits_of(layer, config)
        geometry = _geometry_of(layer, owner_of(layer, config), page_size)
        batch_invariant = envs.VLLM_BATCH_INVARIANT
        share_prefixes = settings.share_prefixes and layer.attn_type not in ENCODERS and not batch_invariant
        mask, fp8_queries = _mask_of(layer, limits, config), settings.fp8_queries and _reads_static_fp8(layer, config)
        return cls(geometry, limits, mask, settings.kernel, share_prefixes, batch_invariant, fp8_queries)

    def make(self, scratch: torch.Tensor) -> PagedAttention:
        return PagedAttention(
            *self._arguments(scratch.device),
            mask=self.mask,
            batch_invariant=self.batch_invariant,
            fp8_queries=self.fp8_queries,
            scratch=scratch,
        )

    def scratch_bytes(self, device: torch.device) -> int:
        return PagedAttention.scratch_bytes(*self._arguments(device), batch_invariant=self.batch_invariant)

    def table_bytes(self, device: torch.device) -> int:
        total = PagedAttention.bytes_needed(
            *self._arguments(device), mask=self.mask, batch_invariant=self.batch_invariant
        )
        return total - self.scratch_bytes(device)

    def _arguments(self, device: torch.device) -> tuple[Geometry, Limits, torch.device, str, bool]:
        return self.geometry, self.limits, device, self.kernel, self.share_prefixes


def served_layers(config: VllmConfig) -> list[Attention]:
    """The layers of the model and of its drafter that use this backend."""
    layers = get_layers_from_vllm_config(config, Attention).values()
    return [layer for layer in layers if layer.attn_backend.get_name() == BACKEND_NAME]


def owner_of(layer: Attention, config: VllmConfig) -> Attention:
    """The layer that writes the cache which this one reads. The cache's type and scales are the writer's."""
    lender = layer.kv_sharing_target_layer_name
    return owner_of(config.compilation_config.static_forward_context[lender], config) if lender else layer


def follows_spans(layer: Attention) -> bool:
    """Whether the layer's mask would include bidirectional spans, if a batch had any."""
    return layer.attn_type == AttentionType.DECODER and layer.use_mm_prefix


def views_of(kv_cache: torch.Tensor, owner: Attention) -> KVCache:
    geometry = _geometry_of(owner, owner, page_size=kv_cache.shape[2])
    token_scales = get_kv_quant_mode(owner.kv_cache_dtype).is_per_token_head
    cache = KVCache.from_packed(kv_cache, geometry, token_scales)
    if owner.kv_cache_dtype in STORED_DTYPES and not token_scales:
        key_scales, value_scales = (owner.get_buffer(name).view(-1) for name in ("_k_scale", "_v_scale"))
        return cache._replace(key_scales=key_scales, value_scales=value_scales)
    return cache


def check_fp8_queries(config: VllmConfig) -> None:
    layers = served_layers(config)
    if Settings.from_config(config).fp8_queries and not any(_reads_static_fp8(layer, config) for layer in layers):
        raise ValueError(
            f"{SECTION}.fp8_queries needs an fp8 KV cache with static scales, and no {BACKEND_NAME} layer has one. "
            "Use --kv-cache-dtype fp8, fp8_e4m3 or fp8_e5m2."
        )


def _reads_static_fp8(layer: Attention, config: VllmConfig) -> bool:
    cache_type = owner_of(layer, config).kv_cache_dtype
    in_fp8 = layer.attn_type not in ENCODERS and STORED_DTYPES.get(cache_type) in FP8_DTYPES
    return in_fp8 and not get_kv_quant_mode(cache_type).is_per_token_head


def _geometry_of(layer: Attention, owner: Attention, page_size: int) -> Geometry:
    paged = layer.attn_type not in ENCODERS
    return Geometry(
        layer.num_heads * _ranks_of(layer),
        layer.num_kv_heads,
        layer.head_size,
        page_size if paged else None,
        layer.dtype,
        layer.head_size_v,
        STORED_DTYPES.get(owner.kv_cache_dtype, layer.dtype) if paged else layer.dtype,
    )


def _ranks_of(layer: Attention) -> int:
    """How many ranks the layer's keys are dealt to. Each attends to its share with the queries of them all."""
    return 1 if layer.attn_type in ENCODERS else layer.impl.dcp_world_size


def _limits_of(layer: Attention, config: VllmConfig) -> Limits:
    scheduler, model = config.scheduler_config, config.model_config
    requests, tokens, context = scheduler.max_num_seqs, scheduler.max_num_batched_tokens, model.max_model_len
    if config.speculative_config:  # Some speculators run rows of their own through the target.
        tokens = config.speculative_config.speculator_config.max_num_target_forward_tokens(tokens, requests)
    if isinstance(layer, ChunkedLocalAttention):  # vLLM makes a request of every chunk that new tokens touch.
        chunk = layer.attention_chunk_size
        return Limits(2 * requests + tokens // chunk, tokens, min(chunk, context))
    if layer.attn_type == AttentionType.ENCODER_DECODER:
        context = max(scheduler.max_num_encoder_input_tokens, getattr(model.hf_config, "max_source_positions", 0))
    return Limits(requests, tokens, context)


def _mask_of(layer: Attention, limits: Limits, config: VllmConfig) -> Mask:
    rswa_window = layer._rswa_window if isinstance(layer, RSWAAttention) else None
    window = rswa_window or layer.sliding_window
    if window is not None and not 0 < window < limits.context:
        window = None  # It hides nothing, and the kernels are faster without it.
    spans = config.model_config.is_mm_prefix_lm and follows_spans(layer)
    if spans and rswa_window:
        refuse("R-SWA together with bidirectional image spans")
    ranks, interleave = _ranks_of(layer), config.parallel_config.cp_kv_cache_interleave_size
    return Mask(
        window=window,
        spans=spans,
        window_limits_spans=bool(spans and window and layer.mm_prefix_clamp_sliding_window),
        open_prefix=bool(window and rswa_window),
        shard=Shard(layer.impl.dcp_rank, ranks, interleave) if ranks > 1 else None,
    )
