"""Wrong answers for cases that have only a right one, taken from what the model says."""

from collections import Counter
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from workbench.inputs.cases import Case, locate
from workbench.loading.model import Model
from workbench.measure.asking import evaluate_cases
from workbench.measure.continuations import ContinuationTask, followed_by
from workbench.measure.margins import tokenize_cases
from workbench.support.errors import WorkbenchError

_CANDIDATES = 32  # tokens at each place of the right answer
_COMMON = 0.05  # of the cases


def with_wrong_answers(model: Model, cases: list[Case]) -> list[Case]:
    """The answer in the model's reply, if that is wrong. Otherwise its likeliest way of leaving the right answer.

    Answers that are right in many other cases, such as "yes" and "no", are wrong too. Without them, which rival a case
    got would give its label away to the offset control.
    """
    rows = [row for row, case in enumerate(cases) if case.wrong is None]
    if not rows:
        return cases
    alone, filled = [replace(cases[row], source=locate(cases[row], row)) for row in rows], list(cases)
    counts = Counter(case.rights[0] for case in alone)
    common = [answer for answer, count in counts.items() if count >= max(_COMMON * len(alone), 3)]
    said = evaluate_cases(model, alone, label="Reading the model's own answers")
    for row, case, (answer,), (outcome,), others in zip(
        rows, alone, said.answers, said.outcomes, _departures(model, alone), strict=True
    ):
        words = len(case.rights[0].split())
        own = (
            [" " * case.rights[0].startswith(" ") + " ".join(answer.split()[:words]).rstrip(",;:")]
            if answer and outcome == "wrong"
            else []
        )
        wrong = next((each for each in own + others if _differs(each, case, whole=each in own)), None)
        if wrong is None:
            raise WorkbenchError(f"{case.source}: the model offers no other answer to compare with. Give a wrong one.")
        more = [each for each in common if each.strip() != wrong.strip() and _differs(each, case, whole=True)]
        filled[row] = replace(case, wrong=[wrong, *more] if more else wrong)
    return filled


def _differs(answer: str, case: Case, whole: bool) -> bool:
    """Another spelling of a right answer is no rival. Nor is its start, unless the model stopped there."""
    own, rights = answer.strip().lower(), [each.strip().lower() for each in case.rights]
    return own[-1:].isalnum() and not any(each == own if whole else each.startswith(own) for each in rights)


def _departures(model: Model, cases: list[Case]) -> list[list[str]]:
    """For each case, starts of its right answer that end in another token, sorted by that token's lead."""
    tokenized = tokenize_cases(model, cases)
    prompts, targets = [each.shared.ids for each in tokenized], [each.correct[0] for each in tokenized]
    task = ContinuationTask(model, map(followed_by, prompts, targets), map(len, prompts), targets)

    def read(logits: Tensor, wanted: Tensor) -> Tensor:
        top = logits[:, : len(model.tokenizer)].topk(_CANDIDATES)
        return torch.stack([top.values - logits.gather(1, wanted[:, None]), top.indices.float()], dim=2)

    found: list[list[str]] = [[] for _ in cases]
    for batch, rows in task.read(partial(task.map_logits, read=read), "Finding rival answers"):
        for row, own in zip(batch.rows, rows, strict=True):
            for place in own[..., 0].flatten().argsort(descending=True)[: 2 * _CANDIDATES].tolist():
                tokens = [*targets[row][: place // _CANDIDATES], int(own.flatten(0, 1)[place, 1])]
                found[row].append("".join(model.encoder.sequence_texts(tokens)))
    return found
