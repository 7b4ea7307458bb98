"""`workbench finetune` and `workbench influence`."""

from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.commands import (
    DTYPE,
    PATH,
    check_outputs,
    check_writable,
    command,
    echo,
    load,
    model_options,
    output_options,
    read_cases,
    read_columns,
    save_best_state,
    shared_options,
    show,
    show_both,
    write,
)

_COUNT = click.IntRange(min=1)


@command(divisible=True)
@click.argument("model")
@click.argument("examples", type=PATH)
@click.option("--out", type=PATH, required=True, help="The new folder for the checkpoint.")
@click.option("--save-dtype", type=DTYPE, help="By default the dtype in memory.")
@click.option("--epochs", type=_COUNT, default=4, help="Passes over the examples.")
@click.option("--batch-size", type=_COUNT, default=16, help="The examples in one step.")
@click.option("--learning-rate", type=float, help="By default it follows from the size of the weights.")
@click.option("--lora", type=_COUNT, metavar="RANK", help="Train adapters of this rank, and merge them.")
@click.option("--embeddings", is_flag=True, help="Train the token embeddings and the output head too.")
@click.option("--held-out", type=PATH, help="Other examples to measure on. By default none are held out.")
@click.option("--column", multiple=True, metavar="FIELD=NAME", help="Read a field from another column or a template.")
@click.option("--checkpoint", type=PATH, help="Save the run in this folder. The same command resumes from it.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the order of the examples.")
@model_options
@output_options
def finetune(
    model: str, examples: Path, out: Path, held_out: Path | None, checkpoint: Path | None, **shared: Any
) -> None:
    """Train MODEL on EXAMPLES: a file of conversations, instructions, completions or texts."""
    from workbench.toolkit import Diverged, check_destination, read_examples

    check_destination(out, model)
    check_outputs(shared, [out, checkpoint], [examples, held_out])
    columns = read_columns(shared["column"])
    all_examples = read_examples(examples, columns)
    held_examples = read_examples(held_out, columns) if held_out else None
    base = load(model, shared["revision"], shared)
    settings = {name: shared[name] for name in ("epochs", "batch_size", "learning_rate", "lora", "embeddings", "seed")}
    try:
        tuned = wb.finetune(base, all_examples, held_out=held_examples, checkpoint=checkpoint, **settings)
    except Diverged as error:
        raise save_best_state(error, out, shared["save_dtype"]) from None

    if tuned.report.interrupted and checkpoint:  # a written --out would stop the same command from resuming
        echo(f"Run the same command to resume from {checkpoint}.", err=True)
    else:
        write(lambda: tuned.save(out, dtype=shared["save_dtype"]))
    show(tuned.report, shared)
    if tuned.report.interrupted:
        raise KeyboardInterrupt


@command(divisible=True)
@click.argument("model")
@click.argument("examples", type=PATH)
@click.argument("cases", type=PATH)
@click.option(
    "--method",
    type=click.Choice(["unrolled", "ekfac", "gradient", "bm25"]),
    help="By default ekfac. unrolled needs a model from finetune.",
)
@click.option("--example-column", multiple=True, metavar="FIELD=NAME", help="As --column of finetune.")
@click.option("--mean", is_flag=True, help="Trace only the cases' mean margin, which is much faster.")
@click.option("--base", help="The model that the run started from, if it is not on the hub.")
@click.option(
    "--retrain", type=_COUNT, metavar="K", help="Test the scores: retrain without the K most harmful examples."
)
@click.option("--scores", type=PATH, help="Write every example, with its score, as CSV.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds EK-FAC's samples and the random controls.")
@shared_options
def influence(model: str, examples: Path, retrain: int | None, scores: Path | None, seed: int, **shared: Any) -> None:
    """Find which of the EXAMPLES raised or lowered MODEL's margins on CASES."""
    from workbench.studies.training_data.records import find_record
    from workbench.toolkit import read_examples

    if scores:
        check_writable(scores, overwrite=shared["overwrite"])
    check_outputs(shared, [scores], [examples, shared["cases"]])
    all_examples = read_examples(examples, read_columns(shared["example_column"]))
    cases = read_cases(shared)
    tuned = load(model, shared["revision"], shared)
    base = shared["base"]
    if retrain:
        base = find_record(tuned, all_examples, base).base  # so that a run that cannot be repeated fails first

    traced = wb.influence(
        tuned, all_examples, cases, method=shared["method"], mean=shared["mean"], base=base, seed=seed
    )
    if scores:
        write(lambda: traced.to_csv(scores, overwrite=shared["overwrite"]))
    retraining = None
    try:
        if retrain:
            retraining = traced.retrain(retrain, seed=seed)
    finally:  # the scores are shown even if their test fails
        show_both(traced, "retraining", retraining, shared)
    if retraining and retraining.interrupted:
        raise KeyboardInterrupt
