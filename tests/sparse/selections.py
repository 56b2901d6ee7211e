"""Batches with picked blocks, in memory that is NaN wherever it is unused, and their float64 results."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from batches import assert_rows_close
from caches import bits, poison, quantise, spaced

from paged_prefill import block_sparse_attention, reference

BLOCK = 128
FAR_AWAY = 2**31 - 1
"""Fills the unused entries of the block table."""


@dataclass(frozen=True)
class Selection:
    """The arguments of `block_sparse_attention`, but for the output."""

    q: torch.Tensor
    kv_cache: torch.Tensor
    topk_idx: torch.Tensor
    block_table: torch.Tensor
    cu_seqlens_q: torch.Tensor
    seq_lens: torch.Tensor
    prefix_lens: torch.Tensor
    max_query_len: int
    num_kv_heads: int
    sm_scale: float
    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None

    def but(self, **changes):
        return replace(self, **changes)

    def blank_output(self):
        return spaced(poison(self.q.shape, self.q.dtype, self.q.device))

    def run(self, attend=block_sparse_attention):
        output = self.blank_output()
        attend(**vars(self), output=output)
        return output

    def check(self, attend=block_sparse_attention):
        output = self.run(attend)
        assert_rows_close(output, self.expected())
        return output

    def _dequantised(self, side, pages, length):
        scales = (self.k_scale, self.v_scale)[side]
        if scales is not None and scales.numel() > 1:
            scales = scales.unflatten(1, (-1, BLOCK)).transpose(0, 1)
        return reference.gather(self.kv_cache.chunk(2, -1)[side], pages, length, scales)

    def expected(self):
        output = torch.zeros_like(self.q, dtype=torch.float64)
        device, group = self.q.device, self.q.shape[1] // self.num_kv_heads
        for request, (start, end) in enumerate(pairwise(self.cu_seqlens_q.tolist())):
            length, pages = int(self.seq_lens[request]), self.block_table[request]
            keys, values = (self._dequantised(side, pages, length) for side in range(2))
            key = torch.arange(length, device=device)
            for tokens in torch.arange(start, end, device=device).split(256) if length and end > start else ():
                position = (self.prefix_lens[request] + tokens - start)[:, None]
                filled = torch.arange(self.topk_idx.shape[2], device=device) <= position // BLOCK
                for head in range(self.num_kv_heads):
                    blocks = self.topk_idx[head, tokens].where(filled, -1)
                    visible = (blocks[:, :, None] == key // BLOCK).any(1) & (key <= position)
                    heads = slice(head * group, (head + 1) * group)
                    output[tokens, heads], _ = reference.attention(
                        self.q[tokens, heads], keys[:, [head]], values[:, [head]], self.sm_scale, visible=visible
                    )
        return output


def pick_blocks(positions, kv_heads, topk, alike, generator):
    """Each token's own block and random earlier ones, padded with -1. `alike` makes neighbours agree, from 0 to 1."""
    own = (positions // BLOCK)[:, None]
    blocks = torch.arange(max(int(own.max()) + 1, topk))
    common = torch.rand(kv_heads, 1, len(blocks), generator=generator)
    scores = alike * common + (1 - alike) * torch.rand(kv_heads, len(positions), len(blocks), generator=generator)
    best = scores.where(blocks != own, 2).where(blocks <= own, -1).topk(topk)
    return best.indices.where(best.values >= 0, -1).int()


def make_selection(
    device, requests, heads=(8, 2), head_size=64, topk=3, dtype=torch.bfloat16, cache_dtype=None, scales=None,
    interleaved=False, alike=0.0, padding=0, seed=0,
):  # fmt: skip
    """`requests` are (tokens, keys) pairs. `scales` is None, "tensor" or "token". `padding` rows of NaN follow q."""
    generator = torch.Generator().manual_seed(seed)
    (query_heads, kv_heads), cache_dtype = heads, cache_dtype or dtype
    counts = [-(-length // BLOCK) for _, length in requests]
    pages, starts = sum(counts) + 2, [0, *accumulate(tokens for tokens, _ in requests)]
    table = torch.full((len(requests), max(counts) + 1), FAR_AWAY, dtype=torch.int32)
    used = torch.zeros(pages, BLOCK, dtype=torch.bool)
    for request, ours in enumerate((1 + torch.randperm(pages - 2, generator=generator)).split(counts)):
        table[request, : len(ours)] = ours
        used[ours] = torch.arange(len(ours) * BLOCK).view(-1, BLOCK) < requests[request][1]

    real = torch.randn(pages, kv_heads, BLOCK, 2, head_size, generator=generator)
    factors = [None, None]
    if scales == "tensor":
        factors = [torch.tensor(0.037), torch.tensor([0.029])]
        real /= torch.tensor([0.037, 0.029])[:, None]
    elif scales == "token":
        # Powers of two times at most four bits, so that a dequantised value is exact in 16 bits.
        exponents = torch.randint(-8, -3, (pages, kv_heads, BLOCK, 2), generator=generator)
        each = torch.randint(4, 8, exponents.shape, generator=generator) * 2.0**exponents
        real /= each[..., None]
        factors = each.where(used[:, None, :, None], torch.nan).transpose(0, 1).flatten(1, 2).to(device).unbind(-1)
    stored = (quantise(real, cache_dtype) if cache_dtype.itemsize == 1 else real.to(dtype)).flatten(3)
    layers = (pages, 2, BLOCK, kv_heads) if interleaved else (pages, 2, kv_heads, BLOCK)
    cache = poison((*layers, 2 * head_size), cache_dtype, device)[:, 1]
    cache = cache.transpose(1, 2) if interleaved else cache
    bits(cache).copy_(bits(stored).where(used[:, None, :, None], -1))

    q = torch.randn(starts[-1] + padding, query_heads, head_size, generator=generator).to(dtype)
    q[starts[-1] :] = torch.nan
    picks = [
        pick_blocks(torch.arange(length - tokens, length), kv_heads, topk, alike, generator)
        for tokens, length in requests
        if tokens
    ]
    picks = torch.cat([*picks, torch.zeros(kv_heads, padding, topk, dtype=torch.int32)], 1)

    def sliced(values):
        return torch.tensor([-1, *values], dtype=torch.int32, device=device)[1:]

    return Selection(
        spaced(q.to(device)),
        cache,
        picks.transpose(0, 1).contiguous().to(device).transpose(0, 1),
        table.to(device),
        sliced(starts),
        sliced(length for _, length in requests),
        sliced(length - tokens for tokens, length in requests),
        max(tokens for tokens, _ in requests),
        kv_heads,
        head_size**-0.5,
        *(factor if factor is None else factor.to(device) for factor in factors),
    )
