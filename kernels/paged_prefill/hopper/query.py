"""Turns a warpgroup's queries into the left side of the first product."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from paged_prefill.core.precision import fp8_scales
from paged_prefill.hopper.registers import ROWS, accumulator_layout
from paged_prefill.hopper.ring import Ring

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
        terms = (scaled.to(FP8),)
    else:
        exact = scaled.to(gl.float16)
        leading = exact.to(FP8)
        terms = ((exact - leading.to(gl.float16)).to(FP8), leading)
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
    LOADED: gl.constexpr = PARTS if M.fp8_terms else M.parts_in_registers
    parts: gl.tuple = ()
    for part in gl.static_range(LOADED):
        parts += (_load_part(ring, turn, part, M, T),)
    if M.parts_in_registers == PARTS:
        ring.release(turn)
    kept: gl.tuple = ()
    if M.fp8_terms:
        peaks = gl.max(gl.abs(parts[0]), 1)
        for part in gl.static_range(1, PARTS):
            peaks = gl.maximum(peaks, gl.max(gl.abs(parts[part]), 1))
        scales = fp8_scales(peaks)
        for part in gl.static_range(PARTS):
            terms = _split_into_fp8(parts[part], 1.0 / scales, M.fp8_terms)
            if part < M.parts_in_registers:
                kept += (terms,)
            else:
                for term in gl.static_range(len(terms)):
                    _term_buffer(ring, ring.stage(turn), part, term, M).store(terms[term])
        scales = gl.convert_layout(scales, gl.SliceLayout(1, accumulator_layout(T.keys)), assert_trivial=True)
    else:
        scales = 1.0
        for part in gl.static_range(len(parts)):
            kept += ((parts[part],),)
    if M.parts_in_registers < PARTS:
        fence_async_shared()
        gl.barrier()
    return kept, scales


@gluon.jit
def query_operand(
    kept: gl.tuple, ring: Ring, turn: gl.tensor, step_turn: gl.tensor, PART: gl.constexpr, TERM: gl.constexpr,
    M: gl.constexpr,
) -> gl.base_value:  # fmt: skip
    # The sign of `step_turn` adds 0. It has addresses worked out at each step, where otherwise they would spill.
    stage = ring.stage(turn) + (step_turn >> 31)
    return kept[PART][TERM] if PART < len(kept) else _term_buffer(ring, stage, PART, TERM, M)
