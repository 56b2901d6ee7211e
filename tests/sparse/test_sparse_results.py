"""Both paths against the float64 reference, with NaN in all unused memory."""

import pytest
import torch
from caches import bits
from selections import BLOCK, FAR_AWAY, make_selection

FP16, E4M3, E5M2 = torch.float16, torch.float8_e4m3fn, torch.float8_e5m2
VARIANTS = {
    "bf16": {},
    "m3": {"heads": (32, 2), "head_size": 128, "topk": 16},
    "m3-fp8": {"heads": (32, 2), "head_size": 128, "topk": 16, "cache_dtype": E4M3, "scales": "tensor"},
    "token-scales": {"heads": (14, 2), "head_size": 128, "cache_dtype": E4M3, "scales": "token", "interleaved": True},
    "fp16-unscaled-e5m2": {"heads": (1, 1), "topk": 20, "dtype": FP16, "cache_dtype": E5M2},
    "fp16-top-1": {"heads": (48, 1), "topk": 1, "dtype": FP16, "interleaved": True},
}


@pytest.mark.memcheck
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_mixed_batch_with_padding(attend, device, variant):
    requests = [(1, 700), (0, 0), (3, 2 * BLOCK + 1), (2, 2), (0, 50)]
    make_selection(device, requests, padding=1, **VARIANTS[variant]).check(attend)


@pytest.mark.gpu
@pytest.mark.parametrize("alike", [0, 0.8, 1])
@pytest.mark.parametrize("variant", VARIANTS)
def test_long_queries(attend, device, variant, alike):
    requests = [(1, 5000)] * 9 + [(701, 9001), (300, 300), (0, 0), (37, 128 * 20)]
    selection = make_selection(device, requests, alike=alike, padding=13, **VARIANTS[variant])
    output = selection.check(attend)
    for _ in range(5):
        assert torch.equal(bits(selection.run(attend)), bits(output))


@pytest.mark.parametrize("topk", [2, 70])
def test_one_token_is_split_among_programs(device, topk):
    make_selection(device, [(1, 1500)], heads=(2, 1), topk=topk).check()


def test_a_group_wider_than_a_tile(device):
    make_selection(device, [(2, 300)], heads=(80, 1)).check()


@pytest.mark.memcheck
def test_picks_that_do_not_count(attend, device):
    selection = make_selection(device, [(8, 5 * BLOCK + 4)])
    selection.topk_idx[:] = torch.tensor([
        [1, 1, 1], [2, 0, 2], [-1, 3, -7], [5, 4, FAR_AWAY], [6, 5, 5], [7, 2**24, -(2**31)], [-1, -1, -1], [6, 6, 0],
    ])  # fmt: skip
    output = selection.check(attend)
    assert (output != 0).flatten(1).any(1).tolist() == [True] * 5 + [False, False, True]


def test_repeats_count_once_however_far_apart(attend, device):
    selection = make_selection(device, [(1, 21 * BLOCK)], **VARIANTS["fp16-unscaled-e5m2"])
    selection.topk_idx[:] = torch.tensor([3, 9, *[-1] * 15, 9, 4, 4])
    selection.check(attend)


def test_slots_past_a_tokens_blocks_are_stale(attend, device):
    selection = make_selection(device, [(2, BLOCK + 1)])
    selection.topk_idx[:] = torch.tensor([[-1, 0, 0], [1, -1, 0]])
    assert not selection.check(attend)[0].any()


def test_keys_end_at_the_sequence_even_if_the_token_lies_past_it(attend, device):
    selection = make_selection(device, [(3, 2 * BLOCK + 9), (2, 2)])
    selection.topk_idx[:, :3] = torch.tensor([2, 3, 0])
    selection.seq_lens[1] = 0
    selection.but(prefix_lens=selection.prefix_lens.new_tensor([4 * BLOCK, -2])).check(attend)


def test_requests_that_share_a_page_each_see_their_own_part_of_it(attend, device):
    selection = make_selection(device, [(2, BLOCK + 90), (2, BLOCK + 20), (2, 70)])
    selection.block_table[1, :2] = selection.block_table[0, :2]
    selection.block_table[2, 0] = selection.block_table[0, 1]
    selection.check(attend)


def test_pages_outside_the_cache_are_not_read(attend, device):
    selection = make_selection(device, [(2, 3 * BLOCK)])
    selection.topk_idx[:] = torch.tensor([0, 1, 2])
    table = selection.block_table.clone()
    table[0, :2] = torch.tensor([-1, len(selection.kv_cache)])
    output = selection.but(block_table=table).run(attend)
    selection.topk_idx[:, :, :2] = -1
    assert torch.equal(bits(output), bits(selection.check(attend)))


@pytest.mark.parametrize("score", [1e4, -1e9, 1e30], ids="{:g}".format)
def test_the_hottest_keys_share_all_the_weight(attend, device, score):
    selection = make_selection(device, [(1, 4 * BLOCK)], heads=(4, 1))
    selection.topk_idx[:] = torch.tensor([0, 2, 3])
    level = torch.full((4 * BLOCK,), 0.5 if score > 0 else -1.0)
    level[[3, 5, 100, 2 * BLOCK + 7]] += 0.5
    pages = selection.block_table[0, :4]
    selection.kv_cache[pages, :, :, :64] = level.view(4, 1, BLOCK, 1).to(selection.q)
    selection.q.fill_(1)
    selection.but(sm_scale=abs(score) / 64).check(attend)


@pytest.mark.gpu
def test_pages_beyond_four_gibibytes(attend, device):
    selection = make_selection(device, [(40, 700)])
    cache = selection.kv_cache
    stride = 2**31 // (len(cache) - 4) // 8 * 8
    far = cache.new_empty(stride * len(cache)).as_strided(cache.shape, (stride, *cache.stride()[1:]))
    selection.but(kv_cache=far.copy_(cache)).check(attend)


def test_no_tokens(attend, device):
    selection = make_selection(device, [(1, 1)])
    assert selection.but(q=selection.q[:0], cu_seqlens_q=selection.cu_seqlens_q[:1]).run(attend).shape == (0, 8, 64)


def test_the_request_is_found_among_very_many(attend, device):
    make_selection(device, [(0, 0)] * 600 + [(1, 200), (0, 0), (1, 300)]).check(attend)
