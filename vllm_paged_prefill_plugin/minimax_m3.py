"""MiniMax-M3, with its sparse layers on `block_sparse_attention`.

vLLM hard-codes their kernels, whatever the backend. So the plugin registers this subclass under the model's name, and
vLLM imports it only to serve that model.
"""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.models import minimax_m3 as stock
from vllm.models.minimax_m3.common.sparse_attention import (
    MiniMaxM3SparseBackend,
    MiniMaxM3SparseDecodeMetadata,
    MiniMaxM3SparseImpl,
    MiniMaxM3SparseMetadata,
    MiniMaxM3SparseMetadataBuilder,
    MiniMaxM3SparseTritonImpl,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from paged_prefill import block_sparse_attention
from vllm_paged_prefill_plugin import BACKEND_NAME, LOGGER_NAME, register

logger = init_logger(LOGGER_NAME)


@dataclass(kw_only=True)
class DecodeMetadata(MiniMaxM3SparseDecodeMetadata):
    """Describes decodes as vLLM describes prefills, under the same names."""

    cu_seqlens_q: torch.Tensor
    context_lens: torch.Tensor
    max_query_len: int


class SparseBuilder(MiniMaxM3SparseMetadataBuilder):
    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # A graph replays with these addresses. Its padding may make for more requests than the scheduler's limit.
        most = vllm_config.scheduler_config.max_num_batched_tokens
        self._cu_seqlens_q, self._context_lens = torch.empty(2, most + 1, dtype=torch.int32, device=device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> MiniMaxM3SparseMetadata:
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if decode := metadata.decode:
            requests, new = metadata.num_decodes, decode.decode_query_len
            metadata.decode = DecodeMetadata(
                **vars(decode),
                cu_seqlens_q=torch.arange(0, requests * new + 1, new, out=self._cu_seqlens_q[: requests + 1]),
                # A padding request has no keys.
                context_lens=torch.sub(decode.seq_lens, new, out=self._context_lens[:requests]).clamp_(min=0),
                max_query_len=new,
            )
        return metadata


class SparseImpl(MiniMaxM3SparseImpl):
    def forward(self, layer: Any, query: torch.Tensor, kv_cache: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        by_layer = get_forward_context().attn_metadata
        if not isinstance(by_layer, dict):  # A dummy run, with no batch to attend to.
            return output
        step: Any = by_layer[layer.layer_name]
        cache = kv_cache.view(self.kv_cache_fp8_dtype) if self.use_fp8_kv else kv_cache
        k_scale, v_scale = (layer._k_scale, layer._v_scale) if self.use_fp8_kv else (None, None)
        decodes, prefills = slice(step.num_decode_tokens), slice(step.num_decode_tokens, step.num_actual_tokens)
        for part, rows in (step.decode, decodes), (step.prefill, prefills):
            if part is not None:
                queries, outputs = (x[rows].view(-1, self.num_heads, self.head_size) for x in (query, output))
                block_sparse_attention(
                    queries, cache, layer.topk_indices_buffer[rows].transpose(0, 1), part.block_table,
                    part.cu_seqlens_q, part.seq_lens, part.context_lens, part.max_query_len, self.num_kv_heads,
                    self.scale, outputs, k_scale, v_scale,
                )  # fmt: skip
        return output


class SparseBackend(MiniMaxM3SparseBackend):
    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type[SparseBuilder]:
        return SparseBuilder


class MiniMaxM3SparseForCausalLM(stock.MiniMaxM3SparseForCausalLM):
    """With any other backend, this is vLLM's model as it stands. The multimodal M3 wraps this class too."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if vllm_config.attention_config.backend is register():
            for layer in self.modules():
                if isinstance(getattr(layer, "impl", None), MiniMaxM3SparseImpl):
                    _take_over(layer)


def _take_over(layer: Any) -> None:
    impl = layer.impl
    # vLLM's other kernels come with an indexer and a cache format of their own, and its ROCm model fuses around them.
    if type(impl) is not MiniMaxM3SparseTritonImpl or current_platform.is_rocm():
        logger.warning_once("%s leaves MiniMax-M3's sparse layers to vLLM's %s", BACKEND_NAME, type(impl).__name__)
        return
    layer.attn_backend = SparseBackend
    layer.impl = SparseImpl(
        impl.num_heads, impl.head_size, impl.scale, impl.num_kv_heads, impl.kv_cache_dtype,
        topk_blocks=impl.topk_blocks, sparse_block_size=impl.block_size,
    )  # fmt: skip
    logger.info_once("%s serves MiniMax-M3's sparse layers", BACKEND_NAME)
