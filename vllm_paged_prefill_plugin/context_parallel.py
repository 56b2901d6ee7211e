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

    def warm_up(self, device: torch.device) -> None:
        """Compiles the all-to-all combine, whose own warm-up covers only calls with a mask. All ranks must call it."""
        if self._all_to_all:
            for tokens in 1, 16:  # Triton compiles anew if a stride that grows with them is a multiple of 16.
                partial, lse = self._results(tokens, device)
                dcp_a2a_lse_reduce(partial.zero_(), lse.zero_(), self._group)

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
        partial, lse = self._results(tokens, query.device)
        self._attention.run(queries, cache, partial[..., :size], scale, lse, sinks=sinks, **options)
        combine: Any = dcp_a2a_lse_reduce if self._all_to_all else cp_lse_ag_out_rs
        output.copy_(combine(partial, lse, group)[..., :size])

    def _results(self, tokens: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Room for this rank's outputs and LSEs, for the heads of all ranks."""
        geometry = self._attention.geometry
        lse = torch.empty(tokens, geometry.query_heads, dtype=torch.float32, device=device)
        return lse.new_empty(*lse.shape, self._width, dtype=geometry.dtype), lse


def show_temporaries(query: torch.Tensor, output: torch.Tensor, ranks: int) -> None:
    """Briefly takes as much memory as `ContextParallel.run` can, so that vLLM's profiling pass counts it.

    Gathering holds all ranks' queries twice. Combining holds their outputs three times, and a fourth covers the rest.
    """
    tokens, heads, size = output.shape
    output.new_empty(tokens, ranks * heads, 2 * query.shape[2] + 4 * next_power_of_2(size))
