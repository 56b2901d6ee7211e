"""What the two batch wrappers have in common: the plan that they hold, and CUDA-graph mode."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from paged_prefill.attention import PagedAttention
from paged_prefill.checks import check_device, check_indices
from paged_prefill.flashinfer.batch import Arrays, Batch
from paged_prefill.flashinfer.layer import Outputs, Pair, Result, Scales, run_layer, view_cache
from paged_prefill.flashinfer.options import Scores, check_layout_and_backend, mask_of, refuse
from paged_prefill.flashinfer.pool import Pool, covers, is_capturing
from paged_prefill.geometry import Geometry, Limits
from paged_prefill.mask import Mask

GRAPH_CONTEXT = 1 << 17
"""The longest request in graph mode, unless the first plan has a longer one or gives `max_sequence_kv`."""
PAGE_LIST = "paged_kv_indices"
"""The one array whose length changes from plan to plan in graph mode."""


class Options(NamedTuple):
    geometry: Geometry
    scores: Scores
    causal: bool
    window_left: int
    fixed_split_size: int | None
    disable_split_kv: bool
    use_token_head_sf: bool
    max_sequence_kv: int | None

    @property
    def unsplit(self) -> bool:
        return self.disable_split_kv or (self.fixed_split_size or 0) > 0


class Planned(NamedTuple):
    attention: PagedAttention
    options: Options
    batch: Batch


class Wrapper:
    def __init__(
        self, workspace: Tensor, kv_layout: str, backend: str, batch_invariant: bool, use_cuda_graph: bool,
        max_total_num_rows: int | None, **buffers: Tensor | None,
    ) -> None:  # fmt: skip
        check_layout_and_backend(kv_layout, backend)
        check_device(workspace.device)
        self.device, self._kv_layout, self._batch_invariant = workspace.device, kv_layout, batch_invariant
        self._buffers = {name: buffer for name, buffer in buffers.items() if buffer is not None}
        for name, buffer in buffers.items():
            if (buffer is not None) != bool(use_cuda_graph):
                raise ValueError(f"{name}_buf and use_cuda_graph each need the other")
        if max_total_num_rows is not None and not use_cuda_graph:
            raise ValueError("max_total_num_rows needs use_cuda_graph")
        for name, buffer in self._buffers.items():
            check_indices(f"{name}_buf", buffer, 1, torch.int32, self.device)
        self._most_rows = max_total_num_rows
        self._pool = Pool(workspace)
        self._planned: Planned | None = None
        self._graph_extent: int | None = None
        """That of the largest cache that a graph captured. A replay cannot check it, so each plan does."""

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return bool(self._buffers)

    def _plan(self, arrays: Arrays, batch: Batch, options: Options) -> None:
        kind = options.geometry, mask_of(options.window_left), self._batch_invariant or options.unsplit
        if self._buffers:
            self._check_buffers(arrays)
            if self._graph_extent is not None:
                _check_extent(options.geometry, batch, self._graph_extent)
            attention = self._fixed_instance(kind, batch.limits(), options.max_sequence_kv)
            for name, array in arrays.items():
                self._buffers[name][: array.shape[0]].copy_(array)
        else:
            attention = self._pool.fitting(*kind, batch.limits())
        attention.plan(batch.cu_seqlens_q, batch.seq_lens, batch.block_table, bool(options.causal))
        self._planned = Planned(attention, options, batch)

    def _check_buffers(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            entries, room = array.shape[0], self._buffers[name].shape[0]
            if entries > room or (entries < room and name != PAGE_LIST):
                raise ValueError(f"{name} has {entries} entries, but in graph mode {name}_buf fixes them at {room}")

    def _fixed_instance(self, kind: tuple[Geometry, Mask, bool], needed: Limits, context: int | None) -> PagedAttention:
        """A graph holds the addresses of the first plan's instance, so every later plan must go there."""
        if self._planned:
            attention = self._planned.attention
            if kind != (attention.geometry, attention.mask, attention.tiling.batch_invariant):
                raise ValueError(
                    "in graph mode the first plan fixes the heads, head sizes, page_size, data types, window_left, "
                    "fixed_split_size and disable_split_kv: use another wrapper"
                )
            _check_limits(attention.limits, needed)
            return attention
        room = len(self._buffers[PAGE_LIST]) * kind[0].page_size if kind[0].page_size else GRAPH_CONTEXT
        context = context or max(needed.context, min(room, GRAPH_CONTEXT))
        limits = replace(needed, tokens=self._most_rows or needed.tokens, context=context)
        _check_limits(limits, needed)
        return self._pool.make(*kind, limits)

    def _last_plan(self) -> Planned:
        if self._planned is None:
            raise ValueError("call plan() before run()")
        return self._planned

    def _run(
        self, q: Tensor, sides: dict[str, Tensor], kv_cache_sf: Pair | None, scales: Scales, sinks: Tensor | None,
        outputs: Outputs,
    ) -> Result:  # fmt: skip
        attention, options, batch = self._last_plan()
        most_rows = attention.limits.tokens if self._buffers else batch.rows
        if not batch.rows <= len(q) <= most_rows:
            padding = f", or in graph mode up to {most_rows}" * (most_rows > batch.rows)
            raise ValueError(f"q must have the {batch.rows} rows of the planned qo_indptr{padding}, not {len(q)}")
        if options.use_token_head_sf and kv_cache_sf is None:
            raise ValueError("a plan with use_token_head_sf needs kv_cache_sf")
        if not options.use_token_head_sf:
            refuse("NVFP4; scales for each token need plan(use_token_head_sf=True)", kv_cache_sf=kv_cache_sf)
        cache = view_cache(options.geometry, self.device, self._kv_layout, sides, kv_cache_sf)
        extent = cache.keys.shape[0 if options.geometry.page_size else 2]
        _check_extent(options.geometry, batch, extent)
        if is_capturing(self.device):
            self._graph_extent = max(extent, self._graph_extent or 0)
        return run_layer(attention, options.scores, q, cache, scales, sinks, outputs)


def _check_limits(limits: Limits, needed: Limits) -> None:
    if not covers(limits, needed):
        raise ValueError(
            f"the batch has {needed.tokens} query rows and a request of {needed.context} keys, but graph mode fixed "
            f"the limits at {limits.tokens} (by max_total_num_rows, or the first plan's qo_indptr) "
            f"and {limits.context} (by the first plan's max_sequence_kv)"
        )


def _check_extent(geometry: Geometry, batch: Batch, extent: int) -> None:
    if batch.extent > extent:
        if geometry.page_size:
            raise ValueError(f"paged_kv_indices has page {batch.extent - 1}, but paged_kv_cache has {extent} pages")
        raise ValueError(f"kv_indptr ends at {batch.extent}, but k and v have {extent} tokens")
