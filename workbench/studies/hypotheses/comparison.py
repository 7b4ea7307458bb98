"""`wb.compare_hypotheses`: which variable decides the model's answers?

1. See how well each hypothesis predicts what the model answers, right or wrong.
2. Draw pairs of cases, above all those on which the hypotheses disagree (`pairs.py`).
3. Estimate from gradients where a swap would work (`sweep.py`), and train a subspace there (`swaps.py`).
4. Swap that subspace on held-out pairs, beside the controls (`contest.py`).
5. For the winner, find the units that write and read it (`shares.py`), and see whether a repair acts through it.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from workbench import Case, Model, Repair, Scores, Split, WorkbenchError
from workbench.studies.hypotheses.contest import Contest
from workbench.studies.hypotheses.guesses import guess_hypotheses
from workbench.studies.hypotheses.hypothesis import Hypothesis, predict
from workbench.studies.hypotheses.pairs import check_distinct
from workbench.studies.hypotheses.report import HypothesisComparison
from workbench.toolkit import (
    Cases,
    MarginTask,
    as_split,
    check_gradients,
    check_model,
    check_seed,
    locate,
    say,
    score_task,
)


def compare_hypotheses(
    model: Model,
    cases: Cases | Split,
    hypotheses: Hypothesis | Iterable[Hypothesis] | None = None,
    *,
    repair: Repair | None = None,
    seed: int = 0,
) -> HypothesisComparison:
    """Finds which hypothesis the model follows, and where it keeps that variable. Returns a `HypothesisComparison`.

        found = wb.compare_hypotheses(model, cases, [subject, nearest_noun])
        found.best, found["subject"].interchange

    The cases need `values`, from `wb.template_cases` or from a file's other columns. A hypothesis wins only if it
    predicts the model's answers, and if swapping a small subspace between held-out cases changes them as it predicts.
    With no hypotheses, simple ones are made from the values and the answers' positions. With a `repair`, it also tells
    how much of that acts through the winner's subspace.
    """
    check_model(model)
    check_gradients(model.hf)
    listed, parts = as_split(cases, check_seed(seed))
    _check_cases(listed)
    if repair is not None:
        if not isinstance(repair, Repair):
            raise WorkbenchError(f"repair must be a wb.Repair, such as a diagnosis's .repair, not {repair!r:.80}.")
        repair.applied(model)  # it refuses another model's repair now, and not after the long work
    rivals = [predict(hypothesis, listed) for hypothesis in _check_hypotheses(hypotheses)]
    check_distinct(rivals, sorted(parts[0] + parts[1]))

    task = MarginTask(model, listed)
    scores = score_task(task)
    said = _choices(task, scores)
    contest = Contest(task, parts, said, rivals or guess_hypotheses(listed, said, parts[0]), seed)
    tests = {}
    for number, name in enumerate(contest.rivals, 1):
        say(f"Hypothesis {number} of {len(contest.rivals)}: {name}")
        tests[name] = contest.test(name)

    assert scores.answer_mass is not None
    comparison = HypothesisComparison(
        tests=tests,
        n_held_out=len(parts[2]),
        n_errors=int((~scores.success[parts[2]]).sum()),
        answer_mass=float(scores.answer_mass.mean()),
        layers=contest.recording.layers,
        tokens=contest.recording.tokens,
    )
    if comparison.best is None:
        return comparison
    writers, readers = contest.find_units(comparison.best)
    mediation = None if repair is None else contest.mediate(comparison.best, repair)
    return replace(comparison, writers=writers, readers=readers, through_subspace=mediation)


def _check_cases(cases: list[Case]) -> None:
    for row, case in enumerate(cases):
        if case.is_sentences:
            raise WorkbenchError(
                f"{locate(case, row)}: a variable is swapped inside a prompt, and whole sentences have none. Give the "
                "words that the sentences share as the prompt, and the next word of each as the answers."
            )


def _check_hypotheses(given: Hypothesis | Iterable[Hypothesis] | None) -> list[Hypothesis]:
    if given is None:
        return []
    hypotheses = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(hypothesis, Hypothesis) for hypothesis in hypotheses):
        raise WorkbenchError(f"hypotheses must be a list of wb.Hypothesis, not {given!r:.80}.")
    names = [hypothesis.name for hypothesis in hypotheses]
    for name in names:
        if names.count(name) > 1:
            raise WorkbenchError(f"Two hypotheses are called {name!r}. Rename one.")
    return hypotheses


def _choices(task: MarginTask, scores: Scores) -> list[str]:
    """The answer that the model prefers in each case."""
    said = []
    for case, tokenized, is_right, shares in zip(
        task.cases, task.tokenized, scores.success, scores.shares, strict=True
    ):
        if is_right:
            said.append(case.rights[0])
        else:
            wrongs = list(dict.fromkeys(case.wrongs))
            said.append(wrongs[int(np.argmax(shares[len(tokenized.correct) :]))])
    return said
