"""write_cache() changes the slots it is given and no other byte."""

import pytest
import torch
from caches import LAYOUTS, make_pool
from setups import BF16, GROUPS_OF_7, LARGE_PAGES, PAGES_OF_32, SMALL_HEADS, describe

from paged_prefill import KVCache, write_cache

PAGES = 5


def check_write(geometry, slots, device, tokens=None, **layout):
    """Writes from slices of a fused projection, and compares the bits of all layers with an indexed assignment's."""
    fused = torch.randn(tokens or len(slots), 4 * geometry.kv_heads, geometry.head_size, device=device)
    _, _, key, value = fused.to(geometry.dtype).chunk(4, dim=1)
    pool, expected = (make_pool(geometry, PAGES, device, **layout) for _ in range(2))
    for token, slot in enumerate(slots):
        if slot >= 0:
            page, row = divmod(slot, geometry.page_size)
            expected[1, page, :, row] = torch.cat([key[token], value[token]], dim=-1)
    write_cache(key, value, KVCache.from_packed(pool[1]), torch.tensor(slots, dtype=torch.int64, device=device))
    assert torch.equal(pool.view(torch.int16), expected.view(torch.int16))


def scattered_slots(geometry):
    size = geometry.page_size
    return [PAGES * size - 1, 0, size, size - 1, 2 * size + 3, 3 * size + 9, 2 * size + 4]


@pytest.mark.memcheck
@pytest.mark.parametrize("page_padding", [0, 48])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(device, layout, page_padding):
    check_write(BF16, scattered_slots(BF16), device, layout=layout, page_padding=page_padding)


@pytest.mark.parametrize("geometry", [SMALL_HEADS, LARGE_PAGES, PAGES_OF_32, GROUPS_OF_7], ids=describe)
def test_head_counts_head_sizes_and_page_sizes(device, geometry):
    check_write(geometry, scattered_slots(geometry), device)


def test_every_slot_of_the_pool_at_once(device):
    check_write(BF16, torch.randperm(PAGES * BF16.page_size).tolist(), device)


@pytest.mark.memcheck
@pytest.mark.parametrize("slots", [[-1, 20, -1, 3, -1], [-1]], ids=["some", "all"])
def test_slots_of_minus_one_are_skipped(device, slots):
    check_write(BF16, slots, device)


@pytest.mark.parametrize("slots", [[40, 7], []], ids=["two", "none"])
def test_tokens_beyond_the_slots_are_not_written(device, slots):
    check_write(BF16, slots, device, tokens=6)
