"""The kernel's entry: lays out shared memory and gives each warp its role."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents

from paged_prefill.cache import KVCache
from paged_prefill.core.layer import Layer
from paged_prefill.core.views import CacheView, HeadsView
from paged_prefill.hopper.descriptors import cache_descriptors
from paged_prefill.hopper.dispatch import dispatch_jobs, make_job_ring
from paged_prefill.hopper.loaders import load_cache, load_queries
from paged_prefill.hopper.memory import Rings, divide_memory, make_staging_ring, make_tile_ring
from paged_prefill.hopper.registers import WARPGROUPS
from paged_prefill.hopper.warpgroup import compute
from paged_prefill.hopper.widen import widen_cache
from paged_prefill.launch import Launcher, entry_point
from paged_prefill.plan.tables import Work
from paged_prefill.tiling import Tiling


def prepare(
    work: Work, tiling: Tiling, cache_dtype: torch.dtype, layer: Layer
) -> tuple[Callable[[KVCache], Sequence[object]], Launcher]:
    """The kernel for such a layer, and what makes its leading arguments from a cache."""
    # TMA moves the keys of a short run to other columns, which changes the order of sums, and leaves scales behind.
    gathers = tiling.batch_invariant or layer.token_scales is not None or bool(tiling.x_gather)
    quantised = cache_dtype.itemsize == 1
    memory = divide_memory(tiling, quantised, gathers)
    # All warps start with as many registers. Those that only load then hand theirs to the eight that compute.
    options = {"num_warps": 4, "maxnreg": 128 if quantised else 168, "launch_pdl": True}
    if gathers:
        return KVCache.pointer_arguments, Launcher(hopper_gathering_attention, work, memory, tiling, **options)
    arguments = partial(cache_descriptors, run=tiling.run, slabs=(memory.keys.loaded_slab, memory.values.loaded_slab))
    return arguments, Launcher(hopper_attention, work, memory, tiling, **options)


@gluon.jit
def _assign_roles(
    keys: gl.base_value, values: gl.base_value, STORED: gl.constexpr, queries: HeadsView, outputs: HeadsView,
    layer: Layer, work: Work, M: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    gdc_launch_dependents()
    DTYPE: gl.constexpr = queries.base.dtype.element_ty
    WIDENS: gl.constexpr = M.keys.staged > 0
    LOADERS: gl.constexpr = 32 if M.keys.gathered else 1
    rings = Rings(
        make_job_ring(READERS=WARPGROUPS + (5 if WIDENS else 3)),
        make_tile_ring(DTYPE, M.queries, WRITERS=32, READERS=WARPGROUPS if M.halves else 1),
        make_tile_ring(DTYPE, M.keys, WRITERS=1 if WIDENS else LOADERS, READERS=WARPGROUPS),
        make_tile_ring(DTYPE, M.values, WRITERS=1 if WIDENS else LOADERS, READERS=WARPGROUPS),
    )
    key_ring, value_ring, key_scales, value_scales = rings.key, rings.value, None, None
    if layer.token_scales is not None:
        key_scales, value_scales = layer.token_scales
    if WIDENS:
        key_ring = make_staging_ring(STORED, M.keys, LOADERS, SCALED=key_scales is not None)
        value_ring = make_staging_ring(STORED, M.values, LOADERS, SCALED=value_scales is not None)
    QUERIES: gl.constexpr = M.queries
    KEYS: gl.constexpr = M.keys
    VALUES: gl.constexpr = M.values
    wanted = mbarrier.allocate_mbarrier()
    mbarrier.init(wanted, 1)
    if WIDENS:
        gl.warp_specialize(
            [
                (compute, (rings, outputs, layer, work, 0, M, T)),
                (compute, (rings, outputs, layer, work, 1, M, T)),
                (widen_cache, (key_ring, rings.key, rings.jobs, KEYS, T)),
                (widen_cache, (value_ring, rings.value, rings.jobs, VALUES, T)),
                (load_cache, (keys, key_scales, key_ring, rings.jobs, wanted, work, KEYS, T)),
                (load_cache, (values, value_scales, value_ring, rings.jobs, None, work, VALUES, T)),
                (load_queries, (queries, rings.query, rings.jobs, work, QUERIES, T)),
                (dispatch_jobs, (rings.jobs, wanted, work, T)),
            ],
            worker_num_warps=[4, 2, 2, 1, 1, 1, 1],
            worker_num_regs=[216, 40, 40, 40, 40, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (compute, (rings, outputs, layer, work, 0, M, T)),
                (compute, (rings, outputs, layer, work, 1, M, T)),
                (load_cache, (keys, None, key_ring, rings.jobs, wanted, work, KEYS, T)),
                (load_cache, (values, None, value_ring, rings.jobs, None, work, VALUES, T)),
                (load_queries, (queries, rings.query, rings.jobs, work, QUERIES, T)),
                (dispatch_jobs, (rings.jobs, wanted, work, T)),
            ],
            worker_num_warps=[4, 1, 1, 1, 1],
            worker_num_regs=[232, 40, 40, 40, 40],
        )


@entry_point(gluon.jit)
def hopper_attention(
    keys: tma.tensor_descriptor, values: tma.tensor_descriptor,
    query: gl.tensor, query_token: gl.int64, query_head: gl.int64,
    output: gl.tensor, tokens: gl.int32, output_token: gl.int64, output_head: gl.int64,
    layer: Layer, work: Work, M: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    queries = HeadsView(query, tokens, query_token, query_head)
    outputs = HeadsView(output, tokens, output_token, output_head)
    _assign_roles(keys, values, keys.dtype, queries, outputs, layer, work, M, T)


@entry_point(gluon.jit)
def hopper_gathering_attention(
    keys: gl.tensor, keys_page: gl.int64, keys_head: gl.int64, keys_token: gl.int64,
    values: gl.tensor, values_page: gl.int64, values_head: gl.int64, values_token: gl.int64,
    query: gl.tensor, query_token: gl.int64, query_head: gl.int64,
    output: gl.tensor, tokens: gl.int32, output_token: gl.int64, output_head: gl.int64,
    layer: Layer, work: Work, M: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    queries = HeadsView(query, tokens, query_token, query_head)
    outputs = HeadsView(output, tokens, output_token, output_head)
    key_view = CacheView(keys, keys_page, keys_head, keys_token)
    value_view = CacheView(values, values_page, values_head, values_token)
    _assign_roles(key_view, value_view, keys.dtype.element_ty, queries, outputs, layer, work, M, T)
