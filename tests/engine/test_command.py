"""The installed package, as a user meets it from outside the checkout."""

import json
import os
import subprocess
import sys

import pytest
from models import greedy_tokens
from servers import LOOPBACK, SMOLLM2

NOT_A_USERS = ("TRITON_INTERPRET", "PAGED_PREFILL_CPU")


@pytest.fixture
def run(tmp_path):
    def run(*command, **variables):
        environment = {name: value for name, value in os.environ.items() if name not in NOT_A_USERS}
        environment |= LOOPBACK | variables
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_demo_on_the_cpu_gives_the_answer_of_transformers(run, tmp_path):
    from transformers import AutoTokenizer

    question, new_tokens = "What is the capital of France?", 7
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    [answer] = greedy_tokens(SMOLLM2, [prompt["input_ids"]], new_tokens)
    options = ["--model", SMOLLM2, "--prompt", question, "--max-tokens", str(new_tokens), "--json", "demo.json"]

    demo = run("vllm-paged-prefill", "demo", *options, CUDA_VISIBLE_DEVICES="")

    assert demo.returncode == 0, demo.stderr
    assert "Device  CPU" in demo.stdout
    assert f"layout BLHNC, page size 64, strides (page {30 * 3 * 64 * 128}, head 8192, token 128)" in demo.stdout
    assert f"> {question}\n{tokenizer.decode(answer)}\n" in demo.stdout
    transcript = json.loads((tmp_path / "demo.json").read_text())
    assert transcript["answers"] == [{"prompt": question, "answer": tokenizer.decode(answer)}]


@pytest.mark.xdist_group("offline")
def test_demo_says_in_one_line_that_a_model_cannot_chat(on_cpu, tiny_llama):
    outcome = on_cpu("commands.run", "demo", "--model", tiny_llama)

    [line] = outcome.errors.splitlines()
    assert (outcome.code, line.startswith(f"error: {tiny_llama}: "), "chat template" in line) == (2, True, True)


def test_the_command_starts_without_torch(run):
    check = "import sys, vllm_paged_prefill_plugin.cli; print({'torch', 'triton', 'vllm'} & set(sys.modules))"

    assert run(sys.executable, "-c", check).stdout == "set()\n"


def test_installing_only_adds_a_name(run):
    check = """
import sys
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum

load_general_plugins()
print(AttentionBackendEnum.PAGED_PREFILL.name, current_platform.is_out_of_tree())
print(*sorted(name for name in sys.modules if "paged_prefill" in name.split(".")[0] and "editable" not in name))
"""

    result = run(sys.executable, "-c", check)

    loaded = "vllm_paged_prefill_plugin vllm_paged_prefill_plugin.cpu"
    assert result.stdout.splitlines()[-2:] == ["PAGED_PREFILL False", loaded], result.stderr
