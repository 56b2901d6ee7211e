"""Runs requests through `LLM`, on either device. Reach it through the `on_cpu` and `on_gpu` fixtures."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from vllm import LLM, ModelRegistry, PoolingParams, SamplingParams
from vllm.config import PoolerConfig

SMALL_ENGINE = {
    "attention_backend": "PAGED_PREFILL",
    "skip_tokenizer_init": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,
    "block_size": 16,
    "kv_cache_memory_bytes": 2**24,
    "disable_log_stats": False,
}


def start(model, environment=None, **options):
    os.environ.update(environment or {})
    [architecture] = json.loads(Path(model, "config.json").read_text())["architectures"]
    # Given the class, vLLM need not start another interpreter to inspect it.
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    if "pooler_config" in options:
        options["pooler_config"] = PoolerConfig(**options["pooler_config"])
    llm = LLM(model, **SMALL_ENGINE | options)
    if options.get("jit_monitor_mode") == "error":
        _monitor_only_our_kernels()
    return llm


def _monitor_only_our_kernels():
    """Some models compile kernels of vLLM's own after warm-up, whatever the backend."""
    from triton import knobs
    from vllm.utils import jit_monitor

    assert jit_monitor.is_active()
    monitor = knobs.runtime.jit_post_compile_hook
    knobs.runtime.jit_post_compile_hook = lambda **event: (
        monitor(**event) if event["fn"].module.startswith("paged_prefill") else None
    )


def answer(llm, requests, new_tokens, score_prompts):
    """For each request its tokens, and figures by (row, column) of the table that Transformers would give."""
    if llm.model_config.runner_type == "pooling":
        hidden_states = PoolingParams(use_activation=False)
        return [
            SimpleNamespace(
                tokens=result.prompt_token_ids,
                figures=dict(np.ndenumerate(result.outputs.data.float().numpy())),
            )
            for result in llm.encode(requests, hidden_states, pooling_task="token_embed", use_tqdm=False)
        ]
    # These are the numbers of log-probabilities that vLLM's warm-up compiles its sampler for.
    logprobs = {"logprobs": 5, "prompt_logprobs": 1 if score_prompts else None}
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **logprobs)
    return [_answer_of(result) for result in llm.generate(requests, sampling, use_tqdm=False)]


def _answer_of(result):
    prompt, [completion] = result.prompt_token_ids, result.outputs
    steps = [*(result.prompt_logprobs or [None] * len(prompt)), *completion.logprobs][1:]
    return SimpleNamespace(
        tokens=[*prompt, *completion.token_ids],
        figures={
            (row, token): entry.logprob for row, step in enumerate(steps) for token, entry in (step or {}).items()
        },
        cached=result.num_cached_tokens,
    )


def run(model, batches, new_tokens, score_prompts=True, **options):
    """Scores only the prompts of the first batch, since a scored prompt may not hit any cache."""
    llm = start(model, **options)
    answers = []
    for batch in batches:
        answers += answer(llm, batch, new_tokens, score_prompts and not answers)
    counters = {metric.name: metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}
    graphs = llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.name
    return SimpleNamespace(answers=answers, counters=counters, graphs=graphs)


def run_around_sleep(model, requests, new_tokens, **options):
    llm = start(model, enable_sleep_mode=True, **options)
    before = answer(llm, requests, new_tokens, score_prompts=True)
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("reload_weights")
    return before, answer(llm, requests, new_tokens, score_prompts=True)
