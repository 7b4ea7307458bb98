"""`workbench circuit`."""

import json
from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.cli.shared import PATH, check_outputs, load, read_cases, shared_options, write_figure
from workbench.support.errors import WorkbenchError
from workbench.support.storage import check_writable


@click.command()
@click.argument("model")
@click.argument("cases", type=PATH)
@click.option(
    "--units",
    type=click.Choice(["neurons", "heads", "experts", "edges"]),
    multiple=True,
    help="Repeat it for several kinds. By default all the units that the model has.",
)
@click.option("--size", type=click.IntRange(min=1), default=128, help="How many units or edges to keep.")
@click.option("--steps", type=click.IntRange(min=0), default=96, help="Training steps that refine the ranking.")
@click.option("--explain", is_flag=True, help="Also find and test what each unit responds to.")
@click.option("--out", type=PATH, help="Save the circuit, for wb.Circuit.load.")
@click.option("--graph", type=PATH, help="Write the graph as an HTML page to click through.")
@click.option("--export", type=PATH, help="Write the JSON that circuit-tracer's viewer reads.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the split, the training and the control.")
@shared_options
def circuit(model: str, out: Path | None, graph: Path | None, export: Path | None, **given: Any) -> None:
    """Find the units of MODEL that carry its answers to CASES, and test them on held-out cases."""
    overwrite, seed = given["overwrite"], given["seed"]
    if graph and graph.suffix.lower() not in (".html", ".htm"):
        raise WorkbenchError(f"--graph writes an HTML page. Name it {graph.stem}.html.")
    for path in filter(None, (out, graph, export)):
        check_writable(path, overwrite=overwrite)
    check_outputs(given, [out, graph, export], [given["cases"]])
    wb.split_cases(cases := read_cases(given), seed=seed)  # too few cases fail before the model loads
    loaded = load(model, given["revision"], given)
    found = wb.circuit(loaded, cases, units=given["units"] or None, size=given["size"], steps=given["steps"], seed=seed)
    if out:
        click.echo(f"Wrote {found.save(out, overwrite=overwrite)}", err=True)
    labels = []
    try:
        labels = [wb.explain(loaded, cases, found.units, seed=seed)] if given["explain"] and found.units else []
    finally:
        as_json = found.to_dict() | ({"explanations": labels[0].to_dict()} if labels else {})
        click.echo(json.dumps(as_json) if given["as_json"] else "\n\n".join(map(repr, [found, *labels])))
        write_figure(found, given, *labels)
        if graph:
            click.echo(f"Wrote {wb.graph(found, *labels).save(graph, overwrite=overwrite)}", err=True)
        if export:
            written = found.export(export, explanations=labels[0] if labels else None, overwrite=overwrite)
            click.echo(f"Wrote {written}", err=True)
