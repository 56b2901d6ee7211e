"""CUDA-graph mode: the caller's buffers, and what the first plan fixes for all later ones."""

from dataclasses import replace

import torch
from torch import Tensor

from paged_prefill import Geometry, Limits, Mask, PagedAttention
from paged_prefill.checks import check_indices
from paged_prefill.flashinfer.arrays import PAGE_LIST
from paged_prefill.flashinfer.pool import Pool, covers
from paged_prefill.flashinfer.sizes import check_extent

GRAPH_CONTEXT = 1 << 17
"""The longest request, unless the first plan has a longer one or gives `max_sequence_kv`."""


class GraphMode:
    """The kernels read the plan and not these buffers, which are filled for the caller's own use."""

    def __init__(
        self, device: torch.device, buffers: dict[str, Tensor], mask_buffers: tuple[Tensor, Tensor] | None,
        most_rows: int | None,
    ) -> None:  # fmt: skip
        for name, buffer in buffers.items():
            check_indices(f"{name}_buf", buffer, 1, torch.int32, device)
        if mask_buffers:
            check_indices("custom_mask_buf", mask_buffers[0], 1, torch.uint8, device)
            check_indices("mask_indptr_buf", mask_buffers[1], 1, torch.int32, device)
            if len(mask_buffers[1]) != len(buffers["qo_indptr"]):
                raise ValueError(f"mask_indptr_buf must be as long as qo_indptr_buf, not {len(mask_buffers[1])}")
        self.buffers, self._mask_buffers, self._most_rows = buffers, mask_buffers, most_rows
        self._attention: PagedAttention | None = None
        self._extent: int | None = None
        """That of the largest cache that a graph captured. A replay cannot check it, so each plan does."""
        self._slopes: Tensor | None = None

    @classmethod
    def if_enabled(
        cls, use_cuda_graph: bool, device: torch.device, custom_mask_buf: Tensor | None,
        mask_indptr_buf: Tensor | None, max_total_num_rows: int | None = None, **buffers: Tensor | None,
    ) -> "GraphMode | None":  # fmt: skip
        for name, buffer in buffers.items():
            if (buffer is not None) != bool(use_cuda_graph):
                raise ValueError(f"{name}_buf and use_cuda_graph each need the other")
        if (custom_mask_buf is None) != (mask_indptr_buf is None):
            raise ValueError("custom_mask_buf and mask_indptr_buf each need the other")
        if not use_cuda_graph:
            if custom_mask_buf is not None or max_total_num_rows is not None:
                raise ValueError("custom_mask_buf, mask_indptr_buf and max_total_num_rows need use_cuda_graph")
            return None
        given = {name: buffer for name, buffer in buffers.items() if buffer is not None}
        masks = None if custom_mask_buf is None or mask_indptr_buf is None else (custom_mask_buf, mask_indptr_buf)
        return cls(device, given, masks, max_total_num_rows)

    def check_batch(self, arrays: dict[str, Tensor], geometry: Geometry, extent: int, mask_bytes: int | None) -> None:
        for name, buffer in self.buffers.items():
            entries, room = arrays[name].shape[0], buffer.shape[0]
            if entries > room or (entries < room and name != PAGE_LIST):
                raise ValueError(f"{name} has {entries} entries, but in graph mode {name}_buf fixes them at {room}")
        if self._extent is not None:
            check_extent(geometry, extent, self._extent)
        if mask_bytes is not None and (not self._mask_buffers or len(self._mask_buffers[0]) < mask_bytes):
            raise ValueError(
                f"in graph mode this mask needs mask_indptr_buf, and {mask_bytes} bytes of custom_mask_buf"
            )

    def instance(
        self, pool: Pool, kind: tuple[Geometry, Mask, bool], needed: Limits, context: int | None
    ) -> PagedAttention:
        """A graph holds the addresses of the first plan's instance, so every later plan must go there."""
        if attention := self._attention:
            if kind != (attention.geometry, attention.mask, attention.tiling.batch_invariant):
                raise ValueError(
                    "in graph mode the first plan fixes the heads, head sizes, page_size, data types, window_left, "
                    "fixed_split_size, disable_split_kv, and whether there is a custom_mask or a prefix_len_ptr: "
                    "use another wrapper"
                )
            _check_limits(attention.limits, needed)
            return attention
        room = len(self.buffers[PAGE_LIST]) * kind[0].page_size if kind[0].page_size else GRAPH_CONTEXT
        context = context or max(needed.context, min(room, GRAPH_CONTEXT))
        limits = replace(needed, tokens=self._most_rows or needed.tokens, context=context)
        _check_limits(limits, needed)
        self._attention = pool.make(*kind, limits)
        return self._attention

    def fill_mask_buffers(self, bits: Tensor, mask_indptr: Tensor) -> None:
        for buffer, source in zip(self._mask_buffers or (), (bits, mask_indptr), strict=True):
            buffer[: source.shape[0]] = source[: buffer.shape[0]]

    def keep_slopes(self, slopes: Tensor) -> Tensor:
        """A graph holds the address of the slopes, and the caller may pass another tensor to each plan."""
        if self._slopes is None:
            self._slopes = slopes.new_empty(slopes.numel())
        return self._slopes.copy_(slopes.view(-1))

    def note_capture(self, extent: int) -> None:
        self._extent = max(extent, self._extent or 0)


def _check_limits(limits: Limits, needed: Limits) -> None:
    if not covers(limits, needed):
        raise ValueError(
            f"the batch has {needed.tokens} query rows and a request of {needed.context} keys, but graph mode fixed "
            f"the limits at {limits.tokens} (by max_total_num_rows, or the first plan's qo_indptr) "
            f"and {limits.context} (by the first plan's max_sequence_kv)"
        )
