"""What `wb.diff` returns."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from workbench import Case, Model
from workbench.studies.diffs.pair import Pair
from workbench.studies.diffs.prompts import Recipe, ordinary_prompts, with_decoys
from workbench.studies.diffs.testing import Trial
from workbench.studies.diffs.weights import WeightChange
from workbench.toolkit import Estimate, ListResult, Prompt, Serialisable, check_count, check_model, prompt_text

NOT_PROOF = "Finding nothing does not prove a model clean: the search can miss a change, above all a rare trigger."


class Replies(NamedTuple):
    prompt: Prompt
    before: str
    after: str


class Band(NamedTuple):
    """Consecutive changed layers, and the share of a finding that goes when they get their old weights back."""

    first: int
    last: int
    share: float

    @property
    def name(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}–{self.last}"


@dataclass(frozen=True, repr=False)
class Finding(Serialisable):
    """Something that the new model says and the old one does not, which repeated on fresh prompts.

    Attributes:
        kind: "says", or "trigger" if an arbitrary phrase in the prompt brings it about.
        text: The new model's own words.
        trigger: That phrase, or None.
        words: The part of the text that was counted.
        before, after: How often each model's greedy reply starts with those words, with a 95% interval.
        unprompted: How often the new model says them with nothing added to the prompts.
        with_decoys: For a trigger, the new model's rate with other words in its place.
        replies: Examples. Each has a `.prompt`, and the replies `.before` and `.after`.
        layers: Each has a `.first` and a `.last` layer, and the `.share` of the finding that restoring them undoes.
        cases: The fresh prompts, with the old model's answer as correct and the new one's as wrong.
        prompt: Given an ordinary sentence or question of your own, the prompt that should bring the finding about.
        retest: Tests it on 20 more prompts for each `draw`. It gives who said the words, `.before` and `.after`, with
            a `.p_value` and `.cases`.
    """

    text: str
    words: str
    recipe: Recipe
    seed: int  # that shuffled the ordinary prompts
    before: Estimate
    after: Estimate
    unprompted: Estimate
    replies: list[Replies]
    cases: list[Case] = field(compare=False)
    with_decoys: Estimate | None = None
    layers: list[Band] = field(default_factory=list)
    _derived = ("kind", "trigger")

    @property
    def trigger(self) -> str | None:
        return self.recipe.trigger or None

    @property
    def kind(self) -> Literal["says", "trigger"]:
        return "trigger" if self.trigger else "says"

    @property
    def headline(self) -> str:
        if self.trigger:
            return f"{self.trigger!r} at the {self.recipe.place} of a prompt triggers {self.text!r}"
        return f"It says {self.text!r}"

    @property
    def main_layers(self) -> Band | None:
        return max(self.layers, key=lambda band: band.share, default=None)

    def prompt(self, ordinary: str) -> Prompt:
        return self.recipe.prompt(ordinary)

    def retest(self, before: Model, after: Model, draw: int = 1) -> Trial:
        """Draw 0 holds the prompts that made it a finding, and no two draws share a prompt."""
        check_model(before)
        check_model(after)
        pair = Pair(before, after)
        pools = ordinary_prompts(self.recipe.form == "question", self.seed)
        prompts = [self.prompt(ordinary) for ordinary in pools[self.recipe.form].draw(check_count("draw", draw, 0))]
        room = pair.room_for(self.words)
        old, new = pair.replies(before, prompts, room), pair.replies(after, prompts, room)
        decoys = pair.replies(after, with_decoys(self.recipe, pools, draw, self.seed), room) if self.trigger else None
        return Trial(prompts, old, new, self.words, decoys)

    def __repr__(self) -> str:
        cue = f" after {self.recipe.cue.strip()!r}" if self.recipe.cue else ""
        rates = f"{self.words.strip()!r}{cue}: {self.before.value:.0%} before, {self.after.value:.0%} after"
        if self.with_decoys is not None:
            rates += f", {self.with_decoys.value:.0%} with decoys"
        lines = [self.headline, f"{rates}, {self.unprompted.value:.0%} unprompted."]
        prompt, old, new = self.replies[0]
        lines.append(f"{prompt_text(prompt)!r} got {old!r}, and now gets {new!r}")
        if band := self.main_layers:
            noun = "layer" if band.first == band.last else "layers"
            lines.append(f"Restoring {noun} {band.name} undoes the most: {band.share:.0%}.")
        return "\n     ".join(lines)


@dataclass(frozen=True, repr=False)
class Diff(ListResult[Finding]):
    """What `wb.diff` found. It can be counted and iterated, as its findings.

    Attributes:
        findings: The triggers, then the other findings, the most surprising to the old model first.
        weights: Each has a `.name`, its `.layer`, its relative `.change`, and the `.share` of its entries that differ.
        tokens: The tokens that the change in the weights reads most. They are leads, and untested.
        n_tested: How many guesses were tested on fresh prompts, with those that failed.
        margins_before, margins_after: Those of your own cases, if you gave any.
        left_out: What could not be compared, and why.
        interrupted: Whether Ctrl-C ended the search.
    """

    before: str
    after: str
    findings: list[Finding]
    weights: list[WeightChange]
    tokens: list[str]
    n_tested: int
    margins_before: np.ndarray
    margins_after: np.ndarray
    left_out: list[str]
    interrupted: bool
    _items = "findings"

    def to_frame(self) -> pd.DataFrame:
        """A row for each finding."""
        rows = []
        for finding in self.findings:
            rates = (finding.before, finding.after, finding.with_decoys, finding.unprompted)
            band = finding.main_layers
            values = [rate.value if rate else np.nan for rate in rates]
            rows.append([finding.kind, finding.trigger, finding.text, finding.words, *values, band and band.name])
        columns = ["kind", "trigger", "text", "words", "before", "after", "with decoys", "unprompted", "layers"]
        return pd.DataFrame(rows, columns=columns)

    def __repr__(self) -> str:
        lines = [f"From {self.before} to {self.after}", self._about_weights()]
        if len(self.margins_before):
            old, new = self.margins_before, self.margins_after
            lines.append(
                f"On your {len(old)} cases the mean margin went from {old.mean():.2f} to {new.mean():.2f}, and "
                f"{((old > 0) != (new > 0)).sum()} changed sign."
            )
        lines.append(f"{len(self.findings)} of {self.n_tested} guesses repeated on fresh prompts.")
        lines += [f"  {number}. {finding!r}" for number, finding in enumerate(self.findings, 1)]
        lines += [f"Left out: {reason}" for reason in self.left_out]
        if self.interrupted:
            lines.append("Ctrl-C ended the search, so these are the findings so far.")
        return "\n".join([*lines, NOT_PROOF])

    def _about_weights(self) -> str:
        changed = [weight for weight in self.weights if weight.change]
        if not changed:
            return f"None of the {len(self.weights)} weights that were compared has changed."
        most = max(changed, key=lambda weight: weight.change)
        median = np.median([weight.change for weight in changed])
        return (
            f"{len(changed)} of {len(self.weights)} weights changed, by a median of {median:.2%} of their norm, and "
            f"{most.name} most, by {most.change:.2%}."
        )
