"""What a study's `command.py` is made of: options, checks and output. It imports no torch, so that --help is quick.

Under a launcher every process runs the command, and only the first one's output counts. So a command prints and writes
through `show`, `echo` and `write` alone.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.support import launch
from workbench.support.errors import WorkbenchError, naming
from workbench.support.storage import as_path, atomic_write, check_space, check_writable

__all__ = [
    "DTYPE",
    "PATH",
    "WorkbenchError",
    "as_path",
    "check_outputs",
    "check_space",
    "check_writable",
    "command",
    "echo",
    "is_heard",
    "load",
    "load_all",
    "model_options",
    "naming",
    "needs_loading",
    "options",
    "output_options",
    "quiet_if_local",
    "read_cases",
    "read_columns",
    "save_best_state",
    "shared_options",
    "show",
    "show_both",
    "write",
    "write_figure",
]

PATH = click.Path(path_type=Path)
DTYPE = click.Choice(["float32", "bfloat16", "float16"])

Command = Callable[..., None]


def command(*, divisible: bool = False) -> Callable[[Command], click.Command]:
    """Makes a function a command. Unless its work is `divisible`, it refuses to run under a launcher."""

    def decorate(function: Command) -> click.Command:
        @functools.wraps(function)
        def run(**arguments: Any) -> None:
            if launch.world_size() > 1 and not divisible:
                raise WorkbenchError(f"{function.__name__} runs in one process. Start it without a launcher.")
            function(**arguments)

        return click.command()(run)

    return decorate


def is_heard() -> bool:
    """Whether this process's output counts. One that is not heard can skip work that only leads to output."""
    return launch.rank() == 0


def echo(text: str, *, err: bool = False) -> None:
    """Print a result, or with `err` a remark."""
    if is_heard():
        click.echo(text, err=err)


def write(save: Callable[[], object]) -> None:
    """Call a function that writes a file or folder and returns its path, and say so."""
    if is_heard():
        click.echo(f"Wrote {save()}", err=True)


def options(*listed: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Several of click's options as one decorator."""

    def decorate(command: Command) -> Command:
        for option in reversed(listed):
            command = option(command)
        return command

    return decorate


output_options = options(
    click.option("--figure", type=PATH, help="Write the figure as an HTML page that works offline."),
    click.option("--overwrite", is_flag=True, help="Replace output files that exist."),
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
)
model_options = options(
    click.option("--revision", help="A branch, tag or commit of a hub model."),
    click.option("--template-arg", multiple=True, metavar="NAME=VALUE", help="A variable of the chat template."),
    click.option("--device", help="By default a CUDA GPU if there is one, else the CPU. auto spreads it."),
    click.option("--dtype", type=DTYPE, help="By default float32 on a CPU."),
    click.option("--pass-tokens", type=click.IntRange(min=1), help="Lower it to save memory."),
)
shared_options = options(
    click.option(
        "--column",
        multiple=True,
        metavar="FIELD=NAME",
        help="Read a field from another column, a template, or several.",
    ),
    click.option("--no-header", is_flag=True, help="The case file has no header; its columns are numbered from 0."),
    click.option("--rows", metavar="KEY", help="The list of cases, in a JSON file that holds several."),
    click.option("--encoding", help="That of the case file, such as cp1250. By default it is detected."),
    click.option("--chat", is_flag=True, help="Put each case's prompt through the model's chat template."),
    click.option("--prefill", default="", help="Start each answer with this text. Implies --chat."),
    model_options,
    output_options,
)


def check_outputs(given: dict[str, Any], outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """Before any work: the figure can be written, and it and the other outputs clash with nothing."""
    figure = given["figure"]
    if figure:
        if figure.suffix.lower() not in (".html", ".htm"):
            raise WorkbenchError(f"--figure writes an HTML page. Name it {figure.stem}.html.")
        check_writable(figure, overwrite=given["overwrite"])
    written = [as_path(path).resolve() for path in [figure, *outputs] if path]
    read = [as_path(path).resolve() for path in inputs if path]
    if any(one.is_relative_to(other) for one, other in permutations(written, 2)):
        raise WorkbenchError("Two outputs have the same path, or one lies inside the other. Give each its own.")
    for path in written:
        if path in read:
            raise WorkbenchError(f"{path} is an input, and would be overwritten. Give the output another name.")


def _split_pairs(texts: list[str], usage: str) -> list[tuple[str, str]]:
    """Each NAME=VALUE as its name and its value."""
    pairs = []
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            raise WorkbenchError(usage)
        pairs.append((name, value))
    return pairs


def read_columns(given: list[str], numbered: bool = False) -> dict[str, Any]:
    """The values of --column as a `columns` argument.

    A field that is given several times gets a list of columns, and one with no name is not read.
    """
    by_field: dict[str, list[str | int | None]] = defaultdict(list)
    for field, column in _split_pairs(given, "--column takes FIELD=NAME, as in --column prompt=question."):
        if numbered and column.isdecimal():
            by_field[field].append(int(column))
        else:
            by_field[field].append(column or None)
    return {field: columns[0] if len(columns) == 1 else columns for field, columns in by_field.items()}


def read_cases(shared: dict[str, Any], name: str = "cases") -> list["wb.Case"]:
    """The cases in the file that the argument `name` gives, read as the `shared_options` say."""
    return wb.read_cases(
        shared[name],
        columns=read_columns(shared["column"], numbered=shared["no_header"]),
        header=not shared["no_header"],
        chat=shared["chat"],
        prefill=shared["prefill"],
        encoding=shared["encoding"],
        rows=shared["rows"],
    )


def quiet_if_local(*names: str) -> None:
    """Hides transformers' progress bars if all the models are folders, as there is then no download to wait for."""
    from transformers.utils import logging

    if all(Path(name).is_dir() for name in names):
        logging.disable_progress_bar()


def _read_template_args(texts: list[str]) -> dict[str, bool | int | str]:
    arguments: dict[str, bool | int | str] = {}
    for name, value in _split_pairs(texts, "--template-arg takes NAME=VALUE, as in enable_thinking=true."):
        if value.lower() in ("true", "false"):
            arguments[name] = value.lower() == "true"
        elif value.isdecimal():
            arguments[name] = int(value)
        else:
            arguments[name] = value
    return arguments


def load(name: str, revision: str | None, shared: dict[str, Any]) -> "wb.Model":
    """A model, loaded as the `model_options` say."""
    quiet_if_local(name)
    return wb.load(
        name,
        revision=revision,
        template_args=_read_template_args(shared["template_arg"]),
        device=shared["device"],
        dtype=shared["dtype"],
        pass_tokens=shared["pass_tokens"],
    )


def load_all(names: Sequence[str], shared: dict[str, Any]) -> "list[wb.Model]":
    """Several models, each loaded as the `model_options` say."""
    if shared["revision"] and len(names) > 1:
        raise WorkbenchError("--revision is that of one model. Leave it out, or give the models as folders.")
    return [load(name, shared["revision"], shared) for name in names]


def needs_loading(shared: dict[str, Any]) -> bool:
    """Whether a model's options were given. Otherwise a study can take names, and load each model only for a while."""
    return any(shared[name] for name in ("revision", "device", "dtype", "pass_tokens", "template_arg"))


def show(result: Any, shared: dict[str, Any], shown: Any = None) -> None:
    """Print a result, as JSON if that was asked for, and write its figure. People see `shown`, if it is given."""
    if shown is None:
        shown = result
    echo(json.dumps(result.to_dict()) if shared["as_json"] else repr(shown))
    write_figure(shown, shared)


def show_both(result: Any, name: str, second: Any, shared: dict[str, Any]) -> None:
    """As `show`, with a second result below the first, unless it is None. In JSON, it is the field `name`."""
    if second is None:
        show(result, shared)
        return
    if shared["as_json"]:
        echo(json.dumps(result.to_dict() | {name: second.to_dict()}))
    else:
        echo(f"{result!r}\n\n{second!r}")
    write_figure(result, shared, second)


def write_figure(result: Any, shared: dict[str, Any], second: Any = None) -> None:
    """Write the page that --figure names, if it was given. A second result's figure goes below the first."""

    def save() -> Path:
        page = wb.plot(result).to_html(include_plotlyjs=True)
        if second is not None:
            body, closing_tag, rest = page.rpartition("</body>")
            page = body + wb.plot(second).to_html(include_plotlyjs=False, full_html=False) + closing_tag + rest
        with atomic_write(shared["figure"], overwrite=shared["overwrite"]) as draft:
            draft.write_text(page, encoding="utf-8")
        return Path(shared["figure"])

    if shared["figure"]:
        write(save)


def save_best_state(diverged: Any, out: Path, dtype: str | None) -> WorkbenchError:
    """Writes the best state of a run that diverged, unless that is its start. Returns the error to raise."""
    if diverged.trained.best.step == 0 or not is_heard():
        return WorkbenchError(diverged.cause)
    folder = diverged.model.save(out, dtype=dtype)
    return WorkbenchError(f"{diverged.cause} Its best state was written to {folder}.")
