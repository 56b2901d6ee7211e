"""FlashAttention 2, 3 and 4, called as vLLM's FLASH_ATTN backend calls them on Hopper."""

from functools import partial
from typing import Any

import numpy as np
import torch

from .batch import Batch, Layer
from .glue import merge
from .launch import FP8_QUERY_NOTE, Launch, fp8_query, unfused_output

# vLLM lets FA3 choose its splits when eager, and allows it 32 in the full CUDA graphs that small batches run in.
GRAPH_SPLITS, GRAPH_TOKENS = 32, 1024
FA4_FP8_HEAD_SIZES = (64, 96, 128, 192, 256)
FA4_FP8_512_PAGE_SIZE = 64


@unfused_output
def fa2(batch: Batch) -> list[Launch]:
    """On Hopper, vLLM turns to FA2 only for ALiBi."""
    case = batch.case
    if case.alibi != "linear" or case.cache or case.sinks or case.value_size or _needs_fa4(batch):
        return []
    return [_launch(batch, fa_version=2, alibi_slopes=batch.alibi_slopes, num_splits=int(case.batch_invariant))]


@unfused_output
def fa3(batch: Batch) -> list[Launch]:
    case = batch.case
    if not _in_backend(batch) or _needs_fa4(batch):
        return []
    if case.batch_invariant or case.kind == "encoder":
        return [_launch(batch, fa_version=3, num_splits=int(case.batch_invariant))]

    from vllm.vllm_flash_attn import get_scheduler_metadata

    step = _arguments(batch)
    schedule = partial(
        get_scheduler_metadata,
        batch_size=batch.requests,
        max_seqlen_q=batch.max_query_len,
        max_seqlen_k=step["max_seqlen_k"],
        num_heads_q=batch.query_heads,
        num_heads_kv=batch.kv_heads,
        headdim=batch.head_size,
        cache_seqlens=step["seqused_k"],
        qkv_dtype=batch.cache_dtype,
        cu_seqlens_q=batch.cu_seqlens_q,
        page_size=batch.page_size,
        causal=step["causal"],
        window_size=step["window_size"],
    )
    return [
        _launch(batch, fa_version=3, num_splits=splits, scheduler_metadata=schedule(num_splits=splits))
        for splits in ((0, GRAPH_SPLITS) if batch.tokens <= GRAPH_TOKENS else (0,))
    ]


@unfused_output
def fa4(batch: Batch) -> list[Launch]:
    case = batch.case
    if not _in_backend(batch) or case.batch_invariant or (case.cache and not _fa4_reads_fp8(batch)):
        return []
    return [_launch(batch, fa_version=4, num_splits=0, **_fa4_mask(batch))]


def cascade(batch: Batch) -> list[Launch]:
    """FA3 told what is shared: each group's stacked queries over its prefix, each request over its rest, a merge.

    vLLM has no such path. It applies to plain cases whose groups have prefixes of one length and cover the batch.
    """
    groups = sorted(batch.case.shared)
    members = [request for first, count, _ in groups for request in range(first, first + count)]
    page_counts = {tokens // batch.page_size for _, _, tokens in groups}
    if batch.case.features or members != list(range(batch.requests)) or len(page_counts) != 1 or 0 in page_counts:
        return []
    [pages] = page_counts
    length, leaders = pages * batch.page_size, [first for first, _, _ in groups]
    group_starts = batch.starts[[*leaders, batch.requests]]

    partial_result = partial(_calls, batch, fa_version=3, return_softmax_lse=True, out=None)
    prefixes = partial_result(
        cu_seqlens_q=batch.to_device(group_starts),
        max_seqlen_q=int(np.diff(group_starts).max()),
        seqused_k=batch.to_device(np.full(len(groups), length)),
        max_seqlen_k=length,
        block_table=batch.to_device(batch.pages[leaders]),
        causal=False,
    )
    rests = partial_result(
        seqused_k=batch.seq_lens - length,
        max_seqlen_k=batch.max_kv_len - length,
        block_table=batch.block_table[:, pages:],
    )

    def attend(layer: Layer, prefix: partial, rest: partial) -> None:
        merge(layer.output, *prefix(), *rest())

    return [Launch([partial(attend, *calls) for calls in zip(batch.layers, prefixes, rests, strict=True)])]


def _in_backend(batch: Batch) -> bool:
    """Whether FA3 or FA4 might serve the batch."""
    case = batch.case
    if case.shard:
        return case.features <= {"shard", "soft_cap", "page_size"}
    custom_masks = [case.kind == "per-request", bool(case.spans), case.open_prefix is not None]
    return not case.alibi and case.cache in (None, "fp8_e4m3") and case.scales != "token" and sum(custom_masks) <= 1


def _needs_fa4(batch: Batch) -> bool:
    case = batch.case
    custom_mask = case.kind == "per-request" or batch.mask.spans or batch.mask.open_prefix
    return custom_mask or batch.head_size > 256 or (case.sinks and batch.value_size != batch.head_size)


def _fa4_reads_fp8(batch: Batch) -> bool:
    if batch.head_size == 512:
        return batch.page_size == FA4_FP8_512_PAGE_SIZE and batch.case.kind == "causal" and not batch.case.spans
    return batch.head_size == batch.value_size and batch.head_size in FA4_FP8_HEAD_SIZES and not batch.case.spans


def _fa4_mask(batch: Batch) -> dict[str, Any]:
    """The arguments for the masks that only FA4 has. The mask functions are vLLM's own."""
    case = batch.case
    if case.kind == "per-request":
        return {"dynamic_causal": batch.causality(torch.int32), "causal": not case.window}
    if not (batch.mask.spans or batch.mask.open_prefix):
        return {}

    from vllm.v1.attention.backends.flash_attn import _make_mm_prefix_mask_mod, _make_rswa_mask_mod
    from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges

    if batch.mask.open_prefix:
        # vLLM leaves `causal` on here. On sm_90, FA4 then ignores the mask function, and its answer is wrong.
        tensors = [batch.prefix_lens, batch.to_device(np.array([case.window]))]
        return {"mask_mod": _make_rswa_mask_mod(), "aux_tensors": tensors, "window_size": None}

    ranges = np.empty((batch.tokens, 2), dtype=np.int32)
    spans = {request: list(case.spans) for request in range(batch.requests)}
    if not fill_mm_prefix_query_ranges(ranges, spans, batch.cu_seqlens_q.cpu(), batch.seq_lens.cpu()):
        return {}
    mask = _make_mm_prefix_mask_mod(case.window if case.window_limits_spans else 0, case.window)
    tensors = [batch.to_device(ranges), batch.cu_seqlens_q]
    return {"mask_mod": mask, "aux_tensors": tensors, "window_size": None, "causal": False}


def _launch(batch: Batch, **options: Any) -> Launch:
    calls, notes = _calls(batch, **options), [f"num_splits={options['num_splits']}"]
    if batch.case.shard:
        notes.append("the context's pass and the new tokens' pass; their merge not timed")
        return Launch(_with_new_tokens(batch, calls, batch.case.shard[1], options), notes=notes, context_only=True)
    notes += [FP8_QUERY_NOTE] * _quantises_query(batch)
    return Launch(calls, notes=notes, fp8_arithmetic=bool(batch.case.cache))


def _with_new_tokens(batch: Batch, contexts: list[partial], ranks: int, options: dict[str, Any]) -> list[partial]:
    """Under context parallelism each rank also attends among the new tokens, for its own share of the heads."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    query = batch.random(batch.tokens, batch.query_heads // ranks, batch.head_size)
    keys, values = batch.random(2, batch.tokens, batch.kv_heads, batch.head_size)
    new_tokens = partial(
        flash_attn_varlen_func,
        query,
        keys,
        values,
        out=torch.empty_like(query),
        cu_seqlens_q=batch.cu_seqlens_q,
        max_seqlen_q=batch.max_query_len,
        cu_seqlens_k=batch.cu_seqlens_q,
        max_seqlen_k=batch.max_query_len,
        softmax_scale=batch.scale,
        causal=True,
        softcap=batch.case.soft_cap or 0,
        return_softmax_lse=True,
        fa_version=options["fa_version"],
        num_splits=options["num_splits"],
    )

    def attend(context: partial) -> None:
        context()
        new_tokens()

    return [partial(attend, context) for context in contexts]


def _quantises_query(batch: Batch) -> bool:
    return bool(batch.case.cache) and batch.head_size != 512


def _calls(batch: Batch, **overrides: Any) -> list[partial]:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    step = _arguments(batch)
    return [partial(flash_attn_varlen_func, **step | _tensors(batch, layer) | overrides) for layer in batch.layers]


def _arguments(batch: Batch) -> dict[str, Any]:
    """What every layer's call has in common."""
    case, causal = batch.case, batch.case.kind == "causal"
    arguments = {
        "cu_seqlens_q": batch.cu_seqlens_q,
        "max_seqlen_q": batch.max_query_len,
        "max_seqlen_k": batch.max_kv_len,
        "softmax_scale": batch.scale,
        "causal": causal,
        "window_size": [case.window - 1, 0 if causal else case.window - 1] if case.window else [-1, -1],
        "softcap": case.soft_cap or 0,
        "s_aux": batch.sinks,
    }
    if case.kind == "encoder":
        return arguments | {"cu_seqlens_k": batch.cu_seqlens_q}
    arguments |= {"seqused_k": batch.seq_lens, "block_table": batch.block_table}
    if case.shard:
        contexts = np.array([batch.held(cached) for cached in (batch.kv_lens - batch.query_lens).tolist()])
        arguments |= {"seqused_k": batch.to_device(contexts), "max_seqlen_k": max(1, int(contexts.max()))}
        arguments |= {"causal": False, "return_softmax_lse": True}
    return arguments


def _tensors(batch: Batch, layer: Layer) -> dict[str, Any]:
    keys, values = layer.ragged if batch.case.kind == "encoder" else layer.keys_and_values
    tensors = {"q": layer.query, "k": keys, "v": values, "out": layer.output}
    scales = {"k_descale": layer.cache.key_scales, "v_descale": layer.cache.value_scales}
    if _quantises_query(batch):
        tensors["q"], scales["q_descale"] = fp8_query(layer)
    shape = batch.requests, batch.kv_heads
    return tensors | {name: scale.expand(shape) for name, scale in scales.items() if scale is not None}
