import pytest
import torch
from batches import assert_rows_close
from comparing import assert_agrees, distance, of_transformers
from m3_model import M3
from test_gpu_models import NEW_TOKENS, SHARED_GPU, STOCK, ours

DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
VARIANTS = {
    "plain": {},
    "fp8": {"kv_cache_dtype": "fp8"},
    "speculating": {"speculative_config": DRAFTS},
    "no backend named": {"attention_backend": None},
}
STEPS = [
    [(1, 400), (1, 128), (4, 386), (3, 3)],  # New tokens and all tokens.
    [(1, 257), (0, 0)],  # Padded, as for a graph.
    [(2, 385), (2, 130)],  # Decodes, if the engine speculates.
]
LENGTHS = 1300, 400, 130, 9


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return M3.save(tmp_path_factory.mktemp("m3"))


@pytest.fixture(scope="module")
def findings(on_cpu, model, tmp_path_factory):
    wrapped = {"model": M3.save_multimodal_config(tmp_path_factory.mktemp("m3-vl")), "load_format": "dummy"}
    variants = VARIANTS | {"multimodal": wrapped | {"language_model_only": True}}
    small = M3.options | {"model": model, "max_num_batched_tokens": 12}
    rendezvous = tmp_path_factory.mktemp("ranks") / "rendezvous"
    return on_cpu("m3_rig.inspect", rendezvous, STEPS, {name: small | options for name, options in variants.items()})


def test_loading_the_plugin_does_not_import_the_model(on_cpu):
    assert on_cpu("m3_rig.modules_loaded_by_registering") == []


def test_a_class_that_the_user_registered_stays(on_cpu):
    assert on_cpu("m3_rig.class_after_registering_over", "torch.nn:Identity") == "Identity"


@pytest.mark.xdist_group("m3")
def test_only_our_backend_takes_over_the_sparse_layers(findings):
    assert findings["plain"].modules == findings["multimodal"].modules == {"vllm_paged_prefill_plugin.minimax_m3"}
    assert findings["no backend named"].modules == {"vllm.models.minimax_m3.common.sparse_attention"}


@pytest.mark.xdist_group("m3")
@pytest.mark.parametrize("variant", ["plain", "fp8", "speculating"])
def test_a_sparse_layer_attends_to_the_indexers_picks(findings, variant):
    for output, expected in findings[variant].outputs:
        assert_rows_close(torch.from_numpy(output), torch.from_numpy(expected))


@pytest.mark.xdist_group("m3")
def test_the_pass_that_sizes_the_cache_allocates_the_scratch(findings):
    assert findings["plain"].profiled_bytes >= findings["plain"].scratch_bytes > 0
    assert findings["no backend named"].profiled_bytes < findings["plain"].scratch_bytes


@pytest.fixture
def run(on_gpu, model):
    def run(**options):
        return on_gpu("m3_rig.run", model, M3.batches(LENGTHS), NEW_TOKENS, **SHARED_GPU | M3.options | options)

    return run


@pytest.mark.gpu
def test_the_model_agrees_with_stock(run, model):
    (mine, query_lens), (stock, stock_query_lens) = run(**ours()), run(**STOCK)

    assert {1, M3.options["max_num_batched_tokens"]} <= set(query_lens)
    assert stock_query_lens == []
    assert mine.graphs == "FULL_AND_PIECEWISE"
    assert_agrees(M3, model, M3.batches(LENGTHS), mine.answers, stock.answers)


@pytest.mark.gpu
def test_an_fp8_cache_loses_no_more_than_in_stock(run, model):
    def error(options):
        result, _ = run(kv_cache_dtype="fp8", **options)
        return distance(result.answers, of_transformers(M3, model, M3.batches(LENGTHS), result.answers))

    mine, stock = error(ours()), error(STOCK)

    print(f"fp8: {mine:.5f} from float32, and stock {stock:.5f}")
    assert mine <= 1.2 * stock
