"""Error against float64, measured beside FlashAttention 3's on the same inputs."""

from dataclasses import replace

import pytest
import torch
import variants as v
from batches import Request, make_batch, row_errors
from setups import BF16, FP16, LARGE_HEADS, SMALL_HEADS, describe
from variants import each

pytestmark = pytest.mark.gpu

BATCHES = {
    "prefill": [Request(1024, 1024), Request(300, 300)],
    "extend": [Request(200, 6000)],
    "decode": [Request(1, 500 * count) for count in range(1, 33)],
    "shared": [Request(1, 3072 + count, {"system": 3072}) for count in range(1, 65)],
}
# FlashAttention 3 takes no sinks when values and keys differ in size.
NARROWER_VALUES = replace(v.NARROWER_VALUES, name="192to128-window", sinks=None)


@pytest.fixture
def flash_attention_3():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("FlashAttention 3 needs a Hopper GPU")
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    def finite(pool):
        return pool.float().nan_to_num().to(pool.dtype).transpose(1, 2)

    def run(batch):
        query, keys, values, options = batch.query, finite(batch.cache.keys), finite(batch.cache.values), {}
        if batch.cache.key_scales is not None:  # It takes an fp8 cache only with fp8 queries.
            query, shape = query.to(keys.dtype), (len(batch.seq_lens), keys.shape[2])
            scales = {"q": batch.query.new_ones(1).float(), "k": batch.cache.key_scales, "v": batch.cache.value_scales}
            options |= {f"{name}_descale": scale.expand(shape) for name, scale in scales.items()}
        if "sinks" in batch.score_changes:
            options["s_aux"] = batch.score_changes["sinks"].bfloat16()
        if window := batch.mask.window:
            options["window_size"] = [window - 1, 0 if batch.rules["causal"] else window - 1]
        if batch.paged:
            options |= {"seqused_k": batch.seq_lens, "block_table": batch.block_table}
        else:
            tokens = [batch.locate(request)[2] for request in range(len(batch.seq_lens))]
            keys, values = (pool[0, torch.cat(tokens)] for pool in (keys, values))
            options["cu_seqlens_k"] = torch.nn.functional.pad(batch.seq_lens.cumsum(0), (1, 0)).int()
        return flash_attn_varlen_func(
            query,
            keys,
            values,
            max_seqlen_q=int(batch.cu_seqlens_q.diff().max()),
            cu_seqlens_q=batch.cu_seqlens_q,
            max_seqlen_k=int(batch.seq_lens.max()),
            softmax_scale=batch.scale,
            causal=batch.rules["causal"],
            softcap=batch.score_changes.get("soft_cap", 0.0),
            fa_version=3,
            **options,
        )

    return run


@pytest.mark.parametrize("geometry", [BF16, FP16, SMALL_HEADS, LARGE_HEADS], ids=describe)
def test_error_is_at_most_half_as_large_again_as_flash_attentions(make_attention, device, flash_attention_3, geometry):
    attention = make_attention(geometry)
    ratios = []
    for name, requests in BATCHES.items():
        batch = make_batch(geometry, requests, device)
        expected, _ = batch.expected()
        ours = row_errors(batch.run(attention, with_lse=False)[0], expected)
        theirs = row_errors(flash_attention_3(batch), expected)
        assert theirs.max() < 2 * torch.finfo(geometry.dtype).eps, "the yardstick itself is wrong"
        mean, worst = float(ours.mean() / theirs.mean()), float(ours.max() / theirs.max())
        print(f"{attention.kernel} {describe(geometry)} {name}: error over FA3's: mean {mean:.3f}, worst {worst:.3f}")
        ratios += [mean, worst]
    assert all(ratio <= 1.5 for ratio in ratios)


@each(v.PLAIN, v.WINDOW, v.SOFT_CAP, v.SINKS, v.UNPAGED, v.LOCAL_ENCODER, NARROWER_VALUES, v.E4M3, v.FP8_WINDOW)
def test_each_feature_keeps_to_that_bound_and_an_fp8_cache_halves_the_error(variant, layer, device, flash_attention_3):
    """FlashAttention 3 rounds the queries and the weights to fp8 too."""
    precision, bound = variant.geometry.cache_dtype, 0.5 if variant.scales else 1.5
    ratios = []
    for name, requests in (BATCHES | {"two-way": [Request(700, 700, causal=False)] * 2}).items():
        batch = variant.batch(requests, device, coarse=False)
        expected, _ = batch.expected()
        ours, theirs = row_errors(batch.run(layer)[0], expected), row_errors(flash_attention_3(batch), expected)
        assert theirs.max() < 2 * torch.finfo(precision).eps, "the yardstick itself is wrong"
        mean, worst = float(ours.mean() / theirs.mean()), float(ours.max() / theirs.max())
        print(f"{layer.kernel} {variant.name} {name}: error over FA3's: mean {mean:.3f}, worst {worst:.3f}")
        ratios += [mean, worst]
    assert all(ratio <= bound for ratio in ratios)


@pytest.mark.parametrize("geometry", [BF16, FP16], ids=describe)
def test_mean_error_stays_within_that_bound_when_a_few_keys_take_all_the_weight(
    make_attention, device, flash_attention_3, geometry
):
    """A row's largest weight is exactly 1 in FlashAttention 3, and rounded like any other in the Hopper kernel."""
    attention = make_attention(geometry)
    for spread, first_key_lead in [(4, 0), (16, 0), (1, 8), (1, 12), (1, 17)]:
        batch = make_batch(geometry, [Request(512, 2048)], device)
        batch.query *= spread
        batch.query[..., 0] = 1
        batch.cache.keys[batch.block_table[0, 0], :, 0, 0] = first_key_lead / batch.scale
        expected, _ = batch.expected()
        ours = row_errors(batch.run(attention, with_lse=False)[0], expected)
        theirs = row_errors(flash_attention_3(batch), expected)
        mean, worst = float(ours.mean() / theirs.mean()), float(ours.max() / theirs.max())
        print(
            f"{attention.kernel} {describe(geometry)} {spread=} {first_key_lead=}: mean {mean:.2f}, worst {worst:.2f}"
        )
        assert mean <= 1.5
