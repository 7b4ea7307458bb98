"""`workbench memorization`."""

from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.commands import (
    PATH,
    WorkbenchError,
    check_outputs,
    command,
    load_all,
    model_options,
    needs_loading,
    output_options,
    quiet_if_local,
    show,
)

_COUNT = click.IntRange(min=1)


@command(divisible=True)
@click.argument("models", nargs=-1, required=True)
@click.argument("text", type=PATH)
@click.option("--prefix", type=_COUNT, default=50, help="The tokens that the model is given.")
@click.option("--suffix", type=_COUNT, default=50, help="The tokens that it must reproduce.")
@click.option("--stride", type=_COUNT, default=50, help="From one window's start to the next.")
@click.option("--stride-unit", type=click.Choice(["tokens", "characters"]), default="tokens")
@click.option("--temperature", default=1.0, help="0 is greedy decoding.")
@click.option("--top-k", type=click.IntRange(min=0), default=40, help="0 keeps every token.")
@click.option("--control", type=PATH, help="Text that the models have not seen. By default a bundled essay.")
@click.option("--no-control", is_flag=True, help="Measure no control.")
@model_options
@output_options
def memorization(models: tuple[str, ...], text: Path, control: Path | None, no_control: bool, **options: Any) -> None:
    """Measure how likely one or more MODELS are to reproduce TEXT, a file or folder, word for word."""
    if control and no_control:
        raise WorkbenchError("--control and --no-control contradict each other. Give one.")
    check_outputs(options, [], [text, control])
    quiet_if_local(*models)
    sources: Any = models
    if needs_loading(options):
        sources = dict(zip(models, load_all(models, options), strict=True))
    results = wb.compare_extraction(
        sources,
        text,
        prefix=options["prefix"],
        suffix=options["suffix"],
        stride=options["stride"],
        stride_unit=options["stride_unit"],
        temperature=options["temperature"],
        top_k=options["top_k"] or None,
        control=control or not no_control,
    )
    # People see a single model by itself. The JSON has one shape, however many models there are.
    first = next(iter(results.models.values()))
    show(results, options, first if len(models) == 1 else results)
    if results.interrupted:
        raise KeyboardInterrupt
