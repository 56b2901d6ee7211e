"""The `bench engine` command."""

import multiprocessing
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from vllm_paged_prefill_plugin import BACKEND_NAME

from ..engines import EngineArguments, LogDir, log_folder, parse_engine_arguments
from ..options import JsonPath, fail, save
from ..remote import BadInputError, Remote, RemoteError
from ..tables import markdown
from .options import Only, require_gpu, select
from .player import Player
from .traffic import TRAFFICS, Outcome, Traffic

BUILT_IN_MODEL = "llama-3.1-8b"
# `chat`, the largest traffic, needs 18 GiB. Two engines with this much each fit in an 80 GB GPU.
BUILT_IN_KV_CACHE_GIB = 18.25
WARM_UP_SCALE = 0.25
LOG_LINES_ON_FAILURE = 40
OWN_OPTIONS = {"model": "--model", "attention_backend": "--baseline", "kv_cache_memory_bytes": "--kv-cache-gib"}


@dataclass
class Side:
    """One backend's part of the comparison: the settings its engine arrived at, and each traffic's rounds."""

    backend: str
    engine: dict[str, Any] = field(default_factory=dict)
    outcomes: dict[str, list[Outcome]] = field(default_factory=dict)
    start_up_seconds: float | None = None


@dataclass(frozen=True)
class Comparison:
    """The content of a `--json` file."""

    model: str
    scale: float
    side_by_side: bool
    baseline: Side
    ours: Side

    def table(self) -> str:
        """Medians over the rounds. The speed-up is the ratio of median times, with its range round by round."""
        rows = []
        for name, outcomes in self.ours.outcomes.items():
            theirs = self.baseline.outcomes[name]
            overall = median(o.seconds for o in theirs) / median(o.seconds for o in outcomes)
            ratios = [a.seconds / b.seconds for a, b in zip(theirs, outcomes, strict=True)]
            speedup = f"{overall:.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
            rows.append([f"{name}, {self.baseline.backend}", *_figures(theirs), ""])
            rows.append([f"{name}, {self.ours.backend}", *_figures(outcomes), speedup])
        throughput = ["seconds", "tokens/s", "output tokens/s"]
        latency = ["first token ms", "p99", "per token ms", "p99"]
        return markdown(["traffic, backend", *throughput, *latency, "speed-up (range)"], rows)

    def footer(self) -> str:
        times = ", ".join(f"{side.backend} {side.start_up_seconds:.1f} s" for side in (self.baseline, self.ours))
        order = "both at once" if self.side_by_side else "in turn"
        return f"Start-up, {order}: {times}. A first run includes compiling, so repeat it to compare warm starts."


def command(
    model: Annotated[
        str | None, typer.Option(help="A model's name or folder.", show_default="Llama-3.1-8B's shape, dummy weights")
    ] = None,
    baseline: Annotated[str, typer.Option(help="The attention backend to compare with.")] = "FLASH_ATTN",
    only: Only = "",
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds of each traffic.")] = 3,
    scale: Annotated[float, typer.Option(min=0.001, max=1, help="Shrink request counts and lengths by this.")] = 1.0,
    kv_cache_gib: Annotated[
        float | None,
        typer.Option(
            min=0.001,
            help="Each engine's KV cache. With a size, the engines share the GPU and their rounds alternate.",
            show_default=f"{BUILT_IN_KV_CACHE_GIB} for the built-in model",
        ),
    ] = None,
    in_turn: Annotated[bool, typer.Option("--in-turn", help="Start one engine at a time, on the whole GPU.")] = False,
    engine_args: EngineArguments = "{}",
    log_dir: LogDir = None,
    json_path: JsonPath = None,
) -> None:
    """Send the same traffic (agents, chat, long, steady) through vLLM with this backend and with a stock one."""
    names = sorted(select(TRAFFICS, only))
    overrides = parse_engine_arguments(engine_args, OWN_OPTIONS)
    if model is None and kv_cache_gib is None and not in_turn:
        kv_cache_gib = BUILT_IN_KV_CACHE_GIB
    side_by_side = kv_cache_gib is not None and not in_turn
    comparison = Comparison(model or BUILT_IN_MODEL, scale, side_by_side, Side(baseline), Side(BACKEND_NAME))
    save(comparison, json_path)
    require_gpu("engine")

    sides = {"baseline": comparison.baseline, "ours": comparison.ours}
    settings = _settings(model, kv_cache_gib) | overrides
    with log_folder(log_dir) as logs:
        try:
            for group in [list(sides)] if side_by_side else [[label] for label in sides]:
                logged = {logs / f"{label}.log": sides[label] for label in group}
                _run_together(logged, settings, names, rounds, comparison, json_path)
        except BadInputError as error:
            fail(f"{comparison.model}: {error}")
        except RemoteError as error:
            log = error.log.read_text(errors="replace")
            typer.echo("\n".join(log.splitlines()[-LOG_LINES_ON_FAILURE:]), err=True)
            crowded = side_by_side and "out of memory" in log
            fail(f"{error}{' (two engines do not fit in this GPU: pass --in-turn)' if crowded else ''}", code=1)
    typer.echo(f"\n{comparison.model}, median of {rounds} rounds\n\n{comparison.table()}\n\n{comparison.footer()}")


def _run_together(
    sides: dict[Path, Side],
    settings: dict[str, Any],
    names: Sequence[str],
    rounds: int,
    comparison: Comparison,
    json_path: Path | None,
) -> None:
    """Start an engine for each side, logging to its path, then let them take turns at every traffic."""
    longest = max(request.length for name in names for request in Traffic(name, 0, comparison.scale).requests)
    with ExitStack() as stack:
        engines = []
        for log, side in sides.items():
            typer.echo(f"starting {side.backend}")
            player = partial(Player, settings | {"attention_backend": side.backend}, longest)
            process = Remote(f"the {side.backend} engine", player, log, multiprocessing.get_context("spawn"))
            engines.append((side, stack.enter_context(closing(process))))
        for side, engine in engines:
            side.engine, side.start_up_seconds = engine.call("describe")
            typer.echo(f"{side.backend}: {', '.join(f'{key}={value}' for key, value in side.engine.items())}")
            for name in names:
                engine.call("play", Traffic(name, 0, comparison.scale * WARM_UP_SCALE))

        for number in range(1, rounds + 1):
            for name in names:
                for side, engine in engines:
                    outcome = engine.call("play", Traffic(name, number, comparison.scale))
                    side.outcomes.setdefault(name, []).append(outcome)
                    save(comparison, json_path)
                    typer.echo(f"round {number}, {name}, {side.backend}: {outcome.seconds:.3f} s")
            engines.reverse()  # Whichever goes second meets a warmer GPU.


def _settings(model: str | None, kv_cache_gib: float | None) -> dict[str, Any]:
    settings: dict[str, Any] = {"model": model, "skip_tokenizer_init": True}
    if model is None:
        # The path is part of the key to vLLM's compile cache, so it must be the same in every run.
        settings |= {"model": str(files(__package__) / BUILT_IN_MODEL), "load_format": "dummy"}
    if kv_cache_gib is not None:
        # Beside an explicit size, the utilisation only sets how much of the GPU must be free at start-up.
        settings |= {"kv_cache_memory_bytes": int(kv_cache_gib * 2**30), "gpu_memory_utilization": 0.1}
    return settings


def _figures(outcomes: Sequence[Outcome]) -> list[str]:
    def latencies(pairs: Sequence[tuple[float, float] | None]) -> list[str]:
        return [f"{median(column):.1f}" for column in zip(*filter(None, pairs), strict=True)] or ["", ""]

    return [
        f"{median(o.seconds for o in outcomes):.3f}",
        f"{median(o.tokens_per_s for o in outcomes):.0f}",
        f"{median(o.output_tokens_per_s for o in outcomes):.0f}",
        *latencies([o.first_token_ms for o in outcomes]),
        *latencies([o.per_token_ms for o in outcomes]),
    ]
