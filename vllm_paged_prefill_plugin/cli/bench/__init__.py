"""`vllm-paged-prefill bench`. PyTorch and vLLM are imported only once a command runs."""

import typer

from . import engine, kernels, wrappers

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.command("kernels")(kernels.command)
app.command("flashinfer")(wrappers.command)
app.command("engine")(engine.command)


@app.callback()
def bench() -> None:
    """Measure this backend against the ones that vLLM ships."""
