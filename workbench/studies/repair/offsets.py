"""The offset control: no edit to the model, but a constant added to each answer's token and to each listed position.

It is as strong as we can make it. It is told which answers compete, it may outweigh the model as far as it likes, and
the validation cases choose among its forms.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special

from workbench import Case, Model, Scores
from workbench.toolkit import END, MarginTask, Searchable, fold, prompt_text

_FORMS = (("position",), ("token",), ("position", "token"))  # the kinds of trait that get an offset
_STRONG_RIDGE, _WEAK_RIDGE = 1.0, 0.01
_WEIGHT_BOUNDS = (1e-3, 100)  # of the model's own preference, beside the offsets
_ONE_SIDED = 0.95  # offsets alone get this share of one-sided cases right


class Trait(NamedTuple):
    """Something about an answer that a bias could favour."""

    kind: str  # "token" or "position"
    number: int  # the token's id, or the answer's place among those that the prompt lists


@dataclass(frozen=True)
class Offsets:
    by_trait: dict[Trait, float]  # in logits; empty if no offset helps

    def added_to(self, model: Model, scores: Scores) -> Scores:
        """The scores, with margins that include the offsets."""
        if not self.by_trait:
            return scores
        answers = _AnswerTable(MarginTask(model, scores.cases), scores)
        return replace(scores, margins=answers.margins(self.by_trait))


def fit_offsets(model: Model, search: Scores, validation: Scores) -> Offsets:
    """Fitted on the search cases. Of all the forms, and of none at all, the best on the validation cases."""
    search_answers = _AnswerTable(MarginTask(model, search.cases), search)
    validation_answers = _AnswerTable(MarginTask(model, validation.cases), validation)
    best = Offsets({})
    best_accuracy = validation.accuracy
    for kinds in _FORMS:
        for ridge in (_STRONG_RIDGE, _WEAK_RIDGE):
            by_trait = search_answers.fit(kinds, ridge)
            accuracy = validation_answers.accuracy(by_trait)
            if by_trait and accuracy > best_accuracy:
                best = Offsets(by_trait)
                best_accuracy = accuracy
    return best


def describe_one_sidedness(search: MarginTask, validation: MarginTask) -> str | None:
    """If offsets get nearly all the cases right with no model at all, sentences that say why and what to add."""
    search_answers, validation_answers = _AnswerTable(search), _AnswerTable(validation)
    for kinds in _FORMS:
        by_trait = search_answers.fit(kinds, _WEAK_RIDGE)
        if min(search_answers.accuracy(by_trait), validation_answers.accuracy(by_trait)) >= _ONE_SIDED:
            return _describe_preference(search.model, search_answers, list(by_trait))
    return None


class _AnswerTable:
    """The answers of some cases as a padded [case, answer] table, right ones first.

    With no scores, the model is taken to have no preference among them.
    """

    def __init__(self, task: MarginTask, scores: Scores | None = None) -> None:
        by_case = [_answer_traits(task, row) for row in range(len(task))]
        width = max(map(len, by_case))
        self.shape = (len(task), width)
        self.is_right = np.zeros(self.shape, dtype=bool)
        self.is_wrong = np.zeros(self.shape, dtype=bool)
        self.traits: list[list[Trait]] = []  # of each cell, row after row
        for row, by_answer in enumerate(by_case):
            n_right = len(task.tokenized[row].correct)
            self.is_right[row, :n_right] = True
            self.is_wrong[row, n_right : len(by_answer)] = True
            self.traits += by_answer + [[]] * (width - len(by_answer))
        self.is_answer = self.is_right | self.is_wrong
        self.log_shares = np.zeros(self.shape)  # the model's own preference
        if scores is not None:
            self.log_shares[self.is_answer] = np.concatenate(scores.shares)

    def count_traits(self, chosen: np.ndarray) -> Counter[Trait]:
        """How many of the chosen cells have each trait."""
        counts: Counter[Trait] = Counter()
        for cell in np.flatnonzero(chosen):
            counts.update(self.traits[cell])
        return counts

    def margins(self, by_trait: dict[Trait, float]) -> np.ndarray:
        """[case]: the best right answer against the best wrong one, with these offsets."""
        shifts = []
        for traits in self.traits:
            shifts.append(sum(by_trait.get(trait, 0.0) for trait in traits))
        logits = self.log_shares + np.reshape(shifts, self.shape)
        best_right = np.where(self.is_right, logits, -np.inf).max(1)
        best_wrong = np.where(self.is_wrong, logits, -np.inf).max(1)
        return np.asarray(best_right - best_wrong)

    def accuracy(self, by_trait: dict[Trait, float]) -> float:
        return float((self.margins(by_trait) > 0).mean())

    def fit(self, kinds: Sequence[str], ridge: float) -> dict[Trait, float]:
        """Logistic regression on the traits and on the model's own preference, whose weight then sets the scale."""
        traits = sorted(trait for trait in self.count_traits(self.is_answer) if trait.kind in kinds)
        if not traits:
            return {}
        design = self._design_matrix(traits)

        def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            weight, offsets = parameters[0], parameters[1:]
            logits = weight * self.log_shares + (design @ offsets).reshape(self.shape)
            all_logits = np.where(self.is_answer, logits, -np.inf)
            right_logits = np.where(self.is_right, logits, -np.inf)
            losses = special.logsumexp(all_logits, 1) - special.logsumexp(right_logits, 1)
            slopes = special.softmax(all_logits, 1) - special.softmax(right_logits, 1)  # by logit
            weight_slope = (slopes * self.log_shares).sum()
            offset_slopes = design.T @ slopes.ravel() + ridge * offsets
            return losses.sum() + ridge * offsets @ offsets / 2, np.r_[weight_slope, offset_slopes]

        start = np.r_[1.0, np.zeros(len(traits))]
        bounds = [_WEIGHT_BOUNDS] + [(None, None)] * len(traits)
        weight, *offsets = optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds).x
        return {trait: float(offset / weight) for trait, offset in zip(traits, offsets, strict=True)}

    def _design_matrix(self, traits: list[Trait]) -> sparse.csr_array:
        """[cell, trait]: how often that cell's answer has that trait."""
        column_of = {trait: column for column, trait in enumerate(traits)}
        cells, columns = [], []
        for cell, cell_traits in enumerate(self.traits):
            for trait in cell_traits:
                if trait in column_of:
                    cells.append(cell)
                    columns.append(column_of[trait])
        return sparse.csr_array((np.ones(len(cells)), (cells, columns)), (len(self.traits), len(traits)))


def _answer_traits(task: MarginTask, row: int) -> list[list[Trait]]:
    """For each of a case's answers: the tokens at which it parts from the other side, and its place in the prompt."""
    tokenized = task.tokenized[row]
    by_answer = []
    for answer in tokenized.correct + tokenized.wrong:
        traits = []
        for place, step in tokenized.route(answer):
            fork = tokenized.forks[place]
            if fork.decides:
                traits.append(Trait("token", fork.steps[step]))
        by_answer.append(traits)
    positions = _listed_positions(task.cases[row])
    if len(positions) == len(by_answer):  # answers with the same tokens have been merged, and then these do not line up
        for traits, position in zip(by_answer, positions, strict=True):
            traits.append(Trait("position", position))
    return by_answer


def _listed_positions(case: Case) -> list[int]:
    """Each answer's place in the order in which the prompt names them. Empty unless it names them all."""
    answers = [fold(answer.strip() or answer) for answer in case.rights + case.wrongs]
    text = prompt_text(case.prompt)
    lines = text.replace(" → ", "\n").split("\n")  # an arrow stands between the turns of a chat
    # Worked examples may name the same answers, so the last turn or line that names them all comes first.
    for part in [*reversed(lines), text]:
        searchable = Searchable(part)
        spans = [next(searchable.find(answer), None) for answer in answers]
        starts = [span[0] for span in spans if span is not None]
        if len(starts) == len(answers):
            ranks: list[int] = np.argsort(np.argsort(starts)).tolist()
            return ranks
    return []


def _describe_preference(model: Model, answers: _AnswerTable, traits: list[Trait]) -> str:
    """Names the trait that best tells right answers from wrong ones."""
    n_right = answers.count_traits(answers.is_right)
    n_wrong = answers.count_traits(answers.is_wrong)

    def has_both_roles(trait: Trait) -> bool:
        return n_right[trait] > 0 and n_wrong[trait] > 0

    def lopsidedness(trait: Trait) -> float:
        gap = abs(n_right[trait] - n_wrong[trait])
        return gap / 2 if has_both_roles(trait) else gap

    trait = max(traits, key=lopsidedness)
    if trait.kind == "position":
        name = f"the answer that the prompt lists in place {trait.number + 1}"
    elif trait.number == END:
        name = "the shorter answer"
    else:
        name = repr(model.encoder.token_labels([trait.number])[0])
    how_often = "nearly always" if has_both_roles(trait) else "always"
    role, other_role = ("right", "wrong") if n_right[trait] > n_wrong[trait] else ("wrong", "right")
    return (
        f"A fixed preference among the answers solves these cases without the model: for example, {name} is "
        f"{how_often} {role}. So they cannot tell a repair from a bias. Add cases in which it is {other_role}, such "
        "as the same prompts with the question or the order reversed."
    )
