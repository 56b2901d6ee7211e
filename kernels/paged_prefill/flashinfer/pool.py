"""Keeps `PagedAttention` instances, and so their buffers, from plan to plan."""

from dataclasses import astuple

import torch
import triton

from paged_prefill.attention import PagedAttention
from paged_prefill.geometry import Geometry, Limits
from paged_prefill.mask import Mask

MOST_IDLE_KEYS = 1 << 26
"""Offsets take up to a word for each of requests times context. Past this, limits do not keep their earlier peaks."""


class Pool:
    """One instance for each kind of layer. They share one scratch: the caller's workspace, while it is large enough."""

    def __init__(self, workspace: torch.Tensor) -> None:
        if not workspace.is_contiguous() or workspace.data_ptr() % 16:
            raise ValueError("float_workspace_buffer must be contiguous and aligned to 16 bytes")
        self._scratch = workspace.view(-1).view(torch.uint8)
        self._instances: dict[tuple[Geometry, Mask, bool], PagedAttention] = {}

    def fitting(self, geometry: Geometry, mask: Mask, batch_invariant: bool, needed: Limits) -> PagedAttention:
        kind = geometry, mask, batch_invariant
        kept = self._instances.get(kind)
        if kept and covers(kept.limits, needed):
            return kept
        limits = Limits(*map(triton.next_power_of_2, astuple(needed)))
        if kept:
            peaks = Limits(*map(max, astuple(limits), astuple(kept.limits)))
            limits = peaks if peaks.requests * peaks.context <= MOST_IDLE_KEYS else limits
        self._instances[kind] = self.make(*kind, limits)
        return self._instances[kind]

    def make(self, geometry: Geometry, mask: Mask, batch_invariant: bool, limits: Limits) -> PagedAttention:
        sizing = geometry, limits, self._scratch.device
        needed = PagedAttention.scratch_bytes(*sizing, batch_invariant=batch_invariant)
        if len(self._scratch) < needed:
            self._scratch = self._scratch.new_empty(needed)
        return PagedAttention(*sizing, mask=mask, batch_invariant=batch_invariant, scratch=self._scratch)


def covers(limits: Limits, needed: Limits) -> bool:
    return limits.requests >= needed.requests and limits.tokens >= needed.tokens and limits.context >= needed.context
