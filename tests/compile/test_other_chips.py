"""Everything written in plain Triton compiles for each family of chips, and fits its shared memory."""

import pytest
import torch
from cross_compile import CHIPS, Variant, compile_for

from paged_prefill import Geometry, Mask, Shard

PLANNER = {"survey", "file_spans", "find_overruns", "queue_items", "describe_rows", "_open_queues"}
LAYER = {"_write", "portable_attention", "merge"}


def assert_all_fit(compiled, names, chip):
    assert set(compiled) == names
    needs = {name: kernel["shared_bytes"] for name, kernel in compiled.items()}
    assert max(needs.values()) <= CHIPS[chip].shared_bytes, needs


@pytest.mark.parametrize("chip", CHIPS)
def test_every_kernel_compiles_and_fits(chip):
    cache_dtype = torch.float8_e5m2 if chip == "sm_80" else torch.float8_e4m3fn
    geometry = Geometry(32, 8, 120, 16, torch.bfloat16, cache_dtype=cache_dtype)
    variant = Variant(geometry, Mask(4096, spans=True, shard=Shard(1, 2)), ("soft_cap", "sinks", "lse"))
    assert_all_fit(compile_for(chip, "portable", variant, ["plan", "write", "run"]), PLANNER | LAYER, chip)


@pytest.mark.parametrize("chip", ["sm_80", "gfx942"])
def test_patterns_rope_and_skipping_compile(chip):
    variant = Variant(Geometry(8, 4, 128, 5, torch.float16), Mask(pattern="bits"), ("rope", "skip_softmax"))
    assert_all_fit(
        compile_for(chip, "portable", variant, ["plan", "write", "run"]), {*PLANNER, *LAYER, "list_key_tiles"}, chip
    )


@pytest.mark.parametrize("chip", CHIPS)
def test_the_largest_heads_fit(chip):
    variant = Variant(Geometry(8, 4, 512, 48, torch.float16), Mask(), ("alibi_slopes", "alibi_sqrt"))
    assert_all_fit(compile_for(chip, "portable", variant, ["write", "run"]), LAYER, chip)
