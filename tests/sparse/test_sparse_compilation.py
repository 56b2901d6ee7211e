"""What can be seen without the chip: that the kernels compile and fit, their machine code, and the host's choices."""

import re

import pytest
import torch
from sparse_compile import ALL_CHIPS, compiled, on_chip, scratch

PORTABLE = {"sparse_attention", "merge_splits"}
HOPPER = {"count_parts", "list_blocks", "fill_tiles", "attend_stacked", "attend_bands"}


def assert_all_fit(kernels, chip):
    needs = {name: shared_bytes for name, (shared_bytes, _) in kernels.items()}
    assert max(needs.values()) <= ALL_CHIPS[chip].shared_bytes, needs


@pytest.mark.parametrize(("chip", "fp8"), [("gfx942", torch.float8_e4m3fnuz), ("gfx950", torch.float8_e4m3fn)], ids=str)
def test_amd_uses_its_matrix_cores_without_spilling(chip, fp8):
    calls = [(compiled, {"tokens": 1}), (compiled, {"tokens": 1, "cache": fp8, "scales": "token"})]
    for kernels in on_chip(chip, calls):
        assert set(kernels) == PORTABLE
        assert_all_fit(kernels, chip)
        code = kernels["sparse_attention"][1]
        assert "v_mfma_f32_16x16" in code
        assert re.search(r"\.vgpr_spill_count: +0\b", code)


def test_the_widest_tile_fits_ampere():
    [kernels] = on_chip("sm_80", [(compiled, {"tokens": 1, "heads": (64, 1)})])
    assert set(kernels) == PORTABLE
    assert_all_fit(kernels, "sm_80")


def test_hopper_code_neither_spills_nor_serialises_its_products():
    prefills = [{"tokens": 512}, {"tokens": 512, "cache": torch.float8_e4m3fn, "scales": "tensor"}]
    decode, *results = on_chip(
        "sm_90", [(compiled, options) for options in ({"tokens": 1, "heads": (16, 1)}, *prefills)]
    )
    assert set(decode) == PORTABLE
    for kernels in results:
        assert set(kernels) == HOPPER
        assert_all_fit(kernels, "sm_90")
        for name in "attend_stacked", "attend_bands":
            code = kernels[name][1]
            assert not re.search(r"\b(STL|LDL)\b", code), name
            # A product is a chain of eight instructions, and only the last should signal its end.
            assert 0 < 8 * len(re.findall(r"HGMMA.*gsb0", code)) == code.count("HGMMA"), name


def test_scratch_is_bounded_at_any_length():
    shapes = [((64, 4), 128, 16), ((16, 1), 128, 16), ((8, 8), 64, 16), ((64, 64), 64, 64), ((192, 3), 128, 5)]
    calls = [
        (scratch, {"tokens": tokens, "heads": heads, "head_size": size, "topk": topk, "pages": 2**22 // heads[1]})
        for heads, size, topk in shapes
        for tokens in (700, 4097, 40_000)
    ]
    for (_, options), (used, bound) in zip(calls, on_chip("sm_90", calls), strict=True):
        assert 0 < used <= bound < 512 << 20, options
