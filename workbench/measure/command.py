"""`workbench score` and `workbench evaluate`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.commands import (
    PATH,
    check_outputs,
    check_writable,
    command,
    load,
    read_cases,
    shared_options,
    show,
    write,
)


@command()
@click.argument("model")
@click.argument("cases", type=PATH)
@shared_options
@click.option("--repair", type=PATH, help="Score with this saved repair applied.")
@click.option("--whole", is_flag=True, help="Compare whole answers, not their first differing tokens.")
def score(repair: Path | None, whole: bool, **shared: Any) -> None:
    """Show how often MODEL prefers the correct answer in CASES."""
    check_outputs(shared, [], [shared["cases"], repair])
    cases = read_cases(shared)
    with _repaired_model(repair, shared) as model:
        scores = wb.score(model, cases, whole=whole)
    show(scores, shared)


@command()
@click.argument("model")
@click.argument("cases", type=PATH)
@shared_options
@click.option("--repair", type=PATH, help="Reply with this saved repair applied.")
@click.option(
    "--check", type=click.Choice(["exact", "number", "letter"]), help="By default it follows from the answers."
)
@click.option("--reader", help="A model, such as google/flan-t5-base, to settle replies that cannot be read.")
@click.option("--samples", type=click.IntRange(min=1), default=1, help="Replies to each case. One is greedy.")
@click.option("--temperature", type=click.FloatRange(min=0), help="By default 0.7 for several samples.")
@click.option("--max-new-tokens", type=click.IntRange(min=1), help="By default it follows from the answers.")
@click.option("--budget", type=click.IntRange(min=1), help="Make the model reason for exactly this many tokens.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the samples.")
@click.option("--replies", type=PATH, help="Write every reply, with its outcome, as CSV.")
def evaluate(repair: Path | None, replies: Path | None, **shared: Any) -> None:
    """Judge what MODEL replies to CASES."""
    if replies:
        check_writable(replies, overwrite=shared["overwrite"])
    check_outputs(shared, [replies], [shared["cases"], repair])
    cases = read_cases(shared)
    names = ("check", "reader", "samples", "temperature", "max_new_tokens", "budget", "seed")
    settings = {name: shared[name] for name in names}
    with _repaired_model(repair, shared) as model:
        evaluation = wb.evaluate(model, cases, **settings)
    if replies:
        write(lambda: evaluation.to_csv(replies, overwrite=shared["overwrite"]))
    show(evaluation, shared)
    if evaluation.interrupted:
        raise KeyboardInterrupt


@contextmanager
def _repaired_model(path: Path | None, shared: dict[str, Any]) -> Iterator["wb.Model"]:
    """MODEL, with any saved repair applied for the block. The repair is read first, as that is quicker to fail."""
    repair = wb.Repair.load(path) if path else None
    model = load(shared["model"], shared["revision"], shared)
    with repair.applied(model) if repair else nullcontext():
        yield model
