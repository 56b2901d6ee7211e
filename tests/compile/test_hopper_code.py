"""The machine code of the Hopper kernel. ptxas can ruin its speed while every result stays right."""

import re
import subprocess

import pytest
import torch
import triton
from cross_compile import CHIPS, Variant, compile_for

from paged_prefill import Geometry, Mask

BF16, FP16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
VARIANTS = {
    "64-window-sinks": Variant(Geometry(16, 2, 64, 16, FP16), Mask(window=128), ("sinks",)),
    "128-page16": Variant(Geometry(32, 8, 128, 16, BF16)),
    "96-invariant-lse": Variant(Geometry(28, 4, 96, 64, FP16), Mask(), ("batch_invariant", "lse")),
    "256-soft-cap": Variant(Geometry(8, 4, 256, 64, BF16), Mask(window=4096), ("soft_cap",)),
    "128-page1": Variant(Geometry(32, 4, 128, 1, FP16)),
    "512": Variant(Geometry(8, 2, 512, 64, BF16)),
    "256-fp8": Variant(Geometry(8, 4, 256, 64, BF16, cache_dtype=E4M3)),
    "128-int8": Variant(Geometry(32, 8, 128, 64, BF16, cache_dtype=torch.int8), Mask(), ("token_scales",)),
    "128-rope": Variant(Geometry(32, 8, 128, 16, BF16), Mask(), ("rope",)),
    "128-bits": Variant(Geometry(32, 8, 128, 16, FP16), Mask(pattern="bits")),
    "128-skipping": Variant(Geometry(32, 8, 128, 64, BF16), Mask(), ("skip_softmax",)),
    "64-fp8-skipping": Variant(Geometry(8, 2, 64, 64, BF16, cache_dtype=E4M3), Mask(), ("skip_softmax",)),
}
GATHERING = {"96-invariant-lse", "128-page1", "128-int8", "128-bits"}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(f"compile-{name}")) for name in VARIANTS],
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def compiled(name):
    return compile_for("sm_90", "hopper", VARIANTS[name], ["run"])


@pytest.fixture(scope="module")
def code(compiled, tmp_path_factory):
    """The attention kernel's instructions, by address."""
    cubin = tmp_path_factory.mktemp("hopper") / "attention.cubin"
    [binary] = [kernel["binary"] for name, kernel in compiled.items() if name.startswith("hopper")]
    cubin.write_bytes(binary)
    listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True)
    return {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) ?;", listing)}


def hot_loops(code):
    """The innermost loops that multiply matrices, each as a list of instructions."""
    # A loop ends in a conditional jump back. Unconditional ones return from waits that ptxas put out of line.
    jumps = {end: re.fullmatch(r"@\S+\s+BRA\S* .*?(0x[0-9a-f]+)", text) for end, text in code.items()}
    loops = [{at for at in code if int(jump[1], 16) <= at <= end} for end, jump in jumps.items() if jump]
    loops = [loop for loop in loops if any("GMMA" in code[at] for at in loop)]
    return [[code[at] for at in sorted(loop)] for loop in loops if not any(other < loop for other in loops)]


def test_fits_shared_memory(name, compiled):
    assert set(compiled) == {"hopper_gathering_attention" if name in GATHERING else "hopper_attention", "merge"}
    for kernel in compiled.values():
        assert kernel["shared_bytes"] <= CHIPS["sm_90"].shared_bytes


def test_matrix_instructions_are_not_serialised(name, code):
    """A product is a chain of instructions, and only the last should signal its end (gsb0)."""
    shortest_chain = 2 if name == "512" else 4  # Its tiles have 32 keys, and an instruction takes 16.
    signals = ["gsb0" in text for text in code.values() if "GMMA" in text]
    assert 0 < shortest_chain * sum(signals) <= len(signals)


def test_the_hot_loop_does_not_spill(code):
    loops = hot_loops(code)
    assert len(loops) >= 2, "each computing warpgroup has a main loop"
    assert [text for loop in loops for text in loop if re.search(r"\b(STL|LDL)\b", text)] == []


def test_the_weights_do_not_overwrite_the_queries(code):
    """ptxas 12.9 has given both products the same registers for their left side. Only values come transposed."""
    for loop in hot_loops(code):
        sides = [(re.search(r"GMMA\S* R\d+, (R\d+)?", text), "tnspB" in text) for text in loop]
        weights, queries = ({side[1] for side, second in sides if side and second == which} for which in (True, False))
        assert weights - {None}
        assert weights.isdisjoint(queries)


def test_no_half_register_is_spilled(code):
    """ptxas 12.9 has turned such spills into wrong results."""
    assert [text for text in code.values() if re.search(r"\bSTL\.[SU](8|16)", text)] == []
