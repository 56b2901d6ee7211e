"""Applies RoPE to queries and keys where they lie in shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from paged_prefill.core.jobs import Job
from paged_prefill.core.rotary import origin_of, rotate, rotation
from paged_prefill.core.visibility import key_tile
from paged_prefill.hopper.buffers import SLAB
from paged_prefill.hopper.columns import shift_of
from paged_prefill.hopper.dispatch import receive
from paged_prefill.hopper.ring import Ring
from paged_prefill.hopper.scalars import hidden_zero
from paged_prefill.plan.tables import Work
from paged_prefill.scoring import ROTATION_STRIDE

ROTATING_WARPS = gl.constexpr(4)
STRIDE = gl.constexpr(ROTATION_STRIDE)


@gluon.constexpr_function
def _layout(channels: int, warps: int) -> gl.DistributedLinearLayout:
    """Four lanes a row. Half a warp takes every other row, which the swizzle keeps in different banks."""
    bases = [[0, 1 << bit] for bit in range(channels.bit_length() - 1)]
    own = len(bases) - 2 - (warps.bit_length() - 1)
    lanes = [*bases[own : own + 2], [2, 0], [4, 0], [1, 0]]
    return gl.DistributedLinearLayout(bases[:own], lanes, bases[own + 2 :], [], [STRIDE.value, channels])


@gluon.jit
def _halves(
    ring: Ring, turn: gl.tensor, block: gl.tensor, slab: gl.tensor, ROWS: gl.constexpr, FIRST: gl.constexpr,
    CHANNELS: gl.constexpr, T: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Some channels of a slab in the head's first half, and their partners."""
    HALF: gl.constexpr = T.head_size // 2
    LAST: gl.constexpr = len(ring.parts) - 1
    first = ring.block(turn, 0, block, slab, ROWS, SLAB).slice(FIRST, CHANNELS, 1)
    second = ring.block(turn, LAST, block, slab + (0 if LAST else HALF // SLAB), ROWS, SLAB)
    return first, second.slice(FIRST + HALF % SLAB, CHANNELS, 1)


@gluon.jit
def _as_float32(values: gl.tensor) -> gl.tensor:
    if values.dtype.is_bf16():  # The compiler would spend two instructions on the upper half.
        ASSEMBLY: gl.constexpr = "{ .reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, 0xFFFF0000; }"
        values = gl.inline_asm_elementwise(ASSEMBLY, "=r,=r,r", [values], gl.float32, is_pure=True, pack=2)
    return values.to(gl.float32)


@gluon.jit
def _next_rotation(earlier: gl.tuple, last: gl.tuple, doubled_cos: gl.tensor) -> gl.tuple:
    """Chebyshev's recurrence. Taking every sine afresh would cost as much as the softmax."""
    return doubled_cos * last[0] - earlier[0], doubled_cos * last[1] - earlier[1]


@gluon.jit
def _turn(halves: gl.tuple, by: gl.tuple) -> None:
    LAYOUT: gl.constexpr = by[0].type.layout
    rotated = rotate(_as_float32(halves[0].load(LAYOUT)), _as_float32(halves[1].load(LAYOUT)), by)
    for half in gl.static_range(2):
        halves[half].store(rotated[half].to(halves[half].dtype))


@gluon.jit
def rotate_queries(
    ring: Ring, turn: gl.tensor, positions: gl.tensor, origin: gl.tensor, turns: gl.tensor, T: gl.constexpr
) -> None:
    """`positions` points to those of the buffer's rows."""
    ROWS: gl.constexpr = ring.parts[0].shape[1]
    CHANNELS: gl.constexpr = min(T.head_size // 2, SLAB)
    # A lane takes several heads of one token, which share their sines.
    HEADS: gl.constexpr = min(T.group & -T.group, CHANNELS // 8)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, HEADS, 4], [128 // CHANNELS, 1, CHANNELS // 4], [4, 1, 1], [2, 1, 0])
    PLANE: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    tokens = gl.load(positions + HEADS * gl.arange(0, ROWS // HEADS, gl.SliceLayout(1, PLANE)))[:, None] - origin
    every_head = gl.zeros([ROWS // HEADS, HEADS, CHANNELS], gl.float32, LAYOUT)
    for slab in range(T.head_size // 2 // CHANNELS + hidden_zero(turn)):
        pairs = gl.load(turns + slab * SLAB + gl.arange(0, CHANNELS, gl.SliceLayout(0, PLANE)))
        shared = rotation(tokens, pairs[None, :])
        by: gl.tuple = ()
        for part in gl.static_range(2):
            by += (gl.reshape(gl.broadcast(shared[part][:, None, :], every_head)[0], [ROWS, CHANNELS]),)
        ring.wait(turn)
        _turn(_halves(ring, turn, 0, slab, ROWS, 0, CHANNELS, T), by)


@gluon.jit
def rotate_tile(
    ring: Ring, turn: gl.tensor, job: Job, step: gl.tensor, turns: gl.tensor, work: Work, FIRST_WARP: gl.constexpr,
    M: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    """Rotate these warps' share of the channels."""
    SHARE: gl.constexpr = min(T.head_size // 2, SLAB) // ROTATING_WARPS
    FIRST: gl.constexpr = FIRST_WARP * SHARE
    CHANNELS: gl.constexpr = SHARE * gl.num_warps()
    LAYOUT: gl.constexpr = _layout(CHANNELS, gl.num_warps())
    SLABS: gl.constexpr = (T.head_size // 2 + SLAB - 1) // SLAB
    rows = gl.arange(0, STRIDE, gl.SliceLayout(1, LAYOUT))[:, None]
    channels = FIRST + gl.arange(0, CHANNELS, gl.SliceLayout(0, LAYOUT))[None, :]
    tile = key_tile(job, step, work.key_tiles, T)
    unmoved, moved_by = shift_of(tile, T)
    if M.gathers_edges:
        unmoved, moved_by = unmoved + gl.where(moved_by > 0, T.run, 0), 0
    # The keys that TMA moved are a stretch of their own. The rows past them hold zeros, and are left alone.
    for stretch in range(SLABS * (1 + (moved_by > 0)) + hidden_zero(turn)):
        slab, moved = stretch % SLABS, stretch >= SLABS
        first_row, end_row = gl.where(moved, unmoved, 0), unmoved + gl.where(moved, T.run, 0)
        pairs = turns + slab * SLAB + channels
        cos, sin = gl.load(pairs + T.head_size // 2), gl.load(pairs + T.head_size)
        stride = cos.to(gl.float32, bitcast=True), sin.to(gl.float32, bitcast=True)
        positions = tile.first_key - origin_of(job, work, T) + first_row - gl.where(moved, moved_by, 0) + rows
        even = rotation(positions, gl.load(pairs))
        odd, doubled = rotate(even[0], even[1], stride), 2 * stride[0]
        for block in range(first_row // STRIDE, (end_row + STRIDE - 1) // STRIDE + hidden_zero(turn), 2):
            _turn(_halves(ring, turn, block, slab, STRIDE, FIRST, CHANNELS, T), even)
            _turn(_halves(ring, turn, block + 1, slab, STRIDE, FIRST, CHANNELS, T), odd)
            even = _next_rotation(even, odd, doubled)
            odd = _next_rotation(odd, even, doubled)


@gluon.jit
def rotate_keys(
    arrived: Ring, ring: Ring, jobs: Ring, turns: gl.tensor, work: Work, WARP: gl.constexpr, M: gl.constexpr,
    T: gl.constexpr,
) -> None:  # fmt: skip
    """The role of one warp. Together they would meet at a barrier between each load and each store."""
    job_turn, turn = 0, 0
    job = receive(jobs, job_turn, T)
    while job.rows > 0:
        for step in range(job.steps - 1, -1, -1):
            arrived.wait(turn)
            rotate_tile(ring, turn, job, step, turns, work, WARP, M, T)
            fence_async_shared()
            mbarrier.arrive(ring.filled.index(ring.stage(turn)))
            turn += 1
        job_turn += 1
        job = receive(jobs, job_turn, T)
