"""`vllm-paged-prefill check`, given only a config.json."""

import json

import pytest
import transformers
from families import DECODER, FAMILIES

pytestmark = pytest.mark.xdist_group("offline")


@pytest.fixture
def config_of(tmp_path):
    def config_of(architecture="LlamaForCausalLM", settings=DECODER, **more):
        config = getattr(transformers, architecture).config_class(**settings).to_dict()
        path = tmp_path / "any name.json"
        path.write_text(json.dumps(config | {"architectures": [architecture], "dtype": "bfloat16"} | more))
        return path

    return config_of


def kinds(outcome):
    return {kind["description"]: len(kind["layers"]) for kind in outcome.report["kinds"]}


def test_each_kind_of_layer_of_a_model_too_large_to_hold_is_measured(on_cpu, config_of):
    """gpt-oss-120b, whose quantised experts have no kernel for a CPU."""
    config = config_of("GptOssForCausalLM", {}, quantization_config={"quant_method": "mxfp4"})

    outcome = on_cpu("commands.run", "check", config, "--tensor-parallel-size", 8, "--kv-cache-dtype", "fp8")

    shape = "causal, 8 query and 1 KV heads of size 64, bfloat16"
    assert kinds(outcome) == {
        f"{shape}, window 128, sinks, fp8_e4m3 cache, page size 64": 18,
        f"{shape}, sinks, fp8_e4m3 cache, page size 64": 18,
    }
    for kind in outcome.report["kinds"]:
        assert 0 < kind["measurements"][0]["error"] < 0.01
    assert outcome.output.count("Supported, by the portable kernel.") == 2
    assert (outcome.code, outcome.report["passed"]) == (0, True)


@pytest.mark.parametrize(("name", "words"), [("bloom", "alibi linear"), ("lfm2", "which runs on SHORT_CONV")])
def test_features_come_from_the_models_own_code(on_cpu, config_of, name, words):
    outcome = on_cpu("commands.run", "check", config_of(FAMILIES[name].architecture, FAMILIES[name].config))

    assert words in outcome.output
    assert outcome.code == 0


@pytest.mark.parametrize(
    ("model", "reason"),
    [(("LlamaForCausalLM", DECODER | {"head_dim": 84}), "head_size not"), (("DeepseekV3ForCausalLM", {}), "MLA not")],
    ids=["head size", "MLA"],
)
def test_a_refusal_gives_its_reason_and_a_way_out(on_cpu, config_of, model, reason):
    outcome = on_cpu("commands.run", "check", config_of(*model))

    [kind] = outcome.report["kinds"]
    assert reason in kind["fault"]
    assert "Use --attention-backend TRITON_" in kind["fault"]
    assert (outcome.code, outcome.report["passed"]) == (1, False)


def test_a_wrong_kernel_fails(on_cpu, config_of):
    outcome = on_cpu("commands.run_with_fault_in_every_layer", "check", config_of())

    assert outcome.code == 1
    assert outcome.output.endswith("FAIL: 1 of 1 kinds of layer\n")


def test_a_file_that_is_no_config_gets_one_line(on_cpu, tmp_path):
    (path := tmp_path / "config.json").write_text("{")

    outcome = on_cpu("commands.run", "check", path)

    [line] = outcome.errors.splitlines()
    assert (outcome.code, line.startswith(f"error: {path}: ")) == (2, True)


@pytest.mark.gpu
def test_on_a_gpu_every_step_is_timed_beside_a_stock_kernel(on_gpu, config_of):
    outcome = on_gpu("commands.run", "check", config_of())

    [kind] = outcome.report["kinds"]
    assert len(kind["measurements"]) == 4
    for step in kind["measurements"]:
        assert min(step["us"], step["stock_us"]) > 0
        assert max(step["error"], step["stock_error"]) < 0.01
    assert outcome.code == 0
