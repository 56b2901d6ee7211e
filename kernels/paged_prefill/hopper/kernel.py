"""The kernel's entry: lays out shared memory and gives each warp its role."""

from collections.abc import Callable, Sequence
from functools import partial

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents

from paged_prefill.cache import KVCache
from paged_prefill.core.layer import Layer
from paged_prefill.core.precision import weight_dtype
from paged_prefill.core.views import CacheView, HeadsView
from paged_prefill.geometry import Geometry
from paged_prefill.hopper.alarm import make_alarms
from paged_prefill.hopper.boxes import Stream
from paged_prefill.hopper.buffers import Rings, make_staging_ring, make_tile_ring
from paged_prefill.hopper.descriptors import cache_descriptors
from paged_prefill.hopper.dispatch import dispatch_jobs, make_job_ring
from paged_prefill.hopper.loaders import load_cache, load_queries
from paged_prefill.hopper.memory import Memory, divide_memory
from paged_prefill.hopper.registers import WARPGROUPS
from paged_prefill.hopper.relay import make_relay
from paged_prefill.hopper.ring import with_inlet
from paged_prefill.hopper.rotate import ROTATING_WARPS, rotate_keys
from paged_prefill.hopper.warpgroup import compute
from paged_prefill.hopper.widen import widen_cache
from paged_prefill.launch import Launcher, entry_point
from paged_prefill.plan.tables import Work
from paged_prefill.tiling import Tiling


def prepare(
    work: Work, tiling: Tiling, geometry: Geometry, layer: Layer
) -> tuple[Callable[[KVCache], Sequence[object]], Launcher]:
    """The kernel for such a layer, and what makes its leading arguments from a cache."""
    memory = divide_memory(tiling, geometry, layer)
    # All warps start with as many registers. Those that only load then hand theirs to the eight that compute.
    options = {
        "num_warps": 4,
        "maxnreg": 128 if memory.values.staged or memory.rotates_in_place else 168,
        "launch_pdl": True,
    }
    descriptors = partial(
        cache_descriptors, tiling.run, memory.keys.loaded_slab, memory.values.loaded_slab, spare=work.offsets.data_ptr()
    )
    if not memory.gathers_edges:
        return descriptors, Launcher(hopper_attention, work, memory, tiling, **options)
    launcher = Launcher(hopper_gathering_attention, work, memory, tiling, **options)
    if memory.gathers_all:
        return lambda cache: (None, None, *cache.pointer_arguments()), launcher
    return lambda cache: (*descriptors(cache), *cache.pointer_arguments()), launcher


@gluon.constexpr_function
def _warps_and_registers(memory: Memory) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """For each role but the first, which has four warps and the registers that are left."""
    preparing = ROTATING_WARPS.value * memory.rotates_in_place + bool(memory.keys.staged) + bool(memory.values.staged)
    computing, loading = (232, 40) if not preparing else (216, 40) if memory.gathers_edges else (224, 24)
    if memory.leading_parts == 1:
        loading = 24
    return (4, 1, 1, 1, 1) + (4 // max(preparing, 1),) * preparing, (computing,) + (loading,) * 4 + (40,) * preparing


@gluon.jit
def _idle() -> None:
    pass


@gluon.jit
def _assign_roles(
    boxes: gl.tuple, views: gl.tuple, queries: HeadsView, outputs: HeadsView, layer: Layer, work: Work,
    M: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    gdc_launch_dependents()
    DTYPE: gl.constexpr = queries.base.dtype.element_ty
    STORED: gl.constexpr = views[0].base.dtype.element_ty if M.gathers_all else boxes[0].dtype
    SCALED: gl.constexpr = layer.token_scales is not None
    QUERIES: gl.constexpr = M.queries
    KEYS: gl.constexpr = M.keys
    VALUES: gl.constexpr = M.values
    query_ring = make_tile_ring(DTYPE, QUERIES, WRITERS=32, READERS=WARPGROUPS if M.leading_parts else 1)
    SHARES: gl.constexpr = _warps_and_registers(M)
    KEY_WRITERS: gl.constexpr = ROTATING_WARPS if M.rotates_in_place else 1
    rings = Rings(
        make_job_ring(READERS=len(SHARES[0]) - M.one_loader),
        query_ring,
        make_tile_ring(DTYPE if KEYS.staged else STORED, KEYS, KEY_WRITERS, 1 if M.leading_parts else WARPGROUPS),
        make_tile_ring(weight_dtype(DTYPE, STORED, SCALED), VALUES, WRITERS=1, READERS=WARPGROUPS),
        (make_relay(query_ring.parts[0]),) if M.leading_parts else (),
        make_alarms(),
    )
    key_ring = make_staging_ring(STORED, KEYS, SCALED) if KEYS.staged else rings.key
    if M.rotates_in_place:
        key_ring = with_inlet(rings.key)
    value_ring = make_staging_ring(STORED, VALUES, SCALED) if VALUES.staged else rings.value
    keys = Stream(boxes[0], views[0], layer.token_scales[0] if SCALED else None, key_ring)
    values = Stream(boxes[1], views[1], layer.token_scales[1] if SCALED else None, value_ring)
    wanted = mbarrier.allocate_mbarrier()
    mbarrier.init(wanted, 1)
    gl.warp_specialize(
        (
            (compute, (rings, outputs, layer, work, 0, M, T)),
            (compute, (rings, outputs, layer, work, 1, M, T)),
            (load_cache, ((keys, values), rings, wanted, work, (KEYS, VALUES), M, T))
            if M.one_loader
            else (load_cache, ((keys,), rings, wanted, work, (KEYS,), M, T)),
            (_idle, ()) if M.one_loader else (load_cache, ((values,), rings, None, work, (VALUES,), M, T)),
            (load_queries, (queries, rings.query, rings.jobs, work, QUERIES, T)),
            (dispatch_jobs, (rings.jobs, wanted, work, T)),
            (rotate_keys, (key_ring, rings.key, rings.jobs, layer.rope_turns, work, 0, M, T))
            if M.rotates_in_place
            else (widen_cache, (value_ring, rings.value, rings.jobs, None, work, VALUES, M, T)),
            (rotate_keys, (key_ring, rings.key, rings.jobs, layer.rope_turns, work, 1, M, T))
            if M.rotates_in_place
            else (widen_cache, (key_ring, rings.key, rings.jobs, layer.rope_turns, work, KEYS, M, T)),
            (rotate_keys, (key_ring, rings.key, rings.jobs, layer.rope_turns, work, 2, M, T)),
            (rotate_keys, (key_ring, rings.key, rings.jobs, layer.rope_turns, work, 3, M, T)),
        )[: 1 + len(SHARES[0])],
        SHARES[0],
        SHARES[1],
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
    _assign_roles((keys, values), (None, None), queries, outputs, layer, work, M, T)


@entry_point(gluon.jit)
def hopper_gathering_attention(
    key_boxes: tma.tensor_descriptor, value_boxes: tma.tensor_descriptor,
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
    _assign_roles((key_boxes, value_boxes), (key_view, value_view), queries, outputs, layer, work, M, T)
