"""The tokens that every engine is given, and the answers that it gives back."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np

from .prompts import prose

BATCH_TOKENS = 32_768
"""The most tokens in a batch of several endings. The cache holds a batch, so that the second pass finds it there."""
BRANCHES = 4
SHORTEST_PASSKEY = 1024
PASSKEY_OPENING = "A pass key is hidden in this text. Find it and remember it.\n\n"
PASSKEY_NEEDLE = "\n\nThe pass key is {key}. Remember it. {key} is the pass key.\n\n"
PASSKEY_QUESTION = "\n\nWhat is the pass key? The pass key is"

Encode = Callable[..., list[int]]


@dataclass(frozen=True)
class Passage:
    """The tokens from `start` on are scored."""

    tokens: list[int]
    start: int

    @property
    def head(self) -> list[int]:
        return self.tokens[: self.start]

    @property
    def tail(self) -> list[int]:
        return self.tokens[self.start :]


@dataclass(frozen=True)
class Scores:
    """For each scored token of a passage: its log-probability, and the token that the model liked best there."""

    logprobs: np.ndarray
    choices: np.ndarray


@dataclass(frozen=True)
class Workload:
    texts: list[Passage]
    """Scored in prefill. A beginning that repeats an earlier text's counts only once."""
    endings: list[list[Passage]]
    """Batches whose tails are fed through decode steps. The last batch has one long prefix in common."""
    passkeys: list[Passage]
    """Each is as long as one of a few lengths, and its tail is the key."""
    new_tokens: int
    shortened: int
    """How many prompts were cut to fit the context."""

    @property
    def openings(self) -> list[list[int]]:
        """What the model continues greedily."""
        return [text.tokens[: _ending(text.tokens, self.new_tokens).start] for text in self.texts]


@dataclass
class Answers:
    """An engine's results, in the order of the workload. A share is None where it does not apply."""

    description: str = ""
    prefill: list[Scores] = field(default_factory=list)
    cold: list[Scores] = field(default_factory=list)
    cached: list[Scores] = field(default_factory=list)
    greedy: list[list[int]] = field(default_factory=list)
    passkeys: list[Scores] = field(default_factory=list)
    cache_hits: float | None = None
    reads_spared: float | None = None
    tiles_skipped: float | None = None
    prefill_tokens_per_s: float | None = None
    tiles_skipped_when_timed: float | None = None


def make_workload(prompts: Sequence[str], encode: Encode, context: int, new_tokens: int, depths: int) -> Workload:
    room = context - 1  # vLLM scores a prompt only if it can add a token.
    whole = [encode(prompt) for prompt in prompts]
    sequences = [tokens[:room] for tokens in whole]
    texts = []
    for index, tokens in enumerate(sequences):
        if (start := max([1, *(_in_common(tokens, other) for other in sequences[:index])])) < len(tokens):
            texts.append(Passage(tokens, start))
    if not texts:
        raise ValueError("every prompt is a single token, which leaves nothing to score")
    endings = [*_batches([_ending(text.tokens, new_tokens) for text in texts]), _branches(texts, room, new_tokens)]
    passkeys = list(_passkeys(encode, context, depths))
    return Workload(texts, endings, passkeys, new_tokens, sum(len(tokens) > room for tokens in whole))


def _in_common(one: list[int], other: list[int]) -> int:
    differing = (at for at, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differing, min(len(one), len(other)))


def _ending(tokens: list[int], new_tokens: int) -> Passage:
    return Passage(tokens, max(1, len(tokens) - new_tokens))


def _batches(passages: Sequence[Passage]) -> list[list[Passage]]:
    batches: list[list[Passage]] = []
    room = 0
    for passage in passages:
        if len(passage.tokens) > room:
            batches.append([])
            room = BATCH_TOKENS
        batches[-1].append(passage)
        room -= len(passage.tokens)
    return batches


def _branches(texts: Sequence[Passage], room: int, new_tokens: int) -> list[Passage]:
    """Requests that share a long prefix and then part, so that sharing is tried whatever the prompts are."""
    tokens = [token for text in texts for token in text.tail]
    own = min(new_tokens + 1, room // 2)
    stream = cycle(tokens)
    prefix = list(islice(stream, min(room, BATCH_TOKENS // (2 * BRANCHES)) - own))
    return [_ending(prefix + list(islice(stream, own)), new_tokens) for _ in range(BRANCHES)]


def _passkeys(encode: Encode, context: int, depths: int) -> Iterator[Passage]:
    """At lengths that double up to the context, keys that lie at evenly spaced depths in prose."""
    if not depths:
        return
    lengths = [context]
    while lengths[0] // 2 >= SHORTEST_PASSKEY:
        lengths.insert(0, lengths[0] // 2)
    plain = {"add_special_tokens": False}
    opening, question = encode(PASSKEY_OPENING), encode(PASSKEY_QUESTION, **plain)
    filler, keys = cycle(encode(prose(), **plain)), random.Random(0)
    for length in lengths:
        for depth in range(depths):
            key = keys.randrange(10**5, 10**6)
            needle = encode(PASSKEY_NEEDLE.format(key=key), **plain)
            answered = encode(f"{PASSKEY_QUESTION} {key}", **plain)
            if (room := length - len(opening) - len(needle) - len(answered)) < 0:
                raise ValueError(f"a passkey does not fit in {context} tokens: raise --context, or pass --passkeys 0")
            before = round(room * (depth + 0.5) / depths)
            tokens = [*opening, *islice(filler, before), *needle, *islice(filler, room - before), *answered]
            # The answer's first token is given, since a model may as well begin with a colon or a quote.
            yield Passage(tokens, length - len(answered) + _in_common(question, answered) + 1)
