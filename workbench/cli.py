"""The `workbench` command. It gathers the commands in each `command.py`, so a new study needs no line here."""

import importlib
import io
import sys
from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.support.errors import WorkbenchError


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
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result must not be lost to a character that the console lacks
        sys.stdout.reconfigure(errors="backslashreplace")


def _add_commands() -> None:
    package = Path(__file__).parent
    for path in [*package.glob("*/command.py"), *package.glob("studies/*/command.py")]:
        module = importlib.import_module(".".join(["workbench", *path.parent.relative_to(package).parts, "command"]))
        for value in vars(module).values():
            if isinstance(value, click.Command):
                main.add_command(value)


_add_commands()
