"""`workbench circuit`."""

from pathlib import Path
from typing import Any

import click

import workbench as wb
from workbench.commands import (
    PATH,
    WorkbenchError,
    check_outputs,
    check_writable,
    command,
    load,
    read_cases,
    shared_options,
    show_both,
    write,
)


@command()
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
def circuit(model: str, out: Path | None, graph: Path | None, export: Path | None, **options: Any) -> None:
    """Find the units of MODEL that carry its answers to CASES, and test them on held-out cases."""
    overwrite, seed = options["overwrite"], options["seed"]
    if graph and graph.suffix.lower() not in (".html", ".htm"):
        raise WorkbenchError(f"--graph writes an HTML page. Name it {graph.stem}.html.")
    for path in (out, graph, export):
        if path:
            check_writable(path, overwrite=overwrite)
    check_outputs(options, [out, graph, export], [options["cases"]])
    cases = read_cases(options)
    wb.split_cases(cases, seed=seed)  # too few cases fail before the model loads

    loaded = load(model, options["revision"], options)
    units = options["units"] or None
    result = wb.circuit(loaded, cases, units=units, size=options["size"], steps=options["steps"], seed=seed)
    if out:
        write(lambda: result.save(out, overwrite=overwrite))
    explanations = None
    try:
        if options["explain"] and result.units:
            explanations = wb.explain(loaded, cases, result.units, seed=seed)
    finally:  # the circuit is not lost if explaining it fails
        show_both(result, "explanations", explanations, options)
        if graph:
            page = wb.graph(result, explanations) if explanations else wb.graph(result)
            write(lambda: page.save(graph, overwrite=overwrite))
        if export:
            write(lambda: result.export(export, explanations=explanations, overwrite=overwrite))
