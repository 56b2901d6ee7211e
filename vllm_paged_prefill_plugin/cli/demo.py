"""Answers a few prompts with the real engine, on a cache whose layers are interleaved."""

import os
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.markup import escape

from vllm_paged_prefill_plugin import BACKEND_NAME

from .engines import choose_device, describe_layer_groups, device_name, loading, prepare_greedy_engine
from .options import JsonPath, save

if TYPE_CHECKING:
    from vllm import LLM

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPTS = ["What is the capital of France?", "What colour is the sky?"]
INTERLEAVED_LAYOUT = "BLHNC"
CONTEXT = 2048
CACHE_BYTES = 512 * 2**20


@dataclass
class Transcript:
    """The content of a `--json` file."""

    model: str
    device: str = ""
    backend: list[str] = field(default_factory=list)
    answers: list[dict[str, str]] = field(default_factory=list)
    seconds: float | None = None


def demo(
    model: Annotated[str, typer.Option(help="A chat model: a Hugging Face name or a local folder.")] = DEFAULT_MODEL,
    prompt: Annotated[list[str] | None, typer.Option(help="A question to ask. Repeat it for more.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 10,
    json_path: JsonPath = None,
) -> None:
    """Answer prompts with vLLM and this backend on a layer-interleaved KV cache, on the GPU if there is one."""
    console = Console(highlight=False, soft_wrap=True)
    transcript = Transcript(model)
    save(transcript, json_path)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    transcript.device = device_name(choose_device())
    console.print(f"[bold]Device[/]  {transcript.device}")
    console.print(f"[bold]Model[/]   {escape(model)}")
    console.print("Starting the engine")
    with loading(model):
        llm = _start_engine(model)
    transcript.backend = llm.collective_rpc(describe_layer_groups)[0]
    for description in transcript.backend:
        console.print(f"[bold]Backend[/] {escape(description)}")

    from vllm import SamplingParams

    prompts = prompt or DEFAULT_PROMPTS
    conversations: list[Any] = [[{"role": "user", "content": text}] for text in prompts]
    started = time.perf_counter()
    with loading(model), console.status("Generating"):
        results = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=max_tokens), use_tqdm=False)
    transcript.seconds = seconds = time.perf_counter() - started
    for text, result in zip(prompts, results, strict=True):
        answer = result.outputs[0].text.strip()
        transcript.answers.append({"prompt": text, "answer": answer})
        console.print(f"\n[bold]> {escape(text)}[/]\n{escape(answer)}")
    save(transcript, json_path)
    console.print(f"\n{sum(len(result.outputs[0].token_ids) for result in results)} tokens in {seconds:.1f} s")


def _start_engine(model: str) -> "LLM":
    os.environ.setdefault("VLLM_KV_CACHE_LAYOUT", INTERLEAVED_LAYOUT)
    prepare_greedy_engine()

    from vllm import LLM

    return LLM(
        model,
        attention_backend=BACKEND_NAME,
        max_model_len=CONTEXT,
        kv_cache_memory_bytes=CACHE_BYTES,
        gpu_memory_utilization=0.05,  # With the cache's size given, this is only the share that must be free.
        max_num_seqs=8,
        enforce_eager=True,  # Compiling the model would take far longer than the answers do.
        use_tqdm_on_load=False,
    )
