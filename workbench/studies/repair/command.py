"""`workbench diagnose`."""

from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.commands import (
    PATH,
    check_outputs,
    check_writable,
    command,
    echo,
    load,
    read_cases,
    shared_options,
    show_both,
    write,
)

# The options that go to `wb.diagnose` as they are.
_SETTINGS = ("max_neurons", "retrain", "max_perplexity_rise", "controls", "method", "heads", "experts", "scales")


@command(divisible=True)
@click.argument("model")
@click.argument("cases", type=PATH)
@shared_options
@click.option("--save", type=PATH, help="Write the repair as JSON.")
@click.option("--bake", type=PATH, help="Write a repaired checkpoint into this new folder, if the repair holds.")
@click.option("--max-neurons", type=click.IntRange(min=1), default=32, help="The most units to change.")
@click.option("--retrain/--no-retrain", default=True, help="Retrain the neurons if zeroing does not fix the replies.")
@click.option("--keep", type=PATH, help="Other cases, which must not get worse. They are read like CASES.")
@click.option("--heads", is_flag=True, help="Let the search change attention heads too.")
@click.option("--experts", is_flag=True, help="Let it change whole experts too, in a mixture of experts.")
@click.option("--scale", "scales", type=float, multiple=True, default=[0.0], help="A factor that the search may use.")
@click.option("--rivals", is_flag=True, help="Also measure an offset, prompting, a steering vector and LoRA.")
@click.option("--instruction", help="The instruction among the rivals. Implies --rivals.")
@click.option("--max-perplexity-rise", type=click.FloatRange(0, min_open=True), default=0.02, help="0.02 allows 2%.")
@click.option("--text", type=PATH, help="Ordinary text to protect, as a file or folder. By default a bundled mixture.")
@click.option("--controls", type=click.IntRange(min=0), default=3, help="How many random neuron sets to compare with.")
@click.option("--method", type=click.Choice(["gradient", "relp"]), default="gradient", help="Attribution.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the split, the controls and the intervals.")
def diagnose(save: Path | None, bake: Path | None, text: Path | None, seed: int, **shared: Any) -> None:
    """Find the neurons behind MODEL's errors in CASES, and test a repair."""
    from workbench.studies.repair.prompting import INSTRUCTION
    from workbench.toolkit import read_text

    if save:
        check_writable(save, overwrite=shared["overwrite"])
    if bake:
        check_writable(bake, folder=True)
    check_outputs(shared, [save, bake], [shared["cases"], shared["keep"], text])
    split = wb.split_cases(read_cases(shared), seed=seed)
    passages = read_text(text) if text else None
    keep = read_cases(shared, "keep") if shared["keep"] else None
    model = load(shared["model"], shared["revision"], shared)
    settings = {name: shared[name] for name in _SETTINGS}

    try:
        diagnosis = wb.diagnose(model, split, keep=keep, text=passages, seed=seed, **settings)
    except KeyboardInterrupt as interruption:
        untested = getattr(interruption, "repair", None)
        if untested:
            echo(f"Not tested on held-out cases: {untested!r}", err=True)
            _save(untested, save, shared)
        raise
    try:
        rivals = None
        if (shared["rivals"] or shared["instruction"]) and not diagnosis.interrupted:
            rivals = wb.compare_rivals(model, diagnosis, instruction=shared["instruction"] or INSTRUCTION)
        show_both(diagnosis, "rivals", rivals, shared)
    finally:  # the repair took long to find, whatever goes wrong after it
        _save(diagnosis.repair, save, shared)
    if bake and diagnosis.verdict == "repaired":
        write(lambda: diagnosis.repair.bake(model, bake))
    elif bake:
        echo(f"No checkpoint was written, as the verdict is {diagnosis.verdict!r}.", err=True)


def _save(repair: "wb.Repair", path: Path | None, shared: dict[str, Any]) -> None:
    if path and repair.units:
        write(lambda: repair.save(path, overwrite=shared["overwrite"]))
    elif path:
        echo(f"{path} was not written, as there is no repair.", err=True)
