"""A bad mask, rule, score change or scale raises an error that names it, before any kernel is launched."""

from dataclasses import replace

import pytest
import torch
import variants as v
from batches import Request
from caches import make_pool
from setups import BF16, LIMITS

from paged_prefill import KVCache, Mask, PagedAttention, Rope, Shard, SkipSoftmax, Tuning, write_cache

REQUESTS = [Request(1, 20, spans=((2, 9),)), Request(3, 40, causal=False)]
SPOILED_VECTORS = {
    "float64": torch.Tensor.double,
    "too long": lambda tensor: torch.cat([tensor] * 3),
    "other device": lambda tensor: tensor.to("meta"),
    "strided": lambda tensor: tensor.repeat_interleave(2, dim=-1)[..., ::2],
}
each_fault = pytest.mark.parametrize("fault", SPOILED_VECTORS)


@pytest.fixture
def assert_run_refuses(device, kernel):

    def check(variant, batch, cause, output=None):
        layer = variant.attention(device, kernel)
        layer._planned = True  # On a GPU, planning would compile for seconds.
        output = batch.blank_results()[0] if output is None else output
        with pytest.raises(ValueError, match=cause):
            batch.attend(layer, output)
        assert output.float().isnan().all()

    return check


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"window": 0}, "window"),
        ({"window": -1}, "window"),
        ({"window": 2**31}, "window"),
        ({"window_limits_spans": True, "window": 8}, "window_limits_spans"),
        ({"window_limits_spans": True, "spans": True}, "window_limits_spans"),
        ({"open_prefix": True}, "open_prefix"),
        ({"open_prefix": True, "window": 8, "spans": True}, "open_prefix"),
        ({"pattern": "bytes"}, "pattern"),
        ({"pattern": "bits", "spans": True}, "pattern"),
        ({"pattern": "items", "shard": Shard(0, 2)}, "pattern"),
    ],
    ids=str,
)
def test_contradictory_mask(fields, cause):
    with pytest.raises(ValueError, match=cause):
        Mask(**fields)


@pytest.mark.parametrize("fields", [(2, 2, 1), (-1, 2, 1), (0, 0, 1), (0, 2, 0)], ids=str)
def test_impossible_shard(fields):
    with pytest.raises(ValueError, match="shard"):
        Shard(*fields)


def test_forced_splits_in_batch_invariant_mode(device, kernel):
    with pytest.raises(ValueError, match=r"batch_invariant.*splits"):
        PagedAttention(BF16, LIMITS, device, kernel, tuning=Tuning(splits=2), batch_invariant=True)


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda memory: memory[:-17], id="one byte short"),
        pytest.param(lambda memory: memory[1:], id="misaligned"),
        pytest.param(lambda memory: memory.view(torch.int8), id="int8"),
        pytest.param(lambda memory: memory.to("meta"), id="other device"),
    ],
)
def test_bad_scratch(device, kernel, spoil):
    size = PagedAttention.scratch_bytes(BF16, LIMITS, device, kernel)
    memory = torch.empty(size + 16, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match="scratch"):
        PagedAttention(BF16, LIMITS, device, kernel, scratch=spoil(memory))


@each_fault
@pytest.mark.parametrize(
    ("case", "name"),
    [(v.PLAIN, "causal"), (v.SPANS, "spans"), (v.OPEN_PREFIX, "prefix_lens"), (v.ROPE, "query_shifts")],
)
def test_bad_rule(device, kernel, case, name, fault):
    batch = case.batch(REQUESTS, device)
    batch.rules[name] = SPOILED_VECTORS[fault](batch.rules[name])
    with pytest.raises(ValueError, match=name):
        batch.plan(case.attention(device, kernel))


@pytest.mark.parametrize(
    ("batch_of", "layer_of", "cause"),
    [
        (v.SPANS, v.PLAIN, "spans"),
        (v.OPEN_PREFIX, v.WINDOW, "prefix_lens"),
        (v.WINDOW, v.OPEN_PREFIX, "prefix_lens"),
        (v.PLAIN, v.UNPAGED, "block_table"),
        (v.BITS, v.PLAIN, "pattern"),
        (v.PLAIN, v.BITS, "pattern"),
        (v.BITS, v.ITEMS, "pattern"),
    ],
)
def test_step_that_does_not_suit_the_layer(device, kernel, batch_of, layer_of, cause):
    with pytest.raises(ValueError, match=cause):
        batch_of.batch(REQUESTS, device).plan(layer_of.attention(device, kernel))


@pytest.mark.parametrize("causal", [None, 1, [True, False]], ids=str)
def test_causal_of_another_type(attention, device, causal):
    with pytest.raises(ValueError, match="causal"):
        attention.plan(*v.PLAIN.batch(REQUESTS, device).metadata, causal)


@pytest.mark.parametrize("soft_cap", [0.0, -1.0, torch.inf, torch.nan])
def test_bad_soft_cap(assert_run_refuses, device, soft_cap):
    batch = replace(v.PLAIN.batch(REQUESTS, device), score_changes={"soft_cap": soft_cap})
    assert_run_refuses(v.PLAIN, batch, "soft_cap")


@each_fault
@pytest.mark.parametrize("name", ["alibi_slopes", "sinks"])
def test_bad_values_for_each_head(assert_run_refuses, device, name, fault):
    batch = v.EVERY_SCORE_CHANGE.batch(REQUESTS, device)
    batch.score_changes[name] = SPOILED_VECTORS[fault](batch.score_changes[name])
    assert_run_refuses(v.EVERY_SCORE_CHANGE, batch, name)


def test_square_root_without_slopes(assert_run_refuses, device):
    batch = replace(v.PLAIN.batch(REQUESTS, device), score_changes={"alibi_sqrt": True})
    assert_run_refuses(v.PLAIN, batch, "alibi_sqrt")


def test_alibi_on_a_shard(assert_run_refuses, device):
    assert_run_refuses(v.SHARD, replace(v.SHARD, alibi="linear").batch(REQUESTS, device), r"alibi.*shard")


def test_output_scale_and_fp8_output_need_each_other(assert_run_refuses, device):
    plain, scaled = (case.batch(REQUESTS, device) for case in (v.PLAIN, v.FP8_OUTPUT))
    assert_run_refuses(v.PLAIN, plain, "output_scale", scaled.blank_results()[0])
    assert_run_refuses(v.PLAIN, scaled, "output_scale", plain.blank_results()[0])


@pytest.mark.parametrize("fault", ["float64", "too long", "other device"])
def test_bad_output_scale(assert_run_refuses, device, fault):
    batch = v.FP8_OUTPUT.batch(REQUESTS, device)
    batch.output_scale = SPOILED_VECTORS[fault](batch.output_scale)
    assert_run_refuses(v.FP8_OUTPUT, batch, "output_scale")


def test_output_of_the_keys_size_where_the_values_differ(assert_run_refuses, device):
    batch = v.NARROWER_VALUES.batch(REQUESTS, device)
    assert_run_refuses(v.NARROWER_VALUES, batch, "output", torch.full_like(batch.query, torch.nan))


def test_cache_of_another_8_bit_type(assert_run_refuses, device):
    assert_run_refuses(v.E4M3, v.INT8_TOKENS.batch(REQUESTS, device), "cache")


def scales_for_each_head(cache):
    return torch.ones(cache.keys.shape[1], device=cache.keys.device)


SPOILED_SCALES = {
    "on a 16-bit cache": (v.PLAIN, lambda cache: [scales_for_each_head(cache)] * 2),
    "none": (v.E4M3, lambda cache: [None, None]),
    "for keys alone": (v.E4M3, lambda cache: [cache.key_scales, None]),
    "for values alone": (v.E4M3, lambda cache: [None, cache.value_scales]),
    "float64": (v.E4M3, lambda cache: [cache.key_scales, cache.value_scales.double()]),
    "other device": (v.E4M3, lambda cache: [cache.key_scales.to("meta"), cache.value_scales]),
    "three for two heads": (v.E4M3, lambda cache: [cache.key_scales.repeat(3), cache.value_scales]),
    "of two kinds": (v.INT8_TOKENS, lambda cache: [cache.key_scales, scales_for_each_head(cache)]),
    "a page short": (v.INT8_TOKENS, lambda cache: [cache.key_scales, cache.value_scales[1:]]),
    "bfloat16 for each token": (v.INT8_TOKENS, lambda cache: [cache.key_scales.bfloat16(), cache.value_scales]),
}


@pytest.mark.parametrize("fault", SPOILED_SCALES)
def test_bad_cache_scales(assert_run_refuses, device, fault):
    case, spoil = SPOILED_SCALES[fault]
    batch = case.batch(REQUESTS, device)
    batch.cache = KVCache(batch.cache.keys, batch.cache.values, *spoil(batch.cache))
    assert_run_refuses(case, batch, "scales")
    key = batch.query[:, : BF16.kv_heads]
    with pytest.raises(ValueError, match="scales"):
        write_cache(key, key, batch.cache, torch.arange(len(key), device=device))


def test_8_bit_rows_aligned_to_only_8_bytes(assert_run_refuses, device):
    batch = v.ODD_E5M2.batch(REQUESTS, device)
    batch.cache = batch.cache._replace(keys=batch.cache.keys.contiguous())
    assert_run_refuses(v.ODD_E5M2, batch, r"cache\.keys.*16 bytes")


def test_packed_cache_with_no_room_for_token_scales(device):
    with pytest.raises(ValueError, match=r"packed.*272 bytes"):
        KVCache.from_packed(make_pool(v.E4M3.geometry, 2, device)[0], v.E4M3.geometry, token_scales=True)


@pytest.mark.parametrize("variant", [v.PLAIN, v.ODD_INT8], ids=lambda variant: variant.name)
def test_fp8_queries_need_an_fp8_cache(variant, device, kernel):
    with pytest.raises(ValueError, match="fp8_queries needs a cache in fp8"):
        replace(variant, fp8_queries=True).attention(device, kernel)


def test_fp8_queries_need_static_scales(assert_run_refuses, device):
    variant = replace(v.FP8_QUERIES, scales="token")
    assert_run_refuses(variant, variant.batch(REQUESTS, device), "fp8_queries needs scales")


@each_fault
@pytest.mark.parametrize(("case", "name"), [(v.BITS, "starts"), (v.ITEMS, "prefix_lens"), (v.ITEMS, "places")])
def test_bad_pattern(device, kernel, case, name, fault):
    batch = case.batch(REQUESTS, device)
    pattern = batch.rules["pattern"]
    batch.rules["pattern"] = pattern._replace(**{name: SPOILED_VECTORS[fault](getattr(pattern, name))})
    with pytest.raises(ValueError, match=f"pattern.{name}"):
        batch.plan(case.attention(device, kernel))


def test_bits_that_cannot_be_read_in_words(device, kernel):
    batch = v.BITS.batch(REQUESTS, device)
    pattern = batch.rules["pattern"]
    for bits in pattern.bits[:-1], pattern.bits[1:-3], pattern.bits.bool(), pattern.bits.to("meta"):
        batch.rules["pattern"] = pattern._replace(bits=bits)
        with pytest.raises(ValueError, match=r"pattern\.bits"):
            batch.plan(v.BITS.attention(device, kernel))


@pytest.mark.parametrize("value", [0.0, -1.0, torch.inf, torch.nan])
@pytest.mark.parametrize(("option", "name"), [(Rope, "theta"), (Rope, "scale"), (SkipSoftmax, "factor")])
def test_bad_number_in_an_option(option, name, value):
    with pytest.raises(ValueError, match=name):
        option(**{name: value})


@pytest.mark.parametrize("case", [v.UNPAGED, v.LARGEST_HEADS, v.FP8_QUERIES, v.SHARD], ids=lambda case: case.name)
def test_rope_where_it_is_not_served(assert_run_refuses, device, case):
    assert_run_refuses(case, replace(case, rope=Rope()).batch(REQUESTS, device), "rope")


@pytest.mark.parametrize("case", [v.INVARIANT, v.LARGEST_HEADS], ids=lambda case: case.name)
def test_skip_softmax_where_it_is_not_served(assert_run_refuses, device, case):
    assert_run_refuses(case, replace(case, skips=True).batch(REQUESTS, device), "skip_softmax")


@each_fault
def test_bad_tally(assert_run_refuses, device, fault):
    tally = SPOILED_VECTORS[fault](torch.zeros(2, dtype=torch.int64, device=device))
    assert_run_refuses(v.PLAIN, replace(v.PLAIN.batch(REQUESTS, device), skip_softmax=SkipSoftmax(1.0, tally)), "tally")
