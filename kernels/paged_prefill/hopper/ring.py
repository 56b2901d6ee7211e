"""A ring of shared-memory buffers between a writer and its readers. Both count their turns from zero."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


@gluon.aggregate
class Ring:
    parts: gl.tuple
    """A buffer comes in parts, each an array with the ring's stages on its first axis."""
    filled: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor

    @gluon.jit
    def stage(self, turn: gl.tensor) -> gl.tensor:
        return (gl.cast(turn, gl.uint32) % self.filled.shape[0]).to(gl.int32)

    @gluon.jit
    def lap(self, turn: gl.tensor) -> gl.tensor:
        return (gl.cast(turn, gl.uint32) // self.filled.shape[0] & 1).to(gl.int32)

    @gluon.jit
    def buffer(self, turn: gl.tensor, PART: gl.constexpr = 0) -> gl.shared_memory_descriptor:
        return self.parts[PART].index(self.stage(turn))

    @gluon.jit
    def block(
        self, turn: gl.tensor, PART: gl.constexpr, block: gl.tensor, slab: gl.tensor, ROWS: gl.constexpr,
        SLAB: gl.constexpr,
    ) -> gl.shared_memory_descriptor:  # fmt: skip
        """ROWS rows of a slab, which is as wide as the swizzle. Unlike a slice, it can be chosen in a loop."""
        STAGES: gl.constexpr = self.filled.shape[0]
        BLOCKS: gl.constexpr = self.parts[PART].shape[1] // ROWS
        SLABS: gl.constexpr = self.parts[PART].shape[2] // SLAB
        blocks = self.parts[PART]._reinterpret(shape=[STAGES * SLABS * BLOCKS, ROWS, SLAB])
        return blocks.index((self.stage(turn) * SLABS + slab) * BLOCKS + block)

    @gluon.jit
    def reserve(self, turn: gl.tensor, spare: gl.tensor = 0) -> gl.shared_memory_descriptor:
        """Wait until the buffer, and `spare` after it, are free. Returns the barrier that announces its contents."""
        mbarrier.wait(self.freed.index(self.stage(turn + spare)), self.lap(turn + spare) ^ 1)
        return self.filled.index(self.stage(turn))

    @gluon.jit
    def wait(self, turn: gl.tensor, pred: gl.tensor = True) -> None:
        mbarrier.wait(self.filled.index(self.stage(turn)), self.lap(turn), pred=pred)

    @gluon.jit
    def release(self, turn: gl.tensor, pred: gl.tensor = True) -> None:
        mbarrier.arrive(self.freed.index(self.stage(turn)), pred=pred)


@gluon.jit
def _barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = mbarrier.allocate_mbarrier(STAGES)
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@gluon.jit
def make_ring(parts: gl.tuple, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    STAGES: gl.constexpr = parts[0].shape[0]
    return Ring(parts, _barriers(STAGES, WRITERS), _barriers(STAGES, READERS))  # type: ignore[call-arg]


@gluon.jit
def with_inlet(ring: Ring) -> Ring:
    """The same buffers, as their loader sees them if others change the contents before `ring` counts as filled."""
    return Ring(ring.parts, _barriers(ring.filled.shape[0], 1), ring.freed)  # type: ignore[call-arg]
