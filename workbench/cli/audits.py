"""`workbench lineage` and `workbench memorization`."""

import json
from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.cli.shared import (
    PATH,
    check_outputs,
    load,
    load_all,
    model_options,
    output_options,
    quiet_if_local,
    write_figure,
)
from workbench.support import launch
from workbench.support.errors import WorkbenchError

_COUNT = click.IntRange(min=1)


@click.command()
@click.argument("models", nargs=-1, required=True)
@click.option(
    "--test",
    "tests",
    multiple=True,
    type=click.Choice(["weights", "activations", "robust", "permutation"]),
    help="Repeatable. By default the first three in turn, until one finds a relation.",
)
@click.option("--blocks", type=click.Choice(["all", "same"]), default="all", help="Which pairs of blocks to try.")
@click.option("--text", type=PATH, help="Text to run the models on. By default the starter corpus.")
@click.option("--alpha", default=0.001, help="The accepted chance of a false link.")
@click.option("--sampled-neurons", type=click.IntRange(min=0), default=512, help="Matched in each block; 0 for all.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the samples of neurons and the shuffles.")
@model_options
@output_options
def lineage(models: tuple[str, ...], tests: tuple[str, ...], sampled_neurons: int, **given: Any) -> None:
    """Test whether two or more MODELS were trained independently. --revision is that of the first."""
    if len(models) < 2:
        raise WorkbenchError("Give at least two models, as hub ids or folders.")
    check_outputs(given, [], [given["text"]])
    quiet_if_local(*models)
    settings = {name: given[name] for name in ("blocks", "text", "alpha", "seed")}
    settings |= {"tests": tests or None, "sampled_neurons": sampled_neurons or None}
    sources: Any = models
    if _needs_loading(given):
        revision = given["revision"]
        sources = {f"{models[0]}@{revision}" if revision else models[0]: load(models[0], revision, given)}
        sources |= {name: load(name, None, given) for name in models[1:]}
    found = wb.kinship(sources, **settings)
    _finish(found, found.pairs[0] if len(models) == 2 else found, given)


@click.command()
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
def memorization(models: tuple[str, ...], text: Path, control: Path | None, no_control: bool, **given: Any) -> None:
    """Measure how likely one or more MODELS are to reproduce TEXT, a file or folder, word for word."""
    if control and no_control:
        raise WorkbenchError("--control and --no-control contradict each other. Give one.")
    check_outputs(given, [], [text, control])
    quiet_if_local(*models)
    settings = {name: given[name] for name in ("prefix", "suffix", "stride", "stride_unit", "temperature")}
    sources: Any = dict(zip(models, load_all(models, given), strict=True)) if _needs_loading(given) else models
    found = wb.compare_extraction(
        sources, text, top_k=given["top_k"] or None, control=control or not no_control, **settings
    )
    _finish(found, found if len(models) > 1 else found[models[0]], given)


def _needs_loading(given: dict[str, Any]) -> bool:
    """Given names, the audits load each model only while they need it, with the default settings."""
    return any(given[name] for name in ("revision", "device", "dtype", "pass_tokens", "template_arg"))


def _finish(whole: Any, shown: Any, given: dict[str, Any]) -> None:
    """A lone pair or model is shown in detail. The JSON has one shape, however many there are."""
    if launch.is_main():
        click.echo(json.dumps(whole.to_dict()) if given["as_json"] else repr(shown))
        write_figure(shown, given)
    if whole.interrupted:
        raise KeyboardInterrupt
