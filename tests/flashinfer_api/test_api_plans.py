"""One wrapper over many plans, eagerly and in graph mode."""

import pytest
import torch
from steps import Step, assert_close, int32, workspace

from paged_prefill import flashinfer
from paged_prefill.flashinfer import batch, pool

Paged, Ragged = flashinfer.BatchPrefillWithPagedKVCacheWrapper, flashinfer.BatchPrefillWithRaggedKVCacheWrapper


@pytest.fixture
def instances(monkeypatch):
    """The instances of PagedAttention that the test makes."""
    made = []

    class Recorded(pool.PagedAttention):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            made.append(self)

    monkeypatch.setattr(pool, "PagedAttention", Recorded)
    return made


def graph_wrapper(device, **keywords):
    buffers = [int32([-1] * entries, device) for entries in (3, 3, 12, 2)]
    return Paged(workspace(device), "NHD", True, *buffers, **keywords), buffers


def test_no_option_leaks_into_the_next_plan(device):
    step = Step(device, (4,), (20,), options={"causal": True})
    wrapper = step.paged(causal=False, window_left=3, logits_soft_cap=1.0, sm_scale=0.5, pos_encoding_mode="ALIBI")
    step.run(wrapper, sinks=torch.ones(2, device=device))
    again, fresh = step.run(step.paged(wrapper)), step.run(step.paged())
    assert all(map(torch.equal, again, fresh))
    assert_close(again, step.expected())


def test_a_run_with_a_window_that_was_not_planned_is_refused(device):
    step = Step(device)
    with pytest.raises(ValueError, match="window_left must be the planned -1, not 3"):
        step.run(step.paged(), window_left=3)


def test_a_refused_plan_leaves_the_last_one_whole(device):
    step = Step(device)
    wrapper = step.paged()
    with pytest.raises(ValueError, match="paged_kv_indices"):
        step.paged(wrapper, paged_kv_indices=int32([0, -1, 0]), causal=True)
    assert_close(step.run(wrapper), step.expected())


def test_buffers_grow_only_when_a_batch_outgrows_them(device, instances, monkeypatch):
    monkeypatch.setattr(batch, "FIRST_TABLE_ENTRIES", 4)
    wrapper = Paged(workspace(device))
    for queries, lengths, made in ((4, 3), (20, 7), 1), ((8,), (32,), 1), ((2,), (90,), 2), ((4, 3), (20, 7), 2):
        step = Step(device, queries, lengths)
        assert_close(step.run(step.paged(wrapper)), step.expected())
        assert len(instances) == made


def test_a_large_enough_workspace_holds_the_partial_results(device, instances):
    step, buffer = Step(device), workspace(device, 128 << 20)
    assert_close(step.run(step.paged(Paged(buffer.view(torch.float32)))), step.expected())
    assert instances[0].tables.work.partials.sums.data_ptr() == buffer.data_ptr()


def test_pages_that_requests_share_are_read_once(device, instances):
    step = Step(device, (2, 2), (520, 520), options={"causal": True})
    step.k[520:1032], step.v[520:1032] = step.k[:512], step.v[:512]
    step.arrays["paged_kv_indices"][33:65] = step.arrays["paged_kv_indices"][:32]
    assert_close(step.run(step.paged()), step.expected())
    assert instances[0].reads.tolist() == [1040, 512]


def test_each_way_to_ask_for_determinism_gives_batch_invariance(device, instances):
    step = Step(device)
    step.paged()
    for plan, kind in (step.paged, Paged), (step.ragged, Ragged):
        plan(fixed_split_size=4), plan(disable_split_kv=True), plan(kind(workspace(device), batch_invariant=True))
    assert [instance.tiling.batch_invariant for instance in instances] == [False] + [True] * 6


def test_graph_mode_fills_the_callers_buffers_and_keeps_its_own(device, instances):
    wrapper, buffers = graph_wrapper(device, max_total_num_rows=12)
    for step in Step(device), Step(device, (1, 9), (100, 9)):
        step.run(step.paged(wrapper))
        for buffer, array in zip(buffers, step.arrays.values(), strict=True):
            assert torch.equal(buffer[: len(array)], array)
    out, lse = wrapper.run_return_lse(torch.cat([step.q, step.q[:2] * torch.nan]), step.cache)
    assert_close((out[:10], lse[:10]), step.expected())
    assert not out[10:].any()
    assert len(instances) == 1


def test_graph_mode_refuses_what_a_replay_would_get_wrong(device, monkeypatch):
    monkeypatch.setattr("paged_prefill.flashinfer.wrapper.is_capturing", lambda _: True)
    first = Step(device, pool_pages=5)
    wrapper = first.paged(graph_wrapper(device)[0], max_sequence_kv=40)
    first.run(wrapper)
    for step, changes, message in (
        (Step(device, (4,), (20,)), {}, "qo_indptr_buf fixes them at 3"),
        (Step(device, (4, 3), (200, 7)), {}, "paged_kv_indices_buf fixes them at 12"),
        (Step(device, (4, 4), pool_pages=5), {}, "8 query rows.*limits at 7"),
        (Step(device, (4, 3), (41, 7), pool_pages=5), {}, "41 keys.*40"),
        (first, {"window_left": 3}, "first plan fixes.*window_left"),
        (first, {"paged_kv_indices": int32([0, 1, 5])}, "page 5, but paged_kv_cache has 5 pages"),
    ):
        with pytest.raises(ValueError, match=message):
            step.paged(wrapper, **changes)


@pytest.mark.gpu
@pytest.mark.parametrize("paged", [True, False])
def test_a_graph_replays_after_each_new_plan(device, paged):
    shapes = ((127, 37), (512, 97)), ((17, 100), (54, 500)), ((1, 1), (300, 9))
    first, *later = (
        Step(device, *shape, 5, (32, 4), 128, options={"causal": True}, pool_pages=130) for shape in shapes
    )
    sizes = (3, 3, 130, 2) if paged else (3, 3)
    wrapper = (Paged if paged else Ragged)(workspace(device), "NHD", True, *(int32([0] * n, device) for n in sizes))
    plan = Step.paged if paged else Step.ragged
    first.run(plan(first, wrapper))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = first.run(wrapper)
    for step in later:
        plan(step, wrapper)
        for name in "q", "k", "v", "cache":
            getattr(first, name).fill_(torch.nan)[: len(getattr(step, name))] = getattr(step, name)
        graph.replay()
        assert_close((out[: len(step.q)], lse[: len(step.q)]), step.expected())
