"""Compiles the library's kernels for a chip that need not be present.

The interpreter and the compiler cannot share a process, so `compile_for` runs this file as a script. The script goes
through the public API with meta tensors, so each kernel gets the arguments and options of a real launch.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from paged_prefill import (
    BitPattern,
    Geometry,
    KVCache,
    Limits,
    Mask,
    PagedAttention,
    Rope,
    SkipSoftmax,
    Tuning,
    write_cache,
)
from paged_prefill.launch import Launcher


class Chip(NamedTuple):
    target: GPUTarget
    shared_bytes: int
    """The most shared memory that one program may ask for."""


CHIPS = {
    "sm_80": Chip(GPUTarget("cuda", 80, 32), 166_912),
    "sm_90": Chip(GPUTarget("cuda", 90, 32), 232_448),
    "sm_100": Chip(GPUTarget("cuda", 100, 32), 232_448),
    "gfx942": Chip(GPUTarget("hip", "gfx942", 64), 65_536),
}


class Variant(NamedTuple):
    geometry: Geometry
    mask: Mask = Mask()
    options: tuple = ()
    """Names of the arguments of PagedAttention() and run() to turn on, and "token_scales"."""


def compile_for(chip, kernel, variant, calls):
    """Maps the name of each kernel that `calls` ("plan", "run", "write") launch to its shared bytes and its binary."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    with TemporaryDirectory() as folder:
        results = Path(folder, "results")
        order = pickle.dumps((CHIPS[chip].target, kernel, tuple(variant), calls))
        subprocess.run([sys.executable, __file__, results], input=order, env=environment, check=True)
        return pickle.loads(results.read_bytes())


def _compile(target, kernel, variant, calls):
    geometry, mask, options = variant
    triton.runtime.driver.set_active(
        mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )

    def blank(*shape, dtype=geometry.dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def chosen(**values):
        return {name: value for name, value in values.items() if name in options}

    limits, flags = Limits(1024, 8192, 131072), chosen(batch_invariant=True, fp8_queries=True)
    attention = PagedAttention(geometry, limits, "meta", kernel, tuning=Tuning(workers=132), mask=mask, **flags)
    heads, kv_heads, token_scales = geometry.query_heads, geometry.kv_heads, "token_scales" in options
    query, key, value = (
        blank(5, heads, geometry.head_size),
        *(blank(5, kv_heads, size) for size in (geometry.head_size, geometry.value_size)),
    )
    output_dtype = torch.float8_e4m3fn if "output_scale" in options else geometry.dtype
    output = blank(5, heads, geometry.value_size, dtype=output_dtype)
    cell = KVCache.cell_bytes(geometry.head_size, geometry.value_size, geometry.cache_dtype, token_scales)
    cache = KVCache.from_packed(blank(7, kv_heads, geometry.page_size, cell, dtype=torch.uint8), geometry, token_scales)
    scalar, per_head = blank(1, dtype=torch.float32), blank(heads, dtype=torch.float32)
    if geometry.cache_dtype != geometry.dtype and not token_scales:
        cache = cache._replace(key_scales=scalar, value_scales=scalar)
    lse, lengths = blank(5, heads, dtype=torch.float32), blank(3, dtype=torch.int32)
    extras = chosen(lse=lse, soft_cap=30.0, alibi_slopes=per_head, alibi_sqrt=True, sinks=per_head, output_scale=scalar)
    extras |= chosen(rope=Rope(), skip_softmax=SkipSoftmax(1.0, blank(2, dtype=torch.int64)))
    pattern = mask.pattern and BitPattern(blank(8, dtype=torch.uint8), blank(3, dtype=torch.int64))
    metadata = blank(4, dtype=torch.int32), lengths, blank(3, 2, dtype=torch.int32)
    actions = {
        "plan": lambda: attention.plan(*metadata, prefix_lens=lengths if mask.open_prefix else None, pattern=pattern),
        "write": lambda: write_cache(key, value, cache, blank(5, dtype=torch.int64)),
        "run": lambda: attention.run(query, cache, output, 0.1, **extras),
    }

    compiled = {}
    for call, action in actions.items():
        with mock.patch.object(Launcher, "__call__", autospec=True) as launch:
            action()
        for (launcher, _, *arguments), _ in launch.call_args_list if call in calls else ():
            binary = launcher.compile(*arguments)
            compiled[binary.name] = {"shared_bytes": binary.metadata.shared, "binary": binary.kernel}
    return compiled


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(_compile(*pickle.load(sys.stdin.buffer))))
