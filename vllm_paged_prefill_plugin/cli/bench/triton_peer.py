"""vLLM's Triton kernels, called as its TRITON_ATTN and TRITON_ATTN_DIFFKV backends call them."""

from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from .batch import Batch, Layer
from .launch import FP8_QUERY_NOTE, Launch, fp8_query, unfused_output

# Keys are split into this many segments while requests x KV heads is at most this grid, rounded to a captured size.
SEGMENTS, UNSPLIT_GRID = 16, 128
CAPTURED_SIZES = (1, 2, 4, *range(8, UNSPLIT_GRID + 1, 8))


def vllm_triton(batch: Batch) -> list[Launch]:
    if batch.case.shard or batch.case.scales == "head":
        return []
    if batch.case.kind == "encoder":
        return _encoder(batch)
    return _unified(batch) if batch.value_size == batch.head_size else _different_values(batch)


@unfused_output
def _encoder(batch: Batch) -> list[Launch]:
    if not batch.case.features <= {"kind", "window", "sinks", "fp8_output", "batch_invariant"}:
        return []
    from vllm.v1.attention.ops.triton_prefill_attention import context_attention_fwd

    reach = (batch.case.window or 0) - 1
    attend = partial(
        context_attention_fwd,
        b_start_loc=batch.cu_seqlens_q,
        b_seq_len=batch.seq_lens,
        max_input_len=batch.max_query_len,
        is_causal=False,
        softmax_scale=batch.scale,
        sliding_window_q=reach,
        sliding_window_k=reach,
        sinks=batch.sinks,
    )
    return [Launch([partial(attend, layer.query, *layer.ragged, layer.output) for layer in batch.layers])]


def _unified(batch: Batch) -> list[Launch]:
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention
    from vllm.v1.kv_cache_interface import get_kv_quant_mode

    case = batch.case
    tensors = [_tensors(batch, layer) for layer in batch.layers]
    mode: str = case.cache or "auto"
    if case.scales == "token":
        if case.cache == "fp8_e5m2":
            return []
        mode = "int8_per_token_head" if case.cache == "int8" else "fp8_per_token_head"
        pool = batch.empty_pool(len(batch.layers), 2 * (batch.head_size + torch.float32.itemsize))
        for arguments, layer, cells in zip(tensors, batch.layers, pool, strict=True):
            arguments |= _with_inline_scales(layer, cells)
    elif case.cache == "int8":
        return []

    attend = partial(
        unified_attention,
        **_arguments(batch),
        max_seqlen_k=batch.max_kv_len,
        output_scale=batch.output_scale,
        mm_prefix_range=batch.spans,
        mm_prefix_clamp_sliding_window=case.window_limits_spans,
        rswa_prefix_lens=batch.prefix_lens,
        rswa_window=case.window if batch.mask.open_prefix else None,
        kv_quant_mode=get_kv_quant_mode(mode),
    )
    return [_launch(batch, [partial(attend, **arguments) for arguments in tensors])]


@unfused_output
def _different_values(batch: Batch) -> list[Launch]:
    case = batch.case
    if case.features & {"kind", "spans", "open_prefix", "scales"} or case.cache not in (None, "fp8_e4m3"):
        return []
    from vllm.v1.attention.ops.triton_unified_attention_diffkv import unified_attention_diffkv

    attend = partial(unified_attention_diffkv, **_arguments(batch))
    return [_launch(batch, [partial(attend, **_tensors(batch, layer)) for layer in batch.layers])]


def _quantises_query(batch: Batch) -> bool:
    return batch.case.cache == "fp8_e4m3" and batch.case.scales == "tensor"


def _launch(batch: Batch, calls: list[partial]) -> Launch:
    lossy = _quantises_query(batch)
    return Launch(calls, notes=[FP8_QUERY_NOTE] * lossy, fp8_arithmetic=lossy)


def _arguments(batch: Batch) -> dict[str, Any]:
    """What both paged kernels take for every layer."""
    case = batch.case
    arguments = {
        "cu_seqlens_q": batch.cu_seqlens_q,
        "max_seqlen_q": batch.max_query_len,
        "seqused_k": batch.seq_lens,
        "block_table": batch.block_table,
        "softmax_scale": batch.scale,
        "causal": batch.causality(torch.int32),
        "window_size": (case.window - 1, 0) if case.window and not batch.mask.open_prefix else (-1, -1),
        "softcap": case.soft_cap or 0,
        "alibi_slopes": batch.alibi_slopes,
        "use_alibi_sqrt": case.alibi == "sqrt",
        "sinks": batch.sinks,
    }
    # On Hopper, all that batch-invariant mode changes is that keys are never split.
    return arguments if case.batch_invariant else arguments | _split_buffers(batch)


def _split_buffers(batch: Batch) -> dict[str, Any]:
    """With rows for short multi-token queries too, as under speculative decoding."""
    from vllm.v1.attention.ops.triton_unified_attention import MAX_3D_QUERY_LEN

    threshold = min(CAPTURED_SIZES, key=lambda size: abs(size - UNSPLIT_GRID // batch.kv_heads))
    rows = threshold * min(batch.max_query_len, MAX_3D_QUERY_LEN)
    buffer = partial(torch.empty, rows, batch.query_heads, SEGMENTS, device=batch.device)
    return {
        "seq_threshold_3D": threshold,
        "num_par_softmax_segments": SEGMENTS,
        "softmax_segm_output": buffer(triton.next_power_of_2(batch.value_size)),
        "softmax_segm_max": buffer(),
        "softmax_segm_expsum": buffer(),
    }


def _tensors(batch: Batch, layer: Layer) -> dict[str, Any]:
    keys, values = layer.keys_and_values
    query, query_scale = fp8_query(layer) if _quantises_query(batch) else (layer.query, None)
    scales = {"q_descale": query_scale, "k_descale": layer.cache.key_scales, "v_descale": layer.cache.value_scales}
    return {"q": query, "k": keys, "v": values, "out": layer.output} | scales


def _with_inline_scales(layer: Layer, cells: Tensor) -> dict[str, Any]:
    """Copy a layer's cache into the backend's own cells: K, its scale, V, its scale."""
    cache, tensors = layer.cache, {}
    sources = [(cache.keys, cache.key_scales), (cache.values, cache.value_scales)]
    for name, half, (stored, scales) in zip("kv", cells.chunk(2, dim=-1), sources, strict=True):
        assert scales is not None
        size = stored.shape[-1]
        half[..., :size] = stored.view(torch.uint8)
        inline_scales = half[..., size:].view(torch.float32)[..., 0].copy_(scales)
        tensors[name] = half.view(stored.dtype).transpose(1, 2)
        tensors[f"{name}_scale_cache"] = inline_scales.transpose(1, 2)
    return tensors | {"k_descale": None, "v_descale": None}
