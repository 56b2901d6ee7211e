"""Which keys a query sees, apart from what changes with each step."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from paged_prefill.geometry import LONGEST_CONTEXT


@dataclass(frozen=True)
class Shard:
    """The cache holds only the keys `k` with `k // interleave % ranks == rank`, packed in order."""

    rank: int
    ranks: int
    interleave: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.ranks or self.interleave < 1:
            raise ValueError(f"a shard needs 0 <= rank < ranks and interleave >= 1, not {self}")

    def longest_within(self, room: int) -> int:
        """The longest request of whose keys this shard holds at most `room`."""
        rounds, rest = divmod(room, self.interleave)
        return (rounds * self.ranks + self.rank) * self.interleave + rest


class BitPattern(NamedTuple):
    """A matrix for each request: its row i may see key j if bit `i * its length + j` is set, lowest bit first."""

    bits: torch.Tensor
    """uint8, with an address and a length that are multiples of 4. `run` reads it too."""
    starts: torch.Tensor
    """int64 [requests]: the byte at which each matrix begins."""


class ItemPattern(NamedTuple):
    """After a prefix come items that do not see each other: a query at q misses the keys after it to `q - place`."""

    prefix_lens: torch.Tensor
    """int32 [requests]"""
    places: torch.Tensor
    """int32 [requests, n], for the positions after the prefix: 1, 2, ... within an item, and 0 for a delimiter."""


PATTERNS = {None: type(None), "bits": BitPattern, "items": ItemPattern}


@dataclass(frozen=True)
class Mask:
    """The rules for a query at position `q` and a key at position `k`. Causality is an argument of `plan`."""

    window: int | None = None
    """`q - k < window`, and in a request that is not causal also `k - q < window`."""
    spans: bool = False
    """`plan` takes `spans`, whose tokens see each other whatever causality and the window say."""
    window_limits_spans: bool = False
    """`q - k < window` holds within a span too."""
    open_prefix: bool = False
    """`plan` takes `prefix_lens`. Keys in that prefix never leave the window."""
    shard: Shard | None = None
    window_ahead: bool = True
    """If false, `k - q < window` is dropped, and a request that is not causal sees all later keys."""
    pattern: str | None = None
    """With "bits" or "items", `plan` takes such a pattern, which hides more keys. Prefixes are then not shared."""

    def __post_init__(self) -> None:
        if self.window is not None and not 1 <= self.window <= LONGEST_CONTEXT:
            raise ValueError(f"mask.window must be None or between 1 and {LONGEST_CONTEXT}, not {self.window}")
        if self.window_limits_spans and not (self.spans and self.window):
            raise ValueError("mask.window_limits_spans needs mask.spans and mask.window")
        if not self.window_ahead and not self.window:
            raise ValueError("mask.window_ahead can be turned off only with a mask.window")
        if self.open_prefix and (self.spans or not self.window):
            raise ValueError("mask.open_prefix needs mask.window, and cannot be combined with mask.spans")
        if self.pattern not in PATTERNS:
            raise ValueError(f"mask.pattern must be one of {tuple(PATTERNS)}, not {self.pattern!r}")
        if self.pattern and (self.spans or self.open_prefix or self.shard):
            raise ValueError("mask.pattern cannot be combined with mask.spans, mask.open_prefix or mask.shard")


NO_RULES = Mask()
