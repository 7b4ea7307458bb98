"""`wb.at_answer`: cases moved to the place where the model's own reply gives its answer.

A reply may name an answer several times, and in passing. The place is the first at which all of these hold:

1. The answer is not listed with a rival, as in "9.8 and 9.11", which only repeats the question.
2. The reply up to the end of that sentence is already judged as the whole reply is.
3. With a right and a wrong answer swapped from there on, that sentence is judged the other way.

"9.11 is bigger than 9.8" has its place at the start. "9.8 is smaller than 9.11" has none, as the choice was made
earlier, at a word that is no answer.
"""

import re
from dataclasses import replace

from workbench.cases.case import Case, Prompt, prompt_key, prompt_text
from workbench.cases.reading import Cases, read_cases
from workbench.cases.spacing import spaced
from workbench.measure.asking import evaluate_cases
from workbench.measure.evaluation import Evaluation
from workbench.measure.judging import Judge
from workbench.model.model import Model
from workbench.support.errors import WorkbenchError

_SENTENCE_END = re.compile(r"[.!?](?=\s|$)|[。\n]|$")
_SENTENCE_START = re.compile(r"(?:^|[.!?:\n])\W*\Z")
_JOINT = r",? (?:and|or|with|vs\.?) "
_PLACES_TRIED = 20


class MovedCases(list[Case]):
    """What `wb.at_answer` returns: a list of cases.

    Attributes:
        stayed: The rows, from 0, whose replies have no place for an answer.
        replies: What the model said to each case.
    """

    def __init__(self, cases: list[Case], stayed: list[int], replies: list[str]) -> None:
        super().__init__(cases)
        self.stayed = stayed
        self.replies = replies

    def __repr__(self) -> str:
        moved = sorted(set(range(len(self))) - set(self.stayed))
        lines = [f"{len(moved)} of {len(self)} cases now end where the model's own reply gives its answer."]
        if moved:
            lines.append(f"The first reads {prompt_text(self[moved[0]].prompt)[-200:]!r}.")
        if self.stayed:
            row = self.stayed[0]
            lines.append(
                f"The other {len(self.stayed)} stay where their prompts end, as their replies give no answer, or none "
                f"that another could replace. The first is case {row + 1}, with the reply {self.replies[row][:200]!r}."
            )
        return "\n".join(lines)


def at_answer(model: Model, cases: Cases) -> MovedCases:
    """Returns the same cases, each prefilled with the model's own greedy reply up to its answer. Margins, attributions
    and repairs then concern the token at which the model decides.

        wb.attribute(model, wb.at_answer(model, wb.Case(wb.chat("What month comes before June?"), "May", "July")))

    A wrong answer that the reply gives joins the case's wrong ones. A counterfactual moves with the case whose prompt
    it is, and any other is dropped, as the reply's words would not fit it.
    """
    return move_to_answers(evaluate_cases(model, read_cases(cases), label="Finding the answers"))


def move_to_answers(evaluation: Evaluation) -> MovedCases:
    """The same for greedy replies that have been made already."""
    listed, replies = evaluation.cases, evaluation.replies
    moved, stayed = [], []
    for row, case in enumerate(listed):
        reply, said, outcome = replies[row], evaluation.answers[row][0], evaluation.outcomes[row, 0]
        at_place = None if said is None else _move(case, reply, said, is_right=outcome == "right")
        if at_place is None:
            stayed.append(row)
        moved.append(at_place or case)

    new_prompts = {prompt_key(case.prompt): new.prompt for case, new in zip(listed, moved, strict=True)}
    for row, case in enumerate(listed):
        if case.counterfactual is not None and moved[row].prompt != case.prompt:
            moved[row] = replace(moved[row], counterfactual=new_prompts.get(prompt_key(case.counterfactual)))
    return MovedCases(moved, stayed, replies)


def move_to_word(case: Case, before: str, word: str) -> Case:
    """The case after a reply's first words, `before`, with the word that came next as its first wrong answer."""
    if word.casefold() in (answer.strip().casefold() for answer in case.rights):
        raise WorkbenchError(f"{word!r} is the correct answer. Choose the word at which the reply goes wrong.")
    return _prefilled(case, before, *_as_written(case, before, word, is_right=False))


def _move(case: Case, reply: str, said: str, *, is_right: bool) -> Case | None:
    """The case at the place where the reply gives `said`, if there is such a place."""
    judge = Judge([case], None, None)

    def is_judged(text: str, right: bool) -> bool:
        return judge(0, text, False).right is right

    if not is_right:  # of "the month of March", as many words as the right answer has
        words, n_wanted = said.split(), len(case.rights[0].split())
        if case.is_continued and len(words) > n_wanted:  # a continuation's last word is seldom its answer
            return None
        said = " ".join(words[-n_wanted:])
    spellings = [said, *(case.rights if is_right else case.wrongs)]
    for match in list(_whole(spellings).finditer(reply))[:_PLACES_TRIED]:
        before = reply[: match.start()]
        sentence_end = _SENTENCE_END.search(reply, match.end())
        assert sentence_end is not None
        rest = reply[match.end() : sentence_end.end()]
        rights, wrongs = _as_written(case, before, match[0], is_right=is_right)
        rivals = wrongs if is_right else rights
        if _is_listed(before, rest, rivals) or not is_judged(before + match[0] + rest, is_right):
            continue
        if not rivals:  # a right answer alone has nothing to be swapped with
            return _prefilled(case, before, rights, wrongs)
        swapped_rest = match[0].join(_whole(rivals[:1]).split(rest))
        if is_judged(before + rivals[0] + swapped_rest, not is_right):
            return _prefilled(case, before, rights, wrongs)
    return None


def _is_listed(before: str, after: str, rivals: list[str]) -> bool:
    """Whether "and" or the like joins a place to one of the rivals."""
    if not rivals:
        return False
    rival = _whole(rivals).pattern
    follows = re.search(f"{rival}{_JOINT}$", before, re.IGNORECASE)
    return bool(follows or re.match(f"{_JOINT}{rival}", after, re.IGNORECASE))


def _whole(answers: list[str]) -> re.Pattern[str]:
    """Finds any of them as a whole word or number: "9.1" is not in "9.11", nor "8" in "9.8"."""
    choices = [re.escape(answer.strip()) for answer in sorted(answers, key=len, reverse=True) if answer.strip()]
    return re.compile(rf"(?<![a-z0-9])(?<![0-9]\.)(?:{'|'.join(choices)})(?![a-z0-9]|\.[0-9])", re.IGNORECASE)


def _as_written(case: Case, before: str, written: str, *, is_right: bool) -> tuple[list[str], list[str]]:
    """The right and wrong answers in the reply's own spelling, which has a capital at the start of a sentence."""
    rights = [answer.strip() for answer in case.rights]
    wrongs = [answer.strip() for answer in case.wrongs]
    lead_in = prompt_text(case.prompt) + before if case.is_continued else before
    is_listed = written.casefold() in (answer.casefold() for answer in rights + wrongs)
    # Any other word has its capital for the same reason only at the start of a sentence. Elsewhere it may be a name.
    if written[0].isupper() and written not in rights + wrongs and (is_listed or _SENTENCE_START.search(lead_in)):
        rights = [answer[:1].upper() + answer[1:] for answer in rights]
        wrongs = [answer[:1].upper() + answer[1:] for answer in wrongs]
    if is_right:
        rights = list(dict.fromkeys([written, *rights]))
    else:
        wrongs = list(dict.fromkeys([written, *wrongs]))
    return rights, wrongs


def _prefilled(case: Case, before: str, rights: list[str], wrongs: list[str]) -> Case:
    """White space before an answer is part of its first token, so it goes with the answers."""
    prefill = before.rstrip()
    gap = before[len(prefill) :]
    prompt = _continued(case.prompt, prefill)
    starts_reply = not isinstance(prompt, str) and prompt[-1]["role"] != "assistant"
    verbatim = not starts_reply and not _is_usual_gap(prompt_text(prompt), gap, rights + wrongs)
    if verbatim:
        rights = [gap + answer for answer in rights]
        wrongs = [gap + answer for answer in wrongs]
    return replace(
        case,
        prompt=prompt,
        correct=rights[0] if len(rights) == 1 else rights,
        wrong=wrongs[0] if len(wrongs) == 1 else wrongs or None,
        verbatim=verbatim,
        options=None,  # the prompt lists them already
    )


def _is_usual_gap(text: str, gap: str, answers: list[str]) -> bool:
    """Whether a case would put just this gap before each answer by itself."""
    try:
        return all(spaced(text, answer) == gap + answer for answer in answers)
    except WorkbenchError:  # it refuses to guess, as for a digit after a digit
        return False


def _continued(prompt: Prompt, text: str) -> Prompt:
    if isinstance(prompt, str):
        return prompt + text
    if prompt[-1]["role"] == "assistant":
        return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + text}]
    return [*prompt, {"role": "assistant", "content": text}] if text else prompt
