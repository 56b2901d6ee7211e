"""Takes one group of vLLM's layers through a step as the runner does, and checks each against the reference."""

import os
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from batches import assert_fp8_rows_close, assert_rows_close
from caches import round_rows_to_e4m3
from engines import SMALL_ENGINE
from models import HEAD_SIZE, KV_HEADS, QUERY_HEADS
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention, RSWAAttention
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

from paged_prefill import Mask, reference
from vllm_paged_prefill_plugin import layers as plugin_layers

PAGE = SMALL_ENGINE["block_size"]
DEVICE = torch.device(current_platform.device_type)
REQUESTS = [(40, 70), (1, 50), (7, 7)]
"""New tokens and all tokens."""


@dataclass
class Group:
    """Layers, each given by its keywords, with their builder and with caches full of NaN."""

    model: str
    keywords: list[dict]
    engine: dict = field(default_factory=dict)
    architecture: dict = field(default_factory=dict)

    def __post_init__(self):
        config = EngineArgs(self.model, **SMALL_ENGINE | self.engine).create_engine_config()
        config.cache_config.kv_cache_layout = "LBHNC"
        for name, value in self.architecture.items():
            setattr(config.model_config.model_arch_config, name, value)
        torch.set_default_dtype(torch.float16)
        shape = {"num_heads": QUERY_HEADS, "num_kv_heads": KV_HEADS, "head_size": HEAD_SIZE, "scale": 0.1}
        with set_current_vllm_config(config), DEVICE:
            self.layers = [
                (RSWAAttention if "rswa_window" in keywords else Attention)(
                    **shape | keywords, cache_config=config.cache_config, prefix=f"layers.{index}"
                )
                for index, keywords in enumerate(self.keywords)
            ]
        backend, names = self.layers[0].attn_backend, [layer.layer_name for layer in self.layers]
        spec = backend.customize_spec(self.layers[0].get_kv_cache_config(config).spec)
        cells = torch.full((256, KV_HEADS, PAGE, spec.state_content_size_bytes), 255, dtype=torch.uint8, device=DEVICE)
        for layer in self.layers:
            borrows = layer.kv_sharing_target_layer_name
            layer.kv_cache = self.layers[0].kv_cache if borrows else cells.clone().view(spec.dtype)
        self.builder = backend.get_builder_cls()(spec, names, config, DEVICE)

    def step(self, queries, keys, values, output_scale=None, **batch):
        """Each layer's output for each request."""
        starts = [0, *accumulate(map(len, queries))]
        lengths = [len(key) for key in keys]
        width = -(-max(lengths) // PAGE)
        table = 1 + torch.arange(len(keys) * width).view(width, -1).T.contiguous()
        positions = [torch.arange(length) for length in lengths]
        slots = torch.cat([row[at // PAGE] * PAGE + at % PAGE for row, at in zip(table, positions, strict=True)])
        common = CommonAttentionMetadata(
            query_start_loc=int32(starts),
            query_start_loc_cpu=int32(starts).cpu(),
            seq_lens=int32(lengths),
            num_reqs=len(keys),
            num_actual_tokens=starts[-1],
            max_query_len=max(map(len, queries)),
            max_seq_len=max(lengths),
            block_table_tensor=int32(table.tolist()),
            slot_mapping=slots.to(DEVICE),
            **batch,
        )
        metadata = self.builder.build(0, common)
        query, key, value = (torch.cat(parts).to(DEVICE) for parts in (queries, keys, values))
        dtype = torch.float16 if output_scale is None else torch.float8_e4m3fn
        for layer in self.layers:
            if not layer.kv_sharing_target_layer_name:
                layer.impl.do_kv_cache_update(layer, key, value, layer.kv_cache, common.slot_mapping)
            output = torch.empty(*query.shape[:2], layer.head_size_v, dtype=dtype, device=DEVICE)
            layer.impl.forward(layer, query, None, None, layer.kv_cache, metadata, output, output_scale)
            yield [output[start:end].cpu() for start, end in pairwise(starts)]

    def inputs(self, requests=REQUESTS):
        """Queries, keys and values for each request. Every cache type holds them without rounding."""
        layer = self.layers[0]
        most = 127 if layer.kv_cache_dtype.startswith("int8") else 7

        def rows(tokens, heads, size):
            integers = torch.randint(-most, most + 1, (tokens, heads, size)).index_fill(2, torch.tensor(0), most)
            return (2 * integers / (most + 1)).half()

        torch.manual_seed(0)
        return (
            [rows(new, layer.num_heads, layer.head_size) for new, _ in requests],
            [rows(length, KV_HEADS, layer.head_size) for _, length in requests],
            [rows(length, KV_HEADS, layer.head_size_v) for _, length in requests],
        )


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def expected(inputs, scale=0.1, mask=None, causal=None, spans=None, prefixes=None, **score_changes):
    results = []
    for index, (query, keys, values) in enumerate(zip(*inputs, strict=True)):
        visible = reference.visibility(
            torch.arange(len(keys) - len(query), len(keys)),
            len(keys),
            mask or Mask(),
            causal[index] if causal else True,
            spans.get(index, ()) if spans else (),
            prefixes[index] if prefixes else 0,
        )
        results.append(reference.attention(query, keys, values, scale, visible=visible, **score_changes)[0])
    return torch.cat(results)


def check_masks(model, layers, masks, causal=None, spans=None, prefixes=None, **setup):
    group = Group(model, layers, **setup)
    inputs = group.inputs()
    outputs = group.step(
        *inputs,
        causal=int32(causal) if causal and any(causal) else causal is None,
        mm_req_doc_ranges=spans,
        rswa_prefix_lens=int32(prefixes) if prefixes else None,
    )
    for output, mask in zip(outputs, masks, strict=True):
        mask = Mask(**mask)
        assert_rows_close(torch.cat(output), expected(inputs, mask=mask, causal=causal, spans=spans, prefixes=prefixes))
    return len(group.builder.attentions)


def check_root_alibi(model, slopes):
    group = Group(model, [{"alibi_slopes": slopes, "use_alibi_sqrt": True}])
    inputs = group.inputs()
    [output] = group.step(*inputs)
    assert_rows_close(torch.cat(output), expected(inputs, alibi_slopes=torch.tensor(slopes), alibi_sqrt=True))


def check_scales(model, cache_type, key_scales, value_scales, **shape):
    """Keys and values are as small or as large as their scales, so fp8 loses them if a scale is dropped.

    The second layer borrows the first one's cache, and has no scales of its own.
    """
    key_scales, value_scales = torch.tensor(key_scales), torch.tensor(value_scales)
    shape["scale"] = scale = 0.1 / key_scales.max().item()
    borrower = shape | {"kv_sharing_target_layer_name": "layers.0"}
    group = Group(model, [shape, borrower], {"kv_cache_dtype": cache_type})
    group.layers[0]._k_scale, group.layers[0]._v_scale = key_scales.to(DEVICE), value_scales.to(DEVICE)
    queries, keys, values = group.inputs()
    keys = [(key * key_scales.view(-1, 1)).half() for key in keys]
    values = [(value * value_scales.view(-1, 1)).half() for value in values]
    for output in group.step(queries, keys, values):
        assert_rows_close(torch.cat(output), expected((queries, keys, values), scale))


def check_quantised_queries(model, scales):
    group = Group(model, [{"query_pre_quantized": True}], {"kv_cache_dtype": "fp8"})
    group.layers[0]._q_scale = scales = torch.tensor(scales, dtype=torch.float32)
    by_head = scales.repeat_interleave(QUERY_HEADS // scales.numel())[:, None]
    queries, keys, values = inputs = group.inputs()
    [output] = group.step([(query / by_head).to(torch.float8_e4m3fn) for query in queries], keys, values)
    assert_rows_close(torch.cat(output), expected(inputs))


def check_fp8_queries(model, settings, rounded):
    """Returns the start-up line."""
    group = Group(model, [{}], {"kv_cache_dtype": "fp8", "additional_config": {"paged_prefill": settings}})
    queries, keys, values = group.inputs()
    queries = [torch.randn_like(query) for query in queries]
    [output] = group.step(queries, keys, values)
    seen = [round_rows_to_e4m3(query) for query in queries] if rounded else queries
    assert_rows_close(torch.cat(output), expected((seen, keys, values)))
    return group.builder.describe()


def check_skipping(model, settings):
    """The last key outweighs the others e^8 times, and the first half's values are large, so a skip shows.

    Returns the start-up line, the tally, and whether the output is the exact one.
    """
    group = Group(model, [{}], {"max_model_len": 1024, "additional_config": {"paged_prefill": settings}})
    queries, keys, values = inputs = group.inputs([(1, 256)])
    queries[0].fill_(1)
    keys[0].zero_()[-1] = 8 / (0.1 * HEAD_SIZE)
    values[0][:128] = 50
    [[output]] = group.step(*inputs)
    exact = torch.allclose(output.double(), expected(inputs), atol=0.01)
    if not exact:
        assert_rows_close(output, expected((queries, [keys[0][128:]], [values[0][128:]])))
    return group.builder.describe(), group.builder.tiles.tolist(), exact


def ask_for_fp8_queries_beside_a_stock_layer(model):
    settings = {"paged_prefill": {"fp8_queries": True}}
    group = Group(model, [{}, {}], {"kv_cache_dtype": "fp8", "additional_config": settings})
    ours, stock = group.layers
    ours.kv_cache_dtype, stock.attn_backend = "auto", TritonAttentionBackend
    plugin_layers.check_fp8_queries(group.builder.vllm_config)


def check_fused_output(model):
    group = Group(model, [{}])
    assert group.layers[0].impl.fused_output_quant_supported(kFp8StaticTensorSym)
    inputs, scale = group.inputs(), 0.003  # The largest outputs saturate.
    [output] = group.step(*inputs, output_scale=torch.tensor(scale, dtype=torch.float32, device=DEVICE))
    assert_fp8_rows_close(torch.cat(output), expected(inputs) / scale, torch.float16)


def is_decode_the_same_beside_others(model, batch_invariant):
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(batch_invariant))
    group = Group(model, [{}], {"max_model_len": 2048})
    inputs = group.inputs([(1, 1300), (40, 1300), (1, 1300)])
    [[beside_others, *_]] = group.step(*inputs)
    [[alone]] = group.step(*(parts[:1] for parts in inputs))
    return torch.equal(alone, beside_others)
