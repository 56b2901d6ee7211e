"""Each family of models on the CPU engine, against Transformers."""

import pytest
from comparing import assert_agrees
from families import FAMILIES

LENGTHS, NEW_TOKENS = (70, 37, 9), 3
NEED_A_GPU = {"gpt-oss"}  # vLLM's experts do. Granite has the same attention.


@pytest.fixture
def check(on_cpu, saved):
    def check(name, lengths=LENGTHS, **options):
        family, batches = FAMILIES[name], FAMILIES[name].batches(lengths)
        run = on_cpu("engines.run", saved(name), batches, NEW_TOKENS, **family.options | options)
        assert_agrees(family, saved(name), batches, run.answers)
        return run

    return check


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in NEED_A_GPU])
def test_family_matches_transformers(check, name):
    check(name)


def test_tensor_parallel_ranks_keep_their_own_alibi_slopes(check):
    check("bloom", (30,), tensor_parallel_size=2)


def test_pipeline_stages(check):
    check("mistral", (40, 9), pipeline_parallel_size=2)


@pytest.mark.parametrize(
    ("name", "lengths", "options"),
    [
        ("qwen", (7,), {"cp_kv_cache_interleave_size": 4, "dcp_comm_backend": "a2a"}),
        ("granite", (36,), {"disable_hybrid_kv_cache_manager": True}),  # vLLM's manager cannot shard a window's pages.
    ],
)
def test_decode_context_parallel_ranks(check, name, lengths, options):
    """The prompts are short because vLLM's combine takes one interpreted program for each token and head."""
    check(name, lengths, tensor_parallel_size=2, decode_context_parallel_size=2, **options)


def test_a_connector_carries_interleaved_pages_from_one_engine_to_another(check, tmp_path):
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
    }
    options = {"kv_transfer_config": connector, "enable_prefix_caching": False, "max_num_batched_tokens": 128}

    writer = check("llama", environment={"VLLM_KV_CACHE_LAYOUT": "BLHNC"}, **options)
    reader = check("llama", environment={"VLLM_KV_CACHE_LAYOUT": "BLHNC"}, score_prompts=False, **options)

    assert [answer.cached for answer in writer.answers[:3]] == [0, 0, 0]
    assert [answer.cached for answer in reader.answers[:3]] == [64, 32, 0]
