"""`workbench prune` and `workbench distill`. Each saves a new model, then measures it against the original."""

import json
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

import workbench as wb
from workbench.commands import (
    DTYPE,
    PATH,
    WorkbenchError,
    as_path,
    check_outputs,
    check_space,
    command,
    echo,
    is_heard,
    load,
    naming,
    options,
    read_cases,
    save_best_state,
    shared_options,
    write,
    write_figure,
)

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


class _Inputs(NamedTuple):
    """What a command reads from files. Each is None if no file was given."""

    text: Any  # to calibrate or train on, by domain
    compare_text: Any
    cases: "list[wb.Case] | None"


@command(divisible=True)
@click.argument("model")
@click.option("--mlp", default=0.0, help="The share of MLP neurons to remove.")
@click.option("--heads", default=0.0, help="The share of attention heads to remove.")
@click.option("--channels", default=0.0, help="The share of embedding channels to remove.")
@click.option("--layers", default=0.0, help="The share of layers to remove.")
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
def prune(model: str, **flags: Any) -> None:
    """Write a smaller copy of MODEL that stock transformers loads."""
    from workbench.studies.pruning.shapes import AXES, check_shares, wanted_shape
    from workbench.studies.pruning.sparsity import check_widths
    from workbench.toolkit import Anatomy

    shares = {axis: flags[axis] for axis in (*AXES, "experts")}
    check_shares(shares)
    removes_units = any(shares.values()) or flags["max_parameters"] is not None
    _check_prune_flags(flags, removes_units)
    pattern = _sparsity_pattern(flags)
    inputs = _read_inputs(flags, flags["calibration"], model)
    original = load(model, flags["revision"], flags)
    _check_disk_space(original, flags)
    if not flags["experts"]:
        shape = wanted_shape(Anatomy(original.hf), shares)
        check_widths(pattern, [shape.mlp, shape.channels])

    calibration = {"calibration": inputs.text, "calibration_tokens": flags["calibration_tokens"], "seed": flags["seed"]}
    leading_cases = inputs.cases if removes_units and not flags["experts"] else None
    pruned = original
    if removes_units:
        settings = {name: flags[name] for name in ("max_parameters", "importance", "refit")}
        pruned = wb.prune(pruned, cases=leading_cases, **shares, **settings, **calibration)
    if pattern is not None:
        pruned = wb.sparsify(pruned, pattern, method=flags["sparsity_method"], **calibration)
    if leading_cases and flags["compare"]:
        echo("The cases led the pruning, so its accuracy on them is optimistic. Score others too.", err=True)
    _save_and_compare({"original": original, "pruned": pruned}, original, inputs, flags)


@command(divisible=True)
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
def distill(student: str, teacher: str, checkpoint: Path | None, **flags: Any) -> None:
    """Train STUDENT to predict as TEACHER does. --revision is the teacher's."""
    from workbench.toolkit import Diverged

    check_outputs(flags, [flags["out"], checkpoint], [])
    settings = {name: flags[name] for name in ("tokens", "batch_tokens", "learning_rate", "loss", "optimizer", "seed")}
    settings["domain_weights"] = _parse_domain_weights(flags["domain_weights"])
    inputs = _read_inputs(flags, flags["text"], student, teacher)
    student_model = load(student, None, flags)
    teacher_model = load(teacher, flags["revision"], flags)
    _check_disk_space(student_model, flags)
    try:
        distilled = wb.distill(student_model, teacher_model, inputs.text, checkpoint=checkpoint, **settings)
    except Diverged as error:
        raise save_best_state(error, flags["out"], flags["save_dtype"]) from None

    models = {"teacher": teacher_model, "student": student_model, "distilled": distilled}
    if distilled.report.interrupted:
        if checkpoint:  # a written --out would stop the same command from resuming
            echo(f"Run the same command to resume from {checkpoint}.", err=True)
        else:
            _save_and_compare(models, student_model, inputs, flags | {"compare": False})
        raise KeyboardInterrupt
    _save_and_compare(models, student_model, inputs, flags)


def _check_prune_flags(flags: dict[str, Any], removes_units: bool) -> None:
    if flags["experts"]:
        _refuse_unused(["refit", "sparsity"], "with --experts")
    if not removes_units and flags["sparsity"] is None:
        raise WorkbenchError("Say how much to remove: a share such as --mlp 0.25, --max-parameters, or --sparsity.")
    if flags["sparsity"] is None:
        _refuse_unused(["sparsity_method"], "without --sparsity")
    if not removes_units:
        _refuse_unused(["importance", "refit"], "with --sparsity alone")


def _refuse_unused(names: list[str], when: str) -> None:
    """Fails if one of these options is on the command line."""
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE:
            raise WorkbenchError(f"{'/'.join(option.opts + option.secondary_opts)} does nothing {when}. Leave it out.")


def _sparsity_pattern(flags: dict[str, Any]) -> Any:
    """A share, "2:4" or None."""
    from workbench.studies.pruning.sparsity import check_pattern

    if flags["sparsity"] is None:
        return None
    pattern = check_pattern(_number_or_text(flags["sparsity"]))
    if pattern == "2:4" and flags["max_parameters"] is not None:
        raise WorkbenchError("A budget may choose widths that 2:4 does not fit. Prune first, then sparsify the result.")
    return pattern


def _number_or_text(text: str) -> Any:
    try:
        return float(text)
    except ValueError:
        return text


def _parse_domain_weights(text: str) -> Any:
    """NAME=WEIGHT,... as a dict. A word such as "equal" stays as it is."""
    if "=" not in text:
        return text
    weights = {}
    for entry in text.split(","):
        name, _, weight = entry.rpartition("=")
        weights[name.strip()] = _number_or_text(weight)
    return weights


def _read_inputs(flags: dict[str, Any], text_entries: tuple[str, ...], *models: str) -> _Inputs:
    """All that can fail quickly does so here, before a model loads."""
    from workbench.toolkit import check_destination

    if not flags["compare"]:
        _refuse_unused(["compare_text"], "with --no-compare")
    check_destination(flags["out"], *models)
    text_paths = _named_paths(text_entries)
    compare_paths = _named_paths(flags["compare_text"])
    check_outputs(flags, [flags["out"]], [*text_paths.values(), *compare_paths.values(), flags["cases"]])
    return _Inputs(
        text=_read_texts(text_paths),
        compare_text=_read_texts(compare_paths),
        cases=read_cases(flags) if flags["cases"] else None,
    )


def _named_paths(entries: tuple[str, ...]) -> dict[str, Path]:
    """Each entry is NAME=PATH, or a path, which is then named by its stem if there are several."""
    from workbench.studies.pruning.texts import UNNAMED

    paths: dict[str, Path] = {}
    for entry in entries:
        name, equals, path = entry.partition("=")
        if not (name and equals) or os.path.exists(entry):  # noqa: PTH110 (Path.exists raises for a long name)
            name = UNNAMED if len(entries) == 1 else Path(entry).stem
            path = entry
        if name in paths:
            raise WorkbenchError(f"Two texts are named {name!r}. Give each its own name, as in NAME={path}.")
        paths[name] = Path(path)
    return paths


def _read_texts(paths: dict[str, Path]) -> Any:
    from workbench.studies.pruning.texts import Domains
    from workbench.toolkit import read_text

    domains = Domains()
    for name, path in paths.items():
        with naming(str(path)) if len(paths) > 1 else nullcontext():
            domains[name] = read_text(path)
    return domains or None


def _check_disk_space(model: "wb.Model", flags: dict[str, Any]) -> None:
    """The result is no larger than this model."""
    import torch

    dtype = getattr(torch, flags["save_dtype"]) if flags["save_dtype"] else model.hf.dtype
    check_space(as_path(flags["out"]), dtype.itemsize * model.n_parameters)


def _save_and_compare(
    models: dict[str, "wb.Model"], source: "wb.Model", inputs: _Inputs, flags: dict[str, Any]
) -> None:
    """The last of the models is the new one, made from `source`.

    It is saved first, so that a comparison that fails or is interrupted loses nothing.
    """
    name, new_model = list(models.items())[-1]
    write(lambda: _save(new_model, flags["out"], flags["save_dtype"]))
    steps = new_model.history[len(source.history) :]
    if not flags["as_json"]:
        echo("\n".join(step["summary"] for step in steps))

    comparison = None
    if flags["compare"] and is_heard():
        compared = models | {name: _as_saved(new_model, flags["save_dtype"])}
        comparison = wb.compare(compared, inputs.compare_text, cases=inputs.cases, text_tokens=4096)
    if flags["as_json"]:
        echo(json.dumps({"steps": steps, "comparison": None if comparison is None else comparison.to_dict()}))
    elif comparison is not None:
        echo(repr(comparison))
    write_figure(new_model.report if comparison is None else comparison, flags)


def _save(model: "wb.Model", out: Path, dtype: str | None) -> str:
    """Returns what was written, in words."""
    folder = model.save(out, dtype=dtype)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    written = f"{folder}: {size / 1e6:,.0f} MB"
    if dtype is None and model.hf.dtype.itemsize == 4:
        return f"{written} in float32. Most hub models are in 16 bits: --save-dtype bfloat16 halves it."
    return f"{written}."


def _as_saved(model: "wb.Model", dtype: str | None) -> "wb.Model":
    """The model with its weights rounded as they were saved, but still in its own dtype, which is the faster one."""
    import torch

    from workbench.toolkit import copy_model

    if dtype is None:
        return model
    return copy_model(copy_model(model, getattr(torch, dtype)), model.hf.dtype)
