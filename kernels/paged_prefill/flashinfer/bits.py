"""Custom masks as the library's `BitPattern`, made on the device without reading any length on the host."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from paged_prefill import BitPattern
from paged_prefill.flashinfer.batch import BLOCK, Batch
from paged_prefill.flashinfer.sizes import Sizes
from paged_prefill.launch import Launcher, entry_point

WORD_BYTES = 4
BYTES_AT_ONCE = tl.constexpr(512)


@entry_point(triton.jit)
def _find_starts(
    cu_seqlens: tl.tensor, seq_lens: tl.tensor, requests: tl.int32, room: tl.int64, byte_starts: tl.tensor,
    flag_starts: tl.tensor,
) -> None:  # fmt: skip
    """A request whose matrix would end beyond `room` bytes loses its keys, so that nothing reads there."""
    bytes_before, flags_before = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for start in range(0, requests + 1, BLOCK):
        ours = start + tl.arange(0, BLOCK)
        exists = ours < requests
        queries = tl.load(cu_seqlens + ours + 1, exists, 0) - tl.load(cu_seqlens + ours, exists, 0)
        flags = queries.to(tl.int64) * tl.load(seq_lens + ours, exists, 0)
        sizes = (flags + 7) // 8
        ends = bytes_before + tl.cumsum(sizes)
        tl.store(byte_starts + ours, tl.minimum(ends - sizes, room), ours <= requests)
        tl.store(flag_starts + ours, flags_before + tl.cumsum(flags) - flags, ours <= requests)
        tl.store(seq_lens + ours, 0, exists & (ends > room))
        bytes_before += tl.sum(sizes)
        flags_before += tl.sum(flags)


@entry_point(triton.jit, "flags")
def _pack(
    flags: tl.tensor, count: tl.int64, byte_starts: tl.tensor, flag_starts: tl.tensor, requests: tl.int32,
    packed: tl.tensor,
) -> None:  # fmt: skip
    """Each program fills one stretch of `packed`, from the requests that reach into it."""
    first = tl.program_id(0).to(tl.int64) * BYTES_AT_ONCE
    request, beyond = requests * 0, requests
    while beyond - request > 1:
        middle = (request + beyond) // 2
        is_before = tl.load(byte_starts + middle) <= first
        request, beyond = tl.where(is_before, middle, request), tl.where(is_before, beyond, middle)
    places, shifts = tl.arange(0, BYTES_AT_ONCE), tl.arange(0, 8)[None, :]
    start = tl.load(byte_starts + request)
    while (request < requests) & (start < first + BYTES_AT_ONCE):
        end = tl.load(byte_starts + request + 1)
        ours = (places >= start - first) & (places < end - first)
        origin = tl.load(flag_starts + request) + 8 * (first - start)
        sources = 8 * places[:, None] + shifts
        exists = ours[:, None] & (sources < tl.minimum(tl.load(flag_starts + request + 1), count) - origin)
        is_set = tl.load(flags + origin + sources, exists, 0) != 0
        tl.store(packed + first + places, tl.sum(is_set.to(tl.int32) << shifts, 1).to(tl.uint8), ours)
        request, start = request + 1, end


def check_mask(mask: Tensor, packed: bool, sizes: Sizes, device: torch.device) -> int:
    """Returns how many bytes it packs to, or at least does if the host does not know the lengths."""
    name, dtype = ("packed_custom_mask", torch.uint8) if packed else ("custom_mask", torch.bool)
    if mask.dtype != dtype or not (mask.is_cpu or mask.device == device):
        raise ValueError(f"{name} must be {dtype} on {device} or the host, not {mask.dtype} on {mask.device}")
    if sizes.queries is None or sizes.lengths is None:
        return mask.numel() if packed else -(-mask.numel() // 8)
    flags = sizes.queries.astype(np.int64) * sizes.lengths
    packed_bytes = int(((flags + 7) // 8).sum())
    needed = packed_bytes if packed else int(flags.sum())
    if mask.numel() != needed or (not packed and mask.dim() > 1 and (sizes.lengths != mask.shape[-1]).any()):
        raise ValueError(
            f"{name} must have {needed} elements, a matrix of queries by keys for each request, but has shape "
            f"{list(mask.shape)}. The requests have {sizes.queries} queries and {sizes.lengths} keys"
        )
    return packed_bytes


class Packer:
    def __init__(self) -> None:
        self._find_starts, self._pack = Launcher(_find_starts), Launcher(_pack)

    def __call__(self, mask: Tensor, packed: bool, batch: Batch) -> tuple[BitPattern, Tensor]:
        """The pattern, which is a copy, and the byte at which each matrix starts and the last one ends."""
        requests, count = batch.seq_lens.shape[0], mask.numel()
        source = mask.contiguous().view(-1).view(torch.uint8)
        room = count if packed else count // 8 + requests
        bits = source.new_empty((room // WORD_BYTES + 1) * WORD_BYTES)
        byte_starts, flag_starts = (source.new_empty(requests + 1, dtype=torch.int64) for _ in range(2))
        self._find_starts(1, batch.cu_seqlens_q, batch.seq_lens, requests, room, byte_starts, flag_starts)
        if packed:
            bits[:count] = source
        else:
            self._pack(room // BYTES_AT_ONCE.value + 1, source, count, byte_starts, flag_starts, requests, bits)
        return BitPattern(bits, byte_starts[:-1]), byte_starts
