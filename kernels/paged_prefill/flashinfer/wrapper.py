"""What every entry point does: plan a batch, hold the plan, and run layers on it."""

from typing import NamedTuple

from torch import Tensor

from paged_prefill import BitPattern, ItemPattern, PagedAttention
from paged_prefill.checks import check_device
from paged_prefill.flashinfer.arrays import OFFSETS, PAGE_LIST, Arrays, is_capturing
from paged_prefill.flashinfer.batch import Tabulator
from paged_prefill.flashinfer.bits import Packer, check_mask
from paged_prefill.flashinfer.graphs import GraphMode
from paged_prefill.flashinfer.items import item_pattern
from paged_prefill.flashinfer.layer import Call, Result, diagnose, run_layer, view_cache
from paged_prefill.flashinfer.options import Options, Patterns, check_layout_and_backend, mask_of, refuse
from paged_prefill.flashinfer.pool import Pool
from paged_prefill.flashinfer.scales import Scaler
from paged_prefill.flashinfer.sizes import Sizes, check_extent, count_requests, measure
from paged_prefill.geometry import Limits


class Planned(NamedTuple):
    attention: PagedAttention
    options: Options
    sizes: Sizes


class Wrapper:
    def __init__(
        self, workspace: Tensor, kv_layout: str, backend: str, batch_invariant: bool = False,
        graph_mode: GraphMode | None = None,
    ) -> None:  # fmt: skip
        check_layout_and_backend(kv_layout, backend)
        check_device(workspace.device)
        self.device, self._kv_layout, self._batch_invariant = workspace.device, kv_layout, batch_invariant
        self._graph_mode, self._pool = graph_mode, Pool(workspace)
        self._tabulator = Tabulator(self.device, graph_mode.buffers.values() if graph_mode else ())
        self._packer, self._scaler = Packer(), Scaler(self.device)
        self._planned: Planned | None = None

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._graph_mode is not None

    def _plan(self, arrays: Arrays, options: Options, patterns: Patterns) -> None:
        """Everything is checked before the last plan is touched."""
        requests = count_requests(arrays)
        if self._graph_mode is None or self._planned is None:
            if is_capturing(self.device):
                raise ValueError("plan() cannot be captured in a CUDA graph: capture run(), and plan before a replay")
            if PAGE_LIST in arrays.tensors and PAGE_LIST not in arrays.values:
                arrays.values |= self._tabulator.report(arrays.tensors, requests)
            arrays.fetch()
        self._plan_as_known(arrays, requests, options, patterns)

    def _plan_as_known(self, arrays: Arrays, requests: int, options: Options, patterns: Patterns) -> None:
        geometry, graph_mode, mask = options.geometry, self._graph_mode, patterns.mask
        kind = geometry, mask_of(options.window_left, patterns.kind()), self._batch_invariant or options.unsplit
        sizes = measure(arrays, geometry.page_size)
        shifts = _query_shifts(arrays.tensors, options)
        pattern: BitPattern | ItemPattern | None = None
        if patterns.token_pos_in_items_ptr is not None:
            pattern = item_pattern(arrays, sizes, patterns.token_pos_in_items_ptr, patterns.token_pos_in_items_len)
        mask_bytes = None if mask is None else check_mask(mask, patterns.is_packed, sizes, self.device)
        needed = Limits(requests or 1, sizes.rows or 1, sizes.longest or 1)
        if graph_mode:
            graph_mode.check_batch(arrays.tensors, geometry, sizes.extent, mask_bytes)
            attention = graph_mode.instance(self._pool, kind, needed, options.max_sequence_kv)
        else:
            attention = self._pool.fitting(*kind, needed)

        limits = attention.limits
        longest = limits.context if sizes.lengths is None else sizes.longest
        batch = self._tabulator.batch(arrays.tensors, requests, geometry.page_size, longest, limits.tokens)
        causal = pattern is not None or (mask is None and bool(options.causal))
        if mask is not None:
            pattern, mask_indptr = self._packer(arrays.upload(mask), patterns.is_packed, batch)
            if graph_mode:
                graph_mode.fill_mask_buffers(pattern.bits, mask_indptr)
        attention.plan(*batch, causal, pattern=pattern, query_shifts=shifts)
        if graph_mode and (slopes := options.scores.slopes) is not None:
            options = options._replace(scores=options.scores._replace(slopes=graph_mode.keep_slopes(slopes)))
        self._planned = Planned(attention, options, sizes)

    def _last_plan(self) -> Planned:
        if self._planned is None:
            raise ValueError("call plan() before run()")
        return self._planned

    def _run(self, call: Call) -> Result:
        attention, options, sizes = self._last_plan()
        geometry, rows = options.geometry, call.q.shape[0]
        most_rows = attention.limits.tokens if self._graph_mode else sizes.rows
        if not sizes.rows <= rows <= most_rows:
            padding = f", or in graph mode up to {most_rows}" * (most_rows > sizes.rows)
            raise ValueError(f"q must have the {sizes.rows} rows of the planned qo_indptr{padding}, not {rows}")
        if options.use_token_head_sf and call.kv_cache_sf is None:
            raise ValueError("a plan with use_token_head_sf needs kv_cache_sf")
        if call.kv_cache_sf is not None and not options.use_token_head_sf:
            refuse("NVFP4; scales for each token need plan(use_token_head_sf=True)", kv_cache_sf=True)
        cache = view_cache(call, geometry, self._kv_layout)
        extent = cache.keys.shape[0 if geometry.page_size else 2]
        try:
            check_extent(geometry, sizes.extent, extent)
            result = run_layer(attention, options.scores, call, *self._scaler(cache, call.scales))
        except ValueError as error:
            raise diagnose(error, call, geometry, self.device, self._kv_layout) from None
        if self._graph_mode and is_capturing(self.device):
            self._graph_mode.note_capture(extent)
        return result


def _query_shifts(arrays: dict[str, Tensor], options: Options) -> Tensor | None:
    """Both encodings depend only on how far a query is from a key."""
    of_queries, of_keys = map(arrays.get, OFFSETS)
    if (of_queries is not None or of_keys is not None) and not options.scores.has_positions:
        raise ValueError("q_position_offsets and k_position_offsets need pos_encoding_mode 'ROPE_LLAMA' or 'ALIBI'")
    if of_keys is None:
        return of_queries
    return -of_keys if of_queries is None else of_queries - of_keys
