"""Everything is reserved and compiled at start-up: a step allocates, compiles and waits for nothing."""

from dataclasses import replace

import pytest
import torch
import triton
from batches import Request, make_batch
from setups import BF16, LIMITS, SMALL_HEADS

from paged_prefill import Geometry, Limits, Mask, PagedAttention, Tuning, write_cache

LLAMA_8B = Geometry(32, 8, 128, 64, torch.bfloat16)
H100_SERVING_DEFAULTS = Limits(requests=1024, tokens=8192, context=131072)


@pytest.mark.parametrize("page_size", [16, 64])
def test_scratch_for_llama_8b_is_at_most_256_mib(device, kernel, page_size):
    geometry = replace(LLAMA_8B, page_size=page_size)
    assert PagedAttention.bytes_needed(geometry, H100_SERVING_DEFAULTS, device, kernel) <= 256 * 2**20


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_size_of_the_scratch_is_known_in_advance(make_attention, device, kernel, share_prefixes):
    needed = PagedAttention.bytes_needed(BF16, LIMITS, device, kernel, share_prefixes)
    assert make_attention(share_prefixes=share_prefixes).buffers.nbytes == needed


def test_size_under_a_short_window_is_known_in_advance(device, kernel):
    """Its key tiles are shorter, and so are the runs of large pages."""
    geometry, mask = replace(BF16, page_size=128), Mask(128)
    needed = PagedAttention.bytes_needed(geometry, LIMITS, device, kernel, mask=mask)
    assert PagedAttention(geometry, LIMITS, device, kernel, mask=mask).buffers.nbytes == needed
    scratch = torch.empty(PagedAttention.scratch_bytes(geometry, LIMITS, device, kernel), dtype=torch.uint8)
    lent = PagedAttention(geometry, LIMITS, device, kernel, mask=mask, scratch=scratch.to(device))
    assert lent.buffers.nbytes + scratch.nbytes == needed


def test_batch_invariance_needs_less_memory_and_says_how_much(device, kernel):
    needed = PagedAttention.bytes_needed(BF16, LIMITS, device, kernel, batch_invariant=True)
    assert PagedAttention(BF16, LIMITS, device, kernel, batch_invariant=True).buffers.nbytes == needed
    assert needed < PagedAttention.bytes_needed(BF16, LIMITS, device, kernel)


def test_instances_may_share_their_scratch(device, kernel):
    """Both plan before either runs, so nothing of a plan can lie in the scratch."""
    sizes = {g: PagedAttention.scratch_bytes(g, LIMITS, device, kernel) for g in (BF16, SMALL_HEADS)}
    memory = torch.full((max(sizes.values()) + 4096,), 0xFF, dtype=torch.uint8, device=device)
    layers = []
    for geometry, size in sizes.items():
        attention = PagedAttention(geometry, LIMITS, device, kernel, tuning=Tuning(splits=4), scratch=memory[:size])
        assert attention.buffers.nbytes + size == PagedAttention.bytes_needed(geometry, LIMITS, device, kernel)
        batch = make_batch(geometry, [(1, 300), (3, 140)], device)
        batch.plan(attention)
        layers.append((attention, batch))
    for attention, batch in layers:
        memory.fill_(0xFF)
        output, lse = batch.blank_results()
        batch.attend(attention, output, lse)
        batch.check(output, lse)
        assert (memory != 0xFF).any()
        assert (memory[sizes[attention.geometry] :] == 0xFF).all()


def test_smallest_pages_need_the_most_scratch(device, kernel):
    sizes = [
        PagedAttention.bytes_needed(replace(LLAMA_8B, page_size=page_size), H100_SERVING_DEFAULTS, device, kernel)
        for page_size in (16, 32, 48, 64, 128, 544)
    ]
    assert sizes[0] == max(sizes)


@pytest.mark.gpu
def test_step_neither_allocates_nor_synchronises(attention, device):
    batch = make_batch(BF16, [Request(1, 1100, {"system": 1024})] * 16 + [(1, 9000), (200, 300)], device, "BLHNC")
    batch.run(attention)
    output, lse = batch.blank_results()
    key, slots = batch.query[:, : BF16.kv_heads], torch.arange(4, device=device)  # Slots of the unused page 0.
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        attention.plan(*batch.metadata)
        write_cache(key, key, batch.cache, slots)
        attention.run(batch.query, batch.cache, output, batch.scale, lse)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    batch.check(output, lse)


def shifted(tensor, elements):
    """A copy that starts that many elements past an aligned address."""
    return tensor.new_empty(tensor.numel() + elements)[elements:].view_as(tensor).copy_(tensor)


@pytest.mark.gpu
def test_nothing_compiles_after_the_first_step(make_attention, device, monkeypatch):
    """Triton specialises on integers that are 1 or multiples of 16, and on pointers' alignment, unless told not to."""
    compiled = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda src, **_: compiled.append(src.name))
    attention = make_attention(LLAMA_8B)  # No other test runs this geometry, so none has warmed it up.

    def step(requests, shift):
        batch = make_batch(LLAMA_8B, requests, device)
        batch.cu_seqlens_q, batch.seq_lens, batch.block_table = (shifted(tensor, shift) for tensor in batch.metadata)
        key = batch.query[: min(len(requests), LLAMA_8B.page_size), : LLAMA_8B.kv_heads]
        write_cache(key, key, batch.cache, shifted(torch.arange(len(key), device=device), shift))
        assert torch.equal(batch.cache.keys[0, :, : len(key)], key.transpose(0, 1))
        batch.check(*batch.run(attention, with_lse=False))

    step([(1, 1024)], shift=0)  # A kernel specialised on this batch would be wrong for the others.
    assert compiled
    compiled.clear()
    for count in (1, 15, 16, 17):
        for shift, (queries, length) in enumerate([(1, 1), (2, 1024), (16, 1025), (1, 5000)]):
            step([(queries, length)] * count, shift)
    step([(513, 513)], shift=0)
    step([Request(1, 1100, {"system": 1024})] * 300, shift=1)
    assert compiled == []
