"""`workbench score` and `workbench diagnose`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.cli.shared import PATH, check_outputs, load, read_cases, shared_options, show
from workbench.support import launch
from workbench.support.storage import check_writable


@click.command()
@click.argument("model")
@click.argument("cases", type=PATH)
@shared_options
@click.option("--repair", type=PATH, help="Score with this saved repair applied.")
@click.option("--whole", is_flag=True, help="Compare whole answers, not their first differing tokens.")
def score(repair: Path | None, whole: bool, **shared: Any) -> None:
    """Show how often MODEL prefers the correct answer in CASES."""
    check_outputs(shared, [], [shared["cases"], repair])
    cases = read_cases(shared)
    saved = wb.Repair.load(repair) if repair else None
    model = load(shared["model"], shared["revision"], shared)
    with saved.applied(model) if saved else nullcontext():
        scores = wb.score(model, cases, whole=whole)
    show(scores, shared)


@click.command()
@click.argument("model")
@click.argument("cases", type=PATH)
@shared_options
@click.option("--save", type=PATH, help="Write the repair as JSON.")
@click.option("--bake", type=PATH, help="Write a repaired checkpoint into this new folder, if the repair holds.")
@click.option("--max-neurons", type=click.IntRange(min=1), default=32, help="The most neurons to zero.")
@click.option("--max-perplexity-rise", type=click.FloatRange(0, min_open=True), default=0.02, help="0.02 allows 2%.")
@click.option("--text", type=PATH, help="Ordinary text to protect, as a file or folder. By default the starter corpus.")
@click.option("--controls", type=click.IntRange(min=0), default=5, help="How many random neuron sets to compare with.")
@click.option(
    "--method", type=click.Choice(["gradient", "relp", "integrated"]), default="gradient", help="Attribution."
)
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the split, the controls and the intervals.")
def diagnose(save: Path | None, bake: Path | None, text: Path | None, seed: int, **shared: Any) -> None:
    """Find the neurons behind MODEL's errors in CASES, and test a repair."""
    from workbench.inputs.text import read_text

    if save:
        check_writable(save, overwrite=shared["overwrite"])
    if bake:
        check_writable(bake, folder=True)
    check_outputs(shared, [save, bake], [shared["cases"], text])
    split, passages = wb.split_cases(read_cases(shared), seed=seed), read_text(text)
    model = load(shared["model"], shared["revision"], shared)
    settings = {name: shared[name] for name in ("max_neurons", "max_perplexity_rise", "controls", "method")}
    try:
        found = wb.diagnose(model, split, text=passages, seed=seed, **settings)
    except KeyboardInterrupt as interruption:
        if (untested := getattr(interruption, "repair", None)) and launch.is_main():
            click.echo(f"Not tested on held-out cases: {untested!r}", err=True)
            _save(untested, save, shared)
        raise
    if not launch.is_main():
        return
    try:
        show(found, shared)
    finally:
        _save(found.repair, save, shared)
    if bake and found.verdict == "repaired":
        click.echo(f"Wrote {found.repair.bake(model, bake)}", err=True)
    elif bake:
        click.echo(f"No checkpoint was written, as the verdict is {found.verdict!r}.", err=True)


def _save(repair: "wb.Repair", path: Path | None, shared: dict[str, Any]) -> None:
    if path and repair.neurons:
        click.echo(f"Wrote {repair.save(path, overwrite=shared['overwrite'])}", err=True)
    elif path:
        click.echo(f"{path} was not written, as there is no repair.", err=True)
