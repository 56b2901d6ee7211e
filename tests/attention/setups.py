"""What these tests share. On a GPU each new geometry costs seconds of compilation."""

import torch

from paged_prefill import Geometry, Limits

LIMITS = Limits(1024, 8192, 131072) if torch.cuda.is_available() else Limits(64, 1024, 8192)

BF16 = Geometry(8, 2, 128, 16, torch.bfloat16)
FP16 = Geometry(8, 2, 128, 64, torch.float16)
UNGROUPED = Geometry(2, 2, 128, 16, torch.bfloat16)
SMALL_HEADS = Geometry(14, 2, 64, 48, torch.bfloat16)
LARGE_HEADS = Geometry(4, 2, 256, 16, torch.bfloat16)
ONE_KV_HEAD = Geometry(48, 1, 64, 128, torch.float16)
LARGE_PAGES = Geometry(4, 1, 256, 544, torch.float16)
PAGES_OF_32 = Geometry(96, 6, 64, 32, torch.bfloat16)
GROUPS_OF_5 = Geometry(40, 8, 128, 128, torch.bfloat16)
GROUPS_OF_7 = Geometry(28, 4, 128, 544, torch.bfloat16)
GROUP_ABOVE_A_TILE = Geometry(200, 1, 64, 16, torch.bfloat16)


def capture(function):
    """Records `function` in a CUDA graph, and returns what replays it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def set_scores(batch, magnitude, levels):
    """Gives key j of request i the score `magnitude * levels[i][j]`, from every row.

    The operands carry as much of the magnitude as their dtype holds, and the scale carries the rest.
    """
    operand = min((magnitude / batch.scale) ** 0.5, torch.finfo(batch.query.dtype).max)
    batch.scale = magnitude / operand**2
    batch.query.zero_()[..., 0] = operand
    for request, level in enumerate(levels):
        batch.cache.keys[..., 0][batch.locate(request)] = (operand * level[:, None]).to(batch.query)


def describe(value):
    """A test id for a geometry."""
    if isinstance(value, Geometry):
        dtype = str(value.dtype).removeprefix("torch.")
        return f"{value.query_heads}over{value.kv_heads}x{value.head_size}-page{value.page_size}-{dtype}"
    return None
