"""Masks that leave a row more than one range of keys.

The plan gives each row a 64-bit *pattern*: the address, in bits, of its row of the caller's matrix, or the start and
the end of a hole in its range. It also lists, for each row tile, the key tiles in which any row sees a key.
"""

import triton
import triton.language as tl

WORD = tl.constexpr(32)
CLEAR_BITS = tl.constexpr(12)
"""An entry of the list is a key tile's number, above a count of the entries up to this one that need no mask."""
MOST_CLEAR = tl.constexpr((1 << CLEAR_BITS.value) - 1)


@triton.jit
def low_bits(count: tl.tensor) -> tl.tensor:
    return tl.where(count < WORD, (1 << tl.maximum(count, 0)) - 1, -1)


@triton.jit
def pattern_word(patterns: tl.tensor, keys: tl.tensor, ends: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Bit n says whether the pattern lets its row see key `keys + n`. Those from `ends` on may say anything."""
    if T.pattern == "bits":
        bits = patterns + keys
        words, skipped = (bits >> 5 << 2).to(tl.pointer_type(tl.uint32)), bits.to(tl.int32) & (WORD - 1)
        low, high = tl.load(words, keys < ends, 0), tl.load(words + 1, keys + WORD - skipped < ends, 0)
        word = ((high.to(tl.uint64) << WORD | low) >> skipped.to(tl.uint64)).to(tl.int32)
    else:
        word = low_bits((patterns >> WORD).to(tl.int32) - keys) | ~low_bits(patterns.to(tl.int32) - keys)
    return word
