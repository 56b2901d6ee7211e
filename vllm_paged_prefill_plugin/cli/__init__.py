"""The `vllm-paged-prefill` command. Subcommands import torch and vLLM only when they run."""

import typer

from vllm_paged_prefill_plugin.cli import bench
from vllm_paged_prefill_plugin.cli.check.command import command as check_model
from vllm_paged_prefill_plugin.cli.demo import demo
from vllm_paged_prefill_plugin.cli.evaluation.command import command as evaluate

app = typer.Typer(
    help="Try and measure the PAGED_PREFILL attention backend for vLLM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo)
app.command("check")(check_model)
app.command("eval")(evaluate)
app.add_typer(bench.app, name="bench")
