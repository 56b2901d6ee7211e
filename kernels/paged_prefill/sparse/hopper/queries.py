"""A warpgroup gathers its own query rows: with cp.async, since they need not be neighbours."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from paged_prefill.core.views import HeadsView, locate_heads
from paged_prefill.hopper.registers import ROWS


@gluon.constexpr_function
def _query_layout(head_size: int) -> gl.DistributedLinearLayout:
    """A warp copies the 16 rows that it multiplies, a whole line of four of them at a time."""
    registers = [[0, 1], [0, 2], [0, 4], [4, 0], [8, 0]] + [[0, 64]] * (head_size > 64)
    lanes = [[0, 8], [0, 16], [0, 32], [1, 0], [2, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, head_size])


@gluon.jit
def copied_rows(S: gl.constexpr) -> gl.tensor:
    """A warpgroup's row numbers, laid out for `start_query`."""
    return gl.arange(0, ROWS, gl.SliceLayout(1, _query_layout(S.head_size)))


@gluon.jit
def start_query(
    buffer: gl.shared_memory_descriptor, queries: HeadsView, tokens: gl.tensor, heads: gl.tensor, exists: gl.tensor,
    S: gl.constexpr,
) -> None:  # fmt: skip
    channels = gl.arange(0, S.head_size, gl.SliceLayout(0, _query_layout(S.head_size)))[None, :]
    async_copy.async_load(buffer, locate_heads(queries, tokens, heads)[:, None] + channels, exists[:, None])
    async_copy.commit_group()


@gluon.jit
def await_query() -> None:
    async_copy.wait_group(0)
    gl.barrier()
