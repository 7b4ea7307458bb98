"""`workbench audit`."""

from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.commands import (
    PATH,
    check_outputs,
    command,
    echo,
    load_all,
    model_options,
    output_options,
    read_columns,
    show,
)


@command()
@click.argument("before")
@click.argument("after")
@click.argument("examples", type=PATH, required=False)
@click.option("--folder", type=PATH, help="Keep the log and the repairs here, or go on from the log that is here.")
@click.option("--budget", type=click.FloatRange(min=0, min_open=True), default=900.0, help="In seconds.")
@click.option("--column", multiple=True, metavar="FIELD=NAME", help="Read a field of EXAMPLES from another column.")
@click.option("--seed", default=0)
@model_options
@output_options
def audit(
    before: str, after: str, examples: Path | None, folder: Path | None, budget: float, seed: int, **options: Any
) -> None:
    """Find what changed from BEFORE to AFTER, trace it to the training EXAMPLES, and offer a tested repair."""
    check_outputs(options, [folder], [examples])
    columns = read_columns(options["column"])
    old, new = load_all([before, after], options)
    report = wb.audit(old, new, examples, budget=budget, folder=folder, columns=columns, seed=seed)
    show(report, options)
    for number, finding in enumerate(report, 1):
        for claim in finding.claims:
            if (claim.about, claim.verdict) == ("repair", "confirmed"):
                training = claim.evidence[0]
                place = f"is in {report.log.repair_file(training.number)}" if folder else "is kept only with --folder"
                echo(f"The repair of finding {number} {place}.", err=True)
                break
    if report.interrupted:
        raise KeyboardInterrupt
