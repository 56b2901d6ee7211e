"""FlashInfer's options, in the library's terms."""

import functools
import math
import re
from typing import NamedTuple

import torch
from torch import Tensor

from paged_prefill.checks import check_vector
from paged_prefill.geometry import LONGEST_CONTEXT, Geometry
from paged_prefill.mask import NO_RULES, Mask

DataType = str | torch.dtype

THEIR_NAMES = {
    "query_heads": "num_qo_heads",
    "kv_heads": "num_kv_heads",
    "head_size": "head_dim_qk",
    "value_size": "head_dim_vo",
    "dtype": "q_data_type",
    "cache_dtype": "kv_data_type",
}


class Scores(NamedTuple):
    """What a plan says of the logits."""

    scale: float
    soft_cap: float | None
    slopes: Tensor | None


def refuse(feature: str, **arguments: object) -> None:
    """Raise if any of these arguments is given."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) or value:
            raise NotImplementedError(f"{name} cannot be honoured: there is no kernel for {feature}")


def check_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")


def check_layout_and_backend(kv_layout: str, backend: str) -> None:
    check_choice("kv_layout", kv_layout, "NHD", "HND")
    check_choice("backend", backend, "auto", "fa2", "fa3")  # The others give some arguments another meaning.


def _dtype(name: str, data_type: DataType) -> torch.dtype:
    dtype = getattr(torch, data_type, None) if isinstance(data_type, str) else data_type
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name} must be a torch dtype or the name of one, not {data_type!r}")
    return dtype


@functools.cache
def geometry_of(
    num_qo_heads: int, num_kv_heads: int, head_dim_qk: int, head_dim_vo: int | None, page_size: int | None,
    q_data_type: DataType, kv_data_type: DataType | None, o_data_type: DataType | None,
) -> Geometry:  # fmt: skip
    dtype, cache_dtype = _dtype("q_data_type", q_data_type), _dtype("kv_data_type", kv_data_type or q_data_type)
    try:
        geometry = Geometry(num_qo_heads, num_kv_heads, head_dim_qk, page_size, dtype, head_dim_vo or 0, cache_dtype)
    except ValueError as error:
        raise ValueError(re.sub(r"\w+", lambda word: THEIR_NAMES.get(word[0], word[0]), str(error))) from None
    if _dtype("o_data_type", o_data_type or dtype) != dtype:
        raise NotImplementedError(f"o_data_type or o_dtype must be the query's {dtype}, not {o_data_type}")
    return geometry


def mask_of(window_left: int) -> Mask:
    if window_left < -1:
        raise ValueError(f"window_left must be -1, for no window, or at least 0, not {window_left}")
    return Mask(window=window_left + 1, window_ahead=False) if 0 <= window_left < LONGEST_CONTEXT else NO_RULES


def scores_of(
    geometry: Geometry, device: torch.device, sm_scale: float | None, logits_soft_cap: float | None,
    pos_encoding_mode: str, alibi_slopes: Tensor | None, rope_scale: float | None, rope_theta: float | None,
) -> Scores:  # fmt: skip
    check_choice("pos_encoding_mode", pos_encoding_mode, "NONE", "ALIBI", "ROPE_LLAMA")
    refuse(
        "ROPE_LLAMA",
        pos_encoding_mode=pos_encoding_mode == "ROPE_LLAMA",
        rope_scale=rope_scale not in (None, 1.0),
        rope_theta=rope_theta not in (None, 1e4),
    )
    if sm_scale is not None and not 0 < sm_scale < math.inf:
        raise ValueError(f"sm_scale must be positive and finite, not {sm_scale}")
    if logits_soft_cap and not 0 < logits_soft_cap < math.inf:
        raise ValueError(f"logits_soft_cap must be positive and finite, or 0 for no cap, not {logits_soft_cap}")
    if alibi_slopes is not None:
        if pos_encoding_mode != "ALIBI":
            raise ValueError(f"alibi_slopes needs pos_encoding_mode='ALIBI', not {pos_encoding_mode!r}")
        check_vector("alibi_slopes", alibi_slopes, geometry.query_heads, (torch.float32,), device)
    elif pos_encoding_mode == "ALIBI":
        alibi_slopes = _standard_slopes(geometry.query_heads, device)
    return Scores(sm_scale or geometry.head_size**-0.5, logits_soft_cap or None, alibi_slopes)


@functools.cache
def _standard_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series for a power of two of the heads. The rest fall between its terms."""
    series = 1 << heads.bit_length() - 1
    steps = [head + 1 if head < series else head - series + 0.5 for head in range(heads)]
    return torch.tensor([2 ** (-8 * step / series) for step in steps], dtype=torch.float32, device=device)
