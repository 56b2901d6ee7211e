"""Which key each column of a tile of scores stands for, and whether a row sees it."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from paged_prefill.core.patterns import WORD, low_bits, pattern_word
from paged_prefill.core.visibility import KeyTile, visible_keys
from paged_prefill.hopper.registers import ROWS, accumulator_layout, lane_sums, rows_like, to_columns
from paged_prefill.plan.tables import Rows

NO_SHIFT = gl.constexpr(None)


class Shift(NamedTuple):
    """TMA leaves the keys of a run that ends early some columns further on. `descriptors` says why."""

    first_column: gl.tensor
    columns: gl.tensor


@gluon.jit
def shift_of(tile: KeyTile, T: gl.constexpr) -> Shift:
    live = gl.minimum(gl.maximum(tile.live_end - tile.first_key, 0), T.keys)
    return Shift(live & -T.run, -live & (T.run - 1))


@gluon.jit
def _column_parts(COLUMNS: gl.constexpr) -> gl.tuple:
    """Column numbers as a sum: a constant for each register, and one value for the whole lane.

    Arithmetic on the parts takes immediate operands, where the whole numbers would each hold a register.
    """
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, accumulator_layout(COLUMNS)))[None, :]
    return columns & ~6, columns & 6


@gluon.jit
def column_keys(first_key: gl.tensor, shift: Shift, T: gl.constexpr) -> gl.tuple:
    """Two numbers that add up to each column's key."""
    fixed, of_lane = _column_parts(T.keys)
    origin = first_key + of_lane
    if shift is not None:
        origin -= gl.where(fixed & -T.run >= shift.first_column, shift.columns, 0)
    return fixed, origin


@gluon.jit
def _bits_before(column: gl.tensor, of_lane: gl.tensor) -> gl.tensor:
    """A bit for each of the lane's columns that is below `column`. They come in pairs, eight columns apart."""
    past = gl.maximum(column - of_lane, 0)
    return low_bits(2 * (past >> 3) + gl.minimum(past & 7, 2))


@gluon.jit
def _pattern_bits(rows: Rows, tile: KeyTile, T: gl.constexpr) -> gl.tensor:
    blank = gl.zeros([ROWS, T.keys], gl.int32, accumulator_layout(T.keys))
    seen = lane_sums(blank)
    LAYOUT: gl.constexpr = seen.type.layout
    first_keys = tile.first_key + 2 * gl.arange(0, 4, gl.SliceLayout(0, LAYOUT))[None, :]
    patterns, ends = rows_like(rows.pattern, LAYOUT), rows_like(rows.visible_end, LAYOUT)
    for word in gl.static_range(T.keys // WORD):
        pairs = pattern_word(patterns, first_keys + word * WORD, ends, T) & 0x03030303
        # The product brings the four pairs together in its top byte.
        seen |= (pairs * 0x01041040 >> 24 & 0xFF) << 8 * word
    return to_columns(seen, blank)


@gluon.jit
def seen_columns(rows: Rows, tile: KeyTile, shift: Shift, T: gl.constexpr) -> gl.tensor:
    """For each row and lane, a bit for each column that it sees. One instruction makes seven bits into predicates."""
    _, of_lane = _column_parts(T.keys)
    start, end = visible_keys(rows, tile, T)
    start, end = start - tile.first_key, end - tile.first_key
    moved = 0
    if shift is not None:
        moved = _bits_before(gl.maximum(end, shift.first_column) + shift.columns, of_lane)
        lowest = gl.maximum(start, shift.first_column) if T.windowed else shift.first_column
        moved &= ~_bits_before(lowest + shift.columns, of_lane)
        end = gl.minimum(end, shift.first_column)
    seen = _bits_before(end, of_lane)
    if T.windowed:
        seen &= ~_bits_before(start, of_lane)
    if T.pattern is not None:
        seen &= _pattern_bits(rows, tile, T)
    return seen | moved


@gluon.jit
def hide_columns(scores: gl.tensor, seen: gl.tensor) -> gl.tensor:
    fixed, _ = _column_parts(scores.shape[1])
    ASSEMBLY: gl.constexpr = (
        "{ .reg .pred p; .reg .b32 b; and.b32 b, $2, $3; setp.ne.b32 p, b, 0; selp.f32 $0, $1, 0fFF800000, p; }"
    )
    bits = 1 << (fixed >> 2 | fixed & 1)
    return gl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r", [scores, seen, bits], gl.float32, is_pure=True, pack=1)
