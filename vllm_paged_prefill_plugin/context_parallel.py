"""Decode context parallelism: each rank attends to its share of the keys with every rank's queries."""

import math
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group
from vllm.utils.math_utils import next_power_of_2
from vllm.v1.attention.ops.dcp import CorrectAttnCPOutKernel, cp_lse_ag_out_rs, dcp_a2a_lse_reduce

from paged_prefill import KVCache, PagedAttention


class ContextParallel:
    """Runs a plan whose mask has a shard, and combines the ranks' results with vLLM's collectives."""

    def __init__(self, attention: PagedAttention, config: VllmConfig) -> None:
        self._attention = attention
        self._group = get_dcp_group()
        geometry = attention.geometry
        self._width = next_power_of_2(geometry.value_size)  # vLLM's kernels combine no other width.
        self._all_to_all = config.parallel_config.dcp_comm_backend == "a2a"
        if not self._all_to_all:
            CorrectAttnCPOutKernel().register_warmup(
                config,
                output_dtype=geometry.dtype,
                num_heads=geometry.query_heads,
                head_dim=self._width,
                is_base_e=True,
            )

    def run(
        self,
        query: torch.Tensor,
        cache: KVCache,
        output: torch.Tensor,
        scale: float,
        *,
        sinks: torch.Tensor | None,
        **options: Any,
    ) -> None:
        group, (tokens, heads, size) = self._group, output.shape
        if sinks is not None:  # A sink must count once, so it counts on the rank that owns its head.
            before, after = group.rank_in_group, group.world_size - 1 - group.rank_in_group
            sinks = torch.nn.functional.pad(sinks, (before * heads, after * heads), value=-math.inf)
        queries = group.all_gather(query.contiguous(), dim=1)
        partial = queries.new_empty(tokens, queries.shape[1], self._width)
        lse = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        self._attention.run(queries, cache, partial[..., :size], scale, lse, sinks=sinks, **options)
        combine: Any = dcp_a2a_lse_reduce if self._all_to_all else cp_lse_ag_out_rs
        output.copy_(combine(partial, lse, group)[..., :size])
