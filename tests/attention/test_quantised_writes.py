"""write_cache() rounds and saturates as PyTorch does, and changes no byte outside its slots."""

import pytest
import torch
import variants as v
from caches import bits, largest, make_pool, quantise, view_cache
from variants import each

from paged_prefill import Geometry, write_cache

PAGES = 3
DIVISION_ERROR = 4 * torch.finfo(torch.float32).eps  # A GPU's division, or a product with a reciprocal.


def assert_nearest(stored, real, scales):
    """Each element is what PyTorch makes of the quotient, give or take the division's last bits."""
    quotient = real.float() / scales[..., None]
    below, above = (quantise(quotient * (1 + sign * DIVISION_ERROR), stored.dtype).float() for sign in (-1, 1))
    assert ((stored.float() == below) | (stored.float() == above)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("cache_dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8], ids=str)
def test_every_16_bit_number_rounds_to_nearest_even_or_saturates(device, cache_dtype, dtype):
    geometry = Geometry(2, 2, 128, 256, dtype, cache_dtype=cache_dtype)
    numbers = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).view(256, 2, 128)
    numbers = numbers.masked_fill(numbers.isnan(), 0)
    cache = view_cache(make_pool(geometry, 1, device)[1], geometry, "tensor", static_scales=(0.25, 2.0))
    write_cache(numbers, numbers, cache, torch.arange(256, device=device))
    for pool, scale in (cache.keys, 0.25), (cache.values, 2.0):
        expected = quantise(numbers.float() / scale, cache_dtype).float()
        torch.testing.assert_close(pool[0].transpose(0, 1).float(), expected, rtol=0, atol=0)


@each(
    *(v.E4M3, v.INT8_TOKENS, v.ODD_INT8, v.PAGES_OF_1056, v.ODD_E5M2, v.FP8_IN_AND_OUT, v.INVARIANT_WINDOW),
    *(v.LARGEST_FP8_HEADS, v.WIDER_VALUES, v.NARROWER_VALUES, v.PAGES_OF_544),
    memcheck=[v.ODD_E5M2, v.PAGES_OF_1056],
)
def test_slots_get_their_values_and_scales_and_nothing_else_changes(variant, device):
    geometry, page_size = variant.geometry, variant.geometry.page_size
    pools = [make_pool(geometry, PAGES, device, "BLNHC", token_scales=variant.scales == "token") for _ in range(2)]
    cache, expected = (view_cache(pool[1], geometry, variant.scales) for pool in pools)
    slots = torch.tensor([PAGES * page_size - 1, -1, 0, page_size, page_size - 1, PAGES * page_size], device=device)
    written = [0, 2, 3, 4]
    tokens = slots[written] // page_size, slice(None), slots[written] % page_size

    generator = torch.Generator(device).manual_seed(0)
    sizes = [geometry.head_size, geometry.value_size]
    fused = torch.randn(len(slots), geometry.kv_heads, sum(sizes), generator=generator, device=device)
    fused *= torch.tensor([1, 1, 0.01, 30, 1, 1], device=device)[:, None, None]
    sources = fused.to(geometry.dtype).split(sizes, dim=-1)
    write_cache(*sources, cache, slots)

    for half, source in enumerate(sources):
        stored, scales, real = cache[half][tokens], cache[2 + half], source[written]
        if variant.scales == "token":
            expected[2 + half][tokens] = scales = scales[tokens]
            exact = real.float().abs().amax(-1) / largest(stored.dtype)
            torch.testing.assert_close(scales, exact, rtol=DIVISION_ERROR, atol=0)
        if variant.scales:
            assert_nearest(stored, real, scales)
        else:
            assert torch.equal(stored, real)
        bits(expected[half])[tokens] = bits(stored)
    assert torch.equal(*map(bits, pools))


@each(v.INT8_TOKENS, v.PAGES_OF_1056)
def test_token_of_zeros_reads_back_as_zeros(variant, device):
    geometry = variant.geometry
    cache = view_cache(make_pool(geometry, 1, device, token_scales=True)[1], geometry, "token")
    zeros = torch.zeros(1, geometry.kv_heads, geometry.head_size, dtype=geometry.dtype, device=device)
    write_cache(zeros, zeros, cache, torch.tensor([5], device=device))
    for pool, scales in (cache.keys, cache.key_scales), (cache.values, cache.value_scales):
        assert (pool[0, :, 5].float() * scales[0, :, 5, None] == 0).all()
