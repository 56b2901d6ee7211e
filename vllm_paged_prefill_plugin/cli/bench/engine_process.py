"""A vLLM engine in a process of its own, which plays traffic when asked and is otherwise idle."""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .traffic import Outcome, Request, Traffic

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

SHUTDOWN_SECONDS = 15


class EngineError(Exception):
    def __init__(self, message: str, log: Path) -> None:
        super().__init__(message)
        self.log = log


class EngineProcess:
    """Starts the engine in the background, with `vllm serve`'s defaults under `settings`. Its output goes to `log`."""

    def __init__(self, settings: dict[str, Any], longest_request: int, log: Path) -> None:
        self.backend, self._log = settings["attention_backend"], log
        log.write_bytes(b"")
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, settings, longest_request, log))
        self._process.start()

    def wait_until_ready(self) -> tuple[dict[str, Any], float]:
        """Returns the settings that the engine arrived at, and the seconds that it took to import vLLM and start."""
        return self._receive()

    def play(self, traffic: Traffic) -> Outcome:
        self._connection.send(traffic)
        return self._receive()

    def close(self) -> None:
        self._process.terminate()
        self._process.join(SHUTDOWN_SECONDS)
        assert self._process.pid
        with suppress(ProcessLookupError):  # Whatever is left of the engine's own processes would hold the GPU.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()

    def _receive(self) -> Any:
        # vLLM's forked processes inherit the pipe, so it can outlive the process that answers on it.
        while not self._connection.poll(1):
            if not self._process.is_alive():
                raise EngineError(f"the {self.backend} engine exited with code {self._process.exitcode}", self._log)
        reply = self._connection.recv()
        if isinstance(reply, str):
            raise EngineError(f"the {self.backend} engine failed: {reply}", self._log)
        return reply


def _serve(connection: Connection, settings: dict[str, Any], longest_request: int, log: Path) -> None:
    os.setpgrp()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")

    try:
        began = time.perf_counter()
        engine = _start(settings, longest_request)
        seconds = time.perf_counter() - began
        with asyncio.Runner() as runner:
            try:
                connection.send((_describe(engine), seconds))
                while True:
                    connection.send(runner.run(_play(engine, connection.recv())))
            finally:
                engine.shutdown()
    except Exception as error:
        connection.send(f"{type(error).__name__}: {error}")


def _start(settings: dict[str, Any], longest_request: int) -> AsyncLLM:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM

    usage = UsageContext.OPENAI_API_SERVER
    config = AsyncEngineArgs(**settings).create_engine_config(usage)
    if longest_request > (context := config.model_config.max_model_len):
        raise ValueError(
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
