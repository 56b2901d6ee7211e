"""Judges the answers. Correct engines differ by rounding, so each distance is held against that of two stock ones."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from vllm_paged_prefill_plugin import BACKEND_NAME

from .lineup import UNSHARED, Entrant
from .workload import Answers, Passage, Scores, Workload

NOISE_RATIO = 1.5
STANDARD_ERRORS = 3
"""Added to a limit, since a mean over few tokens varies by chance."""
WORST_PASSAGE_RATIO = 3
CLEARLY_FOUND = math.log(0.75)
"""A key that the baseline gives this probability cannot be lost to a near tie."""


@dataclass(frozen=True)
class Check:
    engine: str
    measure: str
    value: float
    noise: float | None
    limit: float
    verdict: str = ""
    """"pass", "FAIL", or "inconclusive" if this workload could not have shown a fault."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "verdict", self.verdict or ("pass" if self.value <= self.limit else "FAIL"))

    def telling(self, could_fail: object) -> Self:
        return self if could_fail or self.verdict == "FAIL" else replace(self, verdict="inconclusive")


def gaps(one: Sequence[Scores], other: Sequence[Scores]) -> np.ndarray:
    """The absolute difference in log-probability of every token."""
    return np.abs(logprobs(one) - logprobs(other))


def logprobs(scores: Sequence[Scores]) -> np.ndarray:
    return np.concatenate([passage.logprobs for passage in scores])


def other_choices(one: Answers, other: Answers) -> np.ndarray:
    """For every scored token of the texts, whether the two engines liked different tokens best."""
    pairs = zip(one.prefill + one.cached, other.prefill + other.cached, strict=True)
    return np.concatenate([ours.choices != theirs.choices for ours, theirs in pairs])


def other_continuations(one: Answers, other: Answers) -> np.ndarray:
    return np.array([ours != theirs for ours, theirs in zip(one.greedy, other.greedy, strict=True)])


def found(passkeys: Sequence[Passage], answers: Answers) -> list[bool]:
    """A key is found if greedy decoding would spell it out."""
    return [scores.choices.tolist() == key.tail for key, scores in zip(passkeys, answers.passkeys, strict=True)]


def judge(
    entrants: Sequence[Entrant], answers: Mapping[str, Answers], workload: Workload, perplexity_budget: float
) -> list[Check]:
    """The first two entrants are the baseline and the second stock engine."""
    baseline, second = (answers[entrant.name] for entrant in entrants[:2])
    checks: list[Check] = []
    for entrant in entrants:
        trial = _Trial(entrant.name, answers[entrant.name], baseline, workload)
        if entrant.yardstick:
            checks += trial.within_noise(answers[entrant.yardstick])
        elif entrant.lossy:
            checks += trial.within_budget(perplexity_budget)
        if entrant.name == BACKEND_NAME:
            checks += trial.consistent(answers[UNSHARED], gaps(second.cached, baseline.cached))
    return checks


@dataclass(frozen=True)
class _Trial:
    name: str
    ours: Answers
    baseline: Answers
    workload: Workload

    def within_noise(self, stock: Answers) -> Iterator[Check]:
        ours, baseline = self.ours, self.baseline
        for measure, part in ("prefill", "prefill"), ("decode, cold", "cold"), ("decode, cached", "cached"):
            own, noise = (gaps(getattr(answers, part), getattr(baseline, part)) for answers in (ours, stock))
            yield self._mean(f"log-probability gap in {measure}", own, noise)
        worst = self._worst_passage(stock)
        yield Check(
            self.name, "gap in the worst passage", self._worst_passage(ours), worst, WORST_PASSAGE_RATIO * worst
        )

        shift, noise = (logprobs(answers.prefill) - logprobs(baseline.prefill) for answers in (ours, stock))
        limit = NOISE_RATIO * abs(noise.mean()) + NOISE_RATIO * STANDARD_ERRORS * _standard_error(noise)
        yield Check(self.name, "change in log perplexity", abs(shift.mean()), abs(noise.mean()), limit)

        differences: dict[str, Callable[[Answers, Answers], np.ndarray]] = {
            "share of top choices that differ": other_choices,
            "share of greedy answers that differ": other_continuations,
        }
        for measure, differ in differences.items():
            noise = differ(stock, baseline)
            check = self._mean(measure, differ(ours, baseline), noise, least_error=1 / len(noise))
            yield check.telling(check.limit < 1)
        if self.workload.passkeys:
            lost = self._lost_keys(stock)
            limit = NOISE_RATIO * lost + STANDARD_ERRORS * math.sqrt(lost)
            yield Check(self.name, "passkeys lost", self._lost_keys(ours), lost, limit).telling(
                sum(self._clear) > limit
            )

    def within_budget(self, budget: float) -> Iterator[Check]:
        for measure, part in ("prefill", "prefill"), ("decode", "cached"):
            loss = logprobs(getattr(self.baseline, part)) - logprobs(getattr(self.ours, part))
            yield Check(self.name, f"rise in perplexity in {measure}", np.expm1(loss.mean()), None, budget)
        if self.workload.passkeys:
            yield Check(self.name, "passkeys lost", self._lost_keys(self.ours), None, 0).telling(any(self._clear))

    def consistent(self, unshared: Answers, noise: np.ndarray) -> Iterator[Check]:
        ours = self.ours
        for measure, other, tried in (
            ("gap between cold and cached prefix", ours.cold, ours.cache_hits),
            ("gap between sharing on and off", unshared.cached, ours.reads_spared),
        ):
            yield self._mean(measure, gaps(ours.cached, other), noise).telling(tried)

    def _mean(self, measure: str, own: np.ndarray, noise: np.ndarray, least_error: float = 0) -> Check:
        limit = NOISE_RATIO * noise.mean() + STANDARD_ERRORS * max(_standard_error(noise), least_error)
        return Check(self.name, measure, own.mean(), noise.mean(), limit)

    def _worst_passage(self, answers: Answers) -> float:
        """A fault in one request among many would hardly move the mean."""
        parts = ("prefill", "cold", "cached", "passkeys")
        ours, theirs = ([s for part in parts for s in getattr(each, part)] for each in (answers, self.baseline))
        return np.max([gaps([one], [other]).mean() for one, other in zip(ours, theirs, strict=True)])

    @property
    def _clear(self) -> list[bool]:
        return [bool(scores.logprobs.sum() >= CLEARLY_FOUND) for scores in self.baseline.passkeys]

    def _lost_keys(self, answers: Answers) -> int:
        outcomes = zip(self._clear, found(self.workload.passkeys, answers), strict=True)
        return sum(clear and not hit for clear, hit in outcomes)


def _standard_error(samples: np.ndarray) -> float:
    return samples.std() / math.sqrt(len(samples))
