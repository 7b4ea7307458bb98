"""The `workbench` command. Heavy imports wait until a command runs, so that --help is quick."""

import io
import sys
from typing import Any

import click

import workbench as wb
from workbench.cli.attacks import attack
from workbench.cli.audits import lineage, memorization
from workbench.cli.circuits import circuit
from workbench.cli.pruning import distill, prune
from workbench.cli.repair import diagnose, evaluate, score
from workbench.cli.reports import notebooks, report
from workbench.cli.training_data import finetune, influence
from workbench.support import launch
from workbench.support.errors import WorkbenchError

_DIVIDED = (
    "diagnose",
    "prune",
    "distill",
    "finetune",
    "influence",
    "memorization",
)  # their work, among a launcher's processes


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
    """Trace a language model's errors to its neurons and repair them, make the model smaller, attack it or audit it.

    MODEL is a Hugging Face id or a folder. CASES is a CSV, TSV, Excel, JSON, JSON Lines or Parquet file with
    the columns prompt, correct and wrong.
    """
    name = click.get_current_context().invoked_subcommand
    if launch.world_size() > 1 and name not in _DIVIDED:
        raise WorkbenchError(f"{name} runs in one process. Start it without a launcher; {', '.join(_DIVIDED)} use one.")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result must not be lost to a character that the console lacks
        sys.stdout.reconfigure(errors="backslashreplace")


for command in (
    score,
    evaluate,
    diagnose,
    circuit,
    prune,
    distill,
    finetune,
    influence,
    attack,
    lineage,
    memorization,
    report,
    notebooks,
):
    main.add_command(command)
