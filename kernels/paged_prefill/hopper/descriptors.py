"""TMA descriptors for a strided cache view.

TMA cannot mask rows, and the unused rows of a page may hold NaN. So the token axis appears twice, with the same stride:
as `row`, and as `box`, which is one run long. A box that starts at `-n` on that axis has its first `n` rows out of
bounds, which TMA fills with zeros, and stops `n` rows short of the run's end. A run with `n` unused rows therefore
arrives with its keys moved `n` columns on, and nothing past the request is ever read. Rows that have left the
window count as unused too, and the box then starts after them. Channels past the head's end also come as zeros.
"""

import functools
from typing import NamedTuple

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from paged_prefill.cache import KVCache


class Address(NamedTuple):
    """Stands in for a tensor, so that a remembered descriptor keeps no cache alive."""

    value: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.value


@functools.lru_cache(maxsize=4096)
def _describe(
    address: int, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], run: int, slab: int
) -> TensorDescriptor:
    pages, heads, page_size, head_size = shape
    page_stride, head_stride, token_stride, _ = strides
    return TensorDescriptor(
        Address(address, dtype),
        [max(pages, 1), heads, max(page_size, 1), run, head_size],
        [page_stride, head_stride, token_stride, token_stride, 1],
        [1, 1, 1, run, slab],
        gl.NVMMASharedLayout(slab * dtype.itemsize, 8 * dtype.itemsize, rank=5),
    )


def cache_descriptors(
    run: int, key_slab: int, value_slab: int, cache: KVCache, spare: int = 0
) -> list[TensorDescriptor]:
    """For keys and for values: `[page, KV head, row, box, channel]`. A box is one slab of channels wide.

    An empty cache has no address, and TMA faults on that even if it reads nothing. The `spare` address stands in.
    """
    views = (cache.keys, key_slab), (cache.values, value_slab)
    return [
        _describe(view.data_ptr() or spare, view.dtype, view.shape, view.stride(), run, slab) for view, slab in views
    ]
