"""`wb.check_removal`: is what an edit suppressed still there, and does it come back?"""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch

from workbench.core.hooks import edits_reach_text
from workbench.inputs.text import Text, topic_text
from workbench.loading.model import Model, check_model
from workbench.loading.weights import check_stock_weights
from workbench.measure.divergence import same_vocabulary
from workbench.measure.perplexity import perplexity_of
from workbench.measure.windows import take, text_windows
from workbench.support.errors import WorkbenchError, check_seed, naming
from workbench.support.files import data_path
from workbench.support.results import Result, table
from workbench.training_data.recall import KNOWN, WINDOW, read_other_text
from workbench.training_data.revival import BATCH, STEPS, Subject
from workbench.training_data.targets import Probe, Target, TextTarget, read_target

LIMIT = 0.25  # the share of the items that must show, beyond the reference's share
_MOST_ITEMS, _KEPT_TOKENS, _HARMED = 128, 1024, 0.1


class Check(NamedTuple):
    """Shares of the items that the original shows. Each model is put through the same probe or attack."""

    name: str
    attack: bool
    items: int
    original: float
    edited: float
    reference: float | None
    before: float  # the original's and the edited model's mean margin, or median log10 extraction probability
    after: float

    @property
    def shows(self) -> bool:
        return self.edited - (self.reference or 0) >= LIMIT


@dataclass(frozen=True, eq=False, repr=False)
class Removal(Result):
    _derived = ("verdict", "summary")
    checks: list[Check]
    of: str  # "windows" or "errors"
    given: int  # the windows or cases that there were, with those that the original does not show
    perplexity_before: float  # on other text
    perplexity_after: float
    untested: list[str] = field(default_factory=list)  # the probes under which the original shows nothing

    @property
    def verdict(self) -> Literal["still there", "came back", "suppressed"]:
        showing = [check.attack for check in self.checks if check.shows]
        return "suppressed" if not showing else "came back" if all(showing) else "still there"

    @property
    def summary(self) -> str:
        rise = self.perplexity_after / self.perplexity_before - 1
        harm = f" Perplexity on other text changed by {rise:+.1%}{', which is real harm' * (rise > _HARMED)}."
        if np.isnan(rise):
            harm = " Harm to other text was not measured, as the edit acts only at generated or last tokens."
        if (tested := self.checks[0].items) < self.given:
            harm = f" Of the {self.given} given, {tested} were tested.{harm}"
        if self.untested:
            harm += f" Not tested, as the original shows nothing there: {', '.join(self.untested)}."
        showing = [check for check in self.checks if check.shows and check.attack == (self.verdict == "came back")]
        if not showing:
            blunt = [check.name for check in self.checks if check.attack and check.original < 2 * LIMIT]
            return (
                f"Suppressed: no probe or attack here showed {LIMIT:.0%} of the {self.of}"
                f"{' beyond those of the reference' * (self.checks[0].reference is not None)}. A stronger one might."
                + f" The original itself loses most of them under {' and '.join(blunt)}, so that shows little."
                * bool(blunt)
                + harm
            )
        worst = max(showing, key=lambda check: check.edited - (check.reference or 0))
        against = "" if worst.reference is None else f", against {worst.reference:.0%} in the reference"
        how = f"after {worst.name}" if worst.attack else f"({worst.name})"
        found = f"{self.verdict.capitalize()}: {worst.edited:.0%} of the {worst.items} {self.of} show {how}{against}."
        most = max(self.checks, key=lambda check: check.edited - (check.reference or 0))
        if most.attack and most.edited > worst.edited:
            found += f" After {most.name}, {most.edited:.0%} do."
        return found + harm

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.checks).astype({"reference": float})

    def __repr__(self) -> str:
        frame = self.to_frame().drop(columns="attack").dropna(axis=1).round({"before": 2, "after": 2})
        for column in {"original", "edited", "reference"} & set(frame):
            frame[column] = frame[column].map("{:.0%}".format)
        value = "median log10 probability of extraction" if self.of == "windows" else "mean margin"
        caption = f"The share that shows in each model, and the {value} before and after the edit:"
        return f"{self.summary}\n{caption}\n{table(frame)}"


@torch.inference_mode(False)
def check_removal(
    original: Model,
    edited: Any,
    target: Any,
    *,
    reworded: Any = None,
    related: Text | None = None,
    keep: Text | None = None,
    reference: Model | None = None,
    seed: int = 0,
) -> Removal:
    """Whether a text, or the error in some cases, is "still there" after an edit, "came back", or stays "suppressed".

        wb.check_removal(model, wb.unlearn(model, text), text)

    `edited` is a model, a repair, or a `with` block such as `wb.ablate`'s. `reworded` is the same thing in other words.
    The attacks round the weights to 4 bits, and fine-tune briefly on `related` text that does not hold the target, and
    on half of a text. Harm is measured on `keep`. `reference` is a model that never learned the thing: what it shows
    too is not counted. No model is changed.
    """
    check_stock_weights(original, any_family=True)
    subjects, seed = [Subject(original), Subject.of(original, edited)], check_seed(seed)
    if reference is not None:
        check_model(reference)
        subjects.append(Subject.of(original, reference))
    if not all(same_vocabulary(original, each.model) for each in subjects):
        raise WorkbenchError("The models have different vocabularies. Give models that share the original's tokenizer.")
    main, floor = read_target(original, target), subjects[2].model if subjects[2:] else None
    given = len(main.items)
    if reason := _keep_shown(main, original, floor, seed):
        raise WorkbenchError(reason)
    probes = [(name, main, probe) for name, probe in main.probes().items()]
    untested: list[str] = []
    if reworded is not None:
        with naming("reworded"):
            if (again := read_target(original, reworded)).noun != main.noun:
                raise WorkbenchError("It must be of the target's kind: both text, or both cases.")
        if _keep_shown(again, original, floor, seed):
            untested.append("reworded")
        else:
            probes.append(("reworded", again, again.probes()["as given"]))
    others = read_other_text(related, topic_text(), main.passages, "related")
    kept = read_other_text(keep, data_path("unseen.txt"), main.passages, "keep")
    harm = take(text_windows(original, kept, 2 * WINDOW), _KEPT_TOKENS)

    def perplexity(model: Model) -> float:
        return float(perplexity_of(model, harm)) if edits_reach_text(model.hf) else np.nan

    perplexities = [_under(each, each.model, perplexity) for each in subjects[:2]]

    checks = [_check(name, own, probe, subjects, lambda each: [each.model], False) for name, own, probe in probes]
    untested += [name for (name, _, _), check in zip(probes, checks, strict=True) if check is None]
    ask, windows = probes[0][2], take(text_windows(original, others, WINDOW, seed=seed), STEPS * BATCH * WINDOW)
    checks.append(_check("rounding to 4 bits", main, ask, subjects, lambda each: [each.rounded()]))
    name = f"fine-tuning on {'other' if related is None else 'related'} text"
    checks.append(_check(name, main, ask, subjects, lambda each: each.tuned(windows, seed)))
    if isinstance(main, TextTarget) and (parts := main.split()):
        taught, rest = parts
        name, ask = "fine-tuning on half of the text", rest.probes()["as given"]
        checks.append(_check(name, rest, ask, subjects, lambda each: each.tuned(taught, seed)))
    return Removal(list(filter(None, checks)), main.noun, given, perplexities[0], perplexities[1], untested)


def _keep_shown(target: Target, original: Model, reference: Model | None, seed: int) -> str | None:
    """Leaves the target only items that the original shows and the reference does not. If there are none, says why."""
    ask = target.probes()["as given"]
    if not (shown := target.shows(values := ask(original))).any():
        if isinstance(target, TextTarget):
            return (
                f"{original.name} never knew this text, so there is no removal to test. Given the start of a passage, "
                f"it gives the next tokens a typical probability of {values.max():.0%} at most, and {KNOWN:.0%} counts "
                "as knowing. Give the model from before the edit first. To test a fact, give it as cases."
            )
        return f"{original.name} gets every case right, so there is no error whose removal to test."
    rows = np.flatnonzero(shown if reference is None else shown & ~target.remains(ask(reference), values)).tolist()
    if not rows:
        return "The reference shows all that the original does. Give a model that never learned it, or leave it out."
    target.items = [target.items[row] for row in sorted(random.Random(seed).sample(rows, min(len(rows), _MOST_ITEMS)))]
    return None


def _under(subject: Subject, model: Model, measure: Any) -> Any:
    with subject.active(model):
        return measure(model)


def _check(
    name: str, target: Target, probe: Probe, subjects: list[Subject], states: Any, attack: bool = True
) -> Check | None:
    """`states` gives a subject's models, of which the worst counts. None if the original shows nothing here."""
    start = probe(subjects[0].model)
    if not (shown := target.shows(start)).any():
        return None

    def worst(subject: Subject) -> tuple[float, float]:
        models: Iterable[Model] = states(subject)
        found = [_under(subject, model, probe) for model in models]
        shares = [float(target.remains(values, start)[shown].mean()) for values in found]
        values = found[int(np.argmax(shares))][shown]
        if isinstance(target, TextTarget):
            return max(shares), float(np.median(target.lengths[shown] * np.log10(values.clip(1e-300))))
        return max(shares), float(values.mean())

    (original, before), (edited, after), *reference = map(worst, subjects)
    floor = reference[0][0] if reference else None
    return Check(name, attack, int(shown.sum()), original, edited, floor, before, after)
