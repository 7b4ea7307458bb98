"""`workbench report` and `workbench notebooks`."""

import json
from pathlib import Path

import click

from workbench.commands import PATH, command, echo
from workbench.support.errors import WorkbenchError, check_number
from workbench.support.storage import as_path

_TOLERANCE = 1e-3


@command()
@click.argument("notebook", required=False)
@click.option("-p", "--parameter", "pairs", multiple=True, metavar="NAME=VALUE", help="Set a parameter; repeatable.")
@click.option("--out", type=PATH, help="A new or empty folder. With --verify, by default one inside the report.")
@click.option("--verify", "earlier", type=PATH, metavar="REPORT", help="Rerun a report, and compare the results.")
@click.option(
    "--tolerance", type=click.FloatRange(min=0), help=f"Of --verify. By default the report's, or {_TOLERANCE}."
)
@click.option("--no-cache", is_flag=True, help="Use no cached atlas or sampled text. --verify never does.")
@click.option("--json", "as_json", is_flag=True, help="Print the manifest, or the verification, as JSON.")
def report(
    notebook: str | None,
    pairs: tuple[str, ...],
    out: Path | None,
    earlier: Path | None,
    tolerance: float | None,
    no_cache: bool,
    as_json: bool,
) -> None:
    """Run NOTEBOOK, a file or a shipped one by name or number, into a page, its results and a manifest."""
    if earlier and not notebook and not pairs:
        _verify_report(as_path(earlier), out, tolerance, as_json)
    elif notebook and out and not earlier:
        _make_report(notebook, pairs, out, tolerance, not no_cache, as_json)
    else:
        raise WorkbenchError("Give NOTEBOOK and --out FOLDER; or --verify REPORT, with no notebook or parameters.")


def _make_report(
    notebook: str, pairs: tuple[str, ...], out: Path, tolerance: float | None, cache: bool, as_json: bool
) -> None:
    tolerance = _TOLERANCE if tolerance is None else check_number("--tolerance", tolerance)
    from workbench.reports import manifest
    from workbench.reports.notebooks import default_parameters, find, parse_parameters, read
    from workbench.reports.running import NotebookFailed, make_report

    source = find(notebook)
    defaults = default_parameters(read(source))
    parameters = {}
    if defaults.get("static") is True:  # interactive figures suit a page, and need no Chrome
        parameters["static"] = False
    parameters |= parse_parameters(pairs, defaults)
    try:
        record = make_report(source, parameters, out, tolerance=tolerance, cache=cache)
    except NotebookFailed as error:
        raise click.ClickException(str(error)) from error
    echo(json.dumps(record) if as_json else f"Wrote {out / manifest.PAGE} in {record['seconds']:.0f} s.")
    if (as_path(out) / manifest.RESULTS).read_bytes() == b"{}":
        echo("It has nothing to verify. Keep a result in a variable, or in a dict called key_results.", err=True)


def _verify_report(earlier: Path, out: Path | None, tolerance: float | None, as_json: bool) -> None:
    if tolerance is not None:
        check_number("--tolerance", tolerance)
    from workbench.reports.running import NotebookFailed
    from workbench.reports.verification import verify

    try:
        verification = verify(earlier, out, tolerance)
    except NotebookFailed as error:
        raise click.ClickException(str(error)) from error
    echo(json.dumps(verification.to_dict()) if as_json else str(verification))
    raise SystemExit(0 if verification.verified else 1)


@command()
@click.argument("folder", type=PATH)
def notebooks(folder: Path) -> None:
    """Copy the notebooks, the manual, the data and a skill for coding agents into FOLDER, a new or empty one."""
    from workbench.reports.notebooks import copy_notebooks

    for path in copy_notebooks(folder):
        echo(str(path))
