"""`workbench diff`."""

from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.commands import PATH, check_outputs, command, load_all, read_cases, shared_options, show


@command()
@click.argument("before")
@click.argument("after")
@click.option("--text", type=PATH, help="Text to look in too, such as a part of the training data.")
@click.option("--cases", type=PATH, help="Cases to look in too.")
@click.option("--samples", type=click.IntRange(min=4), default=64, help="More find rarer changes.")
@click.option("--seed", default=0)
@shared_options
def diff(before: str, after: str, text: Path | None, samples: int, seed: int, **options: Any) -> None:
    """Find what the model AFTER, such as a fine-tune or an adapter, says that the model BEFORE does not."""
    check_outputs(options, [], [text, options["cases"]])
    cases = read_cases(options) if options["cases"] else None
    old, new = load_all([before, after], options)
    found = wb.diff(old, new, text=text, cases=cases, samples=samples, seed=seed)
    show(found, options)
    if found.interrupted:
        raise KeyboardInterrupt
