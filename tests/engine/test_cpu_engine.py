"""vLLM's own scheduler, prefix cache and runner on this backend, against Transformers."""

import pytest
from models import HEAD_SIZE, KV_HEADS, LAYERS, greedy_tokens, random_tokens

pytestmark = pytest.mark.xdist_group("offline")

NEW_TOKENS = 4
FIRST = random_tokens(70, seed=0)  # Longer than one chunk of prefill.
LATER = [FIRST[:64] + random_tokens(3, seed=1), random_tokens(50, seed=2), FIRST[:35] + random_tokens(20, seed=3)]

ROW = 2 * HEAD_SIZE
PAGE = 16 * KV_HEADS * ROW
STRIDES = {
    None: f"layout LBNHC, page size 16, strides (page {PAGE}, head {ROW}, token {KV_HEADS * ROW})",
    "LBHNC": f"layout LBHNC, page size 16, strides (page {PAGE}, head {16 * ROW}, token {ROW})",
    "LHBNC": f"layout LHBNC, page size 16, strides (page {16 * ROW}, head ",
    "BLNHC": f"layout BLNHC, page size 16, strides (page {LAYERS * PAGE}, head {ROW}, token {KV_HEADS * ROW})",
    "BLHNC": f"layout BLHNC, page size 16, strides (page {LAYERS * PAGE}, head {16 * ROW}, token {ROW})",
    "BHLNC": f"layout BHLNC, page size 16, strides (page {LAYERS * PAGE}, head {LAYERS * 16 * ROW}, token {ROW})",
}


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return greedy_tokens(tiny_llama, [FIRST, *LATER], NEW_TOKENS)


def drafted_by(model):
    return {"method": "draft_model", "model": model, "num_speculative_tokens": 3}


@pytest.mark.parametrize("layout", STRIDES, ids=lambda layout: layout or "default")
def test_chunked_prefill_and_prefix_hits_match_transformers(on_cpu, tiny_llama, expected, layout):
    run = on_cpu("offline.generate", tiny_llama, [[FIRST], LATER], NEW_TOKENS, layout)

    assert run.tokens == expected
    assert run.cached == [0, 64, 0, 32]
    [description] = run.descriptions
    assert f"portable kernel, {STRIDES[layout]}" in description


def test_page_size_need_not_be_a_power_of_two(on_cpu, tiny_llama, expected):
    run = on_cpu("offline.generate", tiny_llama, [[FIRST], LATER], NEW_TOKENS, "BLHNC", block_size=48)

    assert run.tokens == expected
    assert "page size 48" in run.descriptions[0]


@pytest.mark.parametrize("share", [True, False])
def test_sharing_follows_its_setting_and_changes_no_token(on_cpu, tiny_llama, share):
    prefix = random_tokens(512, seed=4)
    prompts = [prefix + random_tokens(length, seed=length) for length in (1, 2, 5, 9)]
    options = {"max_model_len": 1024, "max_num_batched_tokens": 1024}

    run = on_cpu(
        "offline.generate",
        tiny_llama,
        [prompts],
        3,
        additional_config={"paged_prefill": {"share_prefixes": share}},
        **options,
    )

    assert run.tokens == greedy_tokens(tiny_llama, prompts, 3)
    assert (run.reads_saved > 0) == share


def test_a_model_that_drafts_for_itself_has_every_draft_accepted(on_cpu, tiny_llama):
    """Verification would hide a drafter that attends with a stale plan, but its drafts would be rejected."""
    prompts = [random_tokens(14, seed=5), random_tokens(29, seed=6)]

    run = on_cpu("offline.generate", tiny_llama, [prompts], 9, speculative_config=drafted_by(tiny_llama))

    assert run.tokens == greedy_tokens(tiny_llama, prompts, 9)
    assert run.counters["vllm:spec_decode_num_accepted_tokens"] == run.counters["vllm:spec_decode_num_draft_tokens"] > 0


@pytest.mark.parametrize(
    ("name", "drafting", "plans"), [("llama", False, 1), ("llama", True, 2), ("gemma3", False, 3), ("lfm2", False, 2)]
)
def test_one_scratch_and_every_plan_are_counted_when_the_cache_is_sized(on_cpu, saved, name, drafting, plans):
    drafter = drafted_by(saved(name)) if drafting else None

    memory = on_cpu("offline.scratch_bytes", saved(name), speculative_config=drafter)

    assert (memory.scratches, memory.plans) == (1, plans)
    assert memory.reserved_when_sizing == memory.in_use > 0
    assert memory.reserved_afterwards == 0


@pytest.mark.parametrize(("combine", "alignments"), [("ag_rs", 0), ("a2a", 2)])
def test_start_up_foresees_what_context_parallel_steps_allocate_and_compile(on_cpu, saved, combine, alignments):
    for rank in on_cpu("sharding.observe", saved("qwen"), dcp_comm_backend=combine):
        assert rank["used"] <= rank["profiled"] <= 2 * rank["used"]
        assert (rank["alignments"], rank["unwarmed"]) == (alignments, 0)


def test_a_cache_that_vllm_unbinds_is_freed(on_cpu, tiny_llama):
    assert on_cpu("offline.is_cache_freed_when_unbound", tiny_llama) == [True] * LAYERS
