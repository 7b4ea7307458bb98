"""`wb.prune`: score the units, cut out the least important, and refit what stays."""

from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from workbench import Model, WorkbenchError
from workbench.studies.pruning.budget import Built, ShapeTrial, candidates, choose_shape
from workbench.studies.pruning.calibration import Calibration, check_enough, describe_calibration, token_limit
from workbench.studies.pruning.experts import prune_experts
from workbench.studies.pruning.importance import (
    METHODS,
    Importance,
    Ranking,
    at_random,
    by_activation,
    by_gradient,
    by_magnitude,
    by_second_order,
    choose,
)
from workbench.studies.pruning.refit import refit_in_place, tokens_needed
from workbench.studies.pruning.shapes import Shape, check_shares, current_shape, wanted_shape
from workbench.studies.pruning.surgery import Kept, count_parameters, cut_out
from workbench.studies.pruning.texts import count_tokens
from workbench.toolkit import (
    Anatomy,
    Cases,
    MarginTask,
    Result,
    Text,
    Tokens,
    attach_report,
    check_choice,
    check_count,
    check_room,
    check_seed,
    check_stock_weights,
    divisible,
    sparse_weights,
    table,
    take,
)

_JUDGING_TOKENS = 2048  # set aside, to choose between shapes


@dataclass(frozen=True, eq=False, repr=False)
class Pruning(Result):
    """What `wb.prune` did. It is the new model's `report`.

    Attributes:
        before, after: The shapes. Each has .mlp, .heads, .channels, .layers and .kv_heads.
        cases: How many cases led the pruning.
        kept: The original indexes of the .layers, .channels, .neurons and .heads that stay.
        trials: For a budget, each .shape tried, with .parameters and .loss; the chosen first.
    """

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
    trials: list[ShapeTrial]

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
        calibration = describe_calibration(self.calibration_tokens, self.own_text)
        if self.cases:
            calibration += f" {self.cases} cases led it."
        lines = [
            f"Pruned from {self.parameters_before:,} to {self.parameters_after:,} parameters ({fewer:.1%} fewer), "
            f"by {self.importance} importance, {'with a' if self.refit else 'with no'} refit, seed {self.seed}.",
            f"  before: {self.before}",
            f"  after:  {self.after}",
            calibration,
        ]
        if self.trials:
            rows = []
            for trial in self.trials:
                refit = "full" if trial.full else "short"
                rows.append((str(trial.shape), f"{trial.parameters:,}", f"{trial.loss:.3f}", refit))
            lines.append(table(pd.DataFrame(rows, columns=["shape tried", "parameters", "loss", "refit"])))
        return "\n".join(lines)


class _Windows(NamedTuple):
    """The calibration text of each step. The first three begin with the cases' prompts, if there are any."""

    ranking: list[Tokens]  # all of it
    fitting: list[Tokens]  # for least squares, which gains little from the rest
    short_fitting: list[Tokens]  # for a first trial of a shape
    judging: list[Tokens]  # other text, on which shapes are compared
    n_tokens: int  # of `ranking`, without the prompts


@divisible
def prune(
    model: Model,
    *,
    mlp: float = 0,
    heads: float = 0,
    channels: float = 0,
    layers: float = 0,
    experts: float = 0,
    max_parameters: float | None = None,
    importance: Importance | None = None,
    refit: bool = True,
    calibration: Text | None = None,
    calibration_tokens: int | None = None,
    cases: Cases | None = None,
    seed: int = 0,
) -> Model:
    """Remove a model's least important neurons, heads, channels, layers or experts. Returns a new, smaller model, whose
    `report` is a `Pruning`, or with `experts` an `ExpertPruning`.

        wb.prune(model, mlp=0.25).save("small")

    `mlp`, `heads`, `channels` and `layers` are the fractions to remove. Give `max_parameters` instead, and some mixes
    of them are measured. `importance` is "second-order" by default, or "gradient" with `cases`, which prunes for that
    task. `refit` corrects the weights that stay by least squares. The model samples varied text to calibrate on, and
    any `calibration` text is mixed with that. The original is untouched.

    In a mixture of experts, `experts` is the fraction of whole experts to remove, by "activation" importance (REAP).

    The refit needs a calibration token for each neuron that a layer keeps, and ten times that is better. The whole
    calibration text is read before it is sampled.
    """
    shares = {"mlp": mlp, "heads": heads, "channels": channels, "layers": layers}
    check_shares({"experts": experts})
    seed = check_seed(seed)
    if experts:
        if any(shares.values()) or max_parameters is not None or cases is not None:
            raise WorkbenchError("Experts are pruned on their own. Leave out other shares, max_parameters and cases.")
        method = "activation" if importance is None else importance
        return prune_experts(model, experts, method, Calibration(model, calibration, seed), calibration_tokens)

    check_stock_weights(model)
    method = _importance_method(importance, has_cases=cases is not None)
    if refit and sparse_weights(model):
        raise WorkbenchError(
            "A refit would fill this model's zeros. Prune first and sparsify last, or pass refit=False."
        )
    anatomy = Anatomy(model.hf)
    shapes = _shapes_to_try(model, shares, max_parameters)
    check_room("The new model", max(count_parameters(model, shape) for shape in shapes), model.device, model.hf.dtype)

    source = Calibration(model, calibration, seed)
    needed = max(tokens_needed(shape, anatomy.d_head) for shape in shapes)
    limit = token_limit(calibration_tokens, needed)
    task = None if cases is None else MarginTask(model, cases)
    windows = _draw_windows(source, task, method, limit=limit, needed=needed, refit=refit, compares=len(shapes) > 1)
    ranking = _rank(model, method, windows, task, shapes, seed)

    def build(shape: Shape, fitting: list[Tokens]) -> Built:
        kept = choose(model, ranking, shape)
        pruned = cut_out(model, kept)
        if refit:
            refit_in_place(model, kept, pruned, fitting)
        return Built(pruned, kept)

    trials: list[ShapeTrial] = []
    if len(shapes) == 1:
        built = build(shapes[0], windows.fitting)
    else:
        judged_on = windows.judging if task is None else task
        trials, built = choose_shape(
            model, shapes, build, short_text=windows.short_fitting, full_text=windows.fitting, judged_on=judged_on
        )
    report = Pruning(
        before=current_shape(anatomy),
        after=trials[0].shape if trials else shapes[0],
        parameters_before=model.n_parameters,
        parameters_after=built.model.n_parameters,
        importance=method,
        refit=bool(refit),
        calibration_tokens=windows.n_tokens,
        own_text=calibration is None,
        cases=0 if task is None else len(task.cases),
        seed=seed,
        kept=built.kept,
        trials=trials,
    )
    return attach_report(built.model, model, "pruned", report, source.sketch() if windows.n_tokens else None)


def _importance_method(importance: Importance | None, *, has_cases: bool) -> Importance:
    if importance is None:
        return "gradient" if has_cases else "second-order"
    check_choice("importance", importance, METHODS)
    if importance == "gradient" and not has_cases:
        raise WorkbenchError("The 'gradient' importance prunes for a task. Give its cases, or choose 'second-order'.")
    return importance


def _shapes_to_try(model: Model, shares: dict[str, float], budget: float | None) -> list[Shape]:
    check_shares(shares)
    if any(shares.values()) == (budget is not None):
        raise WorkbenchError(
            "Say how much to remove in one way: shares (mlp, heads, channels, layers, experts), as in mlp=0.25, "
            "or max_parameters."
        )
    if budget is None:
        return [wanted_shape(Anatomy(model.hf), shares)]
    if isinstance(budget, float) and budget.is_integer():  # 1e8 is a float
        budget = int(budget)
    return candidates(model, check_count("max_parameters", budget))


def _draw_windows(
    source: Calibration, task: MarginTask | None, method: str, *, limit: int, needed: int, refit: bool, compares: bool
) -> _Windows:
    """Up to `limit` tokens, and none that go unused. A refit takes `needed`; `compares` is whether shapes compete."""
    mixture = source.windows()
    prompts: list[Tokens] = []
    text: list[Tokens] = []
    if refit or method in ("second-order", "activation"):
        if task is not None:
            prompts = take(task.sequences, limit)
        if refit and source.domains:  # before anything is sampled
            check_enough(prompts + take(source.user_windows(), min(limit, needed + 1)), needed)
        text = take(mixture, limit)
        if refit:
            check_enough(prompts + text, needed)
    judging = []
    if compares and task is None:
        judging = take(mixture, min(_JUDGING_TOKENS, max(limit // 4, 2)))
    return _Windows(
        ranking=prompts + text,
        fitting=prompts + take(text, max(limit // 2, 8 * needed)),
        short_fitting=take(prompts, needed) + take(text, 2 * needed),
        judging=judging,
        n_tokens=count_tokens(text),
    )


def _rank(
    model: Model, method: str, windows: _Windows, task: MarginTask | None, shapes: list[Shape], seed: int
) -> Ranking:
    if method == "second-order":
        smallest = Shape(**{axis: min(getattr(shape, axis) for shape in shapes) for axis in Shape._fields})
        return by_second_order(model, windows.ranking, windows.fitting, smallest)
    if method == "activation":
        return by_activation(model, windows.ranking)
    if method == "gradient":
        assert task is not None
        return by_gradient(task)
    if method == "magnitude":
        return by_magnitude(model)
    return at_random(model, seed)
