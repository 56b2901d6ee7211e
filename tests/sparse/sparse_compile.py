"""Compiles the block-sparse kernels for a chip that need not be present, in a process without the interpreter."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch
import triton
from compile.cross_compile import CHIPS, Chip
from triton.backends.compiler import GPUTarget

from paged_prefill import block_sparse_attention
from paged_prefill.launch import Launcher
from paged_prefill.sparse.attention import scratch_bytes

ALL_CHIPS = CHIPS | {"gfx950": Chip(GPUTarget("hip", "gfx950", 64), 163_840)}


def on_chip(chip, calls):
    """The results of `calls`, each a function of this file with its keyword arguments."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    with TemporaryDirectory() as folder:
        results = Path(folder, "results")
        subprocess.run(
            [sys.executable, __file__, results], input=pickle.dumps((chip, calls)), env=environment, check=True
        )
        return pickle.loads(results.read_bytes())


def _launches(tokens, heads=(64, 4), head_size=128, topk=16, pages=64, cache=torch.bfloat16, scales=None):
    def blank(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    q, kv_heads = blank(tokens, heads[0], head_size, dtype=torch.bfloat16), heads[1]
    factors = scales and blank(*((kv_heads, pages * 128) if scales == "token" else ()), dtype=torch.float32)
    with mock.patch.object(Launcher, "__call__", autospec=True) as launch:
        block_sparse_attention(
            q, blank(pages, kv_heads, 128, 2 * head_size, dtype=cache), blank(kv_heads, tokens, topk), blank(1, 64),
            blank(2), blank(1), blank(1), tokens, kv_heads, 0.1, q, factors, factors,
        )  # fmt: skip
    return [(launcher, arguments) for (launcher, _, *arguments), _ in launch.call_args_list]


def compiled(**options):
    """Maps the name of each kernel that a call launches to its shared bytes and its instructions."""
    binaries = [launcher.compile(*arguments) for launcher, arguments in _launches(**options)]
    return {
        binary.name: (binary.metadata.shared, binary.asm["amdgcn" if "amdgcn" in binary.asm else "sass"])
        for binary in binaries
    }


def scratch(tokens, heads, head_size, topk, **options):
    """The most bytes of scratch that one launch of a call takes, and the bound that the library gives."""
    most = 0
    for _, arguments in _launches(tokens, heads=heads, head_size=head_size, topk=topk, **options):
        buffers = [tensor for argument in arguments if isinstance(argument, tuple) for tensor in argument]
        most = max(most, sum(tensor.nbytes for tensor in buffers))
    return most, scratch_bytes(tokens, *heads, head_size, topk, torch.device("meta"))


if __name__ == "__main__":
    chip, calls = pickle.load(sys.stdin.buffer)
    target = ALL_CHIPS[chip].target
    triton.runtime.driver.set_active(
        mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    Path(sys.argv[1]).write_bytes(pickle.dumps([function(**options) for function, options in calls]))
