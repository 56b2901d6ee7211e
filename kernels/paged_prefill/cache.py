"""The KV cache as strided views."""

from typing import NamedTuple

import torch

from paged_prefill.checks import check_vector, check_view
from paged_prefill.core.views import CacheView
from paged_prefill.geometry import Geometry

ROW_ALIGNMENT = 16
"""In bytes, as TMA requires."""


class KVCache(NamedTuple):
    """One layer's keys and values, each a view `[pages, KV heads, page size, head size]` with any outer strides.

    An 8-bit cache also has float32 scales, by which stored values are multiplied: one in all, one for each KV head, or
    a view `[pages, KV heads, page size]`.
    """

    keys: torch.Tensor
    values: torch.Tensor
    key_scales: torch.Tensor | None = None
    value_scales: torch.Tensor | None = None

    @staticmethod
    def cell_bytes(head_size: int, value_size: int, cache_dtype: torch.dtype, token_scales: bool = False) -> int:
        """What one token of one head takes in a packed cache: its key, its value, and perhaps their two scales."""
        return _row_bytes(head_size, cache_dtype) + _row_bytes(value_size, cache_dtype) + token_scales * ROW_ALIGNMENT

    @classmethod
    def from_packed(
        cls, packed: torch.Tensor, geometry: Geometry | None = None, token_scales: bool = False
    ) -> "KVCache":
        """View `[pages, KV heads, page size, cell]`, as vLLM stores it. With no `geometry`, a cell has two halves."""
        if geometry is None:
            if token_scales:
                raise ValueError("token_scales needs a geometry")
            return cls(*packed.chunk(2, -1))
        head_size, value_size, dtype = geometry.head_size, geometry.value_size, geometry.cache_dtype
        needed, found = cls.cell_bytes(head_size, value_size, dtype, token_scales), packed.shape[-1] * packed.itemsize
        if found != needed:
            raise ValueError(f"packed must have {needed} bytes in its last axis, not {found}")
        cells = packed.view(dtype)
        keys, values = (
            cells[..., :head_size],
            cells.narrow(-1, _row_bytes(head_size, dtype) // dtype.itemsize, value_size),
        )
        if not token_scales:
            return cls(keys, values)
        scales = packed.view(torch.float32)[..., -ROW_ALIGNMENT // torch.float32.itemsize :]
        return cls(keys, values, scales[..., 0], scales[..., 1])

    @classmethod
    def from_ragged(cls, keys: torch.Tensor, values: torch.Tensor) -> "KVCache":
        """View keys and values that are not paged, each `[tokens, KV heads, head size]`, as one page."""
        return cls(keys.transpose(0, 1)[None], values.transpose(0, 1)[None])

    def check(
        self, kv_heads: int, page_size: int | None, sizes: tuple[int, int], dtype: torch.dtype, device: torch.device
    ) -> None:
        if page_size is None:
            if self.keys.dim() != 4 or len(self.keys) != 1:
                raise ValueError(f"keys that are not paged need KVCache.from_ragged, not {list(self.keys.shape)}")
            page_size = self.keys.shape[2]
        alignment = ROW_ALIGNMENT // dtype.itemsize
        check_view("cache.keys", self.keys, (kv_heads, page_size, sizes[0]), dtype, device, alignment)
        check_view("cache.values", self.values, (kv_heads, page_size, sizes[1]), dtype, device, alignment)
        if self.keys.shape[0] != self.values.shape[0]:
            raise ValueError(f"cache.keys has {self.keys.shape[0]} pages, but cache.values {self.values.shape[0]}")
        if dtype.itemsize == 1:
            self._check_scales()
        elif self.key_scales is not None or self.value_scales is not None:
            raise ValueError(f"a cache in {dtype} takes no key_scales or value_scales")

    def _check_scales(self) -> None:
        if self.key_scales is None or self.value_scales is None:
            raise ValueError(f"a cache in {self.keys.dtype} needs key_scales and value_scales")
        rows, device = self.keys.shape[:3], self.keys.device
        for name, scales in ("cache.key_scales", self.key_scales), ("cache.value_scales", self.value_scales):
            if self.key_scales.dim() < 3:
                check_vector(name, scales, 1 if scales.numel() == 1 else rows[1], (torch.float32,), device)
            elif (scales.shape, scales.dtype, scales.device) != (rows, torch.float32, device):
                raise ValueError(
                    f"{name} for each token must be {list(rows)} torch.float32 on {device}, "
                    f"not {list(scales.shape)} {scales.dtype} on {scales.device}"
                )

    def pointer_arguments(self) -> tuple[torch.Tensor | int, ...]:
        """The fields of two `CacheView`s."""
        return self.keys, *self.keys.stride()[:3], self.values, *self.values.stride()[:3]

    def scale_arguments(self) -> tuple[tuple | None, tuple | None]:
        """A `Layer`'s `head_scales` and `token_scales`."""
        if self.key_scales is None or self.value_scales is None:
            return None, None
        both = self.key_scales, self.value_scales
        if self.key_scales.dim() < 3:
            return tuple((scales, int(scales.numel() > 1)) for scales in both), None
        return None, tuple(CacheView(scales, *scales.stride()) for scales in both)


def _row_bytes(size: int, dtype: torch.dtype) -> int:
    return -(-size * dtype.itemsize // ROW_ALIGNMENT) * ROW_ALIGNMENT
