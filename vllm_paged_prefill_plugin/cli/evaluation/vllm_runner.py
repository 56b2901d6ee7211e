"""Takes the workload through vLLM's engine. Each method fills in its part of the answers."""

import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from vllm import LLM, RequestOutput, SamplingParams, TokensPrompt

from ..engines import builders_of, describe_layer_groups, prepare_greedy_engine
from .workload import BATCH_TOKENS, Answers, Passage, Scores, Workload

TIMED_ROUNDS = 5
SPARE_MEMORY = 0.1


class VllmRunner:
    def __init__(self, arguments: dict[str, Any], environment: dict[str, str], workload: Workload) -> None:
        os.environ.update(environment)
        prepare_greedy_engine()
        self._free_at_first = _free_memory()
        self._llm, self._workload = LLM(**arguments), workload
        self._answers = Answers()

    def start(self) -> None:
        self._answers.description = "\n".join(self._llm.collective_rpc(describe_layer_groups)[0])

    def prefill(self) -> None:
        texts = self._workload.texts
        results = self._generate([text.tokens for text in texts], _sampling(1, prompt_logprobs=1))
        self._answers.prefill = [
            _scores(result.prompt_logprobs, len(text.tail)) for text, result in zip(texts, results, strict=True)
        ]

    def decode(self) -> None:
        """Each batch twice: computing every prompt afresh, and then finding it in the prefix cache."""
        answers, hits, tokens, reads = self._answers, 0, 0, np.zeros(2)
        for batch in self._workload.endings:
            answers.cold += self._replay(batch, read_cache=False)[0]
            reads -= self._tally("reads")
            scores, found = self._replay(batch, read_cache=True)
            reads += self._tally("reads")
            answers.cached += scores
            hits, tokens = hits + found, tokens + sum(passage.start for passage in batch)
        answers.cache_hits, answers.reads_spared = hits / tokens, _share(reads)

    def greedy(self) -> None:
        results = self._generate(self._workload.openings, _sampling(self._workload.new_tokens))
        self._answers.greedy = [list(result.outputs[0].token_ids) for result in results]

    def passkeys(self) -> None:
        self._answers.passkeys = self._replay(self._workload.passkeys, read_cache=False)[0]
        self._answers.tiles_skipped = _share(self._tally("tiles"))  # Over every pass, since this is the last.

    def speed(self) -> None:
        """The best of a few prefills of the longest passages. No other engine may be working."""
        passages = self._workload.passkeys or self._workload.texts
        prompts = sorted((passage.tokens[:-1] for passage in passages), key=len, reverse=True)
        prompts = prompts[: max(1, BATCH_TOKENS // len(prompts[0]))]
        seconds, tiles = [], -self._tally("tiles")
        for _ in range(TIMED_ROUNDS):
            began = time.perf_counter()
            self._generate(prompts, _sampling(1, skip_reading_prefix_cache=True))
            seconds.append(time.perf_counter() - began)
        self._answers.prefill_tokens_per_s = sum(map(len, prompts)) / min(seconds)
        self._answers.tiles_skipped_when_timed = _share(tiles + self._tally("tiles"))

    def answers(self) -> Answers:
        return self._answers

    def copies_that_fit(self) -> int:
        """How many engines like this one the GPU has room for."""
        return int((1 - SPARE_MEMORY) * self._free_at_first / max(1, self._free_at_first - _free_memory()))

    def close(self) -> None:
        """The engine ends with its process."""

    def _replay(self, passages: Sequence[Passage], read_cache: bool) -> tuple[list[Scores], int]:
        """Feeds each tail through decode steps. Also returns how many tokens the prefix cache supplied."""
        sampling = [
            _sampling(len(p.tail), logprobs=1, trace_decode_token_ids=p.tail, skip_reading_prefix_cache=not read_cache)
            for p in passages
        ]
        results = self._generate([passage.head for passage in passages], sampling)
        scores = [_scores(result.outputs[0].logprobs, len(p.tail)) for p, result in zip(passages, results, strict=True)]
        return scores, sum(result.num_cached_tokens or 0 for result in results)

    def _generate(self, prompts: Sequence[list[int]], sampling: Any) -> list[RequestOutput]:
        requests = [TokensPrompt(prompt_token_ids=prompt) for prompt in prompts]
        return self._llm.generate(requests, sampling, use_tqdm=False)

    def _tally(self, name: str) -> np.ndarray:
        return np.array(self._llm.collective_rpc(_tallies)[0][name])


def _sampling(new_tokens: int, **options: Any) -> SamplingParams:
    return SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, flat_logprobs=True, **options
    )


def _scores(logprobs: Any, count: int) -> Scores:
    """The last positions of vLLM's flat table, which has two entries for each: the token, and the likeliest one."""
    return Scores(np.array(logprobs.logprobs[-2 * count :])[::2], np.array(logprobs.token_ids[-2 * count :])[1::2])


def _share(tally: np.ndarray) -> float | None:
    whole, part = tally.tolist()
    return part / whole if whole else None


def _free_memory() -> int:
    return torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0


def _tallies(worker: Any) -> dict[str, list[int]]:
    builders = builders_of(worker)
    reads = [attention.reads for builder in builders for attention in builder.attentions.values()]
    tiles = [builder.tiles for builder in builders]
    return {
        name: torch.stack(parts).sum(0).tolist() if parts else [0, 0]
        for name, parts in {"reads": reads, "tiles": tiles}.items()
    }
