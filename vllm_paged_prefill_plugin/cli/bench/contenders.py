"""The kernels under test, each a function from a batch to the ways in which it can run that batch."""

from collections.abc import Collection
from functools import cache, partial
from importlib.util import find_spec

import torch
import triton
from torch import Tensor

from paged_prefill import KVCache, Limits, PagedAttention, Tuning

from .batch import Batch, Layer
from .flash_peers import cascade, fa2, fa3, fa4
from .launch import Contender, Launch, unfused_output
from .results import OURS_FP8
from .triton_peer import vllm_triton

# What `vllm serve` gives Llama-3.1 on an H100.
SERVING_LIMITS = Limits(requests=1024, tokens=8192, context=131072)
FLASHINFER_WORKSPACE_BYTES = 512 * 2**20
FLASHINFER_HEAD_SIZES = (64, 128, 256, 512)
FLASHINFER_FEATURES = {"window", "chunk", "soft_cap", "page_size", "cache", "fp8_output"}


def ours(
    batch: Batch,
    kernel: str = "auto",
    share_prefixes: bool = True,
    tuning: Tuning | None = None,
    fp8_queries: bool = False,
) -> list[Launch]:
    case, encoder = batch.case, batch.case.kind == "encoder"
    if fp8_queries and not case.static_fp8:
        return []
    limits = Limits(
        requests=max(SERVING_LIMITS.requests, triton.next_power_of_2(batch.requests)),
        tokens=max(SERVING_LIMITS.tokens, triton.next_power_of_2(batch.tokens)),
        context=max(SERVING_LIMITS.context, triton.next_power_of_2(batch.max_kv_len)),
    )
    attention = PagedAttention(
        batch.geometry, limits, batch.device, kernel, share_prefixes, tuning or Tuning(),
        mask=batch.mask, batch_invariant=case.batch_invariant, fp8_queries=fp8_queries,
    )  # fmt: skip

    if encoder:
        table = batch.cu_seqlens_q[:-1, None]
    else:  # The engine's table is as wide as the longest context, and planning must be quick in spite of that.
        width = triton.cdiv(batch.held(limits.context), batch.page_size)
        table = torch.nn.functional.pad(batch.block_table, (0, width - batch.block_table.shape[1]))
    causal = batch.causality(torch.bool)
    plan = partial(attention.plan, batch.cu_seqlens_q, batch.seq_lens, table, causal, batch.spans, batch.prefix_lens)
    plan()
    held, spared = attention.reads.tolist()

    run = partial(
        attention.run,
        scale=batch.scale,
        lse=torch.empty(batch.tokens, batch.query_heads, device=batch.device) if case.shard else None,
        soft_cap=case.soft_cap,
        alibi_slopes=batch.alibi_slopes,
        alibi_sqrt=case.alibi == "sqrt",
        sinks=batch.sinks,
        output_scale=batch.output_scale,
    )
    layers = [
        partial(run, x.query, KVCache.from_ragged(*x.ragged) if encoder else x.cache, x.output) for x in batch.layers
    ]
    notes = [f"{attention.kernel} kernel", f"{spared / max(held, 1):.0%} of KV reads spared"]
    return [Launch(layers, plan, notes, fp8_arithmetic=fp8_queries)]


@unfused_output
def flashinfer(batch: Batch, head_sizes: Collection[int] = FLASHINFER_HEAD_SIZES) -> list[Launch]:
    """FlashInfer's paged prefill on its fa2 kernels, which keep 16-bit queries.

    nvcc takes minutes to build each combination of head size, cache type, window and soft cap on its first use.
    """
    case = batch.case
    served = case.features <= FLASHINFER_FEATURES or (case.kind == "non-causal" and case.features == {"kind"})
    if not served or case.cache == "int8" or batch.head_size not in head_sizes:
        return []
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    wrapper = BatchPrefillWithPagedKVCacheWrapper(flashinfer_workspace(batch.device), "NHD", backend="fa2")
    wrapper.plan(
        batch.cu_seqlens_q,
        *batch.page_lists(),
        num_qo_heads=batch.query_heads,
        num_kv_heads=batch.kv_heads,
        head_dim_qk=batch.head_size,
        page_size=batch.page_size,
        causal=case.kind == "causal",
        sm_scale=batch.scale,
        window_left=(case.window or 0) - 1,
        logits_soft_cap=case.soft_cap,
        q_data_type=batch.dtype,
        kv_data_type=batch.cache_dtype,
        o_data_type=batch.dtype,
    )

    def call(layer: Layer) -> partial:
        scales = {"k_scale": layer.cache.key_scales, "v_scale": layer.cache.value_scales}
        on_host = {name: scale.item() for name, scale in scales.items() if scale is not None}
        return partial(wrapper.run, layer.query, layer.keys_and_values, out=layer.output, **on_host)

    return [Launch([call(layer) for layer in batch.layers])]


@cache
def flashinfer_workspace(device: torch.device) -> Tensor:
    return torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


CONTENDERS: dict[str, Contender] = {
    "ours": ours,
    OURS_FP8: partial(ours, fp8_queries=True),
    "ours-portable": partial(ours, kernel="portable"),
    "fa2": fa2,
    "fa3": fa3,
    "fa4": fa4,
    "triton": vllm_triton,
    "flashinfer": flashinfer,
    "cascade": cascade,
}

# The modules that each peer imports, and the major compute capabilities that it runs on.
_NEEDS = {
    "fa2": (["vllm.vllm_flash_attn._vllm_fa2_C"], [8, 9, 10, 11, 12]),
    "fa3": (["vllm.vllm_flash_attn._vllm_fa3_C"], [9]),
    "fa4": (["cutlass", "quack", "vllm.vllm_flash_attn.cute"], [9, 10, 11]),
    "triton": (["vllm.v1"], [8, 9, 10, 11, 12]),
    "flashinfer": (["flashinfer"], [8, 9, 10, 11, 12]),
}
_NEEDS["cascade"] = _NEEDS["fa3"]
_NEEDS["m3-token"] = _NEEDS["m3-decode"] = _NEEDS["triton"]
_NEEDS["m3-tiled"] = (["cutlass", "quack", "vllm.v1"], [9])
_NEEDS["msa"] = (["cutlass", "flashinfer"], [9])


def why_unavailable(name: str) -> str | None:
    """Why a contender cannot run on this machine's GPU, or None if it can."""
    if name not in _NEEDS:
        return None
    modules, capabilities = _NEEDS[name]
    major, minor = torch.cuda.get_device_capability()
    if torch.version.hip or major not in capabilities:
        return f"it does not support this GPU (compute capability {major}.{minor})"
    try:
        return next((f"{module} is not installed" for module in modules if not find_spec(module)), None)
    except ImportError as error:
        return str(error)
