"""A warpgroup's two products with a block, and the baton that keeps the warpgroups out of step.

Left alone they multiply at the same time and then weigh at the same time, so the tensor cores idle half of it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma

from paged_prefill.hopper.registers import ROWS, accumulator_layout
from paged_prefill.hopper.ring import Ring
from paged_prefill.sparse.picks import BLOCK

SCORES = gl.constexpr(accumulator_layout(BLOCK.value))
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))


@gluon.jit
def make_baton(WARPGROUPS: gl.constexpr) -> gl.shared_memory_descriptor:
    baton = mbarrier.allocate_mbarrier(WARPGROUPS)
    for warpgroup in gl.static_range(WARPGROUPS):
        mbarrier.init(baton.index(warpgroup), 1)
    return baton


@gluon.jit
def take_baton(baton: gl.shared_memory_descriptor, lap: gl.tensor, WARPGROUP: gl.constexpr) -> None:
    mbarrier.wait(baton.index(WARPGROUP), (lap + (WARPGROUP == 0)) & 1)


@gluon.jit
def pass_baton(baton: gl.shared_memory_descriptor, WARPGROUP: gl.constexpr) -> None:
    mbarrier.arrive(baton.index((WARPGROUP + 1) % baton.shape[0]))


@gluon.jit
def start_scores(query: gl.base_value, ring: Ring, turn: gl.tensor) -> gl.base_value:
    ring.wait(turn)
    blank = gl.zeros([ROWS, BLOCK], gl.float32, SCORES)
    return warpgroup_mma(query, ring.buffer(turn).permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def hide_keys(scores: gl.tensor, seen: gl.tensor) -> gl.tensor:
    """Leave each row its first `seen` keys. A lane's share of the column moves across, so the rest is a constant."""
    columns = gl.arange(0, BLOCK, gl.SliceLayout(0, SCORES))[None, :]
    return gl.where(columns & ~6 < seen[:, None] - (columns & 6), scores, -float("inf"))


@gluon.jit
def start_sums(weights: gl.tensor, sums: gl.tensor, ring: Ring, turn: gl.tensor, ADDS: gl.constexpr) -> gl.tuple:
    """Returns the sums and the operand, both to be waited for."""
    operand = gl.convert_layout(
        weights.to(ring.parts[0].dtype), gl.DotOperandLayout(0, sums.type.layout, 2), assert_trivial=True
    )
    ring.wait(turn)
    return warpgroup_mma(operand, ring.buffer(turn), sums, use_acc=ADDS, is_async=True), operand
