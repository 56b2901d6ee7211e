"""Arithmetic that comes out the same under the interpreter as on a GPU."""

import triton
import triton.language as tl

from paged_prefill import launch

INTERPRETED = tl.constexpr(launch.INTERPRETED)


@triton.constexpr_function
def largest_value(dtype: tl.dtype) -> float:
    return {"fp8e4nv": 448.0, "fp8e5": 57344.0, "int8": 127.0}[dtype.name]


@triton.constexpr_function
def weight_dtype(query: tl.dtype, stored: tl.dtype, token_scales: bool) -> tl.dtype:
    """Of weights and values in their product. float16 holds every 8-bit value, and is the finer and quicker to make."""
    return tl.float16 if stored.primitive_bitwidth == 8 and not token_scales else query


@triton.jit
def _rounded(wide: tl.tensor, step: tl.tensor) -> tl.tensor:
    """To the nearest even multiple of `step`, a power of two."""
    carrier = step * (1.5 * 2.0**23)
    return (wide + carrier) - carrier


@triton.jit
def narrowed(wide: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even, where the interpreter would not. An 8-bit type saturates."""
    if DTYPE.primitive_bitwidth == 8:
        wide = tl.clamp(wide, -largest_value(DTYPE), largest_value(DTYPE), tl.PropagateNan.ALL)
    if DTYPE.is_int8():
        narrow = _rounded(wide, 1.0).to(DTYPE)
    elif INTERPRETED and DTYPE.is_fp8():
        # Scaled so, the value's leading bits as a float32 are its bits as an 8-bit float, subnormals included.
        tiny = tl.abs(wide) * 2.0 ** (DTYPE.exponent_bias - 127)
        sign = wide.to(tl.uint32, bitcast=True) >> 31 << 7
        bits = tl.minimum(_leading_bits(tiny, 23 - DTYPE.fp_mantissa_width), 0x7F)
        narrow = (sign | bits).to(tl.uint8).to(DTYPE, bitcast=True)
    elif INTERPRETED and DTYPE.is_bf16():
        narrow = _leading_bits(wide, 16).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        narrow = wide.to(DTYPE)
    return narrow


@triton.jit
def _leading_bits(wide: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    bits = wide.to(tl.uint32, bitcast=True)
    return (bits + ((1 << (DROPPED - 1)) - 1) + (bits >> DROPPED & 1)) >> DROPPED


@triton.jit
def widened(stored: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Cached values as the products take them. Without `scales` that is exact."""
    if stored.dtype == DTYPE:
        wide = stored
    elif scales is not None:
        wide = narrowed(_as_float32(stored) * scales, DTYPE)
    elif INTERPRETED or DTYPE.is_bf16():
        wide = narrowed(_as_float32(stored), DTYPE)
    else:
        wide = stored.to(DTYPE)
    return wide


@triton.jit
def _as_float32(stored: tl.tensor) -> tl.tensor:
    if INTERPRETED and stored.dtype.is_fp8():
        # The interpreter loses subnormals and NaN.
        DTYPE: tl.constexpr = stored.dtype
        bits = stored.to(tl.uint8, bitcast=True).to(tl.uint32)
        tiny = (bits >> 7 << 31 | (bits & 0x7F) << (23 - DTYPE.fp_mantissa_width)).to(tl.float32, bitcast=True)
        wide = tl.where(bits & 0x7F == 0x7F, float("nan"), tiny * 2.0 ** (127 - DTYPE.exponent_bias))
    elif stored.dtype.is_int8():
        # Placed in the low bits of 2**23, which is much quicker than the GPU's conversion of integers.
        biased = stored.to(tl.uint8, bitcast=True).to(tl.uint32) ^ 0x4B000080
        wide = biased.to(tl.float32, bitcast=True) - (2.0**23 + 128)
    else:
        wide = stored.to(tl.float32)
    return wide


@triton.jit
def fp8_scales(peaks: tl.tensor) -> tl.tensor:
    """The powers of two that bring rows with these largest magnitudes to between 128 and 256."""
    bits = tl.maximum(peaks.to(tl.float32), 2.0**-64).to(tl.int32, bitcast=True)
    return (bits & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-7


@triton.jit
def product(left: tl.tensor, right: tl.tensor, addend: tl.tensor = None) -> tl.tensor:
    if INTERPRETED:
        # It multiplies bfloat16 as if it were an integer, and sums float32 in an order that depends on the row.
        exact = tl.dot(left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64), out_dtype=tl.float64)
        result = (exact if addend is None else exact + addend).to(tl.float32)
    else:
        result = tl.dot(left, right, addend)
    return result


@triton.jit
def cos_and_sin(x: tl.tensor) -> tl.tuple:
    """Of angles within half a turn of zero, where the GPU's quick forms are good to 2**-21."""
    if not INTERPRETED and tl.target_info.is_cuda():
        ASSEMBLY: tl.constexpr = "cos.approx.ftz.f32 $0, $2; sin.approx.ftz.f32 $1, $2;"
        both = tl.inline_asm_elementwise(ASSEMBLY, "=&r,=&r,r", [x], (tl.float32, tl.float32), is_pure=True, pack=1)
    else:
        both = tl.cos(x), tl.sin(x)
    return both


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    if not INTERPRETED and tl.target_info.is_cuda():
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    else:
        # Near zero the closed form cancels, and the series does not.
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        result = tl.where(tl.abs(x) < 0.25, series, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))
    return result
