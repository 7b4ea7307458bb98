"""`workbench lineage`."""

from typing import Any

import click

import workbench as wb
from workbench.commands import (
    PATH,
    WorkbenchError,
    check_outputs,
    command,
    load,
    model_options,
    needs_loading,
    output_options,
    quiet_if_local,
    show,
)


@command()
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
def lineage(models: tuple[str, ...], **options: Any) -> None:
    """Test whether two or more MODELS were trained independently. --revision is that of the first."""
    if len(models) < 2:
        raise WorkbenchError("Give at least two models, as hub ids or folders.")
    check_outputs(options, [], [options["text"]])
    quiet_if_local(*models)
    kinship = wb.kinship(
        _load_by_name(models, options) if needs_loading(options) else models,
        tests=options["tests"] or None,
        blocks=options["blocks"],
        text=options["text"],
        alpha=options["alpha"],
        sampled_neurons=options["sampled_neurons"] or None,
        seed=options["seed"],
    )
    # People see a single pair by itself. The JSON has one shape, however many models there are.
    show(kinship, options, kinship.pairs[0] if len(models) == 2 else kinship)
    if kinship.interrupted:
        raise KeyboardInterrupt


def _load_by_name(names: tuple[str, ...], options: dict[str, Any]) -> "dict[str, wb.Model]":
    """The first model's name shows its revision, so that it can be compared with another revision of itself."""
    first, *others = names
    revision = options["revision"]
    first_name = f"{first}@{revision}" if revision else first
    models = {first_name: load(first, revision, options)}
    for name in others:
        models[name] = load(name, None, options)
    return models
