"""Every shape that the library accepts gets buffers that fit, and enough of them that its pipeline cannot stall."""

from itertools import product

import pytest
import torch

from paged_prefill import HEAD_SIZES, Geometry, Mask, Tuning
from paged_prefill.core.layer import Layer
from paged_prefill.hopper.memory import TILE_BYTES, divide_memory
from paged_prefill.tiling import choose_tiling

SIZES = [sizes for sizes in product(HEAD_SIZES, repeat=2) if (sizes[0] == 512) == (sizes[1] == 512)]
CACHES = {
    "16-bit": (torch.bfloat16, None, False, False),
    "fp8": (torch.bfloat16, torch.float8_e4m3fn, False, False),
    "fp8-queries": (torch.bfloat16, torch.float8_e4m3fn, False, True),
    "fp8-widened": (torch.float16, torch.float8_e5m2, False, False),
    "token-scales": (torch.bfloat16, torch.int8, True, False),
}


def bytes_of(side):
    return side.stages * side.loaded_bytes * (2 if side.staged else 1) + side.staged * side.loaded_bytes


@pytest.mark.parametrize("window", [None, 128])
@pytest.mark.parametrize("cache", CACHES)
def test_buffers_fit_and_suffice(cache, window, monkeypatch):
    monkeypatch.setattr("paged_prefill.tiling.cuda_architecture", lambda: 90)
    dtype, cache_dtype, scaled, fp8_queries = CACHES[cache]
    layer = Layer(*[None] * len(Layer._fields))._replace(token_scales=() if scaled else None)
    for head_size, value_size in SIZES:
        geometry = Geometry(8, 2, head_size, 16, dtype, value_size, cache_dtype)
        tiling = choose_tiling(geometry, torch.device("meta"), "hopper", Tuning(), Mask(window), False, fp8_queries)
        memory = divide_memory(tiling, geometry, layer)
        keys, values = memory.keys, memory.values
        scale_bytes = 4 * tiling.keys * (keys.staged + values.staged) * scaled
        assert sum(map(bytes_of, (memory.queries, keys, values))) + scale_bytes <= TILE_BYTES, geometry
        assert sum(keys.parts) >= head_size
        assert sum(values.parts) >= value_size
        # A step holds two key tiles, and waits for the second before it gives back its values.
        assert keys.stages >= 2, geometry
        assert values.stages >= 1, geometry
        assert values.stages + values.staged >= (3 if memory.one_loader else 2), geometry
        assert values.stages <= 2 or not memory.leading_parts, "the relay's two buffers would be overrun"
        assert bool(values.staged) == (cache_dtype is not None), geometry


@pytest.mark.parametrize(
    ("size", "pattern", "expected"), [(512, "bits", "portable"), (512, None, "hopper"), (256, "bits", "hopper")]
)
def test_a_pattern_on_the_largest_heads_defaults_to_the_portable_kernel(size, pattern, expected, monkeypatch):
    monkeypatch.setattr("paged_prefill.tiling.cuda_architecture", lambda: 90)
    geometry = Geometry(8, 2, size, 16, torch.bfloat16)
    assert choose_tiling(geometry, torch.device("meta"), "auto", Tuning(), Mask(pattern=pattern)).kernel == expected
