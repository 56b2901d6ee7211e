"""MiniMax-M3, with its sparse layers on `block_sparse_attention`.

vLLM hard-codes their kernels, whatever the backend. So the plugin registers this subclass under the model's name, and
vLLM imports it only to serve that model.
"""

from dataclasses import dataclass
from typing import Any, cast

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
    MiniMaxM3SparsePrefillMetadata,
    MiniMaxM3SparseTritonImpl,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from paged_prefill import block_sparse_attention
from paged_prefill.sparse.attention import scratch_bytes
from vllm_paged_prefill_plugin import BACKEND_NAME, LOGGER_NAME, register
from vllm_paged_prefill_plugin.settings import Settings

logger = init_logger(LOGGER_NAME)


@dataclass(kw_only=True)
class DecodeMetadata(MiniMaxM3SparseDecodeMetadata):
    """Describes decodes as vLLM describes prefills, under the same names."""

    cu_seqlens_q: torch.Tensor
    context_lens: torch.Tensor
    max_query_len: int


Requests = DecodeMetadata | MiniMaxM3SparsePrefillMetadata


class SparseBuilder(MiniMaxM3SparseMetadataBuilder):
    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # A graph replays with these addresses. Its padding may make for more requests than the scheduler's limit.
        most = vllm_config.scheduler_config.max_num_batched_tokens
        self._cu_seqlens_q, self._context_lens = torch.empty(2, most + 1, dtype=torch.int32, device=device)
        self._started = False

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> MiniMaxM3SparseMetadata:
        if not self._started:
            self._start()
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

    def _start(self) -> None:
        """Compiles the kernels of every batch size, on a request without tokens. vLLM's warm-up has only short prompts.

        This needs the cache, which is bound only after construction. The first step is in warm-up.
        """
        self._started = True
        layer: Any = self.vllm_config.compilation_config.static_forward_context[self.layer_names[0]]
        picks, dtype = layer.topk_indices_buffer, cast(torch.dtype, self.vllm_config.model_config.dtype)
        query, output = picks.new_zeros(2, len(picks), layer.q_size, dtype=dtype)
        zeros = picks.new_zeros(2)
        tokens = len(picks)
        while tokens:
            for longest in 1, tokens:
                empty = DecodeMetadata(
                    zeros[:1], zeros[None], longest, cu_seqlens_q=zeros, context_lens=zeros[:1], max_query_len=longest
                )
                layer.impl.attend(layer, query[:tokens], layer.kv_cache, picks[:tokens], empty, output[:tokens])
            tokens = tokens * 7 // 10  # No kernel serves a narrower range of sizes.


class SparseImpl(MiniMaxM3SparseImpl):
    def __init__(self, replaced: MiniMaxM3SparseImpl, settings: Settings) -> None:
        super().__init__(
            replaced.num_heads, replaced.head_size, replaced.scale, replaced.num_kv_heads, replaced.kv_cache_dtype,
            topk_blocks=replaced.topk_blocks, sparse_block_size=replaced.block_size,
        )  # fmt: skip
        # Even on Hopper, decodes are faster on the portable kernel.
        self.kernel = "portable" if settings.kernel == "portable" else "auto"

    def forward(self, layer: Any, query: torch.Tensor, kv_cache: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        by_layer = get_forward_context().attn_metadata
        if not isinstance(by_layer, dict):  # A dummy run, with no batch to attend to.
            return output
        step: Any = by_layer[layer.layer_name]
        decodes, prefills = slice(step.num_decode_tokens), slice(step.num_decode_tokens, step.num_actual_tokens)
        for part, rows in (step.decode, decodes), (step.prefill, prefills):
            if part is not None:
                self.attend(layer, query[rows], kv_cache, layer.topk_indices_buffer[rows], part, output[rows])
        return output

    def attend(
        self, layer: Any, query: torch.Tensor, kv_cache: torch.Tensor, picks: torch.Tensor, requests: Requests,
        output: torch.Tensor,
    ) -> None:  # fmt: skip
        cache = kv_cache.view(self.kv_cache_fp8_dtype) if self.use_fp8_kv else kv_cache
        k_scale, v_scale = (layer._k_scale, layer._v_scale) if self.use_fp8_kv else (None, None)
        shape = -1, self.num_heads, self.head_size
        block_sparse_attention(
            query.view(shape), cache, picks.transpose(0, 1), requests.block_table, requests.cu_seqlens_q,
            requests.seq_lens, requests.context_lens, requests.max_query_len, self.num_kv_heads, self.scale,
            output.view(shape), k_scale, v_scale, kernel=self.kernel,
        )  # fmt: skip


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
        layers = [layer for layer in self.modules() if isinstance(getattr(layer, "impl", None), MiniMaxM3SparseImpl)]
        if layers and vllm_config.attention_config.backend is register():
            _take_over(layers, Settings.from_config(vllm_config))


def _take_over(layers: list[Any], settings: Settings) -> None:
    chosen = type(layers[0].impl)
    # vLLM's other kernels come with an indexer and a cache format of their own, and its ROCm model fuses around them.
    if chosen is not MiniMaxM3SparseTritonImpl or current_platform.is_rocm():
        logger.warning("%s leaves MiniMax-M3's sparse layers to vLLM's %s", BACKEND_NAME, chosen.__name__)
        return
    for layer in layers:
        layer.attn_backend, layer.impl = SparseBackend, SparseImpl(layer.impl, settings)
    layers[-1].register_forward_pre_hook(_show_scratch)
    logger.info("%s on %d sparse layers, where its only setting that applies is kernel", BACKEND_NAME, len(layers))


def _show_scratch(layer: Any, arguments: tuple) -> None:
    """vLLM sizes the cache from a pass that skips sparse attention. This takes its scratch there, for a moment."""
    if not layer.kv_cache.numel():
        picks = layer.topk_indices_buffer
        tokens, kv_heads, top_k = picks.shape
        size = scratch_bytes(tokens, layer.num_heads, kv_heads, layer.head_dim, top_k, picks.device)
        picks.new_empty(size, dtype=torch.uint8)
