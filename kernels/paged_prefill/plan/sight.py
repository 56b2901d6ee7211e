"""Turns the mask's rules into one range of keys for each row. The kernels know only those ranges."""

from typing import NamedTuple

import triton
import triton.language as tl

from paged_prefill.plan.tables import Requests

EVERYTHING = tl.constexpr(1 << 28)


class Sight(NamedTuple):
    """What decides which keys the rows of a request see."""

    first_position: tl.tensor
    length: tl.tensor
    ahead: tl.tensor
    prefix: tl.tensor
    two_way: tl.tensor
    """The first and last position of each stretch of tokens that see each other."""
    two_way_count: tl.tensor


@triton.jit
def load_sight(
    requests: Requests, request: tl.tensor, two_way: tl.tensor, two_way_count: tl.tensor, T: tl.constexpr
) -> Sight:
    first_position = tl.load(requests.first_position + request)
    return Sight(
        first_position,
        first_position + tl.load(requests.rows + request) // T.group,
        tl.load(requests.ahead + request),
        tl.load(requests.prefix + request),
        two_way + 2 * request * two_way_count,
        two_way_count,
    )


@triton.jit
def positions_ahead(causal: tl.tensor, M: tl.constexpr) -> tl.tensor:
    return tl.where(causal, 0, M.window - 1 if M.window is not None and M.window_ahead else EVERYTHING)


@triton.jit
def held(position: tl.tensor, M: tl.constexpr) -> tl.tensor:
    """How many of the keys before `position` the cache holds, which is also where the next one lies."""
    count = tl.maximum(position, 0)
    if M.shard is not None:
        ROUND: tl.constexpr = M.shard.ranks * M.shard.interleave
        in_last_round = tl.maximum(count % ROUND - M.shard.rank * M.shard.interleave, 0)
        count = count // ROUND * M.shard.interleave + tl.minimum(in_last_round, M.shard.interleave)
    return count


@triton.jit
def visible_range(sight: Sight, positions: tl.tensor, M: tl.constexpr) -> tl.tuple:
    """The start and end of the keys that each position sees, beside the open prefix. Neither ever decreases."""
    start = positions * 0 if M.window is None else positions - (M.window - 1)
    end = positions + 1 + sight.ahead
    if M.spans:
        for index in range(sight.two_way_count):
            first, last = tl.load(sight.two_way + 2 * index), tl.load(sight.two_way + 2 * index + 1)
            inside = (first <= positions) & (positions <= last) & (first < last)
            end = tl.where(inside, tl.maximum(end, tl.minimum(last, EVERYTHING) + 1), end)
            if not M.window_limits_spans:
                start = tl.where(inside, tl.minimum(start, first), start)
    if M.open_prefix:
        start = tl.maximum(start, sight.prefix)
    return held(start, M), held(tl.minimum(end, sight.length), M)


@triton.jit
def seen_by_all(first_position: tl.tensor, tokens: tl.tensor, prefix: tl.tensor, M: tl.constexpr) -> tl.tensor:
    """How many leading keys every row of a request is sure to see."""
    seen = first_position
    if M.window is not None:
        seen = tl.where((first_position + tokens <= M.window) & (not M.open_prefix), seen, tl.minimum(seen, prefix))
    return held(seen, M)
