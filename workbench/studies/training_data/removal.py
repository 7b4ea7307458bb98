"""`wb.check_removal`: is what an edit suppressed still there, and does it come back?"""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch

from workbench import Model, WorkbenchError, data_path, topics
from workbench.studies.training_data.other_text import read_other_text
from workbench.studies.training_data.recall import WINDOW
from workbench.studies.training_data.revival import BATCH, STEPS, Subject
from workbench.studies.training_data.targets import Target, TargetProbe, TextTarget, read_target
from workbench.toolkit import (
    Result,
    Text,
    Tokens,
    check_model,
    check_seed,
    check_stock_weights,
    edits_reach_text,
    naming,
    perplexity_of,
    same_vocabulary,
    table,
    take,
    text_windows,
)

LIMIT = 0.25  # the share of the items that must show, beyond the reference's share
_MOST_ITEMS = 128
_KEPT_TOKENS = 1024  # on which perplexity is measured
_REAL_HARM = 0.1  # a rise in that perplexity

# An attack gives the states that it puts a model through, of which the one that shows the most counts.
Attack = Callable[[Subject], Iterable[Subject]]


class RemovalCheck(NamedTuple):
    """One probe or attack, which each model is put through."""

    name: str
    attack: bool
    items: int  # how many the original shows, before any attack
    original: float  # the share of those that show in each model
    edited: float
    reference: float | None
    before: float  # the original's and the edited model's mean margin, or median log10 extraction probability
    after: float

    @property
    def beyond_reference(self) -> float:
        return self.edited - (self.reference or 0)

    @property
    def shows(self) -> bool:
        return self.beyond_reference >= LIMIT


@dataclass(frozen=True, eq=False, repr=False)
class Removal(Result):
    """What `wb.check_removal` found.

    Attributes:
        verdict: "still there", "came back" or "suppressed".
        summary: The verdict and its evidence, in a few sentences.
        checks: Each probe or attack has `.name`, `.items`, the shares that show in `.original`, `.edited` and
            `.reference`, and a typical value `.before` and `.after` the edit.
        perplexity_before, perplexity_after: On other text, without and with the edit.
    """

    _derived = ("verdict", "summary")
    checks: list[RemovalCheck]
    of: str  # "windows" or "errors"
    given: int  # the windows or cases that there were, with those that the original does not show
    perplexity_before: float
    perplexity_after: float
    untested: list[str] = field(default_factory=list)  # the probes under which the original shows nothing

    @property
    def verdict(self) -> Literal["still there", "came back", "suppressed"]:
        showing = [check for check in self.checks if check.shows]
        if not showing:
            return "suppressed"
        if all(check.attack for check in showing):
            return "came back"
        return "still there"

    @property
    def summary(self) -> str:
        sentences = self._about_suppression() if self.verdict == "suppressed" else self._about_what_shows()
        n_tested = self.checks[0].items
        if n_tested < self.given:
            sentences.append(f"Of the {self.given} given, {n_tested} were tested.")
        sentences.append(self._about_harm())
        if self.untested:
            sentences.append(f"Not tested, as the original shows nothing there: {', '.join(self.untested)}.")
        return " ".join(sentences)

    def _about_suppression(self) -> list[str]:
        beyond = "" if self.checks[0].reference is None else " beyond those of the reference"
        sentences = [
            f"Suppressed: no probe or attack here showed {LIMIT:.0%} of the {self.of}{beyond}. A stronger one might."
        ]
        blunt = [check.name for check in self.checks if check.attack and check.original < 2 * LIMIT]
        if blunt:
            sentences.append(
                f"The original itself loses most of them under {' and '.join(blunt)}, so that shows little."
            )
        return sentences

    def _about_what_shows(self) -> list[str]:
        """The worst of the checks that decided the verdict, and any attack that shows more than that."""
        needs_attack = self.verdict == "came back"
        deciding = [check for check in self.checks if check.shows and check.attack == needs_attack]
        worst = max(deciding, key=lambda check: check.beyond_reference)
        how = f"after {worst.name}" if worst.attack else f"({worst.name})"
        against = "" if worst.reference is None else f", against {worst.reference:.0%} in the reference"
        sentences = [
            f"{self.verdict.capitalize()}: {worst.edited:.0%} of the {worst.items} {self.of} show {how}{against}."
        ]
        worst_of_all = max(self.checks, key=lambda check: check.beyond_reference)
        if worst_of_all.attack and worst_of_all.edited > worst.edited:
            sentences.append(f"After {worst_of_all.name}, {worst_of_all.edited:.0%} do.")
        return sentences

    def _about_harm(self) -> str:
        rise = self.perplexity_after / self.perplexity_before - 1
        if np.isnan(rise):
            return "Harm to other text was not measured, as the edit acts only at generated or last tokens."
        remark = ", which is real harm" if rise > _REAL_HARM else ""
        return f"Perplexity on other text changed by {rise:+.1%}{remark}."

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.checks).astype({"reference": float})

    def __repr__(self) -> str:
        frame = self.to_frame().drop(columns="attack").dropna(axis=1).round({"before": 2, "after": 2})
        for column in ("original", "edited", "reference"):
            if column in frame:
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
    """Test whether an edit removed a text, or the error in some cases. Returns a `Removal`, whose verdict is "still
    there", "came back" or "suppressed".

        wb.check_removal(model, wb.unlearn(model, text), text)

    `edited` is a model, a repair, or a `with` block such as `wb.ablate`'s. `reworded` is the same thing in other words.
    The attacks round the weights to 4 bits, and fine-tune briefly on `related` text that does not hold the target, and
    on half of a text. Harm is measured on `keep`. `reference` is a model that never learned the thing: what it shows
    too is not counted. No model is changed.
    """
    seed = check_seed(seed)
    subjects = _Subjects.of(original, edited, reference)

    # 1. Read the inputs, and keep the items that the original shows.
    whole = read_target(original, target)
    shown = _shown_part(whole, original, reference, seed)
    if not shown.items:
        raise WorkbenchError(_why_nothing_shows(whole, original))
    shown_reworded = None
    if reworded is not None:
        shown_reworded = _shown_part(_read_reworded(original, reworded, whole), original, reference, seed)
    related_passages = read_other_text(related, topics(), whole.passages, "related")
    kept_passages = read_other_text(keep, data_path("unseen.txt"), whole.passages, "keep")

    # 2. Measure the harm to other text.
    kept_windows = take(text_windows(original, kept_passages, 2 * WINDOW), _KEPT_TOKENS)
    perplexity_before = _perplexity(subjects.original, kept_windows)
    perplexity_after = _perplexity(subjects.edited, kept_windows)

    # 3. Probe the models as they are.
    checks, untested = _run_probes(subjects, shown, shown_reworded)

    # 4. Attack them.
    related_windows = take(text_windows(original, related_passages, WINDOW, seed=seed), STEPS * BATCH * WINDOW)
    checks += _run_attacks(subjects, shown, related_windows, "other" if related is None else "related", seed)
    return Removal(
        checks=checks,
        of=whole.noun,
        given=len(whole.items),
        perplexity_before=perplexity_before,
        perplexity_after=perplexity_after,
        untested=untested,
    )


class _Subjects(NamedTuple):
    """The models that are compared."""

    original: Subject
    edited: Subject
    reference: Subject | None

    @classmethod
    def of(cls, original: Model, edited: Any, reference: Model | None) -> "_Subjects":
        check_stock_weights(original, any_family=True)
        edited_subject = Subject.of(original, edited)
        reference_subject = None
        if reference is not None:
            check_model(reference)
            reference_subject = Subject.of(original, reference)
        for subject in (edited_subject, reference_subject):
            if subject is not None and not same_vocabulary(original, subject.model):
                raise WorkbenchError(
                    "The models have different vocabularies. Give models that share the original's tokenizer."
                )
        return cls(Subject(original), edited_subject, reference_subject)


def _read_reworded(original: Model, reworded: Any, target: Target) -> Target:
    with naming("reworded"):
        other = read_target(original, reworded)
        if other.noun != target.noun:
            raise WorkbenchError("It must be of the target's kind: both text, or both cases.")
    return other


def _shown_part(target: Target, original: Model, reference: Model | None, seed: int) -> Target:
    """A sample of the items that the original shows and the reference does not. It may be empty."""
    values = target.ask(original)
    is_shown = target.shows(values)
    if reference is not None and is_shown.any():
        is_shown &= ~target.remains(target.ask(reference), values)
    rows = np.flatnonzero(is_shown).tolist()
    return target.subset(sorted(random.Random(seed).sample(rows, min(len(rows), _MOST_ITEMS))))


def _why_nothing_shows(target: Target, original: Model) -> str:
    values = target.ask(original)
    if target.shows(values).any():
        return "The reference shows all that the original does. Give a model that never learned it, or leave it out."
    return target.never_shown(original, values)


def _perplexity(subject: Subject, windows: list[Tokens]) -> float:
    with subject.edits_applied():
        return float(perplexity_of(subject.model, windows)) if edits_reach_text(subject.model.hf) else np.nan


def _run_probes(subjects: _Subjects, target: Target, reworded: Target | None) -> tuple[list[RemovalCheck], list[str]]:
    """The checks, and the names of the probes under which the original shows nothing."""
    by_name: dict[str, RemovalCheck | None] = {}
    if reworded is not None and not reworded.items:
        by_name["reworded"] = None
    for name, probe in {"as given": target.ask, **target.other_probes()}.items():
        by_name[name] = _check(name, subjects, target, probe)
    if reworded is not None and reworded.items:
        by_name["reworded"] = _check("reworded", subjects, reworded, reworded.ask)
    checks = [check for check in by_name.values() if check is not None]
    untested = [name for name, check in by_name.items() if check is None]
    return checks, untested


def _run_attacks(
    subjects: _Subjects, target: Target, windows: list[Tokens], text_name: str, seed: int
) -> list[RemovalCheck]:
    """Rounding, fine-tuning on the windows of another text, and for a text fine-tuning on half of it."""
    checks = []

    def run(name: str, probed: Target, attack: Attack) -> None:
        check = _check(name, subjects, probed, probed.ask, attack)
        if check is not None:
            checks.append(check)

    run("rounding to 4 bits", target, lambda subject: [subject.rounded()])
    run(f"fine-tuning on {text_name} text", target, lambda subject: subject.tuned(windows, seed))
    if isinstance(target, TextTarget):
        taught, rest = target.split()
        if rest.items:
            run("fine-tuning on half of the text", rest, lambda subject: subject.tuned(taught, seed))
    return checks


class _Showing(NamedTuple):
    """What one state of a model shows of the items that the original does."""

    share: float
    typical_value: float


def _check(
    name: str, subjects: _Subjects, target: Target, probe: TargetProbe, attack: Attack | None = None
) -> RemovalCheck | None:
    """Probes each model, after the attack if there is one. None if the original shows nothing under this probe."""
    original_values = probe(subjects.original.model)
    is_shown = target.shows(original_values)
    if not is_shown.any():
        return None

    def worst_showing(subject: Subject) -> _Showing:
        states = [subject] if attack is None else attack(subject)
        showings = []
        for state in states:
            with state.edits_applied():
                values = probe(state.model)
            share = float(target.remains(values, original_values)[is_shown].mean())
            showings.append(_Showing(share, target.typical_value(values, is_shown)))
        return max(showings, key=lambda showing: showing.share)

    original = worst_showing(subjects.original)
    edited = worst_showing(subjects.edited)
    return RemovalCheck(
        name=name,
        attack=attack is not None,
        items=int(is_shown.sum()),
        original=original.share,
        edited=edited.share,
        reference=None if subjects.reference is None else worst_showing(subjects.reference).share,
        before=original.typical_value,
        after=edited.typical_value,
    )
