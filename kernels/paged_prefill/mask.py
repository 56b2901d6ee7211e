"""Which keys a query sees, apart from what changes with each step."""

from dataclasses import dataclass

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

    def __post_init__(self) -> None:
        if self.window is not None and not 1 <= self.window <= LONGEST_CONTEXT:
            raise ValueError(f"mask.window must be None or between 1 and {LONGEST_CONTEXT}, not {self.window}")
        if self.window_limits_spans and not (self.spans and self.window):
            raise ValueError("mask.window_limits_spans needs mask.spans and mask.window")
        if not self.window_ahead and not self.window:
            raise ValueError("mask.window_ahead can be turned off only with a mask.window")
        if self.open_prefix and (self.spans or not self.window):
            raise ValueError("mask.open_prefix needs mask.window, and cannot be combined with mask.spans")


NO_RULES = Mask()
