"""A vLLM engine that plays traffic when asked and is otherwise idle. It is meant for a `Remote` process."""

from __future__ import annotations

import asyncio
import os
import time
from typing import TYPE_CHECKING, Any

from ..engines import complaints, one_line
from ..remote import BadInputError
from .traffic import Outcome, Request, Traffic

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM


class Player:
    """Starts the engine with `vllm serve`'s defaults under `settings`."""

    def __init__(self, settings: dict[str, Any], longest_request: int) -> None:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        began = time.perf_counter()
        self._engine = _start(settings, longest_request)
        self._seconds = time.perf_counter() - began
        self._runner = asyncio.Runner()

    def describe(self) -> tuple[dict[str, Any], float]:
        """The settings that the engine arrived at, and the seconds that it took to import vLLM and start."""
        return _describe(self._engine), self._seconds

    def play(self, traffic: Traffic) -> Outcome:
        return self._runner.run(_play(self._engine, traffic))

    def close(self) -> None:
        with self._runner:
            self._engine.shutdown()


def _start(settings: dict[str, Any], longest_request: int) -> AsyncLLM:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM

    usage = UsageContext.OPENAI_API_SERVER
    try:
        config = AsyncEngineArgs(**settings).create_engine_config(usage)
    except complaints() as error:
        raise BadInputError(one_line(error)) from error
    if longest_request > (context := config.model_config.max_model_len):
        raise BadInputError(
            f"the traffic has a request of {longest_request} tokens but the model's context is {context}: "
            "leave it out with --only, or shrink it with --scale"
        )
    return AsyncLLM.from_vllm_config(config, usage_context=usage)


def _describe(engine: AsyncLLM) -> dict[str, Any]:
    import vllm
    from vllm.platforms import current_platform

    config = engine.vllm_config
    return {
        "vllm": vllm.__version__,
        "device": current_platform.get_device_name(),
        "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
        "max_num_seqs": config.scheduler_config.max_num_seqs,
        "block_size": config.cache_config.block_size,
        "num_gpu_blocks": config.cache_config.num_gpu_blocks,
        "cudagraph_mode": str(config.compilation_config.cudagraph_mode),
    }


async def _play(engine: AsyncLLM, traffic: Traffic) -> Outcome:
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    async def token_times(index: int, request: Request, prompt: list[int]) -> list[float]:
        await asyncio.sleep(start + request.arrival_s - time.perf_counter())
        sampling = SamplingParams(
            temperature=0,
            max_tokens=request.output,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        times: list[float] = []
        async for delta in engine.generate(tokens_input(prompt), sampling, f"{traffic.name}-{traffic.round}-{index}"):
            times += [time.perf_counter() - start] * len(delta.outputs[0].token_ids)
        if len(times) != request.output:
            raise RuntimeError(f"a request for {request.output} tokens got {len(times)}")
        return times

    requests, prompts = traffic.requests, traffic.prompts(engine.model_config.get_vocab_size())
    start = time.perf_counter()
    times = await asyncio.gather(*map(token_times, range(len(requests)), requests, prompts))
    return Outcome.from_token_times(requests, times)
