"""The `eval` command."""

# ruff: noqa: B006 (typer reads list defaults and never changes them)

import math
import os
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from ..bench.cases import Layout
from ..engines import (
    EngineArguments,
    LogDir,
    choose_device,
    device_name,
    loading,
    log_folder,
    one_line,
    parse_engine_arguments,
)
from ..options import JsonPath, fail, save
from ..remote import RemoteError
from .lineup import our_entrants, stock_entrants
from .prompts import built_in_prompts, read_prompts, with_shots
from .report import Figures, Report, Sample
from .verdict import judge
from .workload import make_workload


class Size(NamedTuple):
    limit: int
    new_tokens: int
    passkeys: int
    context: int | None


ON_GPU, ON_CPU = Size(128, 32, 5, None), Size(2, 2, 1, 320)
OWN_OPTIONS = {"model": "MODEL", "attention_backend": "--baseline", "max_model_len": "--context"}
LOSSY, TEXT = "Other engines to try", "Text"


def _size_option(field: str, least: int, text: str) -> typer.models.OptionInfo:
    usual = getattr(ON_GPU, field) or "the model's"
    shown = f"{usual}; {getattr(ON_CPU, field)} without a GPU"
    return typer.Option(min=least, help=text, show_default=shown, rich_help_panel=TEXT)


def command(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or a local folder.")],
    prompts: Annotated[
        Path | None,
        typer.Option(
            help="One prompt on each line, as text or, in a .jsonl file, as JSON.",
            show_default="Python's language reference",
            rich_help_panel=TEXT,
        ),
    ] = None,
    field: Annotated[
        list[str],
        typer.Option(
            help="The JSON field to read. Repeat it to join several.",
            show_default="prompt or text",
            rich_help_panel=TEXT,
        ),
    ] = [],
    shots: Annotated[
        int, typer.Option(min=0, help="Put this many of the first prompts before each other one.", rich_help_panel=TEXT)
    ] = 0,
    limit: Annotated[int | None, _size_option("limit", 1, "The most prompts to use.")] = None,
    new_tokens: Annotated[int | None, _size_option("new_tokens", 2, "Decode steps for each prompt.")] = None,
    passkeys: Annotated[int | None, _size_option("passkeys", 0, "Passkeys at each length.")] = None,
    context: Annotated[int | None, _size_option("context", 16, "The longest request, in tokens.")] = None,
    layout: Annotated[list[Layout], typer.Option(help="A cache layout. Repeatable.", rich_help_panel=LOSSY)] = [],
    kv_cache_dtype: Annotated[
        list[str], typer.Option(help="An 8-bit cache type, such as fp8. Repeatable.", rich_help_panel=LOSSY)
    ] = [],
    fp8_queries: Annotated[
        bool, typer.Option("--fp8-queries", help="Also each of those caches with fp8 queries.", rich_help_panel=LOSSY)
    ] = False,
    skip_softmax: Annotated[
        list[float], typer.Option(metavar="FACTOR", help="A skip-softmax factor. Repeatable.", rich_help_panel=LOSSY)
    ] = [],
    perplexity_budget: Annotated[
        float,
        typer.Option(min=0, help="The rise in perplexity that skip-softmax may cause.", rich_help_panel=LOSSY),
    ] = 0.01,
    baseline: Annotated[
        str | None,
        typer.Option(help="The backend to compare with.", show_default="FLASH_ATTN; Transformers without a GPU"),
    ] = None,
    second: Annotated[
        str | None,
        typer.Option(help="The backend whose distance from the baseline is the noise.", show_default="TRITON_ATTN"),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Engines to run at once.", show_default="as many as fit beside the first")
    ] = None,
    engine_args: EngineArguments = "{}",
    log_dir: LogDir = None,
    json_path: JsonPath = None,
) -> None:
    """Run a model on this backend and on stock ones, and judge whether its answers are the same. Exits 1 if not."""
    arguments = parse_engine_arguments(engine_args, OWN_OPTIONS)
    if field and not prompts:
        fail("--field needs --prompts")
    if not all(0 < factor < math.inf for factor in skip_softmax):
        fail("--skip-softmax must be positive and finite")
    report = Report(model)
    save(report, json_path)
    try:
        texts = with_shots(read_prompts(prompts, field) if prompts else built_in_prompts(), shots)
        on_gpu = choose_device()
        entrants = stock_entrants(baseline, second, on_gpu)
        entrants += our_entrants(entrants[1], layout, kv_cache_dtype, fp8_queries, skip_softmax)
    except ValueError as error:
        fail(error)
    given = {"limit": limit, "new_tokens": new_tokens, "passkeys": passkeys, "context": context}
    size = (ON_GPU if on_gpu else ON_CPU)._replace(**{key: value for key, value in given.items() if value is not None})

    announce = partial(typer.echo, err=True)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads would not survive the forks.
    with loading(model):
        from .preflight import check_entrants, open_model
        from .running import Evaluation

        config, encode = open_model(arguments := arguments | {"model": model, "max_model_len": size.context})
        check_entrants(entrants)
        workload = make_workload(texts[: size.limit], encode, config.max_model_len, size.new_tokens, size.passkeys)
        report.device, report.sample = device_name(on_gpu), Sample.of(workload)
    typer.echo(f"{model} on the {report.device}\n{report.sample}")

    answers = {}
    with log_folder(log_dir) as logs:
        try:
            for name, each in Evaluation(config, arguments, workload, on_gpu, logs, announce).run(entrants, jobs):
                answers[name] = each
                report.engines.append(Figures.of(name, each, answers[entrants[0].name], workload))
                save(report, json_path)
        except RemoteError as error:
            fail(f"{one_line(error)} ({f'see {error.log}' if log_dir else '--log-dir keeps its log'})", code=1)

    report.checks = judge(entrants, answers, workload, perplexity_budget)
    report.passed = all(check.verdict != "FAIL" for check in report.checks)
    save(report, json_path)
    typer.echo(f"\n{report.tables()}\n\n{report.conclusion()}")
    raise typer.Exit(0 if report.passed else 1)
