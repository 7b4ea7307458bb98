"""The options, checks and output that the commands have in common."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.support import launch
from workbench.support.errors import WorkbenchError
from workbench.support.storage import as_path, atomic_write, check_writable

PATH = click.Path(path_type=Path)
DTYPE = click.Choice(["float32", "bfloat16", "float16"])

Command = Callable[..., None]


def options(*listed: Callable[[Command], Command]) -> Callable[[Command], Command]:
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
    if figure := given["figure"]:
        if figure.suffix.lower() not in (".html", ".htm"):
            raise WorkbenchError(f"--figure writes an HTML page. Name it {figure.stem}.html.")
        check_writable(figure, overwrite=given["overwrite"])
    written, read = ([as_path(path).resolve() for path in paths if path] for paths in ([figure, *outputs], inputs))
    if sum(one.is_relative_to(other) for one in written for other in written) > len(written):
        raise WorkbenchError("Two outputs have the same path, or one lies inside the other. Give each its own.")
    for path in set(written) & set(read):
        raise WorkbenchError(f"{path} is an input, and would be overwritten. Give the output another name.")


def _pairs(given: list[str], usage: str) -> list[tuple[str, str]]:
    if not all("=" in pair for pair in given):
        raise WorkbenchError(usage)
    return [pair.partition("=")[::2] for pair in given]


def read_columns(given: list[str], numbered: bool = False) -> dict[str, Any]:
    """A field that is given several times gets a list of columns, and one with no name is not read."""
    columns: dict[str, list[Any]] = {}
    for field, column in _pairs(given, "--column takes FIELD=NAME, as in --column prompt=question."):
        columns.setdefault(field, []).append(int(column) if numbered and column.isdecimal() else column or None)
    return {field: own[0] if len(own) == 1 else own for field, own in columns.items()}


def read_cases(shared: dict[str, Any], name: str = "cases") -> list["wb.Case"]:
    return wb.read_cases(
        shared[name],
        columns=read_columns(shared["column"], shared["no_header"]),
        header=not shared["no_header"],
        **{option: shared[option] for option in ("chat", "prefill", "encoding", "rows")},
    )


def quiet_if_local(*names: str) -> None:
    from transformers.utils import logging

    if all(Path(name).is_dir() for name in names):  # nothing to download, so nothing to wait for
        logging.disable_progress_bar()


def load(name: str, revision: str | None, shared: dict[str, Any]) -> "wb.Model":
    quiet_if_local(name)
    arguments = {}
    for key, text in _pairs(shared["template_arg"], "--template-arg takes NAME=VALUE, as in enable_thinking=true."):
        arguments[key] = {"true": True, "false": False}.get(text.lower(), int(text) if text.isdecimal() else text)
    settings = {option: shared[option] for option in ("device", "dtype", "pass_tokens")}
    return wb.load(name, revision=revision, template_args=arguments, **settings)


def load_all(names: Sequence[str], shared: dict[str, Any]) -> "list[wb.Model]":
    if shared["revision"] and len(names) > 1:
        raise WorkbenchError("--revision is that of one model. Leave it out, or give the models as folders.")
    return [load(name, shared["revision"], shared) for name in names]


def show(result: Any, shared: dict[str, Any]) -> None:
    click.echo(json.dumps(result.to_dict()) if shared["as_json"] else repr(result))
    write_figure(result, shared)


def write_figure(result: Any, shared: dict[str, Any], second: Any = None) -> None:
    if shared["figure"]:
        with atomic_write(shared["figure"], overwrite=shared["overwrite"]) as draft:
            top, end, rest = wb.plot(result).to_html(include_plotlyjs=True).rpartition("</body>")
            below = "" if second is None else wb.plot(second).to_html(include_plotlyjs=False, full_html=False)
            draft.write_text(top + below + end + rest, encoding="utf-8")
        click.echo(f"Wrote {shared['figure']}", err=True)


def save_best_state(diverged: Any, out: Path, dtype: str | None) -> WorkbenchError:
    """Writes the best state of a run that diverged, unless that is its start. Returns the error to raise."""
    if not (diverged.trained.best.step and launch.is_main()):
        return WorkbenchError(diverged.cause)
    return WorkbenchError(f"{diverged.cause} Its best state was written to {diverged.model.save(out, dtype=dtype)}.")
