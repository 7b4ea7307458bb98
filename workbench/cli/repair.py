"""`workbench score`, `evaluate` and `diagnose`."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.cli.shared import PATH, check_outputs, load, read_cases, shared_options, show, write_figure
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
    saved = wb.Repair.load(repair) if repair else None
    model = load(shared["model"], shared["revision"], shared)
    names = ("check", "reader", "samples", "temperature", "max_new_tokens", "budget", "seed")
    settings = {name: shared[name] for name in names}
    with saved.applied(model) if saved else nullcontext():
        found = wb.evaluate(model, cases, **settings)
    if replies:
        click.echo(f"Wrote {found.to_csv(replies, overwrite=shared['overwrite'])}", err=True)
    show(found, shared)
    if found.interrupted:
        raise KeyboardInterrupt


@click.command()
@click.argument("model")
@click.argument("cases", type=PATH)
@shared_options
@click.option("--save", type=PATH, help="Write the repair as JSON.")
@click.option("--bake", type=PATH, help="Write a repaired checkpoint into this new folder, if the repair holds.")
@click.option("--max-neurons", type=click.IntRange(min=1), default=32, help="The most units to change.")
@click.option("--keep", type=PATH, help="Other cases, which must not get worse. They are read like CASES.")
@click.option("--heads", is_flag=True, help="Let the search change attention heads too.")
@click.option("--experts", is_flag=True, help="Let it change whole experts too, in a mixture of experts.")
@click.option("--scale", "scales", type=float, multiple=True, default=[0.0], help="A factor that the search may use.")
@click.option("--rivals", is_flag=True, help="Also measure an offset, prompting, a steering vector and LoRA.")
@click.option("--instruction", help="The instruction among the rivals. Implies --rivals.")
@click.option("--max-perplexity-rise", type=click.FloatRange(0, min_open=True), default=0.02, help="0.02 allows 2%.")
@click.option("--text", type=PATH, help="Ordinary text to protect, as a file or folder. By default the starter corpus.")
@click.option("--controls", type=click.IntRange(min=0), default=5, help="How many random neuron sets to compare with.")
@click.option("--method", type=click.Choice(["gradient", "relp"]), default="gradient", help="Attribution.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the split, the controls and the intervals.")
def diagnose(save: Path | None, bake: Path | None, text: Path | None, seed: int, **shared: Any) -> None:
    """Find the neurons behind MODEL's errors in CASES, and test a repair."""
    from workbench.inputs.text import read_text
    from workbench.repair.prompting import INSTRUCTION

    if save:
        check_writable(save, overwrite=shared["overwrite"])
    if bake:
        check_writable(bake, folder=True)
    check_outputs(shared, [save, bake], [shared["cases"], shared["keep"], text])
    split, passages = wb.split_cases(read_cases(shared), seed=seed), read_text(text)
    keep = read_cases(shared, "keep") if shared["keep"] else None
    model = load(shared["model"], shared["revision"], shared)
    settings = {
        name: shared[name]
        for name in ("max_neurons", "max_perplexity_rise", "controls", "method", "heads", "experts", "scales")
    }
    try:
        found = wb.diagnose(model, split, keep=keep, text=passages, seed=seed, **settings)
    except KeyboardInterrupt as interruption:
        if (untested := getattr(interruption, "repair", None)) and launch.is_main():
            click.echo(f"Not tested on held-out cases: {untested!r}", err=True)
            _save(untested, save, shared)
        raise
    try:
        rivals = None
        if (shared["rivals"] or shared["instruction"]) and not found.interrupted:
            rivals = wb.compare_rivals(model, found, instruction=shared["instruction"] or INSTRUCTION)
        if not launch.is_main():
            return
        _show(found, rivals, shared)
    finally:
        if launch.is_main():
            _save(found.repair, save, shared)
    if bake and found.verdict == "repaired":
        click.echo(f"Wrote {found.repair.bake(model, bake)}", err=True)
    elif bake:
        click.echo(f"No checkpoint was written, as the verdict is {found.verdict!r}.", err=True)


def _show(found: "wb.Diagnosis", rivals: "wb.Rivals | None", shared: dict[str, Any]) -> None:
    if shared["as_json"]:
        click.echo(json.dumps(found.to_dict() | ({"rivals": rivals.to_dict()} if rivals else {})))
    else:
        click.echo("\n\n".join(repr(each) for each in (found, rivals) if each))
    write_figure(found, shared, rivals)


def _save(repair: "wb.Repair", path: Path | None, shared: dict[str, Any]) -> None:
    if path and repair.units:
        click.echo(f"Wrote {repair.save(path, overwrite=shared['overwrite'])}", err=True)
    elif path:
        click.echo(f"{path} was not written, as there is no repair.", err=True)
