"""`wb.prune`: score the units, cut out the least important, and refit what stays."""

from dataclasses import dataclass

import pandas as pd

from workbench.core.tokens import Tokens
from workbench.core.workers import broadcast, check_same_inputs
from workbench.inputs.reading import Cases
from workbench.inputs.text import Text
from workbench.loading.memory import check_room
from workbench.loading.model import Model
from workbench.loading.weights import attach_report, check_stock_weights, sparse_weights
from workbench.measure.margins import MarginTask
from workbench.measure.windows import count_tokens, take
from workbench.pruning import importance as ranking
from workbench.pruning.budget import candidates
from workbench.pruning.calibration import Calibration, describe_calibration
from workbench.pruning.experts import prune_experts
from workbench.pruning.refit import check_enough, refit_in_place, tokens_needed
from workbench.pruning.shapes import AXES, Shape, check_shares, current_shape, wanted_shape
from workbench.pruning.surgery import Kept, cut_out, parameters
from workbench.pruning.trials import Trial, choose_shape
from workbench.support.errors import WorkbenchError, check_choice, check_count, check_seed
from workbench.support.results import Result, table

_JUDGING_TOKENS = 2048  # set aside, to choose between shapes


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
    trials: list[Trial]  # the shapes tried for a budget, the chosen one first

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
            describe_calibration(self.calibration_tokens, self.own_text)
            + (f" {self.cases} cases led it." if self.cases else ""),
        ]
        if self.trials:
            rows = [
                (str(trial.shape), f"{trial.parameters:,}", f"{trial.loss:.3f}", "full" if trial.full else "short")
                for trial in self.trials
            ]
            lines.append(table(pd.DataFrame(rows, columns=["shape tried", "parameters", "loss", "refit"])))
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
) -> Model:
    """A new, smaller model. The original is untouched.

        wb.prune(model, mlp=0.25).save("small")

    `mlp`, `heads`, `channels` and `layers` are the fractions to remove. Give `max_parameters` instead, and some mixes
    of them are measured. `importance` is "second-order" by default, or "gradient" with `cases`, which prunes for that
    task. `refit` corrects the weights that stay by least squares. The model samples varied text to calibrate on, and
    any `calibration` text is mixed with that.

    In a mixture of experts, `experts` is the fraction of whole experts to remove, by "activation" importance (REAP).
    """
    check_shares({"experts": experts})
    seed = check_seed(seed)
    if experts:
        if any((mlp, heads, channels, layers)) or max_parameters is not None or cases is not None:
            raise WorkbenchError("Experts are pruned on their own. Leave out other shares, max_parameters and cases.")
        how = "activation" if importance is None else importance
        return prune_experts(model, experts, how, Calibration(model, calibration, seed), calibration_tokens)
    check_stock_weights(model)
    method = ("second-order" if cases is None else "gradient") if importance is None else importance
    check_choice("importance", method, ranking.METHODS)
    if method == "gradient" and cases is None:
        raise WorkbenchError("The 'gradient' importance prunes for a task. Give its cases, or choose 'second-order'.")
    if refit and sparse_weights(model):
        raise WorkbenchError(
            "A refit would fill this model's zeros. Prune first and sparsify last, or pass refit=False."
        )
    shapes = _shapes(model, dict(zip(AXES, (mlp, heads, channels, layers), strict=True)), max_parameters)
    check_room("The new model", max(parameters(model, shape) for shape in shapes), model.device, model.hf.dtype)
    needed = max(tokens_needed(shape, model.anatomy.d_head) for shape in shapes)
    origin = Calibration(model, calibration, seed)
    limit = origin.limit(calibration_tokens, needed)
    task = None if cases is None else MarginTask(model, cases)
    source = origin.windows()
    if refit and origin.domains:  # before anything is sampled
        check_enough(
            (take(task.sequences, limit) if task else []) + take(origin.given(), min(limit, needed + 1)), needed
        )

    needs_text = refit or method in ("second-order", "activation")
    text = take(source, limit) if needs_text else []
    if needs_text and not text:
        raise WorkbenchError("Too little calibration text. Give more, or leave it out and the model writes its own.")
    prompts = take(task.sequences, limit) if task and text else []
    if refit:
        check_enough(prompts + text, needed)
    check_same_inputs(model, shapes, method, refit, text, task and task.tokenized, seed)
    fitted = prompts + take(text, max(limit // 2, 8 * needed))  # least squares gains little from the rest
    smallest = Shape(*map(min, zip(*shapes, strict=True)))
    if method == "second-order":
        scores = ranking.by_second_order(model, prompts + text, fitted, smallest)
    else:
        scores = _ranking(model, method, prompts + text, task, seed)
    scores = {axis: broadcast(values) for axis, values in scores.items()}

    def build(shape: Shape, windows: list[Tokens]) -> tuple[Model, Kept]:
        kept = ranking.choose(model, scores, shape)
        pruned = cut_out(model, kept)
        if refit:
            refit_in_place(model, kept, pruned, windows)
        return pruned, kept

    if len(shapes) > 1:
        judging = [] if task else take(source, min(_JUDGING_TOKENS, max(limit // 4, 2)))
        short = take(prompts, needed) + take(text, 2 * needed)
        trials, pruned, kept = choose_shape(model, shapes, build, short, fitted, task or judging)
    else:
        trials, (pruned, kept) = [], build(shapes[0], fitted)
    shape = trials[0].shape if trials else shapes[0]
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
    )
    return attach_report(pruned, model, "pruned", report, origin.sketch() if text else None)


def _shapes(model: Model, shares: dict[str, float], budget: float | None) -> list[Shape]:
    check_shares(shares)
    if any(shares.values()) == (budget is not None):
        raise WorkbenchError(
            "Say how much to remove in one way: shares (mlp, heads, channels, layers, experts), as in mlp=0.25, "
            "or max_parameters."
        )
    if budget is None:
        return [wanted_shape(model.anatomy, shares)]
    whole = int(budget) if isinstance(budget, float) and budget.is_integer() else budget  # 1e8 is a float
    return candidates(model, check_count("max_parameters", whole))


def _ranking(model: Model, method: str, windows: list[Tokens], task: MarginTask | None, seed: int) -> ranking.Ranking:
    if method == "activation":
        return ranking.by_activation(model, windows)
    if method == "gradient" and task:
        return ranking.by_gradient(task)
    return ranking.by_magnitude(model) if method == "magnitude" else ranking.at_random(model, seed)
