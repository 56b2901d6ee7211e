"""One request, planned and run in one call, with no synchronisation."""

import functools

import torch
from torch import Tensor

from paged_prefill.flashinfer.layer import Outputs, Pair, Result, Scale, Scales, run_layer, view_cache
from paged_prefill.flashinfer.options import check_layout_and_backend, geometry_of, mask_of, refuse, scores_of
from paged_prefill.flashinfer.pool import Pool, is_capturing
from paged_prefill.geometry import Limits


@functools.lru_cache(maxsize=4)
def _pool_of(device: torch.device, stream: torch.cuda.Stream | None) -> Pool:
    """An instance serves one stream at a time."""
    return Pool(torch.empty(0, dtype=torch.uint8, device=device))


def _current_pool(device: torch.device) -> Pool:
    if is_capturing(device):
        return _pool_of.__wrapped__(device, None)  # A graph must own its buffers: a kept pool may replace them.
    return _pool_of(device, torch.cuda.current_stream(device) if device.type == "cuda" else None)


def single_prefill_with_kv_cache(
    q: Tensor, k: Tensor, v: Tensor, scale_q: Tensor | None = None, scale_k: Tensor | None = None,
    scale_v: Tensor | None = None, o_dtype: torch.dtype | None = None, custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None, causal: bool = False, kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False, sm_scale: float | None = None,
    window_left: int = -1, logits_soft_cap: float | None = None, rope_scale: float | None = None,
    rope_theta: float | None = None, backend: str = "auto", return_lse: bool = False, kv_cache_sf: Pair | None = None,
    k_scale: Scale = None, v_scale: Scale = None, *, alibi_slopes: Tensor | None = None, sinks: Tensor | None = None,
) -> Result:  # fmt: skip
    """Attention of `q`, `[rows, heads, head size]`, whose rows are the last of the request that `k` and `v` hold."""
    refuse("custom masks", custom_mask=custom_mask, packed_custom_mask=packed_custom_mask)
    refuse("fp8 queries; an fp8 cache takes k_scale and v_scale", scale_q=scale_q, scale_k=scale_k, scale_v=scale_v)
    refuse("NVFP4", kv_cache_sf=kv_cache_sf)
    check_layout_and_backend(kv_layout, backend)
    for name, tensor in ("q", q), ("k", k), ("v", v):
        if tensor.dim() != 3:
            raise ValueError(f"{name} must have 3 axes, not shape {list(tensor.shape)}")
    (rows, heads, head_size), device = q.shape, q.device
    length, kv_heads = k.shape[kv_layout.index("N")], k.shape[kv_layout.index("H")]
    geometry = geometry_of(heads, kv_heads, head_size, v.shape[2], None, q.dtype, k.dtype, o_dtype)
    scores = scores_of(
        geometry, device, sm_scale, logits_soft_cap, pos_encoding_mode, alibi_slopes, rope_scale, rope_theta
    )
    cache = view_cache(geometry, device, kv_layout, {"k": k, "v": v})
    needed = Limits(1, max(rows, 1), max(length, 1))
    attention = _current_pool(device).fitting(geometry, mask_of(window_left), False, needed)
    ends = torch.arange(2, dtype=torch.int32, device=device)
    attention.plan(ends * rows, ends[1:] * length, ends[:1, None], bool(causal))
    return run_layer(attention, scores, q, cache, Scales(None, k_scale, v_scale), sinks, Outputs(return_lse=return_lse))


single_prefill_with_kv_cache_return_lse = functools.partial(single_prefill_with_kv_cache, return_lse=True)
