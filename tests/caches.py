"""Pools of NaN in each of vLLM's layouts, and quantisation by PyTorch."""

import torch

from paged_prefill import Geometry, KVCache

# vLLM's names list the axes from outermost to innermost: Layer, Block (page), Head, N (token), Content (K, then V).
LAYOUTS = ("LBNHC", "LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
LAYERS = 3
# For K and V. Unequal, no powers of two, and such that standard normal values fill int8.
STATIC_SCALES = (0.037, 0.029)


def poison(shape, dtype, device):
    """Every bit set, which is NaN in each floating-point type."""
    return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), 0xFF, dtype=torch.uint8, device=device).view(dtype)


def bits(tensor):
    """A view that can be compared and assigned to, whatever the dtype and the values."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def spaced(tensor):
    """A copy with at least 16 bytes of NaN on each side of every row."""
    margin, size = 16 // tensor.itemsize, tensor.shape[-1]
    wide = poison((*tensor.shape[:-1], (-(-size // margin) + 2) * margin), tensor.dtype, tensor.device)
    copy = wide[..., margin : margin + size]
    bits(copy).copy_(bits(tensor))
    return copy


def make_pool(geometry: Geometry, pages, device, layout="LBNHC", page_padding=0, token_scales=False):
    """A pool of NaN, viewed as [layers, pages, KV heads, page size, cell] whatever its order in memory."""
    dtype = geometry.dtype if geometry.cache_dtype == geometry.dtype else torch.uint8
    cell = KVCache.cell_bytes(geometry.head_size, geometry.value_size, geometry.cache_dtype, token_scales)
    sizes = {"L": LAYERS, "B": pages, "H": geometry.kv_heads, "N": geometry.page_size, "C": cell // dtype.itemsize}
    strides, extent = {}, 1
    for axis in reversed(layout):
        strides[axis] = extent + (page_padding if axis == "B" else 0)
        extent = strides[axis] * sizes[axis]
    return poison((extent,), dtype, device).as_strided(list(sizes.values()), [strides[axis] for axis in sizes])


def view_cache(packed, geometry: Geometry, scales=None, static_scales=STATIC_SCALES):
    """One layer of a pool. `scales` says what has a scale of its own: each "tensor", "head" or "token", or nothing."""
    cache = KVCache.from_packed(packed, geometry, token_scales=scales == "token")
    if scales in (None, "token"):
        return cache
    factors = torch.linspace(1, 1.7, geometry.kv_heads if scales == "head" else 1, device=packed.device)
    return cache._replace(key_scales=static_scales[0] * factors, value_scales=static_scales[1] * factors)


def ragged_cache(geometry: Geometry, tokens, device):
    """Unpaged keys and values of NaN, as slices of a fused projection."""
    sizes = [geometry.kv_heads * size for size in (geometry.head_size, geometry.value_size)]
    halves = poison((tokens, sum(sizes)), geometry.dtype, device).split(sizes, dim=1)
    return KVCache.from_ragged(*(half.unflatten(1, (geometry.kv_heads, -1)) for half in halves))


def largest(dtype):
    return (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max


def quantise(scaled, dtype):
    """Saturates, alike on both sides of zero, and rounds to nearest even."""
    clamped = scaled.clamp(-largest(dtype), largest(dtype))
    return (clamped if dtype.is_floating_point else clamped.round()).to(dtype)


def round_rows_to_e4m3(query):
    """After scaling each row by the power of two that brings its largest magnitude into [128, 256)."""
    _, exponents = query.float().abs().amax(-1, keepdim=True).frexp()
    scales = torch.ldexp(torch.ones_like(exponents, dtype=torch.float64), exponents - 8).float()
    return (query.float() / scales).to(torch.float8_e4m3fn).double() * scales


def store(pool, scales, tokens, real):
    """Puts float32 [tokens, KV heads, size] at `pool[tokens]`, along with any token scales."""
    if scales is not None and scales.dim() == 3:
        scales[tokens] = token_scales = real.abs().amax(-1).clamp(min=1e-6) / largest(pool.dtype)
        real = real / token_scales[..., None]
    elif scales is not None:
        real = real / scales[:, None]
    bits(pool)[tokens] = bits(quantise(real, pool.dtype))
