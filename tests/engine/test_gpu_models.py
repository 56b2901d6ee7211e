"""Tiny models in the real engine on a GPU. The tests are independent: run them with `-n 16`, and `-rP` for figures.

Only the test of sleep needs the GPU to itself.
Our engine captures CUDA graphs, and dies if a step synchronises or one of our kernels compiles after warm-up.
"""

import pytest
from comparing import assert_agrees, distance, of_transformers
from families import FAMILIES
from models import random_tokens

pytestmark = pytest.mark.gpu

LENGTHS, NEW_TOKENS = (600, 257, 70, 9), 16
SIZES = {"max_model_len": 1024, "max_num_batched_tokens": 256, "kv_cache_memory_bytes": 2**26}
SHARED_GPU = SIZES | {"gpu_memory_utilization": 0.02}
STOCK = {"attention_backend": "TRITON_ATTN", "enforce_eager": True}
NO_FULL_GRAPHS = {"bert", "llama4"}  # vLLM allows none for pooling or chunked local attention, whatever the backend.


def ours():
    compilation = {
        "cudagraph_mode": "FULL_AND_PIECEWISE",
        "prefill_cudagraph_capture_token_sizes": [32, 256],
        "decode_cudagraph_capture_request_sizes": [2, 4],
    }
    return {"jit_monitor_mode": "error", "compilation_config": compilation}


@pytest.fixture
def run(on_gpu, saved):
    def run(name, batches, **options):
        return on_gpu("engines.run", saved(name), batches, NEW_TOKENS, **SHARED_GPU | FAMILIES[name].options | options)

    return run


@pytest.mark.parametrize("name", FAMILIES)
def test_family_agrees_with_a_stock_backend(run, saved, name):
    batches = FAMILIES[name].batches(LENGTHS)

    mine, stock = run(name, batches, **ours()), run(name, batches, **STOCK)

    print(f"{name}: {mine.graphs} graphs")
    assert ("FULL" in mine.graphs) == (name not in NO_FULL_GRAPHS)
    assert_agrees(FAMILIES[name], saved(name), batches, mine.answers, stock.answers)


@pytest.mark.parametrize("cache_type", ["fp8", "fp8_per_token_head", "int8_per_token_head"])
def test_a_quantised_cache_loses_no_more_than_in_a_stock_backend(run, saved, cache_type):
    family, batches = FAMILIES["llama"], FAMILIES["llama"].batches(LENGTHS)

    def error(options):
        answers = run("llama", batches, kv_cache_dtype=cache_type, **options).answers
        return distance(answers, of_transformers(family, saved("llama"), batches, answers))

    mine, stock = error(ours()), error(STOCK)

    print(f"{cache_type}: {mine:.5f} from float32, and the stock backend {stock:.5f}")
    assert mine <= 1.2 * stock


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation_under_full_graphs(run, saved, method):
    # Every token of the vocabulary occurs, so that an n-gram is always found.
    prompts = [[*range(256), *random_tokens(length, seed=length)] for length in LENGTHS]
    batches = [[{"prompt_token_ids": prompt} for prompt in prompts]]
    drafter = {"prompt_lookup_min": 1, "prompt_lookup_max": 3} if method == "ngram" else {"model": saved("llama")}

    mine = run(
        "llama", batches, speculative_config={"method": method, "num_speculative_tokens": 3, **drafter}, **ours()
    )

    drafted, accepted = (mine.counters[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted"))
    print(f"{method}: {accepted} of {drafted} drafts accepted, {mine.graphs} graphs")
    assert mine.graphs == "FULL_AND_PIECEWISE"
    assert drafted >= len(prompts) * NEW_TOKENS / 2
    if method == "draft_model":  # The model drafts for itself, so only a near tie or a stale plan rejects a draft.
        assert accepted >= 0.8 * drafted
    assert_agrees(FAMILIES["llama"], saved("llama"), batches, mine.answers)


def test_batch_invariant_mode_gives_the_same_bits_alone_and_in_company(run, saved):
    [[probe, *others], _] = FAMILIES["llama"].batches(LENGTHS)
    batches = [[probe], [*others, probe], [others[-1], probe]]  # Its prefill is cut in three different ways.
    options = {"environment": {"VLLM_BATCH_INVARIANT": "1"}, "enable_prefix_caching": False}

    answers = run("llama", batches, **options, **ours()).answers

    alone = answers[0]
    for accompanied in answers[len(others) + 1], answers[-1]:
        assert accompanied.tokens == alone.tokens
        assert accompanied.figures.items() <= alone.figures.items()
    assert_agrees(FAMILIES["llama"], saved("llama"), batches, answers)


def test_answers_survive_the_deepest_sleep(on_gpu, saved):
    """Bloom's slopes are the one constant that the backend keeps and no checkpoint restores."""
    batch, _ = FAMILIES["bloom"].batches(LENGTHS)

    before, after = on_gpu("engines.run_around_sleep", saved("bloom"), batch, NEW_TOKENS, **SHARED_GPU, **ours())

    assert [answer.tokens for answer in after] == [answer.tokens for answer in before]
    assert_agrees(FAMILIES["bloom"], saved("bloom"), [batch], after)


def test_fused_fp8_output(on_gpu, tiny_llama):
    on_gpu("layer_rig.check_fused_output", tiny_llama)
