"""`wb.prune`: score the units, cut out the least important, and refit what stays."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from workbench.core.tokens import Tokens
from workbench.core.workers import broadcast, check_same_inputs
from workbench.inputs.reading import Cases
from workbench.inputs.text import Text
from workbench.loading.memory import check_room
from workbench.loading.model import Model
from workbench.loading.weights import attach_report, check_stock_weights
from workbench.measure.divergence import divergences
from workbench.measure.margins import MarginTask, logistic_loss
from workbench.measure.windows import count_tokens, take
from workbench.pruning import importance as ranking
from workbench.pruning.budget import candidates
from workbench.pruning.calibration import Calibration, Recipe, check_recipe, describe_calibration
from workbench.pruning.experts import prune_experts
from workbench.pruning.refit import check_enough, refit_in_place, tokens_needed
from workbench.pruning.sensitivity import measure_sensitivity
from workbench.pruning.shapes import AXES, Shape, check_shares, current_shape, wanted_shape
from workbench.pruning.surgery import Kept, cut_out, parameters
from workbench.support.errors import WorkbenchError, check_choice, check_count, check_seed
from workbench.support.progress import progress
from workbench.support.results import Result, table

_JUDGING_TOKENS = 1024  # set aside, to choose between shapes


class Trial(NamedTuple):
    shape: Shape
    parameters: int
    loss: float  # KL from the original on text that was set aside; with cases, the logistic loss of their margins


@dataclass(frozen=True, eq=False, repr=False)
class Pruning(Result):
    """What `wb.prune` did. It is the new model's `report`."""

    before: Shape
    after: Shape
    parameters_before: int
    parameters_after: int
    importance: str
    refit: bool
    calibration_tokens: int
    own_text: bool  # whether the model sampled the calibration text
    cases: int
    seed: int
    kept: Kept
    trials: list[Trial]  # the shapes tried for a budget, best first
    recipe: int

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "axis": [*Shape._fields, "parameters"],
                "before": [*self.before, self.parameters_before],
                "after": [*self.after, self.parameters_after],
            }
        )

    def __repr__(self) -> str:
        fewer = 1 - self.parameters_after / self.parameters_before
        lines = [
            f"Pruned from {self.parameters_before:,} to {self.parameters_after:,} parameters ({fewer:.1%} fewer), "
            f"by {self.importance} importance, {'with a' if self.refit else 'with no'} refit, seed {self.seed}.",
            f"  before: {self.before}",
            f"  after:  {self.after}",
            describe_calibration(self.calibration_tokens, self.own_text, self.recipe)
            + (f" {self.cases} cases led it." if self.cases else ""),
        ]
        if self.trials:
            rows = [(str(trial.shape), f"{trial.parameters:,}", f"{trial.loss:.3f}") for trial in self.trials]
            lines.append(table(pd.DataFrame(rows, columns=["shape tried", "parameters", "loss"])))
        return "\n".join(lines)


def prune(
    model: Model,
    *,
    mlp: float = 0,
    heads: float = 0,
    channels: float = 0,
    layers: float = 0,
    experts: float = 0,
    max_parameters: float | None = None,
    importance: ranking.Importance | None = None,
    refit: bool = True,
    calibration: Text | None = None,
    calibration_tokens: int | None = None,
    cases: Cases | None = None,
    seed: int = 0,
    recipe: Recipe = 2,
) -> Model:
    """A new, smaller model. The original is untouched.

        wb.prune(model, mlp=0.25).save("small")

    `mlp`, `heads`, `channels` and `layers` are the fractions to remove. Give `max_parameters` instead, and some mixes
    of them are measured. `importance` is "second-order" by default, or "gradient" with `cases`, which prunes for that
    task. `refit` corrects the weights that stay by least squares. The model samples varied text to calibrate on, and
    any `calibration` text is mixed with that. `recipe=1` prunes as the releases without this argument did.

    In a mixture of experts, `experts` is the fraction of whole experts to remove, by "activation" importance (REAP).
    """
    check_shares({"experts": experts})
    seed = check_seed(seed)
    if experts:
        if any((mlp, heads, channels, layers)) or max_parameters is not None or cases is not None:
            raise WorkbenchError("Experts are pruned on their own. Leave out other shares, max_parameters and cases.")
        how = "activation" if importance is None else importance
        return prune_experts(model, experts, how, Calibration(model, calibration, seed, 1), calibration_tokens)
    check_recipe(recipe)
    check_stock_weights(model)
    method = ("second-order" if cases is None else "gradient") if importance is None else importance
    check_choice("importance", method, ranking.METHODS)
    if method == "gradient" and cases is None:
        raise WorkbenchError("The 'gradient' importance prunes for a task. Give its cases, or choose 'second-order'.")
    if refit and any(step.get("step") == "sparsified" for step in model.history):
        raise WorkbenchError(
            "A refit would fill this model's zeros. Prune first and sparsify last, or pass refit=False."
        )
    shapes = _shapes(model, dict(zip(AXES, (mlp, heads, channels, layers), strict=True)), max_parameters, recipe)
    check_room("The new model", max(parameters(model, shape) for shape in shapes), model.device, model.hf.dtype)
    needed = max(tokens_needed(shape, model.anatomy.d_head) for shape in shapes)
    origin = Calibration(model, calibration, seed, recipe)
    limit = origin.limit(calibration_tokens, needed)
    task = None if cases is None else MarginTask(model, cases)
    source = origin.windows()
    if refit and origin.domains:  # before anything is sampled
        check_enough(
            (take(task.sequences, limit) if task else []) + take(origin.given(), min(limit, needed + 1)), needed
        )

    judging = take(source, min(_JUDGING_TOKENS, max(limit // 4, 2))) if len(shapes) > 1 and not task else []
    needs_text = refit or method in ("second-order", "activation")
    text = take(source, limit) if needs_text else []
    if needs_text and not text:
        raise WorkbenchError("Too little calibration text. Give more, or leave it out and the model writes its own.")
    prompts = take(task.sequences, limit) if task and text else []
    if refit:
        check_enough(prompts + text, needed)
    check_same_inputs(model, shapes, method, refit, text, task and task.tokenized, seed)
    # Rare events decide a unit's sensitivity, so that takes all the text. Least squares gains little from the rest.
    fitted = prompts + (text if recipe == 1 else take(text, max(limit // 2, 8 * needed)))
    smallest = Shape(*map(min, zip(*shapes, strict=True)))
    if method == "second-order" and recipe == 2:
        scores = _default_ranking(model, prompts + text, fitted, smallest)
    else:
        scores = _ranking(model, method, prompts + text, task, smallest, seed)
    scores = {axis: broadcast(values) for axis, values in scores.items()}

    def build(shape: Shape, windows: list[Tokens]) -> tuple[Model, Kept]:
        kept = ranking.choose(model, scores, shape)
        pruned = cut_out(model, kept)
        if refit:
            refit_in_place(model, kept, pruned, windows, recipe)
        return pruned, kept

    trials = []
    if len(shapes) > 1:
        sample = take(prompts, needed) + take(text, 2 * needed)  # a short refit is enough to rank the shapes
        with progress("Trying shapes", len(shapes), "shape") as bar:
            for shape in shapes:
                own = _loss(model, build(shape, sample)[0], judging, task)
                loss = float(broadcast(torch.tensor([own], dtype=torch.float64)))
                trials.append(Trial(shape, parameters(model, shape), loss))
                bar.update()
        trials.sort(key=lambda trial: trial.loss)
    shape = trials[0].shape if trials else shapes[0]
    pruned, kept = build(shape, fitted)
    report = Pruning(
        before=current_shape(model.anatomy),
        after=shape,
        parameters_before=model.n_parameters,
        parameters_after=pruned.n_parameters,
        importance=method,
        refit=bool(refit),
        calibration_tokens=count_tokens(text),
        own_text=calibration is None,
        cases=len(task.cases) if task else 0,
        seed=seed,
        kept=kept,
        trials=trials,
        recipe=recipe,
    )
    return attach_report(pruned, model, "pruned", report, origin.sketch() if text else None)


def _shapes(model: Model, shares: dict[str, float], budget: float | None, recipe: Recipe) -> list[Shape]:
    check_shares(shares)
    if any(shares.values()) == (budget is not None):
        raise WorkbenchError(
            "Say how much to remove in one way: shares (mlp, heads, channels, layers, experts), as in mlp=0.25, "
            "or max_parameters."
        )
    if budget is None:
        return [wanted_shape(model.anatomy, shares, recipe)]
    whole = int(budget) if isinstance(budget, float) and budget.is_integer() else budget  # 1e8 is a float
    return candidates(model, check_count("max_parameters", whole), recipe)


def _default_ranking(model: Model, windows: list[Tokens], fitted: list[Tokens], smallest: Shape) -> ranking.Ranking:
    """Each axis by the method that measured best for it on a real model."""
    full = current_shape(model.anatomy)
    scores = ranking.by_second_order(model, fitted, smallest._replace(mlp=full.mlp, channels=full.channels))
    if smallest.mlp < full.mlp:
        sensitivity = measure_sensitivity(model, windows)
        scores["mlp"] = ranking.by_second_order(model, fitted, full._replace(mlp=smallest.mlp), sensitivity)["mlp"]
    if smallest.channels < full.channels:
        scores["channels"] = ranking.by_activation(model, fitted)["channels"]
    return scores


def _ranking(
    model: Model, method: str, windows: list[Tokens], task: MarginTask | None, smallest: Shape, seed: int
) -> ranking.Ranking:
    if method == "second-order":
        return ranking.by_second_order(model, windows, smallest)
    if method == "activation":
        return ranking.by_activation(model, windows)
    if method == "gradient" and task:
        return ranking.by_gradient(task)
    return ranking.by_magnitude(model) if method == "magnitude" else ranking.at_random(model, seed)


def _loss(model: Model, pruned: Model, windows: list[Tokens], task: MarginTask | None) -> float:
    if task:
        return logistic_loss(MarginTask(pruned, task.cases).values())
    return float(np.nan_to_num(divergences([model, pruned], windows, "Judging")[1].kl, nan=np.inf))
