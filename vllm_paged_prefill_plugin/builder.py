"""Plans each step, once for all the layers of a group that have the same mask."""

import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.utils import compute_mm_prefix_range_tensor
from vllm.v1.kv_cache_interface import KVCacheSpec

from paged_prefill import PagedAttention, SkipSoftmax, write_cache
from vllm_paged_prefill_plugin import BACKEND_NAME, LOGGER_NAME
from vllm_paged_prefill_plugin.context_parallel import ContextParallel
from vllm_paged_prefill_plugin.layers import ENCODERS, Recipe, check_fp8_queries, follows_spans, owner_of, views_of
from vllm_paged_prefill_plugin.memory import memory_of
from vllm_paged_prefill_plugin.metadata import PagedPrefillMetadata
from vllm_paged_prefill_plugin.refusals import check_layer, refuse
from vllm_paged_prefill_plugin.settings import Settings
from vllm_paged_prefill_plugin.tally_log import SHARING, SKIPPING, TallyLog

logger = init_logger(LOGGER_NAME)


class PagedPrefillBuilder(AttentionMetadataBuilder[PagedPrefillMetadata]):
    # The plan is made on the device, in buffers that never move, so a graph can replay any batch or plan one itself.
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: KVCacheSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = get_layers_from_vllm_config(vllm_config, Attention, layer_names)
        for layer in layers.values():
            check_layer(layer)
        check_fp8_queries(vllm_config)
        self._first_layer = layers[layer_names[0]]  # vLLM groups only layers of one kind and shape.
        # vLLM cuts a batch into chunks on the host, so a drafter's graph cannot refresh them.
        self.supports_draft_decode_metadata_update = not isinstance(self._first_layer, ChunkedLocalAttention)

        recipes = {name: Recipe.of(layer, kv_cache_spec.block_size, vllm_config) for name, layer in layers.items()}
        self.scratch = memory_of(vllm_config).scratch(recipes.values(), device)
        self.attentions = {recipe: recipe.make(self.scratch) for recipe in dict.fromkeys(recipes.values())}
        runners: dict[Recipe, PagedAttention | ContextParallel] = {
            recipe: ContextParallel(attention, vllm_config) if recipe.mask.shard else attention
            for recipe, attention in self.attentions.items()
        }
        self._attention_by_layer = {name: runners[recipe] for name, recipe in recipes.items()}
        self._sharded = [runner for runner in runners.values() if isinstance(runner, ContextParallel)]
        self._would_drop_spans = any(follows_spans(layers[name]) and not recipes[name].mask.spans for name in layers)

        self._label = f"{BACKEND_NAME} on {len(layer_names)} layers from {layer_names[0]}"
        tallies = [attention.reads for recipe, attention in self.attentions.items() if recipe.share_prefixes]
        self._logs = [TallyLog(self._label, SHARING, tally) for tally in tallies]
        self.tiles = torch.zeros(2, dtype=torch.int64, device=device)
        """A running tally: key tiles that skip-softmax met, and how many of them it skipped."""
        self._skip_softmax = None
        if factor := Settings.from_config(vllm_config).skip_softmax:
            self._skip_softmax = SkipSoftmax(factor, self.tiles)
            self._logs.append(TallyLog(self._label, SKIPPING, self.tiles))
        self._started = False

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> PagedPrefillMetadata:
        if not self._started:
            self._start()
        batch, requests = common_attn_metadata, common_attn_metadata.num_reqs
        starts, causal = batch.query_start_loc[: requests + 1], batch.causal
        if self._first_layer.attn_type in ENCODERS:
            seq_lens, block_table, causal = starts.diff(), starts[:-1, None], False
        else:
            seq_lens, block_table = batch.seq_lens[:requests], batch.block_table_tensor[:requests]
        spans = compute_mm_prefix_range_tensor(batch.mm_req_doc_ranges, requests, self.device)
        if spans is not None and self._would_drop_spans:
            refuse("bidirectional spans in a model that does not declare is_mm_prefix_lm")
        metadata = PagedPrefillMetadata(
            self._attention_by_layer,
            starts,
            seq_lens,
            block_table,
            causal=causal[:requests].bool() if isinstance(causal, torch.Tensor) else causal,
            spans=spans,
            # Dummy and draft batches name no prefix, and then see all their keys.
            prefix_lens=seq_lens if batch.rswa_prefix_lens is None else batch.rswa_prefix_lens[:requests],
            skip_softmax=self._skip_softmax,
        )
        self._plan(metadata)
        for log in self._logs:
            log.poll()
        return metadata

    def update_draft_decode_metadata(self, metadata: PagedPrefillMetadata) -> None:
        self._plan(metadata)

    def describe(self) -> str:
        """The kernel in use and the cache that it reads, with strides in elements."""
        recipe, attention = next(iter(self.attentions.items()))
        geometry, cache = recipe.geometry, "no cache"
        if geometry.page_size:
            layout = self.vllm_config.cache_config.get_resolved_kv_cache_layout()
            page, head, token, _ = self._first_layer.kv_cache.stride()
            cache = (
                f"layout {layout.name}, page size {geometry.page_size}, "
                f"strides (page {page}, head {head}, token {token})"
            )
        return (
            f"{self._label}: {attention.kernel} kernel, {cache}, "
            f"{geometry.query_heads} query and {geometry.kv_heads} KV heads of size {geometry.head_size}, "
            f"prefix sharing {'on' if recipe.share_prefixes else 'off'}, "
            f"{'fp8 queries on, ' if recipe.fp8_queries else ''}"
            f"{f'skip-softmax at {self._skip_softmax.factor:g}, ' if self._skip_softmax else ''}"
            f"{self.scratch.nbytes / 2**20:.1f} MiB of scratch for all groups"
        )

    def _plan(self, step: PagedPrefillMetadata) -> None:
        """Plans from what the tensors hold when the device gets to it."""
        for recipe, attention in self.attentions.items():
            spans = step.spans if recipe.mask.spans else None
            prefix_lens = step.prefix_lens if recipe.mask.open_prefix else None
            attention.plan(step.query_start_loc, step.seq_lens, step.block_table, step.causal, spans, prefix_lens)

    def _start(self) -> None:
        """What needs the cache, which is bound only after construction, or all ranks. The first step is in warm-up."""
        self._started = True
        logger.info_once("%s", self.describe())
        for runner in self._sharded:
            runner.warm_up(self.device)
        layer = self._first_layer
        if layer.attn_type == AttentionType.ENCODER_DECODER:
            # Warm-up runs no encoder, so it would leave the writer to be compiled for the first request.
            key, value = (
                torch.empty(1, layer.num_kv_heads, size, dtype=layer.dtype, device=self.device)
                for size in (layer.head_size, layer.head_size_v)
            )
            nowhere = torch.full((1,), -1, device=self.device)
            write_cache(key, value, views_of(layer.kv_cache, owner_of(layer, self.vllm_config)), nowhere)
