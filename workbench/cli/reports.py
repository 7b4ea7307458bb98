"""`workbench report` and `workbench notebooks`."""

import json
from pathlib import Path

import click

from workbench.cli.shared import PATH
from workbench.support.errors import WorkbenchError, check_number
from workbench.support.storage import as_path

_TOLERANCE = 1e-3


@click.command()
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
    if (notebook or pairs) if earlier else not (notebook and out):
        raise WorkbenchError("Give NOTEBOOK and --out FOLDER; or --verify REPORT, with no notebook or parameters.")
    if tolerance is not None:
        check_number("--tolerance", tolerance)
    from workbench.reports import manifest, running, verification
    from workbench.reports.notebooks import defaults, find, parse, read

    try:
        if earlier:
            found = verification.verify(as_path(earlier), out, tolerance)
            click.echo(json.dumps(found.to_dict()) if as_json else str(found))
            raise SystemExit(0 if found.verified else 1)
        assert notebook and out
        known = defaults(read(source := find(notebook)))
        # Interactive figures suit a page, and need no Chrome.
        given = ({"static": False} if known.get("static") is True else {}) | parse(pairs, known)
        record = running.run(
            source, given, out, tolerance=_TOLERANCE if tolerance is None else tolerance, cache=not no_cache
        )
    except running.Failed as error:
        raise click.ClickException(str(error)) from error
    click.echo(json.dumps(record) if as_json else f"Wrote {out / manifest.PAGE} in {record['seconds']:.0f} s.")
    if (as_path(out) / manifest.RESULTS).read_bytes() == b"{}":
        click.echo("It has nothing to verify. Keep a result in a variable, or in a dict called key_results.", err=True)


@click.command()
@click.argument("folder", type=PATH)
def notebooks(folder: Path) -> None:
    """Copy the notebooks, the manual and the bundled data into FOLDER, a new or empty one."""
    from workbench.reports.notebooks import copy_notebooks

    click.echo("\n".join(map(str, copy_notebooks(folder))))
