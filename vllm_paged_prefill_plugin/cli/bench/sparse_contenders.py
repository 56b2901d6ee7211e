"""Block-sparse kernels, called as MiniMax-M3's layers call them: the decode rows first, and then the rest."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import paged_prefill

from .batch import Layer
from .cases import Layout
from .launch import Contender, Launch
from .sparse_batch import SparseBatch

VLLM_COMMON = "vllm.models.minimax_m3.common.ops.sparse_attn"
VLLM_HOPPER = "vllm.models.minimax_m3.nvidia.ops.sparse_prefill"
# A decode may verify a few drafted tokens.
LONGEST_DECODE = 8


class Part(NamedTuple):
    """Adjacent requests that go to one call."""

    rows: slice
    picks: Tensor
    block_table: Tensor
    cu_seqlens_q: Tensor
    seq_lens: Tensor
    prefix_lens: Tensor
    max_query_len: int


Binder = Callable[[SparseBatch, Part, Layer], Callable[[], object]]
"""Readies one call."""


def ours(batch: SparseBatch, kernel: str = "auto") -> list[Launch]:
    bind = partial(_bind_any_rows, partial(paged_prefill.block_sparse_attention, kernel=kernel))
    return [_launch(batch, bind, bind)]


def vllm_prefill(module: str, batch: SparseBatch) -> list[Launch]:
    if _count_decodes(batch) == batch.requests:
        return []
    return [_launch(batch, _bind_vllm_decode, partial(_bind_any_rows, import_module(module).minimax_m3_sparse_attn))]


def vllm_decode(batch: SparseBatch) -> list[Launch]:
    return [_launch(batch, _bind_vllm_decode, _bind_vllm_decode)] if _count_decodes(batch) == batch.requests else []


def msa(batch: SparseBatch) -> list[Launch]:
    """FlashInfer's kernels. vLLM's copy of the picks for them is not timed."""
    heads_fit = batch.head_size == 128 and batch.query_heads // batch.kv_heads in (8, 16)
    if not heads_fit or (batch.case.cache, batch.case.top_k, batch.layout) != ("fp8_e4m3", 16, Layout.LBHNC):
        return []
    return [_launch(batch, partial(_bind_msa, decode=True), partial(_bind_msa, decode=False))]


def _count_decodes(batch: SparseBatch) -> int:
    """The leading requests with the same few new tokens."""
    first = batch.query_lens[0]
    return int(np.cumprod(batch.query_lens == first).sum()) if first <= LONGEST_DECODE else 0


def _launch(batch: SparseBatch, bind_decodes: Binder, bind_prefills: Binder) -> Launch:
    decodes = _count_decodes(batch)
    ranges = (bind_decodes, 0, decodes), (bind_prefills, decodes, batch.requests)
    parts = [(bind, _part(batch, first, end)) for bind, first, end in ranges if first < end]

    def attend(calls: list[Callable[[], object]]) -> None:
        for call in calls:
            call()

    return Launch([partial(attend, [bind(batch, part, layer) for bind, part in parts]) for layer in batch.layers])


def _part(batch: SparseBatch, first: int, end: int) -> Part:
    rows, query_lens = slice(int(batch.starts[first]), int(batch.starts[end])), batch.query_lens[first:end]
    return Part(
        rows,
        batch.picks[:, rows],
        batch.block_table[first:end],
        batch.to_device(batch.starts[first : end + 1] - rows.start),
        batch.seq_lens[first:end],
        batch.to_device(batch.kv_lens[first:end] - query_lens),
        int(query_lens.max()),
    )


def _common_arguments(batch: SparseBatch, part: Part, layer: Layer) -> dict[str, Any]:
    keys = layer.cache.keys
    return {
        "q": layer.query[part.rows],
        "kv_cache": keys.as_strided((*keys.shape[:3], 2 * batch.head_size), keys.stride()),
        "topk_idx": part.picks,
        "block_table": part.block_table,
        "seq_lens": part.seq_lens,
        "num_kv_heads": batch.kv_heads,
        "sm_scale": batch.scale,
        "output": layer.output[part.rows],
        "k_scale": layer.cache.key_scales,
        "v_scale": layer.cache.value_scales,
    }


def _bind_any_rows(attend: Callable[..., object], batch: SparseBatch, part: Part, layer: Layer) -> partial:
    lengths = {"cu_seqlens_q": part.cu_seqlens_q, "prefix_lens": part.prefix_lens, "max_query_len": part.max_query_len}
    return partial(attend, **_common_arguments(batch, part, layer), **lengths)


def _bind_vllm_decode(batch: SparseBatch, part: Part, layer: Layer) -> partial:
    attend = import_module(VLLM_COMMON).minimax_m3_sparse_attn_decode
    return partial(attend, **_common_arguments(batch, part, layer), decode_query_len=part.max_query_len)


def _bind_msa(batch: SparseBatch, part: Part, layer: Layer, decode: bool) -> partial:
    from flashinfer.msa_ops import msa_sparse_attention, msa_sparse_decode_attention

    keys, values, key_scale, value_scale = layer.cache
    assert key_scale is not None and value_scale is not None  # noqa: PT018
    last = torch.iinfo(torch.int32).max
    ascending = part.picks.where(part.picks >= 0, last).sort().values
    return partial(
        partial(msa_sparse_decode_attention, seqlen_q=part.max_query_len)
        if decode
        else partial(msa_sparse_attention, cu_seqlens_q=part.cu_seqlens_q),
        layer.query[part.rows],
        keys,
        values,
        ascending.where(ascending < last, -1).contiguous(),
        page_table=part.block_table,
        seqused_k=part.seq_lens,
        causal=True,
        softmax_scale=batch.scale * key_scale.item(),
        v_global_scale=value_scale.item(),
        out=layer.output[part.rows],
    )


SPARSE_CONTENDERS: dict[str, Contender] = {
    "ours": ours,
    "m3-token": partial(vllm_prefill, VLLM_COMMON),
    "m3-tiled": partial(vllm_prefill, VLLM_HOPPER),
    "m3-decode": vllm_decode,
    "msa": msa,
}
