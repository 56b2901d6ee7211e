"""Each feature, alone and combined, composes with splits, shared prefixes, graphs and a full GPU."""

import random
from dataclasses import replace

import pytest
import torch
import triton
import variants as v
from batches import Request
from caches import bits, spaced
from setups import capture
from variants import ON_GPU, VARIANTS, WIDE_ROWS, each

from paged_prefill import BitPattern, ItemPattern

SANITISED = [v.ODD_E5M2, v.EVERY_SCORE_CHANGE, v.LOCAL_ENCODER, v.PAGES_OF_1056, v.SHARDED_SPANS, v.LARGEST_HEADS]
SANITISED += [v.WINDOWED_BITS, v.ROTATED_ITEMS]


def mixed_requests(variant):
    return [
        Request(1, 660, spans=((100, 180),), open_prefix=150),
        Request(3, 420, spans=((30, 418),)),
        Request(9, 9, spans=((1, 3), (5, 8)), open_prefix=40),
        Request(variant.queries_for(WIDE_ROWS), 500, spans=((150, 495), (497, 520)), open_prefix=129),
        Request(5, 330, causal=False, open_prefix=20),
        Request(2, 0),
        Request(0, 0),
    ]


@each(*VARIANTS, memcheck=SANITISED)
def test_mixed_batch(variant, layer, device):
    batch = variant.batch(mixed_requests(variant), device, layout="BLHNC", padding_tokens=1)
    batch.query = spaced(batch.query)
    batch.check(*batch.run(layer))


@each(
    *(v.PLAIN, v.WINDOW, v.SPANS, v.OPEN_PREFIX, v.SHARD, v.SOFT_CAP, v.ALIBI, v.INT8_TOKENS),
    *(v.PAGES_OF_544, v.FP8_IN_AND_OUT, v.EVERY_SCORE_CHANGE, v.ROPE),
    on_gpu=[variant for variant in VARIANTS if variant.geometry.page_size],
)
def test_requests_with_a_common_prefix(variant, layer, device):
    """The members stand at different positions, and differ in each rule that plan() takes."""
    mask, page_size = variant.mask, variant.geometry.page_size
    common = max(768, page_size) * (mask.shard.ranks if mask.shard else 1)
    members = [
        Request(1 + index % 2, common + 3 + 9 * index, {"system": common}, index % 5 != 1, open_prefix=common + index)
        for index in range(12 if ON_GPU else 4)
    ]
    members[3] = replace(members[3], spans=((common - 200, common + 40),))
    batch = variant.batch(members, device)
    batch.check(*batch.run(layer))
    if variant.batch_invariant or mask.pattern or not any(member.visibility(mask)[:, 0].all() for member in members):
        assert layer.reads[1] == 0
    else:
        assert layer.reads[1] > 0


@pytest.mark.parametrize("rows", [1, WIDE_ROWS])
@each(v.PAGES_OF_544, on_gpu=VARIANTS)
def test_every_count_of_key_tiles(variant, layer, device, rows):
    """Fills, wraps and drains the pipeline, with the last tile in turn full, one short, and down to one key."""
    tile, shard = layer.tiling.keys, variant.mask.shard
    most = (9 if ON_GPU else 6) * (variant.splits or 1) * (shard.ranks if shard else 1)
    lengths = [tiles * tile - (0, 1, tile - 1)[tiles % 3] for tiles in range(most + 1)]
    queries = variant.queries_for(rows)
    requests = [Request(queries, n, spans=((n // 9, n - 1),), open_prefix=n // 2) for n in lengths]
    batch = variant.batch(requests, device)
    batch.check(*batch.run(layer))


@each(v.PAGES_OF_544, v.PAGES_OF_1056)
def test_lengths_around_the_end_of_a_large_padded_page(variant, layer, device):
    page = variant.geometry.page_size
    batch = variant.batch([(1, page - 1), (3, page), (2, page + 1)], device, layout="BLNHC", page_padding=48)
    batch.check(*batch.run(layer))


@each(v.LOCAL_ENCODER, v.ODD_INT8, v.UNPAGED, v.PAGES_OF_544, v.PAGES_OF_1056, v.ODD_E5M2, on_gpu=v.COMBINED)
def test_channels_beside_a_head_are_neither_read_nor_written(variant, layer, device):
    batch = variant.batch([(1, 140), (variant.queries_for(WIDE_ROWS), 90)], device, padding_tokens=1)
    batch.query = spaced(batch.query)
    batch.cache = batch.cache._replace(keys=spaced(batch.cache.keys), values=spaced(batch.cache.values))
    output, lse = batch.blank_results()
    output = spaced(output)
    batch.plan(layer)
    batch.attend(layer, output, lse)
    batch.check(output, lse)
    bits(output).fill_(-1 if output.itemsize > 1 else 0xFF)
    assert (torch.empty(0, dtype=torch.uint8, device=device).set_(output.untyped_storage()) == 0xFF).all()


def first_requests(batch, count):
    """A smaller step in the same query and cache, with metadata at new addresses."""
    rules = {name: rule[:count].clone() if torch.is_tensor(rule) else rule for name, rule in batch.rules.items()}
    if batch.mask.pattern == "bits":
        rules["pattern"] = BitPattern(rules["pattern"].bits.clone(), rules["pattern"].starts[:count].clone())
    if batch.mask.pattern == "items":
        rules["pattern"] = ItemPattern(rules["pattern"].prefix_lens[:count], rules["pattern"].places[:count].clone())
    starts, lengths, table = batch.metadata
    return replace(
        batch, cu_seqlens_q=starts[: count + 1].clone(), seq_lens=lengths[:count].clone(),
        block_table=table[:count].clone(), rules=rules,
    )  # fmt: skip


@pytest.mark.gpu
@each(*VARIANTS)
def test_graph_follows_a_new_plan_and_new_values_of_its_options(variant, layer, device):
    agents = [Request(1, 1100 + index, {"system": 1056}, open_prefix=1056) for index in range(16)]
    requests = [Request(1, 1), *mixed_requests(variant), *agents, Request(1, 9000, open_prefix=3000)]
    whole = variant.batch(requests, device)
    output, lse = first_requests(whole, 1).run(layer)
    replay = capture(lambda: whole.attend(layer, output, lse))
    for count in (len(requests), 5, len(requests) - 1):
        for option in (whole.cache.value_scales, whole.output_scale, *whole.score_changes.values()):
            if torch.is_tensor(option):
                option *= 0.75
        step = first_requests(whole, count)
        step.plan(layer)
        replay()
        step.check(output, lse)


@pytest.mark.gpu
@each(*VARIANTS)
def test_full_load_is_right_and_repeats_bit_for_bit(variant, layer, device):
    rng = random.Random(0)

    def request(queries):
        length = queries + rng.choice([0, rng.randint(1, 200), rng.randint(1, 2500)])
        first, second, third, fourth = sorted(rng.randint(max(length - 2 * queries - 400, 0), length) for _ in range(4))
        spans = ((first, second - 1), (third, fourth))
        return Request(queries, length, {}, rng.random() < 0.8, spans, rng.randint(0, length))

    batch = variant.batch([request(rng.choice([1] * 9 + [4, rng.randint(5, 400)])) for _ in range(150)], device)
    first, lse = batch.run(layer)
    batch.check(first, lse)
    for _ in range(20):
        places = (bits(batch.run(layer)[0]) != bits(first)).nonzero()
        assert len(places) == 0, f"(token, head, channel) from {places[0].tolist()} to {places[-1].tolist()}"


@pytest.mark.gpu
@each(v.CAPPED_SPANS, v.EVERY_SCORE_CHANGE)
def test_other_rules_and_values_compile_nothing(variant, layer, device, monkeypatch):
    variant.batch([(1, 1024)], device).run(layer)
    compiled = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda src, **_: compiled.append(src.name))
    one_span, many_spans = ((3, 30),), tuple((2 * index, 2 * index + 1) for index in range(16))
    for soft_cap, requests in [
        (1.0, [Request(40, 40, causal=False)]),
        (16, [Request(40, 40, spans=one_span, open_prefix=1), Request(3, 900, causal=False)]),
        (0.7, [Request(40, 40, spans=many_spans)] * 16),
    ]:
        batch = replace(variant, soft_cap=soft_cap).batch(requests, device)
        batch.check(*batch.run(layer))
    assert compiled == []
