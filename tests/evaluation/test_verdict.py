"""Each of `eval`'s checks passes on rounding noise, and fails on the fault that it is there for."""

import numpy as np
import pytest

from vllm_paged_prefill_plugin.cli.evaluation.lineup import UNSHARED, our_entrants, stock_entrants
from vllm_paged_prefill_plugin.cli.evaluation.verdict import judge
from vllm_paged_prefill_plugin.cli.evaluation.workload import Answers, Passage, Scores, Workload

TEXTS, TOKENS, NOISE = 100, 30, 0.03
OURS, FP8, SKIPPING = "PAGED_PREFILL", "PAGED_PREFILL, fp8 cache", "PAGED_PREFILL, skip-softmax 10"
WORKLOAD = Workload([], [], [Passage([0, 7, 7], 1)] * 5, TOKENS, 0)
STOCK = stock_entrants(None, None, on_gpu=True)
ENTRANTS = STOCK + our_entrants(STOCK[1], [], ["fp8"], False, [10])


def engine(rng, noise):
    def scores(count, tokens, mean):
        return [Scores(rng.normal(mean, noise, tokens), np.full(tokens, 7)) for _ in range(count)]

    texts = (scores(TEXTS, TOKENS, -2) for _ in range(3))
    return Answers("", *texts, [[1, 2]] * TEXTS, scores(5, 2, -0.01), cache_hits=0.9, reads_spared=0.5)


def outcome(change=lambda answers: None, verdict="FAIL", seed=0):
    rng = np.random.default_rng(seed)
    answers = {entrant.name: engine(rng, NOISE * (3 if "fp8" in entrant.name else 1)) for entrant in ENTRANTS}
    change(answers)
    checks = judge(ENTRANTS, answers, WORKLOAD, perplexity_budget=0.01)
    return {(check.engine, check.measure) for check in checks if check.verdict == verdict}


def add(name, part, amount, passages=TEXTS):
    def change(answers):
        for scores in getattr(answers[name], part)[:passages]:
            scores.logprobs[:] += amount

    return change


def choose_otherwise(name, part, passages):
    def change(answers):
        for scores in getattr(answers[name], part)[:passages]:
            scores.choices[-1] = 0

    return change


def continue_otherwise(answers):
    answers[OURS].greedy[:10] = [[1, 3]] * 10


FAULTS = {
    "log-probability gap in prefill": (OURS, add(OURS, "prefill", 3 * NOISE * (-1) ** np.arange(TOKENS))),
    "change in log perplexity": (OURS, add(OURS, "prefill", -NOISE / 2)),
    "gap in the worst passage": (OURS, add(OURS, "cold", 0.5, passages=1)),
    "share of top choices that differ": (OURS, choose_otherwise(OURS, "cached", 10)),
    "share of greedy answers that differ": (OURS, continue_otherwise),
    "passkeys lost": (SKIPPING, choose_otherwise(SKIPPING, "passkeys", 1)),
    "gap between sharing on and off": (OURS, add(UNSHARED, "cached", 3 * NOISE)),
    "log-probability gap in decode, cached": (FP8, add(FP8, "cached", 6 * NOISE)),
    "rise in perplexity in prefill": (SKIPPING, add(SKIPPING, "prefill", -0.02)),
    "rise in perplexity in decode": (SKIPPING, add(SKIPPING, "cached", -0.02)),
}


@pytest.mark.parametrize("seed", range(10))
def test_noise_alone_passes(seed):
    assert outcome(seed=seed) == outcome(verdict="inconclusive", seed=seed) == set()


@pytest.mark.parametrize("measure", FAULTS)
def test_a_fault_fails_its_own_check_alone(measure):
    name, change = FAULTS[measure]

    assert outcome(change) == {(name, measure)}


def test_a_fault_on_cold_prefixes_shows_against_the_baseline_and_the_cached_pass():
    assert outcome(add(OURS, "cold", 3 * NOISE)) == {
        (OURS, "log-probability gap in decode, cold"),
        (OURS, "gap between cold and cached prefix"),
    }


@pytest.mark.parametrize("part", ["prefill", "cold", "cached", "passkeys"])
def test_a_nan_fails(part):
    assert (OURS, "gap in the worst passage") in outcome(add(OURS, part, np.nan, passages=1))


def test_what_the_workload_never_reached_does_not_count_as_a_pass():
    def reach_nothing(answers):
        answers[OURS].cache_hits = answers[OURS].reads_spared = 0
        add("FLASH_ATTN", "passkeys", -5)(answers)

    assert outcome(reach_nothing, "inconclusive") == {
        (OURS, "gap between cold and cached prefix"),
        (OURS, "gap between sharing on and off"),
        *((name, "passkeys lost") for name in (OURS, FP8, SKIPPING)),
    }
