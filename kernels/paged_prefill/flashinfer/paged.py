"""The wrapper for a paged cache."""

import functools
from typing import Any

from torch import Tensor

from paged_prefill.flashinfer.arrays import Arrays, as_int32
from paged_prefill.flashinfer.graphs import GraphMode
from paged_prefill.flashinfer.layer import Call, Pair, Result, split_paged_cache
from paged_prefill.flashinfer.options import DataType, Options, Patterns, geometry_of, refuse, scores_of
from paged_prefill.flashinfer.scales import Scale, Scales
from paged_prefill.flashinfer.wrapper import Wrapper


class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
    """Plan once a step and run once a layer, from one stream at a time. docs/flashinfer.md says what is served."""

    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None, paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None, paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None, mask_indptr_buf: Tensor | None = None, backend: str = "auto",
        jit_args: list[Any] | None = None, jit_kwargs: dict[str, Any] | None = None, variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None, *, batch_invariant: bool = False,
    ) -> None:  # fmt: skip
        refuse("JIT variants", jit_args=jit_args, jit_kwargs=jit_kwargs, variant_owns_mask=variant_owns_mask)
        graph_mode = GraphMode.if_enabled(
            use_cuda_graph, float_workspace_buffer.device, custom_mask_buf, mask_indptr_buf, max_total_num_rows,
            qo_indptr=qo_indptr_buf, paged_kv_indptr=paged_kv_indptr_buf, paged_kv_indices=paged_kv_indices_buf,
            paged_kv_last_page_len=paged_kv_last_page_len_buf,
        )  # fmt: skip
        super().__init__(float_workspace_buffer, kv_layout, backend, batch_invariant, graph_mode)

    def plan(
        self, qo_indptr: Tensor, paged_kv_indptr: Tensor, paged_kv_indices: Tensor, paged_kv_last_page_len: Tensor,
        num_qo_heads: int, num_kv_heads: int, head_dim_qk: int, page_size: int, head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None, packed_custom_mask: Tensor | None = None, causal: bool = False,
        pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False, sm_scale: float | None = None,
        window_left: int = -1, logits_soft_cap: float | None = None, rope_scale: float | None = None,
        rope_theta: float | None = None, q_data_type: DataType = "float16", kv_data_type: DataType | None = None,
        o_data_type: DataType | None = None, non_blocking: bool = True, prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None, token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None, seq_lens: Tensor | None = None, seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None, max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None, fixed_split_size: int | None = None, disable_split_kv: bool = False,
        uniform_q_len: int | None = None, use_token_head_sf: bool = False, *, alibi_slopes: Tensor | None = None,
        q_position_offsets: Tensor | None = None, k_position_offsets: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Plan a step from int32 arrays on the host or the device. Outside graph mode, the latter cost a sync."""
        refuse("a second list of pages beside paged_kv_indices", block_tables=block_tables)
        if page_size is None:
            raise ValueError("page_size must be a positive integer, not None")
        geometry = geometry_of(
            num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo, page_size, q_data_type, kv_data_type, o_data_type
        )
        scores = scores_of(
            geometry, self.device, sm_scale, logits_soft_cap, pos_encoding_mode, alibi_slopes, rope_scale, rope_theta
        )
        options = Options(
            geometry, scores, causal, window_left, fixed_split_size, disable_split_kv, use_token_head_sf,
            max_sequence_kv,
        )  # fmt: skip
        patterns = Patterns(
            custom_mask, packed_custom_mask, prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len,
            max_item_len_ptr,
        )  # fmt: skip
        arrays = Arrays(
            self.device, non_blocking, qo_indptr=qo_indptr, paged_kv_indptr=paged_kv_indptr,
            paged_kv_indices=paged_kv_indices, paged_kv_last_page_len=paged_kv_last_page_len,
            q_position_offsets=q_position_offsets, k_position_offsets=k_position_offsets,
            **as_int32(prefix_len_ptr=prefix_len_ptr, seq_lens=seq_lens, seq_lens_q=seq_lens_q),
        )  # fmt: skip
        self._plan(arrays, options, patterns)

    def run(
        self, q: Tensor, paged_kv_cache: Pair, *args: object, q_scale: Scale = None, k_scale: Scale = None,
        v_scale: Scale = None, out: Tensor | None = None, lse: Tensor | None = None, return_lse: bool = False,
        lse_base: str = "log2", lse_layout: str = "NH", enable_pdl: bool | None = None, window_left: int | None = None,
        sinks: Tensor | None = None, kv_cache_sf: Pair | None = None,
        skip_softmax_threshold_scale_factor: float | None = None, use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None, skip_softmax_tally: Tensor | None = None,
    ) -> Result:  # fmt: skip
        """One layer's output `[rows, num_qo_heads, head_dim_vo]`, or with `return_lse` that and its LSE."""
        refuse("JIT variants or fp8 queries, which extra positional arguments serve", args=args)
        refuse("sparse compression", uses_spcompress=uses_spcompress)
        planned = self._last_plan().options.window_left
        if window_left not in (None, planned):
            raise ValueError(f"window_left must be the planned {planned}, not {window_left}")
        sides = split_paged_cache(paged_kv_cache, self._kv_layout)
        call = Call(
            q, sides, Scales(q_scale, k_scale, v_scale), sinks, skip_softmax_threshold_scale_factor,
            skip_softmax_tally, return_lse, out, lse, lse_base, lse_layout, kv_cache_sf,
        )  # fmt: skip
        return self._run(call)

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
