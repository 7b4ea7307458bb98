"""`workbench prune` and `workbench distill`. Each saves a new model, then measures it against the original."""

import json
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import workbench as wb
from workbench.cli.shared import (
    DTYPE,
    PATH,
    check_outputs,
    load,
    options,
    read_cases,
    save_best_state,
    shared_options,
    write_figure,
)
from workbench.support import launch
from workbench.support.errors import WorkbenchError, naming
from workbench.support.storage import as_path, check_space

_AXES = {"mlp": "MLP neurons", "heads": "attention heads", "channels": "embedding channels", "layers": "layers"}
_COUNT = click.IntRange(min=2)

_result_options = options(
    click.option("--out", type=PATH, required=True, help="The new folder for the checkpoint."),
    click.option("--save-dtype", type=DTYPE, help="By default the dtype in memory."),
    click.option(
        "--compare-text",
        multiple=True,
        metavar="[NAME=]PATH",
        help="Text for the final comparison; repeat it for several. By default six bundled domains.",
    ),
    click.option("--compare/--no-compare", default=True, help="Measure the result against the original."),
    click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the choice and order of the text."),
)


@click.command()
@click.argument("model")
@options(
    *(click.option(f"--{axis}", default=0.0, help=f"The share of {units} to remove.") for axis, units in _AXES.items())
)
@click.option("--experts", default=0.0, help="The share of whole experts to remove, in a mixture of experts.")
@click.option("--max-parameters", type=float, metavar="COUNT", help="Or a budget, such as 1e8: the mix is measured.")
@click.option(
    "--importance",
    type=click.Choice(["second-order", "activation", "gradient", "magnitude", "random"]),
    help="By default second-order, or gradient with --cases.",
)
@click.option("--refit/--no-refit", default=True, help="Correct the weights that stay by least squares.")
@click.option("--sparsity", metavar="SHARE|2:4", help="Then zero this share of the weights. It saves no bytes or time.")
@click.option("--sparsity-method", type=click.Choice(["sparsegpt", "wanda", "magnitude"]), default="sparsegpt")
@click.option("--calibration", multiple=True, metavar="[NAME=]PATH", help="Text to mix with what the model samples.")
@click.option("--calibration-tokens", type=_COUNT, help="How many tokens in all. By default 24,576, or more if wide.")
@click.option("--cases", type=PATH, help="Prune for the task in this case file.")
@_result_options
@shared_options
def prune(model: str, sparsity: str | None, seed: int, **given: Any) -> None:
    """Write a smaller copy of MODEL that stock transformers loads."""
    from workbench.pruning.shapes import check_shares, wanted_shape
    from workbench.pruning.sparsity import check_widths, checked_pattern

    check_shares(shares := {axis: given[axis] for axis in (*_AXES, "experts")})
    _refuse_unused(["refit", "sparsity"] if given["experts"] else [], "with --experts")
    structured = any(shares.values()) or given["max_parameters"] is not None
    if not structured and sparsity is None:
        raise WorkbenchError("Say how much to remove: a share such as --mlp 0.25, --max-parameters, or --sparsity.")
    _refuse_unused(["sparsity_method"] if sparsity is None else [], "without --sparsity")
    _refuse_unused([] if structured else ["importance", "refit"], "with --sparsity alone")
    pattern = None if sparsity is None else checked_pattern(_number(sparsity))
    if pattern == "2:4" and given["max_parameters"] is not None:
        raise WorkbenchError("A budget may choose widths that 2:4 does not fit. Prune first, then sparsify the result.")
    text, evaluation, cases = _inputs(given, given["calibration"], model)
    result = original = load(model, given["revision"], given)
    _check_room(original, given)
    if not given["experts"]:
        shape = wanted_shape(original.anatomy, {axis: given[axis] for axis in _AXES})
        check_widths(pattern, [shape.mlp, shape.channels])
    shared = {"calibration": text, "calibration_tokens": given["calibration_tokens"], "seed": seed}
    if structured:
        settings = {name: given[name] for name in (*shares, "max_parameters", "importance", "refit")}
        result = wb.prune(result, cases=None if given["experts"] else cases, **settings, **shared)
    if pattern:
        result = wb.sparsify(result, pattern, method=given["sparsity_method"], **shared)
    if structured and cases and not given["experts"] and given["compare"] and launch.is_main():
        click.echo("The cases led the pruning, so its accuracy on them is optimistic. Score others too.", err=True)
    _finish({"original": original, "pruned": result}, len(original.history), evaluation, cases, given)


@click.command()
@click.argument("student")
@click.argument("teacher")
@click.option("--text", multiple=True, metavar="[NAME=]PATH", help="Text to train on, instead of samples.")
@click.option("--tokens", type=_COUNT, default=100_000, help="The most tokens to train on.")
@click.option("--batch-tokens", type=_COUNT, default=1024, help="The tokens in one step.")
@click.option("--learning-rate", type=float, help="By default it follows from the size of the weights.")
@click.option("--loss", type=click.Choice(["kl", "cross-entropy"]), default="kl", help="The second is fine-tuning.")
@click.option("--optimizer", type=click.Choice(["adam", "sophia"]), default="adam", help="How the weights are updated.")
@click.option("--domain-weights", default="equal", metavar="equal|doremi|NAME=WEIGHT,...", help="The texts' shares.")
@click.option("--checkpoint", type=PATH, help="Save the run in this folder. The same command resumes from it.")
@click.option("--cases", type=PATH, help="Cases to score in the final comparison.")
@_result_options
@shared_options
def distill(student: str, teacher: str, checkpoint: Path | None, **given: Any) -> None:
    """Train STUDENT to predict as TEACHER does. --revision is the teacher's."""
    from workbench.training.loop import Diverged

    check_outputs(given, [given["out"], checkpoint], [])
    weights = _weights(given["domain_weights"])
    text, evaluation, cases = _inputs(given, given["text"], student, teacher)
    pupil, original = load(student, None, given), load(teacher, given["revision"], given)
    _check_room(pupil, given)
    settings = {name: given[name] for name in ("tokens", "batch_tokens", "learning_rate", "loss", "optimizer", "seed")}
    try:
        result = wb.distill(pupil, original, text, domain_weights=weights, checkpoint=checkpoint, **settings)
    except Diverged as error:
        raise save_best_state(error, given["out"], given["save_dtype"]) from None
    if result.report.interrupted:
        if checkpoint and launch.is_main():  # a written --out would stop the same command from resuming
            click.echo(f"Run the same command to resume from {checkpoint}.", err=True)
        else:
            _finish({"distilled": result}, len(pupil.history), None, None, given | {"compare": False})
        raise KeyboardInterrupt
    _finish({"teacher": original, "student": pupil, "distilled": result}, len(pupil.history), evaluation, cases, given)


def _refuse_unused(names: list[str], when: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE:
            raise WorkbenchError(f"{'/'.join(option.opts + option.secondary_opts)} does nothing {when}. Leave it out.")


def _number(text: str) -> Any:
    try:
        return float(text)
    except ValueError:
        return text


def _weights(text: str) -> Any:
    if "=" not in text:
        return text
    return {name.strip(): _number(weight) for name, _, weight in (each.rpartition("=") for each in text.split(","))}


def _named_paths(entries: tuple[str, ...]) -> dict[str, Path]:
    """Each entry is NAME=PATH, or a path, which is then named by its stem."""
    from workbench.inputs.domains import UNNAMED

    found: dict[str, Path] = {}
    for entry in entries:
        name, equals, path = entry.partition("=")
        if not (name and equals) or os.path.exists(entry):  # noqa: PTH110 (Path.exists raises for a long name)
            name, path = UNNAMED if len(entries) == 1 else Path(entry).stem, entry
        if name in found:
            raise WorkbenchError(f"Two texts are named {name!r}. Give each its own name, as in NAME={path}.")
        found[name] = Path(path)
    return found


def _inputs(given: dict[str, Any], text: tuple[str, ...], *models: str) -> tuple[Any, Any, Any]:
    """The text, the text to evaluate on, and the cases. All that can fail quickly does so before a model loads."""
    from workbench.inputs.domains import Domains
    from workbench.inputs.text import read_text
    from workbench.loading.saving import check_destination

    _refuse_unused([] if given["compare"] else ["compare_text"], "with --no-compare")
    check_destination(given["out"], *models)
    named = _named_paths(text), _named_paths(given["compare_text"])
    check_outputs(given, [given["out"]], [*named[0].values(), *named[1].values(), given["cases"]])
    texts = []
    for paths in named:
        texts.append(own := Domains())
        for name, path in paths.items():
            with naming(str(path)) if len(paths) > 1 else nullcontext():
                own[name] = read_text(path)
    return texts[0] or None, texts[1] or None, given["cases"] and read_cases(given)


def _check_room(model: "wb.Model", given: dict[str, Any]) -> None:
    """The result is no larger than this model."""
    each = {None: model.hf.dtype.itemsize, "float32": 4}.get(given["save_dtype"], 2)
    check_space(as_path(given["out"]), each * model.n_parameters)


def _finish(models: dict[str, "wb.Model"], earlier: int, text: Any, cases: Any, given: dict[str, Any]) -> None:
    """Saves the last of the models first, so that a comparison that fails or is interrupted loses nothing."""
    if not launch.is_main():
        return
    result = list(models.values())[-1]
    folder = result.save(given["out"], dtype=given["save_dtype"])
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    wide = not given["save_dtype"] and result.hf.dtype.itemsize == 4
    hint = " in float32. Most hub models are in 16 bits: --save-dtype bfloat16 halves it" * wide
    click.echo(f"Wrote {folder}: {size / 1e6:,.0f} MB{hint}.", err=True)
    steps = result.history[earlier:]
    if not given["as_json"]:
        click.echo("\n".join(step["summary"] for step in steps))
    if given["save_dtype"] and given["compare"]:  # measure the weights as they were saved, in the faster dtype
        from workbench.loading.saving import named_dtype
        from workbench.loading.weights import copy_model

        rounded = copy_model(copy_model(result, named_dtype(given["save_dtype"])), result.hf.dtype)
        models = models | {list(models)[-1]: rounded}
    comparison = wb.compare(models, text, cases=cases, text_tokens=4096) if given["compare"] else None
    if given["as_json"]:
        click.echo(json.dumps({"steps": steps, "comparison": comparison and comparison.to_dict()}))
    elif comparison:
        click.echo(repr(comparison))
    write_figure(comparison or result.report, given)
