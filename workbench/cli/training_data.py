"""`workbench finetune` and `workbench influence`."""

import json
from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.cli.shared import (
    DTYPE,
    PATH,
    check_outputs,
    load,
    model_options,
    output_options,
    read_cases,
    read_columns,
    save_best_state,
    shared_options,
    show,
    write_figure,
)
from workbench.support import launch
from workbench.support.storage import check_writable

_COUNT = click.IntRange(min=1)


@click.command()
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
    model: str, examples: Path, out: Path, held_out: Path | None, checkpoint: Path | None, **given: Any
) -> None:
    """Train MODEL on EXAMPLES: a file of conversations, instructions, completions or texts."""
    from workbench.inputs.examples import read_examples
    from workbench.loading.saving import check_destination
    from workbench.training.loop import Diverged

    check_destination(out, model)
    check_outputs(given, [out, checkpoint], [examples, held_out])
    settings = {name: given[name] for name in ("epochs", "batch_size", "learning_rate", "lora", "embeddings", "seed")}
    columns = read_columns(given["column"])
    listed = read_examples(examples, columns)
    settings["held_out"] = read_examples(held_out, columns) if held_out else None
    try:
        tuned = wb.finetune(load(model, given["revision"], given), listed, checkpoint=checkpoint, **settings)
    except Diverged as error:
        raise save_best_state(error, out, given["save_dtype"]) from None
    if launch.is_main():
        if tuned.report.interrupted and checkpoint:  # a written --out would stop the same command from resuming
            click.echo(f"Run the same command to resume from {checkpoint}.", err=True)
        else:
            click.echo(f"Wrote {tuned.save(out, dtype=given['save_dtype'])}", err=True)
        show(tuned.report, given)
    if tuned.report.interrupted:
        raise KeyboardInterrupt


@click.command()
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
def influence(model: str, examples: Path, retrain: int | None, scores: Path | None, seed: int, **given: Any) -> None:
    """Find which of the EXAMPLES raised or lowered MODEL's margins on CASES."""
    from workbench.inputs.examples import read_examples
    from workbench.training_data.records import find_record

    if scores:
        check_writable(scores, overwrite=given["overwrite"])
    check_outputs(given, [scores], [examples, given["cases"]])
    listed, cases = read_examples(examples, read_columns(given["example_column"])), read_cases(given)
    loaded, base = load(model, given["revision"], given), given["base"]
    if retrain:
        base = find_record(loaded, listed, base).base  # so that a run that cannot be repeated fails first
    found = wb.influence(loaded, listed, cases, method=given["method"], mean=given["mean"], base=base, seed=seed)
    if scores and launch.is_main():
        click.echo(f"Wrote {found.to_csv(scores, overwrite=given['overwrite'])}", err=True)
    tested = None
    try:
        tested = found.retrain(retrain, seed=seed) if retrain else None
    finally:
        if launch.is_main():
            as_json = json.dumps(found.to_dict() | ({"retraining": tested.to_dict()} if tested else {}))
            click.echo(as_json if given["as_json"] else "\n\n".join(repr(each) for each in (found, tested) if each))
            write_figure(found, given, tested)
    if tested and tested.interrupted:
        raise KeyboardInterrupt
