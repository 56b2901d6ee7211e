"""Lists of pages as one offset for each token."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from paged_prefill.checks import check_device, check_indices
from paged_prefill.flashinfer.arrays import Arrays, check_each, counts_of
from paged_prefill.plan.survey import BLOCK, write_offsets


@dataclass(frozen=True)
class _Runs:
    """What `write_offsets` reads of a tiling."""

    page_size: int
    run: int = 1


@triton.jit
def _expand(
    indices: tl.tensor, indptr: tl.tensor, offsets: tl.tensor, offsets_indptr: tl.tensor, lengths: tl.tensor,
    stride_block: tl.int32, stride_n: tl.int32, T: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    ours, length = offsets + tl.load(offsets_indptr + request), tl.load(lengths + request)
    write_offsets(ours, indices + tl.load(indptr + request), length, T)
    tl.debug_barrier()  # Another thread may have written the slot that this one reads.
    for start in range(0, length, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        slots = tl.load(ours + tokens, tokens < length, 0)
        tl.store(ours + tokens, slots // T.page_size * stride_block + slots % T.page_size * stride_n, tokens < length)


def block_sparse_indices_to_vector_sparse_offsets(
    block_sparse_indices: Tensor, block_sparse_indptr: Tensor, vector_sparse_offsets: Tensor,
    vector_sparse_indptr: Tensor, kv_lens: Tensor, stride_block: int, stride_n: int, block_size: int,
) -> Tensor:  # fmt: skip
    """Give each token `its block * stride_block + its place in the block * stride_n`, in `vector_sparse_offsets`.

    With `block_size` 1 that buffer is left alone, and the result is `block_sparse_indices * stride_block`.
    """
    if block_size < 1:
        raise ValueError(f"block_size must be at least 1, not {block_size}")
    if block_size == 1:
        return block_sparse_indices if stride_block == 1 else block_sparse_indices * stride_block
    device = vector_sparse_offsets.device
    check_device(device)
    check_indices("vector_sparse_offsets", vector_sparse_offsets, 1, torch.int32, device)
    check_indices("block_sparse_indices", block_sparse_indices, 1, torch.int32, device)
    arrays = Arrays(
        device, False, block_sparse_indptr=block_sparse_indptr, vector_sparse_indptr=vector_sparse_indptr,
        kv_lens=kv_lens,
    )  # fmt: skip
    arrays.fetch()
    host = arrays.values
    check_each("kv_lens", "not be negative", host["kv_lens"] < 0)
    for name, indexed, tokens_each in (
        ("block_sparse_indptr", block_sparse_indices, block_size),
        ("vector_sparse_indptr", vector_sparse_offsets, 1),
    ):
        arrays.check_entries(len(kv_lens) + 1, name)
        check_each(name, f"stay within the {len(indexed)} entries that it indexes", host[name][1:] > len(indexed))
        check_each(name, "leave room for kv_lens", counts_of(name, host[name]) < -(-host["kv_lens"] // tokens_each))
    indptr, offsets_indptr, lengths = arrays.tensors.values()
    _expand[(len(lengths),)](
        block_sparse_indices, indptr, vector_sparse_offsets, offsets_indptr, lengths, stride_block, stride_n,
        _Runs(block_size),
    )  # fmt: skip
    return vector_sparse_offsets
