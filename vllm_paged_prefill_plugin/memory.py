"""Lends one scratch to all of a model's plans, and makes vLLM count the buffers when it sizes the KV cache.

By default vLLM sizes the cache from what is free after warm-up, when the builders already hold their buffers. Without
its extensible cache it goes by a profiling pass that runs before any builder exists. So that pass leaves a placeholder
of the same size, which the first builder drops.
"""

from collections.abc import Iterable
from weakref import WeakValueDictionary, ref

import torch
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.ubatch_utils import get_num_ubatches

from vllm_paged_prefill_plugin.layers import Recipe, owner_of, served_layers


class Memory:
    """There is one for a model and its drafter, whose attention all runs on one stream. Their layers keep it alive."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._scratch: ref[torch.Tensor] | None = None  # Weak: vLLM discards the builders that it profiles with.
        self._bytes_by_layer: dict[str, int] = {}
        self.placeholder: torch.Tensor | None = None

    def reserve(self, device: torch.device) -> None:
        if self.placeholder is None and self._scratch is None:
            tables = sum(recipe.table_bytes(device) for recipe in self._expected_plans())
            self.placeholder = torch.empty(tables + self._scratch_bytes((), device), dtype=torch.uint8, device=device)

    def scratch(self, recipes: Iterable[Recipe], device: torch.device) -> torch.Tensor:
        """A scratch that serves these recipes and every layer of the model. The caller must keep it."""
        self.placeholder = None
        size = self._scratch_bytes(recipes, device)
        scratch = self._scratch() if self._scratch else None
        if scratch is None or scratch.nbytes < size:
            scratch = torch.empty(size, dtype=torch.uint8, device=device)
            self._scratch = ref(scratch)
        return scratch

    def _scratch_bytes(self, recipes: Iterable[Recipe], device: torch.device) -> int:
        page_size = self._config.cache_config.block_size  # Only the tables depend on it.
        for layer in served_layers(self._config):  # A drafter may have added its own since the last call.
            if layer.layer_name not in self._bytes_by_layer:
                self._bytes_by_layer[layer.layer_name] = Recipe.of(layer, page_size, self._config).scratch_bytes(device)
        return max([*self._bytes_by_layer.values(), *(recipe.scratch_bytes(device) for recipe in set(recipes))])

    def _expected_plans(self) -> list[Recipe]:
        """Groups the layers as vLLM is about to. A hybrid model has several groups, each with plans of its own."""
        config, served, plans = self._config, served_layers(self._config), list[Recipe]()
        groups = get_kv_cache_config_builder(config).get_kv_cache_groups(config, get_kv_cache_layer_configs(config))
        for group in groups:
            layers = [layer for layer in served if owner_of(layer, config).layer_name in group.layer_names]
            plans += {Recipe.of(layer, group.block_size, config) for layer in layers}
            # A draft layer has a builder in the target's runner and another in the drafter.
            plans += {Recipe.of(layer, group.block_size, config) for layer in layers if layer.is_draft_layer}
        return plans * get_num_ubatches(config.parallel_config)


_memories: WeakValueDictionary[int, Memory] = WeakValueDictionary()


def memory_of(config: VllmConfig) -> Memory:
    # A drafter has a config of its own, but files its layers with the target's.
    return _memories.setdefault(id(config.compilation_config.static_forward_context), Memory(config))
