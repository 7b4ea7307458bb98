"""The `workbench` command. Heavy imports wait until a command runs, so that --help is quick."""

import io
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.core.storage import check_writable, writing
from workbench.errors import WorkbenchError

_PATH = click.Path(path_type=Path)


class _Mistake(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except WorkbenchError as error:
            raise _Mistake(str(error)) from error
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(wb.__version__)
def main() -> None:
    """Trace a language model's errors to its neurons, and repair them.

    MODEL is a Hugging Face id or a folder. CASES is a CSV, TSV, JSON or JSON Lines file with the columns prompt,
    correct and wrong.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result must not be lost to a character that the console lacks
        sys.stdout.reconfigure(errors="backslashreplace")


def _shared_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.argument("model"),
        click.argument("cases", type=_PATH),
        click.option("--column", multiple=True, metavar="FIELD=NAME", help="Read a field from another column."),
        click.option("--chat", is_flag=True, help="Put each prompt through the model's chat template."),
        click.option("--prefill", default="", help="Start each answer with this text. Implies --chat."),
        click.option("--revision", help="A branch, tag or commit of a hub model."),
        click.option("--device", help="By default a CUDA GPU if there is one, else the CPU."),
        click.option(
            "--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="By default float32 on a CPU."
        ),
        click.option("--figure", type=_PATH, help="Write the figure as an HTML page that works offline."),
        click.option("--overwrite", is_flag=True, help="Replace output files that exist."),
        click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@main.command()
@_shared_options
@click.option("--repair", type=_PATH, help="Score with this saved repair applied.")
@click.option("--whole", is_flag=True, help="Compare whole answers, not their first differing tokens.")
def score(repair: Path | None, whole: bool, **shared: Any) -> None:
    """Show how often MODEL prefers the correct answer in CASES."""
    _check_distinct([shared["figure"]], [shared["cases"], repair])
    cases = _read(shared)
    saved = wb.Repair.load(repair) if repair else None
    model = _load(shared)
    with saved.applied(model) if saved else nullcontext():
        scores = wb.score(model, cases, whole=whole)
    _show(scores, shared)


@main.command()
@_shared_options
@click.option("--save", type=_PATH, help="Write the repair as JSON.")
@click.option("--bake", type=_PATH, help="Write a repaired checkpoint into this new folder, if the repair holds.")
@click.option("--max-neurons", type=click.IntRange(min=1), default=32, help="The most neurons to zero.")
@click.option("--max-perplexity-rise", type=click.FloatRange(0, min_open=True), default=0.02, help="0.02 allows 2%.")
@click.option(
    "--text", type=_PATH, help="Ordinary text to protect, as a file or folder. By default the starter corpus."
)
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
    _check_distinct([save, bake, shared["figure"]], [shared["cases"], text])
    split, passages = wb.split_cases(_read(shared), seed=seed), read_text(text)
    model = _load(shared)
    settings = {name: shared[name] for name in ("max_neurons", "max_perplexity_rise", "controls", "method")}
    try:
        found = wb.diagnose(model, split, text=passages, seed=seed, **settings)
    except KeyboardInterrupt as interruption:
        if untested := getattr(interruption, "repair", None):
            click.echo(f"Not tested on held-out cases: {untested!r}", err=True)
            _save(untested, save, shared)
        raise
    try:
        _show(found, shared)
    finally:
        _save(found.repair, save, shared)
    if bake and found.verdict == "repaired":
        click.echo(f"Wrote {found.repair.bake(model, bake)}", err=True)
    elif bake:
        click.echo(f"No checkpoint was written, as the verdict is {found.verdict!r}.", err=True)


def _check_distinct(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    written, read = ([path.expanduser().resolve() for path in paths if path] for paths in (outputs, inputs))
    if sum(one.is_relative_to(other) for one in written for other in written) > len(written):
        raise WorkbenchError("Two outputs have the same path, or one lies inside the other. Give each its own.")
    for path in set(written) & set(read):
        raise WorkbenchError(f"{path} is an input, and would be overwritten. Give the output another name.")


def _read(shared: dict[str, Any]) -> list["wb.Case"]:
    """The cases. Everything that can fail quickly does so here, before the model loads."""
    if figure := shared["figure"]:
        if figure.suffix.lower() not in (".html", ".htm"):
            raise WorkbenchError(f"--figure writes an HTML page. Name it {figure.stem}.html.")
        check_writable(figure, overwrite=shared["overwrite"])
    if not all("=" in pair for pair in shared["column"]):
        raise WorkbenchError("--column takes FIELD=NAME, as in --column prompt=question.")
    columns = dict(pair.split("=", 1) for pair in shared["column"])
    return wb.read_cases(shared["cases"], columns=columns, chat=shared["chat"], prefill=shared["prefill"])


def _load(shared: dict[str, Any]) -> "wb.Model":
    from transformers.utils import logging

    if Path(shared["model"]).is_dir():  # nothing to download, so nothing to wait for
        logging.disable_progress_bar()
    return wb.load(shared["model"], revision=shared["revision"], device=shared["device"], dtype=shared["dtype"])


def _show(result: Any, shared: dict[str, Any]) -> None:
    click.echo(json.dumps(result.to_dict()) if shared["as_json"] else repr(result))
    if shared["figure"]:
        with writing(shared["figure"], overwrite=shared["overwrite"]) as draft:
            wb.plot(result).write_html(draft, include_plotlyjs=True)
        click.echo(f"Wrote {shared['figure']}", err=True)


def _save(repair: "wb.Repair", path: Path | None, shared: dict[str, Any]) -> None:
    if path and repair.neurons:
        click.echo(f"Wrote {repair.save(path, overwrite=shared['overwrite'])}", err=True)
    elif path:
        click.echo(f"{path} was not written, as there is no repair.", err=True)
