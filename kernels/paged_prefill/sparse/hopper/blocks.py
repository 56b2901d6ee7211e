"""Four warps bring blocks into a ring. A block takes two turns: its keys, then its values.

Keys past a code's count may be NaN, so they come as zeros. An fp8 block is staged, and widened once for all its rows.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from paged_prefill.core.precision import widened
from paged_prefill.hopper.ring import Ring, make_ring
from paged_prefill.hopper.scalars import SCALARS
from paged_prefill.sparse.hopper.step import SWIZZLED
from paged_prefill.sparse.pages import Cache, locate_keys, locate_scales
from paged_prefill.sparse.picks import BLOCK, keys_of, page_of
from paged_prefill.sparse.tables import load_pair

ONE_A_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
WIDENED_ROWS = gl.constexpr(64)


def describe_blocks(kv_cache: torch.Tensor) -> TensorDescriptor:
    """A box is the keys or the values of a whole block."""
    layout = gl.NVMMASharedLayout(128, 8 * kv_cache.itemsize, rank=4)
    return TensorDescriptor.from_tensor(kv_cache, [1, 1, BLOCK.value, kv_cache.shape[3] // 2], layout)


@gluon.jit
def make_block_ring(DTYPE: gl.constexpr, STAGES: gl.constexpr, READERS: gl.constexpr, S: gl.constexpr) -> Ring:
    return make_ring((gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK, S.head_size], SWIZZLED),), 1, READERS)


@gluon.jit
def make_staging(cache: Cache, S: gl.constexpr) -> gl.tuple:
    """For keys and for values: the stored rows if they are fp8, and their scales if each has its own."""
    staging: gl.tuple = ()
    if S.quantised:
        for _ in gl.static_range(2):
            side: gl.tuple = (gl.allocate_shared_memory(cache.base.dtype.element_ty, [BLOCK, S.head_size], UNSWIZZLED),)
            if S.scales == "token":
                side += (gl.allocate_shared_memory(gl.float32, [BLOCK], SCALARS),)
            staging += (side,)
    return staging


@gluon.constexpr_function
def _row_layout(head_size: int, channels: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, channels], [32 * channels // head_size, head_size // channels], [4, 1], [1, 0])


@gluon.jit
def _start_copy(buffers: gl.tuple, cache: Cache, SIDE: gl.constexpr, block: gl.tuple, S: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = _row_layout(S.head_size, 128 // buffers[0].dtype.primitive_bitwidth)
    code, kv_head = block
    if code > 0:
        rows = gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))[:, None]
        channels = SIDE * S.head_size + gl.arange(0, S.head_size, gl.SliceLayout(0, LAYOUT))[None, :]
        sources = locate_keys(cache, page_of(code), kv_head, rows, S) + channels
        async_copy.async_load(buffers[0], sources, rows < keys_of(code))
        if len(buffers) > 1:
            keys = gl.arange(0, BLOCK, ONE_A_THREAD)
            scales = locate_scales(cache.scales[SIDE], page_of(code), kv_head, keys)
            async_copy.async_load(buffers[1], scales, keys < keys_of(code))
    async_copy.commit_group()


@gluon.jit
def _widen(staged: gl.tuple, buffer: gl.shared_memory_descriptor, S: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = _row_layout(S.head_size, 8)
    for first in gl.static_range(0, BLOCK, WIDENED_ROWS):
        stored, scales = staged[0].slice(first, WIDENED_ROWS).load(LAYOUT), None
        if len(staged) > 1:
            scales = staged[1].slice(first, WIDENED_ROWS).load(gl.SliceLayout(1, LAYOUT))[:, None]
        buffer.slice(first, WIDENED_ROWS).store(widened(stored, scales, buffer.dtype))


@gluon.jit
def _announce(ring: Ring, turn: gl.tensor) -> None:
    fence_async_shared()
    mbarrier.arrive(ring.filled.index(ring.stage(turn)))


@gluon.jit
def load_blocks(
    ring: Ring, staging: gl.tuple, first_turn: gl.tensor, boxes: tma.tensor_descriptor, cache: Cache,
    records: gl.tensor, count: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """`records` holds a code and a KV head for each block."""
    current, following = load_pair(records, 0, count), load_pair(records, 1, count)
    for side in gl.static_range(len(staging)):
        _start_copy(staging[side], cache, side, current, S)
    for block in range(count):
        turn, later = first_turn + 2 * block, load_pair(records, block + 2, count)
        if len(staging) > 0:
            for side in gl.static_range(2):
                ring.reserve(turn + side)
                async_copy.wait_group(1)
                gl.barrier()
                _widen(staging[side], ring.buffer(turn + side), S)
                _announce(ring, turn + side)
                _start_copy(staging[side], cache, side, following, S)
        elif keys_of(current[0]) == BLOCK:
            buffers = ring.parts[0]._reinterpret(
                shape=[ring.filled.shape[0], 1, 1, BLOCK, S.head_size], layout=boxes.layout
            )
            for side in gl.static_range(2):
                filled, corner = ring.reserve(turn + side), (page_of(current[0]), current[1], 0, side * S.head_size)
                mbarrier.expect(filled, boxes.block_type.nbytes)
                tma.async_load(boxes, corner, filled, buffers.index(ring.stage(turn + side)))
        else:
            for side in gl.static_range(2):
                ring.reserve(turn + side)
                _start_copy((ring.buffer(turn + side),), cache, side, current, S)
            for side in gl.static_range(2):
                async_copy.wait_group(1 - side)
                _announce(ring, turn + side)
        current, following = following, later
