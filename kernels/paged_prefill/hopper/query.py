"""Turns a warpgroup's queries into the left side of the first product."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from paged_prefill.core.precision import fp8_scales
from paged_prefill.hopper.registers import ROWS, accumulator_layout
from paged_prefill.hopper.ring import Ring
from paged_prefill.hopper.scalars import hidden_zero

FP8 = gl.constexpr(gl.float8e4nv)


@gluon.jit
def _load_part(ring: Ring, turn: gl.tensor, PART: gl.constexpr, M: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    BITS: gl.constexpr = 8 if M.fp8_terms else 16
    buffer = ring.buffer(turn, PART).slice(0, M.queries.parts[PART], 1)
    return buffer.load(gl.DotOperandLayout(0, accumulator_layout(T.keys, BITS), 32 // BITS))


@gluon.jit
def _split_into_fp8(part: gl.tensor, factors: gl.tensor, TERMS: gl.constexpr) -> gl.tuple:
    """Two terms hold all eight bits of a bfloat16, and come with the small one first."""
    scaled = part.to(gl.float32) * factors[:, None]
    if TERMS == 1:
        terms: gl.tuple = (scaled.to(FP8),)
    else:
        # Cut, not rounded to fp8 and back: for that ptxas 12.9 keeps half-written registers, and spills them wrongly.
        leading = (scaled.to(gl.int32, bitcast=True) & -(1 << 20)).to(gl.float32, bitcast=True)
        terms = ((scaled - leading).to(FP8), leading.to(FP8))
    return terms


@gluon.jit
def _term_buffer(
    ring: Ring, stage: gl.tensor, PART: gl.constexpr, TERM: gl.constexpr, M: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Two terms take just the room of the queries that they came from."""
    if M.fp8_terms:
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(M.keys.loaded_slab, 8, rank=2)
        terms = ring.parts[PART]._reinterpret(FP8, [2 * M.queries.stages, ROWS, M.queries.widths[PART]], LAYOUT)
        buffer = terms.index(2 * stage + TERM)
    else:
        buffer = ring.parts[PART].index(stage)
    return buffer.slice(0, M.queries.parts[PART], 1)


@gluon.jit
def take_query(ring: Ring, turn: gl.tensor, M: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """The terms of each part that is kept in registers, and the rows' scales."""
    PARTS: gl.constexpr = len(ring.parts)
    ring.wait(turn)
    loaded: gl.tuple = ()
    for part in gl.static_range(gl.constexpr(M.parts_in_registers)):
        loaded += (_load_part(ring, turn, part, M, T),)
    if M.parts_in_registers == PARTS:
        ring.release(turn)
    kept: gl.tuple = ()
    if M.fp8_terms:
        peaks = 0.0
        for part in gl.static_range(PARTS):
            values = loaded[part] if part < len(loaded) else _load_part(ring, turn, part, M, T)
            peaks = gl.maximum(gl.max(gl.abs(values.to(gl.float32)), 1), peaks)
        scales = fp8_scales(peaks)
        for part in gl.static_range(PARTS):
            if part < len(loaded):
                kept += (_split_into_fp8(loaded[part], 1.0 / scales, M.fp8_terms),)
            else:
                gl.barrier()  # So that the part is loaded again, where it would otherwise be kept and spilled.
                terms = _split_into_fp8(_load_part(ring, turn, part, M, T), 1.0 / scales, M.fp8_terms)
                for term in gl.static_range(len(terms)):
                    _term_buffer(ring, ring.stage(turn), part, term, M).store(terms[term])
        scales = gl.convert_layout(scales, gl.SliceLayout(1, accumulator_layout(T.keys)), assert_trivial=True)
    else:
        scales = 1.0
        for part in gl.static_range(len(loaded)):
            kept += ((loaded[part],),)
    if M.parts_in_registers < PARTS:
        fence_async_shared()
        gl.barrier()
    return kept, scales


@gluon.jit
def query_operand(
    kept: gl.tuple, ring: Ring, turn: gl.tensor, step_turn: gl.tensor, PART: gl.constexpr, TERM: gl.constexpr,
    M: gl.constexpr,
) -> gl.base_value:  # fmt: skip
    stage = ring.stage(turn) + hidden_zero(step_turn)  # Hoisted out of the loop, the addresses would spill.
    return kept[PART][TERM] if len(kept) > PART else _term_buffer(ring, stage, PART, TERM, M)
