"""One wrapper over many plans, eagerly and in graph mode."""

import math

import pytest
import torch
from patterns import pack
from steps import Paged, Ragged, Step, indptr, int32, workspace

from paged_prefill.flashinfer import pool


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


@pytest.fixture
def unseen_arrays(monkeypatch):
    """Has CPU arrays treated as if they were on a GPU, where the host does not see them."""
    monkeypatch.setattr("paged_prefill.flashinfer.arrays.on_host", lambda _: False)


@pytest.mark.parametrize(
    "earlier",
    [
        {"causal": False, "window_left": 3, "logits_soft_cap": 1.0, "sm_scale": 0.5, "pos_encoding_mode": "ALIBI"},
        {"custom_mask": torch.arange(80) % 3 == 0},
        {"prefix_len_ptr": int32([17]), "token_pos_in_items_ptr": int32([0, 1, 0])},
        {"pos_encoding_mode": "ROPE_LLAMA", "q_position_offsets": int32([9])},
    ],
    ids=["scores", "mask", "items", "rope"],
)
def test_no_option_leaks_into_the_next_plan(device, earlier):
    step = Step(device, (4,), (20,), options={"causal": True})
    wrapper = step.paged(**earlier)
    step.run(wrapper)
    again, fresh = step.run(step.paged(wrapper)), step.run(step.paged())
    assert all(map(torch.equal, again, fresh))
    step.check(again)


def test_a_run_with_a_window_that_was_not_planned_is_refused(device):
    step = Step(device)
    with pytest.raises(ValueError, match="window_left must be the planned -1, not 3"):
        step.run(step.paged(), window_left=3)


def test_a_refused_plan_leaves_the_last_one_whole(device):
    step = Step(device)
    wrapper = step.paged()
    with pytest.raises(ValueError, match="paged_kv_indices"):
        step.paged(wrapper, paged_kv_indices=int32([0, -1, 0]), causal=True)
    step.check(step.run(wrapper))


def test_buffers_grow_only_when_a_batch_outgrows_them(device, instances):
    wrapper = Paged(workspace(device))
    for queries, lengths, made in ((4, 3), (20, 7), 1), ((8,), (32,), 1), ((2,), (90,), 2), ((4, 3), (20, 7), 2):
        step = Step(device, queries, lengths)
        step.check(step.run(step.paged(wrapper)))
        assert len(instances) == made


def test_a_large_enough_workspace_holds_the_partial_results(device, instances):
    step, buffer = Step(device), workspace(device, 128 << 20)
    step.check(step.run(step.paged(Paged(buffer.view(torch.float32)))))
    assert instances[0].tables.work.partials.sums.data_ptr() == buffer.data_ptr()


def test_pages_that_requests_share_are_read_once(device, instances):
    step = Step(device, (2, 2), (520, 520), options={"causal": True})
    step.k[520:1032], step.v[520:1032] = step.k[:512], step.v[:512]
    step.arrays["paged_kv_indices"][33:65] = step.arrays["paged_kv_indices"][:32]
    step.check(step.run(step.paged()))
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
    step.check((out, lse))
    assert not out[10:].any()
    assert len(instances) == 1


def test_a_replay_reads_the_slopes_of_the_last_plan(device, monkeypatch):
    """A replay repeats a launch with the arguments that were captured."""
    step, launches = Step(device, options={"pos_encoding_mode": "ALIBI"}), []
    wrapper = step.paged(step.graph_wrapper())
    with monkeypatch.context() as patch:
        patch.setattr(pool.PagedAttention, "run", lambda *arguments, **options: launches.append((arguments, options)))
        result = step.run(wrapper, lse_base="ln")
    [(arguments, options)] = launches
    step.options["alibi_slopes"] = torch.tensor([0.5, 0.125], device=device)
    step.paged(wrapper)
    pool.PagedAttention.run(*arguments, **options)
    step.check((result[0], result[1].double() / math.log(2)))


def test_graph_mode_refuses_what_a_replay_would_get_wrong(device, monkeypatch):
    first = Step(device, pool_pages=5)
    wrapper = first.paged(graph_wrapper(device)[0], max_sequence_kv=40)
    first.run(wrapper)
    monkeypatch.setattr("paged_prefill.flashinfer.wrapper.is_capturing", lambda _: True)
    first.run(wrapper)
    with pytest.raises(ValueError, match="cannot be captured"):
        first.paged()
    for step, changes, message in (
        (Step(device, (4,), (20,)), {}, "qo_indptr_buf fixes them at 3"),
        (Step(device, (4, 3), (200, 7)), {}, "paged_kv_indices_buf fixes them at 12"),
        (Step(device, (4, 4), pool_pages=5), {}, "8 query rows.*limits at 7"),
        (Step(device, (4, 3), (41, 7), pool_pages=5), {}, "41 keys.*40"),
        (first, {"window_left": 3}, "first plan fixes.*window_left"),
        (first, {"prefix_len_ptr": int32([20, 7]), "token_pos_in_items_ptr": int32([])}, "first plan.*prefix_len_ptr"),
        (first, {"custom_mask": torch.ones(101, dtype=torch.bool)}, "13 bytes of custom_mask_buf"),
        (first, {"paged_kv_indices": int32([0, 1, 5])}, "page 5, but paged_kv_cache has 5 pages"),
    ):
        with pytest.raises(ValueError, match=message):
            step.paged(wrapper, **{name: array.cpu() for name, array in step.arrays.items()} | changes)


@pytest.mark.parametrize("pattern", ["custom_mask", "packed_custom_mask"])
def test_graph_mode_takes_a_new_mask_that_the_host_cannot_measure(device, unseen_arrays, pattern):
    first, step = Step(device, (9, 3), (510, 7), pattern=pattern), Step(device, (3, 9), (131, 459), pattern=pattern)
    first.pool_pages = step.pool_pages
    wrapper = step.paged(first.paged(first.graph_wrapper()))
    step.check(step.run(wrapper))
    assert first.buffers["mask_indptr_buf"].tolist() == [0, 50, 567]
    assert torch.equal(first.buffers["custom_mask_buf"][:567].cpu(), torch.cat([pack(m) for m in step.matrices]))


@pytest.mark.gpu
def test_many_requests_are_laid_out_and_packed_in_several_passes(device, monkeypatch):
    count, plans = 2100, []
    monkeypatch.setattr(pool.PagedAttention, "plan", lambda _, *batch, **rules: plans.append((batch, rules)))
    queries, lengths = ([index % period for index in range(count)] for period in (3, 11))
    step = Step(device, queries, lengths, pattern="custom_mask")
    step.ragged()
    [((cu_seqlens_q, seq_lens, first_rows, _), rules)] = plans
    assert torch.equal(cu_seqlens_q, step.qo_indptr)
    assert seq_lens.tolist() == lengths
    assert torch.equal(first_rows[:, 0], step.kv_indptr[:-1])
    packed, (bits, starts) = [pack(matrix) for matrix in step.matrices], rules["pattern"]
    assert torch.equal(starts, indptr(map(len, packed), device)[:-1])
    assert torch.equal(bits[: sum(map(len, packed))].cpu(), torch.cat(packed))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("qo_indptr", [0, 7, 0, 7, 0, 7]),
        ("qo_indptr", [-(2**31), 2**31 - 1, -5, 10**6, 3, 2**31 - 1]),
        ("paged_kv_indptr", [-(10**9), 10**9, 0, 5, -1, 2**31 - 1]),
        ("paged_kv_last_page_len", [-(2**31), 2**31 - 1, 0, 17, 10**6]),
        ("custom_mask", [1] * 9),
    ],
    ids=["overlapping rows", "wild rows", "wild pages", "wild last pages", "short mask"],
)
def test_values_that_graph_mode_cannot_check_do_no_harm(device, instances, unseen_arrays, name, values):
    step = Step(device, (2, 1, 1, 1, 2), (9, 3, 16, 5, 1), pattern="custom_mask")
    step.cache.nan_to_num_()
    wrapper = step.paged(step.graph_wrapper())
    step.paged(wrapper, **{name: int32(values, device).bool() if name == "custom_mask" else int32(values, device)})
    guarded = torch.full((3, *step.q.shape), torch.nan, dtype=step.dtype, device=device)
    step.run(wrapper, out=guarded[1])
    assert guarded[1].isfinite().all()
    assert guarded[::2].isnan().all()
    assert instances[0].tables.requests.rows[:5].sum() <= 7 * 2
    step.check(step.run(step.paged(wrapper)))


@pytest.mark.gpu
def test_host_arrays_may_be_reused_while_the_gpu_is_busy(device):
    steps = [Step(device, (1, 1), lengths, pool_pages=70) for lengths in ((17, 900), (900, 17), (5, 5))]
    wrapper, results = steps[0].paged(), []
    steps[0].run(wrapper)
    sources = [{name: array.cpu() for name, array in step.arrays.items()} for step in steps]
    reused = {name: torch.empty(70, dtype=torch.int32, pin_memory=True) for name in sources[0]}
    torch.cuda._sleep(200_000_000)  # Clock cycles: about 100 ms.
    for step, source in zip(steps, sources, strict=True):
        arrays = {name: reused[name][: len(array)].copy_(array) for name, array in source.items()}
        results.append(step.run(step.paged(wrapper, **arrays)))
    assert not torch.cuda.current_stream().query()
    for step, result in zip(steps, results, strict=True):
        step.check(result)
