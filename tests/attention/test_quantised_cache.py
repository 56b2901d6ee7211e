"""With an 8-bit cache, nothing is lost to a scale, to small weights or to a long context."""

import math
from dataclasses import replace

import pytest
import torch
import variants as v
from setups import LIMITS
from variants import each

EXACT_SCALES = (0.25, 2.0)
UNSPLIT = replace(v.E4M3, name="e4m3-unsplit", splits=1)


@each(v.E4M3)
def test_each_half_is_multiplied_by_its_own_scale(variant, layer, device):
    batch = variant.batch([(1, 40), (8, 40)], device, static_scales=EXACT_SCALES)
    keys, values = (
        pool.to(batch.query.dtype) * scale for pool, scale in zip(batch.cache[:2], EXACT_SCALES, strict=True)
    )
    replace(batch, cache=type(batch.cache)(keys, values)).check(*batch.run(layer))


@each(v.E4M3, v.ODD_E5M2, v.ODD_INT8, v.INT8_TOKENS, v.PAGES_OF_1056)
def test_every_finite_code_is_decoded(variant, layer, device):
    """A row that sees one key returns that key's value, subnormal or not."""
    geometry = variant.geometry
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    codes = codes[codes.view(geometry.cache_dtype).float().isfinite()]
    requests = -(-256 // (geometry.kv_heads * geometry.value_size))
    batch = variant.batch([(1, 1)] * requests, device)
    shape = (requests, geometry.kv_heads, geometry.value_size)
    stored = codes.repeat(2)[: math.prod(shape)].view(shape)
    batch.cache.values.view(torch.uint8)[batch.block_table[:, 0].long(), :, 0] = stored
    output, _ = batch.run(layer)
    limits = torch.finfo(geometry.dtype)
    torch.testing.assert_close(output.double(), batch.expected()[0], rtol=limits.eps, atol=limits.tiny * limits.eps)


@each(v.INT8_TOKENS, on_gpu=[v.PAGES_OF_1056])
def test_tokens_of_very_different_sizes_keep_their_own_scales(variant, layer, device):
    def vary(keys, values):
        sizes = 2.0 ** -(torch.arange(keys[..., 0].numel(), device=device) % 7).view(len(keys), -1, 1)
        keys *= 4 * sizes
        values /= sizes

    batch = variant.batch([(1, 300), (20, 140)], device, layout="LHBNC", edit=vary)
    batch.check(*batch.run(layer))


@pytest.mark.parametrize("hot_key", [0, -1], ids=["first", "last"])
@pytest.mark.parametrize(
    ("score", "cold_keys", "share"), [(8, 4096, 0.5788), pytest.param(13, 131071, 0.2286, marks=pytest.mark.gpu)]
)
@each(UNSPLIT)
def test_small_weights_are_not_rounded_away(variant, layer, device, score, cold_keys, share, hot_key):
    def one_hot_key(keys, values):
        keys.zero_()[hot_key, :, 0] = 1
        values.fill_(1)[hot_key] = 0

    batch = variant.batch([(1, cold_keys + 1)], device, static_scales=EXACT_SCALES, edit=one_hot_key)
    batch.query.fill_(1)
    batch.scale = score
    output, lse = batch.run(layer)
    batch.check(output, lse)
    assert float(output[0, 0, 0]) == pytest.approx(share, rel=2**-7)


@pytest.mark.gpu
@each(UNSPLIT)
def test_mean_of_ones_over_the_longest_context_is_one(variant, layer, device):
    requests = [(1, LIMITS.context), (40, LIMITS.context)]
    batch = variant.batch(requests, device, static_scales=EXACT_SCALES, edit=lambda keys, values: values.fill_(1))
    batch.query.zero_()
    output, lse = batch.run(layer)
    assert (output == 1).all()
    assert float(lse[0, 0]) == pytest.approx(math.log(LIMITS.context))


@pytest.mark.gpu
@each(UNSPLIT, v.E4M3, replace(v.E4M3, name="e4m3-64-splits", splits=64), v.INT8_TOKENS)
def test_error_grows_with_neither_the_context_nor_the_splits(variant, layer, device):
    """Terms of one sign expose an accumulator that loses bits."""
    batch = variant.batch(
        [(1, LIMITS.context), (40, 100_000)], device, edit=lambda _, values: values.uniform_(0.5, 1.5)
    )
    batch.check(*batch.run(layer))
