"""The figures of an evaluation, as the content of a `--json` file and as tables."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ..tables import cell, markdown
from .verdict import Check, found, gaps, logprobs, other_choices, other_continuations
from .workload import Answers, Workload

LEGEND = """\
A gap is the mean absolute difference in log-probability on the same tokens. Gaps and agreement are with the first
engine, and 'noise' is the same figure for a stock engine. The timed prefill is that of the longest passages."""


@dataclass(frozen=True)
class Figures:
    """One engine's. None stands for what it did not run."""

    engine: str
    description: str
    perplexity: float | None
    prefill_gap: float | None
    decode_gap: float
    same_top_choice: float | None
    same_greedy_answer: float | None
    passkeys_found: dict[int, int]
    """By length."""
    cache_hits: float | None
    reads_spared: float | None
    tiles_skipped: float | None
    prefill_tokens_per_s: float | None
    tiles_skipped_when_timed: float | None

    @classmethod
    def of(cls, engine: str, answers: Answers, baseline: Answers, workload: Workload) -> Self:
        whole, by_length = bool(answers.prefill), dict[int, int]()
        for passage, hit in zip(workload.passkeys, found(workload.passkeys, answers) if whole else (), strict=whole):
            by_length[len(passage.tokens)] = by_length.get(len(passage.tokens), 0) + hit
        return cls(
            engine,
            answers.description,
            np.exp(-logprobs(answers.prefill).mean()) if whole else None,
            gaps(answers.prefill, baseline.prefill).mean() if whole else None,
            gaps(answers.cached, baseline.cached).mean(),
            1 - other_choices(answers, baseline).mean() if whole else None,
            1 - other_continuations(answers, baseline).mean() if whole else None,
            by_length,
            answers.cache_hits,
            answers.reads_spared,
            answers.tiles_skipped,
            answers.prefill_tokens_per_s,
            answers.tiles_skipped_when_timed,
        )


@dataclass(frozen=True)
class Sample:
    """How much the figures rest on."""

    texts: int
    shortened_texts: int
    prefill_tokens: int
    decode_tokens: int
    passkeys: dict[int, int]

    @classmethod
    def of(cls, workload: Workload) -> Self:
        return cls(
            len(workload.texts),
            workload.shortened,
            sum(len(text.tail) for text in workload.texts),
            sum(len(passage.tail) for batch in workload.endings for passage in batch),
            dict(Counter(len(passage.tokens) for passage in workload.passkeys)),
        )

    def __str__(self) -> str:
        shortened = f" ({self.shortened_texts} cut to fit the context)" if self.shortened_texts else ""
        return (
            f"{self.texts} texts{shortened}, {self.prefill_tokens} tokens scored in prefill and {self.decode_tokens} "
            f"in decode steps, {sum(self.passkeys.values())} passkeys"
        )


@dataclass
class Report:
    model: str
    device: str = ""
    sample: Sample | None = None
    engines: list[Figures] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    passed: bool | None = None

    def tables(self) -> str:
        return "\n\n".join([self._agreement(), self._behaviour(), self._checks(), LEGEND])

    def conclusion(self) -> str:
        if failed := [check for check in self.checks if check.verdict == "FAIL"]:
            engines = "; ".join(dict.fromkeys(check.engine for check in failed))
            return f"FAIL: {len(failed)} of {len(self.checks)} checks, in {engines}"
        passed = sum(check.verdict == "pass" for check in self.checks)
        rest = f". The other {len(self.checks) - passed} need more or longer prompts, or a stronger model"
        return f"PASS: {passed} checks{rest * (passed < len(self.checks))}"

    def _agreement(self) -> str:
        columns = {
            "perplexity": ("perplexity", ".4f"),
            "prefill gap": ("prefill_gap", ".4f"),
            "decode gap": ("decode_gap", ".4f"),
            "same top choice": ("same_top_choice", ".2%"),
            "same greedy answer": ("same_greedy_answer", ".0%"),
        }
        return markdown(["engine", *columns], [[row.engine, *_cells(row, columns)] for row in self.engines])

    def _behaviour(self) -> str:
        columns = {
            "cache hits": ("cache_hits", ".0%"),
            "reads spared": ("reads_spared", ".0%"),
            "tiles skipped": ("tiles_skipped", ".1%"),
            "timed tokens/s": ("prefill_tokens_per_s", ".0f"),
            "skipped then": ("tiles_skipped_when_timed", ".1%"),
        }
        columns = {
            name: c for name, c in columns.items() if any(getattr(row, c[0]) is not None for row in self.engines)
        }
        asked = self.sample.passkeys if self.sample else {}
        rows = [
            [
                row.engine,
                *(f"{row.passkeys_found[at]}/{asked[at]}" if row.passkeys_found else "" for at in asked),
                *_cells(row, columns),
            ]
            for row in self.engines
        ]
        return markdown(["engine", *(f"keys at {length}" for length in asked), *columns], rows)

    def _checks(self) -> str:
        rows = [
            [f"{c.engine}: {c.measure}", *(cell(x, ".3g") for x in (c.value, c.noise, c.limit)), c.verdict]
            for c in self.checks
        ]
        return markdown(["check", "measured", "noise", "limit", "verdict"], rows)


def _cells(row: Figures, columns: dict[str, tuple[str, str]]) -> list[str]:
    return [cell(getattr(row, name), spec) for name, spec in columns.values()]
