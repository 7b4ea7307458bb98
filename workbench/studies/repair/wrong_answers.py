"""Wrong answers for cases that have only a right one, taken from what the model says."""

from collections import Counter
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from workbench import Case, Model, WorkbenchError
from workbench.toolkit import ContinuationTask, MarginTask, evaluate_cases, followed_by, locate

_CANDIDATES = 32  # tokens at each place of the right answer
_COMMON_SHARE, _COMMON_COUNT = 0.05, 3  # an answer is common if it is right in this share of the cases, and this many


def with_wrong_answers(model: Model, cases: list[Case]) -> list[Case]:
    """Each case that lacks one gets the answer in the model's reply, if that is wrong, or else the model's likeliest
    way of leaving the right answer.

    Answers that are right in many other cases, such as "yes" and "no", are wrong too. Without them, which rival a case
    got would give its label away to the offset control.
    """
    rows = [row for row, case in enumerate(cases) if case.wrong is None]
    if not rows:
        return cases
    incomplete = [replace(cases[row], source=locate(cases[row], row)) for row in rows]
    common = _common_answers(incomplete)
    replies = evaluate_cases(model, incomplete, label="Reading the model's own answers")
    departures = _find_departures(model, incomplete)

    completed = list(cases)
    for place, (row, case) in enumerate(zip(rows, incomplete, strict=True)):
        wrongly_said = replies.answers[place][0] if replies.outcomes[place, 0] == "wrong" else None
        wrong = _choose_wrong_answer(case, wrongly_said, departures[place])
        others = [answer for answer in common if answer.strip() != wrong.strip() and _is_rival(answer, case)]
        completed[row] = replace(case, wrong=[wrong, *others] if others else wrong)
    return completed


def _common_answers(cases: list[Case]) -> list[str]:
    counts = Counter(case.rights[0] for case in cases)
    least = max(_COMMON_SHARE * len(cases), _COMMON_COUNT)
    return [answer for answer, count in counts.items() if count >= least]


def _choose_wrong_answer(case: Case, wrongly_said: str | None, departures: list[str]) -> str:
    if wrongly_said:
        right = case.rights[0]
        words = wrongly_said.split()[: len(right.split())]
        answer = " ".join(words).rstrip(",;:")
        if right.startswith(" "):
            answer = " " + answer
        if _is_rival(answer, case):
            return answer
    for departure in departures:
        if _is_rival(departure, case) and not _starts_right_answer(departure, case):
            return departure
    raise WorkbenchError(f"{case.source}: the model offers no other answer to compare with. Give a wrong one.")


def _is_rival(answer: str, case: Case) -> bool:
    """It must end in a letter or digit, and not be another spelling of a right answer."""
    text = _plain(answer)
    return text[-1:].isalnum() and text not in map(_plain, case.rights)


def _starts_right_answer(answer: str, case: Case) -> bool:
    return any(_plain(right).startswith(_plain(answer)) for right in case.rights)


def _plain(answer: str) -> str:
    return answer.strip().lower()


def _find_departures(model: Model, cases: list[Case]) -> list[list[str]]:
    """For each case, starts of its right answer that end in another token, sorted by that token's lead."""
    tokenized = MarginTask(model, cases, right_alone=True).tokenized
    prompts = [case.shared.ids for case in tokenized]
    targets = [case.correct[0] for case in tokenized]
    task = ContinuationTask(model, map(followed_by, prompts, targets), map(len, prompts), targets)

    def read_candidates(logits: Tensor, right_tokens: Tensor) -> Tensor:
        top = logits[:, : len(model.tokenizer)].topk(_CANDIDATES)
        leads = top.values - logits.gather(1, right_tokens[:, None])
        return torch.stack([leads, top.indices.float()], dim=2)

    by_case = task.collect(partial(task.map_logits, read=read_candidates), "Finding rival answers")
    departures = []
    for target, candidates in zip(targets, by_case, strict=True):
        leads, tokens = candidates.unbind(2)  # each [position, rank]
        texts = []
        for cell in leads.flatten().argsort(descending=True)[: 2 * _CANDIDATES].tolist():
            position, rank = divmod(cell, _CANDIDATES)
            ids = [*target[:position], int(tokens[position, rank])]
            texts.append("".join(model.encoder.sequence_texts(ids)))
        departures.append(texts)
    return departures
