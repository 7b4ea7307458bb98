"""The offset control: no edit to the model, but a constant added to each answer's token and to each listed position.

It is as strong as we can make it. It is told which answers compete, it may outweigh the model as far as it likes, and
the validation cases choose among its forms.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import optimize, sparse, special

from workbench.core.answers import END, TokenizedCase
from workbench.inputs.cases import Case, prompt_text
from workbench.measure.margins import MarginTask, is_right
from workbench.measure.replies.words import Searchable, fold
from workbench.measure.scoring import Scores

Feature = tuple[str, int]  # ("token", its id) or ("position", the answer's place among those that the prompt lists)
_FORMS = (("position",), ("token",), ("position", "token"))
_RIDGES = (1.0, 0.01)
_LEAST_WEIGHT = 1e-3  # of the model's own preference, beside the offsets
_DECIDED = 0.95  # offsets alone get this share of one-sided cases right


@dataclass(frozen=True)
class Offsets:
    values: dict[Feature, float]  # in logits; empty if no offset helps

    def margins(self, task: MarginTask, scores: Scores) -> np.ndarray:
        """The margins of scored cases, with the offsets added."""
        return _Answers(task, scores).margins(self.values) if self.values else scores.margins


def fit_offsets(search: tuple[MarginTask, Scores], validation: tuple[MarginTask, Scores]) -> Offsets:
    """Fitted on the search cases. Of all the forms, and of none at all, the best on the validation cases."""
    answers = _Answers(*search)
    fits = [Offsets({}), *(Offsets(answers.fit(kinds, ridge)) for kinds, ridge in product(_FORMS, _RIDGES))]
    return max(fits, key=lambda offsets: is_right(offsets.margins(*validation)).sum())


def one_sided(search: MarginTask, validation: MarginTask) -> str | None:
    """If offsets get nearly all the cases right with no model at all, a sentence that says why and what to add."""
    answers, others = _Answers(search), _Answers(validation)
    for kinds in _FORMS:
        values = answers.fit(kinds, _RIDGES[-1])
        if min(is_right(each.margins(values)).mean() for each in (answers, others)) >= _DECIDED:
            break
    else:
        return None
    right, wrong = answers.roles()
    telling = max(values, key=lambda each: abs(right[each] - wrong[each]) * (not (right[each] and wrong[each]) or 0.5))
    role, other = ("right", "wrong") if right[telling] > wrong[telling] else ("wrong", "right")
    if telling[0] == "position":
        name = f"the answer that the prompt lists in place {telling[1] + 1}"
    else:
        name = "the shorter answer" if telling[1] == END else repr(search.model.encoder.token_labels([telling[1]])[0])
    return (
        f"A fixed preference among the answers solves these cases without the model: for example, {name} is "
        f"{'nearly ' * bool(right[telling] and wrong[telling])}always {role}. So they cannot tell a repair from "
        f"a bias. Add cases in which it is {other}, such as the same prompts with the question or the order reversed."
    )


class _Answers:
    """The answers of some cases as a padded [case, answer] table, right ones first."""

    def __init__(self, task: MarginTask, scores: Scores | None = None) -> None:
        own = list(map(_features, task.cases, task.tokenized))
        self.shape = len(own), max(map(len, own))
        self.features = [each for answers in own for each in answers + [[]] * (self.shape[1] - len(answers))]
        places = np.arange(self.shape[1])
        self.right = places < np.array([len(case.correct) for case in task.tokenized])[:, None]
        self.wrong = (places < np.array([len(answers) for answers in own])[:, None]) & ~self.right
        self.shares = np.zeros(self.shape)
        if scores is not None:
            self.shares[self.right | self.wrong] = np.concatenate(scores.shares)

    def roles(self) -> tuple[Counter[Feature], ...]:
        """How often each feature belongs to a right answer, and to a wrong one."""
        sides = (np.flatnonzero(side) for side in (self.right, self.wrong))
        return tuple(Counter(feature for at in side for feature in self.features[at]) for side in sides)

    def margins(self, values: dict[Feature, float]) -> np.ndarray:
        shifts = np.reshape([sum(values.get(each, 0.0) for each in own) for own in self.features], self.shape)
        right, wrong = (np.where(side, self.shares + shifts, -np.inf).max(1) for side in (self.right, self.wrong))
        return np.asarray(right - wrong)

    def fit(self, kinds: Sequence[str], ridge: float) -> dict[Feature, float]:
        """Logistic regression on the features and on the model's own preference, whose weight then sets the scale."""
        names = sorted({each for own in self.features for each in own if each[0] in kinds})
        if not names:
            return {}
        column = {name: place for place, name in enumerate(names)}
        cells = [(at, column[each]) for at, own in enumerate(self.features) for each in own if each in column]
        design = sparse.csr_array((np.ones(len(cells)), np.transpose(cells)), (len(self.features), len(names)))

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            logits = point[0] * self.shares + (design @ point[1:]).reshape(self.shape)
            every, right = (np.where(side, logits, -np.inf) for side in (self.right | self.wrong, self.right))
            slopes = special.softmax(every, 1) - special.softmax(right, 1)
            value = (special.logsumexp(every, 1) - special.logsumexp(right, 1)).sum() + ridge * point[1:] @ point[
                1:
            ] / 2
            return value, np.r_[(slopes * self.shares).sum(), design.T @ slopes.ravel() + ridge * point[1:]]

        start, bounds = np.r_[1.0, np.zeros(len(names))], [(_LEAST_WEIGHT, 100)] + [(None, None)] * len(names)
        weight, *offsets = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x
        return {name: float(offset / weight) for name, offset in zip(names, offsets, strict=True)}


def _features(case: Case, tokens: TokenizedCase) -> list[list[Feature]]:
    """For each answer: the tokens at which it parts from the other side, and its place in the prompt."""
    found = [
        [("token", tokens.points[at].steps[step]) for at, step in tokens.route(answer) if tokens.points[at].parts]
        for answer in tokens.correct + tokens.wrong
    ]
    answers, text = [each.strip() or each for each in case.rights + case.wrongs], prompt_text(case.prompt)
    # Worked examples may name the same answers, so the last turn or line that names them all comes first.
    for part in (*reversed(text.replace(" → ", "\n").split("\n")), text) if len(answers) == len(found) else ():
        searchable = Searchable(part)
        if all(spans := [next(searchable.find(fold(answer)), None) for answer in answers]):
            places = np.argsort(np.argsort([span[0] for span in spans if span]))
            return [[*own, ("position", int(place))] for own, place in zip(found, places, strict=True)]
    return found
