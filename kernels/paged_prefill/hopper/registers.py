"""How a warpgroup's tiles lie in its registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from paged_prefill import tiling

ROWS = gl.constexpr(tiling.WARPGROUP_ROWS)
WARPGROUPS = gl.constexpr(tiling.WARPGROUPS)


@gluon.constexpr_function
def accumulator_layout(columns: int, operand_bits: int = 16) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // operand_bits])


@gluon.constexpr_function
def sector_layout(columns: int) -> gl.DistributedLinearLayout:
    """One shuffle away from the accumulator's: four lanes hold 16 neighbouring columns, a whole memory sector."""
    beyond_sector = [[0, 1 << bit] for bit in range(4, columns.bit_length() - 1)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0], *beyond_sector], lanes, [[16, 0], [32, 0]], [], [64, columns]
    )


@gluon.jit
def as_rows_of(per_row: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Laid out like the result of reducing each row of a tile of `LAYOUT`."""
    return gl.convert_layout(per_row, gl.SliceLayout(1, LAYOUT), assert_trivial=True)


@gluon.jit
def rows_like(per_row: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """A column that broadcasts against tiles of `LAYOUT`. It moves no data."""
    return as_rows_of(per_row, LAYOUT)[:, None]


@gluon.jit
def scale_rows(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return tile * rows_like(factors, tile.type.layout)


@gluon.jit
def lane_sums(tile: gl.tensor) -> gl.tensor:
    """`[rows, 4]`: what each of the four lanes that hold a row can add up without talking to the others."""
    return gl.sum(gl.sum(gl.reshape(tile, [ROWS, tile.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def lane_peaks(tile: gl.tensor) -> gl.tensor:
    return gl.max(gl.max(gl.reshape(tile, [ROWS, tile.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def to_columns(per_lane: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """Gives each element of `tile` the value that its lane has in `per_lane`, which is shaped like `lane_sums`."""
    spread, _ = gl.broadcast(per_lane[:, :, None][:, None, :, :], gl.reshape(tile, [ROWS, tile.shape[1] // 8, 4, 2]))
    return gl.convert_layout(gl.reshape(spread, tile.shape), tile.type.layout, assert_trivial=True)


@gluon.jit
def pack_pairs(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Narrow neighbouring weights into the first of two int32s, leaving the second unused.

    Carried round a loop as 16-bit values, they would be unpacked and packed again at every step.
    """
    PAIR: gl.constexpr = "bf16x2" if gl.bfloat16 == DTYPE else "f16x2"
    ASSEMBLY: gl.constexpr = "cvt.rn." + PAIR + ".f32 $0, $3, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(ASSEMBLY, "=r,=r,r,r", [weights], gl.int32, is_pure=True, pack=2)


@gluon.jit
def as_operand(packed: gl.tensor, sums: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """What `pack_pairs` made, as the left side of a product that adds to `sums`."""
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [packed], DTYPE.value, is_pure=True, pack=2)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, sums.type.layout, 2), assert_trivial=True)
