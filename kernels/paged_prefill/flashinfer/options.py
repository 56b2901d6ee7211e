"""FlashInfer's options, in the library's terms."""

import functools
import math
import re
from typing import NamedTuple

import torch
from torch import Tensor

from paged_prefill import Mask, Rope
from paged_prefill.checks import check_vector
from paged_prefill.geometry import LONGEST_CONTEXT, Geometry
from paged_prefill.scoring import ROTATED_HEAD_SIZES

DataType = str | torch.dtype

THEIR_NAMES = {
    "query_heads": "num_qo_heads",
    "kv_heads": "num_kv_heads",
    "head_size": "head_dim_qk",
    "value_size": "head_dim_vo",
    "dtype": "q_data_type",
    "cache_dtype": "kv_data_type",
    "skip_softmax": "skip_softmax_threshold_scale_factor",
    "skip_softmax.tally": "skip_softmax_tally",
}


class Scores(NamedTuple):
    """What a plan says of the logits."""

    scale: float
    soft_cap: float | None
    slopes: Tensor | None
    rope: Rope | None

    @property
    def has_positions(self) -> bool:
        return self.slopes is not None or self.rope is not None


class Options(NamedTuple):
    geometry: Geometry
    scores: Scores
    causal: bool
    window_left: int
    fixed_split_size: int | None = None
    disable_split_kv: bool = False
    use_token_head_sf: bool = False
    max_sequence_kv: int | None = None

    @property
    def unsplit(self) -> bool:
        return self.disable_split_kv or (self.fixed_split_size or 0) > 0


class Patterns(NamedTuple):
    """The arguments that take the place of `causal`."""

    custom_mask: Tensor | None
    packed_custom_mask: Tensor | None
    prefix_len_ptr: Tensor | None
    token_pos_in_items_ptr: Tensor | None
    token_pos_in_items_len: int = 0
    max_item_len_ptr: Tensor | None = None

    @property
    def is_packed(self) -> bool:
        return self.packed_custom_mask is not None

    @property
    def mask(self) -> Tensor | None:
        return self.packed_custom_mask if self.is_packed else self.custom_mask

    def kind(self) -> str | None:
        """The library's `Mask.pattern`."""
        if self.prefix_len_ptr is None:
            if (
                self.token_pos_in_items_ptr is not None
                or self.max_item_len_ptr is not None
                or self.token_pos_in_items_len
            ):
                raise ValueError(
                    "token_pos_in_items_ptr, token_pos_in_items_len and max_item_len_ptr need prefix_len_ptr"
                )
            return None if self.mask is None else "bits"
        if self.token_pos_in_items_ptr is None:
            raise ValueError("prefix_len_ptr needs token_pos_in_items_ptr")
        if self.mask is not None:
            raise ValueError("prefix_len_ptr would override custom_mask and packed_custom_mask: give only one of them")
        return "items"


def in_their_words(error: ValueError) -> ValueError:
    return ValueError(re.sub(r"(?<!\.)\b\w+(\.tally)?", lambda word: THEIR_NAMES.get(word[0], word[0]), str(error)))


def refuse(feature: str, **arguments: object) -> None:
    """Raise if any of these arguments is given."""
    for name, value in arguments.items():
        if value is not None and (isinstance(value, Tensor) or value):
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
        raise in_their_words(error) from None
    if _dtype("o_data_type", o_data_type or dtype) != dtype:
        raise NotImplementedError(f"o_data_type or o_dtype must be the query's {dtype}, not {o_data_type}")
    return geometry


@functools.lru_cache
def mask_of(window_left: int, pattern: str | None) -> Mask:
    if window_left < -1:
        raise ValueError(f"window_left must be -1, for no window, or at least 0, not {window_left}")
    if 0 <= window_left < LONGEST_CONTEXT:
        return Mask(window=window_left + 1, window_ahead=False, pattern=pattern)
    return Mask(pattern=pattern)


def scores_of(
    geometry: Geometry, device: torch.device, sm_scale: float | None, logits_soft_cap: float | None,
    pos_encoding_mode: str, alibi_slopes: Tensor | None, rope_scale: float | None, rope_theta: float | None,
) -> Scores:  # fmt: skip
    check_choice("pos_encoding_mode", pos_encoding_mode, "NONE", "ALIBI", "ROPE_LLAMA")
    rope = _rope_of(geometry, rope_scale, rope_theta) if pos_encoding_mode == "ROPE_LLAMA" else None
    if rope is None and (rope_scale not in (None, Rope.scale) or rope_theta not in (None, Rope.theta)):
        raise ValueError(f"rope_scale and rope_theta need pos_encoding_mode='ROPE_LLAMA', not {pos_encoding_mode!r}")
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
    return Scores(sm_scale or geometry.head_size**-0.5, logits_soft_cap or None, alibi_slopes, rope)


def _rope_of(geometry: Geometry, scale: float | None, theta: float | None) -> Rope:
    if geometry.head_size not in ROTATED_HEAD_SIZES:
        raise ValueError(f"head_dim_qk must be one of {ROTATED_HEAD_SIZES} for ROPE_LLAMA, not {geometry.head_size}")
    for name, value in ("rope_scale", scale), ("rope_theta", theta):
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ValueError(f"{name} must be a positive and finite number, not {value}")
    return Rope(theta or Rope.theta, scale or Rope.scale)


@functools.cache
def _standard_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series for a power of two of the heads. The rest fall between its terms."""
    series = 1 << heads.bit_length() - 1
    steps = [head + 1 if head < series else head - series + 0.5 for head in range(heads)]
    return torch.tensor([2 ** (-8 * step / series) for step in steps], dtype=torch.float32, device=device)
