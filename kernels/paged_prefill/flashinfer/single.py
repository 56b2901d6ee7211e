"""One request, planned and run in one call."""

import functools

import numpy as np
import torch
from torch import Tensor

from paged_prefill.flashinfer.arrays import Arrays, as_int32, is_capturing
from paged_prefill.flashinfer.layer import Call, Pair, Result
from paged_prefill.flashinfer.options import Options, Patterns, check_layout_and_backend, geometry_of, refuse, scores_of
from paged_prefill.flashinfer.scales import Scale, Scales
from paged_prefill.flashinfer.sizes import count_requests
from paged_prefill.flashinfer.wrapper import Wrapper
from paged_prefill.geometry import FP8_DTYPES


class _SingleWrapper(Wrapper):
    def __init__(self, device: torch.device, kv_layout: str) -> None:
        super().__init__(torch.empty(0, dtype=torch.uint8, device=device), kv_layout, "auto")

    def __call__(self, call: Call, length: int, arrays: Arrays, options: Options, patterns: Patterns) -> Result:
        for name, end in ("qo_indptr", call.q.shape[0]), ("kv_indptr", length):
            # Made on the device, since a graph would keep reading an array on the host.
            step = max(end, 1)
            ends = torch.arange(0, 2 * step, step, dtype=torch.int32, device=self.device)
            arrays.tensors[name], arrays.values[name] = ends if end else ends.zero_(), np.array([0, end])
        requests = count_requests(arrays)
        if not is_capturing(self.device):
            arrays.fetch()
        self._plan_as_known(arrays, requests, options, patterns)
        return self._run(call)


@functools.lru_cache(maxsize=8)
def _kept_wrapper(device: torch.device, kv_layout: str, stream: torch.cuda.Stream | None) -> _SingleWrapper:
    """A wrapper serves one stream at a time."""
    return _SingleWrapper(device, kv_layout)


def _current_wrapper(device: torch.device, kv_layout: str) -> _SingleWrapper:
    if is_capturing(device):
        return _SingleWrapper(device, kv_layout)  # A graph must own its buffers: a kept wrapper may replace them.
    return _kept_wrapper(device, kv_layout, torch.cuda.current_stream(device) if device.type == "cuda" else None)


def single_prefill_with_kv_cache(
    q: Tensor, k: Tensor, v: Tensor, scale_q: Tensor | None = None, scale_k: Tensor | None = None,
    scale_v: Tensor | None = None, o_dtype: torch.dtype | None = None, custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None, causal: bool = False, kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False, sm_scale: float | None = None,
    window_left: int = -1, logits_soft_cap: float | None = None, rope_scale: float | None = None,
    rope_theta: float | None = None, backend: str = "auto", return_lse: bool = False, kv_cache_sf: Pair | None = None,
    k_scale: Scale = None, v_scale: Scale = None, *, alibi_slopes: Tensor | None = None, sinks: Tensor | None = None,
    prefix_len_ptr: Tensor | None = None, token_pos_in_items_ptr: Tensor | None = None,
    q_position_offsets: Tensor | None = None, k_position_offsets: Tensor | None = None,
    skip_softmax_threshold_scale_factor: float | None = None, skip_softmax_tally: Tensor | None = None,
) -> Result:  # fmt: skip
    """Attention of `q`, `[rows, heads, head size]`, whose rows are the last of the request that `k` and `v` hold."""
    refuse("fp8 queries; an fp8 cache takes k_scale and v_scale", scale_q=scale_q, scale_k=scale_k, scale_v=scale_v)
    if k.dtype not in FP8_DTYPES:
        refuse("NVFP4; scales for each token need k and v in fp8", kv_cache_sf=kv_cache_sf)
    check_layout_and_backend(kv_layout, backend)
    for name, tensor in ("q", q), ("k", k), ("v", v):
        if tensor.dim() != 3:
            raise ValueError(f"{name} must have 3 axes, not shape {list(tensor.shape)}")
    (_, heads, head_size), device = q.shape, q.device
    length, kv_heads = k.shape[kv_layout.index("N")], k.shape[kv_layout.index("H")]
    geometry = geometry_of(heads, kv_heads, head_size, v.shape[2], None, q.dtype, k.dtype, o_dtype)
    scores = scores_of(
        geometry, device, sm_scale, logits_soft_cap, pos_encoding_mode, alibi_slopes, rope_scale, rope_theta
    )
    arrays = Arrays(
        device, True, q_position_offsets=q_position_offsets, k_position_offsets=k_position_offsets,
        **as_int32(prefix_len_ptr=prefix_len_ptr),
    )  # fmt: skip
    patterns = Patterns(custom_mask, packed_custom_mask, prefix_len_ptr, token_pos_in_items_ptr)
    call = Call(
        q, {"k": k, "v": v}, Scales(None, k_scale, v_scale), sinks, skip_softmax_threshold_scale_factor,
        skip_softmax_tally, return_lse, kv_cache_sf=kv_cache_sf,
    )  # fmt: skip
    options = Options(geometry, scores, causal, window_left, use_token_head_sf=kv_cache_sf is not None)
    return _current_wrapper(device, kv_layout)(call, length, arrays, options, patterns)


single_prefill_with_kv_cache_return_lse = functools.partial(single_prefill_with_kv_cache, return_lse=True)
